// What a sparse call brings into L2 as it starts, in place of prefetch.cuh. Its requests are all as long, so
// a CTA knows where its range begins without a plan. If the previous kernel is still writing the slots, the
// wrong rows come, which does no harm.
#pragma once

#include "attention/common/paged_kv.cuh"
#include "attention/host/choose.h"

namespace fi::attention {

// `thread` numbers 128 threads of each CTA, each of which takes a row.
__device__ __forceinline__ void prefetch_slots(const Params& p, const Launch& l, int thread) {
  const auto& [keys, positions, ranges, span] = l.slot_prefetch;
  if (thread >= keys || l.tiling.team_size.remainder(blockIdx.x) > 0) return;
  const int position = ranges.quotient(l.tiling.team_size.quotient(blockIdx.x) * positions);
  const int token = span.quotient(position), key = (span.remainder(position) << l.tiling.keys_log2) + thread;
  const uint32_t slot =
      PageId::of_entry(p, table_row(p, token), key, token < p.batch && key < p.max_keys).page();
  if (slot >= uint32_t(p.pages)) return;
  const char* const row = p.k.data + latent_offset(p, slot, 0);
  const int bytes = p.cache_dtype == DType::u8 ? PackedRow::kBytes : p.head_dim * size_of(p.cache_dtype);
#pragma unroll 1
  for (int at = 0; at < bytes; at += 128) cuda::prefetch_l2(row + at);
}

}  // namespace fi::attention
