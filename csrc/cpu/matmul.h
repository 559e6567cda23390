// Products of fp32 matrices small enough to stay in cache.
#pragma once

#include "cpu/simd.h"

namespace fi::cpu {

struct Matrix {
  const float* data;
  int64_t row_stride, column_stride;

  float at(int64_t row, int64_t column) const { return data[row * row_stride + column * column_stride]; }
};

// c += a b, for a of [m, k], and dense b of [k, n] and c of [m, n]. It works on patches of kRows rows by
// kVectors vectors, so m is rounded up to a multiple of kRows, and kVectors * kLanes must divide n.
template <int kRows, int kVectors>
void multiply_add(Matrix a, const float* b, float* c, int64_t m, int64_t n, int64_t k) {
  with_native_vector([=]<class V>(V) {
    for (int64_t column = 0; column < n; column += kVectors * V::kSize) {
      for (int64_t row = 0; row < m; row += kRows) {
        V sums[kRows][kVectors] = {};
        for (int64_t i = 0; i < k; ++i) {
          for (int v = 0; v < kVectors; ++v) {
            const V factor = V::load(b + i * n + column + v * V::kSize);
            for (int r = 0; r < kRows; ++r) sums[r][v].lanes += a.at(row + r, i) * factor.lanes;
          }
        }
#pragma GCC unroll 16
        for (int j = 0; j < kRows * kVectors; ++j) {
          const int r = j / kVectors, v = j % kVectors;
          float* at = c + (row + r) * n + column + v * V::kSize;
          V{V::load(at).lanes + sums[r][v].lanes}.store(at);
        }
      }
    }
  });
}

inline void scale_row(float* row, int64_t count, float factor) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) row[i] *= factor;
}

// 8 divides `count`.
inline float dot(const float* a, const float* b, int64_t count) {
  using V = Vector<8>;
  V::Lanes sums = {};
  for (int64_t i = 0; i < count; i += V::kSize) sums += V::load(a + i).lanes * V::load(b + i).lanes;
  return V{sums}.sum();
}

}  // namespace fi::cpu
