// Copies by Hopper's copy engine.
#pragma once

#include "cuda/launch.h"
#include "cuda/sync.cuh"
#include "cuda/tma.h"

namespace fi::cuda {

// Arrives, and keeps the phase open until that many bytes have been copied.
__device__ __forceinline__ void arrive_expect_tx(Mbarrier& barrier, int bytes) {
  ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &barrier.state, bytes);
}

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// The box at a corner of a four-dimensional tensor.
__device__ __forceinline__ void tma_load_4d(uint32_t to, const CUtensorMap& map, int4 at, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, "
      "%5}], [%6];" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(smem_address(&barrier))
      : "memory");
}

__device__ __forceinline__ void tma_load_4d(uint32_t to, const CUtensorMap& map, int4 at, Mbarrier& barrier,
                                            CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(smem_address(&barrier)),
      "l"(uint64_t(policy))
      : "memory");
}

// The same in five dimensions, where the first coordinate is 0.
__device__ __forceinline__ void tma_load_5d(uint32_t to, const CUtensorMap& map, int4 at, Mbarrier& barrier,
                                            CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {0, %2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(smem_address(&barrier)),
      "l"(uint64_t(policy))
      : "memory");
}

__device__ __forceinline__ void tma_prefetch_5d(const CUtensorMap& map, int4 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {0, %1, %2, %3, %4}];" ::"l"(&map), "r"(at.x),
               "r"(at.y), "r"(at.z), "r"(at.w));
}

}  // namespace fi::cuda
