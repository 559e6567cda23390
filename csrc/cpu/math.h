// Functions that vectorise, where libm's would be one call per element. They are good to a few ulps and keep
// NaN.
#pragma once

#include <cmath>

#include "cpu/simd.h"

namespace fi::cpu {

// e^x for x <= 0, as power * (1 + excess). `power` is 0 where e^x would be subnormal.
struct Exponential {
  float power, excess;

  explicit Exponential(float x) {
    constexpr float kLog2E = 1.44269504f, kLn2 = 0.693359375f, kLn2Rest = -2.12194440e-4f;
    // Adding this rounds to an integer and leaves it in the low bits, with the exponent's bias.
    constexpr float kRounder = 0x1.8p23f + 127;
    x = select(x < -88.f, -88.f, x);
    const float rounded = x * kLog2E + kRounder, n = rounded - kRounder;
    const float r = x - n * kLn2 - n * kLn2Rest;
    power = float_of(bits_of(rounded) << 23);
    // Taylor's series, for |r| <= ln(2) / 2.
    excess = r + r * r *
                     (1 / 2.f +
                      r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f))))));
  }
};

inline float exp_nonpositive(float x) {
  const Exponential e(x);
  return e.power + e.power * e.excess;
}

inline float tanh(float x) {
  const Exponential e(-2 * std::abs(x));
  const float expm1 = (e.power - 1) + e.power * e.excess;
  return std::copysign(expm1 / (expm1 + 2), x);
}

}  // namespace fi::cpu
