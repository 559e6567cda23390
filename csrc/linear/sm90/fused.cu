// The Hopper kernels with RoPE, or with a norm across the grid.
#include "linear/sm90/kernel.cuh"

template void fi::linear::linear_sm90<true>(const Params&, const Tiling&, Gpu);
