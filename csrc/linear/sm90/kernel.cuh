// The Hopper product, for 1 to 64 rows of x. It streams the weight once through a ring of stages.
//
// Tile: up to 128 rows of the weight, on the wide side of the MMA, by 8 or 16 rows of x (mma.sync) or 32 or
// 64 (wgmma). A stage holds `depth` K blocks of 128 bytes a weight row, and the matching part of x. The
// blocks of a cluster split K. A block whose sums need no reduction may take several tiles.
//
// | Warps | Role                                                                                        |
// |-------|---------------------------------------------------------------------------------------------|
// | 0-7   | Consumers. Each has 16 rows of the tile. In a short tile, several take K blocks in turn.    |
// |       | With a norm across the grid, they first write their block's row of it: see grid_norm.cuh.   |
// | 8     | One thread loads weights. If they are frozen, it does not wait for the previous kernel.     |
// | 9     | One thread loads x, and for warps 10-13 the residual and the norm's weights.                |
// | 10-13 | With a norm in every block: write new_residual, and turn x into (x + residual) * weight.    |
//
// | Barrier             | Signals                                                                       |
// |---------------------|-------------------------------------------------------------------------------|
// | __syncthreads       | The mbarriers are initialised. The cluster's barrier says so of other blocks. |
// | pipeline.full[i]    | Stage i's weights have landed.                                                |
// | x_full[i]           | What warp 9 loads has landed.                                                 |
// | x_normed[i]         | The norm warps have rewritten x.                                              |
// | pipeline.empty[i]   | All 8 consumers have read the stage.                                          |
// | row_written         | This block has published its first row of a norm across the grid.             |
// | rows_ready          | All blocks have published theirs.                                             |
// | kNormWarpsMeet      | The norm warps have written their sums of squares.                            |
// | squares_landed      | Those of all the cluster's blocks have arrived.                               |
// | factors_ready       | Each row's inverse RMS is written.                                            |
// | kConsumersMeet      | The consumers have written their turns' partial sums, or a step of a norm.    |
// | partials_landed     | The cluster's partial sums of this block's fragments have arrived.            |
//
// Shared memory: 2 KB of barriers and squares, the ring, and up to 48 KB of partial sums. In all that is
// always more than half of an SM's, and may be all of it: see choose.h.
#pragma once

#include <type_traits>

#include "linear/kernels.h"
#include "linear/sm90/consumer.cuh"
#include "linear/sm90/norm.cuh"
#include "linear/sm90/producer.cuh"

namespace fi::linear {

constexpr int kWeightWarp = kConsumerWarps, kActivationWarp = kWeightWarp + 1,
              kFirstNormWarp = kWeightWarp + 2;

template <bool kFused>
using RopeIf = std::conditional_t<kFused, cache::RopeParams, bool>;

FI_HD constexpr int threads(bool normalizes) { return 32 * (kFirstNormWarp + (normalizes ? kNormWarps : 0)); }

// Several warps take a few each, at addresses that are known when compiling. The lanes of one warp would run
// their initialisations one after another, at 33 ns each on an H100.
__device__ __forceinline__ void init_barriers(Shared& shared, int warp, bool fused) {
  if (!cuda::elect_one()) return;
  const auto init = [](cuda::Mbarrier(&barriers)[kMaxStages], int warps, int threads) {
#pragma unroll
    for (cuda::Mbarrier& barrier : barriers) barrier.init_for_warps(warps, threads);
  };
  if (warp == 0) init(shared.pipeline.full, 0, 1);
  if (warp == 1) init(shared.x_full, 0, 1);
  if (warp == 2) init(shared.x_normed, kNormWarps, 0);
  if (warp == 3) init(shared.pipeline.empty, kConsumerWarps, 0);
  if (warp == 4)
    shared.partials_landed.init(1), shared.squares_landed.init(1), shared.factors_ready.init_for_warps(1);
  if (fused && warp == 5) shared.row_written.init(1), shared.rows_ready.init(1);
  fence_barrier_init();
}

// Only a `kFused` kernel has the code for RoPE and for a norm across the grid, and RoPE's parameters. Even
// unused, they cost a small product 0.4 us.
// Accepted spills: 24 bytes in such a kernel for 64 rows in FP8, where 10 warps leave a thread 168 registers.
// None is in a loop over K.
template <DType kType, bool kFp8, int kTokens, bool kFused>
__global__ void __launch_bounds__(threads(kTokens <= kMaxNormRows), 1)
    linear_kernel(const __grid_constant__ Tiling t, const __grid_constant__ Params p,
                  const __grid_constant__ TensorMaps maps, const __grid_constant__ RopeIf<kFused> rope) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = cuda::warp_index();
  const bool normalizes = kTokens <= kMaxNormRows && blockDim.x > threads(false);
  if (warp == kWeightWarp) cuda::prefetch_tensor_map(maps.weight);
  if (warp == kActivationWarp) cuda::prefetch_tensor_map(maps.x);
  if (warp < kConsumerWarps) init_barriers(shared, warp, kFused);
  __syncwarp();
  if (t.splits_log2) cluster_arrive();
  __syncthreads();
  // The producers touch no other block, so they put the cluster's wait off. But racecheck lets no thread past
  // it until all have come to it, and the producers would wait for the consumers in vain.
  if (cuda::kForRacecheck && t.splits_log2) cluster_wait();
  if (warp == kWeightWarp) {
    if (cuda::elect_one()) produce_weights<kFp8, kFused>(p, t, maps, shared);
  } else if (warp == kActivationWarp) {
    if (cuda::elect_one()) produce_activations<kFp8, kTokens, kFused>(p, t, maps, shared, normalizes);
  }
  __syncwarp();
  if (!cuda::kForRacecheck && t.splits_log2) cluster_wait();
  if (warp < kConsumerWarps) {
    const cache::RopeParams* given = nullptr;
    if constexpr (kFused) given = &rope;
    consume<kType, kFp8, kTokens, kFused>(p, given, t, shared, warp, normalizes);
  } else if constexpr (kTokens <= kMaxNormRows) {
    if (warp >= kFirstNormWarp) normalize<kType, kFp8, kTokens>(p, t, shared, threadIdx.x - threads(false));
  }
}

inline TensorMaps make_maps(const Params& p, const Tiling& t, Gpu gpu) {
  const bool whole = p.fp8() ? has_whole_blocks<true>(p) : has_whole_blocks<false>(p);
  // FP8 rows are described as pairs of weights.
  const auto map = [&](const char* data, int64_t pairs, cuda::Axis rows, cuda::Axis halves, int blocks) {
    const cuda::Axis inner{whole ? kXBlock : pairs, 2, kXBlock};
    return cuda::tensor_map(
        data, {inner, rows, halves, {pairs / inner.size, kBlockBytes, whole ? blocks : 1}}, gpu);
  };
  const auto activations = [&](const RowView& view) {
    return map(view.data, p.k, {p.rows.count, view.strides[0], t.tokens}, {1, 0, 1},
               t.depth * (p.fp8() ? 2 : 1));
  };
  return {
      map(p.weight, p.fp8() ? p.k / 2 : p.k, {p.weight_rows() - p.to_high(), p.weight_stride, t.tile_columns},
          {p.halves(), p.to_high() * p.weight_stride, p.halves()}, t.depth),
      activations(p.norm.counters ? RowView{p.norm.normed, {2 * int64_t{p.k}}} : p.x),
      p.norm.in_every_block() ? activations(p.norm.residual) : CUtensorMap{}};
}

template <bool kFused, DType kType, bool kFp8, int kTokens = 8>
void launch(const Params& p, const Tiling& t, Gpu gpu) {
  if constexpr (kTokens < kMaxRows) {
    if (t.tokens > kTokens) return launch<kFused, kType, kFp8, 2 * kTokens>(p, t, gpu);
  }
  const cuda::Grid grid{t.clusters * t.splits(), threads(p.norm.in_every_block()), t.shared_bytes,
                        t.splits()};
  RopeIf<kFused> rope{};
  if constexpr (kFused) {
    if (p.rope) rope = *p.rope;
  }
  cuda::launch<linear_kernel<kType, kFp8, kTokens, kFused>>(grid, gpu, t, p, make_maps(p, t, gpu), rope);
}

template <bool kFused>
void linear_sm90(const Params& p, const Tiling& t, Gpu gpu) {
  constexpr decltype(&linear_sm90<kFused>) kForms[2][2] = {
      {launch<kFused, DType::bf16, false>, launch<kFused, DType::bf16, true>},
      {launch<kFused, DType::f16, false>, launch<kFused, DType::f16, true>}};
  kForms[p.dtype == DType::f16][p.fp8()](p, t, gpu);
}

}  // namespace fi::linear
