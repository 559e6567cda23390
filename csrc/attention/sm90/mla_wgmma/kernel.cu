// MLA on wgmma, for calls with more than 32 query rows, which are bound by the tensor cores. stream_k_cta.cuh
// has a CTA's life, and consumer.cuh the products. Keys come by TMA (tma_producer.cuh) or, for sparse calls
// and small pages, are gathered row by row (gather_producer.cuh).
//
// Tile    64 query rows. More rows go to a team of CTAs.
// Stage   64 keys' 512 (or 256) latent columns, which serve as both K and V, and their 64 RoPE columns, which
//         the step's probs then replace.
//
//   Warps     Registers   Work
//   0 - 3     152         Hold five of q's nine panels. Form each step's scores, and turn them into probs.
//   4 - 11    160         Each warpgroup multiplies the probs by half of V, and has that epilogue.
//   12 - 15   40          The producer. To widen a packed cache, it takes the 16 registers of one panel more.
//
//   Barrier           Signals
//   kv.full           The stage has landed. After a segment's last, the next segment is known.
//   probs_full        The stage's probs and row_max are written, and row_sum too if it ends a segment.
//   kv.empty          Both warpgroups have multiplied the stage.
//   kSoftmaxBarrier   Warps 0 to 3 have all read the RoPE columns, or written q's panels.
//   kRegistersBarrier Warps 0 to 11 have their registers.
//
// Shared memory: 2 stages of 72 KB, 32 KB of q and 3 KB of state. A packed cache adds 8 KB of q and 33 KB of
// rows.
#include "attention/common/prefetch_slots.cuh"
#include "attention/sm90/mla_wgmma/consumer.cuh"
#include "attention/sm90/mla_wgmma/gather_producer.cuh"
#include "attention/sm90/mla_wgmma/tma_producer.cuh"

namespace fi::attention::mla {
namespace {

template <DType kType, class Producer>
class Cta : Consumer<kType, Producer> {
  using Base = Consumer<kType, Producer>;
  using Next = typename Producer::Next;
  using Producer::kGathers, Producer::kProducerRegisters;
  using Producer::l, Producer::p, Producer::segment, Producer::shared, Producer::warp;
  static constexpr int kInitial = 65536 / kThreads, kValueRegisters = 160;  // Registers.

 public:
  using Base::Base;

  __device__ __forceinline__ void operator()() {
    if (threadIdx.x == 64) {
      this->init_barriers();
      for (cuda::Mbarrier& barrier : shared.probs_full) barrier.init_for_warps(4);
      cuda::fence_proxy_async();
    }
    if (kGathers && warp >= 12) prefetch_slots(p, l, threadIdx.x % 128);
    // `run` only finds the first segment that has keys. The producer finds the others.
    const Segment first = this->run(8, [&](const Segment& s) {
      const bool holds = warp < 4 ? this->template confirm<true>([] {})
                                  : this->template confirm<false>([&] { this->look_ahead(s, s.first_step); });
      return !holds ? Next::kPlanAgain : s.empty() ? Next::kSegment : Next::kStop;
    });
    if (threadIdx.x == 0) segment(0) = first, shared.last_segment = 0;
    __syncthreads();
    cuda::pdl_launch_dependents();
    if (warp >= 12) {
      with_registers<kProducerRegisters, 128>(kProducerBarrier, [&] { this->produce(); });
    } else if (warp >= 4) {
      with_registers<kValueRegisters, 256>(kValuesBarrier, [&] { this->multiply_values(); });
    } else {
      constexpr int kRest = 4 * kInitial - 2 * kValueRegisters - kProducerRegisters;
      with_registers<kRest, 128>(kSoftmaxBarrier, [&] { this->compute_probs(); });
    }
    this->finish(segment(shared.last_segment), warp >= 4 && warp < 12, 0);
  }

 private:
  // For the `kCount` threads of a role. PTX wants a barrier between a warpgroup's two setmaxnreg.
  template <int kRegisters, int kCount, class Work>
  static __device__ __forceinline__ void with_registers(int barrier, Work work) {
    cuda::setmaxnreg<kInitial, kRegisters>();
    if (kRegisters > kInitial) cuda::named_barrier_arrive<kThreads>(kRegistersBarrier);
    work();
    // With an empty range, warps that gave registers up could otherwise take them back before the others have
    // had them, and those would wait for ever.
    kRegisters > kInitial ? cuda::named_barrier_sync<kCount>(barrier)
                          : cuda::named_barrier_sync<kThreads>(kRegistersBarrier);
    cuda::setmaxnreg<kRegisters, kInitial>();
  }
};

// Accepted spills: a few words, where a role's registers are all in use.
template <DType kType, class Producer>
__global__ void __launch_bounds__(kThreads, 1)
    mla_wgmma_kernel(const __grid_constant__ Params p, const __grid_constant__ Launch l,
                     const __grid_constant__ typename Producer::Maps maps) {
  extern __shared__ __align__(kAtomBytes) uint8_t memory[];
  Cta<kType, Producer>(p, l, maps, *reinterpret_cast<typename Producer::Shared*>(memory))();
}

template <DType kType, class Producer>
void launch(const Params& p, const Launch& l, Gpu gpu) {
  constexpr int kSharedBytes = sizeof(typename Producer::Shared);
  static_assert(kSharedBytes <= 227 << 10);
  cuda::launch<mla_wgmma_kernel<kType, Producer>>({l.blocks(), kThreads, kSharedBytes}, gpu, p, l,
                                                  Producer::Maps::of(p, l, gpu));
}

}  // namespace
}  // namespace fi::attention::mla

void fi::attention::launch_mla_wgmma(const Params& p, const Launch& l, Gpu gpu) {
  using namespace mla;
  if (p.cache_dtype == DType::u8)
    return launch<DType::bf16, GatherProducer<PackedRow::kValues, true>>(p, l, gpu);
  static_switch<DType::f16, DType::bf16>(p.dtype, [&]<DType kType> {
    static_switch<256, 512>(p.value_dim, [&]<int kDim> {
      (l.box_keys ? launch<kType, TmaProducer<kDim>> : launch<kType, GatherProducer<kDim, false>>)(p, l, gpu);
    });
  });
}
