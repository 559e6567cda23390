// The checks on a linear layer's arguments.
#pragma once

#include "host/call.h"
#include "linear/params.h"

namespace fi::linear {

struct NormInputs {
  const Tensor &residual, &weight;
  double eps, weight_bias;
};

struct Inputs {
  const Tensor &x, &weight;
  const MaybeTensor& bias;
  int64_t gate;
  const MaybeTensor& weight_scale;
  bool frozen;
  const NormInputs* norm = nullptr;

  Inputs after_norm(const Tensor& normed) const { return {normed, weight, bias, gate, weight_scale, frozen}; }
};

// Those that the form has and the caller did not give are allocated.
struct Results {
  MaybeTensor out, new_residual;
};

// Checks every argument, and allocates the results that are missing. With `has_out` false, `out` is left to
// the caller.
Params describe(const Call& call, const Inputs& in, Results& results, bool has_out = true);

}  // namespace fi::linear
