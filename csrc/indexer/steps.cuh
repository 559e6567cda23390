// A warp's work on 16 keys: the products, their weighted sums, and the stores.
#pragma once

#include "indexer/loads.cuh"

namespace fi::indexer {

// NaN stays NaN.
__device__ __forceinline__ float relu(float x) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
}

// A warp's keys in registers. Lane 4g + c has the scales of rows g and g + 8.
template <DType kOperand>
struct KeyFragments {
  uint4 values[4 * size_of(kOperand)];
  float scales[2];

  __device__ __forceinline__ explicit KeyFragments(const KeyTile& tile) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 raw = tile.fragment(i);
      if constexpr (kOperand == DType::e4m3) {
        values[i] = raw;
      } else {
        const uint4 a = cuda::widen_e4m3_to<kOperand>(raw.x, raw.y),
                    b = cuda::widen_e4m3_to<kOperand>(raw.z, raw.w);
        values[2 * i] = {a.x, a.z, a.y, a.w};
        values[2 * i + 1] = {b.x, b.z, b.y, b.w};
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) scales[i] = tile.scales[threadIdx.x % 32 / 4 + 8 * i];
  }
};

// Scores the keys from `first_key` on, for the columns from `begin` to `end`, in steps of `kWidth`. A step's
// instructions barely overlap its product, so all that can be is done once, ahead of the loop.
template <class Product, int kWidth>
__device__ __forceinline__ void run_steps(const Params& p, const Tiling& t, const Segment& s,
                                          const typename Product::Queries& queries,
                                          const KeyFragments<Product::kOperand>& keys, int first_key,
                                          int begin, int end) {
  const unsigned c = threadIdx.x % 4;
  // One, two or four lanes share a token. One stores both of its rows. Of more, the first totals and stores
  // row g, and the second row g + 8.
  const bool one_lane = kWidth > kBlockColumns && t.head_bits == ceil_log2(kWidth / 4);
  const bool four_lanes = t.head_bits == ceil_log2(kWidth), takes_high = c % 2 & !one_lane;
  const int token = (begin + c * (kWidth / 4)) >> t.head_bits,
            key = first_key + threadIdx.x % 32 / 4 + 8 * takes_high;
  // A lane stores a row in the steps that start before this column.
  const auto limit_of = [&](int key, bool stores) {
    const int limit = begin + ((min(s.tokens, s.keys - key) - token) << t.head_bits);
    return stores & (key < s.end) ? limit : 0;
  };
  const int limit = limit_of(key, (c < 2) | !four_lanes), high_limit = limit_of(key + 8, one_lane);
  const float scale = takes_high ? keys.scales[1] : keys.scales[0];
  char* score = reinterpret_cast<char*>(p.scores_of(s.last_token - token) + key);

  int column = begin;
#pragma unroll 1
  do {
    float dots[kWidth / 2];
    Product::multiply(dots, keys.values, queries, column);
    float sums[2][2] = {};
#pragma unroll
    for (int j = 0; j < kWidth / 16; ++j) {
      const float4 four = reinterpret_cast<const float4*>(queries.weights + column)[4 * j + c];
      const float weight[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i / 2 % 2][i % 2] += weight[i / 4 * 2 + i % 2] * relu(dots[8 * j + i]);
    }
    const float low = sums[0][0] + sums[0][1], high = sums[1][0] + sums[1][1];
    const float theirs = __shfl_xor_sync(cuda::kAllLanes, takes_high ? low : high, 1);
    float total = (takes_high ? high : low) + (one_lane ? 0.f : theirs);
    if (four_lanes) total += __shfl_xor_sync(cuda::kAllLanes, total, 2);
    if (column < limit) reinterpret_cast<float*>(score)[0] = total * scale;
    if (kWidth > kBlockColumns && column < high_limit)
      reinterpret_cast<float*>(score)[8] = high * keys.scales[1];
    score -= t.step_stride;
    column += kWidth;
  } while (kWidth > kBlockColumns && column < end);
}

}  // namespace fi::indexer
