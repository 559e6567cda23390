// topk, but for what unsorted.cu takes. A long row is cut into chunks, and the k best values all lie in the k
// chunks with the best maxima. So a cluster streams the row once for the maxima, and its first block picks
// the best chunks and then the best values in those. Neither list's length depends on the data.
#include "cuda/cluster.cuh"
#include "cuda/launch.h"
#include "cuda/memory.cuh"
#include "topk/radix.cuh"
#include "topk/row.cuh"
#include "topk/warp.cuh"

namespace fi::topk {
namespace {

using cuda::kAllLanes;

// The value is read again, since a key has lost the sign of a zero. An id of -1 pads.
__device__ __forceinline__ void write_result(const SelectParams& p, DType type, int64_t row,
                                             const Extent& extent, int place, int id) {
  const char* from = extent.data + id * size_of(type);
  bool bad = extent.bad;
  if (p.tables.given && id >= 0) {
    id = p.tables.slot(p.tables.pages_of(extent.request)[p.tables.page_size.quotient(id)], id);
    bad = id < 0;
  }
  reinterpret_cast<int*>(p.ids.row(row))[place] = id;
  if (!p.values.data) return;
  char* to = p.values.row(row) + place * size_of(type);
  if (id < 0) {
    cuda::store_float(type, to, bad ? NAN : -INFINITY);
  } else if (type == DType::f32) {
    *reinterpret_cast<uint32_t*>(to) = *reinterpret_cast<const uint32_t*>(from);
  } else {
    *reinterpret_cast<uint16_t*>(to) = *reinterpret_cast<const uint16_t*>(from);
  }
}

template <int kCount>
__global__ void __launch_bounds__(32 * kWarpsPerBlock)
    short_rows_kernel(const __grid_constant__ SelectParams p) {
  __shared__ uint32_t shared[kWarpsPerBlock][32 * kCount];
  const int warp = cuda::warp_index(), lane = threadIdx.x % 32;
  const int64_t row = int64_t{blockIdx.x} * kWarpsPerBlock + warp;
  cuda::pdl_wait();
  cuda::pdl_launch_dependents();
  if (row >= p.rows) return;
  const Extent extent = Extent::of(p, row, p.dtype);
  const int length = extent.length;
  LaneValues<kCount> raw;
  raw.load(p.dtype, extent.data, kCount * lane, length, 0);
  float values[kCount];
  raw.widen(p.dtype, values);
  uint32_t keys[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) keys[i] = kCount * lane + i < length ? key_of(values[i]) : 0;
  const int k = lesser(p.k, length);
  const int id = p.dtype == DType::f32 ? select_long_keys(keys, k, shared[warp]) : select_short_keys(keys, k);
  int place = p.sorted || lane >= k ? lane : 0;
  for (int other = 0; !p.sorted && other < k; ++other)
    place += __shfl_sync(kAllLanes, id, other) < id && lane < k;
  if (lane < p.k) write_result(p, p.dtype, row, extent, place, lane < k ? id : -1);
}

// A row as aligned vectors of 16 bytes. The first and the last may reach past it.
template <DType kType>
struct Row {
  static constexpr int kBytes = size_of(kType), kWidth = 16 / kBytes;

  const uint4* data;
  int skew, end;  // The row's elements, counted from `data`.

  static __device__ Row of(const char* start, int length) {
    const int skew = reinterpret_cast<uintptr_t>(start) % 16 / kBytes;
    return {reinterpret_cast<const uint4*>(start - skew * kBytes), skew, skew + length};
  }

  __device__ int vectors() const { return ceil_div<unsigned>(end, kWidth); }
  __device__ bool covers(int vector) const { return vector * kWidth >= skew && (vector + 1) * kWidth <= end; }
  __device__ uint4 load(int vector) const { return covers(vector) ? data[vector] : uint4{}; }

  // `raw` is what `load` gave.
  __device__ __forceinline__ void keys(int vector, uint4 raw, uint32_t (&out)[kWidth]) const {
    const uint32_t words[] = {raw.x, raw.y, raw.z, raw.w};
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float2 pair = kBytes == 4 ? float2{} : cuda::unpack(kType, words[i / 2]);
      out[i] = key_of(kBytes == 4 ? __uint_as_float(words[i % 4]) : i % 2 ? pair.y : pair.x);
    }
    if (covers(vector)) return;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const int at = vector * kWidth + i;
      out[i] = at >= skew && at < end
                   ? key_of(cuda::load_float(kType, reinterpret_cast<const char*>(data) + at * kBytes))
                   : 0;
    }
  }
};

struct Maxima {
  static constexpr int kWidth = 4;
  const uint32_t* data;
  int count;  // Zeros fill the last group.

  __device__ int groups() const { return ceil_div<unsigned>(count, kWidth); }
  __device__ int keys(int group, uint32_t (&out)[kWidth]) const {
    const uint4 x = reinterpret_cast<const uint4*>(data)[group];
    out[0] = x.x, out[1] = x.y, out[2] = x.z, out[3] = x.w;
    return kWidth * group;
  }
};

template <DType kType>
struct Candidates {
  static constexpr int kWidth = Row<kType>::kWidth;
  Row<kType> row;
  const uint16_t* chunks;
  int count, chunk_log2;

  __device__ int groups() const { return count << chunk_log2; }
  __device__ int vector(int group) const {
    return group + ((chunks[group >> chunk_log2] - (group >> chunk_log2)) << chunk_log2);
  }
  __device__ int keys(int group, uint32_t (&out)[kWidth]) const {
    const int at = vector(group);
    row.keys(at, row.load(at), out);
    return kWidth * at - row.skew;
  }
};

constexpr int kLoadsInFlight = 4, kMaxClusterLog2 = 3;
// What the whole grid brings into L2 ahead of the dependency wait.
constexpr int kPrefetchBytes = 4 << 20;

struct Layout {
  int chunk_log2;  // Vectors per chunk, up to a warp's.
  int cluster_log2;
  int slack;        // How many chunks beyond k may be kept, which saves finding the exact k-th.
  int list_offset;  // In shared memory, after the maxima, whose space the sort takes over.
  int prefetch_vectors;
};

// Writes the maxima of this block's share of the chunks, and widens `range` to hold them.
template <DType kType>
__device__ __forceinline__ void find_maxima(const Row<kType>& row, const Layout& layout, int rank,
                                            uint32_t* maxima, uint2* range) {
  const int lanes = 1 << layout.chunk_log2, stride = blockDim.x << layout.cluster_log2;
  const int end = (row.vectors() + 4 * lanes - 1) & -(4 * lanes);
  uint32_t low = ~0u, high = 0;
#pragma unroll 1
  for (int first = rank * blockDim.x + threadIdx.x; (first & ~31) < end; first += kLoadsInFlight * stride) {
    uint4 raw[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) raw[i] = row.load(first + i * stride);
    uint32_t best[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if ((first + i * stride) * row.kWidth >= row.end) continue;
      uint32_t keys[Row<kType>::kWidth];
      row.keys(first + i * stride, raw[i], keys);
#pragma unroll
      for (uint32_t key : keys) best[i] = max(best[i], key);
    }
#pragma unroll 1
    for (int bit = 1; bit < lanes; bit *= 2) {
#pragma unroll
      for (uint32_t& key : best) key = max(key, __shfl_xor_sync(kAllLanes, key, bit));
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int vector = first + i * stride;
      if (vector < end && (vector & (lanes - 1)) == 0) maxima[vector >> layout.chunk_log2] = best[i];
      low = min(low, best[i] - 1), high = max(high, best[i]);
    }
  }
  low = __reduce_min_sync(kAllLanes, low), high = __reduce_max_sync(kAllLanes, high);
  if (threadIdx.x % 32 == 0) range[threadIdx.x / 32] = {low, high};
}

template <DType kType>
__global__ void __launch_bounds__(kMaxThreads)
    long_rows_kernel(const __grid_constant__ SelectParams p, const __grid_constant__ Layout layout) {
  constexpr int kMaxWarps = kMaxThreads / 32 << kMaxClusterLog2;
  __shared__ Radix radix;
  __shared__ uint2 ranges[kMaxWarps];  // Each warp's least maximum less 1, and its largest.
  extern __shared__ __align__(16) uint32_t maxima[];
  const int64_t index = blockIdx.x >> layout.cluster_log2;
  const int rank = blockIdx.x & ((1 << layout.cluster_log2) - 1), warps = blockDim.x / 32;
  radix.init();
  const auto whole = Row<kType>::of(p.x.row(index), p.columns);
  for (int at = 8 * (rank * blockDim.x + threadIdx.x); at < lesser(whole.vectors(), layout.prefetch_vectors);
       at += 8 * blockDim.x << layout.cluster_log2) {
    cuda::prefetch_l2(whole.data + at);
  }
  if (layout.cluster_log2)
    cuda::cluster_sync();  // The first block must have started before others write to it.
  cuda::pdl_wait();
  cuda::pdl_launch_dependents();

  const Extent extent = Extent::of(p, index, kType);
  const auto row = Row<kType>::of(extent.data, extent.length);
  find_maxima(row, layout, rank, cuda::map_shared_rank(maxima, 0),
              cuda::map_shared_rank(ranges, 0) + rank * warps);
  layout.cluster_log2 ? cuda::cluster_sync() : __syncthreads();
  if (rank > 0) return;

  const int k = lesser(p.k, extent.length);
  for (int place = k + threadIdx.x; place < p.k; place += blockDim.x)
    write_result(p, kType, index, extent, place, -1);
  if (k == 0) return;
  uint32_t low = ~0u, high = 0;
  for (int i = threadIdx.x % 32; i < warps << layout.cluster_log2; i += 32) {
    low = min(low, ranges[i].x), high = max(high, ranges[i].y);
  }
  low = __reduce_min_sync(kAllLanes, low) + 1, high = __reduce_max_sync(kAllLanes, high);

  const Maxima all{maxima, ((row.vectors() - 1) >> layout.chunk_log2) + 1};
  const bool filters = all.count > k + layout.slack;
  const Threshold best_chunks =
      filters ? radix.narrow(all, low, high, k, layout.slack) : Threshold{1, INT32_MAX};
  uint16_t* const chunks = reinterpret_cast<uint16_t*>(maxima) + layout.list_offset / 2;
  const int count =
      radix.gather(all, best_chunks, [&](int place, uint32_t, int chunk) { chunks[place] = chunk; });

  const Candidates<kType> candidates{row, chunks, count, layout.chunk_log2};
  Radix::for_each_group(candidates.groups(), [&](int group) {
    if (const int at = candidates.vector(group); row.covers(at)) cuda::prefetch_l1(row.data + at);
  });
  const Threshold best = radix.narrow(candidates, best_chunks.key, high, k, 0);
  uint64_t* const words = reinterpret_cast<uint64_t*>(maxima);
  const int padded = p.sorted ? 1 << (32 - __clz(k - 1)) : k;
  for (int place = k + threadIdx.x; place < padded; place += blockDim.x) words[place] = 0;
  radix.gather(candidates, best,
               [&](int place, uint32_t key, int id) { words[place] = uint64_t{key} << 32 | uint32_t(~id); });
  if (p.sorted) sort_descending(words, padded);
  for (int place = threadIdx.x; place < k; place += blockDim.x)
    write_result(p, kType, index, extent, place, ~int(words[place]));
}

template <DType kType>
void launch_long_rows(const SelectParams& p, Gpu gpu) {
  constexpr int kWidth = Row<kType>::kWidth;
  const DeviceCaps& device = cuda::device_caps(gpu.index);
  const int vectors = p.columns / kWidth + 2, k = lesser(p.k, p.columns);
  // Larger chunks mean fewer maxima but more candidates, and a candidate costs a few times as much.
  const int most_chunks =
      device.shared_per_block > kPortableSharedBytes ? 1 << 15 : 1 << 14;  // What shared memory holds.
  Layout layout{};
  const auto chunks = [&] { return (vectors >> layout.chunk_log2) + 1; };
  const auto candidates = [&] { return k * kWidth << layout.chunk_log2; };
  while (layout.chunk_log2 < 5 && (chunks() > 4 * candidates() || chunks() > most_chunks + 4))
    ++layout.chunk_log2;
  layout.slack = k / 4;

  const int longest = greater(chunks(), lesser(candidates(), p.columns));
  const int threads = clamp(1 << ceil_log2(greater(longest / 8, vectors / 16)), 128, kMaxThreads);
  while (device.clusters && layout.cluster_log2 < kMaxClusterLog2 &&
         p.rows << (layout.cluster_log2 + 1) <= device.multiprocessors &&
         vectors >= kLoadsInFlight * threads << (layout.cluster_log2 + 1)) {
    ++layout.cluster_log2;
  }
  layout.prefetch_vectors = kPrefetchBytes / 16 / p.rows;
  layout.list_offset = 16 * greater(chunks() / 4 + 2, ceil_div(1 << ceil_log2(k), 2));
  const cuda::Grid grid{p.rows << layout.cluster_log2, threads, layout.list_offset + 2 * (k + layout.slack),
                        1 << layout.cluster_log2};
  cuda::launch<long_rows_kernel<kType>>(grid, gpu, p, layout);
}

// Chunks save a second pass over a long row. That is worth their steps, which one block takes, only if there
// are many rows and few of their values win. Given lengths, a wide row may well be short.
bool chunks_pay(const SelectParams& p, const DeviceCaps& device) {
  const bool few_rows = device.clusters && 8 * p.rows <= device.multiprocessors;
  return !few_rows && p.columns > greater(128 * p.k, 8192) && !(p.per_row[kLengths].data && p.k >= 512);
}

}  // namespace

void select_cuda(const SelectParams& p, Gpu gpu) {
  if (p.columns <= kMaxExperts && p.k <= kMaxExpertsPerToken) {
    return with_lane_count(p.columns, [&]<int kCount> {
      cuda::launch<short_rows_kernel<kCount>>(
          {ceil_div<int64_t>(p.rows, kWarpsPerBlock), 32 * kWarpsPerBlock}, gpu, p);
    });
  }
  if (!p.sorted && !chunks_pay(p, cuda::device_caps(gpu.index))) return select_unsorted_cuda(p, gpu);
  if (p.dtype == DType::f16) return launch_long_rows<DType::f16>(p, gpu);
  if (p.dtype == DType::bf16) return launch_long_rows<DType::bf16>(p, gpu);
  launch_long_rows<DType::f32>(p, gpu);
}

}  // namespace fi::topk
