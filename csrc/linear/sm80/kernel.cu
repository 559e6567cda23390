// The portable product, for any GPU from 8.0 on and any alignment. Operands go from global memory straight to
// the registers of mma.m16n8k16, with the weight as its A operand.
//
// Tile: 16 rows of the weight (8 of each half with a gate) by all rows of x, by all of K.
// Warps: all 8 alike. Warp w takes every 8th block of 128 elements of K, and then finishes rows 8w to 8w + 7
// of x. Barriers: __syncthreads after the rows' addresses and sums of squares, and after the partial sums.
// Shared memory: 32 KB of partial sums, and 2.3 KB of addresses and squares.
//
// A lane loads 8 consecutive elements of K where the instruction's layout has 2 + 2 and 2 + 2. That permutes
// K alike in both operands, which leaves the product as it is.
#include "cuda/launch.h"
#include "cuda/mma.cuh"
#include "linear/common.cuh"
#include "linear/kernels.h"

namespace fi::linear {
namespace {

using cuda::RawChunk;

constexpr int kWarps = 8, kRowTiles = kMaxRows / 8;

struct RowAddresses {
  char *x, *residual, *new_residual, *out;
};

template <DType kType, bool kFp8>
__device__ __forceinline__ uint4 load_weights(const char* row, int k, int count, bool aligned) {
  if constexpr (!kFp8) {
    const RawChunk raw = RawChunk::load(kType, row + 2 * int64_t{k}, count, aligned);
    return {raw.words[0], raw.words[1], raw.words[2], raw.words[3]};
  }
  uint2 bytes{};
  if (count > 0 && aligned) {
    bytes = *reinterpret_cast<const uint2*>(row + k);
  } else if (count > 0) {
#pragma unroll
    for (int i = 0; i < 8; ++i) (i < 4 ? bytes.x : bytes.y) |= uint32_t{uint8_t(row[k + i])} << i % 4 * 8;
  }
  return {cuda::widen_e4m3_to<kType>(bytes.x), cuda::widen_e4m3_to<kType, true>(bytes.x),
          cuda::widen_e4m3_to<kType>(bytes.y), cuda::widen_e4m3_to<kType, true>(bytes.y)};
}

// Not inlined: there would be a copy in each of the 8 unrolled steps.
template <DType kType>
__device__ __noinline__ uint4 load_normalized(const Params& p, const RowAddresses& row, int k, float factor,
                                              bool writes_residual) {
  const auto load = [&](const char* from) { return RawChunk::load(kType, from + 2 * k, 8, p.aligned); };
  const cuda::Chunk sum = add_chunks(kType, load(row.x), load(row.residual));
  if (writes_residual) RawChunk::narrow(kType, sum).store(2, row.new_residual + 2 * k, 8, p.aligned);
  const RawChunk raw =
      scale_chunk(kType, p.norm, sum, factor, p.norm.weight.data + k * p.norm.weight.stride, p.aligned);
  return {raw.words[0], raw.words[1], raw.words[2], raw.words[3]};
}

template <DType kType, bool kFp8>
__global__ void __launch_bounds__(32 * kWarps) linear_kernel(const __grid_constant__ Params p) {
  __shared__ float4 partials[kRowTiles][kWarps][32];
  __shared__ RowAddresses addresses[kMaxRows];
  __shared__ RowSquares<kWarps> squares;
  const int warp = cuda::warp_index(), lane = threadIdx.x % 32, g = lane / 4, c = lane % 4;
  const int rows = p.rows.count;

  const bool gated = p.gate != Gate::none;
  const int low = blockIdx.x * (gated ? 8 : 16) + g, high = gated ? low : low + 8;
  const int low_row = lesser(low, p.columns - 1), high_row = lesser(high, p.columns - 1) + gated * p.columns;
  if (const int row = threadIdx.x; row < rows) {
    addresses[row] = {p.x.at(p.rows, row), p.norm.residual.at(p.rows, row),
                      p.norm.new_residual.at(p.rows, row), p.out.at(p.rows, row)};
  }
  cuda::pdl_wait();
  cuda::pdl_launch_dependents();
  if (p.norm) squares.add_up(p, kType, p.aligned, warp);
  __syncthreads();

#pragma unroll
  for (int tile = 0; tile < kRowTiles; ++tile) partials[tile][warp][lane] = {};
  for (int block = warp; block * kScaleBlock < p.k; block += kWarps) {
    const int first = block * kScaleBlock + 8 * c;
    uint4 lows[4], highs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int k = first + 32 * i;
      lows[i] = load_weights<kType, kFp8>(p.weight + low_row * p.weight_stride, k, p.k - k, p.aligned);
      highs[i] = load_weights<kType, kFp8>(p.weight + high_row * p.weight_stride, k, p.k - k, p.aligned);
    }
    const float low_scale = kFp8 ? p.scales.at(low_row, block) : 1;
    const float high_scale = kFp8 ? p.scales.at(high_row, block) : 1;
    const bool writes_residual = block % gridDim.x == blockIdx.x;
#pragma unroll 2
    for (int tile = 0; 8 * tile < rows; ++tile) {
      const int row = 8 * tile + g;
      const float factor = p.norm && row < rows ? inverse_rms(p, squares.total(rows, row)) : 0;
      uint4 x[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int k = first + 32 * i;
        if (row >= rows || k >= p.k) continue;
        x[i] = p.norm ? load_normalized<kType>(p, addresses[row], k, factor, writes_residual)
                      : load_weights<kType, false>(addresses[row].x, k, 8, p.aligned);
      }
      float sums[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        cuda::mma<kType>(sums, {lows[i].x, highs[i].x, lows[i].y, highs[i].y}, {x[i].x, x[i].y});
        cuda::mma<kType>(sums, {lows[i].z, highs[i].z, lows[i].w, highs[i].w}, {x[i].z, x[i].w});
      }
      float4& total = partials[tile][warp][lane];
      total = {fmaf(sums[0], low_scale, total.x), fmaf(sums[1], low_scale, total.y),
               fmaf(sums[2], high_scale, total.z), fmaf(sums[3], high_scale, total.w)};
    }
  }
  __syncthreads();

  const int row = 8 * warp + 2 * c;
  if (row >= rows) return;
  float4 total{};
  for (const auto& of_warp : partials[warp]) total = total + of_warp[lane];
  const uint2 results =
      Epilogue<kType>(p, low < p.columns ? low : -1, high < p.columns ? high : -1)(p.gate, total);
  const auto store = [&](int row, uint32_t both) {
    auto* out = reinterpret_cast<uint16_t*>(addresses[row].out);
    if (low < p.columns) out[low] = both;
    if (high < p.columns && !gated) out[high] = both >> 16;
  };
  store(row, results.x);
  if (row + 1 < rows) store(row + 1, results.y);
}

template <DType kType>
void launch(const Params& p, Gpu gpu) {
  const cuda::Grid grid{ceil_div(p.weight_rows(), 16), 32 * kWarps};
  if (p.fp8()) return cuda::launch<linear_kernel<kType, true>>(grid, gpu, p);
  cuda::launch<linear_kernel<kType, false>>(grid, gpu, p);
}

}  // namespace

void linear_sm80(const Params& p, Gpu gpu) {
  p.dtype == DType::f16 ? launch<DType::f16>(p, gpu) : launch<DType::bf16>(p, gpu);
}

}  // namespace fi::linear
