// The checks on a cache write's arguments, which a linear layer that writes the cache shares.
#pragma once

#include "cache/params.h"
#include "host/call.h"

namespace fi::cache {

using MaybeNumber = std::optional<double>;

// `token_dim` is the place of a pool's `page_size` dimension in `cache`, whose rows have `other_columns` more
// elements than x's.
Write describe_write(const Call& call, const Arg& x, const Arg& cache, int token_dim, const Arg& scale,
                     float scale_factor, int64_t other_columns = 0);

// Whether both are made of aligned groups of 8 elements.
bool aligned(const Arg& x, const Arg& cache);

void describe_slots(const Call& call, const Arg& x, const Arg& cache, int token_dim, const Tensor& tensor,
                    Params& p);

struct KvCache {
  const Tensor &kv_cache, &slots;
  const MaybeTensor &v_cache, &k_scale, &v_scale;
  MaybeNumber k_scale_factor, v_scale_factor;
};

Params describe_kv(const Call& call, const Arg& k, const Arg& v, const KvCache& in);

void need_rope_head_size(const Call& call, const char* name, int64_t size);

struct Angles {
  const MaybeTensor& positions;
  const Tensor& cos_sin;
  const MaybeTensor& sin;
};

// Adds q, its angles and its result to `p`, which has its `kv`. Returns the result.
Arg describe_rotation(const Call& call, const Arg& q, const Angles& in, const Tensor& result, RopeParams& p);

}  // namespace fi::cache
