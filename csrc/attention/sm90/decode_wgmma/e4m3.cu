#include "attention/sm90/decode_wgmma/kernel.cuh"

template void fi::attention::launch_decode_wgmma<fi::DType::e4m3>(const Params&, const Launch&, Gpu);
