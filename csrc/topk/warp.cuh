// One warp picks the best 32 or fewer of up to 1024 values. Lane i holds the values from `kCount * i` on.
#pragma once

#include "cuda/numeric.cuh"
#include "cuda/sync.cuh"
#include "topk/params.h"

namespace fi::topk {

// Keys order as the values do. Adding 0 turns -0 into 0, and any NaN into the one above infinity.
// No value has the key 0, which marks a place that is not eligible.
__device__ __forceinline__ uint32_t key_of(float x) {
  const int bits = __float_as_int(__fadd_rn(x, 0.f));
  return bits ^ (bits >> 31 | 0x80000000);
}

__device__ __forceinline__ float warp_max(float x) {
  const int key = __reduce_max_sync(cuda::kAllLanes, key_of(x));
  return __int_as_float(key ^ (~key >> 31 | 0x80000000));
}

// Of fp32, fp16 or bf16. The general `size_of` is a tree of branches.
__device__ __forceinline__ int float_bytes(DType type) { return type == DType::f32 ? 4 : 2; }

// A lane's values as they lie in memory. Only `widen` waits for them, so several rows can be in flight.
template <int kCount>
class LaneValues {
 public:
  // Those of `row` from `first` on, and `filler` from `end` on.
  __device__ __forceinline__ void load(DType type, const char* row, int first, int end, float filler) {
    if (type == DType::f32) {
      load_as(reinterpret_cast<const uint32_t*>(row) + first, end - first, __float_as_uint(filler));
    } else {
      load_as<uint16_t>(reinterpret_cast<const uint16_t*>(row) + first, end - first,
                        cuda::pack(type, filler, filler));
    }
  }

  __device__ __forceinline__ void widen(DType type, float (&x)[kCount]) const {
    if (type == DType::f32) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) x[i] = __uint_as_float(words[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        const float2 pair = cuda::unpack(type, words[i / 2]);
        x[i] = pair.x, x[i + 1] = pair.y;
      }
    }
  }

 private:
  uint32_t words[kCount];

  template <class Element>
  __device__ __forceinline__ void load_as(const Element* from, int count, Element filler) {
    constexpr int kWords = kCount * sizeof(Element) / 4, kWidth = lesser(kWords & -kWords, 4);
    struct alignas(4 * kWidth) Vector {
      uint32_t words[kWidth];
    };
    if (count >= kCount && reinterpret_cast<uintptr_t>(from) % sizeof(Vector) == 0) {
#pragma unroll
      for (int i = 0; i < kWords; i += kWidth) {
        const Vector vector = reinterpret_cast<const Vector*>(from)[i / kWidth];
#pragma unroll
        for (int j = 0; j < kWidth; ++j) words[i + j] = vector.words[j];
      }
    } else {
      const auto at = [&](int i) -> uint32_t { return i < count ? from[i] : filler; };
#pragma unroll
      for (int i = 0; i < kWords; ++i)
        words[i] = sizeof(Element) == 4 ? at(i) : at(2 * i) | at(2 * i + 1) << 16;
    }
  }
};

// Subtracting `bound` wraps the keys below it round to the top, so each key takes one add-and-max.
// With none below, the result is the largest key of all.
template <int kCount>
__device__ __forceinline__ uint32_t distance_to_next(const uint32_t (&keys)[kCount], uint32_t bound) {
  constexpr int kChains = kCount >= 8 ? 2 : 1;
  uint32_t best[kChains] = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) best[i % kChains] = __viaddmax_u32(keys[i], -bound, best[i % kChains]);
  return max(best[0], best[kChains - 1]);
}

// In each of these, lane j < k gets the index of the j-th best key. At least k keys are eligible.

// The keys of 16-bit values have ten bits to spare, and with the index in them no two are equal.
template <int kCount>
__device__ __forceinline__ int select_short_keys(uint32_t (&keys)[kCount], int k) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < kCount; ++i) keys[i] = (keys[i] | 1023) - (kCount * lane + i);
  uint32_t bound = 0, mine = 0;
#pragma unroll 2
  for (int j = 0; j < k; ++j) {
    bound += __reduce_max_sync(cuda::kAllLanes, distance_to_next(keys, bound));
    if (j == lane) mine = bound;
  }
  return ~mine & 1023;
}

template <int kCount>
__device__ __forceinline__ int select_with_ties(uint32_t (&keys)[kCount], int k) {
  const int lane = threadIdx.x % 32;
  int mine = 0;
#pragma unroll 1
  for (int j = 0; j < k; ++j) {
    const uint32_t best = __reduce_max_sync(cuda::kAllLanes, distance_to_next(keys, 0));
    int place = kMaxExperts;
#pragma unroll
    for (int i = kCount - 1; i >= 0; --i) place = keys[i] == best ? i : place;
    const int index = __reduce_min_sync(cuda::kAllLanes, kCount * lane + place);
#pragma unroll
    for (int i = 0; i < kCount; ++i) keys[i] = index - kCount * lane == i ? 0 : keys[i];
    if (j == lane) mine = index;
  }
  return mine;
}

// Finds the k best distinct keys, which are the answer unless one of them occurs twice.
// `shared` is the warp's, and has room for all keys.
template <int kCount>
__device__ __forceinline__ int select_long_keys(uint32_t (&keys)[kCount], int k, uint32_t* shared) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < kCount; ++i) shared[32 * i + lane] = keys[i];
  uint32_t bound = 0, mine = 0, owner_lanes = 1;
#pragma unroll 2
  for (int j = 0; j < k; ++j) {
    const uint32_t own = distance_to_next(keys, bound), best = __reduce_max_sync(cuda::kAllLanes, own);
    const uint32_t lanes = __ballot_sync(cuda::kAllLanes, own == best);
    bound += best;
    if (j == lane) mine = bound, owner_lanes = lanes;
  }
  __syncwarp();
  const int owner_lane = __ffs(owner_lanes) - 1;
  uint32_t places = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) places |= shared[32 * i + owner_lane] == mine ? 1u << i : 0;
  const bool tied = lane < k && __popc(owner_lanes) + __popc(places) > 2;
  return __any_sync(cuda::kAllLanes, tied) ? select_with_ties(keys, k)
                                           : kCount * owner_lane + __ffs(places) - 1;
}

constexpr int kWarpsPerBlock = 4;

// Calls `launch.operator()<kCount>()` with the fewest values per lane that cover `columns`: a power
// of two, or 12 for the 384 experts of several models.
template <int kCount = 2, class Launch>
void with_lane_count(int columns, Launch launch) {
  if constexpr (kCount < 32) {
    if (columns > 32 * kCount)
      return with_lane_count < kCount == 8 || kCount == 12 ? kCount + 4 : 2 * kCount > (columns, launch);
  }
  launch.template operator()<kCount>();
}

}  // namespace fi::topk
