// The prefill kernel of GPUs without wgmma: FlashAttention-2's design on cp.async and mma.sync, with the
// work tiles, the splits and the combine of the Hopper kernel (schedule/work_tiles.h).
//
//   Head size   Warps   Keys per step   Columns of q in registers   Shared memory
//   64          4       64              64                          32 KB
//   128         4       32              64                          48 KB
//   192 / 128   4       32              64                          72 KB
//   256         8       32              256                         96 KB
//
// Every warp copies a share of the next step's K and V into one stage (copy.cuh), and multiplies its own rows
// by the other stage (mainloop.cuh). One barrier per step hands both over. Two CTAs share an SM, so that
// one's softmax runs during the other's products. With heads of up to 128 they do so even in Ada's 100 KB.
#pragma once

#include "attention/combine/combine.cuh"
#include "attention/schedule/tile_scheduler.cuh"
#include "attention/sm80/prefill/mainloop.cuh"

namespace fi::attention::mma_prefill {

// One warp draws the CTA's tickets. Those from 0 on are the work tiles, and the next are the partial slots,
// each of which stands for a slice to combine. So whoever waits for a split knows that a running CTA has it.
// Each CTA draws one ticket past the end, and the last of those sets the counter back to zero.
class Tickets {
 public:
  __device__ Tickets(const Params& p, const Launch& l)
      : scheduler(p, l), counter(l.counters.next_work_tile()) {}

  __device__ __forceinline__ void open() { scheduler.open(); }

  // Nothing waits for the ticket before `redeem`.
  __device__ __forceinline__ int draw() const { return threadIdx.x == 0 ? atomicAdd(counter, 1) : 0; }

  enum class Job : int { attend, combine, none };

  __device__ __forceinline__ Job redeem(int drawn, bool first, WorkTile& work) {
    const int ticket = cuda::uniform(drawn);
#pragma unroll 1
    for (bool rewinds = first; ticket < end; rewinds = true) {
      const bool combines = end < INT32_MAX;
      if (scheduler.find(ticket - work_tiles, combines, rewinds, work))
        return combines ? Job::combine : Job::attend;
      if (combines) break;
      work_tiles = scheduler.work_before, end = work_tiles + scheduler.slots_before;
    }
    if (threadIdx.x == 0 && ticket - end == gridDim.x - 1) *counter = 0;
    return Job::none;
  }

 private:
  prefill::TileScheduler scheduler;
  uint32_t* const counter;
  int work_tiles = 0, end = INT32_MAX;  // Known once a ticket has been past the work tiles.
};

// Accepted spills: under 100 bytes, of the scheduler's state and of constants that a step only reads.
template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kResidentBlocks)
    mma_prefill_kernel(const __grid_constant__ Params p, const __grid_constant__ Launch l) {
  extern __shared__ __align__(kRowBytes) uint8_t memory[];
  // Warp 0 writes the next while the others may still read this one.
  __shared__ WorkTile works[2];
  __shared__ Tickets::Job jobs[2];
  const int warp = cuda::warp_index();
  cuda::pdl_wait();
  cuda::pdl_launch_dependents();

  Tickets tickets(p, l);
  int ticket = tickets.draw();
  if (warp == 0) tickets.open();
#pragma unroll 1
  for (unsigned n = 0;; ++n) {
    const WorkTile& work = works[n % 2];
    if (warp == 0) {
      const Tickets::Job job = tickets.redeem(ticket, n == 0, works[n % 2]);
      if (threadIdx.x == 0) jobs[n % 2] = job;
    }
    __syncthreads();
    const auto job = Tickets::Job(cuda::uniform(int(jobs[n % 2])));
    if (job == Tickets::Job::none) return;
    if (job == Tickets::Job::attend) {
      Mainloop<C> mainloop(p, work, memory, warp);
      mainloop.run();
      ticket = tickets.draw();
      mainloop.epilogue(l.counters);
    } else {
      using Items = typename Mainloop<C>::Items;
      const int rows = lesser(work.segment.request.q_len * p.group.value - work.tile.first_row, kRows);
      combine_slice<C::kThreads, Items>(
          p, l.counters, {work.splits, work.first_slot, work.first_slot, 1}, rows * Items::kPerRow,
          work.split, work.splits, threadIdx.x,
          [&](int i) { return OutputRow::of(p, work.segment, QueryRow::of(p, work.segment, work.tile, i)); });
      ticket = tickets.draw();
    }
  }
}

}  // namespace fi::attention::mma_prefill

template <fi::DType kType>
void fi::attention::launch_mma_prefill(const Params& p, const Launch& l, Gpu gpu) {
  using namespace mma_prefill;
  static_assert(kShapes.size() == 4);
  static_switch<0, 1, 2, 3>(shape_of(p), [&]<int kShape> {
    using C = Config<kType, kShape>;
    cuda::launch<mma_prefill_kernel<C>>({l.blocks(), C::kThreads, l.shared_bytes}, gpu, p, l);
  });
}
