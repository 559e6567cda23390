// The blocks that share a row in unsorted.cu. They write to each other with `st.async`, which counts its
// bytes on the receiver's mbarrier. The cluster's barrier takes longer, and empties L1, which holds the row.
#pragma once

#include "core/base.h"
#include "cuda/cluster.cuh"
#include "cuda/sync.cuh"

namespace fi::topk {

// 16 would save 0.5 us on one row of 128k, but cannot be launched on every GPU or in every green context.
constexpr int kMaxCluster = 8;

struct Cluster {
  int size_log2, rank;

  __device__ int size() const { return 1 << size_log2; }

  // A block that has received from all the others knows that they have come as far as their sends. racecheck
  // does not see that, so its build has the cluster's barrier in each exchange. For every thread.
  __device__ void sync_for_racecheck() const {
    if (cuda::kForRacecheck && size_log2) cuda::cluster_sync();
  }

#if __CUDA_ARCH__ >= 900
  // For every thread, once the block's mbarriers are set up.
  static __device__ void announce_start() {
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  }
  // After this, every block can be written to.
  static __device__ void wait_for_start() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

  // The same shared variable in block `target`.
  static __device__ __forceinline__ uint32_t in_block(const void* shared, int target) {
    uint32_t address;
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;"
                 : "=r"(address)
                 : "r"(cuda::smem_address(shared)), "r"(target));
    return address;
  }

  static __device__ __forceinline__ uint4 fetch(const uint32_t* words, int source) {
    uint4 x;
    asm volatile("ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "r"(in_block(words, source))
                 : "memory");
    return x;
  }

  static __device__ __forceinline__ void send(uint32_t* to, uint32_t word, int target,
                                              cuda::Mbarrier& inbox) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
                     in_block(to, target)),
                 "r"(word), "r"(in_block(&inbox, target))
                 : "memory");
  }

  static __device__ __forceinline__ void send(uint32_t* to, uint4 x, int target, cuda::Mbarrier& inbox) {
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.u32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
            in_block(to, target)),
        "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"(in_block(&inbox, target))
        : "memory");
  }

  // Waits for the `words` that `inbox` is sent in its use number `pass`. The senders' earlier writes to their
  // own shared memory can then be fetched. Thread 0 must be among the callers.
  static __device__ __forceinline__ void receive(int words, int pass, cuda::Mbarrier& inbox) {
    namespace ptx = cuda::ptx;
    if (threadIdx.x == 0)
      ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &inbox.state,
                                     4 * words);
    // CUDA 12.8's cuda::ptx lacks the relaxed form.
    uint32_t landed;
    do {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 p, [%1], %2; "
          "selp.b32 %0, 1, 0, p; }"
          : "=r"(landed)
          : "r"(cuda::smem_address(&inbox)), "r"(pass % 2)
          : "memory");
    } while (!landed);
    asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
  }
#else  // No cluster is launched there.
  static __device__ void announce_start() {}
  static __device__ void wait_for_start() {}
  static __device__ uint4 fetch(const uint32_t*, int) { return {}; }
  template <class T>
  static __device__ void send(uint32_t*, T, int, cuda::Mbarrier&) {}
  static __device__ void receive(int, int, cuda::Mbarrier&) {}
#endif

  struct Sums {
    int all, earlier;  // Over every block, and over those of a lower rank.
  };

  // For a whole warp: lane i adds up the blocks' word i of 32. `read(block, first)` gives four of a block's.
  template <class Read>
  __device__ __forceinline__ Sums sum(Read read) const {
    const int lane = threadIdx.x % 32;
    uint4 parts[kMaxCluster / 4] = {};
#pragma unroll
    for (int i = 0; i < kMaxCluster / 4; ++i) {
      if (4 * i + lane % 4 < size()) parts[i] = read(4 * i + lane % 4, lane & ~3);
    }
    uint4 all{}, earlier{};
    const auto add = [](uint4& to, uint4 x) { to = {to.x + x.x, to.y + x.y, to.z + x.z, to.w + x.w}; };
#pragma unroll
    for (int i = 0; i < kMaxCluster / 4; ++i) {
      add(all, parts[i]);
      if (4 * i + lane % 4 < rank) earlier = all;
    }
    return {reduce_scatter(all), reduce_scatter(earlier)};
  }

  // Lane i of each four gets their sum of word i.
  static __device__ __forceinline__ int reduce_scatter(uint4 x) {
    const auto halve = [](int bit, int low, int high) {
      const bool upper = threadIdx.x & bit;
      return (upper ? high : low) + __shfl_xor_sync(cuda::kAllLanes, upper ? low : high, bit);
    };
    return halve(1, halve(2, x.x, x.z), halve(2, x.y, x.w));
  }
};

}  // namespace fi::topk
