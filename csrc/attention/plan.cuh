// A block finds its run: all of its threads scan the batch's lengths together.
#pragma once

#include "attention/schedule.h"
#include "cuda/sync.cuh"

namespace fi::attention {

// In shared memory.
template <int kThreads>
struct Plan {
  Run run;
  Segment first;
  int64_t warp_costs[kThreads / 32];

  // Returns the last request that this thread read. Ends with a barrier.
  __device__ __forceinline__ Request make(const Params& p, const Tiling& t, int block) {
    const int strip = ceil_div(p.requests(), kThreads);
    const int begin = threadIdx.x * strip, end = lesser(begin + strip, p.requests());
    Request request{};
    int64_t cost = 0;
#pragma unroll 1
    for (int i = begin; i < end; ++i) {
      request = read_request(p, i);
      cost += t.cost(p, request);
    }
    int64_t position = cuda::lanes_scan(cost);
    if (threadIdx.x % 32 == 31) warp_costs[threadIdx.x / 32] = position;
    __syncthreads();

    int64_t length = 0;
    position -= cost;
#pragma unroll
    for (int warp = 0; warp < kThreads / 32; ++warp) {
      length += warp_costs[warp];
      if (warp < threadIdx.x / 32) position += warp_costs[warp];
    }
    const Run mine = Run::of(Line::among(length, gridDim.x), block);
    if (mine.begin == mine.end) {
      if (threadIdx.x == 0) run = mine, first = {{}, 0, 0, mine.end, 0, 0};
    } else if (position <= mine.begin && mine.begin < position + cost) {
      int index = end - 1;
      position += cost - t.cost(p, request);
#pragma unroll 1
      while (position > mine.begin && index > begin) {
        request = read_request(p, --index);
        position -= t.cost(p, request);
      }
      run = mine;
      first = mine.first(t, request, index, lesser(position, mine.begin));
    }
    __syncthreads();
    return request;
  }

  // Whether a plan made ahead of the dependency wait still holds. `seen` is what `make` returned.
  // Ends with a barrier.
  static __device__ __forceinline__ bool holds(const Params& p, const Request& seen) {
    const bool same = threadIdx.x >= p.requests() || read_request(p, threadIdx.x) == seen;
    return __syncthreads_and(same && p.requests() <= kThreads);
  }
};

}  // namespace fi::attention
