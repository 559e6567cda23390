// What a linear kernel is told. One struct describes every form.
#pragma once

#include <cmath>

#include "cache/params.h"
#include "core/views.h"

namespace fi::linear {

// The rows of x that one launch takes.
constexpr int kMaxRows = 64;
// The side of a block of FP8 weights that share a scale.
constexpr int kScaleBlock = 128;

enum class Gate : uint8_t { none, silu, gelu_tanh };

// Both activations are x * sigmoid(u), since (1 + tanh(v)) / 2 is sigmoid(2v).
FI_HD float activate(Gate gate, float x) {
  const float u = gate == Gate::silu ? x : x * (1.5957691216f + 0.0713548163f * x * x);
#ifdef __CUDA_ARCH__
  return __fdividef(x, 1 + __expf(-u));
#else
  return x / (1 + std::exp(-u));
#endif
}

// The fp32 scales of FP8 weights, by tensor, channel or block. Without `data` they are 1.
struct WeightScales {
  const char* data = nullptr;
  int64_t row_stride = 0;
  int row_shift = 0;   // 2^row_shift rows of the weight share their scales.
  int last_block = 0;  // Along K. It is 0 unless the scales are by block.

  FI_HD const float* of_row(int row) const {
    return reinterpret_cast<const float*>(data + (row >> row_shift) * row_stride);
  }
  FI_HD float at(const float* row, int k_block) const {
    return data ? row[lesser(k_block, last_block)] : 1.f;
  }
  FI_HD float at(int row, int k_block) const { return at(of_row(row), k_block); }
};

// The start of the workspace, where the blocks of a launch share out a norm. It is zero between launches.
struct NormCounters {
  uint64_t ready_rows;  // A bit for each.
  uint32_t blocks_done;
};
static_assert(kMaxRows <= 64);

// The add and RMSNorm that come before the product, if `residual.data` is set.
struct Norm {
  RowView residual, new_residual;
  Floats weight;  // Contiguous.
  float eps, weight_bias;
  // If set, each row is normalised once, into `normed`. Otherwise every block normalises the x that it reads.
  NormCounters* counters;
  char* normed;  // Contiguous.

  FI_HD bool in_every_block() const { return residual.data && !counters; }
  FI_HD explicit operator bool() const { return residual.data; }
};

struct Params {
  const char* weight;
  int64_t weight_stride;
  int k;
  int columns;    // Of the result, or with RoPE its pairs. See `halves`.
  int half_head;  // With RoPE, and then a power of two. Otherwise 0.
  DType dtype, weight_dtype;
  Gate gate;
  bool frozen;
  bool aligned;  // Every row of x, the weight and the norm's tensors starts on a multiple of 16 bytes.
  WeightScales scales;
  Floats bias;
  RowShape rows;
  RowView x, out;
  Norm norm;
  const cache::RopeParams* rope;  // On the host. Its q, k and v are the sums, and our `out` is not used.

  FI_HD bool fp8() const { return weight_dtype == DType::e4m3; }
  // With a gate or RoPE, a column needs a low and a high row of the weight.
  FI_HD int halves() const { return gate == Gate::none && !half_head ? 1 : 2; }
  FI_HD int low_row(int column) const { return column + (column & -half_head); }
  FI_HD int to_high() const { return gate == Gate::none ? half_head : columns; }
  FI_HD int weight_rows() const { return columns * halves(); }
};

// The whole op, for 1 to kMaxRows rows.
void linear_cpu(const Params& p);
void linear_cuda(const Params& p, Gpu gpu);

// The steps around torch's product, for more rows. The first writes the scaled weights to `to`, contiguous
// and in x's dtype. The second takes `p.x` as the product, and applies the bias and the gate.
void dequantize_cpu(const Params& p, char* to);
void dequantize_cuda(const Params& p, char* to, Gpu gpu);
void bias_and_gate_cpu(const Params& p);
void bias_and_gate_cuda(const Params& p, Gpu gpu);

}  // namespace fi::linear
