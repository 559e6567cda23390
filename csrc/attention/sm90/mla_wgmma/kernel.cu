// MLA on TMA and wgmma, for calls with more than 32 query rows, which are bound by the tensor cores.
// stream_k_cta.cuh has a CTA's life.
//
// Tile    64 query rows. More rows go to a team of CTAs.
// Stage   64 keys' 512 (or 256) latent columns, which serve as both K and V. Their 64 RoPE columns have two
//         buffers of their own, where the step's probs then replace them.
//
//   Warps    Registers   Work
//   0 - 3    184         Hold most of q. Form each step's scores, and turn them into probs.
//   4 - 11   160         Each warpgroup multiplies the probs by half of V's columns, and has their epilogue.
//   11                   Also the producer: it refills a stage as soon as both warpgroups have released it.
//
//   Barrier           Signals
//   kv.full           The stage's latent columns have landed. After a segment's last, the next is known.
//   rope_full         A RoPE buffer has landed. It is refilled with the stage whose probs it held.
//   probs_full        The stage's probs and row_max are written, and row_sum too if it ends a segment.
//   kv.empty          Both warpgroups have multiplied the stage.
//   kSoftmaxBarrier   Warps 0 to 3 have all read the RoPE buffer, or written q's panels.
//   kRegistersBarrier Warps 0 to 3 have their 184 registers.
//
// Shared memory: 3 stages of 64 KB, 2 RoPE buffers of 8 KB, 16 KB for q's last 128 columns and 3 KB else.
// That is all there is, which is why the rest of q is in registers.
#include "attention/common/paged_kv.cuh"

#include "attention/common/wgmma_softmax.cuh"
#include "attention/schedule/stream_k_cta.cuh"
#include "cuda/pipeline.cuh"
#include "cuda/tma.cuh"
#include "cuda/wgmma.cuh"

namespace fi::attention::mla {
namespace {

using cuda::kAtomBytes, cuda::SmemDescriptor;

constexpr int kThreads = 3 * 128, kRows = kWgmmaRows, kKeys = kWgmmaKeys, kStages = 3, kRopeStages = 2;
constexpr int kProducerWarp = kThreads / 32 - 1, kSoftmaxBarrier = 1, kRegistersBarrier = 2;
constexpr int kPanelBytes = 8 * kAtomBytes;  // 64 rows of 64 columns.

struct TensorMaps {
  CUtensorMap latent, rope;
};

template <DType kType, int kValueDim>
class Cta : StreamKCta<kThreads, 4, WgmmaItems<kValueDim>, false, 1> {
  using Items = WgmmaItems<kValueDim>;
  using Base = StreamKCta<kThreads, 4, Items, false, 1>;
  using RowSoftmax = WgmmaSoftmax<kType>;
  using PerRow = typename RowSoftmax::PerRow;
  using Base::l, Base::lane, Base::p, Base::plan, Base::t, Base::warp;

  // A stage is 8 groups of 8 keys, and a group is one swizzle atom for each 64 columns.
  static constexpr int kGroupBytes = kValueDim / 64 * kAtomBytes, kStageBytes = kKeys / 8 * kGroupBytes;
  // q's slices of 16 columns in registers. The last eight are in shared memory.
  static constexpr int kHeldSlices = (kValueDim + kRopeDim) / 16 - 8;

 public:
  struct Shared {
    uint8_t stages[kStages][kStageBytes];
    uint8_t rope[kRopeStages][kPanelBytes];
    uint8_t q[2][kPanelBytes];
    typename Base::Shared base;
    cuda::Pipeline<kStages> kv;
    cuda::Mbarrier probs_full[kStages], rope_full[kRopeStages];
    float row_max[kRopeStages][kRows], row_sum[kRopeStages][kRows];  // They go with the probs.
    bool poisoned[kStages];                                          // The stage's request has bad data.
    // The producer's state, which its registers have no room for.
    int load_segment, load_step;  // The next step to be copied.
    int2 rope_boxes[kKeys / 8];   // Those of the last stage copied. Its RoPE columns follow one stage later.
    bool rope_pending;
  };

  __device__ Cta(const Params& p, const Launch& l, const TensorMaps& maps, Shared& shared)
      : Base(p, l, shared.base), maps(maps), shared(shared) {}

  __device__ __forceinline__ void operator()() {
    if (threadIdx.x == 64) {
      cuda::prefetch_tensor_map(maps.latent), cuda::prefetch_tensor_map(maps.rope);
      shared.kv.init(0, 1, 8);
      for (cuda::Mbarrier& barrier : shared.rope_full) barrier.init(1);
      for (cuda::Mbarrier& barrier : shared.probs_full) barrier.init_for_warps(4);
      cuda::fence_proxy_async();
    }
    // `run` only finds the first segment that has keys. The producer finds the others.
    PageWindow pages;
    const Segment first = this->run(8, [&](const Segment& s) {
      const bool holds = warp < 4
                             ? this->template confirm<true>([] {})
                             : this->template confirm<false>([&] { pages = look_up_pages(s, s.first_step); });
      return !holds ? Base::Next::kPlanAgain : s.empty() ? Base::Next::kSegment : Base::Next::kStop;
    });
    if (threadIdx.x == 0)
      segment(0) = first, shared.load_segment = 0, shared.load_step = first.first_step,
      shared.rope_pending = false;
    __syncthreads();
    cuda::pdl_launch_dependents();
    int segments;
    if (warp >= 4) {
      cuda::setmaxnreg<168, 160>();
      segments = multiply_values(pages);
      // With an empty range, these warps could otherwise take their registers back before warps 0 to 3 have
      // had them, and those would wait for ever.
      cuda::named_barrier_sync<kThreads>(kRegistersBarrier);
      cuda::setmaxnreg<160, 168>();
    } else {
      cuda::setmaxnreg<168, 184>();
      cuda::named_barrier_arrive<kThreads>(kRegistersBarrier);
      segments = compute_probs();
      cuda::named_barrier_sync<128>(kSoftmaxBarrier);  // PTX wants one between a warpgroup's two setmaxnreg.
      cuda::setmaxnreg<184, 168>();
    }
    this->finish(segment(greater(segments - 1, 0)), warp >= 4, 0);
  }

 private:
  const TensorMaps& maps;
  Shared& shared;

  // The range's segments, as the producer finds them, and then an empty one. It is never more than four
  // ahead.
  __device__ Segment& segment(unsigned n) const { return shared.base.stashes[n % 8]; }
  __device__ int steps_of(unsigned n) const {
    return cuda::uniform(segment(n).end_step - segment(n).first_step);
  }

  // A warp reduction leaves its result in a uniform register, where wgmma needs its descriptors.
  static __device__ SmemDescriptor descriptor(const void* matrix, int row_stride, int column_stride = 16) {
    SmemDescriptor d = SmemDescriptor::at(0, row_stride, column_stride);
    d.low = __reduce_or_sync(cuda::kAllLanes, cuda::smem_address(matrix) >> 4) +
            (uint32_t(column_stride >> 4) << 16);
    return d;
  }
  __device__ int row(int h) const { return warp % 4 * 16 + 8 * h + lane / 4; }
  __device__ Tile tile_of(const Segment& s) const { return Tile::of(p, t, s, this->team_rank(blockIdx.x)); }

  // Warps 0 to 3. Returns the number of segments.
  __device__ __forceinline__ int compute_probs() {
    cuda::PipelineState state, rope_state;
    int n = 0;
#pragma unroll 1
    for (; steps_of(n) > 0; ++n) {
      const Segment& s = segment(n);
      uint4 q[kHeldSlices];
      load_q(s, q);
      const int end = cuda::uniform(s.end_step) * kKeys,
                last_unmasked = cuda::uniform(s.request.length - s.request.q_len) - kKeys;
      const float scale = score_scale(p, p.k_scale[0]);
      RowSoftmax softmax;
      int previous = -1;  // The stage whose probs are written but not yet signalled.
      // The shuffle keeps the compiler from working this out afresh in every step.
      const int stored_row = __shfl_sync(cuda::kAllLanes, lane % 4 < 2 ? row(lane % 4) : -1, lane);
#pragma unroll 1
      for (int key = cuda::uniform(s.first_step) * kKeys; voted(key < end); key += kKeys) {
        const uint32_t rope = cuda::smem_address(shared.rope[rope_state.stage]);
        const auto keys = descriptor(shared.stages[state.stage], kGroupBytes);

        float scores[kKeys / 2];
        shared.kv.consumer_wait(state);
        cuda::wgmma_fence();
#pragma unroll
        for (int i = 0; i < kHeldSlices; ++i)
          cuda::wgmma<kType, false>(scores, q[i], keys + (i / 4 * kAtomBytes + i % 4 * 32), i > 0);
        cuda::wgmma_commit();
        cuda::fence_proxy_async();  // For the previous stage's probs.
        const auto q_last = descriptor(shared.q[0], kAtomBytes);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          cuda::wgmma<kType, false>(scores, q_last + 32 * i, keys + (kGroupBytes - kAtomBytes + 32 * i),
                                    true);
        shared.rope_full[rope_state.stage].wait(rope_state.phase);
        const auto q_rope = descriptor(shared.q[1], kAtomBytes),
                   rope_keys = descriptor(shared.rope[rope_state.stage], kAtomBytes);
        cuda::wgmma_fence();
#pragma unroll
        for (int i = 0; i < 4; ++i)
          cuda::wgmma<kType, false>(scores, q_rope + 32 * i, rope_keys + 32 * i, true);
        cuda::wgmma_commit();
        // Signalling the previous stage only now makes its product with V run during this one's softmax.
        cuda::wgmma_wait<1>();
        if (voted(previous >= 0)) shared.probs_full[previous].arrive_after_warp();
        if (shared.poisoned[state.stage]) softmax.row_sum = {NAN, NAN};
        cuda::wgmma_wait<0>();
        cuda::fence_operand(scores);

        cuda::named_barrier_sync<128>(kSoftmaxBarrier);
        const uint32_t own = rope + (2 * warp + lane / 8 % 2) * kAtomBytes + cuda::swizzled(lane, lane / 16);
        const auto store = [&](int slice, uint4 probs) { cuda::stmatrix(own ^ 32 * slice, probs); };
        // A segment's first step has no row_max to try.
        const bool plain = voted(previous >= 0 && key <= last_unmasked && scale > 0);
        if (__builtin_expect(!plain || !softmax.try_without_max(scores, {scale, scale}, store), 0)) {
          const PerRow rest = RowSoftmax::template prescale<false>(p, {scale, scale}, scores);
          if (voted(key > last_unmasked)) mask_last_step(s, key, state.stage, scores);
          softmax.online_softmax(scores, [](PerRow) {}, rest);  // The other warps compare row_max.
#pragma unroll
          for (int i = 0; i < kKeys / 16; ++i) store(i, RowSoftmax::operand(scores, i));
        }
        if (stored_row >= 0)
          shared.row_max[rope_state.stage][stored_row] =
              stored_row & 8 ? softmax.row_max[1] : softmax.row_max[0];
        previous = state.stage;
        state.advance(kStages), rope_state.advance(kRopeStages);
      }
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const float row_sum = softmax.total_row_sum(h);
        if (lane % 4 == 0) shared.row_sum[rope_state.stage ^ 1][row(h)] = row_sum;
      }
      cuda::fence_proxy_async();
      shared.probs_full[previous].arrive_after_warp();
    }
    return n;
  }

  // Each warp reads its 16 rows in whole lines. The RoPE columns go straight to the second panel. The others
  // pass through the first, 64 at a time, to get the A operand's layout, and the last 64 stay there.
  __device__ __forceinline__ void load_q(const Segment& s, uint4 (&q)[kHeldSlices]) const {
    constexpr int kHeldPanels = kHeldSlices / 4;
    const auto place = [&](unsigned in_warp, unsigned chunk) {
      return shared.q[0] + (2 * warp + in_warp / 8) * kAtomBytes + cuda::swizzled(in_warp, chunk);
    };
    uint4 last[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const QueryRow query = QueryRow::of(p, s, tile_of(s), 16 * warp + 4 * i + lane / 8);
      // A row that only pads the tile may hold anything.
      const uint4* const from =
          reinterpret_cast<const uint4*>(query.exists ? query.in(p.q, s) : p.q.data) + lane % 8;
      const uint4* const rope =
          p.q_pe.data ? reinterpret_cast<const uint4*>(query.in(p.q_pe, s)) + lane % 8 : from + kValueDim / 8;
      cuda::cp_async(cuda::smem_address(place(4 * i + lane / 8, lane % 8)) + kPanelBytes, rope,
                     !query.exists);
#pragma unroll
      for (int panel = 0; panel <= kHeldPanels; ++panel)
        (panel < kHeldPanels ? q[4 * panel + i] : last[i]) = __ldcg(from + 8 * panel);
    }
#pragma unroll
    for (int panel = 0; panel <= kHeldPanels; ++panel) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i)
        *reinterpret_cast<uint4*>(place(4 * i + lane / 8, lane % 8)) =
            panel < kHeldPanels ? q[4 * panel + i] : last[i];
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4 && panel < kHeldPanels; ++i)
        q[4 * panel + i] = cuda::ldmatrix<false>(cuda::smem_address(place(lane % 16, 2 * i + lane / 16)));
    }
    cuda::cp_async_wait_all();
    cuda::fence_proxy_async();
    cuda::named_barrier_sync<128>(kSoftmaxBarrier);
  }

  // For a request's last steps. Also zeroes V's rows past its length, which may be NaN.
  __device__ __forceinline__ void mask_last_step(const Segment& s, int key, int stage,
                                                 float (&scores)[kKeys / 2]) const {
    const auto visible = [&](int h) {
      return visible_keys(p, s.request, QueryRow::of(p, s, tile_of(s), row(h)).token);
    };
    RowSoftmax::mask(scores, {visible(0), visible(1)}, key + WgmmaLayout::first_key());
    constexpr unsigned kRowChunks = kValueDim / 8;
#pragma unroll 1
    for (unsigned i = greater(s.request.length - key, 0) * kRowChunks + threadIdx.x; i < kKeys * kRowChunks;
         i += 128) {
      const unsigned r = i / kRowChunks, chunk = i % kRowChunks;
      *reinterpret_cast<uint4*>(shared.stages[stage] + r / 8 * kGroupBytes + chunk / 8 * kAtomBytes +
                                r % 8 * 128 + chunk % 8 * 16) = {};
    }
  }

  // Warps 4 to 11. Returns the number of segments.
  __device__ __forceinline__ int multiply_values(PageWindow pages) {
    const int half = warp / 4 - 1;
    unsigned step = 0;
    int n = 0;
#pragma unroll 1
    for (; steps_of(n) > 0; ++n) {
      float acc_o[kValueDim / 4] = {};
      PerRow row_max = RowSoftmax::all(kNoScore), row_sum;
      const auto of_rows = [&](const float* all) { return PerRow{all[row(0)], all[row(1)]}; };
#pragma unroll 1
      for (int steps = steps_of(n); steps > 0; --steps, ++step) {
#pragma unroll 1
        for (unsigned next = step ? step + kStages - 1 : 0; warp == kProducerWarp && next < step + kStages;
             ++next)
          produce(next, pages);
        const cuda::PipelineState state = typename cuda::Pipeline<kStages>::Use(step);
        shared.probs_full[state.stage].wait(state.phase);
        const PerRow moved = of_rows(shared.row_max[step % kRopeStages]);
        if (__any_sync(cuda::kAllLanes, moved[0] != row_max[0] || moved[1] != row_max[1])) {
          RowSoftmax::rescale(
              acc_o, {cuda::exp2_fast(row_max[0] - moved[0]), cuda::exp2_fast(row_max[1] - moved[1])});
          row_max = moved;
        }
        const auto probs = descriptor(shared.rope[step % kRopeStages], kAtomBytes);
        const auto values =
            descriptor(shared.stages[state.stage] + half * kGroupBytes / 2, kGroupBytes, kAtomBytes);
        cuda::fence_operand(acc_o);
        cuda::wgmma_fence();
#pragma unroll
        for (int i = 0; i < kKeys / 16; ++i)
          cuda::wgmma<kType, true>(acc_o, probs + 32 * i, values + 2 * i * kGroupBytes, true);
        cuda::wgmma_commit();
        if (steps == 1) row_sum = of_rows(shared.row_sum[step % kRopeStages]);
        cuda::wgmma_wait<0>();
        cuda::fence_operand(acc_o);
        shared.kv.consumer_release(state);
      }
      const Segment& s = segment(n);
      const auto e = this->epilogue_of(s, split_of(t, s), s.first_step);
      Items::epilogue(
          kType, acc_o, l.counters, cuda::uniform(e.action == e.kWrite ? -1 : e.slot), [&](int h) {
            return typename Items::Target{OutputRow::of(p, s, QueryRow::of(p, s, tile_of(s), row(h))),
                                          h ? row_max[1] : row_max[0],
                                          h ? row_sum[1] : row_sum[0],
                                          half * kValueDim / 2,
                                          kValueDim / 2,
                                          (2 * row(h) + half) * Items::kPerRow / 2};
          });
    }
    return n;
  }

  __device__ __forceinline__ PageWindow look_up_pages(const Segment& s, int step) const {
    return PageWindow::load(p, table_row(p, s.index), s.empty() ? 0 : pages_in_use(p, s.request),
                            step * kKeys);
  }

  // Copies the latent columns of the range's step `n`, and the RoPE columns of the step before, whose buffer
  // has just become free too. Lane i copies box i. A box on page -1 is outside the tensor, and lands as
  // zeros.
  __device__ __forceinline__ void produce(unsigned n, PageWindow& pages) const {
    const int stage = n % kStages, rope_stage = (n - 1) % kRopeStages, offset = lane * l.box_keys;
    shared.kv.producer_acquire(n);
    if (shared.rope_pending) {
      if (lane == 0) cuda::arrive_expect_tx(shared.rope_full[rope_stage], kPanelBytes);
      __syncwarp();
      if (offset < kKeys) {
        const int2 box = shared.rope_boxes[lane];
        cuda::tma_load_5d(cuda::smem_address(shared.rope[rope_stage]) + offset / 8 * kAtomBytes, maps.rope,
                          {0, 0, box.x, box.y}, shared.rope_full[rope_stage], l.policy);
      }
    }
    int number = shared.load_segment, step = shared.load_step;
    const Segment& s = segment(number);
    const bool more = !s.empty(), ends = ++step == s.end_step;
    __syncwarp();
    if (lane == 0) shared.rope_pending = more;
    __syncwarp();
    if (!more) return;

    const int key = (step - 1) * kKeys + offset;
    const KvSlot slot = pages.find(p, 0, key);
    const bool wanted = offset < kKeys && key < s.request.length && tile_of(s).exists;
    const bool poisoned =
        __any_sync(cuda::kAllLanes, wanted && !slot.exists(p)) || s.request.fault != Fault::none;
    if (offset < kKeys) {
      const int2 box =
          shared.rope_boxes[lane] = {int(slot.token / 8), wanted && slot.exists(p) ? int(slot.page) : -1};
      cuda::tma_load_5d(cuda::smem_address(shared.stages[stage]) + offset / 8 * kGroupBytes, maps.latent,
                        {0, 0, box.x, box.y}, shared.kv.full[stage], l.policy);
      cuda::tma_prefetch_5d(maps.rope, {0, 0, box.x, box.y});
    }
    if (ends) {
      Segment next = s;
      if (!plan.seek(p, t, s.next_position(t), next)) next.end_step = 0;
      this->copy_for_warp(segment(++number), next);
      step = next.first_step;
#pragma unroll 1
      for (int i = lane; !next.empty() && i < kRows; i += 32)
        QueryRow::of(p, segment(number), tile_of(segment(number)), i).prefetch(p, segment(number));
    }
    if (lane == 0) {
      shared.poisoned[stage] = poisoned, shared.load_segment = number, shared.load_step = step;
      cuda::arrive_expect_tx(shared.kv.full[stage], kStageBytes);
    }
    __syncwarp();
    if (ends || p.page_size.quotient((step + 1) * kKeys - 1) >= pages.first_entry + 32)
      pages = look_up_pages(segment(number), step);
  }
};

// Accepted spills: acc_o takes 128 of a warp's 160 registers, so its counters, and the producer's, go to the
// stack.
template <DType kType, int kValueDim>
__global__ void __launch_bounds__(kThreads, 1)
    mla_wgmma_kernel(const __grid_constant__ Params p, const __grid_constant__ Launch l,
                     const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(kAtomBytes) uint8_t memory[];
  using Self = Cta<kType, kValueDim>;

  Self(p, l, maps, *reinterpret_cast<typename Self::Shared*>(memory))();
}

}  // namespace
}  // namespace fi::attention::mla

void fi::attention::launch_mla_wgmma(const Params& p, const Launch& l, Gpu gpu) {
  using namespace mla;
  // The axes are a swizzle atom's columns and rows, the atoms of a group of 8 keys, a page's groups, and the
  // pages.
  const auto map = [&](int first, int columns) {
    return cuda::tensor_map(p.k.data + 2 * first,
                            {{64, 0, 64},
                             {8, p.k.token_stride, 8},
                             {columns / 64, 128, columns / 64},
                             {p.page_size.value / 8, 8 * p.k.token_stride, l.box_keys / 8},
                             {p.pages, p.k.page_stride, 1}},
                            gpu);
  };
  const TensorMaps maps{map(0, p.value_dim), map(p.value_dim, kRopeDim)};
  static_switch<DType::f16, DType::bf16>(p.dtype, [&]<DType kType> {
    static_switch<256, 512>(p.value_dim, [&]<int kDim> {
      constexpr int kSharedBytes = sizeof(typename Cta<kType, kDim>::Shared);
      static_assert(kSharedBytes <= 227 << 10);
      cuda::launch<mla_wgmma_kernel<kType, kDim>>({l.blocks(), kThreads, kSharedBytes}, gpu, p, l, maps);
    });
  });
}
