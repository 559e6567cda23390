// The stream-K iteration space of indexer_scores. Scores need no combine, so a range may end at any 16th key.
//
// A unit is as many of a request's tokens as fit in shared memory, with the keys that the last of them sees.
// Both units and their tokens are counted back from the request's last token. A unit's place in the space is
// as long as its cost: a fixed part for loading its queries, and then a part for each key.
#pragma once

#include "indexer/params.h"

namespace fi::indexer {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
// A warp's rows of a product.
constexpr int kWarpKeys = 16;
// The columns of a product, each one head of one token. A step takes two blocks where it can.
constexpr int kBlockColumns = 64;

// The unit of cost is the time of one key in an FP8 block. Loading the key adds to that, and starting a unit
// takes as long as so many of its keys. Both were measured on an H100, in prefill and in mixed batches.
constexpr int kLoadCost = 1, kUnitKeys = 192;
// No range is shorter than one pass of a CTA's warps in decode.
constexpr int kLeastShare = kWarps * kWarpKeys * (kLoadCost + 1);

FI_HD float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

struct Tiling {
  int head_bits;   // A token takes 2^head_bits columns: 32, 64 or 128.
  int token_bits;  // A unit has at most 2^token_bits tokens.
  int block_cost;
  int ranges;
  int64_t step_stride;  // Of the scores, for the tokens in two blocks.

  static Tiling of(const Params& p, int columns, int block_cost, int ranges) {
    const int head_bits = greater(ceil_log2(p.heads), 5);
    return {head_bits, ceil_log2(columns) - head_bits, block_cost, ranges,
            (2 * kBlockColumns >> head_bits) * p.scores_stride};
  }
  FI_HD int blocks(int tokens) const { return ceil_div<unsigned>(tokens << head_bits, kBlockColumns); }
  FI_HD int key_cost(int tokens) const { return kLoadCost + blocks(tokens) * block_cost; }

  // The length of each range. The margin covers fp32's roundings, and spares a 64-bit division.
  FI_HD int64_t share(int64_t total) const {
    return greater<int64_t>(float(total) * reciprocal(ranges) * 1.000001f + 1, kLeastShare);
  }
};

// Where a range begins or ends within a request.
struct Cut {
  int unit, key;
};

// A range's part of a unit.
struct Segment {
  int last_token, tokens;  // Token `last_token - i` sees `keys - i` keys.
  int keys, begin, end;
};

// The units of one request. Tokens that see no key are in none.
struct Units {
  int last_token, tokens, length;

  static FI_HD Units of(const Request& r) {
    return {r.first_token + r.q_len - 1, clamp(r.length, 0, r.q_len), r.length};
  }
  FI_HD int last(const Tiling& t) const { return (tokens - 1) >> t.token_bits; }
  FI_HD int keys(const Tiling& t, int unit) const { return length - (unit << t.token_bits); }
  FI_HD int tokens_of(const Tiling& t, int unit) const {
    return lesser(tokens - (unit << t.token_bits), 1 << t.token_bits);
  }
  // The cost of the units before this one. They are full, and their keys form an arithmetic series.
  FI_HD int64_t start(const Tiling& t, int unit) const {
    const int64_t their_keys = int64_t{unit} * (length + keys(t, unit - 1) + 2 * kUnitKeys) >> 1;
    return their_keys * t.key_cost(1 << t.token_bits);
  }
  FI_HD int64_t cost(const Tiling& t) const {
    const int unit = last(t);
    return tokens == 0 ? 0
                       : start(t, unit) + int64_t{keys(t, unit) + kUnitKeys} * t.key_cost(tokens_of(t, unit));
  }

  // The cut at `offset` from the request's start, or the nearest. Neighbouring ranges round their common end
  // alike, so each key is in one segment.
  FI_HD Cut cut(const Tiling& t, int64_t offset) const {
    int unit = 0;
    int64_t within = offset;
    for (int above = last(t); unit < above;) {
      const int middle = (unit + above + 1) >> 1;
      if (const int64_t rest = offset - start(t, middle); rest >= 0) {
        unit = middle, within = rest;
      } else {
        above = middle - 1;
      }
    }
    const int all = keys(t, unit), key_cost = t.key_cost(tokens_of(t, unit));
    const int key = int(clamp(float(within) * reciprocal(key_cost), 0.f, 2.f * kMaxKeys)) - kUnitKeys;
    return {unit, within >= int64_t{all + kUnitKeys} * key_cost ? all : clamp(key & -kWarpKeys, 0, all)};
  }

  // For a unit from `begin.unit` to `end.unit`.
  FI_HD Segment segment(const Tiling& t, int unit, Cut begin, Cut end) const {
    return {last_token - (unit << t.token_bits), tokens_of(t, unit), keys(t, unit),
            unit == begin.unit ? begin.key : 0, unit == end.unit ? end.key : keys(t, unit)};
  }
};

}  // namespace fi::indexer
