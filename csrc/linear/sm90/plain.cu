// The Hopper kernels for a product alone, or with a norm in every block.
#include "linear/sm90/kernel.cuh"

template void fi::linear::linear_sm90<false>(const Params&, const Tiling&, Gpu);
