// A consumer warp of decode_wgmma: 16 of the tile's 64 query rows, over the steps of a segment.
//
// As in FlashAttention-3, an iteration starts the scores of one step and the product of the step before with
// V. The softmax runs during that product.
#pragma once

#include <cfloat>

#include "attention/sm90/decode_wgmma/stages.cuh"

namespace fi::attention::decode_wgmma {

template <class C>
class Mainloop {
  using RowSoftmax = WgmmaSoftmax<C::kMath>;
  using PerRow = typename RowSoftmax::PerRow;
  using SmemDescriptor = cuda::SmemDescriptor;
  using Keys = typename C::Keys;
  using Scores = float[C::kKeys / 2];
  using Probs = uint4[C::kKeys / 16];
  static constexpr int kSlices = C::kDim / 16;

  const Params& p;
  const int warp;
  QueryReader<0> q_rows[2];
  KeyRange visible[2];
  uint32_t q[2][2 * kSlices] = {};
  float k_scale;
  PerRow scale;
  RowSoftmax softmax;
  float acc_o[C::kDim / 2] = {};

  __device__ int row(int h) const { return 16 * warp + 8 * h + threadIdx.x % 32 / 4; }

 public:
  // Reads nothing, so it can run ahead of the PDL wait.
  __device__ __forceinline__ Mainloop(const Params& p, const Segment& s, const Tile& tile, int warp)
      : p(p), warp(warp) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const QueryRow own = QueryRow::of(p, s, tile, row(h));
      q_rows[h] = QueryReader<0>::of(p, s, own, WgmmaLayout::first_key());
      visible[h] = visible_keys(p, s.request, own.token);
    }
  }

  // Starts the loads, and does not wait for them.
  __device__ __forceinline__ void load_q(const Tile& tile) {
#pragma unroll
    for (int h = 0; h < 2; ++h) q_rows[h].load(p, q[h], [](int i) { return 8 * i; });
    k_scale = tile.exists ? p.k_scale[tile.kv_head] : 0;
  }

  // The first use of what `load_q` read.
  __device__ __forceinline__ void prepare_q() {
    scale = RowSoftmax::all(score_scale(p, k_scale));
#pragma unroll
    for (int h = 0; C::kFp8 && h < 2; ++h) {
      if (p.dtype != DType::bf16) continue;
      const float down = narrow_to_f16([&](auto visit) {
#pragma unroll
        for (uint32_t& word : q[h]) visit(word);
      });
      // A positive scale must stay so, since it multiplies masked scores too.
      scale[h] = scale[h] > 0 ? fmaxf(scale[h] * down, FLT_MIN) : scale[h] * down;
    }
  }

  __device__ __forceinline__ void run(Stages<C> stages, int first_key, int last_key) {
    // A step that starts in here needs no mask in any row of the warp. A thread's second row is its later
    // one. The first step has no row_max to go by.
    const int first_plain = greater(__reduce_max_sync(cuda::kAllLanes, visible[1].first), first_key + 1);
    const int last_plain = __reduce_min_sync(cuda::kAllLanes, visible[0].first + visible[0].count) - C::kKeys;
    const KeyRange plain_keys{first_plain,
                              voted(scale[0] > 0) ? greater(last_plain + 1 - first_plain, 0) : 0};
    // The first iteration's product with V is a dummy, which the second overwrites.
    Probs probs = {};
    uint32_t last_operands = stages.address();
    cuda::PipelineState previous;
    stages.prepare();
#pragma unroll 1
    for (int key = first_key; key <= last_key; key += C::kKeys) {
      const auto keys = SmemDescriptor::at(stages.address(), cuda::kAtomBytes);
      const auto values = values_at(last_operands);
      last_operands = stages.address();
      stages.await();
      Scores scores;
      start_scores(scores, keys);
      start_values(probs, values, key > first_key + C::kKeys);
      const cuda::PipelineState current = stages.advance();
      if (key < last_key) stages.prepare();
      cuda::wgmma_wait<1>();
      cuda::fence_operand(scores);
      Probs next;
      const bool done = voted(plain_keys.contains(key)) &&
                        softmax.try_without_max(scores, scale, [&](int i, uint4 x) { next[i] = x; });
      cuda::wgmma_wait<0>();
      cuda::fence_operand(acc_o);
      keep_until_here(probs);
      if (key > first_key) stages.release(previous);
      previous = current;
      if (!done) softmax_with_max(scores, key, next);
#pragma unroll
      for (int i = 0; i < C::kKeys / 16; ++i) probs[i] = next[i];
    }
    start_values(probs, values_at(last_operands), last_key > first_key);
    cuda::wgmma_wait<0>();
    cuda::fence_operand(acc_o);
    stages.release(previous);
  }

  // `slot` is negative for a whole unit.
  __device__ __forceinline__ void epilogue(const Segment& s, const Tile& tile, const Counters& counters,
                                           int slot) {
    using Items = typename C::Items;
    const PerRow row_sum = {softmax.total_row_sum(0), softmax.total_row_sum(1)};
    Items::epilogue(C::kFp8 ? p.dtype : C::kMath, acc_o, counters, slot, [&](int h) {
      return typename Items::Target{OutputRow::of(p, s, QueryRow::of(p, s, tile, row(h))),
                                    h ? softmax.row_max[1] : softmax.row_max[0],
                                    h ? row_sum[1] : row_sum[0],
                                    0,
                                    p.value_dim,
                                    row(h) * Items::kPerRow};
    });
  }

 private:
  // The product reads its probs until it is waited for. Without this the compiler gives their registers to
  // the next step's.
  static __device__ __forceinline__ void keep_until_here(Probs& probs) {
#pragma unroll
    for (uint4& x : probs) asm volatile("" : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)::"memory");
  }

  static __device__ SmemDescriptor values_at(uint32_t operands) {
    return SmemDescriptor::at(operands + sizeof(Keys), cuda::kAtomBytes, Keys::kPanelBytes);
  }

  __device__ __forceinline__ void start_scores(Scores& scores, SmemDescriptor keys) const {
    cuda::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      const uint4 slice{q[0][2 * i], q[1][2 * i], q[0][2 * i + 1], q[1][2 * i + 1]};
      cuda::wgmma<C::kMath, false>(scores, slice, keys + Keys::slice_offset(i), i > 0);
    }
    cuda::wgmma_commit();
  }

  __device__ __forceinline__ void start_values(const Probs& probs, SmemDescriptor values, bool accumulates) {
    cuda::wgmma_fence();
#pragma unroll
    for (int i = 0; i < C::kKeys / 16; ++i)
      cuda::wgmma<C::kMath, true>(acc_o, probs[i], values + 16 * 128 * i, i > 0 || accumulates);
    cuda::wgmma_commit();
  }

  __device__ __forceinline__ void softmax_with_max(Scores& scores, int key, Probs& probs) {
    const PerRow rest = RowSoftmax::template prescale<false>(p, scale, scores);
    const bool whole = visible[1].first <= key && key + C::kKeys <= visible[0].first + visible[0].count;
    if (voted(!whole)) RowSoftmax::mask(scores, visible, key + WgmmaLayout::first_key());
    softmax.online_softmax(scores, [&](PerRow correction) { RowSoftmax::rescale(acc_o, correction); }, rest);
#pragma unroll
    for (int i = 0; i < C::kKeys / 16; ++i) probs[i] = RowSoftmax::operand(scores, i);
  }
};

}  // namespace fi::attention::decode_wgmma
