// The norm across the grid, where each block cannot afford to normalise all of x. The consumers of block r
// write row r to a temporary, from which all blocks then load x. Meanwhile the ring fills with weights.
//
// A block that is not resident cannot write its row, and may be waiting for the very blocks that wait for it.
// So a block that has waited too long writes missing rows itself. Whoever writes a row gives it the same
// bits.
#pragma once

#include <cuda/atomic>

#include "cuda/memory.cuh"
#include "linear/sm90/shared.cuh"

namespace fi::linear {

template <class T>
using GlobalAtomic = ::cuda::atomic_ref<T, ::cuda::thread_scope_device>;

// For all consumers. Writes the row's norm and new residual, and then its bit of `ready_rows`.
template <DType kType>
__device__ __forceinline__ void normalize_row(const Params& p, Shared& shared, int row) {
  // A thread holds this many chunks, which covers a K of 8,192. It reads the rest twice.
  constexpr int kHeld = 4, kStride = kConsumers * cuda::kChunk;
  const auto row_of = [&](const RowView& view) { return view.data + row * view.strides[0]; };
  const DType weight_type = p.norm.weight.dtype == DType::f32 ? DType::f32 : kType;
  struct Inputs {
    cuda::RawChunk x, residual, weight;
  };
  const auto load = [&](int k) {
    return Inputs{
        cuda::RawChunk::load(kType, row_of(p.x) + 2 * k, p.k - k, true),
        cuda::RawChunk::load(kType, row_of(p.norm.residual) + 2 * k, p.k - k, true),
        cuda::RawChunk::load(weight_type, p.norm.weight.data + k * p.norm.weight.stride, p.k - k, true)};
  };
  const auto sum_of = [](const Inputs& in) { return add_chunks(kType, in.x, in.residual); };

  char *const normed = p.norm.normed + int64_t{row} * 2 * p.k, *const total = row_of(p.norm.new_residual);
  const auto store = [&](char* to, int k, const cuda::RawChunk& chunk) {
    chunk.store(2, to + 2 * k, p.k - k, true);
  };
  const auto weighted = [&](const Inputs& in) {
    return apply_norm_weight(p.norm, sum_of(in), in.weight.widen(weight_type));
  };

  const int first = threadIdx.x * cuda::kChunk;
  Inputs inputs[kHeld];
  cuda::Chunk held[kHeld];
  cuda::RawChunk new_residual[kHeld];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) inputs[i] = load(first + i * kStride);
#pragma unroll
  for (int i = 0; i < kHeld && i * kStride < p.k; ++i) {
    squares = add_squares(sum_of(inputs[i]), squares);
    new_residual[i] = cuda::RawChunk::narrow(kType, sum_of(inputs[i]));
    held[i] = weighted(inputs[i]);
  }
#pragma unroll 1
  for (int k = first + kHeld * kStride; k < p.k; k += kStride) {
    const cuda::Chunk sum = sum_of(load(k));
    squares = add_squares(sum, squares);
    store(total, k, cuda::RawChunk::narrow(kType, sum));
  }
  squares = cuda::warp_reduce_sum(squares, 1, 32);
  if (threadIdx.x % 32 == 0) shared.squares[threadIdx.x / 32] = squares;
  cuda::named_barrier_sync<kConsumers>(kConsumersMeet);
  squares = 0;
#pragma unroll
  for (int warp = 0; warp < kConsumerWarps; ++warp) squares += shared.squares[warp];

  const float factor = inverse_rms(p, squares);
#pragma unroll
  for (int i = 0; i < kHeld && i * kStride < p.k; ++i)
    store(normed, first + i * kStride, scale_chunk(kType, held[i], factor));
#pragma unroll 1
  for (int k = first + kHeld * kStride; k < p.k; k += kStride)
    store(normed, k, scale_chunk(kType, weighted(load(k)), factor));
  cuda::named_barrier_sync<kConsumers>(kConsumersMeet);
  if (threadIdx.x == 0) {
    GlobalAtomic<uint64_t>(p.norm.counters->ready_rows)
        .fetch_or(uint64_t{1} << row, ::cuda::memory_order_release);
    if (row == blockIdx.x) shared.row_written.arrive();
  }
  // No block waits for these.
#pragma unroll
  for (int i = 0; i < kHeld && i * kStride < p.k; ++i) store(total, first + i * kStride, new_residual[i]);
}

// Returns kMaxRows once all rows are ready, or a missing row when `polls` runs out. Blocks prefer different
// ones.
__device__ __forceinline__ int wait_for_rows(const Params& p, int& polls) {
  const GlobalAtomic<uint64_t> ready(p.norm.counters->ready_rows);
  const uint64_t all = ~uint64_t{0} >> (64 - p.rows.count);
  uint64_t missing;
  do missing = all & ~ready.load(::cuda::memory_order_acquire);
  while (missing && --polls > 0);
  const uint64_t later = missing & ~uint64_t{0} << blockIdx.x % kMaxRows;
  return missing ? __ffsll(later ? later : missing) - 1 : kMaxRows;
}

// For all consumers. Signals `rows_ready` when every row can be loaded.
template <DType kType>
__device__ __forceinline__ void normalize_across_grid(const Params& p, Shared& shared) {
  const int rows = p.rows.count;
  int own = blockIdx.x, row = own;
  int polls = 32;  // About 20 us. When all blocks are resident, a few suffice.
  const auto prefetch = [](const char* data, int bytes) {
#pragma unroll 1
    for (int at = threadIdx.x * 32; at < bytes; at += kConsumers * 32) cuda::prefetch_l2(data + at);
  };
  if (row < rows) {
    prefetch(p.norm.weight.data, p.k * p.norm.weight.stride);
    prefetch(p.norm.residual.data + row * p.norm.residual.strides[0], 2 * p.k);
  }
  if (threadIdx.x == 0) cuda::prefetch_l2(p.norm.counters);
  cuda::pdl_wait();
#pragma unroll 1
  while (true) {
    if (row < rows) normalize_row<kType>(p, shared, row);
    if (own < rows && (row = own += gridDim.x) < rows) continue;
    if (threadIdx.x == 0) {
      shared.missing_row = wait_for_rows(p, polls);
      if (shared.missing_row == kMaxRows) shared.rows_ready.arrive();
    }
    cuda::named_barrier_sync<kConsumers>(kConsumersMeet);
    if ((row = shared.missing_row) == kMaxRows) break;
  }
}

// For one thread of each block, after `rows_ready`. The last block leaves the counters at zero. Each block
// has read `ready_rows` since it last wrote it, so none of those writes can come after the zero.
__device__ __forceinline__ void release_counters(NormCounters& counters) {
  if (atomicInc(&counters.blocks_done, gridDim.x - 1) == gridDim.x - 1)
    GlobalAtomic<uint64_t>(counters.ready_rows).store(0, ::cuda::memory_order_relaxed);
}

}  // namespace fi::linear
