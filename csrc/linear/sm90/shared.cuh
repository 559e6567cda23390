// What the roles of the Hopper kernel share: its shared memory, its barriers and a block's part of the
// product.
#pragma once

#include "cuda/pipeline.cuh"
#include "linear/common.cuh"
#include "linear/sm90/ptx.cuh"
#include "linear/tiling.h"

namespace fi::linear {

enum NamedBarrier { kConsumersMeet = 1, kNormWarpsMeet };

// bf16 has fp32's range, so x can be multiplied before its norm is known and the sums scaled afterwards. In
// fp16 that could overflow, so a pass over x comes first.
template <DType kType>
constexpr bool kScalesLate = kType == DType::bf16;

struct Shared {
  // `full` is for the weights, which may come long before x. `empty` frees the whole stage.
  cuda::Pipeline<kMaxStages> pipeline;
  cuda::Mbarrier x_full[kMaxStages], x_normed[kMaxStages];
  cuda::Mbarrier partials_landed, squares_landed, factors_ready, row_written, rows_ready;
  int missing_row;
  // Sums of squares by group of 8 norm threads or by consumer warp, and by block and row. Then each row's
  // inverse RMS.
  alignas(16) float squares[kMaxNormRows];
  float cluster_squares[kMaxSplits][kMaxNormRows], factors[kMaxNormRows];
  RowSquares<kNormWarps> row_squares;
  alignas(1024) char ring[1];
};
static_assert(offsetof(Shared, ring) == kControlBytes);

// The same value, which the assembler cannot work out again later. It would otherwise do so to save a
// register, and a lone warp runs only 300 instructions a microsecond. `cuda::uniform` does this for a warp's
// common values.
template <class T>
__device__ __forceinline__ T keep(T value) {
  return __shfl_sync(cuda::kAllLanes, value, threadIdx.x % 32);
}

struct Work {
  int rank, first_tile;
  Range steps;

  __device__ explicit Work(const Tiling& t)
      : rank(blockIdx.x & (t.splits() - 1)),
        first_tile(blockIdx.x >> t.splits_log2),
        steps(t.steps_of(rank)) {}
};

}  // namespace fi::linear
