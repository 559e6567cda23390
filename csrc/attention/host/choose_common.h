// The parts of the choice that several kernels share. choose.cpp says how to read the fitted numbers.
#pragma once

#include "attention/host/choose.h"

namespace fi::attention {

inline int max_blocks(const DeviceCaps& caps) { return lesser(caps.multiprocessors, kMaxBlocks); }

// Query rows per request and KV head, at most.
inline int query_rows(const Params& p) { return greater(p.max_q_len * p.group.value, 1); }

inline int keys_within_a_page(const Params& p, int step_keys) {
  return lesser(p.page_size.value & -p.page_size.value, step_keys);
}

inline cuda::CachePolicy cache_policy(bool read_once) {
  return read_once ? cuda::CachePolicy::evict_first : cuda::CachePolicy::normal;
}

// The grid for `units` of work. If they are all as long, ranges then end where units do, or cut each unit in
// the same places. It has at least `least` teams.
inline int aligned_grid(int64_t units, int least, int most) {
  for (int teams = most; teams >= least; --teams) {
    if (teams % units == 0 || units % teams == 0) return teams;
  }
  return most;
}

// Among short ranges, more teams than `short_teams` cost more in the combine than they bring.
inline void choose_teams(const Params& p, int64_t units, int max_teams, int64_t short_teams, Launch& l) {
  // Three quarters of an H100's SMs saturate its memory, but the tensor cores need nearly all.
  const int least = ceil_div(max_teams * (l.kernel == Kernel::mla_wgmma ? 15 : 12), 16);
  // With many units to a team, the few that are split cost less than an idle SM does.
  const int all = p.latent && units > 8 * max_teams ? max_teams : aligned_grid(units, least, max_teams),
            few = lesser<int64_t>(all, short_teams);
  const bool may_be_long = units * l.tiling.max_steps(p) >= l.tiling.long_range * all;
  l.teams = Divisor(p.tactic.blocks(may_be_long ? all : few, max_teams));
  l.tiling.short_ranges = p.tactic.blocks(few, max_teams);
}

// The size that keeps the most SMs busy with a usual request's tiles. Beyond four, a larger team saves no
// more time in memory, and a lone CTA for one of several tiles is bound by it.
inline int choose_team_size(const Params& p, int tile_rows, int blocks) {
  const int tokens =
      p.packed() ? clamp(p.q_tokens / greater(p.batch, 1), 1, greater(p.max_q_len, 1)) : p.max_q_len;
  const int tiles = greater(ceil_div(tokens * p.group.value, tile_rows), 1);
  int best = 1;
  double best_share = 0;
  for (int size = lesser(tiles, 2); size <= lesser(tiles, 16); ++size) {
    const double share = double(tiles) / ceil_div(tiles, size) * (blocks / size) / blocks;
    if (share + 0.02 * lesser(size, 4) > best_share) best = size, best_share = share + 0.02 * lesser(size, 4);
  }
  return best;
}

struct PipelineWishes {
  bool exclusive;     // Whether a CTA keeps every other off its SM.
  int producer_keys;  // One producer warp's share of a step.
  int step_bytes, bytes_in_flight, running_sum_bytes;
};

inline void choose_pipeline(const Params& p, const DeviceCaps& caps, const PipelineWishes& wish, Launch& l) {
  const int step_keys = 1 << l.tiling.keys_log2, room = caps.shared_per_block - kMaxStaticSharedBytes;
  l.lookup_steps =
      lesser<int64_t>((int64_t{31} * p.page_size.value + 1 - wish.producer_keys) / step_keys + 1, 1024);
  l.stages = lesser(clamp(wish.bytes_in_flight / wish.step_bytes, 2, kMaxStages), room / wish.step_bytes);
  l.shared_bytes = l.stages * wish.step_bytes;
  if (p.batch_invariant) {
    // Half an SM, less the kernel's static shared memory and the driver's kilobyte.
    const int room_in_pairs = caps.shared_per_multiprocessor / 2 - (11 << 10);
    // Where shared memory is large, the workspace has no room for a third slot of the largest size.
    const bool alone = wish.exclusive || 3 * l.counters.items > 2 * kMaxItems;
    const int with_sums = l.shared_bytes + wish.running_sum_bytes;
    const bool fits = with_sums <= (alone ? room : lesser(room, room_in_pairs));
    l.running_sum_offset = fits ? l.shared_bytes : -1;
    if (fits) l.shared_bytes = with_sums;
  }
  if (wish.exclusive && caps.pdl)
    l.shared_bytes = greater(l.shared_bytes, lesser(caps.shared_per_multiprocessor / 2, room));

  constexpr int kLeadBytes = 192 << 10;
  l.release_steps = wish.exclusive ? INT32_MAX : ceil_div(kLeadBytes, wish.step_bytes);
}

Launch choose_mla(const Params& p, const DeviceCaps& caps);

}  // namespace fi::attention
