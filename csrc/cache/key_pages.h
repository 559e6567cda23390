// The check of an indexer's cache, for the op that writes it and the op that reads it.
#pragma once

#include "cache/packed.h"
#include "host/call.h"

namespace fi::cache {

// `cache` is uint8 [pages, page_size, 132], though only its pages are parts of their own.
inline void need_whole_pages(const Call& call, const Arg& cache) {
  if (cache.numel() == 0) return;
  if (cache.stride(2) != 1 || (cache.size(1) > 1 && cache.stride(1) != kKeyBytes))
    call.fail(cache.name, " has strides ", cache.strides, ", but each of its pages must be contiguous");
  if (!cache.aligned(4))
    call.fail(cache.name, " has a page that is not aligned to 4 bytes, but its fp32 scales must be");
}

}  // namespace fi::cache
