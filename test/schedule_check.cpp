// Walks the GPU's schedule on the host for random batches, and exits with a message at the first fault.
#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>
#include <vector>

#include "attention/schedule.h"

using namespace fi;
using namespace fi::attention;

#define CHECK(condition)                                       \
  if (!(condition)) {                                          \
    std::printf("batch %d: %s\n", batch_number, #condition);   \
    std::exit(1);                                              \
  }

namespace {

int batch_number;
std::mt19937 generator(0);

int draw(int low, int high) { return std::uniform_int_distribution(low, high)(generator); }
int draw_up_to_bits(int bits) { return draw(0, 1 << draw(0, bits)); }

Indices view(const std::vector<int>& values) { return {reinterpret_cast<const char*>(values.data()), 4}; }

struct Piece {
  int block;
  Segment segment;
  Sharers sharers;
};

void check_batch(const Params& p, const Tiling& t, int blocks) {
  std::vector<Request> requests;
  std::vector<int64_t> starts = {0};
  for (int i = 0; i < p.requests(); ++i) {
    requests.push_back(read_request(p, i));
    starts.push_back(starts.back() + t.cost(p, requests.back()));
  }

  std::map<std::pair<int, int>, std::vector<Piece>> units;
  for (int block = 0, index = 0; block < blocks; ++block) {
    const Run run = Run::of(starts.back(), Divisor(blocks), block);
    CHECK(run.end - run.begin <= starts.back() / blocks + 1);
    if (run.begin == run.end) continue;
    while (starts[index + 1] <= run.begin) ++index;
    Segment s = run.first(t, requests[index], index, starts[index]);
    int parts[3] = {};
    do {
      if (s.empty()) continue;
      units[{s.index, s.unit}].push_back({block, s, run.sharers(t, s)});
      ++parts[part_of(t, s)];
    } while (run.advance(p, t, requests, s));
    CHECK(parts[kFirstPart] <= 1 && parts[kLaterPart] <= 1);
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
      CHECK(part_of(t, piece.segment) == (pieces.size() == 1 ? kWhole : rank == 0 ? kFirstPart : kLaterPart));
      if (pieces.size() == 1) continue;
      CHECK(piece.sharers.count == int(pieces.size()) && piece.sharers.first + rank++ == piece.block);
    }
    CHECK(step == t.steps(requests[unit.first]));
  }
}

}  // namespace

int main() {
  for (batch_number = 0; batch_number < 3000; ++batch_number) {
    Params p{};
    p.batch = 1 + draw_up_to_bits(6);
    p.kv_heads = draw(1, 9);
    p.group = Divisor(draw(1, 9));
    p.max_q_len = draw(1, 6);
    p.max_keys = kMaxKeys;
    p.window_left = draw(0, 3) ? kMaxKeys : draw_up_to_bits(10);
    const int bits = draw(0, 9) ? 14 : 29;  // The longest make lines whose arithmetic needs 64 bits.
    std::vector<int> lengths, offsets = {draw(0, 2)};
    for (int i = 0; i < p.batch; ++i) {
      lengths.push_back(draw_up_to_bits(bits));
      offsets.push_back(offsets.back() + draw(0, p.max_q_len));
    }
    p.seq_lens = view(lengths);
    if (draw(0, 1)) p.cu_seqlens_q = view(offsets), p.q_tokens = offsets.back() + draw(1, 9);
    check_batch(p, {draw(3, 4), draw(0, 2), draw(4, 7), draw(1, 4)}, draw(1, 192));

    const Divisor divisor(1 + draw_up_to_bits(30));
    for (int x : {0, divisor.value - 1, divisor.value, draw(0, INT32_MAX), INT32_MAX}) {
      CHECK(divisor.quotient(x) == x / divisor.value && divisor.remainder(x) == x % divisor.value);
    }
  }
}
