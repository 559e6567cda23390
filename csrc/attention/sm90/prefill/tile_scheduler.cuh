// The prefill kernel's scheduler warp.
#pragma once

#include "attention/common/paged_kv.cuh"
#include "attention/common/query.cuh"
#include "attention/schedule/tile_scheduler.cuh"
#include "attention/sm90/prefill/shared.cuh"

namespace fi::attention::prefill {

// The scheduler goes through these phases, each a series of calls of `find`, which has room for one copy
// only.
enum Phase {
  kFirstTile,   // The work tile with the CTA's own number, looked for ahead of the PDL wait.
  kTotals,      // Past the end, to count the work tiles and the partial slots.
  kLaterTiles,  // Those that it claims from the queue.
  // Slot i stands for the slice of its tile that has its split's number. CTA b takes slots b and b + grid.
  kCombines,
};

template <class C>
__device__ __forceinline__ void schedule_work(const Params& p, const Launch& l, Shared<C>& shared) {
  TileScheduler scheduler(p, l);
  bool speculating = p.requests() <= 32, rewinds = true, had_work = false;
  if (!speculating) cuda::pdl_wait();
  Phase phase = kFirstTile;
  int number = blockIdx.x, work_tiles = 0, slots = 0, next_adopted = 0;
  unsigned n = 0;  // The entries that have gone into `queue`.
#pragma unroll 1
  for (;;) {
    WorkQueue& queue = phase == kCombines ? shared.combines : shared.work;
    if (phase == kFirstTile) scheduler.open();
    if (phase != kTotals) queue.producer_acquire(n);
    const bool found = number != INT32_MIN && scheduler.find(phase == kTotals ? INT32_MAX : number,
                                                             phase == kCombines, rewinds, queue[n]);
    rewinds = phase == kTotals;
    if (speculating) {
      speculating = false;
      cuda::pdl_wait();
      if ((rewinds = !scheduler.holds())) continue;
    }

    if (phase == kTotals) {
      work_tiles = scheduler.work_before, slots = scheduler.slots_before;
      if (slots) shared.residency.notify_if_last(l.counters, shared.residency.count_start(l.counters));
    } else if (phase == kCombines && !found) {
      // This CTA's slots are done, or those of one that it has adopted.
      number = slots ? shared.residency.next_adopted(next_adopted) : -1;
      next_adopted = number + 1, rewinds = true;
      if (number >= 0) continue;
    }
    if (phase != kTotals) {
      if (!found && threadIdx.x == 0) queue[n].segment.index = -1;
      queue.producer_commit(n++);
      had_work = found;
    }

    if (phase == kFirstTile) {
      phase = kTotals;
    } else if (phase == kCombines) {
      if (!found) return;
      number += gridDim.x;
    } else if (had_work) {
      // The later a work tile is claimed, the better the queue knows who is free. Each one taken draws a
      // ticket, so the counter wraps back to zero with the last.
      shared.work_wanted.wait((n - 1) % 2);
      number = gridDim.x;
      if (threadIdx.x == 0 && work_tiles > gridDim.x)
        number += atomicInc(l.counters.next_work_tile(), work_tiles - 1);
      number = cuda::uniform(number), phase = kLaterTiles;
    } else {
      if (slots) shared.residency.await_notice(l.counters);
      number = slots && shared.residency.all_resident() ? blockIdx.x : INT32_MIN;
      phase = kCombines, rewinds = true, n = 0;
    }
  }
}

}  // namespace fi::attention::prefill
