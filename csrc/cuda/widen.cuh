// FP8 as an operand of a 16-bit product.
#pragma once

#include "cuda/numeric.cuh"

namespace fi::cuda {

// The two e4m3 values in one half of `word`, as fp16 or bf16. Both hold them exactly, so bf16 is the high
// half of fp32 with no rounding. NaN stays NaN.
template <DType kType, bool kHigh = false>
__device__ __forceinline__ uint32_t widen_e4m3_to(uint32_t word) {
  const uint32_t halves = widen_e4m3<kHigh>(word);
  if constexpr (kType == DType::f16) return halves;
  const float2 pair = unpack(DType::f16, halves);
  return __byte_perm(__float_as_uint(pair.x), __float_as_uint(pair.y), 0x7632);
}

// Eight e4m3 values, in order.
template <DType kType>
__device__ __forceinline__ uint4 widen_e4m3_to(uint32_t low, uint32_t high) {
  return {widen_e4m3_to<kType>(low), widen_e4m3_to<kType, true>(low), widen_e4m3_to<kType>(high),
          widen_e4m3_to<kType, true>(high)};
}

}  // namespace fi::cuda
