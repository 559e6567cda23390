// A warp's tile of a row in unsorted.cu, and the histogram bins of its values.
#pragma once

#include <cfloat>

#include "cuda/memory.cuh"
#include "topk/row.cuh"
#include "topk/warp.cuh"

namespace fi::topk {

constexpr int kPerLane = 32, kTile = 32 * kPerLane, kBins = 1024;

// A lane's values as fp32 bits, and then their bins in the same registers.
using Words = uint32_t[kPerLane];

constexpr uint32_t kMinusInfinity = 0xff800000;

// A row as tiles that start on a vector of four values. Eight lanes load 256 consecutive values between them,
// a vector each at a time.
template <DType kType>
struct Tiles {
  static constexpr int kBytes = size_of(kType);

  const char* data;
  int skew, end;  // The row's values, counted from `data`.

  static __device__ Tiles of(const Extent& row) {
    const int skew = reinterpret_cast<uintptr_t>(row.data) / kBytes % 4;
    return {row.data - skew * kBytes, skew, skew + row.length};
  }

  __device__ int count() const { return ceil_div<unsigned>(end, kTile); }

  // The id of the first of the values that `in_order` gives to this lane.
  __device__ int first_id(int tile) const { return kTile * tile + kPerLane * (threadIdx.x % 32) - skew; }

  __device__ void prefetch(int tile) const {
    if (const int at = first_id(tile) + 2 * skew; at < end) cuda::prefetch_l2(data + at * kBytes);
  }

  // Returns a bit for each value that is in the row. The others are -inf.
  __device__ __forceinline__ uint32_t load(int tile, Words& x) const {
    const int first = kTile * tile + threadIdx.x % 32 / 8 * 256 + threadIdx.x % 8 * 4;
    const char* const from = data + first * kBytes;
    if (kTile * tile >= skew && kTile * (tile + 1) <= end) {
#pragma unroll
      for (int i = 0; i < kPerLane; i += 4) {
        if constexpr (kBytes == 4) {
          const uint4 v = *reinterpret_cast<const uint4*>(from + 8 * i * kBytes);
          x[i] = v.x, x[i + 1] = v.y, x[i + 2] = v.z, x[i + 3] = v.w;
        } else {
          const uint2 v = *reinterpret_cast<const uint2*>(from + 8 * i * kBytes);
          const float2 low = cuda::unpack(kType, v.x), high = cuda::unpack(kType, v.y);
          x[i] = __float_as_uint(low.x), x[i + 1] = __float_as_uint(low.y);
          x[i + 2] = __float_as_uint(high.x), x[i + 3] = __float_as_uint(high.y);
        }
      }
      return ~0u;
    }
    const auto before = [&](int bound) {
      const int distance = greater(bound - first, 0);
      return __funnelshift_lc(~0u, 0, distance / 32 * 4 + lesser(distance % 32, 4));
    };
    const uint32_t inside = before(end) & ~before(skew);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      x[i] = inside >> i & 1 ? __float_as_uint(cuda::load_float(kType, from + (i / 4 * 32 + i % 4) * kBytes))
                             : kMinusInfinity;
    }
    return inside;
  }
};

// Takes a bit for each value that `Tiles::load` gave, and returns those of 32 consecutive values: eight lanes
// transpose their nibbles.
__device__ __forceinline__ uint32_t in_order(uint32_t bits) {
  bits = __byte_perm(bits, __shfl_xor_sync(cuda::kAllLanes, bits, 4), threadIdx.x & 4 ? 0x3276 : 0x5410);
  bits = __byte_perm(bits, __shfl_xor_sync(cuda::kAllLanes, bits, 2), threadIdx.x & 2 ? 0x3715 : 0x6240);
  const uint32_t other = __shfl_xor_sync(cuda::kAllLanes, bits, 1),
                 own = threadIdx.x & 1 ? 0xf0f0f0f0 : 0x0f0f0f0f;
  return (bits & own) | (__funnelshift_l(other, other, threadIdx.x & 1 ? 28 : 4) & ~own);
}

// Maps values to bins, the best to bin 0 and equal values to one bin. Any such map gives the exact result,
// and a good one leaves few values in the bin of the k-th. Bins are counted in bytes.
struct Binning {
  float scale = 0, offset = 0;  // The first histogram is linear in the values.
  uint32_t high = 0;            // Later ones are linear in the keys, from this one down.
  int shift = -1;

  __device__ bool is_chosen() const { return scale < 0 || shift >= 0; }

  // Each lane has a value of the row. The bins reach well above them, where the k-th of a long row is.
  static __device__ __forceinline__ Binning around(float sample) {
    const bool counts = fabsf(sample) <= FLT_MAX;
    const float most = warp_max(counts ? sample : -INFINITY), least = -warp_max(counts ? -sample : -INFINITY);
    const float range = fmaxf(fmaxf(most - least, fabsf(most) * 0x1p-20f), 0x1p-100f);
    const float scale = __fdividef(-1, 2.85f * range), offset = -scale * (most + 1.75f * range);
    if (__popc(__ballot_sync(cuda::kAllLanes, counts)) >= 4 && scale < 0 && fabsf(offset) <= FLT_MAX)
      return {scale, offset};
    return {-FLT_MIN, 0.5f};  // This still parts a mask's -inf from the rest.
  }

  // 512 bins at most, so that those for the keys above and below hold no others.
  static __device__ __forceinline__ Binning between(uint32_t low, uint32_t high) {
    return {.high = high, .shift = greater(23 - __clz(high - low), 0)};
  }

  template <int kCount>
  __device__ __forceinline__ void map(uint32_t (&words)[kCount]) const {
    if (shift < 0) {
      // Saturation turns NaN into 0. The bits of a subnormal product are an integer.
#pragma unroll
      for (uint32_t& word : words) {
        const float share = __saturatef(fmaf(__uint_as_float(word), scale, offset));
        word = __float_as_uint(fmaf(share, __uint_as_float(4 * kBins - 1), 0.f)) & ~3;
      }
    } else {
#pragma unroll
      for (uint32_t& word : words) {
        const uint32_t key = key_of(__uint_as_float(word));
        word = key > high ? 0 : 4 * min((high - key) >> shift, kBins - 2) + 4;
      }
    }
  }
};

// A lane's bins, two to a word. As fp16 they keep their order, and one instruction compares both.
struct PackedBins {
  uint32_t pairs[kPerLane / 2];
  uint32_t inside;  // What `Tiles::load` returned.

  __device__ __forceinline__ void pack(const Words& bins) {
#pragma unroll
    for (int i = 0; i < kPerLane / 2; ++i) pairs[i] = bins[i + kPerLane / 2] * 0x10000 + bins[i];
  }

  // A bit for each value of the row whose bin is before `bound`.
  __device__ __forceinline__ uint32_t before(uint32_t bound) const {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kPerLane / 2; ++i) {
      uint32_t less;
      asm("set.lt.u32.f16x2 %0, %1, %2;" : "=r"(less) : "r"(pairs[i]), "r"(bound * 0x10001));
      bits |= less & 0x10001 << i;
    }
    return bits & inside;
  }
};

}  // namespace fi::topk
