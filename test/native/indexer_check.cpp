// The indexer's ranges, cut as its kernel cuts them, score each key of each token once and cost about the
// same.
#include <vector>

#include "indexer/schedule.h"
#include "trials.h"

using namespace fi;
using namespace fi::indexer;

int main() {
  for (trial_number = 0; trial_number < 2000; ++trial_number) {
    Params p{};
    p.heads = draw(1, kMaxHeads);
    const Tiling t = Tiling::of(p, 128 << draw(0, 2), 1 << draw(0, 2), 1 + draw_up_to_bits(9));
    std::vector<Request> requests(draw_up_to_bits(5));
    int64_t total = 0;
    for (Request& r : requests) {
      r = {p.tokens, draw_up_to_bits(9), draw(0, 9) ? draw_up_to_bits(draw(0, 1) ? 12 : 29) : kBadLength};
      p.tokens += r.q_len;
      total += Units::of(r).cost(t);
    }
    const int64_t share = t.share(total);
    CHECK(share * t.ranges >= total);

    std::vector<int> scored(p.tokens);
    for (int range = 0; range * share < total; ++range) {
      int64_t begin = range * share, cost = 0;
      for (const Request& r : requests) {
        const Units units = Units::of(r);
        const Cut first = units.cut(t, begin),
                  last = units.cut(t, begin + lesser(share, total - range * share));
        for (int unit = first.unit; units.tokens > 0 && unit <= last.unit; ++unit) {
          const Segment s = units.segment(t, unit, first, last);
          CHECK(s.begin <= s.end && s.tokens >= 1 && s.tokens <= 1 << t.token_bits);
          for (int i = 0; s.begin < s.end && i < s.tokens; ++i) {
            CHECK(scored[s.last_token - i] == lesser(s.begin, s.keys - i));
            scored[s.last_token - i] = lesser(s.end, s.keys - i);
          }
          cost += int64_t{s.end - s.begin} * t.key_cost(s.tokens);
        }
        begin -= units.cost(t);
      }
      // fp32 places a cut among 2^29 keys to within a few times 32.
      CHECK(cost <= share + 128 * t.key_cost(1 << t.token_bits));
    }
    for (const Request& r : requests) {
      for (int i = 0; i < r.q_len; ++i) CHECK(scored[r.first_token + i] == r.visible(i));
    }
  }
}
