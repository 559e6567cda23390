#include "allreduce/kernel.cuh"

template fi::allreduce::Form fi::allreduce::tuned_form<fi::DType::bf16>(int, bool, int);
