// indexer_scores on the CPU. A task is a block of one request's keys, which is widened once for all its
// tokens.
#include <algorithm>
#include <vector>

#include "cpu/buffer.h"
#include "cpu/convert.h"
#include "cpu/matmul.h"
#include "host/parallel.h"
#include "indexer/params.h"

namespace fi::indexer {
namespace {

constexpr int kBlockKeys = 128, kPatchHeads = 4;

struct Task {
  int request, first_key;
};

FI_VECTORIZED void run_tasks(const Params& p, const Task* begin, const Task* end) {
  const int heads = cpu::round_up(p.heads, kPatchHeads);
  // `keys` is [kDim, kBlockKeys], and `dots` [heads, kBlockKeys].
  const cpu::Buffer keys(kDim * kBlockKeys), queries(heads * kDim), dots(heads * kBlockKeys);
  for (const Task* task = begin; task != end; ++task) {
    const Request r = Request::read(p, task->request);
    float scales[kBlockKeys], key[kDim];
    for (int j = 0; j < lesser(kBlockKeys, r.length - task->first_key); ++j) {
      const int page = p.table_row(task->request)[p.page_size.quotient(task->first_key + j)];
      const int token = p.page_size.remainder(task->first_key + j);
      cpu::load_row(DType::e4m3, p.values_of(page, token), kDim, key);
      for (int d = 0; d < kDim; ++d) keys.data()[d * kBlockKeys + j] = key[d];
      scales[j] = *p.scale_of(page, token);
    }
    for (int i = r.q_len - 1; i >= 0 && r.visible(i) > task->first_key; --i) {
      const int token = r.first_token + i, count = lesser(kBlockKeys, r.visible(i) - task->first_key);
      for (int h = 0; h < p.heads; ++h)
        cpu::load_row(p.dtype, p.q.at(token, h), kDim, queries.data() + h * kDim);
      std::fill_n(dots.data(), heads * kBlockKeys, 0.f);
      cpu::multiply_add<kPatchHeads, 2>({queries.data(), kDim, 1}, keys.data(), dots.data(), heads,
                                        kBlockKeys, kDim);
      float sums[kBlockKeys] = {};
      for (int h = 0; h < p.heads; ++h) {
        const float weight = *reinterpret_cast<const float*>(p.weights.at(token, h));
        const float* row = dots.data() + h * kBlockKeys;
#pragma omp simd
        for (int j = 0; j < kBlockKeys; ++j) sums[j] += weight * cpu::select(row[j] < 0, 0.f, row[j]);
      }
      for (int j = 0; j < count; ++j) p.scores_of(token)[task->first_key + j] = sums[j] * scales[j];
    }
  }
}

}  // namespace

void scores_cpu(const Params& p) {
  for (int token = 0; token < p.tokens; ++token) p.length_of(token) = 0;
  std::vector<Task> tasks;
  for (int index = 0; index < p.batch; ++index) {
    const Request r = Request::read(p, index);
    for (int i = 0; i < r.q_len; ++i) p.length_of(r.first_token + i) = r.visible(i);
    for (int key = 0; r.q_len > 0 && key < r.length; key += kBlockKeys) tasks.push_back({index, key});
  }
  parallel_for(tasks.size(), 2,
               [&](int64_t begin, int64_t end) { run_tasks(p, tasks.data() + begin, tasks.data() + end); });
}

}  // namespace fi::indexer
