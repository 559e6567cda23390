// What every attention kernel brings into L2 as it starts.
//
// A CTA needs some 3 us from its start to know which keys are its own, and memory would idle meanwhile. But
// L2 serves all CTAs, so any of them may fetch any keys that the call will read. They take each request's
// first keys, by a mapping that needs no plan. L2 is coherent, so this is safe ahead of the PDL wait.
#pragma once

#include "attention/common/paged_kv.cuh"
#include "attention/host/choose.h"

namespace fi::attention {

// For `kPrefetchWarps` warps of each CTA, which `warp` numbers. Each thread takes a run of keys of one KV
// head.
__device__ __forceinline__ void prefetch_kv(const Params& p, const Launch& l, int warp) {
  // Neighbouring threads take neighbouring heads and runs, and each CTA gets an equal share of the warps.
  const int number = (warp * gridDim.x + blockIdx.x) * 32 + threadIdx.x % 32;
  const int run = l.prefetch.heads.quotient(number), index = l.prefetch.runs.quotient(run);
  if (index >= l.prefetch.requests) return;
  int key = l.prefetch.runs.remainder(run) * l.prefetch.keys;
  const int length = IndexWords().load(p.seq_lens, index, true).low;
  const auto look_up = [&](bool wanted) {
    return PageId::of_entry(p, table_row(p, index), p.page_size.quotient(key), wanted && key < p.max_keys);
  };
  // Without a window, the two loads travel together.
  PageId id = look_up(p.window_left >= kMaxKeys);
  if (p.window_left < kMaxKeys) {
    key += (clamp(length, 0, kMaxKeys) - lesser(clamp(length, 0, kMaxKeys), p.max_q_len + p.window_left)) &
           -l.prefetch.keys;
    id = look_up(true);
  }
  const KvSlot slot = KvSlot::of(p, 0, key, id.page());
  const int head = l.prefetch.heads.remainder(number), size = size_of(p.cache_dtype);
  const char *k = p.k.at(slot.page, slot.token, head), *v = p.v.at(slot.page, slot.token, head);
#pragma unroll 1
  for (int i = 0; slot.exists(p) && i < l.prefetch.keys && key + i < length;
       ++i, k += p.k.token_stride, v += p.v.token_stride) {
#pragma unroll 1
    for (int at = 0; at < p.head_dim * size; at += 128) {
      cuda::prefetch_l2(k + at);
      if (!p.latent && at < p.value_dim * size) cuda::prefetch_l2(v + at);
    }
  }
}

}  // namespace fi::attention
