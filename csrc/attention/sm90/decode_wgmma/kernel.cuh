// The kernel for drafts and short chunks: more query rows per KV head than mma.sync keeps up with, but few
// enough that the cache's bytes, the start-up and the balance decide. It has decode's schedule and producers
// (stream_k_cta.cuh, sm80/producer.cuh), and multiplies with wgmma (mainloop.cuh).
//
// Tile    64 query rows, heads of 64, 128 or 256. A unit has one tile for each CTA of a team.
// Stage   128, 64 or 32 keys of K and V: 32 KB, or 16 KB of FP8.
//
//   Warps   Role       Work
//   0 - 3   consumer   One warpgroup runs the mainloop, and widens FP8 to fp16 one step ahead.
//   4 - 7   producer   Each looks up and copies a quarter of every stage's keys.
//
//   Barrier           Signals
//   pipeline.full     The stage's copies have landed.
//   pipeline.empty    Every consumer warp has multiplied the stage, or widened its part.
//   kWidenedBarrier   Every consumer warp has widened its part of a step.
//
// Shared memory: 192 KB of stages, of which widened FP8 takes half, and 8 KB else.
//
// It takes no soft cap, whose code would make the mainloop spill.
#pragma once

#include "attention/sm90/decode_wgmma/mainloop.cuh"

namespace fi::attention::decode_wgmma {

template <class C>
class Cta : CpAsyncCta<C> {
  using Base = CpAsyncCta<C>;
  using Base::l, Base::lane, Base::p, Base::state, Base::t, Base::warp;
  static constexpr int kConsumerWarps = C::kConsumerWarps;

 public:
  struct Shared {
    typename Stages<C>::Shared stages;
    typename Base::Shared base;
  };

  __device__ Cta(const Params& p, const Launch& l, Shared& shared)
      : Base(p, l, shared.base), shared(shared) {}

  __device__ __forceinline__ void operator()() {
    const bool consumes = warp < kConsumerWarps;
    if (warp == 2 && cuda::elect_one())
      shared.stages.pipeline.init(0, 32 * kProducerWarps, kConsumerWarps, l.stages);
    const Segment last = this->run(kConsumerWarps, [&](Segment& s) {
      return (consumes ? consume(s) : produce(s)) ? Base::Next::kSegment : Base::Next::kPlanAgain;
    });
    this->finish(last, consumes, 32 * kConsumerWarps);
  }

 private:
  Shared& shared;

  __device__ Tile tile_of(const Segment& s) const { return Tile::of(p, t, s, this->team_rank(blockIdx.x)); }

  __device__ __forceinline__ bool produce(const Segment& s) {
    const int share = warp - kConsumerWarps;
    // With small pages, a warp looks only a step ahead in the table. That hides L2's latency, not memory's.
    const int entry = p.page_size.quotient(this->first_key(s, s.first_step)) + 16 * (32 * share + lane);
    if (entry < p.page_size.quotient(lesser(this->first_key(s, s.end_step), s.request.length)))
      cuda::prefetch_l2(table_row(p, s.index).data + entry * p.table.stride);
    return Base::produce(s, shared.stages.pipeline, this->team_rank(blockIdx.x), share * C::kShareKeys,
                         shared.stages.bytes + share * C::kShareStride, C::kStageBytes);
  }

  __device__ __forceinline__ bool consume(Segment& s) {
    const Tile tile = tile_of(s);
    Mainloop<C> mainloop(p, s, tile, warp);
    if (!this->template confirm<true>([&] { mainloop.load_q(tile); })) return false;
    if (voted(s.empty())) return true;

    const Segment& stashed = this->stash(s);
    mainloop.prepare_q();
    mainloop.run({shared.stages, state, l.stages, warp}, cuda::uniform(this->first_key(s, s.first_step)),
                 cuda::uniform(this->first_key(s, s.end_step - 1)));
    s = stashed;
    const Split split = split_of(t, s);
    mainloop.epilogue(s, tile_of(s), l.counters,
                      cuda::uniform(split == kUnsplit ? -1 : this->epilogue_of(s, split, 0).slot));
    return true;
  }
};

// Accepted spills: with heads of 256, acc_o and q take three quarters of the registers.
template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    decode_wgmma_kernel(const __grid_constant__ Params p, const __grid_constant__ Launch l) {
  extern __shared__ __align__(cuda::kAtomBytes) uint8_t memory[];
  Cta<C>(p, l, *reinterpret_cast<typename Cta<C>::Shared*>(memory))();
}

}  // namespace fi::attention::decode_wgmma

template <fi::DType kCache>
void fi::attention::launch_decode_wgmma(const Params& p, const Launch& l, Gpu gpu) {
  using namespace decode_wgmma;
  static_switch<64, 128, 256>(decode::padded_dim(p), [&]<int kDim> {
    using C = Config<kCache, kDim>;
    constexpr int kSharedBytes = sizeof(typename Cta<C>::Shared);
    static_assert(kSharedBytes <= 227 << 10);
    cuda::launch<decode_wgmma_kernel<C>>({l.blocks(), C::kThreads, kSharedBytes}, gpu, p, l);
  });
}
