// How the Hopper kernel's blocks and warps share a product. The CPU tests this arithmetic.
#pragma once

#include "core/base.h"

namespace fi::linear {

// A K block is this many bytes of each weight row: one row of TMA's widest swizzle.
constexpr int kBlockBytes = 128;
// An x block is that many bytes of each row of x. It pairs with a K block, or with half of one in FP8.
constexpr int kXBlock = 64;
constexpr int kConsumerWarps = 8, kConsumers = 32 * kConsumerWarps;
// A warp multiplies one row group: 8 low and 8 high rows of the weight.
constexpr int kGroupRows = 16, kMaxTileRows = kConsumerWarps * kGroupRows;
constexpr int kMaxStages = 8, kMaxSplits = 8;
// Up to this many rows of x, each warp multiplies by itself with mma.sync. More take wgmma.
constexpr int kMaxMmaRows = 16;
// A thread of these warps normalises 8 elements of an x block at a time, and keeps to one row.
constexpr int kNormWarps = 4, kMaxNormRows = 32 * kNormWarps * 8 / kXBlock;
// A fragment is a warp's fp32 sums for one row group and 8 rows of x.
constexpr int kFragmentBytes = kGroupRows * 8 * 4;

// With RoPE, a warp has the angles of this many fragments in registers.
constexpr int kMaxRopeRuns = 4;

struct Range {
  int begin, end;
};

struct Tiling {
  int splits_log2;   // Blocks in a cluster, each with a range of steps.
  int steps;         // To cover K.
  int depth;         // K blocks in a step, which fills one stage.
  int tile_columns;  // Of the result. A multiple of 8.
  int tile_rows;     // Of the weight: twice as many with a gate.
  int tiles;
  int clusters;  // Cluster c takes tiles c, c + clusters, and so on. One that `reduces` takes one.
  int stages, stage_bytes;
  int in_flight;  // The most stages whose weights are on their way at once.
  int x_offset, residual_offset, norm_weight_offset;  // Within a stage, which starts with its weights.
  int turns_log2;  // A short tile has fewer row groups than warps. Warps that share one take K blocks in
                   // turn.
  int tokens;      // Rows of x, rounded up to 8, 16, 32 or 64.
  int block_partials_offset, cluster_partials_offset;  // After the ring, from its start.
  int shared_bytes;

  FI_HD int splits() const { return 1 << splits_log2; }
  FI_HD int turns() const { return 1 << turns_log2; }
  FI_HD bool reduces() const { return splits_log2 + turns_log2 > 0; }
  FI_HD Range steps_of(int rank) const {
    return {rank * steps >> splits_log2, (rank + 1) * steps >> splits_log2};
  }

  // Row groups, of which the last few may lie past the tile.
  FI_HD int groups() const { return kConsumerWarps >> turns_log2; }
  // Of a warp, or of a fragment: fragment f has that group, and 8 rows of x from `first_token(f)`.
  FI_HD int group_of(int index) const { return index & (groups() - 1); }
  FI_HD int turn_of(int warp) const { return warp << turns_log2 >> 3; }
  FI_HD int first_token(int fragment) const { return fragment << turns_log2 & ~7; }
  FI_HD int runs_per_warp() const { return ceil_div(tokens / 8, turns() * splits()); }
  FI_HD int fragments() const { return tokens >> turns_log2; }

  // Partial sums meet twice: those of a block's turns, and then those of the cluster's blocks. Each time, a
  // fragment's partials lie side by side, and warp w adds up the w-th such run and every 8th after it. These
  // give a warp's first place, in fragments. Its next ones are 8 further when sending, and 8 runs when
  // adding.
  FI_HD int place_in_block(int warp) const { return (group_of(warp) << turns_log2) + turn_of(warp); }
  FI_HD int receiver_of(int warp) const { return warp & (splits() - 1); }
  FI_HD int place_in_cluster(int warp, int rank) const { return warp - receiver_of(warp) + rank; }
  FI_HD int runs_received(int rank) const { return (fragments() - rank + splits() - 1) >> splits_log2; }
  FI_HD int fragment_of_run(int run, int rank) const { return (run << splits_log2) + rank; }

  // The first of a group's 8 low or high rows in the tile, where the gate's rows come before the others. With
  // a gate, the two rows that make a result are in one thread. Rows past the tile repeat its last.
  FI_HD int first_row(int group, int high) const {
    const int row = tile_rows == tile_columns ? 16 * group + 8 * high : 8 * group + tile_columns * high;
    return lesser(row, tile_rows - 8);
  }
  // The same as a column of the result within the tile, which may be past its end.
  FI_HD int first_column(int group, int high) const {
    return tile_rows == tile_columns ? 16 * group + 8 * high : 8 * group;
  }
};

// What precedes the ring in shared memory: barriers, and sums of squares.
constexpr int kControlBytes = 2048;

}  // namespace fi::linear
