// The shapes of the decode kernel, and what the host decides for a launch.
#pragma once

#include "attention/counters.h"
#include "attention/schedule.h"
#include "cuda/launch.h"

namespace fi::attention::decode {

// Each of four loader warps feeds one of four math warps through a ring of its own.
constexpr int kPipes = 4, kThreads = 2 * 32 * kPipes, kMaxStages = 8;

// `dim` is 64, 128 or 256. Smaller heads are padded with zeros.
constexpr int stage_keys(DType cache, int dim) { return size_of(cache) == 1 || dim == 64 ? 32 : 16; }
constexpr int stage_bytes(DType cache, int dim) { return 2 * stage_keys(cache, dim) * dim * size_of(cache); }
// With room for a second block, the next launch plans and prefetches while this one ends.
constexpr int blocks_per_multiprocessor(int dim, int rows) { return dim * rows <= 1024 ? 2 : 1; }

template <DType kCacheType, int kPaddedDim, int kTileRows>
struct Config {
  static constexpr DType kCache = kCacheType;
  static constexpr bool kFp8 = kCache == DType::e4m3;
  static constexpr DType kMath = kFp8 ? DType::f16 : kCache;
  static constexpr int kDim = kPaddedDim, kRows = kTileRows, kItemsPerRow = kDim / 4;
  // A stage is `kKeys` rows of K and then as many of V, in chunks of 16 bytes.
  static constexpr int kKeys = stage_keys(kCache, kDim), kStageBytes = stage_bytes(kCache, kDim);
  static constexpr int kRowBytes = kDim * size_of(kCache), kChunks = kRowBytes / 16;

  // Chunks are permuted so that one chunk of eight consecutive rows covers all banks.
  static FI_HD int offset(int row, int chunk) {
    return row * kRowBytes + 16 * (chunk ^ (kChunks >= 8 ? row % 8 : row / 2 % 4));
  }
};

struct Launch {
  Tiling tiling;
  Counters counters;
  Divisor blocks;
  int dim;
  int stages, shared_bytes;
  int lookup_steps;    // The steps whose pages lie within 32 entries of the table.
  int prefetch_steps;  // Brought into L2 ahead of the dependency wait.
  int release_steps;   // The next kernel may start when this few are left to load.
  cuda::CachePolicy policy;
  int touch;  // TUNE
};

// Which tile of a unit a pipe takes, and which share of each step's keys.
struct Assignment {
  int slot;  // The tile's place in the unit.
  int kv_head, first_row;
  int key_offset;
  bool exists;  // A request's last unit may have tiles to spare.

  static FI_HD Assignment of(const Params& p, const Tiling& t, const Segment& s, int pipe, int stage_keys) {
    const int slot = pipe & ((1 << t.tiles_log2) - 1), tile = (s.unit << t.tiles_log2) + slot;
    const unsigned per_head = t.tiles_per_head(p, s.request);
    const int kv_head = per_head > 1 ? tile / per_head : tile;
    return {slot, kv_head, int(tile - kv_head * per_head) << t.rows_log2, (pipe >> t.tiles_log2) * stage_keys,
            kv_head < p.kv_heads};
  }

  FI_HD int first_key(const Tiling& t, const Segment& s, int step) const {
    return s.request.first_key + (step << t.keys_log2) + key_offset;
  }
};

template <DType kCache>
void launch(const Params& p, const Launch& l, Gpu gpu);

}  // namespace fi::attention::decode
