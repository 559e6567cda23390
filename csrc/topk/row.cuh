// What the top-k kernels know about a row before they read it.
#pragma once

#include "cuda/memory.cuh"
#include "topk/params.h"

namespace fi::topk {

// An int32 or int64, read in halves so that both types share the code and no branch waits for the load.
struct Index {
  uint32_t low, high = 0;

  __device__ __forceinline__ void load(const Indices& indices, uint32_t i) {
    const auto* const at = reinterpret_cast<const uint32_t*>(indices.data + i * indices.stride);
    if (indices.data) low = cuda::load_relaxed(at);
    if (indices.wide) high = cuda::load_relaxed(at + 1);
  }
};

// The part of a row that counts. A row with a bad start, length or request counts as empty.
struct Extent {
  const char* data;
  int length;
  bool bad;
  uint32_t request;

  static __device__ __forceinline__ void prefetch(const SelectParams& p, uint32_t row) {
#pragma unroll
    for (const Indices& indices : p.per_row) {
      if (indices.data) cuda::prefetch_l2(indices.data + row * indices.stride);
    }
  }

  static __device__ __forceinline__ Extent of(const SelectParams& p, uint32_t row, DType type) {
    Index start{0}, given{0}, request{row};
    start.load(p.per_row[kStarts], row), given.load(p.per_row[kLengths], row),
        request.load(p.per_row[kRequests], row);
    const uint32_t room = p.columns - start.low, length = p.per_row[kLengths].data ? given.low : room;
    const bool lacks_pages =
        (length > p.tables.capacity) | (request.high != 0) | (request.low >= p.tables.count);
    const bool bad = ((start.high | given.high) != 0) | (start.low > p.columns) | (length > room) |
                     (p.tables.given & (length > 0) & lacks_pages);
    return {p.x.row(row) + (bad ? 0 : start.low) * size_of(type), bad ? 0 : int(length), bad, request.low};
  }
};

}  // namespace fi::topk
