// A consumer warpgroup of the prefill kernel: 64 rows of each work tile.
//
// The warpgroups ping-pong, as in FlashAttention-3. In its turn on the tensor cores, one forms the scores
// of a step and multiplies the probs of the step before by V. Its softmax then runs during the others' turns,
// and has to fit in them: every cycle beyond that is lost. The mainloop runs on from one work tile into the
// next, so a tile's epilogue follows the next tile's first turn.
#pragma once

#include <cfloat>

#include "attention/combine/combine.cuh"
#include "attention/common/wgmma_softmax.cuh"
#include "attention/sm90/prefill/shared.cuh"

namespace fi::attention::prefill {

template <class C>
class Consumer {
  using Items = WgmmaItems<C::kValueDim>;
  using RowSoftmax = WgmmaSoftmax<C::kType>;
  using PerRow = typename RowSoftmax::PerRow;
  using SmemDescriptor = cuda::SmemDescriptor;
  static constexpr int kLastWarpgroup = C::kConsumerWarps / 4 - 1;
  // A turn's barrier has the warpgroup that takes it and the one before.
  static constexpr int kFirstTurnBarrier = 1, kTurnThreads = 256;

 public:
  __device__ __forceinline__ Consumer(const Params& p, const Launch& l, Shared<C>& shared, int warp)
      : p(p), l(l), shared(shared), warp(warp) {}

  __device__ __forceinline__ void operator()() {
    mainloop();
    // A CTA that had no work tile warms up the combine for the others, in pass -1.
#pragma unroll 1
    for (int n = l.warms_up_combine && work == 0 ? -1 : 0;; ++n) {
      const WorkTile* const w = n < 0 ? nullptr : shared.combines.await(n);
      if (n >= 0 && !w) return;
      const int rows = w ? lesser(w->segment.request.q_len * p.group.value - w->tile.first_row, C::kRows) : 0;
      const SplitSlots slots = w ? SplitSlots{w->splits, w->first_slot, w->first_slot, 1} : SplitSlots{1};
      combine_slice<32 * C::kConsumerWarps, Items>(
          p, l.counters, slots, rows * Items::kPerRow, w ? w->split : 0, slots.count, 32 * warp + lane,
          [&](int i) { return OutputRow::of(p, w->segment, QueryRow::of(p, w->segment, w->tile, i)); },
          w ? w->first_column / Items::kColumns : 0, !w);
      if (w) shared.combines.consumer_release(n);
    }
  }

 private:
  const Params& p;
  const Launch& l;
  Shared<C>& shared;
  const int warp, warpgroup = warp / 4, lane = threadIdx.x % 32;

  // The work tiles that have ended, and the steps whose scores have been formed.
  unsigned work = 0, step = 0;
  int key, steps_left;
  bool accumulates = false;  // Whether acc_o holds anything of the tile that the next product with V is for.
  PerRow scale;
  SmemDescriptor keys, values;  // Of the next turn.
  KeyRange visible[2];
  KeyRange plain_keys;  // A step that starts in here needs no mask and no soft cap in any row of the warp.
  RowSoftmax softmax;
  uint4 q[C::kQInRegisters ? C::kKeyDim / 16 : 1];
#if __CUDACC_VER_MAJOR__ < 13
  uint4 probs[C::kKeys / 16] = {};  // If these start undefined, CUDA 12.8's ptxas serialises every wgmma.
#else
  uint4 probs[C::kKeys / 16];
#endif
  float scores[C::kKeys / 2], acc_o[C::kValueDim / 2] = {};

  __device__ int row(int h) const { return 16 * warp + 8 * h + lane / 4; }
  // Of q and out. bf16 queries over FP8 may run in the fp16 kernel.
  __device__ DType dtype() const {
    return C::kType == DType::f16 && C::kQInRegisters && C::kGeneral ? p.dtype : C::kType;
  }

  // Each part stands here once, since code that runs once is slow to fetch: see docs/design.md.
  __device__ __forceinline__ void mainloop() {
#pragma unroll 1
    for (;; ++work) {
      const bool more = begin_work();
      if (more && work > 0) {
        take_turn();
      } else if (more) {  // The first turn has no probs to multiply.
        if (warpgroup == kLastWarpgroup) hand_turn_on();
        shared.k_pipeline.consumer_wait(0);
        find_descriptors(0);
        start_scores();
        find_descriptors(1);
        cuda::wgmma_wait<0>();
        cuda::fence_operand(scores);
        release_keys();
      } else if (work > 0) {  // The last has no scores to form.
        shared.v_pipeline.consumer_wait(step - 1);
        start_values();
        cuda::wgmma_wait<0>();
        cuda::fence_operand(acc_o);
        if (warpgroup == 0)
          cuda::named_barrier_sync<kTurnThreads>(kFirstTurnBarrier);  // The turn that nobody took.
      }
      const RowSoftmax finished = softmax;
      softmax = {};
#pragma unroll 1
      for (bool first_step = true;; first_step = false) {
        if ((C::kGeneral || C::kTall) && !first_step && has_no_rows()) pass_turns();
        if (!first_step && (voted(steps_left == 0) || take_plain_steps())) break;
        if (more) softmax_with_max(first_step);
        if (first_step && work > 0) epilogue(finished);
        if (!more) return;
      }
    }
  }

  __device__ __forceinline__ bool begin_work() {
    const WorkTile* next = shared.work.await(work);
    if (!next) return false;
    scale = RowSoftmax::all(score_scale(p, p.k_scale[next->tile.kv_head]));
    key = cuda::uniform(next->first_key), steps_left = cuda::uniform(next->steps);
#pragma unroll
    for (int h = 0; h < 2; ++h)
      visible[h] =
          visible_keys(p, next->segment.request, QueryRow::of(p, next->segment, next->tile, row(h)).token);
    // A thread's second row is its later one.
    const int first = __reduce_max_sync(cuda::kAllLanes, visible[1].first);
    const int last = __reduce_min_sync(cuda::kAllLanes, visible[0].first + visible[0].count) - C::kKeys;
    plain_keys = {first, (!C::kGeneral || p.softcap == 0) && cuda::uniform(scale[0] > 0)
                             ? greater(last + 1 - first, 0)
                             : 0};
    shared.q_pipeline.consumer_wait(work);
    if constexpr (C::kQInRegisters) {
#pragma unroll
      for (int i = 0; i < C::kKeyDim / 16; ++i)
        q[i] = cuda::ldmatrix<false>(shared.q.address() +
                                     C::Queries::offset(16 * warp + lane % 16, 2 * i + lane / 16));
      shared.q_pipeline.consumer_release(work);
      if (dtype() != C::kType) narrow_q();
    }
    return true;
  }

  __device__ __forceinline__ void narrow_q() {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float down = narrow_to_f16([&](auto visit) {
#pragma unroll
        for (uint4& x : q) visit(h ? x.y : x.x), visit(h ? x.w : x.z);
      });
      // A positive scale must stay so, since it multiplies masked scores too.
      scale[h] = scale[h] > 0 ? fmaxf(scale[h] * down, FLT_MIN) : scale[h] * down;
    }
  }

  __device__ __forceinline__ void find_descriptors(unsigned turn) {
    keys = SmemDescriptor::at(shared.k[turn % C::kStages].address(), cuda::kAtomBytes);
    values = SmemDescriptor::at(shared.v[(turn - 1) % C::kStages].address(), cuda::kAtomBytes,
                                C::Values::kPanelBytes);
  }

  __device__ __forceinline__ void start_scores() {
    const auto queries = SmemDescriptor::at(shared.q.address() + warpgroup * 64 * 128, cuda::kAtomBytes);
    cuda::wgmma_fence();
#pragma unroll
    for (int i = 0; i < C::kKeyDim / 16; ++i) {
      if constexpr (C::kQInRegisters) {
        cuda::wgmma<C::kType, false>(scores, q[i], keys + C::Keys::slice_offset(i), i > 0);
      } else {
        cuda::wgmma<C::kType, false>(scores, queries + C::Queries::slice_offset(i),
                                     keys + C::Keys::slice_offset(i), i > 0);
      }
    }
    cuda::wgmma_commit();
  }

  __device__ __forceinline__ void start_values() {
    cuda::wgmma_fence();
#pragma unroll
    for (int i = 0; i < C::kKeys / 16; ++i)
      cuda::wgmma<C::kType, true>(acc_o, probs[i], values + 16 * 128 * i, i > 0 || accumulates);
    cuda::wgmma_commit();
    accumulates = true;
  }

  __device__ __forceinline__ void hand_turn_on() {
    const int next = C::kTall ? (warpgroup == kLastWarpgroup ? 0 : warpgroup + 1) : 1 - warpgroup;
    cuda::named_barrier_arrive<kTurnThreads>(kFirstTurnBarrier + next);
  }

  __device__ __forceinline__ void take_turn() { begin_turn(), end_turn(); }
  __device__ __forceinline__ void begin_turn() {
    shared.k_pipeline.consumer_wait(step);
    cuda::named_barrier_sync<kTurnThreads>(kFirstTurnBarrier + warpgroup);
    start_scores();
    shared.v_pipeline.consumer_wait(step - 1);
    start_values();
    hand_turn_on();
    find_descriptors(step + 1);
    cuda::wgmma_wait<1>();
    release_keys();
    if (C::kOverlapsSoftmax) cuda::fence_operand(scores);
  }
  __device__ __forceinline__ void end_turn() {
    cuda::wgmma_wait<0>();
    shared.v_pipeline.consumer_release(step - 2);
    if (!C::kOverlapsSoftmax) cuda::fence_operand(scores);
    cuda::fence_operand(acc_o);
  }

  __device__ __forceinline__ void release_keys() {
    shared.k_pipeline.consumer_release(step++);
    if (--steps_left == 0 && !C::kQInRegisters) shared.q_pipeline.consumer_release(work);
  }

  // Runs to the end of the work tile, or returns false with scores that need `softmax_with_max`. Warps differ
  // in that, but a warpgroup must reach the same wgmma instructions, so all turns after a tile's first are
  // taken at this one place.
  __device__ __forceinline__ bool take_plain_steps() {
#pragma unroll 1
    do {
      if constexpr (C::kOverlapsSoftmax) {
        begin_turn();
        uint4 next[C::kKeys / 16];
        const bool done = voted(plain_keys.contains(key)) &&
                          softmax.try_without_max(scores, scale, [&](int i, uint4 x) { next[i] = x; });
        end_turn();
        if (__builtin_expect(!done, 0)) return false;
#pragma unroll
        for (int i = 0; i < C::kKeys / 16; ++i) probs[i] = next[i];
      } else {
        take_turn();
        if (__builtin_expect(voted(!plain_keys.contains(key)), 0)) return false;
        if (!softmax.try_without_max(scores, scale, [&](int i, uint4 x) { probs[i] = x; })) return false;
      }
      key += C::kKeys;
    } while (voted(steps_left > 0));
    return true;
  }

  __device__ __forceinline__ bool has_no_rows() {
    const WorkTile& w = shared.work[work];
    return voted(w.segment.request.q_len * p.group.value - w.tile.first_row <= 64 * warpgroup);
  }

  // A warpgroup without rows leaves the tensor cores to the others, and the ALUs to the producers.
  __device__ __forceinline__ void pass_turns() {
#pragma unroll 1
    while (voted(steps_left > 0)) {
      shared.k_pipeline.consumer_wait(step);
      cuda::named_barrier_sync<kTurnThreads>(kFirstTurnBarrier + warpgroup);
      hand_turn_on();
      shared.v_pipeline.consumer_wait(step - 1);
      shared.v_pipeline.consumer_release(step - 1);
      release_keys();
    }
    find_descriptors(step);
  }

  // At a work tile's first step, acc_o is still the previous tile's.
  __device__ __forceinline__ void softmax_with_max(bool first_step) {
    const PerRow rest = RowSoftmax::template prescale<C::kGeneral>(p, scale, scores);
    const bool whole = visible[1].first <= key && key + C::kKeys <= visible[0].first + visible[0].count;
    if (voted(!whole)) RowSoftmax::mask(scores, visible, key + WgmmaLayout::first_key());
    key += C::kKeys;
    const auto rescale = [&](PerRow correction) {
      if (!first_step) RowSoftmax::rescale(acc_o, correction);
    };
    softmax.online_softmax(scores, rescale, rest);
#pragma unroll
    for (int i = 0; i < C::kKeys / 16; ++i) probs[i] = RowSoftmax::operand(scores, i);
  }

  // Of the work tile before `work`.
  __device__ __forceinline__ void epilogue(const RowSoftmax& finished) {
    const WorkTile& done = shared.work[work - 1];
    shared.page_checks.consumer_wait(work - 1);
    const PerRow row_sum = {finished.total_row_sum(0), finished.total_row_sum(1)};
    Items::epilogue(dtype(), acc_o, l.counters,
                    cuda::uniform(done.splits == 1 ? -1 : done.first_slot + done.split), [&](int h) {
                      return typename Items::Target{
                          OutputRow::of(p, done.segment, QueryRow::of(p, done.segment, done.tile, row(h))),
                          h ? finished.row_max[1] : finished.row_max[0],
                          done.poisoned ? NAN
                          : h           ? row_sum[1]
                                        : row_sum[0],
                          done.first_column,
                          p.value_dim - done.first_column,
                          row(h) * Items::kPerRow};
                    });
    shared.work.consumer_release(work - 1);
    accumulates = false;
  }
};

}  // namespace fi::attention::prefill
