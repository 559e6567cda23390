// From checked arguments to launches: the steps that the plain and the RoPE ops share.
#pragma once

#include "linear/arguments.h"

namespace fi::linear {

// Whether the product's launch does p's norm. If its blocks share that out, p gets the counters.
bool fuse_norm(const Call& call, Params& p, const Arg& counters);

// The norm by its own kernel. Writes the new residual, and returns the normalised rows.
Tensor normalize(const Call& call, const Inputs& in, const Results& results);

// One launch, for 1 to kMaxRows rows whose norm, if any, needs no launch of its own.
void multiply(const Call& call, Params p);

// Checks and computes any product, with its norm.
void compute(const Call& call, const Inputs& in, const Arg& counters, Results& results);

}  // namespace fi::linear
