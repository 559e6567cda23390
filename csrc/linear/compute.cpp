#include "linear/compute.h"

#include <array>

#include "cuda/launch.h"
#include "linear/choose.h"
#include "linear/many_rows.h"
#include "norm/arguments.h"

namespace fi::linear {
namespace {

// Dequantising for torch's product moves 5 bytes a weight. Up to here, a launch per kMaxRows rows moves
// fewer.
constexpr int kMaxFp8Rows = 4 * kMaxRows;

void multiply_in_parts(const Call& call, const Params& p) {
  Params part = p;
  for (int64_t first = 0; first < p.rows.count; first += kMaxRows) {
    part.rows.count = part.rows.sizes[0] = lesser<int64_t>(kMaxRows, p.rows.count - first);
    part.x.data = p.x.at(p.rows, first), part.out.data = p.out.at(p.rows, first);
    multiply(call, part);
  }
}

}  // namespace

bool fuse_norm(const Call& call, Params& p, const Arg& counters) {
  if (p.columns == 0) return false;
  if constexpr (kWithCuda) {
    if (call.on_gpu()) {
      const NormForm form = choose_norm(p, cuda::device_caps(call.gpu().index), bool(counters));
      if (form == NormForm::across_grid) p.norm.counters = reinterpret_cast<NormCounters*>(counters.data);
      return form != NormForm::own_launch;
    }
  }
  return p.rows.count <= kMaxRows;
}

Tensor normalize(const Call& call, const Inputs& in, const Results& results) {
  norm::Results normed{std::nullopt, std::nullopt, results.new_residual};
  const norm::Params p = norm::describe(
      call, {in.x, &in.norm->residual, in.norm->weight, in.norm->eps, in.norm->weight_bias}, normed);
  if (!call.on_gpu()) {
    norm::normalize_cpu(p);
  } else if constexpr (kWithCuda) {
    norm::normalize_cuda(p, call.gpu());
  }
  return *normed.out;
}

void multiply(const Call& call, Params p) {
  MaybeTensor normed;
  if (p.norm.counters) {
    normed = call.empty(std::array<int64_t, 2>{p.rows.count, p.k}, p.dtype);
    p.norm.normed = static_cast<char*>(normed->mutable_data_ptr());
  }
  if (!call.on_gpu()) {
    linear_cpu(p);
  } else if constexpr (kWithCuda) {
    linear_cuda(p, call.gpu());
  }
}

void compute(const Call& call, const Inputs& in, const Arg& counters, Results& results) {
  Params p = describe(call, in, results);
  if (p.rows.count == 0) return;
  if (p.norm && !fuse_norm(call, p, counters)) {
    return compute(call, in.after_norm(normalize(call, in, results)), counters, results);
  }
  if (p.columns == 0) return;
  if (p.rows.count <= kMaxRows) return multiply(call, p);
  if (p.fp8() && p.rows.count <= kMaxFp8Rows && p.rows.dims == 1) return multiply_in_parts(call, p);
  multiply_many_rows(call, p, in, *results.out);
}

}  // namespace fi::linear
