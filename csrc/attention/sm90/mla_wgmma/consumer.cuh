// The two mainloops of mla_wgmma: scores and softmax in warps 0 to 3, and the product with V in warps 4
// to 11.
#pragma once

#include "attention/sm90/mla_wgmma/producer.cuh"

namespace fi::attention::mla {

template <DType kType, class Producer>
class Consumer : public Producer {
  using Base = Producer;
  using Items = typename Base::Items;
  using RowSoftmax = WgmmaSoftmax<kType>;
  using PerRow = typename RowSoftmax::PerRow;
  using Base::kGroupBytes, Base::kValueDim, Base::kGathers, Base::kHeldPanels, Base::kSharedPanels;
  using Base::l, Base::lane, Base::p, Base::segment, Base::shared, Base::t, Base::tile_of, Base::warp;

  static constexpr int kHeldSlices = 4 * kHeldPanels;  // Of 16 columns.

 public:
  using Base::Base;

 protected:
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

  // Warps 0 to 3.
  __device__ __forceinline__ void compute_probs() {
    cuda::PipelineState state;
#pragma unroll 1
    for (int n = 0; steps_of(n) > 0; ++n) {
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
        const uint32_t rope = cuda::smem_address(shared.rope[state.stage]);
        if (voted(previous >= 0)) {
          cuda::fence_proxy_async();
          shared.probs_full[previous].arrive_after_warp();
        }
        const auto keys = descriptor(shared.stages[state.stage], kGroupBytes),
                   rope_keys = descriptor(shared.rope[state.stage], kAtomBytes),
                   q_panels = descriptor(shared.q[0], kAtomBytes);
        float scores[kKeys / 2];
        shared.kv.consumer_wait(state);
        const StepKeys& step = shared.steps[state.stage];
        const auto end_step = [&] {
          if (stored_row >= 0)
            shared.row_max[state.stage][stored_row] =
                stored_row & 8 ? softmax.row_max[1] : softmax.row_max[0];
          previous = state.stage;
          state.advance(kStages);
        };
        if constexpr (kGathers) {
          cuda::fence_proxy_async();   // For the copies.
          if (voted(!step.present)) {  // Its RoPE buffer is all zeros, which serve as its probs.
            if (step.poisoned) softmax.row_sum = {NAN, NAN};
            end_step();
            continue;
          }
        }
        cuda::wgmma_fence();
#pragma unroll
        for (int i = 0; i < kHeldSlices; ++i)
          cuda::wgmma<kType, false>(scores, q[i], keys + (i / 4 * kAtomBytes + i % 4 * 32), i > 0);
#pragma unroll
        for (int i = 0; i < 4 * kSharedPanels; ++i) {
          const int panel = i / 4, slice = i % 4 * 32;
          cuda::wgmma<kType, false>(scores, q_panels + (panel * kPanelBytes + slice),
                                    panel < kSharedPanels - 1
                                        ? keys + ((kHeldPanels + panel) * kAtomBytes + slice)
                                        : rope_keys + slice,
                                    true);
        }
        cuda::wgmma_commit();
        if (step.poisoned) softmax.row_sum = {NAN, NAN};
        cuda::wgmma_wait<0>();
        cuda::fence_operand(scores);

        cuda::named_barrier_sync<128>(kSoftmaxBarrier);
        const uint32_t own = rope + (2 * warp + lane / 8 % 2) * kAtomBytes + cuda::swizzled(lane, lane / 16);
        const auto store = [&](int slice, uint4 probs) { cuda::stmatrix(own ^ 32 * slice, probs); };
        // A segment's first step has no row_max to try.
        const bool plain =
            voted(previous >= 0 && key <= last_unmasked && scale > 0 && (!kGathers || !~step.present));
        if (__builtin_expect(!plain || !softmax.try_without_max(scores, {scale, scale}, store), 0)) {
          const PerRow rest = RowSoftmax::template prescale<false>(p, {scale, scale}, scores);
          if (voted(key > last_unmasked)) mask_last_step(s, key, state.stage, scores);
          if constexpr (kGathers) mask_holes(step.present, scores);
          softmax.online_softmax(scores, [](PerRow) {}, rest);  // The other warps compare row_max.
#pragma unroll
          for (int i = 0; i < kKeys / 16; ++i) store(i, RowSoftmax::operand(scores, i));
        }
        end_step();
      }
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const float row_sum = softmax.total_row_sum(h);
        if (lane % 4 == 0) shared.row_sum[state.stage ^ 1][row(h)] = row_sum;
      }
      cuda::fence_proxy_async();
      shared.probs_full[previous].arrive_after_warp();
    }
  }

  // Each warp reads its 16 rows in whole lines. The held columns pass through the first panel, 64 at a time,
  // to get the A operand's layout, and the next 64 stay there. The rest go straight to the other panels.
  __device__ __forceinline__ void load_q(const Segment& s, uint4 (&q)[kHeldSlices]) const {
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
#pragma unroll
      for (int panel = 1; panel < kSharedPanels; ++panel) {
        cuda::cp_async(cuda::smem_address(place(4 * i + lane / 8, lane % 8)) + panel * kPanelBytes,
                       panel < kSharedPanels - 1 ? from + 8 * (kHeldPanels + panel) : rope, !query.exists);
      }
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

  // For a request's last steps. After TMA, it also zeroes V's rows past its length, which may be NaN.
  __device__ __forceinline__ void mask_last_step(const Segment& s, int key, int stage,
                                                 float (&scores)[kKeys / 2]) const {
    const auto visible = [&](int h) {
      return visible_keys(p, s.request, QueryRow::of(p, s, tile_of(s), row(h)).token);
    };
    RowSoftmax::mask(scores, {visible(0), visible(1)}, key + WgmmaLayout::first_key());
    if (kGathers) return;
    constexpr unsigned kRowChunks = kValueDim / 8;
#pragma unroll 1
    for (unsigned i = greater(s.request.length - key, 0) * kRowChunks + threadIdx.x; i < kKeys * kRowChunks;
         i += 128) {
      const unsigned r = i / kRowChunks, chunk = i % kRowChunks;
      *reinterpret_cast<uint4*>(shared.stages[stage] + r / 8 * kGroupBytes + chunk / 8 * kAtomBytes +
                                r % 8 * 128 + chunk % 8 * 16) = {};
    }
  }

  static __device__ __forceinline__ void mask_holes(uint64_t present, float (&scores)[kKeys / 2]) {
    present >>= WgmmaLayout::first_key();
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i)
      scores[i] = present >> WgmmaLayout::key(i) & 1 ? scores[i] : -INFINITY;
  }

  // Warps 4 to 11.
  __device__ __forceinline__ void multiply_values() {
    const int half = warp / 4 - 1;
    unsigned step = 0;
#pragma unroll 1
    for (int n = 0; steps_of(n) > 0; ++n) {
      float acc_o[kValueDim / 4] = {};
      PerRow row_max = RowSoftmax::all(kNoScore), row_sum;
      const auto of_rows = [&](const float* all) { return PerRow{all[row(0)], all[row(1)]}; };
#pragma unroll 1
      for (int steps = steps_of(n); steps > 0; --steps, ++step) {
        const cuda::PipelineState state = typename cuda::Pipeline<kStages>::Use(step);
        shared.probs_full[state.stage].wait(state.phase);
        const PerRow moved = of_rows(shared.row_max[step % kStages]);
        if (__any_sync(cuda::kAllLanes, moved[0] != row_max[0] || moved[1] != row_max[1])) {
          RowSoftmax::rescale(
              acc_o, {cuda::exp2_fast(row_max[0] - moved[0]), cuda::exp2_fast(row_max[1] - moved[1])});
          row_max = moved;
        }
        const auto probs = descriptor(shared.rope[step % kStages], kAtomBytes);
        const auto values =
            descriptor(shared.stages[state.stage] + half * kGroupBytes / 2, kGroupBytes, kAtomBytes);
        cuda::fence_operand(acc_o);
        cuda::wgmma_fence();
        // ptxas takes no wgmma with more registers than the kernel starts with.
        constexpr int kSums = 64;
#pragma unroll
        for (int i = 0; i < kKeys / 16 * (kValueDim / 4 / kSums); ++i) {
          const int slice = i % (kKeys / 16), part = i / (kKeys / 16);
          cuda::wgmma<kType, true>(reinterpret_cast<float (&)[kSums]>(acc_o[kSums * part]),
                                   probs + 32 * slice, values + 2 * (slice * kGroupBytes + part * kAtomBytes),
                                   true);
        }
        cuda::wgmma_commit();
        if (steps == 1) row_sum = of_rows(shared.row_sum[step % kStages]);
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
  }
};

}  // namespace fi::attention::mla
