// What the routing and top-k kernels are told.
#pragma once

#include "core/views.h"

namespace fi::topk {

constexpr int kMaxExperts = 1024, kMaxExpertsPerToken = 32, kMaxGroups = 32;
constexpr int kMaxColumns = 1 << 20, kMaxK = 4096, kMaxPageSize = 1 << 30;

// [rows, columns]
struct Matrix {
  char* data = nullptr;
  int64_t stride = 0;

  FI_HD char* row(int64_t i) const { return data + i * stride; }
};

enum class Score : uint8_t { softmax, sigmoid, sqrt_softplus };

// log(1 + x) / x for x in [0, 1]: a minimax polynomial, within 1.1e-7 of it.
FI_HD float log1p_ratio(float x) {
  float y = 0.0053647249f * x - 0.0300653987f;
  y = ((y * x + 0.0792039037f) * x - 0.137537494f) * x + 0.191536307f;
  return (((y * x - 0.248571575f) * x + 0.33321321f) * x - 0.499996483f) * x + 1;
}

// Logits are cleaned first: NaN becomes -inf, and scores take infinities as the largest finite floats.
// A NaN in a biased score or a group's sum counts as -inf too.
struct RouteParams {
  Matrix logits, weights, ids;
  Matrix padding;  // One bool per row, or null.
  Floats bias;     // With a unit stride.
  int64_t tokens;
  int experts, k;
  int groups, top_groups;  // `groups` divides `experts`, and the top groups hold at least k experts.
  float scale;
  Score score;
  bool renormalize;  // Scores that sum to 0 stay 0.
  DType dtype;
};

// What turns a row's ids into slots of a paged cache. `pages.data` may be null even if `given`, with no
// pages.
struct BlockTables {
  bool given = false;
  Indices pages;  // The first request's.
  int64_t stride = 0;
  uint32_t count = 0;
  int capacity = 0;  // The ids that a request has pages for.
  Divisor page_size;
  int last_page = 0;  // The slots of a later page do not fit in an int32.

  FI_HD Indices pages_of(int64_t request) const {
    return {pages.data + request * stride, pages.stride, pages.wide};
  }
  // -1 if the page is out of range.
  FI_HD int slot(int64_t page, int id) const {
    return page < 0 || page > last_page ? -1 : int(page) * page_size.value + page_size.remainder(id);
  }
};

enum PerRow { kStarts, kLengths, kRequests };

// NaN is the largest value, and -0 equals 0. Unsorted results are in the order of their ids.
struct SelectParams {
  Matrix x, ids;
  Matrix values;  // Null if they are not wanted.
  // On the GPU, a bad start, length or request gives its row values of NaN and ids of -1, and a bad page its
  // ids.
  Indices per_row[3];
  BlockTables tables;
  int64_t rows;
  int columns, k;
  bool sorted;
  DType dtype;

  int64_t get(PerRow which, int64_t row, int64_t otherwise) const {
    return per_row[which].data ? per_row[which][row] : otherwise;
  }
};

// There is at least one row, and k is at least 1.
void route_cpu(const RouteParams& p);
void route_cuda(const RouteParams& p, Gpu gpu);
void select_cpu(const SelectParams& p);
void select_cuda(const SelectParams& p, Gpu gpu);
void select_unsorted_cuda(const SelectParams& p, Gpu gpu);  // `select_cuda` calls this where it is faster.

}  // namespace fi::topk
