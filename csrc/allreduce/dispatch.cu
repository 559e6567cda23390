// Picks the kernel. Ranks may pick differently, because all kernels take the same steps on the same grid.
#include "allreduce/kernel.cuh"

namespace fi::allreduce {

extern template Form tuned_form<DType::f16>(int, bool, int);
extern template Form tuned_form<DType::bf16>(int, bool, int);

namespace {

Form form_of(DType dtype, int chunks, bool oneshot, int ranks) {
  if (dtype == DType::f32 || chunks > norm::kManyChunks) return Form::of<General>();
  if (dtype == DType::f16) return tuned_form<DType::f16>(chunks, oneshot, ranks);
  return tuned_form<DType::bf16>(chunks, oneshot, ranks);
}

}  // namespace

void allreduce_cuda(const Params& p, int blocks, Gpu gpu) {
  const bool regular = p.norm.aligned && norm::groups_fit_lanes(p.norm.group_size, p.layout);
  const Form form =
      regular ? form_of(p.norm.dtype, p.layout.chunks, p.routes.oneshot, p.routes.ranks) : Form::of<General>();
  form.launch({blocks, p.layout.threads * p.rows_per_block}, gpu, p);
}

void load_kernels(const Capacity& capacity) {
  const auto tuned = [&](bool oneshot) {
    return form_of(capacity.dtype, capacity.layout().chunks, oneshot, capacity.ranks);
  };
  for (const Form& form : {tuned(true), tuned(false), Form::of<General>()}) {
    cudaFuncAttributes attributes;
    // A launch would fail too, and says why.
    if (cudaFuncGetAttributes(&attributes, form.kernel) != cudaSuccess) cudaGetLastError();
  }
}

}  // namespace fi::allreduce
