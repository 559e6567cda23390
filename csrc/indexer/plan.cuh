// A CTA finds its range: its threads make a prefix sum of the requests' costs together, one request each.
//
// A larger batch takes several passes. They run down from the last requests to find the total cost, and from
// pass 0 on up again, so pass -i and pass i have the same requests.
#pragma once

#include "core/index_words.h"
#include "cuda/sync.cuh"
#include "indexer/schedule.h"

namespace fi::indexer {

// A request past the last reads as an empty one.
__device__ __forceinline__ Request read_request(const Params& p, int index) {
  const bool real = index < p.batch;
  IndexWords begin, end, length;
  begin.load(p.cu_seqlens_q, index, real);
  end.load(p.cu_seqlens_q, index + 1, real);
  length.load(p.seq_lens, index, real);
  return Request::of(p, begin.saturated(p.cu_seqlens_q), end.saturated(p.cu_seqlens_q),
                     length.saturated(p.seq_lens));
}

// A range's part of a request.
struct alignas(16) Part {
  Units units;
  bool ends_range;
  Cut begin, end;
};

// In shared memory.
struct Plan {
  Part parts[kThreads];
  int64_t warp_costs[kWarps];
  // The range, from the start of the next pass. Before pass 0, `end` sums the costs.
  struct Range {
    int64_t begin, end;
  } kept;

  // For the whole CTA. From pass 0 on, this fills `parts` and returns the first that reaches into the range.
  __device__ __forceinline__ int make(const Params& p, const Tiling& t, int pass, bool first_pass) {
    const int first = abs(pass) * kThreads, my_warp = threadIdx.x / 32;
    const int warps = lesser<int>(ceil_div<unsigned>(p.batch - first, 32), kWarps);
    const bool has_requests = cuda::uniform(my_warp < warps);
    Part& part = parts[threadIdx.x];
    int64_t start = 0, cost = 0;
    if (has_requests) {
      part.units = Units::of(read_request(p, first + threadIdx.x));
      cost = part.units.cost(t);
      start = cuda::warp_inclusive_sum(cost) - cost;
      if (threadIdx.x % 32 == 31) warp_costs[my_warp] = start + cost;
    }
    __syncthreads();

    Range range{};
    bool before = false;
    if (has_requests) {
      if (!first_pass) range = kept;
      int64_t total = 0;
#pragma unroll 1
      for (int warp = 0; warp < warps; ++warp) {
        if (warp == my_warp) start += total;
        total += warp_costs[warp];
      }
      if (pass <= 0) range.end += total;
      if (pass == 0) {
        const int64_t share = t.share(range.end);
        range = {blockIdx.x * share, lesser((blockIdx.x + 1) * share, range.end)};
      }
      if (pass >= 0) {
        before = start + cost <= range.begin;
        part.begin = part.end = {};
        if (!before && cost > 0 && start < range.end) {
          const Units units = part.units;
          part.begin = units.cut(t, range.begin - start), part.end = units.cut(t, range.end - start);
        }
        part.ends_range = start + cost >= range.end;
        range = {range.begin - total, range.end - total};
      }
    }
    const int count = __syncthreads_count(before);
    if (threadIdx.x == 0) kept = range;
    return cuda::uniform(count);
  }
};

// For a whole CTA. Zeros come first, so that a token of no request, or of one with bad offsets, has a length.
__device__ __forceinline__ void write_lengths(const Params& p) {
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int token = threadIdx.x; token < p.tokens; token += kThreads) p.length_of(token) = 0;
  __syncthreads();
#pragma unroll 1
  for (int first = threadIdx.x / 32; first < p.batch; first += kThreads) {
    const Request mine = read_request(p, first + lane * kWarps);
#pragma unroll 1
    for (int i = 0; i < 32 && first + i * kWarps < p.batch; ++i) {
      const auto of_lane = [&](int x) { return __shfl_sync(cuda::kAllLanes, x, i); };
      const Request r{of_lane(mine.first_token), of_lane(mine.q_len), of_lane(mine.length)};
#pragma unroll 1
      for (int j = lane; j < r.q_len; j += 32)
        p.length_of(r.first_token + j) = r.length == kBadLength ? kBadLength : r.visible(j);
    }
  }
}

}  // namespace fi::indexer
