// What mla_wgmma's two producers have in common: the shared memory, and the range's segments.
#pragma once

#include "attention/common/paged_kv.cuh"
#include "attention/common/wgmma_softmax.cuh"
#include "attention/schedule/stream_k_cta.cuh"
#include "cuda/pipeline.cuh"
#include "cuda/wgmma.cuh"

namespace fi::attention::mla {

using cuda::kAtomBytes, cuda::SmemDescriptor;

constexpr int kRows = kWgmmaRows, kKeys = kWgmmaKeys, kStages = 2;
constexpr int kThreads = 4 * 128, kLookupWarp = kThreads / 32 - 1;
constexpr int kSoftmaxBarrier = 1, kRegistersBarrier = 2, kValuesBarrier = 3, kProducerBarrier = 4;
constexpr int kPanelBytes = 8 * kAtomBytes;  // 64 rows of 64 columns.

// Each has a byte for each group of 8 keys.
struct StepKeys {
  uint64_t present;   // Only if they are gathered: those that are neither holes nor past the request's end.
  uint64_t poisoned;  // Not 0 if the request has bad data.
};

// `kPacked` adds a buffer of packed rows, and gives the producer the registers of one of q's panels.
template <int kDim, bool kPacked>
class ProducerBase : public StreamKCta<kThreads, 4, WgmmaItems<kDim>, false, 1> {
  using Base = StreamKCta<kThreads, 4, WgmmaItems<kDim>, false, 1>;

 public:
  using Items = WgmmaItems<kDim>;
  static constexpr int kProducerRegisters = kPacked ? 56 : 40;
  // q's panels in registers, and in shared memory.
  static constexpr int kHeldPanels = lesser(kDim / 64 - 1, kPacked ? 4 : 5),
                       kSharedPanels = kDim / 64 + 1 - kHeldPanels;
  // A stage is 8 groups of 8 keys, and a group is one swizzle atom for each 64 columns.
  static constexpr int kValueDim = kDim, kGroupBytes = kDim / 64 * kAtomBytes,
                       kStageBytes = kKeys / 8 * kGroupBytes;

  struct Shared {
    uint8_t stages[kStages][kStageBytes];
    uint8_t rope[kStages][kPanelBytes];
    uint8_t q[kSharedPanels][kPanelBytes];
    typename Base::Shared base;
    cuda::Pipeline<kStages> kv;
    cuda::Mbarrier probs_full[kStages];
    float row_max[kStages][kRows], row_sum[kStages][kRows];  // They go with the probs.
    StepKeys steps[kStages];
    int last_segment;  // The number of the last one found that has keys.
    // Rows of 33 chunks, so that one chunk of eight rows covers all banks.
    alignas(16) uint8_t packed[kPacked ? kKeys : 1][PackedRow::kRopeAt];
  };

 protected:
  using Base::lane, Base::p, Base::plan, Base::t;

  __device__ ProducerBase(const Params& p, const Launch& l, Shared& shared)
      : Base(p, l, shared.base), shared(shared) {}

  Shared& shared;

  // The range's segments, as the lookup warp finds them, and then an empty one. It is never more than three
  // ahead.
  __device__ Segment& segment(unsigned n) const { return shared.base.stashes[n % 8]; }
  __device__ Tile tile_of(const Segment& s) const { return Tile::of(p, t, s, this->team_rank(blockIdx.x)); }

  // For the lookup warp: finds the segment after `number`, and starts its q on the way to L2.
  __device__ __forceinline__ void find_next_segment(int number) const {
    Segment next = segment(number);
    if (!plan.seek(p, t, next.next_position(t), next)) next.end_step = 0;
    const Segment& s = this->copy_for_warp(segment(number + 1), next);
    if (lane == 0 && !next.empty()) shared.last_segment = number + 1;
#pragma unroll 1
    for (int i = lane; !next.empty() && i < kRows; i += 32) QueryRow::of(p, s, tile_of(s), i).prefetch(p, s);
  }
};

}  // namespace fi::attention::mla
