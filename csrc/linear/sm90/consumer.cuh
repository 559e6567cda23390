// The warps of the Hopper kernel that multiply, add up their partial sums and store. Every address is worked
// out while the first stage is on its way, since nothing hides the instructions that follow the last.
#pragma once

#include "cuda/memory.cuh"
#include "linear/sm90/grid_norm.cuh"
#include "linear/sm90/multiply.cuh"
#include "linear/sm90/rope.cuh"

namespace fi::linear {

// Adds up the partial sums of a block's turns and a cluster's blocks, in a fixed order. See `Tiling`.
template <int kTokens>
class Reduction {
  static constexpr int kFragments = kTokens / 8, kRuns = (kFragments + 1) / 2;
  static constexpr int kNext = kConsumerWarps * kFragmentBytes;

 public:
  __device__ Reduction(const Tiling& t, Shared& shared, int rank, int warp) : landed(shared.partials_landed) {
    const uint32_t ring = cuda::smem_address(shared.ring) + threadIdx.x % 32 * sizeof(float4);
    const uint32_t block = ring + t.block_partials_offset, cluster = ring + t.cluster_partials_offset;
    turns = cuda::uniform(t.turns()), splits = cuda::uniform(t.splits());
    fragments_left = cuda::uniform(t.fragments() - warp),
    runs_left = cuda::uniform(t.runs_received(rank) - warp);
    to_block = keep(block + t.place_in_block(warp) * kFragmentBytes);
    from_block = keep(block + warp * turns * kFragmentBytes);
    if (splits == 1) return;
    to_cluster =
        keep(in_block(cluster + t.place_in_cluster(warp, rank) * kFragmentBytes, t.receiver_of(warp)));
    receiver_landed = keep(in_block(cuda::smem_address(&landed), t.receiver_of(warp)));
    from_cluster = keep(cluster + warp * splits * kFragmentBytes);
    if (threadIdx.x == 0) cuda::arrive_expect_tx(landed, runs_left * splits * kFragmentBytes);
    __syncwarp();
  }

  // Replaces the warp's partial sums with the totals of its runs.
  __device__ __forceinline__ void operator()(float4 (&sums)[kFragments]) const {
    if (turns > 1) {
#pragma unroll
      for (int j = 0; j < kFragments; ++j) store_shared(to_block + j * kNext, sums[j]);
      cuda::named_barrier_sync<kConsumers>(kConsumersMeet);
      add_runs(sums, from_block, turns, fragments_left);
    }
    if (splits == 1) return;
#pragma unroll
    for (int j = 0; j < kFragments; ++j) {
      if (j * kConsumerWarps < fragments_left) store_async(to_cluster + j * kNext, sums[j], receiver_landed);
    }
    if (runs_left <= 0) return;
    landed.wait(0);
    add_runs(sums, from_cluster, splits, runs_left);
  }

 private:
  cuda::Mbarrier& landed;
  int turns, splits, fragments_left, runs_left;
  uint32_t to_block, from_block, to_cluster = 0, receiver_landed = 0, from_cluster = 0;

  // A run has 2, 4 or 8 partial sums.
  static __device__ __forceinline__ void add_runs(float4 (&sums)[kFragments], uint32_t from, int length,
                                                  int left) {
#pragma unroll
    for (int i = 0; i < kRuns && i * kConsumerWarps < left; ++i, from += length * kNext) {
      const auto pair = [&](int first) {
        return load_shared_f32x4(from + first * kFragmentBytes) +
               load_shared_f32x4(from + (first + 1) * kFragmentBytes);
      };
      sums[i] = pair(0);
      if (length > 2) sums[i] = sums[i] + pair(2);
      if (length > 4) sums[i] = sums[i] + (pair(4) + pair(6));
    }
  }
};

// This lane's low or high column of the result in a row group of a tile, or -1.
__device__ __forceinline__ int column_of(const Params& p, const Tiling& t, int tile, int group, int high) {
  const int within = t.first_column(group, high) + threadIdx.x % 32 / 4,
            column = tile * t.tile_columns + within;
  return within < t.tile_columns && column < p.columns ? column : -1;
}

// Where the totals of a warp's runs go. They all have the same columns.
template <DType kType, int kTokens>
class Output {
 public:
  __device__ Output(const Params& p, const Tiling& t, int tile, int fragment)
      : Output(p, t, column_of(p, t, tile, t.group_of(fragment), 0),
               column_of(p, t, tile, t.group_of(fragment), 1),
               t.first_token(fragment) + 2 * (threadIdx.x % 4)) {}

  // `factors`, if given, scale each row of x.
  __device__ __forceinline__ void store(const float4 (&totals)[kTokens / 8], const float* factors) const {
#pragma unroll
    for (int i = 0; i < kTokens / 8; ++i) {
      const int down = i * row_step;
      if (down >= low_rows) break;
      const uint2 results = epilogue(p.gate, scaled(totals[i], factors, i));
      const uint64_t first = address + down * p.out.strides[0], second = first + p.out.strides[0];
      store_u16(first, results.x, true);
      store_u16(first + 16, results.x >> 16, down < high_rows);
      store_u16(second, results.y, down + 1 < low_rows);
      store_u16(second + 16, results.y >> 16, down + 1 < high_rows);
    }
  }

  // Gives `take` the number and the final sums of each of the first `kRuns` runs that has a row of x.
  template <int kRuns, class Take>
  __device__ __forceinline__ void each_run(const float4 (&totals)[kTokens / 8], const float* factors,
                                           Take take) const {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      if ((row & ~7) + i * row_step >= int(p.rows.count)) break;
      take(i, epilogue.add_bias(scaled(totals[i], factors, i)));
    }
  }

 private:
  const Params& p;
  const Epilogue<kType> epilogue;
  const int row, row_step;
  const int low_rows, high_rows;  // From `row` on, for which that column is stored.
  const uint64_t address;

  __device__ __forceinline__ float4 scaled(float4 sums, const float* factors, int run) const {
    if (!factors) return sums;
    const float2 pair = *reinterpret_cast<const float2*>(factors + row + run * row_step);
    return {sums.x * pair.x, sums.y * pair.y, sums.z * pair.x, sums.w * pair.y};
  }

  __device__ Output(const Params& p, const Tiling& t, int low, int high, int row)
      : p(p),
        epilogue(p, low, high),
        row(keep(row)),
        row_step(8 << (t.turns_log2 + t.splits_log2)),
        low_rows(keep(low >= 0 ? int(p.rows.count) - row : 0)),
        high_rows(keep(high >= 0 && p.gate == Gate::none ? int(p.rows.count) - row : 0)),
        address(keep(reinterpret_cast<uint64_t>(p.out.data) + row * p.out.strides[0] + 2 * low)) {}

  static __device__ __forceinline__ void store_u16(uint64_t to, uint16_t value, bool wanted) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u16 [%0], %1; }" ::"l"(to), "h"(value),
                 "r"(uint32_t{wanted})
                 : "memory");
  }
};

// `rope` is null unless `kFused`, and is used only if `p.half_head` is set.
template <DType kType, bool kFp8, int kTokens, bool kFused>
__device__ __forceinline__ void consume(const Params& p, const cache::RopeParams* rope, const Tiling& t,
                                        Shared& shared, int warp, bool normalizes) {
  constexpr int kXBytes = (kFp8 ? 2 : 1) * kTokens * kBlockBytes;  // For each K block.
  constexpr bool kLargestFp8 = kFp8 && kTokens == kMaxRows;
  const Work work(t);
  const int lane = threadIdx.x % 32, group = t.group_of(warp), turn = t.turn_of(warp);
  const auto weight_row = [&](int tile, int high) {
    return p.low_row(greater(column_of(p, t, tile, group, high), 0)) + high * p.to_high();
  };
  // L2 is coherent, so the first tile's bias and scales may come into it before the wait.
  if (p.bias.data) cuda::prefetch_l2(p.bias.data + weight_row(work.first_tile, lane % 2) * p.bias.stride);
  if (kFp8 && p.scales.data) {
    cuda::prefetch_l2(p.scales.of_row(weight_row(work.first_tile, lane % 2)) +
                      lesser(work.steps.begin * t.depth + lane / 2 * 8, p.scales.last_block));
  }
  const bool ropes = kFused && p.half_head;
  if (kFused && p.norm.counters) normalize_across_grid<kType>(p, shared);
  const Multiplier<kType, kFp8, kTokens> multiplier(t, group, lane);
  const Reduction<kTokens> reduce(t, shared, work.rank, warp);
  // A warp with no rows only passes the stages on, unless its warpgroup needs it for wgmma.
  const int blocks =
      cuda::uniform(kTokens > kMaxMmaRows || group * kGroupRows < t.tile_rows ? t.depth >> t.turns_log2 : 0);
  const uint32_t first_weights =
      cuda::uniform(cuda::smem_address(shared.ring) + turn * t.tile_rows * kBlockBytes);
  const uint32_t first_x = cuda::uniform(cuda::smem_address(shared.ring) + t.x_offset + turn * kXBytes);
  const int next_weights = cuda::uniform(t.tile_rows * kBlockBytes << t.turns_log2);
  const int next_x = cuda::uniform(kXBytes << t.turns_log2);
  cuda::Mbarrier* const x_ready = normalizes ? shared.x_normed : shared.x_full;
  cuda::pdl_wait();

  cuda::PipelineState state;
#pragma unroll 1
  for (int tile = work.first_tile; tile < t.tiles; tile += t.clusters) {
    const float *low_scales = p.scales.of_row(weight_row(tile, 0)),
                *high_scales = p.scales.of_row(weight_row(tile, 1));
    const auto scales_of = [&](int block) {
      return float2{p.scales.at(low_scales, block), p.scales.at(high_scales, block)};
    };
    int block = work.steps.begin * t.depth + turn;
    float2 next_scales = kFp8 ? scales_of(block) : float2{};
    const Output<kType, kTokens> output(p, t, tile, t.fragment_of_run(warp, work.rank));
    RopeOutput<kType, kTokens> rotation{};
    if (ropes) rotation.look_up(p, *rope, t, tile, t.fragment_of_run(warp, work.rank));
    // With 64 rows in FP8, the angles' registers are not free until the products are done.
    if (ropes && !kLargestFp8) rotation.load_angles(*rope);

    float sums[kTokens / 2] = {};
    const auto each_stage = [&](auto multiply_block, auto finish) {
#pragma unroll 1
      for (int left = cuda::uniform(work.steps.end - work.steps.begin); left > 0;
           --left, state.advance(t.stages)) {
        uint32_t weights = first_weights + state.stage * t.stage_bytes,
                 x = first_x + state.stage * t.stage_bytes;
        x_ready[state.stage].wait(state.phase);
        shared.pipeline.consumer_wait(state);
#pragma unroll 1
        for (int i = 0; i < blocks; ++i, weights += next_weights, x += next_x) multiply_block(weights, x);
        finish();
        shared.pipeline.consumer_release(state);
      }
    };
    // With one scale a row, the products need not wait for each other. That gains up to 5% at 64 rows, and
    // nothing at 32.
    if (kLargestFp8 && p.scales.last_block == 0) {
      if constexpr (kLargestFp8) {
        each_stage([&](uint32_t weights, uint32_t x) { multiplier.start_unscaled(sums, weights, x); },
                   [&] { multiplier.finish(sums); });
#pragma unroll
        for (int i = 0; i < kTokens / 2; ++i) sums[i] *= i % 4 < 2 ? next_scales.x : next_scales.y;
      }
    } else {
      const auto add = [&](uint32_t weights, uint32_t x) {
        const float2 scales = next_scales;
        if (kFp8 && p.scales.last_block > 0) next_scales = scales_of(block += t.turns());
        multiplier.add(sums, weights, x, scales);
      };
      each_stage(add, [] {});
    }
    if (ropes && kLargestFp8) rotation.load_angles(*rope);

    float4 fragments[kTokens / 8];
#pragma unroll
    for (int j = 0; j < kTokens / 8; ++j)
      fragments[j] = {sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]};
    reduce(fragments);
    const bool scales_late = kScalesLate<kType> && normalizes;
    if (scales_late) shared.factors_ready.wait(0);
    const float* const factors = scales_late ? shared.factors : nullptr;
    if (ropes) {
      output.template each_run<decltype(rotation)::kRuns>(
          fragments, factors, [&](int run, float4 totals) { rotation.store(p, *rope, run, totals); });
    } else {
      output.store(fragments, factors);
    }
  }
}

}  // namespace fi::linear
