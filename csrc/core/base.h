// Element types and integer arithmetic for both the CPU and the GPU.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define FI_HD __host__ __device__ __forceinline__
#else
#define FI_HD inline
#endif

namespace fi {

enum class DType : uint8_t { f32, f16, bf16, e4m3, e5m2, i32, i64, u8, boolean, other };

FI_HD constexpr int size_of(DType type) {
  switch (type) {
    case DType::i64:
      return 8;
    case DType::f32:
    case DType::i32:
      return 4;
    case DType::f16:
    case DType::bf16:
      return 2;
    default:
      return 1;
  }
}

// The largest finite value of an FP8 type.
FI_HD constexpr float fp8_max(DType type) { return type == DType::e4m3 ? 448.f : 57344.f; }

template <class T>
FI_HD constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
FI_HD constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
FI_HD constexpr T clamp(T x, T low, T high) {
  return lesser(greater(x, low), high);
}

template <class T>
FI_HD constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

FI_HD constexpr int ceil_log2(int64_t x) {
  int bits = 0;
  while ((int64_t{1} << bits) < x) ++bits;
  return bits;
}

// Divides by multiplying. Exact for a divisor and a dividend below 2^31.
struct Divisor {
  int value = 1;
  uint32_t multiplier = 1u << 31;
  int shift = 31;

  Divisor() = default;
  explicit Divisor(int divisor) : value(greater(divisor, 1)), shift(31 + ceil_log2(value)) {
    multiplier = ceil_div<uint64_t>(uint64_t{1} << shift, value);
  }
  FI_HD int quotient(int x) const { return uint64_t{uint32_t(x)} * multiplier >> shift; }
  FI_HD int remainder(int x) const { return x - quotient(x) * value; }
};

// Where a kernel runs. `stream` is a cudaStream_t.
struct Gpu {
  int index;
  void* stream;
};

}  // namespace fi
