#include "attention/sm80/prefill/kernel.cuh"

template void fi::attention::launch_mma_prefill<fi::DType::bf16>(const Params&, const Launch&, Gpu);
