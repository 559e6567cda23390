// Softmax in base 2: scores, partial results, and the last step that turns them into an output.
#pragma once

#include "attention/params.h"
#include "cuda/numeric.cuh"

namespace fi::attention {

// The maximum of no scores. It is finite, so that the difference of two is never NaN.
constexpr float kNoScore = -1e30f;

// Takes a dot product to its base-2 score or, under a soft cap, to the argument of `capped`.
__device__ __forceinline__ float score_factor(const Params& p, float k_scale) {
  return p.scale * k_scale * (p.softcap > 0 ? __fdividef(1, p.softcap) : cuda::kLog2E);
}

__device__ __forceinline__ float capped(const Params& p, float scaled) {
  return p.softcap * cuda::kLog2E * cuda::tanh_fast(scaled);
}

// Four columns of a row's output over some of its keys. Weights are 2^(score - reference).
struct Partial {
  float reference = kNoScore, weight = 0;
  float4 sum = {};

  __device__ void rebase(float higher) {
    const float factor = cuda::exp2_fast(reference - higher);
    *this = {higher, weight * factor, {sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor}};
  }

  template <int kCount>
  static __device__ Partial total(const Partial (&parts)[kCount]) {
    Partial all = parts[0];
    float highest = all.reference;
#pragma unroll
    for (int i = 1; i < kCount; ++i) highest = fmaxf(highest, parts[i].reference);
    all.rebase(highest);
#pragma unroll
    for (int i = 1; i < kCount; ++i) {
      const Partial& x = parts[i];
      const float factor = cuda::exp2_fast(x.reference - highest);
      all.weight += x.weight * factor;
      all.sum = {all.sum.x + x.sum.x * factor, all.sum.y + x.sum.y * factor, all.sum.z + x.sum.z * factor,
                 all.sum.w + x.sum.w * factor};
    }
    return all;
  }
};

// Where a query row's result goes. `out` is null for a row that only pads a tile.
struct Destination {
  char* out;
  float* lse;
  float sink, v_scale;

  static __device__ Destination of(const Params& p, int request, int token, int kv_head, int head) {
    return {p.out.at(request, token, head), p.lse.data ? reinterpret_cast<float*>(p.lse.at(request, token, head)) : nullptr,
            p.sinks.data ? cuda::load_float(p.sinks, head) * cuda::kLog2E : -INFINITY, p.v_scale[kv_head]};
  }

  __device__ bool wants(const Params& p, int column) const { return out && column < p.value_dim; }

  __device__ void write(const Params& p, int column, const Partial& all) const {
    const float top = fmaxf(all.reference, sink), factor = cuda::exp2_fast(all.reference - top);
    const float weight = all.weight * factor + cuda::exp2_fast(sink - top);
    const float scale = weight == 0 ? 0 : __fdividef(factor, weight) * v_scale;
    const uint2 words = {cuda::pack(p.dtype, all.sum.x * scale, all.sum.y * scale),
                         cuda::pack(p.dtype, all.sum.z * scale, all.sum.w * scale)};
    uint16_t* to = reinterpret_cast<uint16_t*>(out) + column;
    if (p.out_aligned) {
      *reinterpret_cast<uint2*>(to) = words;
    } else {
      to[0] = words.x, to[1] = words.x >> 16, to[2] = words.y, to[3] = words.y >> 16;
    }
    if (lse && column == 0) *lse = (top + __log2f(weight)) * cuda::kLn2;
  }
};

}  // namespace fi::attention
