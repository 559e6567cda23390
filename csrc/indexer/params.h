// What an indexer_scores kernel is told, and the one definition of a request.
#pragma once

#include "cache/packed.h"
#include "core/views.h"

namespace fi::indexer {

constexpr int kDim = cache::kPackedGroup, kMaxHeads = 128, kMaxKeys = 1 << 29;

// [tokens, heads, ...]
struct HeadView {
  const char* data;
  int64_t token_stride, head_stride;

  FI_HD const char* at(unsigned token, unsigned head) const {
    return data + token * token_stride + head * head_stride;
  }
};

struct Params {
  HeadView q, weights;
  DType dtype;
  int tokens, heads;
  bool q_aligned;  // To 16 bytes.

  const char* cache;
  int64_t page_stride;
  int pages;
  Divisor page_size;
  bool cache_aligned;  // Every page is, to 16 bytes.

  Indices table, seq_lens, cu_seqlens_q;
  int64_t table_stride;
  int batch;
  int max_keys;  // The less of `max_len` and what a row of the table holds.

  char *scores, *lengths;
  int64_t scores_stride, lengths_stride;

  FI_HD Indices table_row(int request) const {
    return {table.data + request * table_stride, table.stride, table.wide};
  }
  FI_HD const char* values_of(unsigned page, unsigned token) const {
    return cache + page * page_stride + token * kDim;
  }
  FI_HD const float* scale_of(unsigned page, unsigned token) const {
    return reinterpret_cast<const float*>(values_of(page, page_size.value)) + token;
  }
  FI_HD float* scores_of(unsigned token) const {
    return reinterpret_cast<float*>(scores + token * scores_stride);
  }
  FI_HD int& length_of(int token) const { return *reinterpret_cast<int*>(lengths + token * lengths_stride); }
};

// The length of each row of a request whose `seq_lens` entry is out of range.
constexpr int kBadLength = -1;

// A request whose offsets are bad has no tokens.
struct Request {
  int first_token, q_len, length;

  static FI_HD Request of(const Params& p, int64_t begin, int64_t end, int64_t length) {
    if (begin < 0 || end < begin || end > p.tokens) begin = end = 0;
    return {int(begin), int(end - begin), length < 0 || length > p.max_keys ? kBadLength : int(length)};
  }
  static FI_HD Request read(const Params& p, int index) {
    return of(p, p.cu_seqlens_q[index], p.cu_seqlens_q[index + 1], p.seq_lens[index]);
  }
  // The keys that the request's token `i` sees.
  FI_HD int visible(int i) const { return greater(length - (q_len - 1 - i), 0); }
};

// All offsets, lengths and pages in use are in range.
void scores_cpu(const Params& p);
void scores_cuda(const Params& p, Gpu gpu);
void scores_sm90(const Params& p, Gpu gpu);

}  // namespace fi::indexer
