// Attention on the CPU.
//
// A row is one query token of one head. A tile of rows that share a KV head walks its keys in blocks, each
// widened to fp32 once, under an online softmax. Scores lie as [key][row], so the softmax of a whole tile is
// elementwise. The work is cut by each request's own sizes, so its bits depend on neither the batch nor the
// number of threads.
#include <algorithm>
#include <atomic>
#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "attention/params.h"
#include "cpu/buffer.h"
#include "cpu/convert.h"
#include "cpu/math.h"
#include "host/parallel.h"

namespace fi::attention {
namespace {

using cpu::kLanes;
using cpu::round_up;

constexpr int kTileRows = 64, kBlockKeys = 32;
// A request with fewer than kEnoughTasks tiles has their keys split too, in parts of kLeastSplit or more.
constexpr int kEnoughTasks = 64, kLeastSplit = 256;
// In keys times rows. Below this, waking the threads costs more than they save.
constexpr int64_t kLeastParallelWork = 1 << 10;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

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
        width(round_up(value_dim, 2 * kLanes)),
        buffer(2 * rows + round_up(live_rows, 4) * width) {
    // Finite, so that a row with no key yet never computes inf - inf.
    std::fill_n(max(), rows, std::numeric_limits<float>::lowest());
  }
  float* max() const { return buffer.data(); }
  float* sum() const { return max() + rows; }
  float* out(int row) const { return sum() + rows + row * width; }
};

struct Task {
  Tile tile;
  int first_key, end_key;
  int split, splits;
};

struct Matrix {
  const float* data;
  int64_t row_stride, column_stride;
};

// c += a b, for a of [m, k], and dense b of [k, n] and c of [m, n]. kRows * kVectors sums stay in registers,
// whatever the vectors' width. m is rounded up to a multiple of kRows; kVectors * kLanes divides n.
template <int kRows, int kVectors>
void multiply_add(Matrix a, const float* b, float* c, int64_t m, int64_t n, int64_t k) {
  if (k < 1) return;
  for (int64_t row = 0; row < m; row += kRows) {
    for (int64_t first = 0; first < n; first += kVectors * kLanes) {
      const float* as = a.data + row * a.row_stride;
      float* cs = c + row * n + first;
#pragma omp simd
      for (int64_t lane = 0; lane < kLanes; ++lane) {
        [&] {
          float sums[kRows][kVectors] = {};
          for (int64_t i = 0; i < k; ++i) {
            for (int r = 0; r < kRows; ++r) {
              for (int v = 0; v < kVectors; ++v)
                sums[r][v] +=
                    as[r * a.row_stride + i * a.column_stride] * b[i * n + first + v * kLanes + lane];
            }
          }
          for (int r = 0; r < kRows; ++r) {
            for (int v = 0; v < kVectors; ++v) cs[r * n + v * kLanes + lane] += sums[r][v];
          }
        }();
      }
    }
  }
}

// One thread's fp32 copies of what a tile is working on.
struct Block {
  cpu::Buffer q, k, v, scores;  // [D][row], [key][D], [key][State::width] and [key][row]
  int first_visible[kTileRows], end_visible[kTileRows];

  Block(int head_dim, int value_dim)
      : q(head_dim * kTileRows),
        k(kBlockKeys * head_dim),
        v(kBlockKeys * round_up(value_dim, 2 * kLanes)),
        scores(kBlockKeys * kTileRows) {}
};

// Folds the block's `keys` keys, which start at position `first_key`, into `state`.
void fold_block(const Params& p, const Block& block, int first_key, int keys, int live_rows, float scale,
                State& state) {
  const int rows = state.rows;
  float *scores = block.scores.data(), *sum = state.sum();
  std::fill_n(scores, kBlockKeys * rows, 0.f);
  multiply_add<8, 1>({block.k.data(), p.head_dim, 1}, block.q.data(), scores, keys, rows, p.head_dim);
  if (const float cap = p.softcap; cap > 0) {
#pragma omp simd
    for (int i = 0; i < keys * rows; ++i) scores[i] = cap * cpu::tanh(scores[i] * scale / cap);
    scale = 1;
  }

  float max[kTileRows], decay[kTileRows];
  std::copy_n(state.max(), rows, max);
  for (int key = 0; key < keys; ++key) {
#pragma omp simd
    for (int row = 0; row < rows; ++row) {
      const bool visible =
          (first_key + key >= block.first_visible[row]) & (first_key + key < block.end_visible[row]);
      const float score = cpu::select(visible, scores[key * rows + row] * scale, -kInfinity);
      scores[key * rows + row] = score;
      max[row] = cpu::select(score > max[row], score, max[row]);
    }
  }
  float added[kTileRows] = {};
  for (int key = 0; key < keys; ++key) {
#pragma omp simd
    for (int row = 0; row < rows; ++row) {
      added[row] += scores[key * rows + row] = cpu::exp_nonpositive(scores[key * rows + row] - max[row]);
    }
  }
#pragma omp simd
  for (int row = 0; row < rows; ++row) {
    decay[row] = cpu::exp_nonpositive(state.max()[row] - max[row]);
    sum[row] = sum[row] * decay[row] + added[row];
    state.max()[row] = max[row];
  }
  for (int row = 0; row < live_rows; ++row) {
    if (decay[row] == 1) continue;
    float* out = state.out(row);
#pragma omp simd
    for (int i = 0; i < state.width; ++i) out[i] *= decay[row];
  }
  multiply_add<4, 2>({scores, 1, rows}, block.v.data(), state.out(0), live_rows, state.width, keys);
}

FI_VECTORIZED void attend_keys(const Params& p, const Task& task, Block& block, State& state) {
  const Tile& tile = task.tile;
  for (int row = 0; row < state.rows; ++row) {
    // Padding rows see nothing, so their stale q does no harm.
    const KeyRange visible = row < tile.rows ? visible_keys(p, tile.request, tile.token(p, row)) : KeyRange{};
    block.first_visible[row] = visible.first;
    block.end_visible[row] = visible.first + visible.count;
    if (visible.count == 0) continue;
    cpu::load_row(p.dtype, tile.at(p, p.q, row), p.head_dim, block.k.data());
    for (int i = 0; i < p.head_dim; ++i) block.q.data()[i * state.rows + row] = block.k.data()[i];
  }

  const Indices pages = table_row(p, tile.index);
  for (int first = task.first_key; first < task.end_key; first += kBlockKeys) {
    const int keys = lesser(kBlockKeys, task.end_key - first);
    for (int key = 0; key < keys; ++key) {
      const int64_t page = pages[p.page_size.quotient(first + key)],
                    offset = p.page_size.remainder(first + key);
      cpu::load_row(p.cache_dtype, p.k.at(page, offset, tile.kv_head), p.head_dim,
                    block.k.data() + key * p.head_dim);
      cpu::load_row(p.cache_dtype, p.v.at(page, offset, tile.kv_head), p.value_dim,
                    block.v.data() + key * state.width);
    }
    fold_block(p, block, first, keys, tile.rows, p.scale * p.k_scale[tile.kv_head], state);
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
