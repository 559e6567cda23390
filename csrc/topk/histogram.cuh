// Finds the bin of a row's k-th value in the histograms of the blocks that share the row.
#pragma once

#include "topk/cluster.cuh"
#include "topk/tile.cuh"

namespace fi::topk {

// The bin of the k-th value, whose values are the candidates.
struct Cut {
  uint32_t bin;
  int wanted, candidates;                  // In the whole row: how many of them win, and how many there are.
  int better_earlier, candidates_earlier;  // In the blocks of a lower rank.
};

// In shared memory. A block has at least `kWarps` warps.
class Histogram {
 public:
  static constexpr int kWarps = 4;

  // These two come before a barrier.
  __device__ void init() {
    if (threadIdx.x == 0) inbox_.init(1);
    clear();
  }
  __device__ void clear() {
    if (threadIdx.x < 32 * kWarps) own_bins()[0] = own_bins()[1] = {};
  }

  __device__ uint32_t* count_of(uint32_t bin) {
    return reinterpret_cast<uint32_t*>(reinterpret_cast<char*>(counts_) + bin);
  }

  // Begins and ends with a barrier. Other blocks may go on reading this one's counts until their own call
  // ends.
  __device__ __forceinline__ Cut find_cut(const Cluster& cluster, int warp, uint32_t k, int pass) {
    __syncthreads();
    if (warp < kWarps) {
      uint32_t before, after[kPerThread];
      accumulate(warp, before, after);
      if (cluster.size_log2) {
        share(cluster, after);
      } else if (before < k && k <= after[kPerThread - 1]) {
        uint32_t bin = kPerThread * threadIdx.x, end = after[0];
#pragma unroll
        for (int i = 0; i < kPerThread - 1; ++i) {
          if (after[i] < k) ++bin, before = after[i], end = after[i + 1];
        }
        cut_ = {4 * bin, int(k - before), int(end - before), 0, 0};
      }
    }
    cluster.sync_for_racecheck();
    if (cluster.size_log2 && warp == 0) search_cluster(cluster, k, pass);
    __syncthreads();
    return cut_;
  }

 private:
  // A cluster is searched in two steps: a lane for each group of bins, then for each bin of one group.
  static constexpr int kGroups = 32, kPerThread = 8;
  static_assert(kBins == 32 * kGroups && kBins == 32 * kWarps * kPerThread);

  alignas(16) uint32_t counts_[kBins];
  alignas(16) uint32_t warp_sums_[kWarps];
  // The values up to the end of each group: this block's, and a copy of every block's.
  alignas(16) uint32_t own_ends_[kGroups], ends_[kMaxCluster][kGroups];
  Cut cut_;
  cuda::Mbarrier inbox_;

  __device__ uint4* own_bins() { return reinterpret_cast<uint4*>(counts_ + kPerThread * threadIdx.x); }
  static __device__ void sync() { cuda::named_barrier_sync<32 * kWarps>(1); }

  // The block's values before this thread's bins, and up to the end of each.
  __device__ __forceinline__ void accumulate(int warp, uint32_t& before, uint32_t (&after)[kPerThread]) {
    const uint4 low = own_bins()[0], high = own_bins()[1];
    const uint32_t counts[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    uint32_t own = 0;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) after[i] = own += counts[i];
    const uint32_t inclusive = cuda::warp_inclusive_sum(own);
    if (threadIdx.x % 32 == 31) warp_sums_[warp] = inclusive;
    sync();
    const uint4 sums = *reinterpret_cast<uint4*>(warp_sums_);
    before = inclusive - own + (warp > 0) * sums.x + (warp > 1) * sums.y + (warp > 2) * sums.z;
#pragma unroll
    for (uint32_t& count : after) count += before;
  }

  __device__ __forceinline__ void share(const Cluster& cluster, const uint32_t (&after)[kPerThread]) {
    own_bins()[0] = {after[0], after[1], after[2], after[3]},
    own_bins()[1] = {after[4], after[5], after[6], after[7]};
    if (threadIdx.x % 4 == 3) own_ends_[threadIdx.x / 4] = after[kPerThread - 1];
    sync();
    const int target = threadIdx.x / 8, first = threadIdx.x % 8 * 4;
    if (target < cluster.size())
      Cluster::send(ends_[cluster.rank] + first, *reinterpret_cast<uint4*>(own_ends_ + first), target,
                    inbox_);
  }

  __device__ __forceinline__ void search_cluster(const Cluster& cluster, int k, int pass) {
    using cuda::kAllLanes;
    const int lane = threadIdx.x;
    Cluster::receive(kGroups * cluster.size(), pass, inbox_);
    const auto ends =
        cluster.sum([&](int block, int first) { return *reinterpret_cast<uint4*>(ends_[block] + first); });
    const int group = __popc(__ballot_sync(kAllLanes, ends.all < k));
    const auto after = cluster.sum(
        [&](int block, int first) { return Cluster::fetch(counts_ + 32 * group + first, block); });
    const auto before = [&](int group_end, int bin_end) {
      const int groups = __shfl_sync(kAllLanes, group_end, group - 1),
                bins = __shfl_up_sync(kAllLanes, bin_end, 1);
      return lane > 0 ? bins : group > 0 ? groups : 0;
    };
    const int all = before(ends.all, after.all), earlier = before(ends.earlier, after.earlier);
    if (all < k && k <= after.all)
      cut_ = {4u * (32 * group + lane), k - all, after.all - all, earlier, after.earlier - earlier};
  }
};

}  // namespace fi::topk
