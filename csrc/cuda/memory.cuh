// Asynchronous copies, cache hints, and accesses that go past L1.
#pragma once

#include "cuda/launch.h"

namespace fi::cuda {

// Copies 16 bytes to shared memory, or writes zeros there without reading.
__device__ __forceinline__ void cp_async(uint32_t to, const void* from, bool zeros) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(to),
      "l"(from), "r"(uint32_t{zeros})
      : "memory");
}

__device__ __forceinline__ void cp_async(uint32_t to, const void* from, bool zeros, CachePolicy policy) {
#if __CUDA_ARCH__ == 900
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0; cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %3; "
      "}" ::"r"(to),
      "l"(from), "r"(uint32_t{zeros}), "l"(uint64_t(policy))
      : "memory");
#else
  cp_async(to, from, zeros);  // The policy's bits are Hopper's.
#endif
}

__device__ __forceinline__ void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }
__device__ __forceinline__ void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `kPending` of this thread's committed groups are unfinished.
template <int kPending>
__device__ __forceinline__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// L2 is coherent, so this is safe ahead of `pdl_wait`.
__device__ __forceinline__ void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ __forceinline__ void prefetch_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// Relaxed accesses, for words that other blocks read or write meanwhile. Each word is atomic on its own.
__device__ __forceinline__ uint32_t load_relaxed(const uint32_t* from) {
  uint32_t x;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(x) : "l"(from));
  return x;
}

__device__ __forceinline__ uint2 load_relaxed(const uint2* from) {
  uint2 x;
  asm volatile("ld.relaxed.gpu.global.v2.u32 {%0, %1}, [%2];" : "=r"(x.x), "=r"(x.y) : "l"(from));
  return x;
}

__device__ __forceinline__ uint4 load_relaxed(const uint4* from) {
  uint4 x;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "l"(from));
  return x;
}

__device__ __forceinline__ void store_relaxed(uint2* to, uint2 x) {
  asm volatile("st.relaxed.gpu.global.v2.u32 [%0], {%1, %2};" ::"l"(to), "r"(x.x), "r"(x.y));
}

__device__ __forceinline__ void store_relaxed(uint4* to, uint4 x) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(x.x), "r"(x.y), "r"(x.z),
               "r"(x.w));
}

}  // namespace fi::cuda
