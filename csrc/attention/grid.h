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

// A merge of more parts than `most_sharers` costs more than the other teams bring.
inline Divisor choose_teams(const Params& p, int64_t units, int most_teams, int most_sharers) {
  const int chosen = lesser<int64_t>(choose_blocks(units, most_teams), most_sharers * units);
  return Divisor(p.tactic.blocks(chosen, most_teams));
}

}  // namespace fi::attention
