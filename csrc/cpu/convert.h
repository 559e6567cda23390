// Rows of any floating type to and from fp32. Rounding is to nearest even, FP8 saturates and NaN stays NaN.
#pragma once

#include <type_traits>

#include "core/base.h"
#include "cpu/simd.h"

namespace fi::cpu {

constexpr int32_t kMagnitude = 0x7fffffff, kInfinity = 0x7f800000, kQuietNan = 0x7fc00000;

struct F32 {
  using Bits = float;
  static float decode(float x) { return x; }
  static float encode(float x) { return x; }
};

struct BF16 {
  using Bits = uint16_t;
  static float decode(int32_t code) { return float_of(code << 16); }
  static Bits encode(float x) {
    const uint32_t bits = select(x != x, kQuietNan, bits_of(x));
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

// A format with a shorter exponent than fp32's. Larger magnitudes become the code `kCeiling`.
template <int kExponent, int kMantissa, int32_t kCeiling, bool kHasInfinity>
struct Narrow {
  static constexpr int kSignBit = kExponent + kMantissa, kDropped = 23 - kMantissa;
  using Bits = std::conditional_t<kSignBit == 7, uint8_t, uint16_t>;
  static constexpr int32_t kNan = (1 << kSignBit) - 1, kLeastNormal = 1 << kMantissa;
  static constexpr int32_t kLeastSpecial = kHasInfinity ? kNan & -kLeastNormal : kNan;
  static constexpr int32_t kRebias = (128 - (1 << (kExponent - 1))) << 23;
  // An fp32 number whose last bit is worth the least subnormal, so that adding it counts subnormals.
  static constexpr int32_t kCounter = kRebias + ((1 + kDropped) << 23);

  static constexpr int32_t widen(int32_t normal) { return (normal << kDropped) + kRebias; }

  static float decode(int32_t code) {
    const int32_t magnitude = code & kNan;
    const int32_t subnormal = bits_of(float_of(kCounter + magnitude) - float_of(kCounter));
    const int32_t finite = select(magnitude < kLeastNormal, subnormal, widen(magnitude));
    return float_of(finite | select(magnitude >= kLeastSpecial, kInfinity, 0) | code >> kSignBit << 31);
  }

  static Bits encode(float x) {
    const int32_t magnitude = bits_of(x) & kMagnitude, clamped = lesser(magnitude, widen(kCeiling));
    const int32_t below_half = (1 << (kDropped - 1)) - 1, odd = clamped >> kDropped & 1;
    const int32_t normal = (clamped - kRebias + below_half + odd) >> kDropped;
    const int32_t subnormal = bits_of(float_of(magnitude) + float_of(kCounter)) - kCounter;
    const int32_t code = select(clamped < widen(kLeastNormal), subnormal, normal);
    return select(magnitude > kInfinity, kNan, code) | uint32_t(bits_of(x)) >> 31 << kSignBit;
  }
};

using F16 = Narrow<5, 10, 0x7c00, true>;
using E4M3 = Narrow<4, 3, 0x7e, false>;
using E5M2 = Narrow<5, 2, 0x7b, true>;

// Calls `body` with the format of a floating type.
template <class Body>
void with_format(DType type, Body body) {
  switch (type) {
    case DType::f16:
      return body(F16{});
    case DType::bf16:
      return body(BF16{});
    case DType::e4m3:
      return body(E4M3{});
    case DType::e5m2:
      return body(E5M2{});
    default:
      return body(F32{});
  }
}

inline void load_row(DType type, const char* from, int64_t count, float* to) {
  with_format(type, [=]<class Format>(Format) {
    const auto* codes = reinterpret_cast<const typename Format::Bits*>(from);
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) to[i] = Format::decode(codes[i]);
  });
}

inline void store_row(const float* from, int64_t count, DType type, char* to) {
  with_format(type, [=]<class Format>(Format) {
    auto* codes = reinterpret_cast<typename Format::Bits*>(to);
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) codes[i] = Format::encode(from[i]);
  });
}

// Stores `row / scale`, and overwrites `row`. Multiplying by the reciprocal would round some ties
// differently.
inline void store_scaled_row(float* row, int64_t count, float scale, DType type, char* to) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) row[i] /= scale;
  store_row(row, count, type, to);
}

}  // namespace fi::cpu
