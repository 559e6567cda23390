// The two threads of the Hopper kernel that fill its ring.
#pragma once

#include "linear/sm90/grid_norm.cuh"

namespace fi::linear {

// The axes of each are K within a block, the row, the half of a gated weight, and the block. If the blocks do
// not divide K, the first axis is all of K and a copy takes one block, so that TMA fills the tail with zeros.
struct TensorMaps {
  CUtensorMap weight, x, residual;
};

template <bool kFp8>
FI_HD bool has_whole_blocks(const Params& p) {
  return (p.k & (kBlockBytes / (kFp8 ? 1 : 2) - 1)) == 0;
}

// `count` blocks from `first` on, which take `bytes` in all.
__device__ __forceinline__ void load_blocks(uint32_t to, const CUtensorMap& map, int row, int first,
                                            int count, int block_bytes, bool whole, cuda::Mbarrier& barrier,
                                            cuda::CachePolicy policy) {
  if (__builtin_expect(whole, true)) return cuda::tma_load_4d(to, map, {0, row, 0, first}, barrier, policy);
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    cuda::tma_load_4d(to + i * block_bytes, map, {(first + i) * kXBlock, row, 0, 0}, barrier, policy);
  }
}

template <bool kFp8, bool kFused>
__device__ __forceinline__ void produce_weights(const Params& p, const Tiling& t, const TensorMaps& maps,
                                                Shared& shared) {
  const Work work(t);
  if (!p.frozen) cuda::pdl_wait();
  cuda::PipelineState state, oldest;
  int issued = 0;
  // A block's loads and stores queue behind its weights, and the whole grid waits for a row of the norm.
  // Pausing after one stage saves a layer 1.2 to 1.9 us, and not starting at all saves less.
  const int pause = p.norm.counters && blockIdx.x < p.rows.count ? 1 : -1;
  int tile = work.first_tile;
  do {
    int step = work.steps.begin;
#pragma unroll 1
    do {
      if (kFused && issued == pause) shared.row_written.wait(0);
      // A copy of x queues behind every copy of weights before it, so only a few of those are in flight.
      if (issued++ >= t.in_flight) {
        shared.pipeline.consumer_wait(oldest);
        oldest.advance(t.stages);
        shared.pipeline.producer_acquire(state);
      }
      cuda::arrive_expect_tx(shared.pipeline.full[state.stage], t.x_offset);
      load_blocks(cuda::smem_address(shared.ring) + state.stage * t.stage_bytes, maps.weight,
                  kFused ? p.low_row(tile * t.tile_columns) : tile * t.tile_columns, step * t.depth, t.depth,
                  t.tile_rows * kBlockBytes, has_whole_blocks<kFp8>(p), shared.pipeline.full[state.stage],
                  cuda::CachePolicy::evict_first);
      state.advance(t.stages);
    } while (++step < work.steps.end);
  } while ((tile += t.clusters) < t.tiles);
}

template <bool kFp8, int kTokens, bool kFused>
__device__ __forceinline__ void produce_activations(const Params& p, const Tiling& t, const TensorMaps& maps,
                                                    Shared& shared, bool normalizes) {
  const Work work(t);
  const int blocks = t.depth * (kFp8 ? 2 : 1);
  if (normalizes) cuda::prefetch_tensor_map(maps.residual);
  cuda::pdl_wait();
  cuda::pdl_launch_dependents();
  if (kFused && p.norm.counters) {
    shared.rows_ready.wait(0);
    fence_proxy_async_global();
  }
  cuda::PipelineState state;
#pragma unroll 1
  for (int tile = work.first_tile; tile < t.tiles; tile += t.clusters) {
#pragma unroll 1
    for (int step = work.steps.begin; step < work.steps.end; ++step, state.advance(t.stages)) {
      const uint32_t stage = cuda::smem_address(shared.ring) + state.stage * t.stage_bytes;
      cuda::Mbarrier& landed = shared.x_full[state.stage];
      const auto load = [&](int offset, const CUtensorMap& map) {
        load_blocks(stage + offset, map, 0, step * blocks, blocks, kTokens * kBlockBytes,
                    has_whole_blocks<kFp8>(p), landed, cuda::CachePolicy::normal);
      };
      const int k = step * blocks * kXBlock, element_bytes = p.norm.weight.stride;
      const int norm_weight_bytes = normalizes ? lesser(blocks * kXBlock, p.k - k) * element_bytes : 0;
      shared.pipeline.producer_acquire(state);
      cuda::arrive_expect_tx(landed, t.norm_weight_offset - t.x_offset + norm_weight_bytes);
      load(t.x_offset, maps.x);
      if (normalizes) {
        load(t.residual_offset, maps.residual);
        bulk_load(stage + t.norm_weight_offset, p.norm.weight.data + k * element_bytes, norm_weight_bytes,
                  landed);
      }
    }
  }
  if (kFused && p.norm.counters) release_counters(*p.norm.counters);
}

}  // namespace fi::linear
