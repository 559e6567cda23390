// What a cache write is told.
#pragma once

#include "cache/packed.h"
#include "core/views.h"

namespace fi::cache {

// [tokens, heads, D]
struct TokenView {
  char* data = nullptr;
  int64_t token_stride = 0, head_stride = 0;

  FI_HD char* at(int64_t token, int64_t head) const {
    return data + token * token_stride + head * head_stride;
  }
};

// One tensor on its way into one pool, which stores x / scale.
struct Write {
  TokenView x;
  PagedView pool;
  Scales scale;
  int heads = 0, width = 0;
};

struct Params {
  Write writes[2];  // K and V, or x and x_pe. The second has no heads if there is only one.
  Indices slots;
  int64_t tokens;  // The length of `slots`.
  int64_t page_size, capacity;
  DType dtype, cache_dtype;
  bool aligned;  // Every row is made of aligned groups of 8 elements.
};

// rope_append_kv. Each head of q and K is normalised if it has a weight, and then its first `rotary_dim`
// elements are rotated, all in fp32 with one rounding at the end.
struct RopeParams {
  Params kv;  // `aligned` covers q, out, the weights and `cos_sin` too, and `rotary_dim` is a multiple of 16.
  TokenView q, out;  // `out` may be `q`.
  int64_t q_tokens;  // All are rotated, also those past the end of `slots`.
  int q_heads;
  Indices positions;     // If absent, token t is at position t.
  TokenView cos_sin[2];  // The cosines and the sines, by position.
  int64_t max_positions;
  DType cos_sin_dtype;
  int rotary_dim;
  bool interleaved;
  Floats q_norm, k_norm;  // With unit strides.
  float eps;
};

// append_packed. `rows.writes` are the values and a latent's RoPE key, and `rows.aligned` covers their `x`
// alone.
struct PackedParams {
  Params rows;
  bool latent, pow2_scales;
  bool cache_aligned;  // To 16 bytes. It always is to 4.

  struct Place {
    char *values, *scales;
  };
  FI_HD Place place(int64_t slot) const {
    const int64_t page = uint64_t(slot) / uint64_t(rows.page_size), token = slot - page * rows.page_size;
    const PagedView& pool = rows.writes[0].pool;
    char* values = pool.at(page, token, 0);
    return {values, latent ? values + kLatentValues : pool.at(page, rows.page_size, 0) + 4 * token};
  }
};

constexpr int kMaxRopeHeadDim = 512;

// Every position is a row of `cos_sin`. On the GPU, one that is not gives NaN in that token's q and K.
void rope_append_cpu(const RopeParams& p);
void rope_append_cuda(const RopeParams& p, Gpu gpu);

// No slot is past the cache. Negative ones are skipped.
void append_cpu(const Params& p);
void append_cuda(const Params& p, Gpu gpu);
void append_packed_cpu(const PackedParams& p);
void append_packed_cuda(const PackedParams& p, Gpu gpu);

}  // namespace fi::cache
