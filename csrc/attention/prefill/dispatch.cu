#include "attention/prefill/config.h"

namespace fi::attention::prefill {

bool suits(const Params& p) {
  const auto aligned = [](const QueryView& x) {
    return (reinterpret_cast<uintptr_t>(x.data) | x.request_stride | x.token_stride | x.head_stride) % 16 == 0;
  };
  return p.max_q_len * p.group.value > cuda::knob(19, 32) && p.cache_aligned && aligned(p.q) && aligned(p.out) && p.pages > 0 && p.max_keys > 0;
}

Launch choose(const Params& p, int device) {
  const int value_dim = HeadSizes::of(p).value, keys = step_keys(value_dim);
  const int box_keys = lesser(p.page_size.value & -p.page_size.value, keys);
  const bool may_split = p.max_keys > (2 * kLeastPartSteps - 1) * keys;
  return {{{kRowsLog2, 0, ceil_log2(keys)}, {nullptr, may_split ? kRows * value_dim / 8 : 0}, Divisor(most_blocks(device)), 0},
          p.cache_dtype == p.dtype && box_keys >= 8 && cuda::knob(21, 1) ? box_keys : 0,
          cuda::knob(20, 1)};
}

void attend(const Params& p, const Launch& l, Gpu gpu) {
  p.dtype == DType::f16 ? launch<DType::f16>(p, l, gpu) : launch<DType::bf16>(p, l, gpu);
}

}  // namespace fi::attention::prefill
