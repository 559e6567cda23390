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
  Duty duties[2];
  // By Part. A unit's rows are numbered with its tiles innermost, so that those that exist come first.
  Destination rows[3][C::kRows * kPipes];
  float2 statistics[kPipes][C::kRows];
};

template <class C>
class Block {
 public:
  __device__ Block(const Params& p, const Launch& l, Control<C>& control, uint8_t* stages)
      : p(p), l(l), t(l.tiling), control(control), run(control.plan.run), stages(stages) {}

  __device__ __forceinline__ void operator()() {
    if (threadIdx.x < kPipes * kMaxStages) {
      Ring& ring = control.rings[threadIdx.x / kMaxStages];
      ring.full[threadIdx.x % kMaxStages].init(32);
      ring.empty[threadIdx.x % kMaxStages].init(1);
    }
    if (threadIdx.x < 2) control.duties[threadIdx.x] = {};

    // The first plan is a guess, made while the previous kernel may still be writing the lengths.
    const bool loads = threadIdx.x >= 32 * kPipes, calls_roll = loads && pipe == 0;
    uint32_t ticket = RollCall::kNotLast;
    PageIds ids;
#pragma unroll 1
    for (bool guessing = true;; guessing = false) {
      const Request seen = control.plan.make(p, t, blockIdx.x);
      if (guessing) {
        loads ? prefetch_keys() : prefetch_queries();
        cuda::wait_for_inputs();
        if (calls_roll) ticket = control.roll_call.check_in(l.counters);
      }
      if (loads) ids = Loader<C>(p, l, control.plan.first).look_up(control.plan.first.first_step);
      if (!guessing || control.plan.holds(p, seen)) break;
    }

    if (loads) {
      load(ids, ticket);
      if (calls_roll) control.roll_call.await(l.counters);
    } else {
      compute();
    }
    __syncthreads();
    if (control.roll_call.may_wait) merge();
  }

 private:
  const Params& p;
  const Launch& l;
  const Tiling& t;
  Control<C>& control;
  const Run& run;
  uint8_t* const stages;
  const int pipe = threadIdx.x / 32 % kPipes, lane = threadIdx.x % 32;

  __device__ uint8_t* stage(int owner, int index) const { return stages + (index * kPipes + owner) * C::kStageBytes; }

  // The items of a segment's unit.
  __device__ int items(const Segment& s) const {
    return lesser(s.request.q_len * p.group.value, C::kRows) * C::kItemsPerRow << t.tiles_log2;
  }

  __device__ __forceinline__ void prefetch_keys() const {
    Segment s = control.plan.first;
    if (s.empty() && !run.advance(p, t, s)) return;
    const Loader<C> loader(p, l, s);
    loader.walk(loader.look_up(s.first_step), lesser(s.first_step + l.prefetch_steps, s.end_step),
                [&](int, KeyRows rows) { loader.prefetch(rows); });
  }

  __device__ __forceinline__ void prefetch_queries() const {
    const Segment& s = control.plan.first;
    const QueryRow row = QueryRow::of(p, s, Assignment::of(p, t, s, pipe, C::kKeys), lane % C::kRows);
    for (int at = lane / C::kRows * 64; row.exists && at < 2 * p.head_dim; at += 32 / C::kRows * 64) {
      cuda::prefetch_line(row.in_q(p, s) + at);
    }
  }

  __device__ __forceinline__ void load(PageIds ids, uint32_t ticket) const {
    Ring& ring = control.rings[pipe];
    cuda::RingPosition at;
    const uint64_t policy = cuda::cache_policy(l.read_once);
    Segment s = control.plan.first;
    if (run.end - run.begin <= l.release_steps) cuda::release_next_kernel();
#pragma unroll 1
    for (bool first = true; first || run.advance(p, t, s); first = false) {
      const Loader<C> loader(p, l, s);
      if (!first) ids = loader.look_up(s.first_step);
      const int release_step = lesser<int64_t>(run.end - s.position - l.release_steps, INT32_MAX);
      loader.walk(ids, s.end_step, [&](int step, KeyRows rows) {
        ring.empty[at.stage].wait(at.parity ^ 1);
        loader.fill(stage(pipe, at.stage), ring.full[at.stage], rows, policy);
        at.advance(l.stages);
        if (step >= release_step) cuda::release_next_kernel();
        if (at.stage == 0) control.roll_call.announce(l.counters, ticket);
      });
    }
    cuda::release_next_kernel();
    control.roll_call.announce(l.counters, ticket);
  }

  __device__ __forceinline__ void compute() const {
    Ring& ring = control.rings[pipe];
    cuda::RingPosition at;
    Segment s = control.plan.first;
#pragma unroll 1
    for (bool first = true; first || run.advance(p, t, s); first = false) {
      if (s.empty()) continue;
      const Assignment tile = Assignment::of(p, t, s, pipe, C::kKeys);
      Accumulator<C> accumulator(p, s, tile);
      describe(s, tile, blockIdx.x);
      if (C::kFp8 && p.dtype == DType::bf16) accumulator.narrow_queries();
      const Part part = part_of(t, s);
      const int count = items(s), last_key = tile.first_key(t, s, s.end_step - 1);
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
      cuda::sync_warps<1, 32 * kPipes>();
      finish(part, count, at.stage);
      cuda::sync_warps<1, 32 * kPipes>();
      if (lane == 0) ring.empty[at.stage].arrive();
      at.advance(l.stages);
    }
  }

  // The math warps note where `block`'s segment goes, while its first keys are on their way.
  __device__ __forceinline__ void describe(const Segment& s, const Assignment& tile, int block) const {
    const Part part = part_of(t, s);
    if (pipe == kPipes - 1 && part != kWhole) {
      const Duty duty = Duty::of(run.sharers(t, s), block, items(s));
      if (lane == 0) control.duties[part] = duty;
    }
    if (tile.key_offset == 0 && lane < C::kRows) {
      const QueryRow row = QueryRow::of(p, s, tile, lane);
      control.rows[part][(lane << t.tiles_log2) + tile.slot] =
          row.exists ? Destination::of(p, s.index, s.request.q_first + row.token, tile.kv_head, row.head)
                     : Destination{};
    }
  }

  // Sums the pipes that shared a tile's keys, and writes the output or posts the partial result.
  __device__ __forceinline__ void finish(Part part, int count, int spilled) const {
#pragma unroll 1
    for (int item = threadIdx.x; item < count; item += 32 * kPipes) {
      const int unit_row = item / C::kItemsPerRow, column = item % C::kItemsPerRow * 4;
      const int row = unit_row >> t.tiles_log2, slot = unit_row - (row << t.tiles_log2);
      const Destination destination = control.rows[part][unit_row];
      Partial parts[kPipes], all;
#pragma unroll
      for (int i = 0; i < kPipes; ++i) {
        const int from = slot + (i << t.tiles_log2);
        if (from >= kPipes) continue;
        const float2 statistics = control.statistics[from][row];
        const float* sums = reinterpret_cast<const float*>(stage(from, spilled)) + spill_index<C>(row, column);
        parts[i] = {statistics.x, statistics.y, *reinterpret_cast<const float4*>(sums)};
      }
      all.absorb(parts);
      if (!destination.wants(p, column)) continue;
      part == kWhole ? destination.write(p, column, all) : Mail::post(l.counters, part, item, all);
    }
  }

  __device__ __forceinline__ void merge() const {
#pragma unroll 1
    for (int next = 0;; ++next) {
      next = control.roll_call.next_adopted(next);
#pragma unroll 1
      for (int part = 0; part < 2; ++part) {
        const Duty duty = control.duties[part];
        duty.merge<kThreads, C::kItemsPerRow>(p, l.counters, control.rows[part]);
      }
      if (next < 0) return;
      adopt(next);
    }
  }

  // Takes on the duties of a block that has left.
  __device__ __forceinline__ void adopt(int block) const {
    __syncthreads();
    if (threadIdx.x < 2) control.duties[threadIdx.x] = {};
    control.plan.make(p, t, block);
    if (threadIdx.x < 32 * kPipes) {
      Segment s = control.plan.first;
      do {
        if (!s.empty()) describe(s, Assignment::of(p, t, s, pipe, C::kKeys), block);
      } while (run.advance(p, t, s));
    }
    __syncthreads();
  }
};

template <class C>
__global__ void __launch_bounds__(kThreads, blocks_per_multiprocessor(C::kDim))
    decode_kernel(const __grid_constant__ Params p, const __grid_constant__ Launch l) {
  __shared__ Control<C> control;
  extern __shared__ __align__(128) uint8_t stages[];
  Block<C>(p, l, control, stages)();
}

template <DType kCache, int kDim>
void launch_for_dim(const Params& p, const Launch& l, Gpu gpu) {
  const cuda::Grid grid{l.blocks, kThreads, kPipes * l.stages * stage_bytes(kCache, kDim)};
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
