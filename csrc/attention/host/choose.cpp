// Numbers that were fitted carry the times that decided them: in microseconds, on an H100 and in a layer,
// with the chosen value's first. "8 x 4k" is a batch of 8 requests with 4096 keys each.
#include "attention/host/choose.h"

#include "attention/host/choose_common.h"
#include "attention/host/choose_mma_prefill.h"
#include "attention/schedule/work_tiles.h"

namespace fi::attention {
namespace {

// So little work that the prefill kernel's long prologue decides, even for many rows (9.0 against 14.9).
bool is_little_work(const Params& p) {
  return double(ceil_div(query_rows(p), 16)) * p.kv_heads * p.batch * p.max_keys * p.head_dim <=
         200'000 * 128;
}

Launch choose_decode(const Params& p, const DeviceCaps& caps) {
  using namespace decode;
  const int dim = padded_dim(p), rows = query_rows(p), keys = stage_keys(p.cache_dtype, dim);
  // Bits depend on the tiling, so a batch-invariant one follows from what the request itself brings.
  const int tile_rows = rows > 8 || (p.batch_invariant && p.packed()) ? max_tile_rows(dim) : 8;
  const int tiles_per_head = ceil_div(rows, tile_rows), tiles = p.kv_heads * tiles_per_head;
  const int64_t all_tiles =
      p.packed() ? p.kv_heads * greater<int64_t>(p.batch, ceil_div(p.q_tokens * p.group.value, tile_rows))
                 : int64_t{tiles} * p.batch;

  // Pipelines that take different tiles need no sum among them, and read neighbouring rows of a page. Those
  // that share a tile's keys make more units, which need fewer CTAs each, and smaller partial results.
  int unit = pipelines(dim);
  const auto suits = [&] {
    // Without a look at the batch, only a window within one fixed split tells that larger units are better.
    if (p.batch_invariant) {
      return p.window_left < keys * pipelines(dim) / unit << Tiling{}.fixed_split_log2 &&
             p.kv_heads % unit == 0 && unit * tile_rows * dim / 4 * kItemsPerBinnedSum <= kMaxItems;
    }
    const bool fills_grid = 4 * all_tiles >= 3 * unit * max_blocks(caps);
    const bool divides = tiles % unit == 0 || tiles > 4 * unit;
    return divides && (fills_grid || (tiles_per_head % unit == 0 && !is_little_work(p)));
  };
  while (unit > 1 && !suits()) unit /= 2;
  if (p.tactic.names_a_unit()) unit = 1 << (int(p.tactic.shape) - int(Tactic::Shape::small));
  unit = lesser(lesser(unit, pipelines(dim)), 1 << ceil_log2(tiles));

  const int64_t units = ceil_div<int64_t>(all_tiles, unit);
  const int items = unit * lesser(rows, tile_rows) * dim / 4;
  // An epilogue takes longer the more items it has.
  const int overhead_steps = p.batch > 8 ? clamp(1 + items / 192, 2, 8) : 1;
  Launch l{Kernel::decode,
           {ceil_log2(tile_rows), ceil_log2(unit), ceil_log2(keys * pipelines(dim) / unit), overhead_steps},
           {nullptr, items * (p.batch_invariant ? kItemsPerBinnedSum : 1)}};
  l.policy = cache_policy(tiles_per_head == 1);
  // 16 rows at 43 x 464 take 15.1 with 8 steps and 17.6 with 3. Fewer rows have a cheaper combine.
  if (rows > 8) l.tiling.unsplit_steps = 8;
  // At 1 x 1k, 7.6 with 2 steps, 7.8 with 4 and 9.3 with 8.
  const int min_split_steps = 5 * units >= 2 * max_blocks(caps) ? 4 : 2;
  const int max_splits = clamp(l.tiling.max_steps(p) / min_split_steps, 1, 64);
  choose_teams(p, units, max_blocks(caps), max_splits * units, l);
  // Long batches take 1.6% longer with 64 KB in flight. A CTA that shares its SM lets the next kernel's CTAs
  // pile up on a few SMs, which costs 4 to 5 us at 8 x 4k.
  choose_pipeline(p, caps,
                  {!p.tactic.flips_memory, keys, pipelines(dim) * stage_bytes(p.cache_dtype, dim), 96 << 10,
                   items * int(sizeof(BinnedSum<4>))},
                  l);
  return l;
}

bool is_aligned(const QueryView& x) {
  return !((reinterpret_cast<uintptr_t>(x.data) | x.request_stride | x.token_stride | x.head_stride) % 16);
}

bool suits_decode_wgmma(const Params& p, const DeviceCaps& caps) {
  using namespace decode_wgmma;
  const int dim = decode::padded_dim(p), rows = query_rows(p), tiles_per_head = ceil_div(rows, kRows);
  const bool can = caps.wgmma && dim <= kMaxDim && p.softcap == 0 && is_aligned(p.out);
  // From 17 rows on, the decode kernel reads the keys twice (26.0 against 46.9 for 49 rows at 56 x 1k).
  if (!can || p.batch_invariant || p.tactic.shape != Tactic::Shape::chosen || rows <= 16) return false;
  if (tiles_per_head == 1) return true;
  // The prefill kernel takes 128 rows in less time than two CTAs here take 64 each, and skips what a causal
  // mask hides, but it starts 4 us later. It gains less where it would have to split its few tiles too.
  const int64_t heads = int64_t{p.batch} * p.kv_heads, tiles = heads * tiles_per_head;
  const int steps = Tiling{0, 0, ceil_log2(step_keys(dim))}.max_steps(p);
  const int steps_per_block = heads <= 8 && tiles_per_head <= 4 ? 36 : 10;
  return p.max_q_len <= 64 && tiles <= max_blocks(caps) &&
         tiles * steps <= steps_per_block * max_blocks(caps);
}

Launch choose_decode_wgmma(const Params& p, const DeviceCaps& caps) {
  using namespace decode_wgmma;
  const int dim = decode::padded_dim(p), rows = query_rows(p), keys = step_keys(dim);
  const int tiles_per_head = ceil_div(rows, kRows), team_size = choose_team_size(p, kRows, max_blocks(caps));
  const int64_t units = int64_t{greater(p.batch, 1)} * ceil_div(p.kv_heads * tiles_per_head, team_size);
  // A skewed batch of 74 takes 59.2 with an overhead of 4 steps, and 66.9 with 2.
  Launch l{Kernel::decode_wgmma,
           {ceil_log2(kRows), 0, ceil_log2(keys), p.batch > 8 ? 4 : 1},
           {nullptr, lesser(rows, kRows) * dim / 8}};
  l.tiling.team_size = Divisor(team_size), l.policy = cache_policy(tiles_per_head == 1);
  l.tiling.long_range = 8, l.warms_up_combine = true;
  l.tiling.unsplit_steps = 12;  // 64 rows at 11 x 600 take 17.7, against 23.7 with 8.
  const int max_splits = clamp(l.tiling.max_steps(p) / 2, 1, 64);
  choose_teams(p, units, max_blocks(caps) / team_size, max_splits * units, l);
  // A fifth stage of 32 KB only shares the memory out less evenly (62.9 against 66.9). FP8 needs all stages.
  const int step_bytes = 2 * keys * dim * size_of(p.cache_dtype);
  const int stages = p.cache_dtype == DType::e4m3 ? kStages : p.tactic.flips_memory ? 5 : 4;
  choose_pipeline(p, caps, {true, keys / kProducerWarps, step_bytes, stages * step_bytes, 0}, l);
  return l;
}

bool suits_prefill(const Params& p, const DeviceCaps& caps) {
  // From 17 rows on, the decode kernel reads the keys twice. That loses once TMA can copy them and there are
  // work tiles enough for every SM (78 against 146, and 35 against 49).
  const int rows = query_rows(p);
  const bool is_wide = caps.wgmma && p.cache_dtype == p.dtype && p.page_size.value % 8 == 0 &&
                       p.head_dim <= 256 && int64_t{p.batch} * p.kv_heads >= 2 * max_blocks(caps);
  const bool pays = rows > (is_wide ? 16 : 32) && !is_little_work(p);
  // A batch-invariant call must not choose by `max_q_len`, which the other requests have a say in. Beyond a
  // tile of rows, the decode kernel is too slow to be worth the tuner's trial.
  const bool wanted = p.batch_invariant ? p.packed() : rows > prefill::kRows || p.tactic.wants_wgmma(pays);
  return wanted && p.cache_aligned && is_aligned(p.q) && is_aligned(p.out) && p.pages > 0 && p.max_keys > 0;
}

Launch choose_prefill(const Params& p, const DeviceCaps& caps) {
  using namespace prefill;
  const int key_dim = padded_key_dim(p), keys = step_keys(key_dim), box_keys = keys_within_a_page(p, keys);
  const bool may_split = !p.batch_invariant && p.max_keys > (kShortestSplitTile - 1) * keys;
  const int whole_boxes = box_keys >= 8 ? box_keys : 0;  // A swizzle atom has 8 rows.
  // A third warpgroup makes a row a tenth quicker (993 against 1108 at 1 x 8k), unless it only adds padding.
  const int usual_rows =
      greater(p.packed() ? p.q_tokens / greater(p.batch, 1) : p.max_q_len, 1) * p.group.value;
  const bool is_tall =
      key_dim == 64 && !needs_general_kernel(p, whole_boxes) &&
      0.9 * kTallRows * ceil_div(usual_rows, kTallRows) < kRows * ceil_div(usual_rows, kRows);
  const int tile_rows = is_tall ? kTallRows : kRows;
  Launch l{Kernel::prefill,
           {kRowsLog2, 0, ceil_log2(keys)},
           {nullptr, may_split ? lesser(query_rows(p), tile_rows) * tile_value_dim(key_dim) / 8 : 0},
           Divisor(p.tactic.blocks(max_blocks(caps), max_blocks(caps)))};
  l.tiling.work_tile_rows = Divisor(tile_rows), l.box_keys = whole_boxes, l.warms_up_combine = may_split;
  l.policy = cache_policy(query_rows(p) <= tile_rows && !value_tiles_log2(p));
  return l;
}

void choose_prefetch(const Params& p, Launch& l) {
  const int64_t key_bytes =
      int64_t{p.head_dim + (p.latent ? 0 : p.value_dim)} * size_of(p.cache_dtype) * p.kv_heads;
  // About what the memory delivers during the prologue. Without it, short batches take 1.4 us longer.
  const int seen_keys = lesser(p.max_keys, p.window_left + p.max_q_len);
  const double bytes = clamp(double(key_bytes) * p.batch * seen_keys / 3, 4.5e6, 12e6);
  const int keys = bytes / key_bytes, runs = l.blocks() * 32 * kPrefetchWarps / p.kv_heads;
  const int requests = lesser(p.batch, lesser(keys, runs));
  if (p.ragged() || p.sparse || requests == 0) return;
  const int per_request = lesser(keys / requests, seen_keys);
  const int run_keys =
      keys_within_a_page(p, lesser(1 << ceil_log2(ceil_div(per_request * requests, runs)), 2));
  l.prefetch = {requests, run_keys, Divisor(lesser(ceil_div(per_request, run_keys), runs / requests)),
                Divisor(p.kv_heads)};
}

}  // namespace

Launch choose(const Params& p, const DeviceCaps& caps) {
  if (!caps.wgmma && !p.latent && suits_prefill(p, caps) && mma_prefill::shape_of(p) >= 0)
    return mma_prefill::choose(p, caps);
  const auto dense = suits_decode_wgmma(p, caps)            ? choose_decode_wgmma
                     : caps.wgmma && suits_prefill(p, caps) ? choose_prefill
                                                            : choose_decode;
  Launch l = (p.latent ? choose_mla : dense)(p, caps);
  choose_prefetch(p, l);
  return l;
}

int64_t max_counters(const DeviceCaps& caps) {
  // Only the portable code's shared memory is too small for the largest running sums.
  return Counters::size(max_blocks(caps) * (caps.shared_per_block > kPortableSharedBytes ? 2 : 3), kMaxItems);
}

}  // namespace fi::attention
