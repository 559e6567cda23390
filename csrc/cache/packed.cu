// append_packed: half a warp takes a group of 128 values, or a latent's RoPE key, and a lane 8 elements.
#include "cache/slot.cuh"
#include "cuda/launch.h"
#include "cuda/memory.cuh"
#include "cuda/sync.cuh"

namespace fi::cache {
namespace {

using cuda::kChunk;
using cuda::RawChunk;

constexpr int kThreads = 128, kGroupLanes = kPackedGroup / kChunk;

template <bool kLatent>
__global__ void __launch_bounds__(kThreads) packed_kernel(const __grid_constant__ PackedParams packed) {
  constexpr int kGroups = kLatent ? kLatentValues / kPackedGroup : 1, kParts = kGroups + kLatent;
  const Params& p = packed.rows;
  const uint64_t job = (uint64_t{blockIdx.x} * kThreads + threadIdx.x) / kGroupLanes;
  const int64_t token = job / kParts;
  const int group = job % kParts, lane = threadIdx.x % kGroupLanes;
  const bool is_rope = group == kGroups;
  const int column = (is_rope ? 0 : group * kPackedGroup) + lane * kChunk;
  const int count = token < p.tokens && !(is_rope && column >= kLatentRope) ? kChunk : 0;
  const char* from = p.writes[is_rope].x.at(token, 0) + column * size_of(p.dtype);
  if (count) cuda::prefetch_l2(from);

  cuda::pdl_wait();
  cuda::pdl_launch_dependents();
  const RawChunk raw = RawChunk::load(p.dtype, from, count, p.aligned);
  const int64_t slot = count ? p.slots[token] : -1;
  cuda::Chunk x = raw.widen(p.dtype);
  float amax = 0;
#pragma unroll
  for (float value : x.values) amax = fmaxf(amax, fabsf(value));
  const float scale = packed_scale(cuda::warp_reduce_max(amax, 1, kGroupLanes), kLatent, packed.pow2_scales);

  if (slot < 0 || slot >= p.capacity) return;
  const auto [values, scales] = packed.place(slot);
  if (is_rope) {
    const RawChunk rope = p.dtype == DType::bf16 ? raw : RawChunk::narrow(DType::bf16, x);
    return rope.store(2, values + kLatentRopeOffset + 2 * column, kChunk, packed.cache_aligned);
  }
  divide(x, scale);
  RawChunk::narrow(DType::e4m3, x).store(1, values + column, kChunk, packed.cache_aligned);
  if (lane == 0) reinterpret_cast<float*>(scales)[group] = scale;
}

}  // namespace

void append_packed_cuda(const PackedParams& p, Gpu gpu) {
  const int parts = p.latent ? kLatentValues / kPackedGroup + 1 : 1;
  const cuda::Grid grid{ceil_div<int64_t>(p.rows.tokens * parts * kGroupLanes, kThreads), kThreads};
  if (p.latent) return cuda::launch<packed_kernel<true>>(grid, gpu, p);
  cuda::launch<packed_kernel<false>>(grid, gpu, p);
}

}  // namespace fi::cache
