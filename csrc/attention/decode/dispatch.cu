// Chooses the decode kernel's tiling and grid. The host knows only shapes, never lengths.
#include "attention/decode/config.h"
#include "cuda/launch.h"

namespace fi::attention {
namespace {

using namespace decode;

int most_blocks(int device) { return lesser(cuda::limits(device).multiprocessors, kMaxBlocks); }

Launch choose(const Params& p, int device) {
  Launch l{};
  l.dim = greater(64, 1 << ceil_log2(greater(p.head_dim, p.value_dim)));
  const int rows = p.max_q_len * p.group.value, tile_rows = rows > 8 ? 16 : 8;
  const int tiles_per_head = ceil_div(greater(rows, 1), tile_rows), tiles = p.kv_heads * tiles_per_head;
  const int64_t all_tiles = p.packed() ? p.kv_heads * greater<int64_t>(p.batch, ceil_div(p.q_tokens * p.group.value, tile_rows))
                                       : int64_t{tiles} * p.batch;

  // Pipes that take different tiles need no sum among them, and read neighbouring rows of a page. Pipes
  // that share a tile's keys make more units, which need fewer blocks each, and smaller partial results.
  const int items_per_tile = lesser(greater(rows, 1), tile_rows) * l.dim / 4;
  int unit = kPipes;
  const auto suits = [&] {
    const bool fills_grid = 4 * all_tiles >= 3 * unit * most_blocks(device);
    const bool divides = tiles % unit == 0 || tiles > 4 * unit;
    return unit * items_per_tile <= kMaxItems && divides && (fills_grid || tiles_per_head % unit == 0);
  };
  while (unit > 1 && !suits()) unit /= 2;
  unit = lesser(cuda::knob(0, unit), 1 << ceil_log2(tiles));
  l.tiling = {ceil_log2(tile_rows), ceil_log2(unit), ceil_log2(stage_keys(p.cache_dtype, l.dim) * kPipes / unit)};
  l.counters.items = unit * items_per_tile;
  // A merge of more parts than this costs more than the other blocks bring.
  constexpr int kMostSharers = 64;
  const int64_t units = ceil_div<int64_t>(all_tiles, unit);
  l.blocks = Divisor(cuda::knob(1, lesser<int64_t>(choose_blocks(units, most_blocks(device)), kMostSharers * units)));

  const int keys = stage_keys(p.cache_dtype, l.dim), step_keys = 1 << l.tiling.keys_log2;
  l.lookup_steps = lesser<int64_t>((int64_t{31} * p.page_size.value + 1 - keys) / step_keys + 1, 1024);
  constexpr int kRingBytes = 96 << 10;
  const int step_bytes = kPipes * stage_bytes(p.cache_dtype, l.dim);
  l.stages = cuda::knob(2, greater(kRingBytes / step_bytes, 2));
  l.touch = cuda::knob(7, 1);
  l.shared_bytes = l.stages * step_bytes;
  l.prefetch_steps = lesser(cuda::knob(3, 4), l.lookup_steps);

  // Blocks that could share a multiprocessor with the next launch's may also end up sharing with each
  // other, which slows a long run. A batch that is likely to be long claims whole multiprocessors.
  const int64_t most_steps = all_tiles / unit * (lesser(p.max_keys, p.window_left + p.max_q_len) / step_keys + 1);
  const bool exclusive = cuda::knob(6, 4 * all_tiles >= 3 * most_blocks(device) && most_steps > 32 * l.blocks.value);
  if (exclusive) l.shared_bytes = greater(l.shared_bytes, cuda::limits(device).shared_per_multiprocessor / 2);
  l.release_steps = cuda::knob(4, exclusive ? INT32_MAX : 6);
  l.policy = cuda::knob(5, tiles_per_head == 1) ? cuda::CachePolicy::evict_first : cuda::CachePolicy::normal;
  return l;
}

}  // namespace

WorkspaceSize workspace_size_cuda(int device) { return {4096, Counters::size(most_blocks(device), kMaxItems)}; }

int64_t counters_used_cuda(const Params& p, int device) {
  const Launch l = choose(p, device);
  return Counters::size(l.blocks.value, l.counters.items);
}

void attend_cuda(const Params& p, uint32_t* counters, Gpu gpu) {
  Launch l = choose(p, gpu.index);
  l.counters.words = counters;
  if (p.cache_dtype == DType::f16) return launch<DType::f16>(p, l, gpu);
  if (p.cache_dtype == DType::bf16) return launch<DType::bf16>(p, l, gpu);
  launch<DType::e4m3>(p, l, gpu);
}

}  // namespace fi::attention
