// What a cache write is told.
#pragma once

#include "core/views.h"

namespace fi::cache {

// [tokens, heads, D]
struct TokenView {
  char* data = nullptr;
  int64_t token_stride = 0, head_stride = 0;

  FI_HD char* at(int64_t token, int64_t head) const { return data + token * token_stride + head * head_stride; }
};

// One tensor on its way into one pool, which stores x / scale.
struct Write {
  TokenView x;
  PagedView pool;
  Scales scale;
  int heads = 0, width = 0;
};

struct Params {
  Write writes[2];  // K and V. The second has no heads if there is only one.
  Indices slots;
  int64_t tokens;  // The length of `slots`.
  int64_t page_size, capacity;
  DType dtype, cache_dtype;
  bool aligned;  // Every row is made of aligned groups of 8 elements.
};

// No slot is past the cache. Negative ones are skipped.
void append_cpu(const Params& p);
void append_cuda(const Params& p, Gpu gpu);

}  // namespace fi::cache
