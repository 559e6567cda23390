// The two uint8 layouts of sparse MLA's caches, which are vLLM's.
#pragma once

#include <cstring>

#include "core/base.h"

namespace fi::cache {

// So many e4m3 values share an fp32 scale.
constexpr int kPackedGroup = 128;

// The indexer's keys. A page holds the values of all its tokens, and then their scales.
constexpr int kKeyBytes = kPackedGroup + 4;

// Latents. A token holds its values, their scales, and its RoPE key in bf16.
constexpr int kLatentValues = 512, kLatentRope = 64;
constexpr int kLatentRopeOffset = kLatentValues + kLatentValues / kPackedGroup * 4;
constexpr int kLatentBytes = kLatentRopeOffset + 2 * kLatentRope;

// The floors, which keep a group of zeros from dividing by 0, are those of vLLM's two kernels.
FI_HD float packed_scale(float amax, bool latent, bool pow2) {
  constexpr float kLargest = fp8_max(DType::e4m3);
  float scale = latent ? greater(amax / kLargest, 1e-4f) : greater(amax, 1e-4f) / kLargest;
  if (pow2) {
    uint32_t bits;
    memcpy(&bits, &scale, 4);
    bits = (bits + 0x7fffff) & 0x7f800000;
    memcpy(&scale, &bits, 4);
  }
  return scale;
}

}  // namespace fi::cache
