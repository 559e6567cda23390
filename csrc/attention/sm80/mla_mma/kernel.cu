// MLA on cp.async and mma.sync, for compute capability 8.0 and up. It takes calls with up to 32 query rows,
// which are bound by memory and would leave most of a wgmma tile empty, and whatever TMA cannot load.
// stream_k_cta.cuh has a CTA's life, and mainloop.cuh the products.
//
// Tile    One or two M tiles of 16 query rows. More rows go to a team of CTAs.
// Stage   32 keys of 576 or 320 columns, which serve as both K and V: 36 KB at most.
//
//   Warps                     Role       Work
//   The first 4 per M tile    consumer   The mainloop and the epilogue of their M tile.
//   The last 4 (2 in a pair)  producer   Each looks up and copies its share of every stage's rows.
//
//   Barrier                  Signals
//   pipeline.full            Every producer's copies into the stage have landed, and `present` is set.
//   pipeline.empty           Every consumer has read the stage.
//   kFirstMTileBarrier + m   M tile m's warps have written, or read, their `Exchange`.
//
// Shared memory: two or three stages, 12 KB of `Exchange` per M tile and 6 to 10 KB of the plan's requests. A
// batch-invariant call adds up to 80 KB of running sums.
#include "attention/common/prefetch_slots.cuh"
#include "attention/sm80/mla_mma/mainloop.cuh"
#include "attention/sm80/mla_mma/producer.cuh"

namespace fi::attention::mla {
namespace {

template <class C>
class Cta : ProducerCta<C> {
  using Base = ProducerCta<C>;
  using Base::l, Base::lane, Base::p, Base::state, Base::t, Base::warp;
  static constexpr int kConsumerWarps = C::kConsumerWarps;

 public:
  struct Shared : Base::Shared {
    KvPipeline pipeline;
    uint32_t present[kMaxStages];  // In a sparse call, the stage's keys that are no holes.
    Exchange<C::kPacked> exchanges[C::kMTiles];
  };

  __device__ Cta(const Params& p, const Launch& l, Shared& shared, uint8_t* stages)
      : Base(p, l, shared), shared(shared), stages(stages) {}

  __device__ __forceinline__ void operator()() {
    if (threadIdx.x == 64)
      shared.pipeline.init(p.sparse ? C::kProducerWarps : 0, 32 * C::kProducerWarps, kConsumerWarps,
                           l.stages);
    if (threadIdx.x >= C::kThreads - 128) prefetch_slots(p, l, C::kThreads - 1 - threadIdx.x);
    const Segment last = this->run(kConsumerWarps, [&](Segment& s) {
      const bool holds =
          warp < kConsumerWarps ? consume(s) : this->produce(s, shared.pipeline, stages, shared.present);
      return holds ? Base::Next::kSegment : Base::Next::kPlanAgain;
    });
    this->finish(last, warp < kConsumerWarps, 32 * kConsumerWarps);
  }

 private:
  Shared& shared;
  uint8_t* const stages;

  __device__ __forceinline__ bool consume(Segment& s) {
    const int m_tile = C::kMTiles == 1 ? 0 : warp >> 2, in_m_tile = warp & 3;
    auto& exchange = shared.exchanges[m_tile];
    const Tile tile = Tile::of(p, t, s, this->team_rank(blockIdx.x));
    Mainloop<C> mainloop(p, exchange, m_tile, in_m_tile, s, tile);
    const Split split = split_of(t, s);
    if (!this->template confirm<true>([&] { mainloop.load_q(); })) return false;
    if (s.empty()) return true;

    if (in_m_tile == 0 && lane < kMmaRows)
      exchange.rows[lane] = OutputRow::of(p, s, QueryRow::of(p, s, tile, kMmaRows * m_tile + lane));
    mainloop.prepare_q();
    const Segment& stashed = this->stash(s);
    const int steps = this->steps_per_epilogue(s), end_step = s.end_step;
#pragma unroll 1
    for (int step = s.first_step;; mainloop.reset()) {
      const auto epilogue = this->epilogue_of(stashed, split, step);
#pragma unroll 1
      for (const int stop = lesser(step + steps, end_step); step < stop; ++step) {
        shared.pipeline.consumer_wait(state);
        if (const uint32_t present = p.sparse ? cuda::uniform(shared.present[state.stage]) : ~0u)
          mainloop.step(stages + state.stage * C::Stage::kBytes, step * kMmaKeys, present);
        shared.pipeline.consumer_release(state);
        state.advance(l.stages);
      }
      mainloop.share_statistics();
      this->finish_items(epilogue, [&](auto finish) { mainloop.each_item(finish); });
      if (epilogue.sums() && step == end_step) {
#pragma unroll 1
        for (int i = 0; i < 2 * C::Items::kPerThread; ++i) {
          if (const OutputRow to = mainloop.output_row(i % 2); to.out)
            this->flush_running_sum(split, mainloop.item(i % 2, i / 2), to);
        }
      }
      mainloop.sync();
      if (!C::kInvariant || step == end_step) break;
    }
    s = stashed;
    return true;
  }
};

// Accepted spills: up to 64 bytes over an FP8 cache with 512 value columns, where two CTAs on an SM, or two M
// tiles, leave a thread 168 registers.
template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kPaired ? 2 : 1)
    mla_mma_kernel(const __grid_constant__ Params p, const __grid_constant__ Launch l) {
  __shared__ typename Cta<C>::Shared shared;
  extern __shared__ __align__(128) uint8_t stages[];
  static_assert(C::kMTiles > 1 || sizeof(shared) <= kMaxStaticSharedBytes);
  Cta<C>(p, l, shared, stages)();
}

template <class C>
void launch(const Params& p, const Launch& l, Gpu gpu) {
  cuda::launch<mla_mma_kernel<C>>({l.blocks(), C::kThreads, l.shared_bytes}, gpu, p, l);
}

template <DType kCache, int kDim>
void launch_tiles(const Params& p, const Launch& l, Gpu gpu) {
  if (p.batch_invariant) return launch<Config<kCache, kDim, 16, true>>(p, l, gpu);
  if (l.pairs_up) return launch<Config<kCache, kDim, 16, false, size_of(kCache) == 1>>(p, l, gpu);
  if (l.tiling.rows_log2 == 4) return launch<Config<kCache, kDim, 16, false>>(p, l, gpu);
  launch<Config<kCache, kDim, 32, false>>(p, l, gpu);
}

}  // namespace
}  // namespace fi::attention::mla

void fi::attention::launch_mla_mma(const Params& p, const Launch& l, Gpu gpu) {
  if (p.cache_dtype == DType::u8) return mla::launch_tiles<DType::u8, PackedRow::kValues>(p, l, gpu);
  static_switch<DType::f16, DType::bf16, DType::e4m3>(p.cache_dtype, [&]<DType kCache> {
    static_switch<256, 512>(mla::padded_value_dim(p),
                            [&]<int kDim> { mla::launch_tiles<kCache, kDim>(p, l, gpu); });
  });
}
