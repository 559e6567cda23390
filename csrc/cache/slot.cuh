// The last step of every cache write.
#pragma once

#include "cache/params.h"
#include "cuda/chunk.cuh"

namespace fi::cache {

// Where a token's head goes in the pool, or null if its slot is negative or past the cache.
__device__ __forceinline__ char* slot_row(const Params& p, const Write& write, int64_t slot, int head) {
  if (slot < 0 || slot >= p.capacity) return nullptr;
  const int64_t page = uint64_t(slot) / uint64_t(p.page_size);
  return write.pool.at(page, slot - page * p.page_size, head);
}

// A true division, so that the cache holds the same bits as on the CPU.
__device__ __forceinline__ void divide(cuda::Chunk& x, float scale) {
#pragma unroll
  for (float& value : x.values) value /= scale;
}

}  // namespace fi::cache
