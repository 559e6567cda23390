// A warp's product of one K block of its row group with x. Both lie in shared memory as TMA's 128-byte
// swizzle leaves them: chunk j of row r is at chunk j ^ r % 8. Sum 4j + 2h + i of lane 4g + c is for row g of
// the low (h = 0) or high rows, and row 8j + 2c + i of x.
#pragma once

#include "cuda/mma.cuh"
#include "linear/sm90/shared.cuh"

namespace fi::linear {

template <DType kType, bool kFp8, int kTokens>
class Multiplier {
  static constexpr bool kUsesWgmma = kTokens > kMaxMmaRows;
  static constexpr int kSums = kTokens / 2, kXBlockBytes = kTokens * kBlockBytes;

 public:
  __device__ Multiplier(const Tiling& t, int group, int lane)
      : to_high(keep((t.first_row(group, 1) - t.first_row(group, 0)) * kBlockBytes)) {
    const int g = lane / 4, c = lane % 4;
    in_weights = t.first_row(group, 0) * kBlockBytes;
    if constexpr (!kFp8) {
      in_weights += lane / 8 % 2 * to_high + cuda::swizzled(lane, lane / 16);
      in_x = cuda::swizzled(lane, lane / 8);
    } else if constexpr (kUsesWgmma) {
      in_weights += cuda::swizzled(g, 0) + 2 * c;
    } else {
      // A lane takes 16 consecutive weights at a time, and the same 16 of x, which permutes K alike in both.
      // With chunks 0, 5, 2, 7 and then 4, 1, 6, 3, neither load has a bank conflict.
      in_weights += cuda::swizzled(g, c + 4 * (c % 2));
      in_x = c % 2 * kXBlockBytes + cuda::swizzled(g, 2 * c);
    }
    in_weights = keep(in_weights), in_x = keep(in_x);
  }

  // `scales` are for the low and the high row, in FP8, where a K block is as long as a scale's.
  __device__ __forceinline__ void add(float (&sums)[kSums], uint32_t weights, uint32_t x,
                                      float2 scales) const {
    if constexpr (kFp8) {
      float products[kSums];
      if constexpr (kUsesWgmma) {
        wgmma_fp8(products, weights + in_weights, descriptor(x), false);
        finish(products);
      } else {
        mma_fp8(products, weights + in_weights, x);
      }
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[i] = fmaf(products[i], i % 4 < 2 ? scales.x : scales.y, sums[i]);
    } else {
      uint4 a[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = cuda::ldmatrix<false>((weights + in_weights) ^ 32 * i);
      if constexpr (kUsesWgmma) {
        wgmma_16_bit(sums, a, descriptor(x));
      } else {
        mma_16_bit(sums, a, x + in_x);
      }
    }
  }

  // For FP8 with wgmma, if a row has one scale, which the caller applies. `finish` waits for the sums.
  __device__ __forceinline__ void start_unscaled(float (&sums)[kSums], uint32_t weights, uint32_t x) const {
    wgmma_fp8(sums, weights + in_weights, descriptor(x), true);
  }

  static __device__ __forceinline__ void finish(float (&sums)[kSums]) {
    cuda::wgmma_wait<0>();
    cuda::fence_operand(sums);
  }

 private:
  const int to_high;
  int in_weights, in_x = 0;  // Where this lane's first loads lie within a block.

  static __device__ cuda::SmemDescriptor descriptor(uint32_t x) {
    return cuda::SmemDescriptor::at(x, 8 * kBlockBytes);
  }

  static __device__ __forceinline__ void mma_16_bit(float (&sums)[kSums], const uint4 (&a)[4], uint32_t x) {
#pragma unroll
    for (int j = 0; j < kTokens / 8; ++j) {
      const uint4 b = cuda::ldmatrix<false>(x + cuda::kAtomBytes * j),
                  next_b = cuda::ldmatrix<false>((x ^ 64) + cuda::kAtomBytes * j);
      float second[4] = {};  // Two chains of products halve the latency.
      cuda::mma<kType>(sums + 4 * j, a[0], {b.x, b.y});
      cuda::mma<kType>(second, a[2], {next_b.x, next_b.y});
      cuda::mma<kType>(sums + 4 * j, a[1], {b.z, b.w});
      cuda::mma<kType>(second, a[3], {next_b.z, next_b.w});
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[4 * j + i] += second[i];
    }
  }

  __device__ __forceinline__ void mma_fp8(float (&products)[kSums], uint32_t weights, uint32_t x) const {
#pragma unroll
    for (float& product : products) product = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 low = load_shared_u128(weights ^ 64 * half),
                  high = load_shared_u128((weights ^ 64 * half) + to_high);
      const uint32_t lows[] = {low.x, low.y, low.z, low.w}, highs[] = {high.x, high.y, high.z, high.w};
      const auto widen = [&](int i) {
        return uint4{cuda::widen_e4m3_to<kType>(lows[i]), cuda::widen_e4m3_to<kType>(highs[i]),
                     cuda::widen_e4m3_to<kType, true>(lows[i]), cuda::widen_e4m3_to<kType, true>(highs[i])};
      };
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint4 a = widen(2 * i), next_a = widen(2 * i + 1);
#pragma unroll
        for (int j = 0; j < kTokens / 8; ++j) {
          const uint4 b = load_shared_u128(x + (in_x ^ half * kXBlockBytes ^ 16 * i) + cuda::kAtomBytes * j);
          cuda::mma<kType>(products + 4 * j, a, {b.x, b.y});
          cuda::mma<kType>(products + 4 * j, next_a, {b.z, b.w});
        }
      }
    }
  }

  static __device__ __forceinline__ void wgmma_16_bit(float (&sums)[kSums], const uint4 (&a)[4],
                                                      cuda::SmemDescriptor x) {
    cuda::fence_operand(sums);
    cuda::wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) cuda::wgmma<kType, false>(sums, a[i], x + 32 * i, true);
    cuda::wgmma_commit();
    finish(sums);
  }

  // wgmma reads x in order, so the weights come two at a time. Each half of a block is widened while the half
  // before it is multiplied. The last is still in flight when this returns.
  __device__ __forceinline__ void wgmma_fp8(float (&sums)[kSums], uint32_t weights, cuda::SmemDescriptor x,
                                            bool accumulates) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint4 a[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t low = weights ^ 16 * (4 * half + i), high = low + to_high;
        const auto load = [](uint32_t at) { return cuda::widen_e4m3_to<kType>(load_shared_u16(at)); };
        a[i] = {load(low), load(high), load(low + 8), load(high + 8)};
      }
      cuda::wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4; ++i)
        cuda::wgmma<kType, false>(sums, a[i], x + half * kXBlockBytes + 32 * i, accumulates || half + i > 0);
      cuda::wgmma_commit();
      if (accumulates) cuda::wgmma_wait<1>();
    }
  }
};

}  // namespace fi::linear
