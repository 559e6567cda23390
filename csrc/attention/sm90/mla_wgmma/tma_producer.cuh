// mla_wgmma's producer for pages of a multiple of 8 tokens. Its last warp alone copies, in boxes of
// `l.box_keys` keys.
#pragma once

#include "attention/sm90/mla_wgmma/producer.cuh"
#include "cuda/tma.cuh"

namespace fi::attention::mla {

template <int kDim>
class TmaProducer : public ProducerBase<kDim, false> {
  using Base = ProducerBase<kDim, false>;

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
  using Base::l, Base::lane, Base::p, Base::segment, Base::shared, Base::warp;

  __device__ void init_barriers() const {
    cuda::prefetch_tensor_map(maps.latent), cuda::prefetch_tensor_map(maps.rope);
    shared.kv.init(0, 1, 8);
  }

  __device__ __forceinline__ void look_ahead(const Segment& s, int step) {
    pages =
        PageWindow::load(p, table_row(p, s.index), s.empty() ? 0 : pages_in_use(p, s.request), step * kKeys);
  }

  // Lane i copies box i. A box on page -1 is outside the tensor, and lands as zeros.
  __device__ __forceinline__ void produce() {
    const int offset = lane * l.box_keys;
    int number = 0, step = segment(0).first_step;
#pragma unroll 1
    for (unsigned n = 0; warp == kLookupWarp && voted(!segment(number).empty()); ++n) {
      const Segment& s = segment(number);
      const int key = step * kKeys + offset, stage = n % kStages;
      const KvSlot slot = pages.find(p, 0, key);
      const bool wanted = offset < kKeys && key < s.request.length && this->tile_of(s).exists;
      const bool poisoned = voted(wanted && !slot.exists(p)) || s.request.fault != Fault::none;
      const int group = slot.token / 8, page = wanted && slot.exists(p) ? int(slot.page) : -1;
      // Two stages alone would not hide the way from memory.
      if (n >= kStages && offset < kKeys)
        cuda::tma_prefetch_5d(maps.latent, {0, 0, group, page}),
            cuda::tma_prefetch_5d(maps.rope, {0, 0, group, page});
      shared.kv.producer_acquire(n);
      if (offset < kKeys) {
        cuda::tma_load_5d(cuda::smem_address(shared.stages[stage]) + offset / 8 * Base::kGroupBytes,
                          maps.latent, {0, 0, group, page}, shared.kv.full[stage], l.policy);
        cuda::tma_load_5d(cuda::smem_address(shared.rope[stage]) + offset / 8 * kAtomBytes, maps.rope,
                          {0, 0, group, page}, shared.kv.full[stage], l.policy);
      }
      const bool ends = voted(++step == s.end_step);
      if (ends) this->find_next_segment(number), step = segment(++number).first_step;
      if (lane == 0) {
        shared.steps[stage].poisoned = poisoned;
        cuda::arrive_expect_tx(shared.kv.full[stage], Base::kStageBytes + kPanelBytes);
      }
      __syncwarp();
      if (ends || p.page_size.quotient((step + 1) * kKeys - 1) >= pages.first_entry + 32)
        look_ahead(segment(number), step);
    }
  }

 private:
  const Maps& maps;
  PageWindow pages;
};

}  // namespace fi::attention::mla
