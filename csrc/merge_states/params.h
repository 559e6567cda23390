// What a merge_states kernel is told, and the one definition of the weights.
#pragma once

#include <cmath>

#include "core/views.h"

namespace fi::merge_states {

// Attention over some of the keys. A row of `lse` is one float.
struct State {
  RowView out, lse;
};

struct Params {
  RowShape rows;
  State a, b, merged;  // `merged` may be either input.
  int width;
  DType dtype;
  bool aligned;  // Every `out` has rows of whole 16-byte vectors, and `width` is a multiple of 8.
};

struct Weights {
  float a, b, lse;

  FI_HD Weights(float lse_a, float lse_b) {
    const bool a_leads = lse_a >= lse_b;
    const float high = a_leads ? lse_a : lse_b, low = a_leads ? lse_b : lse_a;
    const float ratio = low == -INFINITY ? 0.f : expf(low - high);
    const float lead = high == -INFINITY && low == -INFINITY ? 0.f : 1.f / (1.f + ratio);
    a = a_leads ? lead : lead * ratio;
    b = a_leads ? lead * ratio : lead;
    lse = high + log1pf(ratio);
    if (lse != lse) a = b = lse;
  }

  // A side with no weight may hold anything.
  FI_HD float mix(float x, float y) const { return (a == 0 ? 0.f : a * x) + (b == 0 ? 0.f : b * y); }
};

FI_HD float& lse_of(const Params& p, const State& state, int64_t row) {
  return *reinterpret_cast<float*>(state.lse.at(p.rows, row));
}

void merge_cpu(const Params& p);
void merge_cuda(const Params& p, Gpu gpu);

}  // namespace fi::merge_states
