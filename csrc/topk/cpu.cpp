// Routing and top-k on the CPU. Both rank words that hold a value's key above its index, so no two are equal.
#include <algorithm>
#include <cfloat>
#include <functional>
#include <vector>

#include "cpu/convert.h"
#include "cpu/math.h"
#include "host/parallel.h"
#include "topk/params.h"

namespace fi::topk {
namespace {

constexpr int64_t kElementsPerThread = 1 << 14;
// Up to this product of k and the row's length, a pass for each winner beats sorting, whose branches miss.
constexpr int kMaxPassWork = 1 << 14;

using Word = int64_t;
constexpr Word kNoWord = INT64_MIN;

// Keys order as the values do, with -0 equal to 0 and every NaN on top.
int32_t key_of(float x) {
  const int32_t bits = cpu::bits_of(x), magnitude = bits & cpu::kMagnitude;
  return cpu::select(magnitude > cpu::kInfinity, cpu::kQuietNan,
                     cpu::select(bits < 0, -magnitude, magnitude));
}

Word word_of(int32_t key, int index) { return Word{key} << 32 | uint32_t(~index); }
int index_of(Word word) { return ~int32_t(word); }

// The largest of the words below `bound`.
Word best_below(const Word* words, int count, Word bound) {
  Word best = kNoWord;
  for (int i = 0; i < count; ++i) {
    const Word below = -Word{words[i] < bound};
    best = greater(best, (words[i] & below) | (kNoWord & ~below));
  }
  return best;
}

// The indices of the k best words, best first.
void pick_by_passes(const Word* words, int count, int k, int* ids) {
  Word bound = INT64_MAX;
  for (int j = 0; j < k; ++j) ids[j] = index_of(bound = best_below(words, count, bound));
}

float or_lowest(float x) { return cpu::select(x != x, -INFINITY, x); }

float finite(float x) { return cpu::select(x < -FLT_MAX, -FLT_MAX, cpu::select(x > FLT_MAX, FLT_MAX, x)); }

float sigmoid(float x) {
  const float e = cpu::exp_nonpositive(-std::abs(x));
  return cpu::select(x < 0, e, 1.f) / (1 + e);
}

float sqrt_softplus(float x) {
  const float e = cpu::exp_nonpositive(-std::abs(x));
  return std::sqrt(cpu::select(x < 0, 0.f, finite(x)) + e * log1p_ratio(e));
}

// The order of the additions depends on `count` alone, not on the machine's vectors.
float sum(const float* values, int count) {
  using Sums = cpu::Vector<8>;
  Sums sums{};
  int i = 0;
  for (; i + Sums::kSize <= count; i += Sums::kSize) sums.lanes += Sums::load(values + i).lanes;
  float total = sums.sum();
  for (; i < count; ++i) total += values[i];
  return total;
}

void normalize(float* scores, int count) {
  const float total = sum(scores, count);
  if (total == 0) return;
#pragma omp simd
  for (int i = 0; i < count; ++i) scores[i] /= total;
}

void find_scores(Score score, const float* logits, int count, float* scores) {
  if (score == Score::sqrt_softplus) {
#pragma omp simd
    for (int i = 0; i < count; ++i) scores[i] = sqrt_softplus(logits[i]);
    return;
  }
  if (score == Score::sigmoid) {
#pragma omp simd
    for (int i = 0; i < count; ++i) scores[i] = sigmoid(logits[i]);
    return;
  }
  int32_t key = INT32_MIN;
  for (int i = 0; i < count; ++i) key = greater(key, key_of(logits[i]));
  const float top = finite(key < 0 ? -cpu::float_of(-key) : cpu::float_of(key));
#pragma omp simd
  for (int i = 0; i < count; ++i) scores[i] = cpu::exp_nonpositive(finite(logits[i]) - top);
  normalize(scores, count);
}

// Moves the words of the best groups to the front, and returns their number.
int keep_best_groups(const RouteParams& p, const float* values, Word* words) {
  const int size = p.experts / p.groups;
  Word group_scores[kMaxGroups];
  for (int group = 0; group < p.groups; ++group) {
    const bool sums = p.bias.data && size > 1;
    int best[2];
    pick_by_passes(words + group * size, size, sums ? 2 : 1, best);
    group_scores[group] = word_of(key_of(or_lowest(values[best[0]] + (sums ? values[best[1]] : 0))), group);
  }
  int kept = 0;
  for (int group = 0; group < p.groups; ++group) {
    const auto beats = [&](Word other_score) { return other_score > group_scores[group]; };
    if (std::count_if(group_scores, group_scores + p.groups, beats) >= p.top_groups) continue;
    std::memmove(words + kept, words + group * size, size * sizeof(Word));
    kept += size;
  }
  return kept;
}

FI_VECTORIZED void route_tokens(const RouteParams& p, int64_t begin, int64_t end) {
  alignas(64) float logits[kMaxExperts], scores[kMaxExperts], bias[kMaxExperts], biased[kMaxExperts];
  alignas(64) Word words[kMaxExperts];
  const int experts = p.experts, k = p.k;
  // Renormalising cancels the softmax's sum, so the winners' logits alone then give the weights.
  const bool weighs_by_all = p.score == Score::softmax && !p.renormalize;
  const float* const values = p.bias.data ? biased : logits;
  if (p.bias.data) cpu::load_row(p.bias.dtype, p.bias.data, experts, bias);

  for (int64_t token = begin; token < end; ++token) {
    float* const weights = reinterpret_cast<float*>(p.weights.row(token));
    int* const ids = reinterpret_cast<int*>(p.ids.row(token));
    if (p.padding.data && *p.padding.row(token)) {
      std::fill_n(weights, k, 0.f);
      std::fill_n(ids, k, -1);
      continue;
    }
    cpu::load_row(p.dtype, p.logits.row(token), experts, logits);
#pragma omp simd
    for (int i = 0; i < experts; ++i) logits[i] = or_lowest(logits[i]);
    if (p.bias.data || weighs_by_all) find_scores(p.score, logits, experts, scores);
    if (p.bias.data) {
#pragma omp simd
      for (int i = 0; i < experts; ++i) biased[i] = or_lowest(scores[i] + bias[i]);
    }
#pragma omp simd
    for (int i = 0; i < experts; ++i) words[i] = word_of(key_of(values[i]), i);
    pick_by_passes(words, p.top_groups < p.groups ? keep_best_groups(p, values, words) : experts, k, ids);

    for (int j = 0; j < k; ++j) weights[j] = (weighs_by_all ? scores : logits)[ids[j]];
    if (!weighs_by_all) find_scores(p.score, weights, k, weights);
    if (p.score != Score::softmax && p.renormalize) normalize(weights, k);
    for (int j = 0; j < k; ++j) weights[j] *= p.scale;
  }
}

// Picks the k best values of a row, where k is from 1 to the row's length. `key(i)` reads the row.
class Selector {
 public:
  template <class Key>
  void pick(Key key, int length, int k, bool sorted, int* ids) {
    if (length <= kMaxExperts && length * k <= kMaxPassWork) {
      words_.resize(length);
      Word* const words = words_.data();
#pragma omp simd
      for (int i = 0; i < length; ++i) words[i] = word_of(key(i), i);
      pick_by_passes(words, length, k, ids);
      if (!sorted) sort_ids(ids, k);
    } else {
      collect(key, length, k, find_threshold(key, length, k));
      pick_collected(k, sorted, ids);
    }
  }

 private:
  static constexpr int kBlock = 2 * cpu::kLanes, kLeastParts = 256;

  std::vector<int32_t> maxima_;
  std::vector<Word> words_, ranked_;

  // A key that at least k values reach, and few more: the k-th best of the maxima of interleaved parts.
  // Interleaving spreads the winners of a sorted row over the parts.
  template <class Key>
  int32_t find_threshold(Key key, int length, int k) {
    const int parts = greater(ceil_div(2 * k, kBlock) * kBlock, kLeastParts);
    if (length < 2 * parts) return INT32_MIN;
    maxima_.assign(parts, INT32_MIN);
    int32_t* const maxima = maxima_.data();
    for (int first = 0; first < length; first += parts) {
      const int count = lesser(parts, length - first);
#pragma omp simd
      for (int i = 0; i < count; ++i) maxima[i] = greater(maxima[i], key(first + i));
    }
    return kth_best(maxima_, k);
  }

  // The words above `threshold` and the first k on it, in the order of the row.
  template <class Key>
  void collect(Key key, int length, int k, int32_t threshold) {
    words_.clear();
    for (int first = 0, ties_left = k; first < length; first += kBlock) {
      const int count = lesser(kBlock, length - first);
      const int32_t least = threshold + (ties_left == 0);
      uint32_t hits = 0;
      for (int i = 0; i < count; ++i) hits |= uint32_t{key(first + i) >= least} << i;
      for (; hits; hits &= hits - 1) {
        const int index = first + std::countr_zero(hits);
        if (key(index) == threshold && ties_left == 0) continue;
        ties_left -= key(index) == threshold;
        words_.push_back(word_of(key(index), index));
      }
    }
  }

  // These are not inlined, or each instruction set and dtype would have a copy.
  template <class T>
  [[gnu::noinline]] static T kth_best(std::vector<T>& values, int k) {
    std::nth_element(values.begin(), values.begin() + k - 1, values.end(), std::greater{});
    return values[k - 1];
  }

  [[gnu::noinline]] static void sort_ids(int* ids, int k) { std::sort(ids, ids + k); }

  [[gnu::noinline]] void pick_collected(int k, bool sorted, int* ids) {
    ranked_ = words_;
    const Word last = kth_best(ranked_, k);
    if (sorted) {
      std::sort(ranked_.begin(), ranked_.begin() + k, std::greater{});
    } else {
      std::ranges::copy_if(words_, ranked_.begin(), [&](Word word) { return word >= last; });
    }
    std::transform(ranked_.begin(), ranked_.begin() + k, ids, index_of);
  }
};

template <class Format>
void select_row(const SelectParams& p, int64_t row, Selector& selector) {
  const int start = p.get(kStarts, row, 0);
  const auto* const x = reinterpret_cast<const Format::Bits*>(p.x.row(row)) + start;
  int* const ids = reinterpret_cast<int*>(p.ids.row(row));
  const int length = p.get(kLengths, row, p.columns - start), k = lesser(p.k, length);
  if (k > 0) selector.pick([x](int i) { return key_of(Format::decode(x[i])); }, length, k, p.sorted, ids);
  if (auto* const values = reinterpret_cast<Format::Bits*>(p.values.row(row))) {
    for (int j = 0; j < k; ++j) values[j] = x[ids[j]];
    std::fill(values + k, values + p.k, Format::encode(-INFINITY));
  }
  if (p.tables.given && k > 0) {
    const Indices pages = p.tables.pages_of(p.get(kRequests, row, row));
    for (int j = 0; j < k; ++j) ids[j] = p.tables.slot(pages[p.tables.page_size.quotient(ids[j])], ids[j]);
  }
  std::fill(ids + k, ids + p.k, -1);
}

FI_VECTORIZED void select_rows(const SelectParams& p, int64_t begin, int64_t end) {
  Selector selector;
  for (int64_t row = begin; row < end; ++row) {
    p.dtype == DType::f16    ? select_row<cpu::F16>(p, row, selector)
    : p.dtype == DType::bf16 ? select_row<cpu::BF16>(p, row, selector)
                             : select_row<cpu::F32>(p, row, selector);
  }
}

}  // namespace

void route_cpu(const RouteParams& p) {
  const int64_t grain = ceil_div<int64_t>(kElementsPerThread, p.experts);
  parallel_for(p.tokens, grain, [&](int64_t begin, int64_t end) { route_tokens(p, begin, end); });
}

void select_cpu(const SelectParams& p) {
  const int64_t grain = ceil_div<int64_t>(kElementsPerThread, p.columns + p.k);
  parallel_for(p.rows, grain, [&](int64_t begin, int64_t end) { select_rows(p, begin, end); });
}

}  // namespace fi::topk
