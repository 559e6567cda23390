// The prefill kernel's tiles and barriers in shared memory. kernel.cuh has the overview.
#pragma once

#include "attention/combine/residency.cuh"
#include "attention/host/choose.h"
#include "attention/schedule/work_tiles.h"
#include "attention/sm90/panels.cuh"
#include "cuda/pipeline.cuh"
#include "cuda/tma.cuh"

namespace fi::attention::prefill {

constexpr int kProducerWarps = 4;

// See `needs_general_kernel` for `kGeneralCopies`.
template <DType kDataType, int kPaddedKeyDim, bool kGeneralCopies, int kTileRows = prefill::kRows>
struct Config {
  static constexpr bool kGeneral = kGeneralCopies;
  static constexpr DType kType = kDataType;
  static constexpr int kRows = kTileRows, kConsumerWarps = kRows / 16,
                       kThreads = 32 * (kConsumerWarps + kProducerWarps);
  static constexpr bool kTall = kRows == kTallRows;
  // Registers per thread: at the launch, and then of each role.
  static constexpr int kRegisters = kTall ? 128 : 168, kConsumerRegisters = kTall ? 160 : 232,
                       kProducerRegisters = kTall ? 32 : 40;
  static constexpr int kKeyDim = kPaddedKeyDim, kValueDim = tile_value_dim(kKeyDim),
                       kKeys = step_keys(kKeyDim);
  static constexpr int kStages = kKeyDim == 64 ? 4 : kKeyDim == 128 ? 3 : 2;  // Of K, and of V.
  static constexpr bool kQInRegisters = q_in_registers(kKeyDim) && !kTall;
  static constexpr bool kTakesFp8 = kGeneral && (kType == DType::f16 || !kQInRegisters);
  // With such small heads the exponentials set the pace, so they start as soon as the scores are there,
  // during the warpgroup's own product with V. That takes a second set of probs, for which larger heads have
  // no room. A third warpgroup keeps the exponentials going without it.
  static constexpr bool kOverlapsSoftmax = kKeyDim == 64 && !kTall;
  using Queries = Panels<kRows, kKeyDim>;
  using Keys = Panels<kKeys, kKeyDim>;
  using Values = Panels<kKeys, kValueDim>;
};

// Work tiles on their way from the scheduler.
struct WorkQueue : cuda::Pipeline<4> {
  static constexpr int kStages = 4;
  WorkTile tiles[kStages];

  __device__ WorkTile& operator[](unsigned n) { return tiles[n % kStages]; }
  // Null at the end.
  __device__ const WorkTile* await(unsigned n) {
    consumer_wait(n);
    return cuda::uniform((*this)[n].segment.index) < 0 ? nullptr : &(*this)[n];
  }
};

template <class C>
struct Shared {
  typename C::Queries q;
  typename C::Keys k[C::kStages];
  typename C::Values v[C::kStages];
  WorkQueue work, combines;

  cuda::Pipeline<1> q_pipeline;
  cuda::Pipeline<C::kStages> k_pipeline, v_pipeline;
  cuda::Pipeline<WorkQueue::kStages> page_checks;
  cuda::Mbarrier work_wanted, landed[2][2];
  ResidencyCheck residency;

  // For one thread of each producer warp.
  __device__ void init(int warp) {
    constexpr int kConsumerWarps = C::kConsumerWarps;
    if (warp == 0) work.init(1, 0, kConsumerWarps + kProducerWarps - 1), work_wanted.init(1);
    if (warp == 1) q_pipeline.init(1, 0, kConsumerWarps), k_pipeline.init(1, 0, kConsumerWarps);
    if (warp == 2) v_pipeline.init(1, 0, kConsumerWarps);
    for (int i = 0; warp % 2 == 0 && i < 2; ++i) landed[warp / 2][i].init_for_warps(1);
    if (warp == 3) page_checks.init(1, 0, 1), residency.init(), combines.init(1, 0, kConsumerWarps);
    cuda::fence_proxy_async();
  }
};

struct TensorMaps {
  CUtensorMap k, v;
};

}  // namespace fi::attention::prefill
