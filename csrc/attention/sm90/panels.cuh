// A tile of 16-bit elements in shared memory, as wgmma reads it.
#pragma once

#include "cuda/wgmma.cuh"

namespace fi::attention {

// A tile is cut into panels of 64 columns, whose rows are 128 swizzled bytes.
template <int kTileRows, int kColumns>
struct Panels {
  static constexpr int kCount = kColumns / 64, kPanelBytes = kTileRows * 128;

  alignas(cuda::kAtomBytes) uint8_t bytes[kCount * kPanelBytes];

  __device__ uint32_t address() const { return cuda::smem_address(bytes); }
  static __device__ int offset(unsigned row, unsigned chunk) {
    return chunk / 8 * kPanelBytes + row / 8 * cuda::kAtomBytes + cuda::swizzled(row, chunk % 8);
  }
  // Of a slice of 16 columns.
  static constexpr int slice_offset(int slice) { return slice / 4 * kPanelBytes + slice % 4 * 32; }
};

}  // namespace fi::attention
