// The stream-K schedule of the decode and MLA kernels. Each CTA works it out from the true lengths.
//
//   tile      Up to 2^rows_log2 query rows of one request and KV head, ordered by token and then by head.
//   unit      The tiles that pass over the request's keys together: 2^tiles_log2 for each CTA of a team.
//   step      One iteration of the mainloop: 2^keys_log2 keys.
//   space     The iteration space. It holds every unit's steps, each unit followed by `overhead_steps` empty
//             positions that stand for its prologue and epilogue.
//   range     One CTA's, or one team's, equal share of the space.
//   segment   The steps that a range has of one unit. If they are not all of them, the unit is split.
//
// Only a range's first and last segments can be splits, so no batch leaves more than two partial results per
// CTA.
//
// A batch-invariant call also cuts each unit into fixed splits, whose size follows from the unit's own
// length. Each is computed afresh and added to a `BinnedSum`. It goes whole to the range that has its middle
// step.
#pragma once

#include "attention/combine/binned_sum.h"
#include "attention/params.h"

namespace fi::attention {

struct Tiling {
  int rows_log2, tiles_log2, keys_log2;
  int overhead_steps = 1;
  // A space too short to give each CTA `long_range` steps, which pay for a wide combine, is cut into at most
  // `short_ranges`. The other CTAs idle.
  int long_range = 16, short_ranges = 1;
  // Of the smallest fixed split's steps. No range is shorter, so the CTAs of a split unit are neighbours.
  int fixed_split_log2 = 2;
  int unsplit_steps = 3;  // Splitting a unit this short would cost more in the combine than it saves.
  // Where one tile fills a CTA, a team of neighbouring CTAs shares a range and takes one tile of each unit
  // per CTA. They read the same keys at the same time, so only one of them goes past L2.
  Divisor team_size;
  // Prefill's tiles (work_tiles.h) need not have a power of two of rows.
  Divisor work_tile_rows{128};

  FI_HD int tiles_per_head(const Params& p, const Request& r) const {
    return cover(r.q_len * p.group.value, rows_log2);
  }
  FI_HD int units(const Params& p, const Request& r) const {
    return team_size.quotient(cover(p.kv_heads * tiles_per_head(p, r), tiles_log2) + team_size.value - 1);
  }
  // A request with no keys takes one step too, which writes its zeros.
  FI_HD int steps(const Request& r) const { return greater(cover(r.length - r.first_key, keys_log2), 1); }
  FI_HD int fixed_split_steps(int steps) const {
    int size = 1 << fixed_split_log2;
    while (steps > size * kMaxFixedSplits) size *= 2;
    return size;
  }
  // The bound that the table's width and the window give the host.
  int max_steps(const Params& p) const {
    return (lesser(p.max_keys, p.window_left + p.max_q_len) >> keys_log2) + 1;
  }
  // The lengths of one unit and of the whole request, in the space.
  FI_HD int span(const Request& r) const { return steps(r) + overhead_steps; }
  FI_HD int64_t cost(const Params& p, const Request& r) const { return int64_t{units(p, r)} * span(r); }

 private:
  static FI_HD int cover(int count, int size_log2) { return (count + (1 << size_log2) - 1) >> size_log2; }
};

struct IterSpace {
  int64_t length;
  int ranges;  // None is empty.

  // floor(team * length / ranges), avoiding a 64-bit division where it can. `teams` is the grid's size.
  FI_HD int64_t start_of(int team, const Divisor& teams) const {
    const int64_t scaled = team * length;
    if (ranges < teams.value) return team < ranges ? unsigned(scaled) / ranges : length;
    return scaled <= INT32_MAX ? teams.quotient(scaled) : scaled / teams.value;
  }
  FI_HD int owner(int64_t position) const { return uint64_t((position + 1) * ranges - 1) / uint64_t(length); }

  // Ranges of up to three small fixed splits store each as a partial result of its own, which is quicker than
  // making a binned sum. No two fixed splits begin closer than two positions, so half a position is a slot.
  static constexpr int kSlotsPerRange = 8;
  FI_HD bool has_fixed_split_slots() const { return length <= 12 * ranges; }
  static FI_HD int fixed_split_slot(int position) { return position >> 1; }
};

struct Segment {
  Request request;
  int index;  // The request's.
  int unit;
  int64_t position;  // Of the unit's first step, in the space.
  int first_step, end_step;

  FI_HD bool empty() const { return first_step >= end_step; }
  FI_HD int64_t next_position(const Tiling& t) const { return position + t.span(request); }
};

struct Tile {
  int kv_head, first_row;
  bool exists;  // A request's last unit may have tiles to spare.

  // Tile number `in_unit` of the segment's unit.
  static FI_HD Tile of(const Params& p, const Tiling& t, const Segment& s, int in_unit) {
    const unsigned tile = (s.unit * t.team_size.value << t.tiles_log2) + in_unit;
    const unsigned per_head = t.tiles_per_head(p, s.request);
    const int kv_head = per_head > 1 ? tile / per_head : tile;
    return {kv_head, int(tile - kv_head * per_head) << t.rows_log2, kv_head < p.kv_heads};
  }
};

// The CTAs, or teams, that hold the splits of one unit, in the order of their keys.
struct SplitCtas {
  int first, count;
};

template <bool kFixedSplits>
struct CtaRange {
  IterSpace space;
  int64_t begin, end;

  static FI_HD CtaRange of(const Tiling& t, int64_t length, const Divisor& teams, int team) {
    const int few =
        clamp<int>(unsigned(length) >> (kFixedSplits ? t.fixed_split_log2 : 0), length > 0, t.short_ranges);
    const IterSpace space{length, length < t.long_range * teams.value ? few : teams.value};
    return {space, space.start_of(team, teams), space.start_of(team + 1, teams)};
  }

  // Moves `s` on to the segment at position `at`, which may be empty, or returns false if `at` is past the
  // range. `requests[i]` gives a Request.
  template <class Requests>
  FI_HD bool seek(const Params& p, const Tiling& t, const Requests& requests, int64_t at, Segment& s) const {
    if (at >= end) return false;
    int64_t start = s.position - int64_t{s.unit} * t.span(s.request);  // The request's.
    for (int64_t cost; at >= start + (cost = t.cost(p, s.request)) && s.index + 1 < p.requests();
         start += cost)
      s.request = requests[++s.index];
    s.unit = uint64_t(at - start) / uint32_t(t.span(s.request));
    s.position = start + int64_t{s.unit} * t.span(s.request);
    clip(t, s);
    return true;
  }

  FI_HD SplitCtas split_ctas(const Tiling& t, const Segment& s) const {
    int first_step = 0, last_step = t.steps(s.request) - 1;
    if constexpr (kFixedSplits) {
      const int size = t.fixed_split_steps(last_step + 1);
      first_step = lesser(size / 2, last_step), last_step = lesser((last_step & -size) + size / 2, last_step);
    }
    const int first = space.owner(s.position + first_step);
    return {first, space.owner(s.position + last_step) - first + 1};
  }

 private:
  // Sets the segment's steps to those of its unit that lie in the range.
  FI_HD void clip(const Tiling& t, Segment& s) const {
    const int steps = t.steps(s.request);
    if constexpr (kFixedSplits) {
      const int size = t.fixed_split_steps(steps);
      const auto cut = [&](int64_t at) {
        const int step = clamp<int64_t>(at - s.position, 0, steps);
        return step == steps ? steps : lesser((step + size / 2 - 1) & -size, steps);
      };
      s.first_step = cut(begin), s.end_step = cut(end);
      return;
    }
    s.first_step = greater<int64_t>(begin - s.position, 0);
    s.end_step = lesser<int64_t>(end - s.position, steps);
    // Beyond three steps, only where that makes no range much longer.
    if (steps <= t.unsplit_steps && (steps <= 3 || (steps - 2) * space.ranges <= space.length))
      s.end_step = s.first_step == 0 ? steps : 0;
  }
};

// The first two also number a CTA's partial slots. A range can begin with a unit's later split, and end with
// another unit's first.
enum Split : int { kLaterSplit, kFirstSplit, kUnsplit };

FI_HD Split split_of(const Tiling& t, const Segment& s) {
  return s.first_step > 0 ? kLaterSplit : s.end_step < t.steps(s.request) ? kFirstSplit : kUnsplit;
}

}  // namespace fi::attention
