// Picks the kernel. Ranks may pick differently, because all kernels take the same steps on the same grid.
#include "allreduce/kernel.cuh"

namespace fi::allreduce {

extern template Launcher tuned_launcher<DType::f16>(const Params&);
extern template Launcher tuned_launcher<DType::bf16>(const Params&);

namespace {

Launcher launcher(const Params& p) {
  if (p.norm.dtype == DType::f32 || !p.norm.aligned || p.layout.chunks > norm::kManyChunks ||
      !norm::groups_fit_lanes(p.norm.group_size, p.layout)) {
    return kLauncher<General>;
  }
  return p.norm.dtype == DType::f16 ? tuned_launcher<DType::f16>(p) : tuned_launcher<DType::bf16>(p);
}

}  // namespace

void allreduce_cuda(const Params& p, int blocks, Gpu gpu) {
  launcher(p)({blocks, p.layout.threads * p.rows_per_block}, gpu, p);
}

}  // namespace fi::allreduce
