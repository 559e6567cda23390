// What the host decides for any persistent attention kernel.
#pragma once

#include "attention/counters.h"
#include "attention/schedule.h"
#include "cuda/launch.h"

namespace fi::attention {

// Where a tile fills a block, a team of neighbouring blocks takes a run together, one tile of each unit
// to a block. They read the same keys at the same time, so only one of them goes past L2.
struct Grid {
  Tiling tiling;
  Counters counters;
  Divisor teams;
  int team_log2;

  int blocks() const { return teams.value << team_log2; }
};

inline int most_blocks(int device) { return lesser(cuda::limits(device).multiprocessors, kMaxBlocks); }

}  // namespace fi::attention
