// mla_wgmma's producer for pages of a multiple of 8 tokens. Warp 11 copies between its products, in boxes of
// `l.box_keys` keys. There are three stages, and the RoPE buffer of step n - 1 becomes free with the stage of
// step n.
#pragma once

#include "attention/sm90/mla_wgmma/producer.cuh"
#include "cuda/tma.cuh"

namespace fi::attention::mla {

// The lookup warp's registers have no room for this.
struct TmaState {
  int segment, step;  // The next step to be copied.
  // The group of 8 tokens and the page of each box of the last stage copied, if its RoPE columns are still to
  // come.
  int2 boxes[kKeys / 8];
  bool rope_pending;
};

template <int kDim>
class TmaProducer : public ProducerBase<kDim, 3, 3, 7, TmaState> {
  using Base = ProducerBase<kDim, 3, 3, 7, TmaState>;

 public:
  static constexpr bool kGathers = false;

  struct Maps {
    CUtensorMap latent, rope;

    // The axes are a swizzle atom's columns and rows, the atoms of a group of 8 keys, a page's groups, and
    // the pages.
    static Maps of(const Params& p, const Launch& l, Gpu gpu) {
      const auto map = [&](int first, int columns) {
        return cuda::tensor_map(p.k.data + 2 * first,
                                {{64, 0, 64},
                                 {8, p.k.token_stride, 8},
                                 {columns / 64, 128, columns / 64},
                                 {p.page_size.value / 8, 8 * p.k.token_stride, l.box_keys / 8},
                                 {p.pages, p.k.page_stride, 1}},
                                gpu);
      };
      return {map(0, kDim), map(kDim, kRopeDim)};
    }
  };

  __device__ TmaProducer(const Params& p, const Launch& l, const Maps& maps, typename Base::Shared& shared)
      : Base(p, l, shared), maps(maps) {}

 protected:
  using Base::kLookupWarp, Base::kStages;
  using Base::l, Base::lane, Base::p, Base::segment, Base::shared, Base::warp;

  __device__ void init_barriers() const {
    cuda::prefetch_tensor_map(maps.latent), cuda::prefetch_tensor_map(maps.rope);
    shared.kv.init(0, 1, 8);
    for (cuda::Mbarrier& barrier : shared.rope_full) barrier.init(1);
  }

  __device__ __forceinline__ void look_ahead(const Segment& s, int step) {
    pages =
        PageWindow::load(p, table_row(p, s.index), s.empty() ? 0 : pages_in_use(p, s.request), step * kKeys);
  }

  __device__ void begin(const Segment& first) const {
    if (threadIdx.x == 0) shared.producer = {0, first.first_step};
  }

  // For warps 4 to 11, before their product of `step`.
  __device__ __forceinline__ void refill(unsigned step) {
#pragma unroll 1
    for (unsigned n = step ? step + kStages - 1 : 0; warp == kLookupWarp && n < step + kStages; ++n)
      produce(n);
  }

 private:
  const Maps& maps;
  PageWindow pages;

  // Copies the latent columns of step `n`, and the RoPE columns of the step before, whose buffer has just
  // become free too. Lane i copies box i. A box on page -1 is outside the tensor, and lands as zeros.
  __device__ __forceinline__ void produce(unsigned n) {
    const int stage = n % kStages, rope_stage = (n - 1) % kRopeStages, offset = lane * l.box_keys;
    shared.kv.producer_acquire(n);
    if (shared.producer.rope_pending) {
      if (lane == 0) cuda::arrive_expect_tx(shared.rope_full[rope_stage], kPanelBytes);
      __syncwarp();
      if (offset < kKeys) {
        const int2 box = shared.producer.boxes[lane];
        cuda::tma_load_5d(cuda::smem_address(shared.rope[rope_stage]) + offset / 8 * kAtomBytes, maps.rope,
                          {0, 0, box.x, box.y}, shared.rope_full[rope_stage], l.policy);
      }
    }
    int number = shared.producer.segment, step = shared.producer.step;
    const Segment& s = segment(number);
    __syncwarp();
    if (lane == 0) shared.producer.rope_pending = !s.empty();
    __syncwarp();
    if (s.empty()) return;

    const int key = step * kKeys + offset;
    const KvSlot slot = pages.find(p, 0, key);
    const bool wanted = offset < kKeys && key < s.request.length && this->tile_of(s).exists;
    const bool poisoned =
        __any_sync(cuda::kAllLanes, wanted && !slot.exists(p)) || s.request.fault != Fault::none;
    if (offset < kKeys) {
      const int2 box =
          shared.producer.boxes[lane] = {int(slot.token / 8), wanted && slot.exists(p) ? int(slot.page) : -1};
      cuda::tma_load_5d(cuda::smem_address(shared.stages[stage]) + offset / 8 * Base::kGroupBytes,
                        maps.latent, {0, 0, box.x, box.y}, shared.kv.full[stage], l.policy);
      cuda::tma_prefetch_5d(maps.rope, {0, 0, box.x, box.y});
    }
    const bool ends = ++step == s.end_step;
    if (ends) this->find_next_segment(number), step = segment(++number).first_step;
    if (lane == 0) {
      shared.steps[n % 4].poisoned = poisoned, shared.producer.segment = number, shared.producer.step = step;
      cuda::arrive_expect_tx(shared.kv.full[stage], Base::kStageBytes);
    }
    __syncwarp();
    if (ends || p.page_size.quotient((step + 1) * kKeys - 1) >= pages.first_entry + 32)
      look_ahead(segment(number), step);
  }
};

}  // namespace fi::attention::mla
