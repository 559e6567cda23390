// A softmax's partial sums in a form whose addition is associative, which is what batch invariance rests on.
//
// The powers of two are cut into levels of 21 bits. A leaf's sums are rounded once, to two integer digits:
// one at the level of its own largest sum, and one below. Addition keeps the digits of the two highest levels
// that it has seen. So a total does not depend on which block added which leaves, or in what order, and each
// leaf errs by at most 2^-21 of the largest.
#pragma once

#include <bit>
#include <cmath>

#include "core/base.h"

namespace fi::attention {

// No digit is over 2^20, so that the sum of this many fits an int.
constexpr int kMostLeaves = 1024;

template <int kColumns>
struct alignas(16) Tally {
  static constexpr int kLevelBits = 21;

  struct Digits {
    uint32_t high, low;  // In two's complement.
  };

  Digits sum[kColumns] = {}, weight = {};
  // Levels count from `base`, a whole number that follows the softmax's reference however large that is.
  float base = -3e38f;
  int16_t sum_level = 0, weight_level = 0;

  // Of weights 2^(score - reference).
  static FI_HD Tally of(float reference, float weight, const float (&sum)[kColumns]) {
    Tally leaf;
    leaf.base = rintf(reference * (1.f / kLevelBits));
    const float rest = clamp(fmaf(leaf.base, -kLevelBits, reference), -16.f, 16.f);
    leaf.sum_level = cut<kColumns>(sum, rest, leaf.sum);
    leaf.weight_level = cut<1>(&weight, rest, &leaf.weight);
    return leaf;
  }

  FI_HD Tally operator+(const Tally& other) const {
    Tally all;
    all.base = greater(base, other.base);
    const int drop = fminf(all.base - base, 64), other_drop = fminf(all.base - other.base, 64);
    all.sum_level = add<kColumns>(sum, lowered(sum_level, drop), other.sum,
                                  lowered(other.sum_level, other_drop), all.sum);
    all.weight_level = add<1>(&weight, lowered(weight_level, drop), &other.weight,
                              lowered(other.weight_level, other_drop), &all.weight);
    return all;
  }

  FI_HD void spoil() { weight_level = kNotFinite; }

  // The inverse of `of`. The reference is rounded here, and must not fuse with what is subtracted from it.
  FI_HD void read(float& reference, float& total_weight, float (&total)[kColumns]) const {
    reference = fmaf(base, kLevelBits, 0.f);
    total_weight = value(weight, weight_level);
    for (int i = 0; i < kColumns; ++i) total[i] = value(sum[i], sum_level);
  }

 private:
  static constexpr int kNotFinite = 1000;
  // Added to a float, this leaves its nearest integer in the low bits.
  static constexpr float kRounder = 0x1.8p23f;

  static FI_HD uint32_t bits(float x) { return std::bit_cast<uint32_t>(x); }
  static FI_HD int lowered(int level, int drop) { return level == kNotFinite ? level : level - drop; }

  // Cuts each `x * 2^rest` into digits, and returns their level.
  template <int kCount>
  static FI_HD int cut(const float* x, float rest, Digits* digits) {
    uint32_t largest = bits(0x1p-80f);
    for (int i = 0; i < kCount; ++i) largest = greater(largest, bits(x[i]) & 0x7fffffff);
    const float level = ceilf((int(largest >> 23) - 126 - 20 + rest) * (1.f / kLevelBits));
    const float scale = exp2f(fmaf(level, -kLevelBits, rest));
    for (int i = 0; i < kCount; ++i) {
      const float high = fmaf(x[i], scale, kRounder), fraction = fmaf(x[i], scale, kRounder - high);
      digits[i] = {bits(high) - bits(kRounder),
                   bits(fmaf(fraction, 1 << kLevelBits, kRounder)) - bits(kRounder)};
    }
    return largest < bits(INFINITY) ? int(level) : kNotFinite;
  }

  template <int kCount>
  static FI_HD int add(const Digits* a, int a_level, const Digits* b, int b_level, Digits* all) {
    const int level = greater(a_level, b_level);
    const uint32_t a_top = a_level == level, a_next = a_level == level - 1;
    const uint32_t b_top = b_level == level, b_next = b_level == level - 1;
    for (int i = 0; i < kCount; ++i) {
      all[i] = {a[i].high * a_top + b[i].high * b_top,
                a[i].low * a_top + a[i].high * a_next + b[i].low * b_top + b[i].high * b_next};
    }
    return level;
  }

  static FI_HD float value(const Digits& x, int level) {
    const float unit = level == kNotFinite ? NAN : std::bit_cast<float>((127 + kLevelBits * level) << 23);
    return fmaf(int(x.low), 1.f / (1 << kLevelBits), int(x.high)) * unit;
  }
};

}  // namespace fi::attention
