// indexer_scores on a GPU, for any `Product`: keys are a product's rows, and the tokens' heads its columns.
//
// A CTA of 8 warps takes one range of schedule.h, and two CTAs share an SM, so that one computes while the
// other changes units. A unit's queries stay in shared memory. Each warp copies its own 16 keys at a time
// through a ring of its own, so the mainloop has no barrier. It moves them to registers, refills the stage,
// and passes them over all the unit's columns. The tensor cores are kept busy by the SM's other warps, not by
// a pipeline. The grid's last CTA has no range, and writes the lengths.
//
// A `Product` has the types of q and of its operands, its capacity in columns, `publish`, which makes a
// thread's part of the queries visible to it, and `multiply`, which all warps of a warpgroup call together.
#pragma once

#include "cuda/launch.h"
#include "indexer/plan.cuh"
#include "indexer/steps.cuh"

namespace fi::indexer {

// Both are in flight while a warp computes: 64 KB on an SM. A third stage was slower on an H100.
constexpr int kStages = 2;

struct Launch {
  Tiling tiling;
  Divisor batch;
  cuda::CachePolicy policy;
};

template <class Product>
struct alignas(cuda::kAtomBytes) Shared {
  typename Product::Queries queries;
  KeyTile keys[kWarps][kStages];
  Plan plan;
};

template <class Product, bool kUsual>
__device__ __forceinline__ void run_segment(const Params& p, const Launch& l, Shared<Product>& shared,
                                            int request, const Segment& s) {
  constexpr int kStride = kWarps * kWarpKeys;
  const int warp = cuda::warp_index();
  const Indices row = p.table_row(request);
  // The key that this lane loads next, whose page is looked up one tile ahead.
  int next = s.begin + warp * kWarpKeys + (kUsual ? 0 : threadIdx.x % kWarpKeys);
  IndexWords page = page_of(p, row, next, next < s.end);
  // Not by `warp`: ptxas 13.0 emits a bad cp.async when it has both a cache policy and a uniform offset.
  KeyTile* ring = shared.keys[threadIdx.x / 32];
  const auto load_next = [&](KeyTile& tile) {
    kUsual ? tile.load_from_page(p, page, next, l.policy) : tile.load_by_row(p, page, next, l.policy);
    cuda::cp_async_commit();
    next += kStride;
    page = page_of(p, row, next, next < s.end);
  };

  __syncthreads();  // No warp still reads the last segment's queries or keys.
  shared.queries.template load<Product::kType, kUsual>(p, l.tiling, s);
  cuda::cp_async_commit();
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) load_next(ring[stage]);
  cuda::cp_async_wait<kStages>();
  shared.queries.template arrange<Product::kType>(l.tiling, s);
  Product::publish();
  __syncthreads();

  const int columns = l.tiling.blocks(s.tokens) * kBlockColumns, paired = columns & ~kBlockColumns;
  int stage = 0;
#pragma unroll 1
  for (int key = s.begin + warp * kWarpKeys; key - (warp & 3) * kWarpKeys < s.end; key += kStride) {
    KeyTile& tile = ring[stage];
    stage = stage + 1 < kStages ? stage + 1 : 0;
    cuda::cp_async_wait<kStages - 1>();
    __syncwarp();
    const KeyFragments<Product::kOperand> keys(tile);
    __syncwarp();
    load_next(tile);
    if (paired < columns)
      run_steps<Product, kBlockColumns>(p, l.tiling, s, shared.queries, keys, key, paired, columns);
    if (paired > 0)
      run_steps<Product, 2 * kBlockColumns>(p, l.tiling, s, shared.queries, keys, key, 0, paired);
  }
}

// In a `kUsual` call, q and the pages are aligned, and the page size is a multiple of 16.
template <class Product, bool kUsual>
__global__ void __launch_bounds__(kThreads, 2)
    scores_kernel(const __grid_constant__ Params p, const __grid_constant__ Launch l) {
  extern __shared__ __align__(cuda::kAtomBytes) char memory[];
  auto& shared = *reinterpret_cast<Shared<Product>*>(memory);
  const Tiling& t = l.tiling;
  prefetch_inputs(p, l.batch);
  cuda::pdl_wait();
  cuda::pdl_launch_dependents();

  const int last_pass = blockIdx.x < t.ranges ? (p.batch - 1) >> ceil_log2(kThreads) : -1;
#pragma unroll 1
  for (int pass = -last_pass; pass <= last_pass; ++pass) {
    const int first = abs(pass) * kThreads;
    int i = shared.plan.make(p, t, pass, pass == -last_pass);
#pragma unroll 1
    for (; pass >= 0 && i < lesser(kThreads, p.batch - first); ++i) {
      const Part& part = shared.plan.parts[i];
#pragma unroll 1
      for (int unit = cuda::uniform(part.begin.unit); unit <= cuda::uniform(part.end.unit); ++unit) {
        Segment s = part.units.segment(t, unit, part.begin, part.end);
        for (int* x : {&s.last_token, &s.tokens, &s.keys, &s.begin, &s.end}) *x = cuda::uniform(*x);
        if (s.begin < s.end) run_segment<Product, kUsual>(p, l, shared, first + i, s);
      }
      if (cuda::uniform(part.ends_range)) return;
    }
    __syncthreads();  // No warp still reads the plan.
  }
  if (blockIdx.x == t.ranges) write_lengths(p);
}

template <class Product>
void launch(const Params& p, Gpu gpu) {
  const DeviceCaps& device = cuda::device_caps(gpu.index);
  // The driver keeps 1 KB for each CTA.
  constexpr int kBytes = sizeof(Shared<Product>);
  const int ctas = device.multiprocessors * (2 * (kBytes + 1024) <= device.shared_per_multiprocessor ? 2 : 1);
  const Tiling t = Tiling::of(p, Product::kColumns, Product::kBlockCost, greater(ctas - 1, 1));
  // Keys that only one unit reads need not stay in L2.
  const bool read_once = p.tokens <= int64_t{p.batch} << t.token_bits;
  const Launch l{t, Divisor(p.batch), read_once ? cuda::CachePolicy::evict_first : cuda::CachePolicy::normal};
  const cuda::Grid grid{t.ranges + 1, kThreads, kBytes};
  if (p.q_aligned && p.cache_aligned && p.page_size.value % kWarpKeys == 0)
    return cuda::launch<scores_kernel<Product, true>>(grid, gpu, p, l);
  cuda::launch<scores_kernel<Product, false>>(grid, gpu, p, l);
}

}  // namespace fi::indexer
