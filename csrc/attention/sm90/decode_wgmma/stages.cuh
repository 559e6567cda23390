// The stages of decode_wgmma in shared memory, and the widening of an FP8 cache.
#pragma once

#include "attention/common/wgmma_softmax.cuh"
#include "attention/sm80/producer.cuh"
#include "attention/sm90/panels.cuh"
#include "cuda/widen.cuh"

namespace fi::attention::decode_wgmma {

// A producer warp's rows of a `Tile`, with the interface of `SmemRows`. V's lie a whole tile after K's.
template <class Tile, int kShareKeys>
struct PanelRows {
  using Panel = SmemRows<kShareKeys, 128>;  // Its swizzle is wgmma's.
  static constexpr int kKeys = kShareKeys, kBytes = sizeof(Tile);

  template <class Wanted>
  static __device__ __forceinline__ void copy(uint32_t to, const char* row, Wanted wanted, int bytes,
                                              cuda::CachePolicy policy) {
#pragma unroll
    for (int i = 0; i < Tile::kCount; ++i)
      Panel::copy(to + i * Tile::kPanelBytes, row + 128 * i, wanted, bytes - 128 * i, policy);
  }
  template <class Wanted>
  static __device__ __forceinline__ void copy_unaligned(uint8_t* to, const char* row, Wanted wanted,
                                                        int bytes) {
#pragma unroll 1
    for (int i = 0; i < Tile::kCount; ++i)
      Panel::copy_unaligned(to + i * Tile::kPanelBytes, row + 128 * i, wanted, bytes - 128 * i);
  }
};

template <DType kCacheType, int kPaddedDim>
struct Config {
  static constexpr bool kInvariant = false;
  static constexpr DType kCache = kCacheType;
  static constexpr bool kFp8 = kCache == DType::e4m3;
  static constexpr DType kMath = kFp8 ? DType::f16 : kCache;
  static constexpr int kDim = kPaddedDim, kKeys = step_keys(kDim);
  static constexpr int kConsumerWarps = kRows / 16, kThreads = 32 * (kConsumerWarps + kProducerWarps);

  using Items = WgmmaItems<kDim>;
  using Keys = Panels<kKeys, kDim>;
  struct Operands {
    Keys k, v;
  };

  // FP8 lands in a stage of its own, which has each producer warp's rows of K and then its rows of V.
  static constexpr int kShareKeys = kKeys / kProducerWarps;
  using Share = std::conditional_t<kFp8, SmemRows<kShareKeys, kDim>, PanelRows<Keys, kShareKeys>>;
  static constexpr int kStageBytes = 2 * kKeys * kDim * size_of(kCache);
  static constexpr int kShareStride = kFp8 ? kStageBytes / kProducerWarps : 128 * kShareKeys;
};

// The consumers' side of the stages. `state` is at the step whose scores come next.
template <class C>
class Stages {
  using Operands = typename C::Operands;
  using Share = typename C::Share;
  // One is multiplied by q, one by the probs, and one is being written.
  static constexpr int kWidenedStages = 3, kWidenedBarrier = 1;
  static_assert(kStages % kWidenedStages == 0);

 public:
  struct Shared {
    // The stages that the producers fill come first, and then those that FP8 is widened into.
    alignas(cuda::kAtomBytes)
        uint8_t bytes[kStages * C::kStageBytes + C::kFp8 * kWidenedStages * sizeof(Operands)];
    KvPipeline pipeline;
  };

  // FP8 uses all `kStages`.
  __device__ Stages(Shared& shared, cuda::PipelineState& state, int count, int warp)
      : shared(shared), state(state), count(C::kFp8 ? kStages : count), warp(warp) {}

  // Of the next step's K, which its V follows.
  __device__ uint32_t address() const { return cuda::smem_address(operands()); }

  // Comes before each `await`, as early as the step is known to exist.
  __device__ __forceinline__ void prepare() {
    if constexpr (C::kFp8) {
      shared.pipeline.consumer_wait(state);
      widen();
      shared.pipeline.consumer_release(state);
    }
  }

  // With FP8 the barrier also tells that all warps are done with the stage that `prepare` writes next.
  __device__ __forceinline__ void await() {
    if (!C::kFp8) shared.pipeline.consumer_wait(state);
    cuda::fence_proxy_async();
    if (C::kFp8) cuda::named_barrier_sync<32 * C::kConsumerWarps>(kWidenedBarrier);
  }

  // Moves on, and returns the step for `release`.
  __device__ __forceinline__ cuda::PipelineState advance() {
    const cuda::PipelineState left = state;
    state.advance(count);
    return left;
  }
  __device__ __forceinline__ void release(cuda::PipelineState step) {
    if (!C::kFp8) shared.pipeline.consumer_release(step);
  }

 private:
  Shared& shared;
  cuda::PipelineState& state;
  const int count, warp;

  __device__ uint8_t* copied(int stage) const { return shared.bytes + stage * C::kStageBytes; }
  __device__ uint8_t* operands() const {
    if (!C::kFp8) return copied(state.stage);
    return copied(kStages) +
           (state.stage - (state.stage >= kWidenedStages) * kWidenedStages) * sizeof(Operands);
  }

  // Consumer warp w widens the rows of producer warp w. Eight neighbouring lanes take one chunk of eight
  // rows, so neither the loads nor the stores have bank conflicts.
  __device__ __forceinline__ void widen() const {
    constexpr int kGroups = C::kShareKeys / 8, kChunks = kGroups * C::kDim / 64;
    const unsigned row = threadIdx.x % 8, chunk = threadIdx.x % 32 / 8;
    const uint8_t* const from = copied(state.stage) + warp * C::kShareStride;
    uint8_t* const to = operands() + warp * 128 * C::kShareKeys;
    // The loads of a batch travel together. Heads of 256 have few registers to spare.
    constexpr int kBatch = C::kDim > 128 ? 2 : 2 * kChunks;
#pragma unroll
    for (int first = 0; first < 2 * kChunks; first += kBatch) {
      uint4 raw[kBatch];
#pragma unroll
      for (int i = first; i < first + kBatch; ++i) {
        const int is_v = i / kChunks, rows = i % kGroups * 8, panel = i % kChunks / kGroups;
        raw[i - first] =
            *reinterpret_cast<const uint4*>(from + (Share::offset(row, chunk) ^ panel % 2 * 64) +
                                            panel / 2 * 128 + rows * C::kDim + is_v * Share::kBytes);
      }
#pragma unroll
      for (int i = first; i < first + kBatch; ++i) {
        const int is_v = i / kChunks, rows = i % kGroups * 8, panel = i % kChunks / kGroups;
        const auto wide = [&](int odd) -> uint4& {
          return *reinterpret_cast<uint4*>(to + cuda::swizzled(row, 2 * chunk + odd) + 128 * rows +
                                           panel * C::Keys::kPanelBytes + is_v * sizeof(typename C::Keys));
        };
        const uint4& x = raw[i - first];
        wide(0) = cuda::widen_e4m3_to<C::kMath>(x.x, x.y), wide(1) = cuda::widen_e4m3_to<C::kMath>(x.z, x.w);
      }
    }
  }
};

}  // namespace fi::attention::decode_wgmma
