// Conversions between the element types, two elements to a word where they are 16 bits wide.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "core/views.h"

namespace fi::cuda {

constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;

__device__ __forceinline__ float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 2e-7 of tanh, and within 3e-5 of its own size. The hardware's is off by 5e-4, which a soft cap of 50
// would multiply. Below 2^-7, x itself is closer than the quotient.
__device__ __forceinline__ float tanh_fast(float x) {
  return fabsf(x) < 0x1p-7f ? x : 1.f - __fdividef(2.f, exp2_fast(2 * kLog2E * x) + 1.f);
}

__device__ __forceinline__ uint32_t pack(DType type, float low, float high) {
  uint32_t word;
  if (type == DType::f16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

__device__ __forceinline__ float2 unpack(DType type, uint32_t word) {
  if (type == DType::f16) return __half22float2(reinterpret_cast<const __half2&>(word));
  return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
}

// Saturates, and keeps NaN.
__device__ __forceinline__ uint32_t pack_fp8(DType type, float low, float high) {
  if (type == DType::e4m3) return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E5M2);
}

// The two e4m3 values in the low or the high half of `word`, exactly, as fp16.
template <bool kHigh = false>
__device__ __forceinline__ uint32_t widen_e4m3(uint32_t word) {
#if __CUDA_ARCH__ >= 890
  // Written this way, the conversion picks its half itself. A shift would stay an instruction of its own.
  uint32_t pair;
  if constexpr (kHigh) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; cvt.rn.f16x2.e4m3x2 %0, high; }"
        : "=r"(pair)
        : "r"(word));
  } else {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(uint16_t(word)));
  }
#else
  // The library's fallback loops over a subnormal's bits. Moved into an fp16, e4m3's fields are 2^8 too
  // small.
  const uint32_t spread = __byte_perm(word, 0, kHigh ? 0x3424 : 0x1404),
                 magnitudes = (spread & 0x7f007f00) >> 1;
  const uint32_t nans = (magnitudes + 0x00800080) & 0x40004000,
                 small = (spread & 0x80008000) | magnitudes | nans;
  const __half2 pair = __hmul2(reinterpret_cast<const __half2&>(small), __float2half2_rn(256));
#endif
  return reinterpret_cast<const uint32_t&>(pair);
}

__device__ __forceinline__ float load_float(DType type, const char* from) {
  if (type == DType::f32) return *reinterpret_cast<const float*>(from);
  return unpack(type, *reinterpret_cast<const uint16_t*>(from)).x;
}

__device__ __forceinline__ float load_float(const Floats& values, int64_t i) {
  return load_float(values.dtype, values.data + i * values.stride);
}

__device__ __forceinline__ void store_float(DType type, char* to, float x) {
  if (type == DType::f32) {
    *reinterpret_cast<float*>(to) = x;
  } else if (size_of(type) == 2) {
    *reinterpret_cast<uint16_t*>(to) = pack(type, x, x);
  } else {
    *to = pack_fp8(type, x, x);
  }
}

}  // namespace fi::cuda
