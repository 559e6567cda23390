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

__device__ __forceinline__ cuda::RawChunk to_cache(const Params& p, const Write& write, float scale, cuda::Chunk x) {
  if (write.scale.data) {
#pragma unroll
    for (float& value : x.values) value /= scale;
  }
  return cuda::RawChunk::narrow(p.cache_dtype, x);
}

}  // namespace fi::cache
