// A CTA finds its stream-K range: all of its threads make a prefix sum of the requests' costs together.
#pragma once

#include "attention/schedule/stream_k.h"
#include "cuda/sync.cuh"

namespace fi::attention {

// In shared memory. A batch of up to `kKept` requests is kept here, and a larger one is read again as needed.
template <int kThreads, int kCheckers, int kKept, bool kFixedSplits>
struct Plan {
  // The first `kCheckers` warps can check a plan that was made ahead of the PDL wait, a request to a thread.
  static constexpr int kCheckedRequests = 32 * kCheckers;

  CtaRange<kFixedSplits> range;
  Segment start;  // Empty, and at a request not after the range's first.
  int64_t warp_costs[kThreads / 32];
  Request requests[kKept];
  cuda::Mbarrier checked;  // Those warps have set `changed`.
  int changed;

  // For one thread, before `make`.
  __device__ void init() { checked.init_for_warps(kCheckers), changed = 0; }

  // Sets `range` and `start`, and ends with a barrier. Each thread takes a strip of consecutive requests.
  // Returns what it read of the first of them.
  __device__ __forceinline__ RawRequest make(const Params& p, const Tiling& t, const Divisor& teams,
                                             int team) {
    const int strip = ceil_div<unsigned>(p.requests(), kThreads);
    const int begin = threadIdx.x * strip, end = lesser(begin + strip, p.requests());
    RawRequest raw{};
    Request request{};
    int64_t strip_cost = 0;
#pragma unroll 1
    for (int i = end - 1; i >= begin; --i) {
      raw = RawRequest::load(p, i);
      request = raw.checked(p, i);
      if (threadIdx.x < kKept) requests[threadIdx.x] = request;
      strip_cost += t.cost(p, request);
    }
    const int warp = threadIdx.x / 32;
    const bool warp_has_requests = 32 * warp * strip < p.requests();
    int64_t position = warp_has_requests ? cuda::warp_inclusive_sum(strip_cost) : 0;
    if (threadIdx.x % 32 == 31) warp_costs[warp] = position;
    // The first warp alone need not wait for those that prefetch.
    p.requests() > 32 ? __syncthreads() : __syncwarp();

    if (begin < end) {
      int64_t length = 0;
      position -= strip_cost;
#pragma unroll 1
      for (int i = 0; 32 * i * strip < p.requests(); ++i) {
        if (i == warp) position += length;
        length += warp_costs[i];
      }
      // The thread whose strip holds the range's beginning publishes it.
      const auto mine = CtaRange<kFixedSplits>::of(t, length, teams, team);
      if (mine.begin == mine.end ? threadIdx.x == 0
                                 : position <= mine.begin && mine.begin < position + strip_cost)
        range = mine, start = {request, begin, 0, position, 0, 0};
    }
    __syncthreads();
    return raw;
  }

  __device__ __forceinline__ bool seek(const Params& p, const Tiling& t, int64_t at, Segment& s) const {
    struct {
      const Params& p;
      const Request* kept;
      __device__ Request operator[](int i) const {
        return p.requests() <= kKept ? kept[i] : read_request(p, i);
      }
    } source{p, requests};
    return range.seek(p, t, source, at, s);
  }

  // For each of those warps, once, after the PDL wait. `seen` is what `make` returned.
  __device__ __forceinline__ void check(const Params& p, const RawRequest& seen) {
    const bool speculated = threadIdx.x < p.requests() && p.requests() <= kCheckedRequests;
    if (speculated && RawRequest::load(p, threadIdx.x) != seen) atomicOr(&changed, 1);
    checked.arrive_after_warp();
  }
  __device__ __forceinline__ bool holds() {
    checked.wait(0);
    return !cuda::uniform(changed);
  }
};

}  // namespace fi::attention
