// The choice between the two MLA kernels, and of their tiles and grids.
#include "attention/host/choose_common.h"

namespace fi::attention {
namespace {

Launch choose_mla_mma(const Params& p, const DeviceCaps& caps) {
  using namespace mla;
  const int rows = query_rows(p), dim = padded_value_dim(p);
  // A second M tile, or a second CTA, needs the shared memory that running sums take or other GPUs lack.
  const bool has_room = caps.shared_per_block > kPortableSharedBytes && !p.batch_invariant;
  // 128 heads at 1 x 8k take 24.0 with one M tile and 27.6 with two.
  const bool is_large = rows > 8 * kMmaRows || double(rows) * p.batch * p.max_keys >= 1 << 22;
  const bool two_m_tiles = has_room && rows > kMmaRows &&
                           (p.tactic.names_a_unit() ? p.tactic.shape != Tactic::Shape::small : is_large);
  const int tile_rows = two_m_tiles ? 2 * kMmaRows : kMmaRows, tiles = ceil_div(rows, tile_rows);
  const int team_size = choose_team_size(p, tile_rows, max_blocks(caps)),
            items = lesser(rows, tile_rows) * dim / 8;
  const int64_t units = int64_t{greater(p.batch, 1)} * ceil_div(tiles, team_size);
  // Widening FP8 keeps the consumers too busy for the memory, unless two CTAs share an SM (125 against 129 at
  // 128 x 4k). A sparse call's short units gain only once they outnumber the SMs (1004 against 1234 for 2,048
  // tokens, but 91 against 89 for 128).
  const bool pairs_up = has_room && size_of(p.cache_dtype) == 1 && rows <= kMmaRows &&
                        (p.sparse ? 1 : 2) * units > max_blocks(caps);
  const int overhead_steps = p.batch <= 8 ? 1 : p.batch_invariant ? 4 : 2;
  Launch l{Kernel::mla_mma,
           {ceil_log2(tile_rows), 0, ceil_log2(kMmaKeys), overhead_steps},
           {nullptr, items * (p.batch_invariant ? kItemsPerBinnedSum : 1)}};
  l.tiling.team_size = Divisor(team_size), l.pairs_up = pairs_up;
  // A prefill's later tokens read the same slots again. 128 decodes take 107 with `evict_first`, against 109.
  l.policy = cache_policy(tiles == 1 && (!p.sparse || units <= max_blocks(caps)));
  // Teams are bound by their math, and keep as many CTAs busy with half the fixed splits.
  if ((p.packed() ? p.group.value : rows) > kMmaRows) ++l.tiling.fixed_split_log2;
  const int max_teams = lesser((pairs_up ? 2 : 1) * max_blocks(caps), kMaxBlocks) / team_size;
  // Short ranges have four steps, or two if they are few. For 2,048 slots that gives 10.7
  // against 11.5 with one step, and for four times as many 13.2 against 14.9 with two.
  const int steps = l.tiling.max_steps(p) - 1;
  const int split_steps = units * team_size * steps <= 64 ? 2 : 4;
  choose_teams(p, units, max_teams, clamp(ceil_div(steps, split_steps), 1, 64) * units, l);
  // More in flight than saturates the memory only shares it out less evenly. Many rows hold a stage for
  // longer (62.0 with 112 KB against 67.3 with 80), and scattered slots arrive later (109 against 111). Only
  // packed rows are better off with less (86.5 against 87.9).
  const bool needs_more =
      rows > kMmaRows || (p.cache_dtype != DType::u8 && (p.sparse || p.cache_dtype == DType::e4m3));
  const int kb_in_flight = pairs_up ? 40 : needs_more != p.tactic.flips_memory ? 112 : 80;
  choose_pipeline(p, caps,
                  {!pairs_up, 0, kMmaKeys * row_bytes(p.cache_dtype, dim), kb_in_flight << 10,
                   items * int(sizeof(BinnedSum<8>))},
                  l);
  return l;
}

bool suits_mla_wgmma(const Params& p) {
  const bool exact = p.value_dim == mla::padded_value_dim(p) && p.head_dim == p.value_dim + mla::kRopeDim;
  const bool multiplies = p.cache_dtype == p.dtype || (p.cache_dtype == DType::u8 && p.dtype == DType::bf16);
  // A gathered row's offset is 32 bits, in chunks of 16 bytes.
  const bool copyable = p.cache_aligned && multiplies && p.pages > 0 &&
                        (p.page_size.value % 8 == 0 ||
                         latent_offset(p, p.pages - 1, p.page_size.value - 1) / 16 < UINT32_MAX - 1);
  // A batch that cannot be long is better off with smaller tiles, whose partial results are smaller too.
  const bool pays = query_rows(p) > 32 && double(query_rows(p)) * p.batch * p.max_keys > 3 << 19;
  return !p.batch_invariant && p.tactic.wants_wgmma(pays) && exact && copyable && p.q_aligned &&
         p.out_aligned && (p.pe_first == p.head_dim || p.pe_first == p.value_dim);
}

Launch choose_mla_wgmma(const Params& p, const DeviceCaps& caps) {
  using namespace mla;
  const int rows = query_rows(p), tiles = ceil_div(rows, kWgmmaRows);
  const int team_size = choose_team_size(p, kWgmmaRows, max_blocks(caps));
  const int64_t units = int64_t{greater(p.batch, 1)} * ceil_div(tiles, team_size);
  Launch l{Kernel::mla_wgmma,
           {ceil_log2(kWgmmaRows), 0, ceil_log2(kWgmmaKeys), 5},
           {nullptr, lesser(rows, kWgmmaRows) * p.value_dim / 8}};
  l.tiling.team_size = Divisor(team_size), l.policy = cache_policy(tiles == 1 && !p.sparse);
  l.box_keys = p.page_size.value % 8 == 0 ? keys_within_a_page(p, kWgmmaKeys) : 0;
  l.tiling.long_range = 8;
  l.tiling.unsplit_steps = 10;  // At 96 requests of up to 543 keys, 36.1 against 51.2 with 6.
  // A lone unit needs more than 32 teams to keep the memory busy: 64 heads at 1 x 50k take 45.8 against 59.7,
  // and 128 heads at 1 x 30k take 41.0 against 44.1.
  const int64_t short_teams = greater<int64_t>(32 * units, team_size == 1 ? 64 : 44);
  choose_teams(p, units, max_blocks(caps) / team_size, short_teams, l);
  return l;
}

void choose_slot_prefetch(const Params& p, Launch& l) {
  const Request token{0, 1, 0, p.max_keys};
  const int64_t positions = p.batch * l.tiling.cost(p, token);
  if (l.tiling.units(p, token) > 1 || positions * l.teams.value > INT32_MAX) return;
  const int ranges = CtaRange<false>::of(l.tiling, positions, l.teams, 0).space.ranges;
  // About what the memory delivers during the prologue.
  const int keys = 12'000'000 / ranges / mla::row_bytes(p.cache_dtype, mla::padded_value_dim(p));
  const int own_keys = lesser<int64_t>(ceil_div<int64_t>(positions, ranges), 128) << l.tiling.keys_log2;
  l.slot_prefetch = {lesser(keys, own_keys), int(positions), Divisor(ranges), Divisor(l.tiling.span(token))};
}

}  // namespace

Launch choose_mla(const Params& p, const DeviceCaps& caps) {
  Launch l = (caps.wgmma && suits_mla_wgmma(p) ? choose_mla_wgmma : choose_mla_mma)(p, caps);
  if (p.sparse) choose_slot_prefetch(p, l);
  return l;
}

}  // namespace fi::attention
