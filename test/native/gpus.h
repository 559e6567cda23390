// Some GPUs, as `cuda::device_caps` describes them in a build for all of them.
#pragma once

#include "cuda/features.h"

constexpr fi::cuda::Device kH100Device{132, 228 << 10, 227 << 10, 50 << 20};

constexpr struct {
  const char* name;
  fi::DeviceCaps caps;
} kGpus[] = {
    {"H100", caps_of(kH100Device, {90, 90, true})},
    {"A100", fi::cuda::caps_of({108, 164 << 10, 163 << 10, 40 << 20}, {80, 80, true})},
    {"L4", fi::cuda::caps_of({58, 100 << 10, 99 << 10, 48 << 20}, {80, 80, true})},
    {"B200", fi::cuda::caps_of({148, 228 << 10, 227 << 10, 126 << 20}, {90, 100, true})},
    {"5090", fi::cuda::caps_of({170, 100 << 10, 99 << 10, 96 << 20}, {90, 120, true})},
};
