// A consumer warp of the decode kernel: one tile of query rows over the stages of its pipeline.
//
// A tile has few rows, so both products are transposed: S' = K Q' and O' = V' P'. Keys and output columns
// then fill the 16-wide side of mma.m16n8k16, and query rows the 8-wide side, one N tile per 8 rows. Of each
// N tile, lane 4g + c holds rows 2c and 2c + 1: their scores for keys g and g + 8 of every 16, and their
// acc_o for columns g and g + 8 of every slice of 16 (2g and 2g + 1 with FP8). It holds q of row g.
#pragma once

#include "attention/sm80/producer.cuh"
#include "cuda/mma.cuh"

namespace fi::attention::decode {

template <DType kCacheType, int kPaddedDim, int kTileRows, bool kBatchInvariant>
struct Config {
  static constexpr bool kInvariant = kBatchInvariant;
  static constexpr DType kCache = kCacheType;
  static constexpr bool kFp8 = kCache == DType::e4m3;
  static constexpr DType kMath = kFp8 ? DType::f16 : kCache;
  static constexpr int kDim = kPaddedDim, kRows = kTileRows;
  static constexpr int kPipelines = pipelines(kDim), kConsumerWarps = kPipelines,
                       kThreads = 2 * 32 * kPipelines;
  // A stage is `kKeys` rows of K and then as many of V.
  static constexpr int kKeys = stage_keys(kCache, kDim), kStageBytes = stage_bytes(kCache, kDim);
  static constexpr int kRowBytes = kDim * size_of(kCache), kChunks = kRowBytes / 16;
  using Share = SmemRows<kKeys, kRowBytes>;

  struct Items {
    static constexpr int kColumns = 4, kPerRow = kDim / kColumns;
    static __device__ int column(int item, int pair) { return kColumns * item + 2 * pair; }
  };

  // Where an element of a tile's acc_o lies in the stage that it is stored to. The XOR avoids bank conflicts.
  static __device__ int acc_o_index(unsigned row, unsigned column) {
    return row * kDim + (column ^ (row / 2 % 4 * 8));
  }
  static_assert(kRows * kDim * sizeof(float) <= kStageBytes);
};

template <class C>
class Mainloop {
  static constexpr int kNTiles = C::kRows / 8, kSlices = C::kDim / 16;
  // M tiles of 16 keys per softmax. With 16 rows of 128 or more, one is all that the registers hold.
  static constexpr int kMTiles = kNTiles == 1 || C::kDim == 64 ? C::kKeys / 16 : 1;
  // FP8 keys reach a lane four columns in a row, so its query columns follow suit.
  static constexpr int kLaneColumns = C::kFp8 ? 4 : 2;

  // Scores are [M tile][N tile][4].
  struct Layout {
    static constexpr int kRows = 2 * kNTiles, kFirstLaneBit = 4, kEndLaneBit = 32;
    static __device__ constexpr int row(int i) { return i / 4 % kNTiles * 2 + i % 2; }
    static __device__ constexpr int key(int i) { return i / 4 / kNTiles * 16 + i % 4 / 2 * 8; }
  };
  using Scores = float[kMTiles * kNTiles * 4];
  using RowSoftmax = Softmax<Layout, C::kMath>;

  const Params& p;
  const int lane = threadIdx.x % 32, g = lane / 4, c = lane % 4;
  QueryReader<0> q_rows[kNTiles];
  KeyRange visible[Layout::kRows];
  uint32_t q[kNTiles][2 * kSlices] = {};
  float k_scale;
  typename RowSoftmax::PerRow scale;
  RowSoftmax softmax;
  float acc_o[kNTiles][kSlices][4];

 public:
  // Reads nothing, so it can run ahead of the PDL wait.
  __device__ __forceinline__ Mainloop(const Params& p, const Segment& s, const Tile& tile) : p(p) {
#pragma unroll
    for (int n = 0; n < kNTiles; ++n)
      q_rows[n] = QueryReader<0>::of(p, s, QueryRow::of(p, s, tile, 8 * n + g), kLaneColumns * c);
#pragma unroll
    for (int r = 0; r < Layout::kRows; ++r)
      visible[r] = visible_keys(p, s.request, QueryRow::of(p, s, tile, tile_row(r)).token);
    reset();
  }

  // Starts the loads, and does not wait for them.
  __device__ __forceinline__ void load_q(const Tile& tile) {
#pragma unroll
    for (int n = 0; n < kNTiles; ++n)
      q_rows[n].load(p, q[n], [](int i) { return i / 2 * 16 + i % 2 * (C::kFp8 ? 2 : 8); });
    k_scale = tile.exists ? p.k_scale[tile.kv_head] : 0;
  }

  // The first use of what `load_q` read.
  __device__ __forceinline__ void prepare_q() {
    scale = RowSoftmax::all(score_scale(p, k_scale));
#pragma unroll
    for (int n = 0; n < kNTiles; ++n) {
      if (C::kFp8 && p.dtype == DType::bf16) {
        const float down = narrow_to_f16([&](auto visit) {
#pragma unroll
          for (uint32_t& word : q[n]) visit(word);
        });
#pragma unroll
        for (int j = 0; j < 2; ++j) scale[2 * n + j] *= __shfl_sync(cuda::kAllLanes, down, 4 * (2 * c + j));
      }
    }
  }

  __device__ __forceinline__ void reset() {
    softmax = {};
    each_acc_o([](float& x, int) { x = 0; });
  }

  __device__ __forceinline__ void step(uint32_t stage, int first_key) {
#pragma unroll 1
    for (int key = 0; key < C::kKeys; key += 16 * kMTiles) {
      Scores s = {};
      multiply_keys(stage + key * C::kRowBytes, s);
      RowSoftmax::template scale_and_cap<true>(p, scale, s);
      RowSoftmax::mask(s, visible, first_key + key + g);
      softmax.online_softmax(
          s, [&](auto correction) { each_acc_o([&](float& x, int r) { x *= correction[r]; }); });
      multiply_values(stage + C::kStageBytes / 2 + key * C::kRowBytes, s);
    }
  }

  // `statistics[row]` gets row_max and row_sum.
  __device__ __forceinline__ void store_to_smem(float* tile, float2* statistics) const {
#pragma unroll
    for (int r = 0; r < Layout::kRows; ++r) {
      const float row_sum = softmax.total_row_sum(r);
      if (g == 0) statistics[tile_row(r)] = {softmax.row_max[r], row_sum};
#pragma unroll
      for (int i = 0; i < 2 * kSlices; ++i) {
        // The XOR touches only the low five bits of a column, so the rest is a constant offset.
        const int slice = i / 2, column = slice % 2 * 16 + (C::kFp8 ? 2 * g + i % 2 : g + i % 2 * 8);
        tile[C::acc_o_index(tile_row(r), column) + slice / 2 * 32] = acc_o[r / 2][slice][i % 2 * 2 + r % 2];
      }
    }
  }

 private:
  __device__ uint2 q_slice(int n, int i) const { return {q[n][2 * i], q[n][2 * i + 1]}; }
  __device__ int tile_row(int r) const { return r / 2 * 8 + 2 * c + r % 2; }

  // Calls `visit(element, its row among the thread's)`.
  template <class Visit>
  __device__ __forceinline__ void each_acc_o(Visit visit) {
#pragma unroll
    for (int i = 0; i < kNTiles * kSlices * 4; ++i)
      visit(acc_o[i / 4 / kSlices][i / 4 % kSlices][i % 4], i / 4 / kSlices * 2 + i % 2);
  }

  // Chunk `2 * pair + odd` of `row`. Only the low three bits of a chunk are swizzled.
  static __device__ uint32_t chunk_address(uint32_t base, int row, int pair, int odd) {
    return base + (C::Share::offset(row, odd) ^ (pair % 4 * 32)) + pair / 4 * 128;
  }

  __device__ __forceinline__ void multiply_keys(uint32_t keys, Scores& s) const {
    // A lone accumulator would be one long chain of dependent MMAs, so it is formed in two halves.
    constexpr bool kTwoChains = kMTiles * kNTiles == 1;
    float other[4] = {};
#pragma unroll
    for (int i = 0; i < C::kChunks / 2 * kMTiles; ++i) {
      const int pair = i / kMTiles, m = i % kMTiles;
      const uint4 k =
          cuda::ldmatrix<false>(chunk_address(keys + 16 * m * C::kRowBytes, lane % 16, pair, lane / 16));
#pragma unroll
      for (int n = 0; n < kNTiles; ++n) {
        float* const acc_s = kTwoChains && pair % 2 ? other : s + 4 * (m * kNTiles + n);
        if constexpr (C::kFp8) {
          cuda::mma<C::kMath>(acc_s, widen_keys(k.x, k.y), q_slice(n, 2 * pair));
          cuda::mma<C::kMath>(acc_s, widen_keys(k.z, k.w), q_slice(n, 2 * pair + 1));
        } else {
          cuda::mma<C::kMath>(acc_s, k, q_slice(n, pair));
        }
      }
    }
#pragma unroll
    for (int i = 0; kTwoChains && i < 4; ++i) s[i] += other[i];
  }

  __device__ __forceinline__ void multiply_values(uint32_t values, const Scores& probs) {
    const int row = C::kFp8 ? lane % 16 : lane % 8 + lane / 16 * 8, odd = C::kFp8 ? lane / 16 : lane / 8 % 2;
#pragma unroll
    for (int m = 0; m < kMTiles; ++m) {
      // Probs come out of the first product with keys along its rows. The B operand wants columns.
      uint2 b[kNTiles];
#pragma unroll
      for (int n = 0; n < kNTiles; ++n) {
        const float* x = probs + 4 * (m * kNTiles + n);
        b[n] = {cuda::movmatrix(cuda::pack(C::kMath, x[0], x[1])),
                cuda::movmatrix(cuda::pack(C::kMath, x[2], x[3]))};
      }
#pragma unroll
      for (int pair = 0; pair < C::kChunks / 2; ++pair) {
        const uint4 v = cuda::ldmatrix<true>(chunk_address(values + 16 * m * C::kRowBytes, row, pair, odd));
#pragma unroll
        for (int n = 0; n < kNTiles; ++n) {
          if constexpr (C::kFp8) {
            cuda::mma<C::kMath>(acc_o[n][2 * pair], widen_values(v.x, v.y), b[n]);
            cuda::mma<C::kMath>(acc_o[n][2 * pair + 1], widen_values(v.z, v.w), b[n]);
          } else {
            cuda::mma<C::kMath>(acc_o[n][pair], v, b[n]);
          }
        }
      }
    }
  }

  // Each word has four columns of one key: key g, and key g + 8.
  static __device__ __forceinline__ uint4 widen_keys(uint32_t upper, uint32_t lower) {
    return {cuda::widen_e4m3(upper), cuda::widen_e4m3(lower), cuda::widen_e4m3<true>(upper),
            cuda::widen_e4m3<true>(lower)};
  }

  // Each word has columns 2g and 2g + 1 of two keys. The columns become MMA rows g and g + 8.
  static __device__ __forceinline__ uint4 widen_values(uint32_t early, uint32_t late) {
    early = __byte_perm(early, 0, 0x3120), late = __byte_perm(late, 0, 0x3120);
    return {cuda::widen_e4m3(early), cuda::widen_e4m3<true>(early), cuda::widen_e4m3(late),
            cuda::widen_e4m3<true>(late)};
  }
};

}  // namespace fi::attention::decode
