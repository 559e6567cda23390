// The tile shapes that both the kernels and the host's choice among them depend on.
#pragma once

#include "attention/params.h"

namespace fi::attention {

// The cp.async kernels' limits: stages in a pipeline, and shared memory besides the stages.
constexpr int kMaxStages = 8, kMaxStaticSharedBytes = 21 << 10;

constexpr int kPrefetchWarps = 4;  // Of each CTA.

namespace decode {

// 64, 128, 256 or 512. Smaller heads are padded with zeros.
inline int padded_dim(const Params& p) {
  return greater(64, 1 << ceil_log2(greater(p.head_dim, p.value_dim)));
}
// With heads of 512, shared memory holds two stages of only two pipelines, and the registers only 8 rows of
// acc_o.
constexpr int pipelines(int dim) { return dim > 256 ? 2 : 4; }
constexpr int max_tile_rows(int dim) { return dim > 256 ? 8 : 16; }
constexpr int stage_keys(DType cache, int dim) { return size_of(cache) == 1 || dim == 64 ? 32 : 16; }
constexpr int stage_bytes(DType cache, int dim) { return 2 * stage_keys(cache, dim) * dim * size_of(cache); }

}  // namespace decode

namespace decode_wgmma {

constexpr int kRows = 64, kMaxDim = 256, kProducerWarps = 4, kStages = 6;

// `dim` is from `decode::padded_dim`.
constexpr int step_keys(int dim) { return 8192 / dim; }

}  // namespace decode_wgmma

namespace mla {

constexpr int kRopeDim = 64;
constexpr int kMmaRows = 16, kMmaKeys = 32, kWgmmaRows = 64, kWgmmaKeys = 64;

// 512 or 256. mla_mma pads smaller sizes with zeros.
inline int padded_value_dim(const Params& p) {
  return p.value_dim <= 256 && p.head_dim <= 256 + kRopeDim ? 256 : 512;
}
constexpr int row_bytes(DType cache, int value_dim) {
  return cache == DType::u8 ? PackedRow::kBytes : (value_dim + kRopeDim) * size_of(cache);
}

}  // namespace mla

namespace prefill {

constexpr int kRowsLog2 = 7, kRows = 1 << kRowsLog2;
// With heads of 64, the registers allow a third consumer warpgroup.
constexpr int kTallRows = 192;

// Smaller heads are padded with zeros, up to keys and values of 64/64, 128/128, 192/128, 256/256 or 512/256.
inline int padded_key_dim(const Params& p) {
  if (p.head_dim > 256) return 512;
  if (p.head_dim <= 64 && p.value_dim <= 64) return 64;
  return p.head_dim > 192 || p.value_dim > 128 ? 256 : p.head_dim > 128 ? 192 : 128;
}
// The registers hold this many columns of acc_o. A wider V is cut in two, and its scores are formed twice.
constexpr int kMaxTileColumns = 256;
FI_HD int value_tiles_log2(const Params& p) { return p.value_dim > kMaxTileColumns; }
constexpr int tile_value_dim(int key_dim) { return key_dim == 192 ? 128 : lesser(key_dim, kMaxTileColumns); }
constexpr int step_keys(int key_dim) { return key_dim <= 192 ? 128 : key_dim == 256 ? 64 : 32; }
// Where the registers allow it, q goes there. That frees its buffer for the next work tile's at once.
constexpr bool q_in_registers(int key_dim) { return key_dim <= 128; }
// Only that instantiation copies row by row, takes FP8 or has a soft cap, which keeps the other's code short.
inline bool needs_general_kernel(const Params& p, int box_keys) {
  return box_keys == 0 || p.cache_dtype == DType::e4m3 || p.softcap > 0;
}

}  // namespace prefill

}  // namespace fi::attention
