// How keys and queries reach shared memory, and how they lie there.
#pragma once

#include "core/index_words.h"
#include "cuda/memory.cuh"
#include "cuda/mma.cuh"
#include "cuda/wgmma.cuh"
#include "cuda/widen.cuh"
#include "indexer/schedule.h"

namespace fi::indexer {

// Copies a word to shared memory, or writes 0 there without reading.
__device__ __forceinline__ void cp_async_word(uint32_t to, const void* from, bool zero = false) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, p; }" ::"r"(to),
      "l"(from), "r"(uint32_t{zero})
      : "memory");
}

// A key's entry of the block table. One that is not `wanted` names no page.
__device__ __forceinline__ IndexWords page_of(const Params& p, const Indices& row, int key, bool wanted) {
  return IndexWords{-1}.load(row, p.page_size.quotient(key), wanted);
}
__device__ __forceinline__ bool exists(const Params& p, IndexWords page) {
  return page.high == 0 && unsigned(page.low) < unsigned(p.pages);
}

// One warp's keys, in rows of 128 bytes with the 128-byte swizzle.
struct alignas(16) KeyTile {
  char values[kWarpKeys * kDim];
  float scales[kWarpKeys];

  // For the whole warp, where all 16 rows from `key` on lie in `page`, which is aligned. Keys with no page
  // get a scale of NaN.
  __device__ __forceinline__ void load_from_page(const Params& p, IndexWords page, int key,
                                                 cuda::CachePolicy policy) {
    const unsigned lane = threadIdx.x % 32, token = p.page_size.remainder(key);
    const uint32_t to = cuda::smem_address(values);
    const char* start = p.cache + unsigned(page.low) * p.page_stride;
    if (exists(p, page)) {
      const char* from = start + (token * kDim + lane * 16);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        cuda::cp_async(to + offset(i % 2 * 4 + lane / 8, lane % 8) + i / 2 * cuda::kAtomBytes, from + i * 512,
                       false, policy);
      if (lane < 4)
        cuda::cp_async(cuda::smem_address(scales) + lane * 16,
                       start + (p.page_size.value * kDim + token * 4 + lane * 16), false, policy);
    } else if (lane < kWarpKeys) {
      scales[lane] = NAN;
    }
  }

  // The same for any pages. Lanes i and 16 + i give the page of row i, and its key.
  __device__ __forceinline__ void load_by_row(const Params& p, IndexWords page, int key,
                                              cuda::CachePolicy policy) {
    const unsigned lane = threadIdx.x % 32, token = p.page_size.remainder(key);
    const bool found = exists(p, page);
    const auto mine = reinterpret_cast<uint64_t>(p.values_of(found ? page.low : 0, token));
    const uint32_t to = cuda::smem_address(values);
    const auto row_at = [&](int row) {
      return reinterpret_cast<const char*>(__shfl_sync(cuda::kAllLanes, mine, row));
    };
    const unsigned rows = __ballot_sync(cuda::kAllLanes, found);
    if (p.cache_aligned) {
#pragma unroll
      for (int first = 0; first < kWarpKeys; first += 4) {
        const int row = first + lane / 8;
        cuda::cp_async(to + offset(row, lane % 8), row_at(row) + lane % 8 * 16, !(rows >> row & 1), policy);
      }
    } else {
#pragma unroll
      for (int row = 0; row < kWarpKeys; ++row)
        cp_async_word(to + offset(row, lane / 4) + lane % 4 * 4, row_at(row) + 4 * lane, !(rows >> row & 1));
    }
    if (lane < kWarpKeys && found)
      cp_async_word(cuda::smem_address(scales + lane), p.scale_of(page.low, token));
    if (lane < kWarpKeys && !found) scales[lane] = NAN;
  }

  // Columns 32i to 32i + 31, as the A operand of an FP8 product.
  __device__ __forceinline__ uint4 fragment(int i) const {
    const int lane = threadIdx.x % 32;
    return cuda::ldmatrix<false>(cuda::smem_address(values) + offset(lane % 16, 2 * i + lane / 16));
  }

  static __device__ __forceinline__ unsigned offset(unsigned row, unsigned chunk) {
    return row * kDim + (chunk ^ row % 8) * 16;
  }
};

// A unit's queries, as the B operand of products whose operands are `kOperand`, and their weights.
//
// Columns are ordered so that all those that one lane holds of a step's result belong to one token. Then a
// lane sums its own, and 1, 2 or 4 neighbours add their sums. Each 8 columns are an atom for FP8, and else
// two.
template <DType kOperand, int kColumns>
struct QueryTile {
  static constexpr int kChunks = size_of(kOperand);  // Of 16 bytes, in 16 elements.
  static constexpr int kGroupBytes = kChunks * cuda::kAtomBytes;

  char values[kColumns / 8 * kGroupBytes];
  // For each 16 columns, those of lane 0, then of lanes 1, 2 and 3.
  float weights[kColumns];

  static __device__ __forceinline__ unsigned offset(unsigned column, unsigned chunk) {
    return column / 8 * kGroupBytes + chunk / 8 * cuda::kAtomBytes + cuda::swizzled(column, chunk % 8);
  }

  // The column of the head that is the unit's `place`-th in the order of its tokens. Its step has 32 columns
  // for each lane, or 16 if it is a last block on its own.
  static __device__ __forceinline__ unsigned column_of(unsigned place, unsigned columns) {
    const unsigned step = place - place % (2 * kBlockColumns), bits = columns - step > kBlockColumns ? 5 : 4;
    const unsigned lane = (place - step) >> bits, number = place - step - (lane << bits);
    return step + number / 2 * 8 + lane * 2 + number % 2;
  }

  // For the whole CTA, four threads to a head. Columns of no head are zeros.
  template <DType kType, bool kAligned>
  __device__ __forceinline__ void load(const Params& p, const Tiling& t, const Segment& s) {
    static_assert(kThreads == 4 * kBlockColumns);
    const unsigned columns = t.blocks(s.tokens) * kBlockColumns, quarter = threadIdx.x % 4;
#pragma unroll 1
    for (unsigned place = threadIdx.x / 4; place < columns; place += kBlockColumns) {
      const unsigned column = column_of(place, columns), token = place >> t.head_bits,
                     head = place - (token << t.head_bits);
      const bool real = token < s.tokens && head < p.heads;
      const unsigned row = s.last_token - (real ? token : 0), real_head = real ? head : 0;
      const char* from = p.q.at(row, real_head) + quarter * 16;
#pragma unroll
      for (int i = 0; i < 2 * size_of(kType); ++i) {
        // FP8 that will be widened leaves room for that.
        char* to = values + offset(column, (4 * i + quarter) * (kChunks / size_of(kType)));
        if (kAligned || p.q_aligned) {
          cuda::cp_async(cuda::smem_address(to), from + 64 * i, !real);
        } else {
#pragma unroll 1
          for (int j = 0; j < 16; ++j) to[j] = real ? from[64 * i + j] : 0;
        }
      }
      float* weight = weights + column / 16 * 16 + column / 2 % 4 * 4 + column / 8 % 2 * 2 + column % 2;
      if (quarter == 0) cp_async_word(cuda::smem_address(weight), p.weights.at(row, real_head), !real);
    }
  }

  // Once its own copies have landed, each warp reorders them for a 16-bit product. A lane's widened keys are
  // elements 4c to 4c + 3 of 16, where the product expects 2c, 2c + 1, 2c + 8 and 2c + 9.
  template <DType kType>
  __device__ __forceinline__ void arrange(const Tiling& t, const Segment& s) {
    if constexpr (kChunks == 2) {
      const unsigned columns = t.blocks(s.tokens) * kBlockColumns;
      __syncwarp();
#pragma unroll 1
      for (unsigned place = threadIdx.x / 4; place < columns; place += kBlockColumns) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const unsigned at = offset(column_of(place, columns), 8 * half + threadIdx.x % 4 * 2);
          auto &first = *reinterpret_cast<uint4*>(values + at),
               &second = *reinterpret_cast<uint4*>(values + (at ^ 16));
          const uint4 raw = first;
          const uint4 a = kType == kOperand ? raw : cuda::widen_e4m3_to<kOperand>(raw.x, raw.y);
          const uint4 b = kType == kOperand ? second : cuda::widen_e4m3_to<kOperand>(raw.z, raw.w);
          first = {a.x, a.z, b.x, b.z};
          second = {a.y, a.w, b.y, b.w};
        }
      }
    }
  }
};

// A CTA needs three loads in a row to find its keys, and memory would idle meanwhile. But L2 serves all CTAs,
// so each fetches a token's queries and some of a request's first keys, by a mapping that needs no plan. The
// upper warps do that, a thread to a key, while the lower ones plan. Fetching more keys delays the plan's own
// loads as much as it saves. L2 is coherent, so this is safe ahead of the PDL wait.
__device__ __forceinline__ void prefetch_inputs(const Params& p, const Divisor& batch) {
  constexpr int kKeys = kThreads / 2;
  const int thread = threadIdx.x - kKeys;
  if (p.batch == 0 || thread < 0) return;
  const int request = batch.remainder(blockIdx.x), key = batch.quotient(blockIdx.x) * kKeys + thread;
  const Indices row = p.table_row(request);
  const IndexWords page = page_of(p, row, key, key < p.max_keys);
  const IndexWords length = IndexWords().load(p.seq_lens, request, true);
  if (thread <= p.batch) cuda::prefetch_l2(p.cu_seqlens_q.data + thread * p.cu_seqlens_q.stride);
  if (blockIdx.x < p.tokens && thread < p.heads) {
    cuda::prefetch_l2(p.q.at(blockIdx.x, thread));
    cuda::prefetch_l2(p.weights.at(blockIdx.x, thread));
  }
  // The request's threads also share out its row of the table, a sector each.
  if (8 * key < p.page_size.quotient(lesser<unsigned>(length.low, p.max_keys)))
    cuda::prefetch_l2(row.data + 8 * key * row.stride);
  if (key >= length.low || !exists(p, page)) return;
  cuda::prefetch_l2(p.values_of(page.low, p.page_size.remainder(key)));
  if (key % 16 == 0) cuda::prefetch_l2(p.scale_of(page.low, p.page_size.remainder(key)));
}

}  // namespace fi::indexer
