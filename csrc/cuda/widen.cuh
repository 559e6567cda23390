// FP8 to the 16-bit types that the tensor cores multiply.
#pragma once

#include "cuda/numeric.cuh"

namespace fi::cuda {

// The two e4m3 values in the low half of `word`, exactly. NaN stays NaN.
template <DType kType>
__device__ __forceinline__ uint32_t widen_pair(uint32_t word) {
  const uint32_t halves = widen_e4m3(word);
  if constexpr (kType == DType::f16) return halves;
  const float2 pair = unpack(DType::f16, halves);
  return __byte_perm(__float_as_uint(pair.x), __float_as_uint(pair.y), 0x7632);
}

// Eight of them, in order.
template <DType kType>
__device__ __forceinline__ uint4 widen_chunk(uint32_t low, uint32_t high) {
  return {widen_pair<kType>(low), widen_pair<kType>(low >> 16), widen_pair<kType>(high),
          widen_pair<kType>(high >> 16)};
}

}  // namespace fi::cuda
