// Attention on the CPU.
//
// A row is one query token of one head. A tile of rows that share a KV head walks its keys in blocks, each
// widened to fp32 once, under an online softmax. Scores lie as [key][row], so the softmax of a whole tile is
// elementwise. The work is cut by each request's own sizes, so its bits depend on neither the batch nor the
// number of threads.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "attention/params.h"
#include "cpu/buffer.h"
#include "cpu/convert.h"
#include "cpu/math.h"
#include "cpu/matmul.h"
#include "host/parallel.h"

namespace fi::attention {
namespace {

using cpu::kLanes;
using cpu::round_up;

constexpr int kTileRows = 64, kBlockKeys = 32;
// So few rows would leave most lanes of a matrix product idle, and take dot products instead.
constexpr int kFewRows = 4;
// A score is summed in runs of this many columns, because the error of one long fp32 sum shows in wide heads.
constexpr int kSumColumns = 64;
// A request with fewer than kEnoughTasks tiles has their keys split too, in parts of kLeastSplit or more.
constexpr int kEnoughTasks = 64, kLeastSplit = 256;
// In keys times rows. Below this, waking the threads costs more than they save.
constexpr int64_t kLeastParallelWork = 1 << 10;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// In wide fp32 heads the error of those runs shows too, since no rounding of the result hides it.
bool sums_in_fp64(const Params& p) { return p.dtype == DType::f32 && p.head_dim > 2 * kSumColumns; }

// Rows count through a KV head's group first, then through the request's tokens.
struct Tile {
  Request request;
  int index, kv_head, first_row, rows;

  int token(const Params& p, int row) const { return p.group.quotient(first_row + row); }
  int head(const Params& p, int row) const {
    return kv_head * p.group.value + p.group.remainder(first_row + row);
  }
  char* at(const Params& p, const QueryView& view, int row) const {
    return view.at(index, request.q_first + token(p, row), head(p, row));
  }
};

// Each row's softmax over some keys: `sum` and `out` are weighted by exp(score - max).
struct State {
  int rows, width;  // Both padded for the vectors.
  cpu::Buffer buffer;

  State(int live_rows, int value_dim)
      : rows(round_up(live_rows, kLanes)),
        width(width_for(value_dim)),
        buffer(2 * rows + round_up(live_rows, 4) * width) {
    // Finite, so that a row with no key yet never computes inf - inf.
    std::fill_n(max(), rows, std::numeric_limits<float>::lowest());
  }
  static int width_for(int value_dim) { return round_up(value_dim, 2 * kLanes); }
  float* max() const { return buffer.data(); }
  float* sum() const { return max() + rows; }
  float* out(int row) const { return sum() + rows + row * width; }
};

struct Task {
  Tile tile;
  int first_key, end_key;
  int split, splits;
};

// One thread's fp32 copies of what a tile is working on.
struct Block {
  cpu::Buffer q, q_transposed, k, v, scores;  // [row][D], [D][row], [key][D], [key][State::width], [key][row]
  int first_visible[kTileRows], end_visible[kTileRows];
  int first_key, keys;
  std::vector<int> slots;  // Of a sparse task's keys, without the holes.

  Block(int head_dim, int value_dim)
      : q(kFewRows * head_dim),
        q_transposed(head_dim * kTileRows),
        k(kBlockKeys * head_dim),
        v(kBlockKeys * State::width_for(value_dim)),
        scores(kBlockKeys * kTileRows) {}
};

void load_queries(const Params& p, const Tile& tile, int rows, Block& block) {
  for (int row = 0; row < rows; ++row) {
    // Padding rows see nothing, so their stale q does no harm.
    const KeyRange visible = row < tile.rows ? visible_keys(p, tile.request, tile.token(p, row)) : KeyRange{};
    block.first_visible[row] = visible.first;
    block.end_visible[row] = visible.first + visible.count;
    if (visible.count == 0) continue;
    float* q = block.q.data() + row % kFewRows * p.head_dim;
    cpu::load_row(p.dtype, tile.at(p, p.q, row), p.pe_first, q);
    if (p.q_pe.data) cpu::load_row(p.dtype, tile.at(p, p.q_pe, row), p.head_dim - p.pe_first, q + p.pe_first);
    if (tile.rows <= kFewRows && !sums_in_fp64(p)) continue;
    for (int i = 0; i < p.head_dim; ++i) block.q_transposed.data()[i * rows + row] = q[i];
  }
}

void load_packed_row(const char* from, int dim, float* to) {
  // The row may lie at any byte.
  float scales[PackedRow::kValues / PackedRow::kScaledValues];
  uint16_t rope[kMaxLatentDim - PackedRow::kValues];
  std::memcpy(scales, from + PackedRow::kScalesAt, sizeof(scales));
  std::memcpy(rope, from + PackedRow::kRopeAt, sizeof(rope));
  cpu::load_row(DType::e4m3, from, PackedRow::kValues, to);
  for (int i = 0; i < PackedRow::kValues; i += PackedRow::kScaledValues)
    cpu::scale_row(to + i, PackedRow::kScaledValues, scales[i / PackedRow::kScaledValues]);
  cpu::load_row(DType::bf16, reinterpret_cast<const char*>(rope), dim - PackedRow::kValues,
                to + PackedRow::kValues);
}

// Widens the block's part of K or V, and prefetches the next part: the hardware cannot guess the pages.
void load_keys(const Params& p, const Task& task, const Block& block, const PagedView& cache, int dim,
               float* to, int stride) {
  const Indices pages = table_row(p, task.tile.index);
  const auto locate = [&](int key) {
    if (p.ragged()) return cache.at(0, task.tile.request.k_first + key, task.tile.kv_head);
    if (p.sparse) return cache.data + latent_offset(p, block.slots[key - task.first_key], 0);
    return cache.at(pages[p.page_size.quotient(key)], p.page_size.remainder(key), task.tile.kv_head);
  };
  for (int key = block.first_key; key < block.first_key + block.keys; ++key, to += stride) {
    const char* ahead = locate(lesser(key + kBlockKeys, task.end_key - 1));
    for (int i = 0; i < dim * size_of(p.cache_dtype); i += 64) __builtin_prefetch(ahead + i, 0, 2);
    if (p.cache_dtype == DType::u8) {
      load_packed_row(locate(key), dim, to);
    } else {
      cpu::load_row(p.cache_dtype, locate(key), dim, to);
    }
  }
}

void compute_scores(const Params& p, const Tile& tile, int rows, Block& block) {
  const float *k = block.k.data(), scale = p.scale * p.k_scale[tile.kv_head];
  const int dim = p.head_dim, count = block.keys * rows;
  float* scores = block.scores.data();
  std::fill_n(scores, kBlockKeys * rows, 0.f);
  if (sums_in_fp64(p)) {
    for (int key = 0; key < block.keys; ++key) {
      for (int first = 0; first < rows; first += kLanes) {
        const float* q = block.q_transposed.data() + first;
        double sums[kLanes] = {};
        for (int i = 0; i < dim; ++i) {
#pragma omp simd
          for (int row = 0; row < kLanes; ++row) sums[row] += double(k[key * dim + i]) * q[i * rows + row];
        }
        std::copy_n(sums, kLanes, scores + key * rows + first);
      }
    }
  } else if (tile.rows > kFewRows) {
    for (int i = 0; i < dim; i += kSumColumns) {
      cpu::multiply_add<8, 1>({k + i, dim, 1}, block.q_transposed.data() + i * rows, scores, block.keys, rows,
                              lesser(kSumColumns, dim - i));
    }
  } else {
    for (int key = 0; key < block.keys; ++key) {
      for (int row = 0; row < tile.rows; ++row) {
        scores[key * rows + row] = cpu::dot(k + key * dim, block.q.data() + row * dim, dim);
      }
    }
  }
#pragma omp simd
  for (int i = 0; i < count; ++i) scores[i] *= scale;
  if (const float cap = p.softcap; cap > 0) {
#pragma omp simd
    for (int i = 0; i < count; ++i) scores[i] = cap * cpu::tanh(scores[i] / cap);
  }
}

// Turns the block's scores into weights, and moves `state` to the rows' new maxima.
void update_softmax(Block& block, int live_rows, State& state) {
  const int rows = state.rows;
  for (int first = 0; first < rows; first += kLanes) {
    float *scores = block.scores.data() + first, *old_max = state.max() + first, *sum = state.sum() + first;
    const int *first_visible = block.first_visible + first, *end_visible = block.end_visible + first;
    float max[kLanes], added[kLanes] = {}, decay[kLanes];
    std::copy_n(old_max, kLanes, max);
    for (int key = 0; key < block.keys; ++key) {
      const int position = block.first_key + key;
#pragma omp simd
      for (int i = 0; i < kLanes; ++i) {
        float& score = scores[key * rows + i];
        score = cpu::select((position >= first_visible[i]) & (position < end_visible[i]), score, -kInfinity);
        max[i] = greater(max[i], score);
      }
    }
    for (int key = 0; key < block.keys; ++key) {
#pragma omp simd
      for (int i = 0; i < kLanes; ++i) {
        float& score = scores[key * rows + i];
        added[i] += score = cpu::exp_nonpositive(score - max[i]);
      }
    }
#pragma omp simd
    for (int i = 0; i < kLanes; ++i) {
      decay[i] = cpu::exp_nonpositive(old_max[i] - max[i]);
      sum[i] = sum[i] * decay[i] + added[i];
      old_max[i] = max[i];
    }
    for (int i = 0; i < lesser(kLanes, live_rows - first); ++i) {
      if (decay[i] != 1) cpu::scale_row(state.out(first + i), state.width, decay[i]);
    }
  }
}

// All rows of a sparse tile see all of its keys, so those may move up to close the holes.
void close_holes(const Params& p, Task& task, Block& block) {
  const Indices slots = table_row(p, task.tile.index);
  block.slots.clear();
  for (int key = task.first_key; key < task.end_key; ++key) {
    if (slots[key] >= 0) block.slots.push_back(slots[key]);
  }
  task.end_key = task.first_key + block.slots.size();
}

FI_VECTORIZED void attend_keys(const Params& p, Task task, Block& block, State& state) {
  const Tile& tile = task.tile;
  if (p.sparse) close_holes(p, task, block);
  load_queries(p, tile, state.rows, block);
  for (block.first_key = task.first_key; block.first_key < task.end_key; block.first_key += kBlockKeys) {
    block.keys = lesser(kBlockKeys, task.end_key - block.first_key);
    load_keys(p, task, block, p.k, p.head_dim, block.k.data(), p.head_dim);
    compute_scores(p, tile, state.rows, block);
    update_softmax(block, tile.rows, state);
    load_keys(p, task, block, p.v, p.value_dim, block.v.data(), state.width);
    cpu::multiply_add<4, 2>({block.scores.data(), 1, state.rows}, block.v.data(), state.out(0), tile.rows,
                            state.width, block.keys);
  }
}

// Merges the states of a tile's splits in order, adds the sinks, and writes the results.
FI_VECTORIZED void finish(const Params& p, const Tile& tile, std::span<const std::optional<State>> splits) {
  for (int row = 0; row < tile.rows; ++row) {
    float sink = -kInfinity;
    if (p.sinks.data)
      cpu::load_row(p.sinks.dtype, p.sinks.data + tile.head(p, row) * p.sinks.stride, 1, &sink);
    float max = sink;
    for (const auto& split : splits) max = greater(max, split->max()[row]);

    float sum = cpu::exp_nonpositive(sink - max), *out = splits[0]->out(row);
    for (const auto& split : splits) {
      const float weight = cpu::exp_nonpositive(split->max()[row] - max), *part = split->out(row);
      sum += weight * split->sum()[row];
#pragma omp simd
      for (int i = 0; i < p.value_dim; ++i) out[i] = cpu::select(part == out, 0.f, out[i]) + weight * part[i];
    }
    if (visible_keys(p, tile.request, tile.token(p, row)).count == 0 || sum == 0) {
      std::fill_n(tile.at(p, p.out, row), p.value_dim * size_of(p.dtype), 0);
    } else {
      cpu::store_scaled_row(out, p.value_dim, sum / p.v_scale[tile.kv_head], p.dtype, tile.at(p, p.out, row));
    }
    if (p.lse.data) *reinterpret_cast<float*>(tile.at(p, p.lse, row)) = max + std::log(sum);
  }
}

// The splits of a tile are consecutive.
std::vector<Task> plan(const Params& p) {
  std::vector<Task> tasks;
  for (int index = 0; index < p.requests(); ++index) {
    const Request request = read_request(p, index);
    const int rows = request.q_len * p.group.value, tiles = ceil_div(rows, kTileRows) * p.kv_heads;
    for (int kv_head = 0; kv_head < p.kv_heads; ++kv_head) {
      for (int row = 0; row < rows; row += kTileRows) {
        const Tile tile{request, index, kv_head, row, lesser(kTileRows, rows - row)};
        // Both ends of the visible range rise with the token.
        const KeyRange last = visible_keys(p, request, tile.token(p, tile.rows - 1));
        const int first = visible_keys(p, request, tile.token(p, 0)).first, end = last.first + last.count;
        const int splits = clamp((end - first) / kLeastSplit, 1, ceil_div(kEnoughTasks, tiles));
        const int step = round_up(ceil_div(end - first, splits), kBlockKeys);
        for (int i = 0; i < splits; ++i) {
          tasks.push_back({tile, first + i * step, lesser(first + (i + 1) * step, end), i, splits});
        }
      }
    }
  }
  return tasks;
}

}  // namespace

void attend_cpu(const Params& p) {
  const std::vector<Task> tasks = plan(p);
  int64_t work = 0;
  for (const Task& task : tasks) work += int64_t{task.tile.rows} * greater(task.end_key - task.first_key, 1);
  const int64_t threads = work < kLeastParallelWork ? 1 : lesser<int64_t>(thread_count(), tasks.size());

  // Tasks differ in size, so threads take one at a time. Whoever ends a tile's last split finishes the tile.
  std::vector<std::optional<State>> states(tasks.size());
  std::vector<std::atomic<int>> splits_done(tasks.size());
  std::atomic<size_t> next = 0;
  parallel_for(threads, 1, [&](int64_t, int64_t) {
    Block block(p.head_dim, p.value_dim);
    for (size_t i = next++; i < tasks.size(); i = next++) {
      const Task& task = tasks[i];
      attend_keys(p, task, block, states[i].emplace(task.tile.rows, p.value_dim));
      if (++splits_done[i - task.split] < task.splits) continue;
      const std::span splits(&states[i - task.split], task.splits);
      finish(p, task.tile, splits);
      for (auto& state : splits) state.reset();
    }
  });
}

}  // namespace fi::attention
