// The routers: a warp routes a token.
#include <cfloat>

#include "cuda/launch.h"
#include "cuda/memory.cuh"
#include "topk/warp.cuh"

namespace fi::topk {
namespace {

using cuda::kAllLanes;

// Prefetches of one line queue at its slice of L2: from all blocks, they cost 16,384 tokens 3 us on an H100.
constexpr int kBiasPrefetchBlocks = 128;

struct Groups {
  Divisor size;
  int lanes_log2;  // If each group fills a power of two of lanes, and -1 otherwise.
};

__device__ __forceinline__ float finite(float logit) { return fminf(fmaxf(logit, -FLT_MAX), FLT_MAX); }
__device__ __forceinline__ float exp_fast(float x) { return cuda::exp2_fast(x * cuda::kLog2E); }

__device__ __forceinline__ float sigmoid(float logit) {
  float score = 1 + exp_fast(-logit);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(score));
  return score;
}

__device__ __forceinline__ float sqrt_softplus(float logit) {
  const float e = exp_fast(-fabsf(logit));
  float score = fmaf(e, log1p_ratio(e), fminf(fmaxf(logit, 0), FLT_MAX));
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(score));
  return score;
}

struct BestTwo {
  float first = -INFINITY, second = -INFINITY;

  __device__ void add(float x) { second = fmaxf(second, fminf(first, x)), first = fmaxf(first, x); }
};

// A bit for each of this lane's values that is in one of the best groups. `shared` is the warp's.
template <int kCount>
__device__ __forceinline__ uint32_t in_best_groups(const RouteParams& p, const Groups& groups,
                                                   const float (&values)[kCount], float* shared) {
  const int lane = threadIdx.x % 32, spread = greater(groups.lanes_log2, 0);
  BestTwo best;
  if (groups.lanes_log2 >= 0) {
#pragma unroll
    for (float value : values) best.add(value);
#pragma unroll
    for (int bit = 1; bit < 32 && bit < 1 << spread; bit *= 2) {
      const float first = __shfl_xor_sync(kAllLanes, best.first, bit);
      best.second = fmaxf(best.second, __shfl_xor_sync(kAllLanes, best.second, bit));
      best.add(first);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) shared[kCount * lane + i] = values[i];
    __syncwarp();
    for (int i = 0; lane < p.groups && i < groups.size.value; ++i)
      best.add(shared[lane * groups.size.value + i]);
    __syncwarp();
  }
  const bool sums = p.bias.data && groups.size.value > 1;
  const float group_score = fmaxf(sums ? best.first + best.second : best.first, -INFINITY);
  const int group = lane >> spread;
  int better = 0;
#pragma unroll 8
  for (int other = 0; other < p.groups; ++other) {
    const float other_score = __shfl_sync(kAllLanes, group_score, other << spread);
    better += other_score > group_score || (other_score == group_score && other < group);
  }
  if (groups.lanes_log2 >= 0) return better < p.top_groups ? ~0u : 0;
  const uint32_t chosen = __ballot_sync(kAllLanes, better < p.top_groups);
  uint32_t bits = 0;
#pragma unroll 1
  for (int i = 0; i < kCount; ++i) bits |= (chosen >> groups.size.quotient(kCount * lane + i) % 32 & 1) << i;
  return bits;
}

template <int kCount>
__global__ void __launch_bounds__(32 * kWarpsPerBlock)
    route_kernel(const __grid_constant__ RouteParams p, const __grid_constant__ Groups groups) {
  __shared__ float shared[kWarpsPerBlock][2][32 * kCount];
  const int warp = cuda::warp_index(), lane = threadIdx.x % 32, first = kCount * lane;
  const int64_t token = int64_t{blockIdx.x} * kWarpsPerBlock + warp;
  const char* row = p.logits.row(token);
  float* const weight_out = reinterpret_cast<float*>(p.weights.row(token)) + lane;
  int* const id_out = reinterpret_cast<int*>(p.ids.row(token)) + lane;
  uint32_t eligible = __funnelshift_lc(~0u, 0, greater(p.experts - first, 0));
  if (token < p.tokens && eligible) cuda::prefetch_l2(row + first * float_bytes(p.dtype));
  if (p.bias.data && blockIdx.x < kBiasPrefetchBlocks && warp == 0 && eligible)
    cuda::prefetch_l2(p.bias.data + first * float_bytes(p.bias.dtype));
  cuda::pdl_wait();
  cuda::pdl_launch_dependents();
  if (token >= p.tokens) return;

  LaneValues<kCount> raw_logits, raw_bias;
  raw_logits.load(p.dtype, row, first, p.experts, -INFINITY);
  if (p.bias.data) raw_bias.load(p.bias.dtype, p.bias.data, first, p.experts, 0);
  const bool padded = p.padding.data && *p.padding.row(token);
  float values[kCount], bias[kCount];
  raw_logits.widen(p.dtype, values);
  if (p.bias.data) raw_bias.widen(p.bias.dtype, bias);
  // What the winners' weights will come from: the logits, or scores that depend on their own logit alone.
  float* const kept = shared[warp][0];
#pragma unroll
  for (int i = 0; i < kCount; ++i) kept[32 * i + lane] = values[i] = fmaxf(values[i], -INFINITY);

  // Renormalising cancels the softmax's sum, so only a bias needs the other experts' scores then.
  const bool softmax = p.score == Score::softmax;
  float top = 0, inverse_sum = 1;
  if (softmax && (p.bias.data || !p.renormalize)) {
    float own = -INFINITY, sum = 0, scores[kCount];
#pragma unroll
    for (float value : values) own = fmaxf(own, value);
    top = finite(warp_max(own));
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      sum += scores[i] = eligible >> i & 1 ? exp_fast(finite(values[i]) - top) : 0;
    inverse_sum = __fdividef(1, cuda::warp_reduce_sum(sum, 1, 32));
#pragma unroll
    for (int i = 0; p.bias.data && i < kCount; ++i)
      values[i] = fmaxf(scores[i] * inverse_sum + bias[i], -INFINITY);
  } else if (p.bias.data && p.score == Score::sqrt_softplus) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values[i] = fmaxf((kept[32 * i + lane] = sqrt_softplus(values[i])) + bias[i], -INFINITY);
  } else if (p.bias.data) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values[i] = fmaxf((kept[32 * i + lane] = sigmoid(values[i])) + bias[i], -INFINITY);
  }
  if (p.top_groups < p.groups) eligible &= in_best_groups(p, groups, values, shared[warp][1]);

  uint32_t keys[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) keys[i] = eligible >> i & 1 ? key_of(values[i]) : 0;
  const unsigned id = p.dtype != DType::f32 && !p.bias.data
                          ? select_short_keys(keys, p.k)
                          : select_long_keys(keys, p.k, reinterpret_cast<uint32_t*>(shared[warp][1]));
  __syncwarp();
  const bool chosen = lane < p.k;
  float weight = chosen ? kept[id % kCount * 32 + id / kCount] : -INFINITY;
  if (softmax) {
    if (p.renormalize) top = finite(warp_max(weight));
    weight = exp_fast(finite(weight) - top);
  } else if (!p.bias.data) {
    weight = p.score == Score::sigmoid ? sigmoid(weight) : sqrt_softplus(weight);
  }
  if (!chosen) weight = 0;
  if (p.renormalize) {
    float sum = weight;
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) {
      if (bit < 8 || bit < p.k) sum += __shfl_xor_sync(kAllLanes, sum, bit);
    }
    // A Newton step makes the quotient exact where it can be, as for the only expert of a token.
    const float inverse = sum > 0 ? __fdividef(1, sum) : 0, quotient = weight * inverse;
    weight = fmaf(fmaf(-quotient, sum, weight), inverse, quotient);
  } else {
    weight *= inverse_sum;
  }
  if (chosen) {
    *weight_out = padded ? 0 : weight * p.scale;
    *id_out = padded ? -1 : int(id);
  }
}

}  // namespace

void route_cuda(const RouteParams& p, Gpu gpu) {
  with_lane_count(p.experts, [&]<int kCount> {
    const int size = p.experts / p.groups, lanes_log2 = ceil_log2(size / kCount);
    const Groups groups{Divisor(size), kCount << lanes_log2 == size ? lanes_log2 : -1};
    cuda::launch<route_kernel<kCount>>({ceil_div<int64_t>(p.tokens, kWarpsPerBlock), 32 * kWarpsPerBlock},
                                       gpu, p, groups);
  });
}

}  // namespace fi::topk
