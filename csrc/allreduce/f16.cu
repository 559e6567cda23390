#include "allreduce/kernel.cuh"

template fi::allreduce::Launcher fi::allreduce::tuned_launcher<fi::DType::f16>(const Params&);
