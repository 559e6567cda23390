// Picks the GPU kernel for a product, and its tiles, from the shapes and the device alone. The figures are
// from an H100, on the projections in benchmarks/workloads/linear.json and on chains of Llama-3-8B's layers.
#pragma once

#include <algorithm>
#include <optional>

#include "core/device_caps.h"
#include "linear/params.h"
#include "linear/tiling.h"

namespace fi::linear {

// TMA needs aligned rows a fixed stride apart. Other calls take the portable kernel.
inline bool suits_sm90(const Params& p, const DeviceCaps& device) {
  return device.wgmma && p.aligned && p.rows.dims == 1 && p.k > 0;
}

enum class NormForm { own_launch, in_every_block, across_grid };

// Microseconds that a norm in the product's launch saves a Llama-3-8B layer, which has two:
//
// | Rows           | 1   | 4   | 16  | 32  | 64  | fp16: 1 | 4    | 16  |
// |----------------|-----|-----|-----|-----|-----|---------|------|-----|
// | in_every_block | 5.4 | 5.5 | 4.4 |     |     | 4.4     | -0.2 | -28 |
// | across_grid    | 5.4 | 5.5 | 3.3 | 3.7 | 1.7 | 4.8     | 5.4  | 3.1 |
//
// In fp16, a block that normalises for itself reads x twice. The untuned portable kernel always does.
inline NormForm choose_norm(const Params& p, const DeviceCaps& device, bool has_workspace) {
  const bool hopper = suits_sm90(p, device), fp16 = p.dtype == DType::f16;
  const bool few = p.rows.count <= (!fp16 ? kMaxNormRows : hopper ? 1 : 4);
  if (hopper && has_workspace && p.rows.count <= kMaxRows && (fp16 || !few)) return NormForm::across_grid;
  return few ? NormForm::in_every_block : NormForm::own_launch;
}

// Everything but the stages, for tiles of `tile_rows` whose K is split among at most 2^splits_log2 blocks.
inline Tiling make_tiles(const Params& p, const DeviceCaps& device, int tile_rows, int splits_log2) {
  Tiling t{};
  t.tokens = greater(8, 1 << ceil_log2(p.rows.count));
  t.tile_rows = tile_rows, t.tile_columns = tile_rows / p.halves();
  t.tiles = ceil_div(p.columns, t.tile_columns);
  // wgmma needs four warps on one K block.
  t.turns_log2 = lesser(3 - ceil_log2(ceil_div(tile_rows, kGroupRows)), t.tokens <= kMaxMmaRows ? 3 : 1);
  t.splits_log2 = splits_log2;
  t.clusters = t.reduces() ? t.tiles : ceil_div(t.tiles, ceil_div(t.tiles, device.multiprocessors));
  return t;
}

inline int least_depth(const Tiling& t) { return greater(t.turns(), 2); }

inline void add_stages(const Params& p, const DeviceCaps& device, Tiling& t) {
  const int x_block_bytes = (p.fp8() ? 2 : 1) * t.tokens * kBlockBytes;
  const int block_bytes = t.tile_rows * kBlockBytes + x_block_bytes * (p.norm.in_every_block() ? 2 : 1);
  const int k_blocks = ceil_div(p.k * size_of(p.weight_dtype), kBlockBytes);
  // Runs of 128 bytes of a row are up to 6% slower than runs of 256. Stages of 20 or 70 KB gain nothing
  // over 40.
  const int largest_stage = 40 << 10;
  t.depth = least_depth(t);
  while (t.depth < 8 && 2 * t.depth * block_bytes <= largest_stage && 2 * t.depth * t.splits() <= k_blocks)
    t.depth *= 2;
  t.steps = ceil_div(k_blocks, t.depth);

  const int norm_weights =
      p.norm.in_every_block() ? t.depth * (p.fp8() ? 2 : 1) * kXBlock * size_of(p.norm.weight.dtype) : 0;
  t.x_offset = t.depth * t.tile_rows * kBlockBytes;
  t.residual_offset = t.x_offset + t.depth * x_block_bytes;
  t.norm_weight_offset = t.depth * block_bytes;
  t.stage_bytes = t.norm_weight_offset + ceil_div(norm_weights, 1024) * 1024;

  const int block_partials = t.turns() > 1 ? t.tokens * kFragmentBytes : 0;
  const int cluster_partials = t.splits() > 1 ? greater(t.fragments(), t.splits()) * kFragmentBytes : 0;
  const int others = kControlBytes + block_partials + cluster_partials;
  // What is left over lets a norm or a cache write start beside this launch.
  t.stages = lesser((device.shared_per_block - (4 << 10) - others) / t.stage_bytes, kMaxStages);
  // 64 KB in flight keep the DRAM busy. More delay x, which costs FP8 up to 15%: its products take long to
  // catch up.
  t.in_flight = clamp(((p.fp8() ? 32 : 64) << 10) / t.x_offset, 2, t.stages);
  t.block_partials_offset = t.stages * t.stage_bytes;
  t.cluster_partials_offset = t.block_partials_offset + block_partials;
  // Two blocks that share an SM share its bandwidth, and end late. Room for the next launch to start beside
  // this one lets that happen, and costs a layer 4 to 16 us more than it saves.
  t.shared_bytes = greater(t.stages * t.stage_bytes + others, device.shared_per_multiprocessor / 2);
}

// In ns. The longest of three steps, and a share of the two that are a block's own for what does not overlap.
inline double estimate(const Params& p, const Tiling& t) {
  constexpr double kDramBytesPerNs = 3100, kSmBytesPerNs = 55;
  const bool wgmma = t.tokens > kMaxMmaRows;
  const double ns_per_k_block = p.fp8() ? (wgmma ? 420 : 330) : (wgmma ? 150 : 130);
  const double row_bytes = p.k * size_of(p.weight_dtype),
               x_bytes = 2.0 * p.k * p.rows.count * (p.norm.in_every_block() ? 2 : 1);
  const double share = double(ceil_div(t.tiles, t.clusters)) / t.splits();
  const double loads = share * (t.tile_rows * row_bytes + x_bytes) / kSmBytesPerNs;
  const double products = share * row_bytes / kBlockBytes / t.turns() * ns_per_k_block;
  const double exchange = t.splits() > 1 ? 100 + (p.fp8() && wgmma ? 55 : 25) * t.fragments() : 0;
  // These weights choose within 2% of the best measured tiling, on average over 130 products.
  return std::max({row_bytes * p.weight_rows() / kDramBytesPerNs, loads, products}) + 0.1 * loads +
         0.3 * products + exchange;
}

inline Tiling choose_tiling(const Params& p, const DeviceCaps& device) {
  const int k_blocks = ceil_div(p.k * size_of(p.weight_dtype), kBlockBytes), unit = 8 * p.halves();
  // With RoPE, whole tiles make up a head.
  const int most_rows = p.rope ? lesser(kMaxTileRows, 2 * p.half_head) : kMaxTileRows;
  Tiling best = make_tiles(p, device, most_rows, 0);
  double least = estimate(p, best);
  for (int splits_log2 = 0; 1 << splits_log2 <= kMaxSplits; ++splits_log2) {
    // A cluster lies within one GPC, so larger ones leave SMs over: 132 held 120 blocks. Some cards may hold
    // fewer.
    const int blocks = device.multiprocessors - (splits_log2 > 1 ? device.multiprocessors / 7 : 0);
    for (int rows = most_rows; rows >= unit; rows -= p.rope ? rows / 2 : unit) {
      const Tiling t = make_tiles(p, device, rows, splits_log2);
      if (t.clusters > blocks >> splits_log2) break;
      if (splits_log2 > 0 && k_blocks < least_depth(t) * t.splits()) break;
      if (const double ns = estimate(p, t); ns < least) least = ns, best = t;
    }
  }
  add_stages(p, device, best);
  return best;
}

// The product with `rope` as its epilogue, if the Hopper kernel can do that. It saves a Llama-3-8B layer 3 us
// at 1 row.
inline std::optional<Params> with_rope(Params p, const cache::RopeParams& rope, const DeviceCaps& device) {
  const int head_dim = rope.kv.writes[0].width;
  if (!suits_sm90(p, device) || p.rows.count > kMaxRows || head_dim < 64 || (head_dim & (head_dim - 1)) ||
      rope.rotary_dim != head_dim || rope.max_positions > INT32_MAX) {
    return std::nullopt;
  }
  p.rope = &rope, p.half_head = head_dim / 2, p.columns /= 2;
  const Tiling t = choose_tiling(p, device);
  if (t.runs_per_warp() > kMaxRopeRuns || t.clusters > device.multiprocessors) return std::nullopt;
  return p;
}

}  // namespace fi::linear
