// The producer warps of mla_mma. Each copies its share of every stage's rows. A warp that waits in cp.async
// can do nothing else, so it finds 32 rows at once, one to a lane, and has little left to do in each of their
// steps.
#pragma once

#include "attention/sm80/producer.cuh"

namespace fi::attention::mla {

template <class C>
class ProducerCta : public StreamKCta<C::kThreads, C::kConsumerWarps, typename C::Items, C::kInvariant> {
  using Base = StreamKCta<C::kThreads, C::kConsumerWarps, typename C::Items, C::kInvariant>;
  using Share = typename C::Share;
  static constexpr int kWindowSteps = 32 / Share::kKeys;

 protected:
  using Base::Base, Base::l, Base::lane, Base::p, Base::plan, Base::speculating, Base::t, Base::warp;

  cuda::PipelineState state;

  // In a sparse call, `present[i]` gets a bit for each key of stage i that is no hole.
  __device__ __forceinline__ bool produce(const Segment& s, KvPipeline& pipeline, uint8_t* stages,
                                          uint32_t* present) {
    const Tile tile = Tile::of(p, t, s, this->team_rank(blockIdx.x));
    const Indices table = table_row(p, s.index);
    const int share = warp - C::kConsumerWarps,
              own = lane / Share::kKeys * kMmaKeys + share * Share::kKeys + lane % Share::kKeys;
    const int end = tile.exists ? lesser(s.end_step * kMmaKeys, s.request.length) : 0;
    const int release_step = clamp<int64_t>(plan.range.end - s.position - l.release_steps, 0, s.end_step);
    const int bytes = C::kPacked ? PackedRow::kBytes : p.head_dim * size_of(C::kCache);
    const auto load = [&](int step) {
      const int key = step * kMmaKeys + own;
      return PageId::of_entry(p, table, p.page_size.quotient(key), key < end);
    };
    // The consumers are still a few stages short of this segment.
    if (!speculating)
      QueryRow::of(p, s, tile, lane % (kMmaRows * C::kMTiles)).prefetch(p, s, share, C::kProducerWarps);
    PageId id;
    if (!this->template confirm<false>([&] { id = load(s.first_step); })) return false;
#pragma unroll 1
    for (int step = s.first_step; step < s.end_step;) {
      const int key = step * kMmaKeys + own;
      const KvSlot slot = KvSlot::of(p, 0, key, id.page());
      // A faulty request has no keys, but is given some, on a page that does not exist.
      const bool is_key = key < end && !(p.sparse && id.saturated(table) == -1);
      const unsigned keys = __ballot_sync(cuda::kAllLanes, is_key || s.request.fault != Fault::none);
      const auto address =
          reinterpret_cast<uintptr_t>(slot.exists(p) ? p.k.data + latent_offset(p, slot.page, slot.token)
                                                     : reinterpret_cast<const char*>(kPoison.bytes));
      id = load(step + kWindowSteps);
#pragma unroll 1
      for (int first = 0; first < 32 && step < s.end_step; first += Share::kKeys, ++step) {
        const auto* row =
            reinterpret_cast<const char*>(__shfl_sync(cuda::kAllLanes, address, first + lane % Share::kKeys));
        const auto wanted = [&](int i) { return keys >> (first + i) & 1; };
        uint8_t* const to = stages + state.stage * C::Stage::kBytes + share * Share::kBytes;
        pipeline.producer_acquire(state);
        if (p.cache_aligned) {
          Share::copy(cuda::smem_address(to), row, wanted, bytes, l.policy);
          pipeline.full[state.stage].cp_async_arrive();
        } else {
          Share::copy_unaligned(to, row, wanted, bytes);
          pipeline.full[state.stage].arrive();
        }
        if (p.sparse) {
          using Bits = std::conditional_t<Share::kKeys == 8, uint8_t, uint16_t>;
          if (lane == 0) reinterpret_cast<Bits*>(present + state.stage)[share] = keys >> first;
          pipeline.producer_commit(state);
        }
        state.advance(l.stages);
        if (step >= release_step) cuda::pdl_launch_dependents();
      }
    }
    return true;
  }
};

}  // namespace fi::attention::mla
