// The two GPU kernels of a product.
#pragma once

#include "linear/params.h"
#include "linear/tiling.h"

namespace fi::linear {

void linear_sm80(const Params& p, Gpu gpu);
// `kFused` is for RoPE, and for a norm across the grid.
template <bool kFused>
void linear_sm90(const Params& p, const Tiling& tiling, Gpu gpu);

}  // namespace fi::linear
