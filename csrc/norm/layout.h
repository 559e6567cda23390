// How the threads of a GPU share a row. It follows from the hidden size alone, and so do a row's bits.
#pragma once

#include "norm/params.h"

namespace fi::norm {

constexpr int kMaxThreads = 512, kMaxCluster = 8;
// The chunks of 8 elements that a thread holds: in the two tuned forms, and in the general one.
constexpr int kFewChunks = 2, kManyChunks = 4, kMostChunks = 8;

// Thread t of a row's n takes chunks t, t + n, t + 2n and so on.
struct Layout {
  int threads;     // Per row and block: a power of two up to a warp, or whole warps.
  int cluster;     // Blocks per row.
  int64_t chunks;  // Per thread. Past kMostChunks, the row is read twice.

  FI_HD int width() const { return threads * cluster; }
  FI_HD int rows_per_block() const { return threads <= 32 ? 128 / threads : 1; }
};

// `warps` is the caller's choice, or 0.
inline Layout choose_layout(int64_t hidden, int warps, bool has_clusters = true) {
  const int most_blocks = has_clusters ? kMaxCluster : 1;
  warps = lesser(warps, most_blocks * kMaxThreads / 32);
  const int64_t chunks = ceil_div<int64_t>(hidden, 8);
  const int64_t wanted = ceil_div<int64_t>(chunks, chunks <= kFewChunks * 256 ? kFewChunks : kManyChunks);
  Layout layout{0, 1, 0};
  if (warps > 0) {
    layout.cluster = ceil_div(32 * warps, kMaxThreads);
    layout.threads = 32 * ceil_div(warps, layout.cluster);
  } else if (wanted <= 32) {
    layout.threads = 1 << ceil_log2(wanted);
  } else {
    layout.threads = lesser<int64_t>(32 * ceil_div<int64_t>(wanted, 32), kMaxThreads);
  }
  while (layout.threads > 32 && layout.cluster < most_blocks &&
         int64_t{layout.width()} * kMostChunks < chunks) {
    layout.cluster *= 2;
  }
  layout.chunks = ceil_div<int64_t>(chunks, layout.width());
  return layout;
}

// Whether each group of an FP8 row lies in a power of two of neighbouring lanes.
FI_HD bool groups_fit_lanes(int64_t group_size, const Layout& layout) {
  return group_size % 8 == 0 && (group_size & (group_size - 1)) == 0 &&
         group_size / 8 <= lesser(layout.threads, 32);
}

}  // namespace fi::norm
