// The decode kernel: a persistent block plans its run, streams it through four pipes, and merges.
#pragma once

#include "attention/decode/loader.cuh"
#include "attention/decode/math.cuh"
#include "attention/merge.cuh"
#include "attention/plan.cuh"
#include "cuda/launch.h"

namespace fi::attention::decode {

template <class C>
struct Control {
  Plan<kThreads> plan;
  Ring rings[kPipes];
  RollCall roll_call;
  // A unit's rows are numbered with its tiles innermost, so that those that exist come first.
  Destination rows[C::kRows * kPipes];
  float2 statistics[kPipes][C::kRows];
};

// A short request is all latency, and a lone warp retires about 500 instructions in a microsecond. So the
// first plan is a guess, made while the previous kernel may still be writing the lengths, and each warp
// works out its addresses from it before it waits. In the rare case that the guess was wrong, all start over.
template <class C>
class Block {
 public:
  __device__ Block(const Params& p, const Launch& l, Control<C>& control, uint8_t* stages)
      : p(p), l(l), t(l.tiling), control(control), plan(control.plan), stages(stages) {}

  __device__ __forceinline__ void operator()() {
    if (warp == 2 * kPipes - 1) {
      static_assert(kPipes * kMaxStages == 32);
      control.rings[lane / kMaxStages].full[lane % kMaxStages].init(32);
      control.rings[lane / kMaxStages].empty[lane % kMaxStages].init(1);
      if (lane == 0) control.roll_call.init();
    }
    int block = blockIdx.x;
    bool adopting = false;
#pragma unroll 1
    for (guessing = true;; guessing = false) {
      seen = plan.make(p, t, l.blocks, block);
      Segment s = plan.first;
      if (adopting) {
        while (plan.advance(p, t, s)) continue;
      } else if (!(warp < kPipes ? compute(s) : load(s))) {
        continue;
      }
      if (!control.roll_call.may_wait()) return;
      merge(s, block);
      block = control.roll_call.next_adopted(adopting ? block + 1 : 0);
      if (block < 0) return;
      adopting = true;
      __syncthreads();
    }
  }

 private:
  const Params& p;
  const Launch& l;
  const Tiling& t;
  Control<C>& control;
  Plan<kThreads>& plan;
  uint8_t* const stages;
  const int warp = cuda::warp_index(), pipe = warp & (kPipes - 1), lane = threadIdx.x % 32;
  bool guessing;
  RawRequest seen;

  __device__ uint8_t* stage(int owner, int index) const { return stages + (index * kPipes + owner) * C::kStageBytes; }

  // The items of a segment's unit.
  __device__ int items(const Segment& s) const {
    return lesser(s.request.q_len * p.group.value, C::kRows) * C::kItemsPerRow << t.tiles_log2;
  }

  // Each role goes from the run's first segment to its last, or returns false if the guess was wrong.
  __device__ __forceinline__ bool load(Segment& s) {
    Ring& ring = control.rings[pipe];
    cuda::RingPosition at;
    const int stride = 1 << t.keys_log2, lookup_stride = l.lookup_steps * stride;
    do {
      const Assignment tile = Assignment::of(p, t, s, pipe, C::kKeys);
      const Loader<C> loader(p, l, s, tile);
      int key = tile.first_key(t, s, s.first_step);
      const int end = tile.first_key(t, s, s.end_step);
      const int release_key = tile.first_key(t, s, clamp<int64_t>(plan.run.end - s.position - l.release_steps, 0, s.end_step));
      PageIds ids = loader.look_up(key);
      prefetch_queries(s, tile);
      if (guessing) {
        // A short run is bound by latency, which the prefetches of the launch after it only add to.
        const int steps = plan.run.end - plan.run.begin > 3 * l.prefetch_steps ? l.prefetch_steps : l.prefetch_steps / 2;
#pragma unroll 1
        for (int ahead = key; ahead < lesser(end, key + steps * stride); ahead += stride) {
          loader.prefetch(ahead, loader.locate(ahead, ids));
        }
        cuda::wait_for_inputs();
        if (release_key <= key) cuda::release_next_kernel();
        ids = loader.look_up(key);
        if (!plan.holds(p, seen)) return false;
        guessing = false;
      }
#pragma unroll 1
      while (key < end) {
        const int lookup_end = lesser(key + lookup_stride, end);
        const PageIds next = lookup_end < end ? loader.look_up(lookup_end) : ids;
#pragma unroll 1
        for (; key < lookup_end; key += stride) {
          const KeyRows rows = loader.locate(key, ids);
          ring.empty[at.stage].wait(at.parity ^ 1);
          loader.fill(stage(pipe, at.stage), ring.full[at.stage], key, rows);
          at.advance(l.stages);
          if (key >= release_key) cuda::release_next_kernel();
        }
        ids = next;
      }
    } while (plan.advance(p, t, s));
    cuda::release_next_kernel();
    if (pipe == 0 && lane == 0) control.roll_call.listen(l.counters);
    __syncwarp();
    return true;
  }

  __device__ __forceinline__ void prefetch_queries(const Segment& s, const Assignment& tile) const {
    const QueryRow row = QueryRow::of(p, s, tile, lane % C::kRows);
    const int at = lane / C::kRows * 128;
    if (row.exists && at < 2 * p.head_dim) cuda::prefetch_line(row.in_q(p, s) + at);
  }

  __device__ __forceinline__ bool compute(Segment& s) {
    Ring& ring = control.rings[pipe];
    cuda::RingPosition at;
    do {
      const Assignment tile = Assignment::of(p, t, s, pipe, C::kKeys);
      Accumulator<C> accumulator(p, s, tile);
      const Part part = part_of(t, s);
      const int count = items(s), last_key = tile.first_key(t, s, s.end_step - 1);
      const bool calls_roll = guessing && pipe == kPipes - 1;
      if (guessing) cuda::wait_for_inputs();
      const uint32_t ticket = calls_roll ? control.roll_call.check_in(l.counters) : 0;
      const bool holds = !guessing || plan.holds(p, seen);
      accumulator.load_queries(p, tile);
      if (calls_roll) control.roll_call.announce(l.counters, ticket);
      if (!holds) return false;
      guessing = false;
      if (s.empty()) continue;

      if (part == kWhole && tile.key_offset == 0 && lane < C::kRows) {
        control.rows[(lane << t.tiles_log2) + tile.slot] = QueryRow::of(p, s, tile, lane).destination(p, s, tile);
      }
      accumulator.begin(p);
      const int rows = tile.exists ? s.request.q_len * p.group.value - tile.first_row : 0;
      if (part != kWhole && tile.key_offset == 0 && lane < C::kRows) {
        control.rows[(lane << t.tiles_log2) + tile.slot].out = lane < rows ? p.out.data : nullptr;
      }
#pragma unroll 1
      for (int key = tile.first_key(t, s, s.first_step);; key += 1 << t.keys_log2) {
        ring.full[at.stage].wait(at.parity);
        accumulator.add_stage(p, cuda::shared_address(stage(pipe, at.stage)), key);
        __syncwarp();
        if (key == last_key) break;
        if (lane == 0) ring.empty[at.stage].arrive();
        at.advance(l.stages);
      }
      // The last stage is held back to carry the results from warp to warp.
      accumulator.spill(reinterpret_cast<float*>(stage(pipe, at.stage)), control.statistics[pipe]);
      cuda::sync_warps<2, 32 * kPipes>();
      finish(part, count, at.stage);
      cuda::sync_warps<2, 32 * kPipes>();
      if (lane == 0) ring.empty[at.stage].arrive();
      at.advance(l.stages);
    } while (plan.advance(p, t, s));
    return true;
  }

  // Sums the pipes that shared a tile's keys, and writes the output or posts the partial result.
  __device__ __forceinline__ void finish(Part part, unsigned count, int spilled) const {
    const unsigned column = threadIdx.x % C::kItemsPerRow * 4;
#pragma unroll 1
    for (unsigned item = threadIdx.x; item < count; item += 32 * kPipes) {
      const unsigned unit_row = item / C::kItemsPerRow, row = unit_row >> t.tiles_log2;
      const unsigned slot = unit_row - (row << t.tiles_log2);
      const Destination destination = control.rows[unit_row];
      Partial parts[kPipes];
#pragma unroll
      for (int i = 0; i < kPipes; ++i) {
        const unsigned from = slot + (i << t.tiles_log2);
        const float2 statistics = control.statistics[from % kPipes][row];
        const float* sums = reinterpret_cast<const float*>(stage(from % kPipes, spilled)) + spill_index<C>(row, column);
        // A pipe that comes round again gets no weight.
        parts[i] = {from < kPipes ? statistics.x : -INFINITY, statistics.y, *reinterpret_cast<const float4*>(sums)};
      }
      const Partial all = Partial::total(parts);
      if (!destination.wants(p, column)) continue;
      if (part == kWhole) {
        destination.write(p, column, all);
      } else {
        Mailbox::of(l.counters, blockIdx.x, part, item).write(Mail::of(all));
      }
    }
  }

  // The loaders are done first and have their addresses ready when the mail comes, so they are numbered first.
  __device__ __forceinline__ void merge(const Segment& last, int block) const {
    Segment s = plan.first;
#pragma unroll 1
    for (;; s = last) {
      if (!s.empty() && part_of(t, s) != kWhole) {
        merge_slice<kThreads, C::kItemsPerRow>(
            p, l.counters, plan.run.sharers(t, s), block, items(s), threadIdx.x ^ (32 * kPipes), [&](int unit_row) {
              const Assignment tile = Assignment::of(p, t, s, unit_row, C::kKeys);
              return QueryRow::of(p, s, tile, unit_row >> t.tiles_log2).destination(p, s, tile);
            });
      }
      if (s.position == last.position) return;
    }
  }
};

template <class C>
__global__ void __launch_bounds__(kThreads, blocks_per_multiprocessor(C::kDim, C::kRows))
    decode_kernel(const __grid_constant__ Params p, const __grid_constant__ Launch l) {
  __shared__ Control<C> control;
  extern __shared__ __align__(128) uint8_t stages[];
  if (l.touch) cuda::warm_parameters(p);
  Block<C>(p, l, control, stages)();
}

template <DType kCache, int kDim>
void launch_for_dim(const Params& p, const Launch& l, Gpu gpu) {
  const cuda::Grid grid{l.blocks.value, kThreads, l.shared_bytes};
  if (l.tiling.rows_log2 == 3) {
    cuda::launch<decode_kernel<Config<kCache, kDim, 8>>>(grid, gpu, p, l);
  } else {
    cuda::launch<decode_kernel<Config<kCache, kDim, 16>>>(grid, gpu, p, l);
  }
}

template <DType kCache>
void launch(const Params& p, const Launch& l, Gpu gpu) {
  if (l.dim == 64) return launch_for_dim<kCache, 64>(p, l, gpu);
  if (l.dim == 128) return launch_for_dim<kCache, 128>(p, l, gpu);
  launch_for_dim<kCache, 256>(p, l, gpu);
}

}  // namespace fi::attention::decode
