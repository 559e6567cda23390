// Unsorted topk. Each block of a cluster takes a run of the row's tiles.
//
// 1. They count the values in a histogram, and find the bin of the k-th. Its values are the candidates.
// 2. Each lists the ids of its candidates and of its values in better bins, in the order of the row.
// 3. They exchange the candidates' keys, rank them, and strike the losers from their lists.
// 4. Each writes its list.
//
// Too many candidates to rank are taken to be equal, so that the first ones win. If their keys then show that
// they are not, steps 1 and 2 repeat over the range of those keys, which shrinks 256-fold or more.
#include "cuda/launch.h"
#include "topk/histogram.cuh"
#include "topk/results.cuh"
#include "topk/team.cuh"

namespace fi::topk {
namespace {

using cuda::kAllLanes;

constexpr int kMaxWarps = 32, kMaxCandidates = 256;

__device__ bool is_crowded(const Cut& cut) { return cut.candidates > kMaxCandidates; }

// What the host chooses from the shape of x.
struct Layout {
  int cluster_log2, warps_log2;
  bool prefetches;
};

struct Shared {
  Histogram histogram;
  alignas(16) uint32_t keys[kMaxCandidates];  // The whole row's candidates in its order, then zeros.
  uint16_t places[kMaxCandidates];            // Where this block's are in its list.
  uint32_t warp_sums[2][kMaxWarps];
  uint32_t range[2];                // The least and the largest key of this block's crowded candidates.
  uint32_t ranges[2][kMaxCluster];  // Every block's.
  int losers[kMaxWarps + 1];        // Ahead of what this block writes, then in each warp's part.
  Extent row;
  cuda::Mbarrier inbox;
  int list[];  // Room for k ids and the candidates.

  // For the histogram's warps, before a barrier.
  __device__ void init() {
    histogram.init();
    if (threadIdx.x < kMaxCandidates / 4) reinterpret_cast<uint4*>(keys)[threadIdx.x] = {};
    if (threadIdx.x <= kMaxWarps) losers[threadIdx.x] = 0;
    if (threadIdx.x == 0) inbox.init(1);
  }
};

// Counts backwards, so that `packed` is left with those of the warp's first tile.
template <DType kType>
__device__ __forceinline__ void count_values(const Share<kType>& share, float sample, Binning& binning,
                                             PackedBins& packed, Shared& s) {
  const int warps = share.warps();
#pragma unroll 1
  for (int tile = share.last_tile(); tile >= share.first; tile -= warps) {
    Words bins;
    packed.inside = share.tiles.load(tile, bins);
    if (tile - warps >= share.first) share.tiles.prefetch(tile - warps);
    if (!binning.is_chosen()) binning = Binning::around(sample);
    binning.map(bins);
#pragma unroll
    for (uint32_t bin : bins) atomicAdd(s.histogram.count_of(bin), 1);
    packed.pack(bins);
    if (~packed.inside) {
      uint32_t filler[] = {kMinusInfinity};
      binning.map(filler);
      atomicSub(s.histogram.count_of(filler[0]), __popc(~packed.inside));
    }
  }
}

// Widens `range` to hold the keys of a tile's `chosen` values.
template <DType kType>
__device__ __forceinline__ void widen(const Tiles<kType>& tiles, int tile, uint32_t chosen, uint32_t* range) {
  Words x;
  tiles.load(tile, x);
  float least = NAN, most = -INFINITY;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (!(chosen >> i & 1)) continue;
    least = fminf(least, __uint_as_float(x[i]));
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(most) : "f"(__uint_as_float(x[i])));
  }
  const uint32_t low = __reduce_min_sync(kAllLanes, key_of(least)),
                 high = __reduce_max_sync(kAllLanes, key_of(most));
  if (threadIdx.x % 32 == 0) atomicMin(range, low), atomicMax(range + 1, high);
}

// Appends `first + i` for each bit i. A loop is shorter only while every lane has few.
__device__ __forceinline__ void append_ids(int* to, uint32_t bits, int first) {
  if (__any_sync(kAllLanes, __popc(bits) > 5)) {
    // An address cannot change until its store has read it, so each byte of `bits` has its own.
    uint32_t addresses[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) addresses[j] = cuda::smem_address(to + __popc(bits & ~(~0u << 8 * j)));
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int bit = i % 4 * 8 + i / 4;
      if (bits >> bit & 1)
        asm volatile("st.shared.u32 [%0], %1; add.u32 %0, %0, 4;"
                     : "+r"(addresses[i % 4])
                     : "r"(first + bit)
                     : "memory");
    }
  } else {
#pragma unroll 1
    for (; bits; bits &= bits - 1) *to++ = first + __ffs(bits) - 1;
  }
}

struct Listed {
  int better, candidates;
};

// Step 2. Ends with a barrier.
template <DType kType>
__device__ __forceinline__ Listed list_ids(const Share<kType>& share, const Binning& binning, const Cut& cut,
                                           PackedBins& packed, Shared& s) {
  const int lane = threadIdx.x % 32, warp = share.warp, warps = share.warps();
  const int quota = is_crowded(cut) ? greater(cut.wanted - cut.candidates_earlier, 0) : kMaxCandidates;
  Listed done{};
#pragma unroll 1
  for (int tile = share.first + warp, parity = 0; tile - warp < share.end; tile += warps, parity ^= 1) {
    uint32_t better = 0, candidates = 0;
    if (tile < share.end) {
      if (tile + warps < share.end) share.tiles.prefetch(tile + warps);
      if (tile - warp > share.first) {
        Words bins;
        packed.inside = share.tiles.load(tile, bins);
        binning.map(bins);
        packed.pack(bins);
      }
      better = packed.before(cut.bin);
      candidates = packed.before(cut.bin + 4) & ~better;
      if (is_crowded(cut) && __any_sync(kAllLanes, candidates)) widen(share.tiles, tile, candidates, s.range);
      better = in_order(better), candidates = in_order(candidates);
    }

    // Both counts in one word.
    const uint32_t own = __popc(better) | __popc(candidates) << 16, inclusive = cuda::warp_inclusive_sum(own);
    if (lane == 31) s.warp_sums[parity][warp] = inclusive;
    __syncthreads();
    const uint32_t sums = lane < warps ? s.warp_sums[parity][lane] : 0,
                   all = __reduce_add_sync(kAllLanes, sums);
    const uint32_t before = __reduce_add_sync(kAllLanes, lane < warp ? sums : 0) + inclusive - own;
    int number = lesser<int>(done.candidates + (before >> 16), quota);
    const int place = done.better + (before & 0xffff) + number;
    done = {done.better + int(all & 0xffff), lesser<int>(done.candidates + (all >> 16), quota)};

    if (is_crowded(cut)) {
      if (number == quota) candidates = 0;
      while (number + __popc(candidates) > quota) candidates ^= 0x80000000 >> __clz(candidates);
    } else {
      for (uint32_t rest = candidates; rest; rest &= rest - 1)
        s.places[number++] = place + __popc((better | candidates) & ~rest & (rest - 1));
    }
    append_ids(s.list + place, better | candidates, share.tiles.first_id(tile));
  }
  __syncthreads();
  return done;
}

// Every block sends its range even if it is empty. Having them all, a block knows that none reads its
// histogram.
template <DType kType>
__device__ __forceinline__ void exchange_keys(const Team& team, const Extent& row, const Cut& cut, int own,
                                              int pass, Shared& s) {
  const Cluster& cluster = team.cluster;
  const int target = threadIdx.x & (cluster.size() - 1), first = threadIdx.x >> cluster.size_log2;
  const auto send = [&](uint32_t& to, uint32_t key) {
    cluster.size_log2 ? Cluster::send(&to, key, target, s.inbox) : void(to = key);
  };
#pragma unroll 1
  for (int i = first; i < own && !is_crowded(cut); i += team.threads() >> cluster.size_log2) {
    const float value = cuda::load_float(kType, row.data + s.list[s.places[i]] * size_of(kType));
    send(s.keys[cut.candidates_earlier + i], key_of(value));
  }
  // The last threads are the least likely to have a candidate.
  if (const int i = (team.threads() >> cluster.size_log2) - 1 - first; i < 2)
    send(s.ranges[i][cluster.rank], s.range[i]);
  __syncthreads();  // No thread still reads the list, from which losers are struck next.
  if (!cluster.size_log2) return;
  Cluster::receive(2 * cluster.size() + (is_crowded(cut) ? 0 : cut.candidates), pass, s.inbox);
  cluster.sync_for_racecheck();
}

// 1 or 0. As a carry, this takes half the instructions of a comparison that is counted.
__device__ __forceinline__ int is_above(uint32_t key, uint32_t bound) {
  int carry;
  asm("{ .reg .u32 t; add.cc.u32 t, %1, %2; addc.u32 %0, 0, 0; }" : "=r"(carry) : "r"(key), "r"(~bound));
  return carry;
}

// Four lanes rank a candidate. Each warp will write `part` places of the list. Ends with a barrier.
__device__ __forceinline__ void strike_losers(const Team& team, const Cut& cut, int own, int part,
                                              Shared& s) {
  const int count = cut.candidates_earlier + own, quarter = threadIdx.x % 4;
  const float per_place = __fdividef(1, part), offset = 1 - (team.writers.rank << team.warps_log2);
#pragma unroll 1
  for (int first = 8 * team.warp; first < count; first += 8 * team.warps()) {
    const int i = first + threadIdx.x % 32 / 4, neighbour = (i & ~3) + quarter;
    const int place = i < cut.candidates_earlier ? -1 : s.places[i - cut.candidates_earlier];
    const uint32_t key = s.keys[i];
    int beaten_by = neighbour < i && s.keys[neighbour] == key;
#pragma unroll 1
    for (int j = 0; j < cut.candidates; j += 64) {
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const int at = j + 16 * step + 4 * quarter;
        const uint4 others = *reinterpret_cast<const uint4*>(s.keys + at);
        const uint32_t bound = key - (at + 3 < i);  // An earlier equal key wins too.
        beaten_by += is_above(others.x, bound) + is_above(others.y, bound) + is_above(others.z, bound) +
                     is_above(others.w, bound);
      }
    }
    beaten_by += __shfl_xor_sync(kAllLanes, beaten_by, 1);
    beaten_by += __shfl_xor_sync(kAllLanes, beaten_by, 2);
    if (quarter || i >= count || beaten_by < cut.wanted) continue;
    if (place >= 0) s.list[place] = -1;
    atomicAdd(s.losers + clamp(int((place + 0.5f) * per_place + offset), 0, kMaxWarps), 1);
  }
  __syncthreads();
}

// Writes the results of the ids among the list's first `count` that are not struck, from `place` on.
template <DType kType>
__device__ __forceinline__ void write_list(const Team& team, const Results<kType>& results, int count,
                                           int place, Shared& s) {
  constexpr int kBatch = 3;
  const int lane = threadIdx.x % 32, part = team.part_of(count);
  const int first = (team.writers.rank << team.warps_log2 | team.warp) * part,
            end = lesser(first + part, count);
  if (first >= end) return;
  place += first - __reduce_add_sync(kAllLanes, lane <= team.warp ? s.losers[lane] : 0);
#pragma unroll 1
  for (int at = first; at < end; at += 32 * kBatch) {
    int ids[kBatch], places[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) ids[i] = 32 * i < end - at - lane ? s.list[at + lane + 32 * i] : -1;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t writers = __ballot_sync(kAllLanes, ids[i] >= 0);
      places[i] = place + __popc(writers & ~(~0u << lane));
      place += __popc(writers);
    }
    results.template write<false>(ids, places);
  }
}

// For a row of k values or fewer, which all win.
template <DType kType>
__device__ __forceinline__ void write_whole_row(const Team& team, const Results<kType>& results, int length,
                                                int k) {
  constexpr int kBatch = 4;
#pragma unroll 1
  for (int first = 32 * kBatch * (team.warp << team.cluster.size_log2 | team.cluster.rank); first < k;
       first += kBatch * team.threads() << team.cluster.size_log2) {
    int ids[kBatch], places[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      places[i] = first + 32 * i + threadIdx.x % 32;
      ids[i] = places[i] < length ? places[i] : -1;
    }
    results.template write<true>(ids, places);
  }
}

// Brings the pages of a block's tiles into L2, unless they are so small that most would not be used.
template <DType kType>
__device__ __forceinline__ void prefetch_pages(const BlockTables& tables, const Extent& row,
                                               const Share<kType>& share) {
  if (tables.page_size.value < 16 || share.first >= share.end) return;
  const int last = tables.page_size.quotient(lesser(kTile * share.end, row.length) - 1);
  const int entry = tables.page_size.quotient(kTile * share.first) + 16 * (threadIdx.x % 32);
  if (entry < last + 16)
    cuda::prefetch_l2(tables.pages_of(row.request).data + lesser(entry, last) * tables.pages.stride);
}

// Sets up shared memory and waits for the previous kernel. One warp reads the row's extent for all.
template <DType kType>
__device__ __forceinline__ Extent begin(const SelectParams& p, const Layout& layout, uint32_t index,
                                        const Team& team, Shared& s) {
  const bool reads = team.warp == lesser(Histogram::kWarps, team.warps() - 1);
  if (reads) Extent::prefetch(p, index);
  if (team.warp < Histogram::kWarps) {
    // With few rows, reading past a short one costs less than waiting for its length.
    if (layout.prefetches && team.cluster.rank == 0 && 32 * threadIdx.x < p.columns)
      cuda::prefetch_l2(p.x.row(index) + 32 * threadIdx.x * size_of(kType));
    s.init();
  }
  if (team.cluster.size_log2) Cluster::announce_start();
  cuda::pdl_wait();
  cuda::pdl_launch_dependents();
  if (reads) {
    const Extent row = Extent::of(p, index, kType);
    if (threadIdx.x % 32 == 0) s.row = row;
  }
  __syncthreads();
  Extent row = s.row;
  __builtin_assume(__isGlobal(row.data));
  return row;
}

// Accepted spills: a few words, where 64 registers let 1,024 threads each load 32 values at once.
template <DType kType>
__global__ void __launch_bounds__(32 * kMaxWarps, 1)
    unsorted_kernel(const __grid_constant__ SelectParams p, const __grid_constant__ Layout layout) {
  extern __shared__ __align__(16) char memory[];
  Shared& s = *reinterpret_cast<Shared*>(memory);
  const uint32_t index = blockIdx.x >> layout.cluster_log2;
  const Cluster cluster{layout.cluster_log2, int(blockIdx.x - (index << layout.cluster_log2))};
  const Team launched{cluster, layout.warps_log2, cuda::warp_index()};
  const Extent row = begin<kType>(p, layout, index, launched, s);
  if (row.length <= p.k) return write_whole_row<kType>(launched, {p, index, row}, row.length, p.k);

  // The warps that a short row does not need leave first, as they would slow the others.
  const auto tiles = Tiles<kType>::of(row);
  if (launched.warp >= kFewTiles && tiles.count() <= kFewTiles) return;
  const auto share = Share<kType>::of(tiles, launched);
  if (share.cluster.size_log2) Cluster::wait_for_start();
  if (share.warp >= share.warps()) return;
  const int lane = threadIdx.x % 32;
  const float sample = cuda::load_float(kType, row.data + (2 * lane + 1) * row.length / 64 * size_of(kType));

  int count, place;
  Binning binning;
#pragma unroll 1
  for (int pass = 0;; ++pass) {
    PackedBins packed;
    count_values(share, sample, binning, packed, s);
    if (p.tables.given && share.warp == share.warps() - 1) prefetch_pages(p.tables, row, share);
    if (threadIdx.x == 0) s.range[0] = ~0u, s.range[1] = 0;
    const Cut cut = s.histogram.find_cut(share.cluster, share.warp, p.k, pass);
    const Listed listed = list_ids(share, binning, cut, packed, s);
    exchange_keys<kType>(share, row, cut, listed.candidates, pass, s);
    count = listed.better + listed.candidates;
    if (!is_crowded(cut)) {
      place = cut.better_earlier + cut.candidates_earlier;
      if (count > 0) strike_losers(share, cut, listed.candidates, share.part_of(count), s);
      break;
    }
    place = cut.better_earlier + lesser(cut.candidates_earlier, cut.wanted);
    const uint32_t low = __reduce_min_sync(kAllLanes, s.ranges[0][lane & (share.cluster.size() - 1)]);
    const uint32_t high = __reduce_max_sync(kAllLanes, s.ranges[1][lane & (share.cluster.size() - 1)]);
    if (low == high) break;
    binning = Binning::between(low, high);
    s.histogram.clear();
    __syncthreads();
  }
  write_list<kType>(share, {p, index, row}, count, place, s);
}

// A cluster lies within one GPC, so the largest cannot use the whole GPU. An H100 took 7.4 us for 16 rows of
// 64k in clusters of 4, and 8.3 in clusters of 8.
int choose_cluster_log2(const SelectParams& p, const DeviceCaps& device) {
  const auto fits = [&](int size) {
    return size <= kMaxCluster && p.rows * size <= device.multiprocessors * (size > 4 ? 7 : 8) / 8;
  };
  int log2 = 0;
  while (device.clusters && fits(2 << log2) && p.columns >> log2 > 4 * kTile) ++log2;
  return log2;
}

}  // namespace

void select_unsorted_cuda(const SelectParams& p, Gpu gpu) {
  const DeviceCaps& device = cuda::device_caps(gpu.index);
  const int sms = device.multiprocessors, cluster_log2 = choose_cluster_log2(p, device);
  const int64_t blocks = p.rows << cluster_log2;
  // Whether each block can have a multiprocessor to itself, or else half of one, which suits rows that may be
  // short.
  const bool exclusive = blocks <= (cluster_log2 > 1 ? sms * 7 / 8 : sms);
  const bool paired = !exclusive && blocks <= (p.per_row[kLengths].data ? 4 : 2) * sms;
  const int tiles = ceil_div(p.columns >> cluster_log2, kTile);
  const Layout layout{cluster_log2, clamp(ceil_log2(tiles), blocks > 4 * sms ? 2 : 3, paired ? 4 : 5),
                      blocks <= sms};
  int bytes = sizeof(Shared) + 4 * (p.k + kMaxCandidates);
  // The scheduler would put two of a cluster's blocks on one multiprocessor and leave another idle: 10.9 us
  // against 9.1 for 64 rows of 32k.
  if (exclusive && cluster_log2) bytes = greater(bytes, device.shared_per_multiprocessor / 2);
  const cuda::Grid grid{blocks, 32 << layout.warps_log2, bytes, 1 << cluster_log2};
  if (p.dtype == DType::f16) return cuda::launch<unsorted_kernel<DType::f16>>(grid, gpu, p, layout);
  if (p.dtype == DType::bf16) return cuda::launch<unsorted_kernel<DType::bf16>>(grid, gpu, p, layout);
  cuda::launch<unsorted_kernel<DType::f32>>(grid, gpu, p, layout);
}

}  // namespace fi::topk
