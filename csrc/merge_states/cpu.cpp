// merge_states on the CPU.
#include <vector>

#include "cpu/convert.h"
#include "host/parallel.h"
#include "merge_states/params.h"

namespace fi::merge_states {
namespace {

// In elements. Below this, waking a thread costs more than it saves.
constexpr int kLeastParallelWork = 1 << 14;

FI_VECTORIZED void merge_row(const Params& p, int64_t row, float* a, float* b) {
  const Weights weights(lse_of(p, p.a, row), lse_of(p, p.b, row));
  cpu::load_row(p.dtype, p.a.out.at(p.rows, row), p.width, a);
  cpu::load_row(p.dtype, p.b.out.at(p.rows, row), p.width, b);
#pragma omp simd
  for (int i = 0; i < p.width; ++i) a[i] = weights.mix(a[i], b[i]);
  cpu::store_row(a, p.width, p.dtype, p.merged.out.at(p.rows, row));
  lse_of(p, p.merged, row) = weights.lse;
}

}  // namespace

void merge_cpu(const Params& p) {
  parallel_for(p.rows.count, ceil_div(kLeastParallelWork, greater(p.width, 1)),
               [&](int64_t begin, int64_t end) {
                 std::vector<float> a(p.width), b(p.width);
                 for (int64_t row = begin; row < end; ++row) merge_row(p, row, a.data(), b.data());
               });
}

}  // namespace fi::merge_states
