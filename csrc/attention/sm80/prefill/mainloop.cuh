// One warp's rows of a work tile, as `kMTiles` tiles of 16. Each fragment of K and V that the warp loads
// serves all of them.
#pragma once

#include "attention/common/wgmma_softmax.cuh"
#include "attention/sm80/prefill/copy.cuh"

namespace fi::attention::mma_prefill {

template <class C>
class Mainloop {
  using RowSoftmax = WgmmaSoftmax<C::kType>;
  using PerRow = typename RowSoftmax::PerRow;
  static constexpr int kMTiles = C::kMTiles, kKeys = C::kKeys, kKeysLog2 = ceil_log2(kKeys);

 public:
  using Items = WgmmaItems<C::kValueDim>;

  __device__ __forceinline__ Mainloop(const Params& p, const WorkTile& work, uint8_t* memory, int warp)
      : p(p), work(work), memory(memory), warp(warp) {}

  // For the whole CTA, which must be done with the shared memory.
  __device__ __forceinline__ void run() {
    const KeyRange last = row_keys(kRows - 1);
    const int end = lesser(work.first_key + (work.steps << kScheduleKeysLog2), last.first + last.count);
    const int steps = cuda::uniform(steps_before(end));

    Copier<C> copier(p, work, warp);
    copier.look_up(0);
    copier.copy_queries(base + C::kQueriesAt);
    copier.copy_step(0, base);
    copier.look_up(1);
    const bool bad = work.segment.request.fault != Fault::none || copier.finds_bad_page();
    find_warp_steps();
    cuda::cp_async_wait_all();
    if (__syncthreads_or(bad)) {
#pragma unroll
      for (RowSoftmax& rows : softmax) rows.row_sum = RowSoftmax::all(NAN);
    }
#pragma unroll
    for (int slice = 0; slice < C::kRegisterDim / 16; ++slice) {
#pragma unroll
      for (int m = 0; m < kMTiles; ++m) q[slice][m] = load_q(slice, m);
    }

#pragma unroll 1
    for (int step = 0; voted(step < steps); ++step) {
      const int stage = (step & 1) * C::kStageBytes;
      cuda::cp_async_wait_all();
      if (p.cache_dtype == DType::e4m3) copier.widen_step(memory + stage);
      __syncthreads();
      if (voted(step + 1 < steps)) copier.copy_step(step + 1, base + (stage ^ C::kStageBytes));
      copier.look_up(step + 2);
      if (voted(needed_steps.contains(step))) attend(step, base + stage);
    }
  }

  __device__ __forceinline__ void epilogue(const Counters& counters) {
#pragma unroll
    for (int m = 0; m < kMTiles; ++m) {
      const PerRow row_max = softmax[m].row_max,
                   row_sum = {softmax[m].total_row_sum(0), softmax[m].total_row_sum(1)};
      Items::epilogue(
          C::kType, acc_o[m], counters, cuda::uniform(work.splits == 1 ? -1 : work.first_slot + work.split),
          [&](int h) {
            return typename Items::Target{
                OutputRow::of(p, work.segment, QueryRow::of(p, work.segment, work.tile, row(m, h))),
                h ? row_max[1] : row_max[0],
                h ? row_sum[1] : row_sum[0],
                0,
                p.value_dim,
                row(m, h) * Items::kPerRow};
          });
    }
  }

 private:
  const Params& p;
  const WorkTile& work;  // In shared memory.
  uint8_t* const memory;
  const int warp;
  const uint32_t base = cuda::uniform(cuda::smem_address(memory)), lane = threadIdx.x % 32;
  const float scale = score_scale(p, p.k_scale[work.tile.kv_head]);

  // Those with a key that any of the warp's rows sees, and those that need no mask and no soft cap.
  KeyRange needed_steps, plain_steps;
  RowSoftmax softmax[kMTiles];
  uint4 q[C::kRegisterDim / 16][kMTiles];
  float acc_o[kMTiles][C::kValueDim / 2] = {};

  __device__ int row(int m, int h) const { return warp * C::kWarpRows + 16 * m + 8 * h + lane / 4; }

  // A row that pads the tile sees what the last real one does.
  __device__ __forceinline__ KeyRange row_keys(int row) const {
    const Request& r = work.segment.request;
    return visible_keys(p, r, lesser(p.group.quotient(work.tile.first_row + row), r.q_len - 1));
  }

  // The step that has `key`, and the number of steps that start before it.
  __device__ int step_of(int key) const { return (key - work.first_key) >> kKeysLog2; }
  __device__ int steps_before(int key) const { return step_of(key + kKeys - 1); }

  __device__ __forceinline__ void find_warp_steps() {
    const KeyRange first = row_keys(warp * C::kWarpRows), last = row_keys((warp + 1) * C::kWarpRows - 1);
    const auto steps = [](int begin, int end, bool any) {
      return KeyRange{cuda::uniform(begin), cuda::uniform(any ? greater(end - begin, 0) : 0)};
    };
    needed_steps = steps(step_of(first.first), steps_before(last.first + last.count),
                         QueryRow::of(p, work.segment, work.tile, warp * C::kWarpRows).exists);
    plain_steps =
        steps(steps_before(last.first), step_of(first.first + first.count), p.softcap == 0 && scale > 0);
  }

  __device__ __forceinline__ uint4 load_q(int slice, int m) const {
    const uint32_t first = base + C::kQueriesAt + swizzled(warp * C::kWarpRows + lane % 16, lane / 16);
    return cuda::ldmatrix<false>(in_slice<kRows>(first, slice) + 16 * m * kRowBytes);
  }

  __device__ __forceinline__ void attend(int step, uint32_t stage) {
    float scores[kMTiles][kKeys / 2] = {};
    const uint32_t keys = stage + swizzled(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
    for (int slice = 0; slice < C::kKeyDim / 16; ++slice) {
      uint4 a[kMTiles];
#pragma unroll
      for (int m = 0; m < kMTiles; ++m) a[m] = slice < C::kRegisterDim / 16 ? q[slice][m] : load_q(slice, m);
#pragma unroll
      for (int n = 0; n < kKeys / 16; ++n)
        multiply(scores, n, a, cuda::ldmatrix<false>(in_slice<kKeys>(keys, slice) + 16 * n * kRowBytes));
    }

    uint4 probs[kKeys / 16][kMTiles];
    const bool plain = voted(plain_steps.contains(step));
#pragma unroll
    for (int m = 0; m < kMTiles; ++m) {
      const auto take = [&](int slice, uint4 x) { probs[slice][m] = x; };
      if (__builtin_expect(plain && softmax[m].try_without_max(scores[m], RowSoftmax::all(scale), take), 1))
        continue;
      softmax_with_max(m, work.first_key + step * kKeys, scores[m]);
#pragma unroll
      for (int slice = 0; slice < kKeys / 16; ++slice) take(slice, RowSoftmax::operand(scores[m], slice));
    }

    const uint32_t values = stage + C::kValuesAt + swizzled(lane % 16, lane / 16);
#pragma unroll
    for (int slice = 0; slice < kKeys / 16; ++slice) {
#pragma unroll
      for (int n = 0; n < C::kValueDim / 16; ++n)
        multiply(acc_o, n, probs[slice],
                 cuda::ldmatrix<true>(in_slice<kKeys>(values, n) + 16 * slice * kRowBytes));
    }
  }

  // Adds to the `n`-th 16 columns of every M tile of `c`.
  template <int kCount>
  static __device__ __forceinline__ void multiply(float (&c)[kMTiles][kCount], int n,
                                                  const uint4 (&a)[kMTiles], uint4 b) {
#pragma unroll
    for (int m = 0; m < kMTiles; ++m) {
      cuda::mma<C::kType>(c[m] + 8 * n, a[m], {b.x, b.y});
      cuda::mma<C::kType>(c[m] + 8 * n + 4, a[m], {b.z, b.w});
    }
  }

  __device__ __forceinline__ void softmax_with_max(int m, int key, float (&scores)[kKeys / 2]) {
    const PerRow rest = RowSoftmax::template prescale<true>(p, RowSoftmax::all(scale), scores);
    const KeyRange visible[] = {row_keys(row(m, 0)), row_keys(row(m, 1))};
    RowSoftmax::mask(scores, visible, key + WgmmaLayout::first_key());
    softmax[m].online_softmax(
        scores, [&](PerRow correction) { RowSoftmax::rescale(acc_o[m], correction); }, rest);
  }
};

}  // namespace fi::attention::mma_prefill
