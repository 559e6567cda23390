// How one warp of a prefill kernel finds the work tiles of work_tiles.h, from the true lengths.
#pragma once

#include "attention/host/choose.h"
#include "attention/schedule/work_tiles.h"
#include "cuda/sync.cuh"

namespace fi::attention::prefill {

// Finds work tiles by their number in the queue, or by their partial slot. The numbers that it is asked for
// only go up, so the warp moves through the batch in windows of 32 requests, one to a lane.
class TileScheduler {
 public:
  __device__ TileScheduler(const Params& p, const Launch& l) : p(p), l(l), t(l.tiling) {}

  // Reads the batch, and decides how finely to split it.
  __device__ __forceinline__ void open() {
    float steps = 0;  // Rounded up throughout.
#pragma unroll 1
    for (int index = (p.requests() - 1) / 32 * 32 + lane; index >= 0; index -= 32) {
      request = request_at(index);
      steps = __fmaf_ru(__int2float_ru(WorkTiles::of(p, t, request, INT32_MAX).count()),
                        __int2float_ru(t.steps(request)), steps);
    }
    loaded = 0, split_steps = INT32_MAX;
    if (l.counters.items == 0) return;
    const float total = cuda::warp_reduce_sum(steps, 1, 32) * (1 + 0x1p-16f);
    const int half_share = lesser(__float2int_ru(__fdividef(total, 2 * gridDim.x)), kMaxKeys);
    if (p.requests() > 32) {
      split_steps = greater(half_share, 4 * kMinSplitSteps);
    } else if (__any_sync(cuda::kAllLanes, t.steps(request) >= greater(2 * half_share, kShortestSplitTile))) {
      choose_split_steps(half_share);
    }
  }

  // Looks for number `number` from the start of the batch if `rewinds`, and otherwise from the last one
  // found. Past the last it returns false, with the batch's totals in `work_before` and `slots_before`.
  __device__ __forceinline__ bool find(int number, bool by_slot, bool rewinds, WorkTile& found) {
    if (rewinds) window = work_before = slots_before = 0;
#pragma unroll 1
    for (; window < p.requests(); window += 32) {
      if (loaded != window) request = request_at((loaded = window) + lane);
      const WorkTiles tiles = WorkTiles::of(p, t, request, split_steps);
      const int work_end = work_before + cuda::warp_inclusive_sum(tiles.count());
      const int slots_end = slots_before + cuda::warp_inclusive_sum(tiles.partial_slots());
      const int end = by_slot ? slots_end : work_end,
                first = end - (by_slot ? tiles.partial_slots() : tiles.count());
      const bool mine = first <= number && number < end;
      if (mine)
        found = tiles.at(p, t, request, window + lane, number - first, slots_end - tiles.partial_slots(),
                         p.batch_invariant ? 1 << t.keys_log2 : greater(l.box_keys, 1));
      if (__any_sync(cuda::kAllLanes, mine)) return true;
      work_before = __shfl_sync(cuda::kAllLanes, work_end, 31);
      slots_before = __shfl_sync(cuda::kAllLanes, slots_end, 31);
    }
    return false;
  }

  // After `open` and the PDL wait, of a batch that fits the window: whether it is still what was read.
  __device__ __forceinline__ bool holds() const {
    return __all_sync(cuda::kAllLanes, request_at(lane) == request);
  }

  int work_before, slots_before;

 private:
  const Params& p;
  const Launch& l;
  const Tiling& t;
  const int lane = threadIdx.x % 32;
  Request request;  // Number `loaded + lane`.
  int split_steps, window, loaded;

  __device__ __forceinline__ Request request_at(int index) const {
    return index < p.requests() ? read_request(p, index) : Request{};
  }

  // The quickest of no splits, one work tile per CTA, and two. A causal request's tiles see half of its own
  // tokens.
  __device__ __forceinline__ void choose_split_steps(int half_share) {
    const int steps = t.steps(request),
              mean = greater(steps - (p.causal ? request.q_len >> (t.keys_log2 + 1) : 0), 1);
    const float own_steps = float(WorkTiles::of(p, t, request, INT32_MAX).count()) * mean;
    const float all_steps = cuda::warp_reduce_sum(own_steps, 1, 32);
    float best = INFINITY;
#pragma unroll 1
    for (int per_cta = 0; per_cta <= 2; ++per_cta) {
      const int candidate = per_cta ? greater(2 * half_share >> (per_cta - 1), kMinSplitSteps) : INT32_MAX;
      const WorkTiles tiles = WorkTiles::of(p, t, request, candidate);
      const int length = tiles.count() ? ceil_div<unsigned>(steps, tiles.splits) : 0;
      const int longest = __reduce_max_sync(cuda::kAllLanes, length);
      const bool is_long = length > longest / 2;
      const float time =
          makespan(__reduce_add_sync(cuda::kAllLanes, tiles.count()), all_steps,
                   __reduce_add_sync(cuda::kAllLanes, is_long ? tiles.count() : 0),
                   cuda::warp_reduce_sum(is_long ? own_steps : 0, 1, 32), longest, per_cta, gridDim.x);
      if (time < best) best = time, split_steps = candidate;
    }
  }
};

}  // namespace fi::attention::prefill
