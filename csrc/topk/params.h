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
  bool sigmoid, renormalize;  // Sigmoid scores that sum to 0 stay 0.
  DType dtype;
};

// What turns a row's ids into slots of a paged cache. `pages.data` may be null even if `given`, with no
// pages.
struct BlockTables {
  bool given = false;
  Indices pages;  // The first request's.
  int64_t stride = 0, count = 0;
  int capacity = 0;  // The ids that a request has pages for.
  Divisor page_size;
  int last_page = 0;  // The slots of a later page do not fit in an int32.
  Indices requests;

  FI_HD int64_t request(int64_t row) const { return requests.data ? requests[row] : row; }
  FI_HD Indices pages_of(int64_t request) const {
    return {pages.data + request * stride, pages.stride, pages.wide};
  }
  // -1 if the page is out of range.
  FI_HD int slot(int64_t page, int id) const {
    return page < 0 || page > last_page ? -1 : int(page) * page_size.value + page_size.remainder(id);
  }
};

// NaN is the largest value, and -0 equals 0. Unsorted results are in the order of their ids.
struct SelectParams {
  Matrix x, values, ids;
  // On the GPU, a bad length or request gives its row values of NaN and ids of -1, and a bad page its ids.
  Indices lengths;
  BlockTables tables;
  int64_t rows;
  int columns, k;
  bool sorted;
  DType dtype;
};

// There is at least one row, and k is at least 1.
void route_cpu(const RouteParams& p);
void route_cuda(const RouteParams& p, Gpu gpu);
void select_cpu(const SelectParams& p);
void select_cuda(const SelectParams& p, Gpu gpu);

}  // namespace fi::topk
