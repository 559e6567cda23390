// Passes over a row that keep a sum for each tile, and the draw from those sums. One warp sums a tile, in a
// fixed order, so the sums do not depend on how many blocks share the row.
#pragma once

#include "sampling/reduce.cuh"

namespace fi::sampling {

// The dynamic shared memory. See kBytesPerTile and kTopKBytes.
struct Shared {
  int tiles;

  static __device__ float2* base() {
    extern __shared__ __align__(16) float2 dynamic_shared[];
    return dynamic_shared;
  }
  // What an exchange brings: first each tile's maximum and its sum relative to that, and later its Sums.
  __device__ float2* inbox(int exchange) const { return base() + exchange % 2 * tiles; }
  // Each tile's maximum, and the weight of its tokens that are still in the race.
  __device__ float2* state() const { return base() + 2 * tiles; }
  // Each tile's maximum and sum with no mask and no temperature, for `logprobs`.
  __device__ float2* raw() const { return base() + 3 * tiles; }
  __device__ float* group_maxima() const { return reinterpret_cast<float*>(base() + 4 * tiles); }
  __device__ float* candidate_logits() const { return group_maxima(); }
  __device__ int* candidate_ids() const { return reinterpret_cast<int*>(group_maxima() + kMaxCandidates); }
  __device__ uint16_t* groups() const {
    return reinterpret_cast<uint16_t*>(candidate_ids() + kMaxCandidates);
  }
};

// The sum of a tile's weights, for a whole warp.
template <DType kType>
__device__ __forceinline__ float tile_sum(const Fragment<kType>& x, Weights weights) {
  float sum = 0;
  x.for_each([&](float logit) {
    const float weight = weights(logit);
    if (logit >= -FLT_MAX) sum += weight;
  });
  return cuda::warp_reduce_sum(sum, 1, 32);
}

// The largest first member of `tiles` pairs. Every warp finds it for itself, which saves a barrier.
__device__ __forceinline__ float max_over_tiles(const float2* pairs, int tiles) {
  float best = -INFINITY;
#pragma unroll 1
  for (int tile = threadIdx.x % 32; tile < tiles; tile += 32) best = fmaxf(best, pairs[tile].x);
  return warp_max(best);
}

// A thread has one counter of a race's stream, and with it two of a tile's tokens and at most two tiles.
static_assert(kThreads == kCounters && kTile == 2 * kThreads && kMaxVocab / kTile == 2 * kThreads);

// Calls `body(tile, second)` for the tiles of this thread.
template <class Body>
__device__ __forceinline__ void for_own_tiles(int tiles, Body body) {
#pragma unroll 1
  for (int tile = threadIdx.x; tile < tiles; tile += kThreads) body(tile, tile >= kThreads);
}

struct Noise {
  float tokens[2] = {1, 1}, tiles[2] = {1, 1};

  static __device__ __forceinline__ Noise of(const Philox& philox, uint32_t stream) {
    const auto [words] = philox.words(stream, threadIdx.x);
    return {{noise(words[0]), noise(words[1])}, {noise(words[2]), noise(words[3])}};
  }
};

// The tiles race with the weights in `state`, and then the winner's tokens with `weight_of(token)`. Returns
// -1 if nothing has weight.
template <class WeightOf>
__device__ __forceinline__ int race(Shared shared, BlockReducer& reduce, const Noise& noise,
                                    WeightOf weight_of) {
  Winner tile, token;
  for_own_tiles(shared.tiles, [&](int at, bool second) {
    tile.enter(at, shared.state()[at].y * (second ? noise.tiles[1] : noise.tiles[0]));
  });
  const int first = reduce(tile).index * kTile + threadIdx.x;
  const float weights[] = {weight_of(first), weight_of(first + kThreads)};
  token.enter(first, weights[0] * noise.tokens[0]);
  token.enter(first + kThreads, weights[1] * noise.tokens[1]);
  token = reduce(token);
  return token.score ? token.index : -1;
}

// Takes the logits from `old_cut` up to `cut` out of the race, and returns the weights that stay and that go.
// Only the tiles that reach `cut` are read. `state` must be visible to the block, and is so afterwards.
template <DType kType>
__device__ __forceinline__ Sums raise_cut(const Row<kType>& row, Shared shared, Team& team,
                                          BlockReducer& reduce, Weights weights, float old_cut, float cut) {
  float2* const inbox = shared.inbox(team.exchange);
#pragma unroll 1
  for (int tile = team.first_tile(); tile < shared.tiles; tile += team.tile_stride()) {
    const float2 state = shared.state()[tile];
    Sums sums{0, state.y};
    if (state.x >= cut) {
      sums = {};
      row.template for_each_in<16>(tile, [&](float logit) {
        const float weight = weights(logit);
        const bool stays = logit >= cut, goes = !stays & (logit >= old_cut);
        if (stays) sums.above += weight;
        if (goes) sums.below += weight;
      });
      sums = sums.over_warp();
    }
    if (const int lane = threadIdx.x % 32; lane < team.size)
      team.send(inbox + tile, {sums.above, sums.below}, lane);
  }
  team.receive(shared.tiles * sizeof(float2));
  if (team.size > 1) __syncthreads();  // The exchange orders only what was sent, not the reads of `state`.
  Sums sums;
  for_own_tiles(shared.tiles, [&](int tile, bool) {
    const float2 both = inbox[tile];
    shared.state()[tile].y = both.x;
    sums.above += both.x, sums.below += both.y;
  });
  return reduce(sums);
}

}  // namespace fi::sampling
