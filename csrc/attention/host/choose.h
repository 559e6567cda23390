// The choice of kernel, tiles and grid for an attention call. It needs no GPU.
#pragma once

#include "attention/combine/counters.h"
#include "attention/common/tiles.h"
#include "attention/schedule/stream_k.h"
#include "cuda/launch.h"

namespace fi::attention {

enum class Kernel : uint8_t { decode, mla_mma, mla_wgmma, prefill, mma_prefill, decode_wgmma };

// A kernel's second parameter.
struct Launch {
  Kernel kernel;
  Tiling tiling;
  Counters counters;
  Divisor teams;             // Of `tiling.team_size` CTAs each.
  cuda::CachePolicy policy;  // For K and V.

  bool warms_up_combine;  // See `combine_slice`.

  // `prefetch_kv` takes `runs` runs of `keys` keys for each of `heads` KV heads of the first `requests`
  // requests.
  struct {
    int requests, keys;
    Divisor runs, heads;
  } prefetch;
  // `prefetch_slots` takes the first `keys` keys of each range. The space has `positions`, `span` to a token.
  struct {
    int keys, positions;
    Divisor ranges, span;
  } slot_prefetch;

  // The TMA kernels: keys per copy, as many as always lie in one page. 0 if warps must copy row by row.
  int box_keys;

  // The cp.async kernels.
  int stages, shared_bytes;
  bool pairs_up;      // mla_mma: two CTAs share an SM.
  int lookup_steps;   // The steps whose pages lie within 32 entries of the table.
  int release_steps;  // The next kernel may start when this few are left to load.
  // A batch-invariant CTA's running sums lie at this offset in its dynamic shared memory, or if it is
  // negative, in a third partial slot.
  int running_sum_offset;

  int blocks() const { return teams.value * tiling.team_size.value; }
  int partial_slots() const { return blocks() * (running_sum_offset < 0 ? 3 : 2); }
};

// The host knows shapes, never lengths. `counters.words` is left for the caller to set.
Launch choose(const Params& p, const DeviceCaps& caps);

// Enough for any call on that device.
int64_t max_counters(const DeviceCaps& caps);

// Each is defined beside its kernel, and instantiated per cache dtype or per dtype of the products.
template <DType kCache>
void launch_decode(const Params& p, const Launch& l, Gpu gpu);
template <DType kCache>
void launch_decode_wgmma(const Params& p, const Launch& l, Gpu gpu);
void launch_mla_mma(const Params& p, const Launch& l, Gpu gpu);
void launch_mla_wgmma(const Params& p, const Launch& l, Gpu gpu);
template <DType kType>
void launch_prefill(const Params& p, const Launch& l, Gpu gpu);
template <DType kType>
void launch_mma_prefill(const Params& p, const Launch& l, Gpu gpu);

// Calls `f<value>()`. `value` must be one of `kValues`.
template <auto... kValues, class T, class F>
void static_switch(T value, F f) {
  ((value == kValues ? f.template operator()<kValues>() : void()), ...);
}

}  // namespace fi::attention
