// What the host decides for a kernel that is bound by reading the cache.
#pragma once

#include "attention/grid.h"

namespace fi::attention {

constexpr int kMaxStages = 8;

struct Streaming {
  Grid grid;
  int stages, shared_bytes;
  int lookup_steps;    // The steps whose pages lie within 32 entries of the table.
  int prefetch_steps;  // Brought into L2 ahead of the dependency wait.
  int release_steps;   // The next kernel may start when this few are left to load.
  cuda::CachePolicy policy;
  int touch = cuda::knob(7, 1);  // TUNE

  // Once the grid is set. An `exclusive` block keeps every other off its multiprocessor.
  // A loader takes `loader_keys` of each step, and a step is `step_bytes` in all.
  void choose(const Params& p, bool exclusive, int loader_keys, int step_bytes, bool read_once, int device) {
    const int step_keys = 1 << grid.tiling.keys_log2;
    lookup_steps = lesser<int64_t>((int64_t{31} * p.page_size.value + 1 - loader_keys) / step_keys + 1, 1024);

    constexpr int kRingBytes = 96 << 10, kPrefetchBytes = 128 << 10, kLeadBytes = 192 << 10;
    stages = cuda::knob(2, clamp((exclusive ? 112 << 10 : kRingBytes) / step_bytes, 2, kMaxStages));
    shared_bytes = greater(stages * step_bytes, exclusive ? cuda::limits(device).shared_per_multiprocessor / 2 : 0);
    prefetch_steps = lesser(cuda::knob(3, ceil_div(kPrefetchBytes, step_bytes)), lookup_steps);
    release_steps = cuda::knob(4, exclusive ? INT32_MAX : ceil_div(kLeadBytes, step_bytes));
    policy = cuda::knob(5, read_once) ? cuda::CachePolicy::evict_first : cuda::CachePolicy::normal;
  }
};

}  // namespace fi::attention
