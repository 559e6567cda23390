// The two MLA kernels: one for few query rows, bound by memory, and one for many, bound by the tensor cores.
#pragma once

#include "attention/streaming.h"

namespace fi::attention::mla {

constexpr int kRopeDim = 64;

// 512 or 256. The kernel for few rows pads smaller sizes with zeros.
inline int padded_value_dim(const Params& p) {
  return p.value_dim <= 256 && p.head_dim <= 256 + kRopeDim ? 256 : 512;
}

Streaming choose_few_rows(const Params& p, int device);
void attend_few_rows(const Params& p, const Streaming& l, Gpu gpu);

struct ManyRows {
  Grid grid;
  int box_keys;  // Per copy: as many as always lie in one page.
  cuda::CachePolicy policy;
};

bool has_many_rows(const Params& p);
ManyRows choose_many_rows(const Params& p, int device);
void attend_many_rows(const Params& p, const ManyRows& l, Gpu gpu);

}  // namespace fi::attention::mla
