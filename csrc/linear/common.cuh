// What both GPU kernels do alike: the norm's arithmetic and the epilogue.
#pragma once

#include "cuda/chunk.cuh"
#include "cuda/sync.cuh"
#include "cuda/widen.cuh"
#include "linear/params.h"

namespace fi::linear {

__device__ __forceinline__ cuda::Chunk add_chunks(DType type, const cuda::RawChunk& a,
                                                  const cuda::RawChunk& b) {
  cuda::Chunk sum = a.widen(type);
  const cuda::Chunk other = b.widen(type);
#pragma unroll
  for (int i = 0; i < cuda::kChunk; ++i) sum[i] += other[i];
  return sum;
}

__device__ __forceinline__ float add_squares(const cuda::Chunk& values, float squares) {
#pragma unroll
  for (float value : values.values) squares = fmaf(value, value, squares);
  return squares;
}

__device__ __forceinline__ cuda::Chunk apply_norm_weight(const Norm& norm, cuda::Chunk sum,
                                                         const cuda::Chunk& weights) {
#pragma unroll
  for (int i = 0; i < cuda::kChunk; ++i) sum[i] *= weights[i] + norm.weight_bias;
  return sum;
}

__device__ __forceinline__ cuda::RawChunk scale_chunk(DType type, cuda::Chunk values, float factor) {
#pragma unroll
  for (float& value : values.values) value *= factor;
  return cuda::RawChunk::narrow(type, values);
}

// `sum * (weight + weight_bias) * factor`, rounded once. `weight` points at the chunk's norm weights.
__device__ __forceinline__ cuda::RawChunk scale_chunk(DType type, const Norm& norm, cuda::Chunk sum,
                                                      float factor, const char* weight, bool aligned) {
  const cuda::Chunk weights = norm.weight.dtype == DType::f32
                                  ? cuda::RawChunk::load(DType::f32, weight, 8, aligned).widen(DType::f32)
                                  : cuda::RawChunk::load(type, weight, 8, aligned).widen(type);
  return scale_chunk(type, apply_norm_weight(norm, sum, weights), factor);
}

__device__ __forceinline__ float inverse_rms(const Params& p, float squares) {
  return rsqrtf(__fdividef(squares, p.k) + p.norm.eps);
}

// Each row's sum of squares of x + residual, by a pass over global memory. With fewer rows than warps,
// several warps share one.
template <int kWarps>
struct RowSquares {
  float partials[kMaxRows];

  static __device__ int parts(int rows) { return greater(kWarps >> (32 - __clz(rows - 1)), 1); }

  // The warps must meet at a barrier before `total`.
  __device__ __forceinline__ void add_up(const Params& p, DType type, bool aligned, int warp) {
    const int lane = threadIdx.x % 32, count = parts(p.rows.count);
    for (int item = warp; item < p.rows.count * count; item += kWarps) {
      const char *x = p.x.at(p.rows, item / count), *residual = p.norm.residual.at(p.rows, item / count);
      float squares = 0;
#pragma unroll 4
      for (int k = (item % count * 32 + lane) * 8; k < p.k; k += count * 256) {
        const auto load = [&](const char* row) {
          return cuda::RawChunk::load(type, row + 2 * k, 8, aligned);
        };
        squares = add_squares(add_chunks(type, load(x), load(residual)), squares);
      }
      squares = cuda::warp_reduce_sum(squares, 1, 32);
      if (lane == 0) partials[item] = squares;
    }
  }

  __device__ __forceinline__ float total(int rows, int row) const {
    float sum = 0;
#pragma unroll 1
    for (int part = 0; part < parts(rows); ++part) sum += partials[row * parts(rows) + part];
    return sum;
  }
};

// Takes a thread's sums for a low and a high row of the weight to the result. With a gate they make one
// column, and otherwise two. A column of -1 does not exist.
template <DType kType>
struct Epilogue {
  float low_bias = 0, high_bias = 0;

  __device__ __forceinline__ Epilogue(const Params& p, int low, int high) {
    if (!p.bias.data) return;
    const DType type = p.bias.dtype == DType::f32 ? DType::f32 : kType;
    const auto bias = [&](int row) { return cuda::load_float(type, p.bias.data + row * p.bias.stride); };
    if (low >= 0) low_bias = bias(p.low_row(low));
    if (high >= 0) high_bias = bias(p.low_row(high) + p.to_high());
  }

  __device__ __forceinline__ float4 add_bias(float4 sums) const {
    return {sums.x + low_bias, sums.y + low_bias, sums.z + high_bias, sums.w + high_bias};
  }

  // From mma's fragment to the low and high results of its two rows of x. With a gate, only the low ones
  // count.
  __device__ __forceinline__ uint2 operator()(Gate gate, float4 sums) const {
    sums = add_bias(sums);
    if (gate != Gate::none)
      sums.x = activate(gate, sums.x) * sums.z, sums.y = activate(gate, sums.y) * sums.w;
    return {cuda::pack(kType, sums.x, sums.z), cuda::pack(kType, sums.y, sums.w)};
  }
};

__device__ __forceinline__ float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

}  // namespace fi::linear
