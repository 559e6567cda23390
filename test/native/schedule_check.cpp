// Walks the GPU's schedule on the host for random batches, and exits with a message at the first fault.
#include <map>
#include <set>
#include <vector>

#include "attention/combine/counters.h"
#include "attention/schedule/stream_k.h"
#include "attention/schedule/work_tiles.h"
#include "trials.h"

using namespace fi;
using namespace fi::attention;

namespace {

Indices view(const std::vector<int>& values) { return {reinterpret_cast<const char*>(values.data()), 4}; }

struct Piece {
  int block;
  Segment segment;
  SplitCtas split_ctas;
};

template <bool kFixedSplits>
void check_batch(const Params& p, Tiling t, int blocks) {
  t.short_ranges = draw(0, 1) ? blocks : draw(1, blocks);
  t.unsplit_steps = draw(1, 12);
  t.fixed_split_log2 = draw(2, 3), t.long_range = draw(1 << t.fixed_split_log2, 16);
  std::vector<Request> requests;
  std::vector<int64_t> starts = {0};
  for (int i = 0; i < p.requests(); ++i) {
    requests.push_back(read_request(p, i));
    starts.push_back(starts.back() + t.cost(p, requests.back()));
  }

  std::map<std::pair<int, int>, std::vector<Piece>> units;
  std::set<int> fixed_split_slots;
  for (int block = 0, index = 0; block < blocks; ++block) {
    const auto range = CtaRange<kFixedSplits>::of(t, starts.back(), Divisor(blocks), block);
    const int sharing = starts.back() < t.long_range * blocks ? t.short_ranges : blocks;
    CHECK(range.end - range.begin <=
          greater<int64_t>(starts.back() / sharing + 1, kFixedSplits ? 2 << t.fixed_split_log2 : 0));
    if (range.begin == range.end) continue;
    while (starts[index + 1] <= range.begin) ++index;
    const int earlier = draw(0, index);
    Segment s{requests[earlier], earlier, 0, starts[earlier]};
    CHECK(range.seek(p, t, requests, range.begin, s) && s.index == index);
    int splits[3] = {};
    const int64_t first_position = s.position;
    int64_t last_split = first_position;
    do {
      if (s.empty()) continue;
      if (split_of(t, s) != kUnsplit) last_split = s.position;
      const int steps = t.steps(s.request), fixed = t.fixed_split_steps(steps);
      CHECK(!kFixedSplits || (s.first_step % fixed == 0 && (s.end_step % fixed == 0 || s.end_step == steps)));
      for (int step = s.first_step; kFixedSplits && range.space.has_fixed_split_slots() && step < s.end_step;
           step += fixed) {
        const int slot = IterSpace::fixed_split_slot(s.position + step);
        CHECK(slot ==
              IterSpace::fixed_split_slot(s.position) + step / fixed * IterSpace::fixed_split_slot(fixed));
        CHECK(slot < IterSpace::kSlotsPerRange * blocks && fixed_split_slots.insert(slot).second);
      }
      units[{s.index, s.unit}].push_back({block, s, range.split_ctas(t, s)});
      ++splits[split_of(t, s)];
    } while (range.seek(p, t, requests, s.next_position(t), s));
    CHECK(last_split == first_position || last_split == s.position);
    CHECK(splits[kFirstSplit] <= 1 && splits[kLaterSplit] <= 1);
  }

  size_t expected = 0;
  for (const Request& r : requests) expected += t.units(p, r);
  CHECK(units.size() == expected);
  for (const auto& [unit, pieces] : units) {
    CHECK(unit.second < t.units(p, requests[unit.first]));
    int step = 0, rank = 0;
    for (const Piece& piece : pieces) {
      CHECK(piece.segment.first_step == step);
      step = piece.segment.end_step;
      CHECK(split_of(t, piece.segment) == (pieces.size() == 1 ? kUnsplit
                                           : rank == 0        ? kFirstSplit
                                                              : kLaterSplit));
      if (pieces.size() == 1) continue;
      CHECK(piece.split_ctas.count == int(pieces.size()) && piece.split_ctas.first + rank++ == piece.block);
    }
    CHECK(step == t.steps(requests[unit.first]));
  }
}

// The splits of one tile, in order, must hold each key that any of its rows sees, and hold it once.
void check_tile(const Params& p, const Tiling& t, const Request& r,
                const std::vector<prefill::WorkTile>& splits) {
  const int first_row = splits[0].tile.first_row,
            end_row = lesser(first_row + t.work_tile_rows.value, r.q_len * p.group.value);
  CHECK(first_row < end_row);
  for (int row : {first_row, draw(first_row, end_row - 1), end_row - 1}) {
    const KeyRange visible = visible_keys(p, r, p.group.quotient(row));
    int next = visible.first;
    for (const prefill::WorkTile& work : splits) {
      const int first = greater(work.first_key, visible.first);
      const int end = lesser(work.first_key + (work.steps << t.keys_log2), visible.first + visible.count);
      if (first >= end) continue;
      CHECK(first == next);
      next = end;
    }
    CHECK(next == visible.first + visible.count);
  }
}

void check_work_tiles(const Params& p, const Tiling& t, int blocks, int key_alignment) {
  using prefill::WorkTiles;
  int64_t steps = 0;
  for (int i = 0; i < p.requests(); ++i)
    steps +=
        int64_t{WorkTiles::of(p, t, read_request(p, i), INT32_MAX).count()} * t.steps(read_request(p, i));
  int partial_slots = 0;
  std::set<int> used_slots;
  for (int i = 0; i < p.requests(); ++i) {
    const Request r = read_request(p, i);
    const WorkTiles work_tiles = WorkTiles::of(
        p, t, r, clamp<int64_t>(ceil_div<int64_t>(steps, 2 * blocks), prefill::kMinSplitSteps, kMaxKeys));
    std::map<std::pair<int, int>, std::vector<prefill::WorkTile>> tiles;
    for (int number = 0; number < work_tiles.count(); ++number) {
      const prefill::WorkTile work = work_tiles.at(p, t, r, i, number, partial_slots, key_alignment);
      auto& splits = tiles[{2 * work.tile.kv_head + (work.first_column > 0), work.tile.first_row}];
      CHECK(work.tile.kv_head < p.kv_heads && work.split == int(splits.size()));
      CHECK(work.steps >= 1 && work.first_key % key_alignment == 0);
      splits.push_back(work);
      if (work.splits == 1) continue;
      CHECK(work.first_slot + work.split < 2 * blocks &&
            used_slots.insert(work.first_slot + work.split).second);
      CHECK(work.first_slot + work.split == partial_slots + number);  // The combine finds it by its slot.
    }
    CHECK(int(tiles.size()) == p.kv_heads * ceil_div(r.q_len * p.group.value, t.work_tile_rows.value) *
                                   (p.value_dim > 256 ? 2 : 1));
    for (const auto& [tile, splits] : tiles) {
      CHECK(int(splits.size()) == work_tiles.splits);
      check_tile(p, t, r, splits);
    }
    partial_slots += work_tiles.partial_slots();
  }
}

}  // namespace

int main() {
  for (trial_number = 0; trial_number < 3000; ++trial_number) {
    Params p{};
    p.batch = 1 + draw_up_to_bits(6);
    p.kv_heads = draw(1, 9);
    p.group = Divisor(draw(1, 9));
    p.max_q_len = draw(0, 3) ? draw(1, 6) : draw(1, 200);
    p.causal = draw(0, 3);
    p.value_dim = draw(0, 3) ? 128 : 512;
    p.window_right = draw(0, 1) ? kMaxKeys : draw_up_to_bits(10);
    p.max_keys = kMaxKeys;
    p.window_left = draw(0, 3) ? kMaxKeys : draw_up_to_bits(10);
    const int bits = draw(0, 9) ? 14 : 29;  // The longest make spaces whose arithmetic needs 64 bits.
    std::vector<int> lengths, offsets = {draw(0, 2)};
    for (int i = 0; i < p.batch; ++i) {
      lengths.push_back(draw_up_to_bits(bits));
      offsets.push_back(offsets.back() + draw(0, p.max_q_len));
    }
    p.seq_lens = view(lengths);
    if (draw(0, 1)) p.cu_seqlens_q = view(offsets), p.q_tokens = offsets.back() + draw(1, 9);
    Tiling tiling{draw(3, 4), draw(0, 2), draw(4, 7), draw(1, 8)};
    tiling.team_size = Divisor(draw(0, 1) ? 1 : draw(2, 7));
    check_batch<false>(p, tiling, draw(1, kMaxBlocks));
    check_batch<true>(p, tiling, draw(1, kMaxBlocks));
    Tiling work_tiling{prefill::kRowsLog2, 0, draw(5, 7)};
    work_tiling.work_tile_rows = Divisor(draw(0, 1) ? prefill::kRows : prefill::kTallRows);
    check_work_tiles(p, work_tiling, draw(1, 192), 1 << draw(0, 5));

    const Divisor divisor(1 + draw_up_to_bits(30));
    for (int x : {0, divisor.value - 1, divisor.value, draw(0, INT32_MAX), INT32_MAX}) {
      CHECK(divisor.quotient(x) == x / divisor.value && divisor.remainder(x) == x % divisor.value);
    }
  }
}
