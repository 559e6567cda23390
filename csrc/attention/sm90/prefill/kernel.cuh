// The prefill kernel: many query rows per KV head, on TMA and wgmma, for paged and ragged keys alike.
// Persistent CTAs take work tiles from a queue (work_tiles.h). A group's heads share a tile, so a lone decode
// token in a mixed batch reads its keys once.
//
//   Head size   Keys per step   Stages of K, and of V   q in
//   64          128             4                       registers
//   128         128             3                       registers
//   192 / 128   128             2                       shared memory
//   256         64              2                       shared memory
//   512         32              2                       shared memory; a work tile takes half of V
//
//   Warps    Registers   Role
//   0        40          Claims work tiles, and at the end finds the slices to combine (tile_scheduler.cuh).
//   1        40          Copies q, and checks the request's pages (producer.cuh).
//   2, 3     40          Copy K, and V. They widen FP8 in place.
//   4 - 11   232         Two consumer warpgroups of 64 rows each (consumer.cuh).
//
// With heads of 64, a tile may instead have 192 rows, with q in shared memory. Warps 4 to 15 are then three
// consumer warpgroups with 160 registers, and the producers have 32.
//
//   Barrier              Signals
//   work, combines       A WorkTile is ready (full), or everyone who needs it is done with it (empty).
//   q_, k_, v_pipeline   The buffer is ready for wgmma (full), or all warpgroups have read it (empty).
//   page_checks.full     The work tile's `poisoned` is set.
//   landed[K or V]       TMA has filled a stage that its producer must still widen or clear rows of.
//   work_wanted          K's producer is four steps from the end of a work tile: time to claim the next.
//   kFirstTurnBarrier    One named barrier per warpgroup: it is that one's turn on the tensor cores.
//
// Shared memory: 128 rows of q and the stages above, which come to 144 to 224 KB, and 1 KB else.
#pragma once

#include "attention/common/prefetch.cuh"
#include "attention/sm90/prefill/consumer.cuh"
#include "attention/sm90/prefill/producer.cuh"
#include "attention/sm90/prefill/tile_scheduler.cuh"

namespace fi::attention::prefill {

// Accepted spills: the scheduler has only a producer's few registers, and runs once per work tile.
template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    prefill_kernel(const __grid_constant__ Params p, const __grid_constant__ Launch l,
                   const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(cuda::kAtomBytes) uint8_t memory[];
  Shared<C>& shared = *reinterpret_cast<Shared<C>*>(memory);
  const int warp = cuda::warp_index();
  if (warp < kProducerWarps && cuda::elect_one()) shared.init(warp);
  if (threadIdx.x == 5 * 32 && l.box_keys)
    cuda::prefetch_tensor_map(maps.k), cuda::prefetch_tensor_map(maps.v);
  __syncthreads();

  if (warp >= kProducerWarps) {
    cuda::setmaxnreg<C::kRegisters, C::kConsumerRegisters>();
    if (warp < kProducerWarps + kPrefetchWarps) prefetch_kv(p, l, warp - kProducerWarps);
    __syncwarp();
    cuda::pdl_wait();
    Consumer<C>(p, l, shared, warp - kProducerWarps)();
  } else {
    cuda::setmaxnreg<C::kRegisters, C::kProducerRegisters>();
    if (warp == 0) return schedule_work(p, l, shared);
    cuda::pdl_wait();
    cuda::pdl_launch_dependents();
    if (warp == 1) return produce_q(p, shared);
    const auto produce_kv = [&]<bool kFp8> {
      // Where K and V have the same shape, their warps run the same code.
      if (C::kKeyDim == C::kValueDim || warp == 2)
        return KvProducer<C, typename C::Keys, kFp8>(p, l, maps, shared, warp == 3)();
      KvProducer<C, typename C::Values, kFp8>(p, l, maps, shared, true)();
    };
    if constexpr (C::kTakesFp8) {
      if (p.cache_dtype == DType::e4m3) return produce_kv.template operator()<true>();
    }
    produce_kv.template operator()<false>();
  }
}

}  // namespace fi::attention::prefill

template <fi::DType kType>
void fi::attention::launch_prefill(const Params& p, const Launch& l, Gpu gpu) {
  using namespace prefill;
  // A box is one panel's columns of `box_keys` tokens. FP8 is copied as pairs.
  const auto map = [&](const PagedView& cache, int dim) {
    return cuda::tensor_map(cache.data,
                            {{dim * size_of(p.cache_dtype) / 2, 0, 64},
                             {p.ragged() ? p.max_keys : p.page_size.value, cache.token_stride, l.box_keys},
                             {p.kv_heads, cache.head_stride, 1},
                             {p.pages, cache.page_stride, 1}},
                            gpu);
  };
  const TensorMaps maps = l.box_keys ? TensorMaps{map(p.k, p.head_dim), map(p.v, p.value_dim)} : TensorMaps{};
  const auto launch = [&]<class C> {
    static_assert(sizeof(Shared<C>) <= 227 << 10);
    cuda::launch<prefill_kernel<C>>({l.blocks(), C::kThreads, sizeof(Shared<C>)}, gpu, p, l, maps);
  };
  if (l.tiling.work_tile_rows.value == kTallRows)
    return launch.template operator()<Config<kType, 64, false, kTallRows>>();
  static_switch<64, 128, 192, 256, 512>(padded_key_dim(p), [&]<int kKeyDim> {
    static_switch<false, true>(needs_general_kernel(p, l.box_keys), [&]<bool kGeneral> {
      launch.template operator()<Config<kType, kKeyDim, kGeneral>>();
    });
  });
}
