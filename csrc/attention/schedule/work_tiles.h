// How prefill cuts a batch into work tiles, which CTAs then take from a queue in order.
//
// A work tile is 128 or 192 query rows of one KV head, against the keys that they see or a split of them.
// Unlike stream-K ranges, neighbouring work tiles read the same keys at the same time, which compute-bound
// tiles need of L2. Within a request the longest come first, so that the queue drains evenly.
#pragma once

#include "attention/common/tiles.h"
#include "attention/schedule/stream_k.h"

namespace fi::attention::prefill {

constexpr int kMaxSplits = 64, kMinSplitSteps = 2;
constexpr int kShortestSplitTile = 7;  // Steps. A shorter tile cannot gain what the combine costs.
// The KV heads whose tiles are interleaved in the queue have at most this many keys in all: 16 MB at heads of
// 128.
constexpr int kSectionKeys = 32 << 10;

struct WorkTile {
  Segment segment;  // Only its request and index count. A negative index ends the queue.
  Tile tile;
  int first_column;  // Of V.
  int first_key, steps;
  int split, splits;
  int first_slot;  // The partial slot of the tile's first split.
  bool poisoned;   // The request has bad data. Known only by the time the work tile ends.
};

// One request's work tiles.
struct WorkTiles {
  int heads, tiles_per_head, splits;  // `heads` counts a KV head twice if its V is cut in two.

  // Each split has at least `split_steps`. If that is at least half of a CTA's share of the batch, counting
  // every tile as long as its request, there are never more than two partial results per CTA.
  static FI_HD WorkTiles of(const Params& p, const Tiling& t, const Request& r, int split_steps) {
    const int steps = t.steps(r);
    return {p.kv_heads << value_tiles_log2(p),
            t.work_tile_rows.quotient(r.q_len * p.group.value + t.work_tile_rows.value - 1),
            steps / 2 < split_steps ? 1 : lesser(steps / split_steps, kMaxSplits)};
  }

  FI_HD int count() const { return heads * tiles_per_head * splits; }
  FI_HD int partial_slots() const { return splits > 1 ? count() : 0; }

  // Keys start on a multiple of `key_alignment`, a power of two. If that is a whole step, a row's steps do
  // not depend on its tile. `first_slot` is the request's.
  FI_HD WorkTile at(const Params& p, const Tiling& t, const Request& r, int index, unsigned number,
                    int first_slot, int key_alignment) const {
    // From the innermost: the splits, a section's heads, the tiles from the last to the first, the sections.
    int section = heads & -heads;
    while (section > 1 && r.length - r.first_key > kSectionKeys / section) section /= 2;
    const unsigned unit = number / splits, in_sections = unit / section,
                   sections = in_sections / tiles_per_head;
    const int rows = t.work_tile_rows.value;
    const int first_row = (tiles_per_head - 1 - (in_sections - sections * tiles_per_head)) * rows;
    const int head = sections * section + (unit & (section - 1)), kv_head = head >> value_tiles_log2(p);
    WorkTile work{
        {r, index}, {kv_head, first_row, true}, (head - (kv_head << value_tiles_log2(p))) * kMaxTileColumns};
    work.splits = splits;
    work.split = number - unit * splits;
    work.first_slot = first_slot + unit * splits;

    const KeyRange last = visible_keys(p, r, lesser(p.group.quotient(first_row + rows - 1), r.q_len - 1));
    const int first = visible_keys(p, r, p.group.quotient(first_row)).first & -key_alignment;
    const int steps = last.count > 0 ? ((last.first + last.count - first - 1) >> t.keys_log2) + 1 : 0;
    const int begin = splits > 1 ? unsigned(work.split * steps) / splits : 0;
    const int end = splits > 1 ? unsigned((work.split + 1) * steps) / splits : steps;
    // A work tile without keys takes one step past the last, which writes its zeros.
    work.first_key =
        begin < end ? first + (begin << t.keys_log2) : (r.length + key_alignment - 1) & -key_alignment;
    work.steps = greater(end - begin, 1);
    return work;
  }
};

// An estimate, in steps, of how long `blocks` CTAs take over `count` work tiles that have `steps` in all.
// `long_count` of them, with `long_steps`, are near the `longest`. Those go in waves, and the others fill the
// gaps. Each CTA stores and combines about `partials` partial results.
FI_HD float makespan(int count, float steps, int long_count, float long_steps, int longest, int partials,
                     int blocks) {
  constexpr float kOverheadSteps = 1.5f, kCombineSteps = 1.5f;
  const float mean = long_steps / long_count;
  const float in_waves = ceil_div<unsigned>(long_count, blocks) * (mean + kOverheadSteps) + (longest - mean);
  return greater(in_waves, (steps + count * kOverheadSteps) / blocks) +
         (partials ? 1 + partials : 0) * kCombineSteps;
}

}  // namespace fi::attention::prefill
