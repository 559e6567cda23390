// The Hopper linear kernel's tilings, on random shapes. It then prints some choices for an H100.
#include <array>
#include <map>
#include <set>
#include <vector>

#include "linear/choose.h"
#include "trials.h"

using namespace fi;
using namespace fi::linear;

constexpr DeviceCaps kH100{132, 228 << 10, 227 << 10, 50 << 20, true, true, true};

Params product(int rows, int n, int k, bool fp8, bool gated, bool normalizes) {
  static char somewhere;
  Params p{};
  p.rows.count = rows, p.k = k, p.columns = gated ? n / 2 : n;
  p.dtype = DType::bf16, p.weight_dtype = fp8 ? DType::e4m3 : p.dtype;
  p.gate = gated ? Gate::silu : Gate::none;
  p.norm.weight.dtype = p.dtype;
  p.norm.residual.data = normalizes ? &somewhere : nullptr;
  return p;
}

void check_memory(const Params& p, const Tiling& t, const DeviceCaps& device) {
  CHECK(t.in_flight >= 2 && t.in_flight <= t.stages && t.stages <= kMaxStages &&
        t.stages * t.stage_bytes <= t.block_partials_offset);
  CHECK(kControlBytes + t.cluster_partials_offset <= t.shared_bytes &&
        t.shared_bytes <= device.shared_per_block);
  // The swizzle repeats every 1,024 bytes.
  CHECK((t.x_offset | t.residual_offset | t.norm_weight_offset | t.stage_bytes) % 1024 == 0);
  CHECK(t.tokens >= p.rows.count && (!p.norm.in_every_block() || t.tokens <= kMaxNormRows));
}

void check_work(const Params& p, const Tiling& t) {
  CHECK(t.tile_rows <= kMaxTileRows && t.tile_columns % 8 == 0);
  CHECK(t.tiles * t.tile_columns >= p.columns && (t.tiles - 1) * t.tile_columns < p.columns);
  CHECK(t.reduces() ? t.clusters == t.tiles : t.clusters >= 1 && t.clusters <= t.tiles);
  CHECK(t.splits() <= kMaxSplits && t.depth % t.turns() == 0);
  const int row_bytes = p.k * size_of(p.weight_dtype), step_bytes = t.depth * kBlockBytes;
  CHECK(t.steps * step_bytes >= row_bytes && (t.steps - 1) * step_bytes < row_bytes);
  int next = 0;
  for (int rank = 0; rank < t.splits(); ++rank) {
    CHECK(t.steps_of(rank).begin == next && t.steps_of(rank).end > next);
    next = t.steps_of(rank).end;
  }
  CHECK(next == t.steps);

  std::set<int> rows;
  for (int group = 0; group < kConsumerWarps; ++group) {
    for (int high : {0, 1}) {
      const int row = t.first_row(group, high), column = t.first_column(group, high);
      CHECK(row >= 0 && row % 8 == 0 && row + 8 <= t.tile_rows);
      if (column >= t.tile_columns) continue;
      CHECK(group < t.groups() && row == column + high * (p.halves() - 1) * t.tile_columns);
      CHECK(rows.insert(row).second);
    }
  }
  CHECK(8 * int(rows.size()) == t.tile_rows);
}

// Follows each warp's partial sums through both reductions, as (group, first token, turn, rank).
void check_reduction(const Tiling& t) {
  using Sum = std::multiset<std::array<int, 4>>;
  const auto add_run = [](std::map<int, Sum>& places, int run, int length) {
    Sum sum;
    for (int i = run * length; i < (run + 1) * length; ++i) sum.merge(places.at(i));
    return sum;
  };
  std::vector<std::map<int, Sum>> received(t.splits());
  for (int rank = 0; rank < t.splits(); ++rank) {
    std::map<int, Sum> block;
    for (int warp = 0; warp < kConsumerWarps; ++warp) {
      for (int j = 0; j < t.tokens / 8; ++j) {
        const Sum own{{t.group_of(warp), 8 * j, t.turn_of(warp), rank}};
        CHECK(block.emplace(t.place_in_block(warp) + 8 * j, own).second);
      }
    }
    const int bytes = (block.rbegin()->first + 1) * kFragmentBytes;
    CHECK(t.turns() == 1 || t.block_partials_offset + bytes <= t.cluster_partials_offset);
    for (int run = 0; run < t.fragments(); ++run) {
      const int place = t.place_in_cluster(run % 8, rank) + run / 8 * 8;
      CHECK(received[t.receiver_of(run % 8)].emplace(place, add_run(block, run, t.turns())).second);
      CHECK(t.splits() == 1 ||
            kControlBytes + t.cluster_partials_offset + (place + 1) * kFragmentBytes <= t.shared_bytes);
    }
  }
  for (int rank = 0; rank < t.splits(); ++rank) {
    CHECK(t.runs_received(rank) <= kConsumerWarps * t.runs_per_warp());
    // A block waits for as many bytes as it is sent, or it would hang.
    CHECK(int(received[rank].size()) == t.runs_received(rank) * t.splits());
    for (int run = 0; run < t.runs_received(rank); ++run) {
      const int fragment = t.fragment_of_run(run, rank);
      Sum expected;
      for (int i = 0; i < t.turns() * t.splits(); ++i) {
        expected.insert({t.group_of(fragment), t.first_token(fragment), i % t.turns(), i / t.turns()});
      }
      CHECK(add_run(received[rank], run, t.splits()) == expected);
    }
  }
}

void print_choices() {
  const int shapes[][2] = {{6144, 4096}, {4096, 14336}, {128256, 4096},
                           {1280, 8192}, {256, 7168},   {7168, 256}};
  for (const auto [n, k] : shapes) {
    for (const bool fp8 : {false, true}) {
      for (const int rows : {1, 64}) {
        const Tiling t = choose_tiling(product(rows, n, k, fp8, false, false), kH100);
        std::printf("%d x %d x %d%s: %d clusters of %d, %d rows, %d stages of depth %d\n", rows, n, k,
                    fp8 ? " fp8" : "", t.clusters, t.splits(), t.tile_rows, t.stages, t.depth);
      }
    }
  }
}

int main() {
  for (trial_number = 0; trial_number < 5000; ++trial_number) {
    DeviceCaps device = kH100;
    if (draw(0, 1)) device.multiprocessors = draw(1, 144);
    const int gated = draw(0, 1), n = (1 + draw_up_to_bits(18)) << gated, k = 16 * (1 + draw_up_to_bits(12));
    Params p = product(draw(1, 1 << draw(0, 6)), n, k, draw(0, 1), gated, draw(0, 1));
    if (draw(0, 1)) p.norm.weight.dtype = DType::f32;
    p.aligned = true;
    static NormCounters counters;
    const NormForm form = choose_norm(p, device, draw(0, 1));
    if (form == NormForm::own_launch) p.norm = {};
    if (p.norm && form == NormForm::across_grid) p.norm.counters = &counters;
    cache::RopeParams rope{};
    if (!gated && draw(0, 1)) {
      rope.rotary_dim = rope.kv.writes[0].width = 64 << draw(0, 3);
      p.columns = rope.rotary_dim * draw(3, 100);
      p = with_rope(p, rope, device).value_or(p);
    }
    const Tiling t = choose_tiling(p, device);
    CHECK(!p.rope || p.half_head % t.tile_columns == 0);
    check_memory(p, t, device);
    check_work(p, t);
    check_reduction(t);
  }
  print_choices();
}
