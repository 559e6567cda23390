// The four consumer warps of one M tile of mla_mma: 16 query rows over stages of 32 keys.
//
// acc_o of 16 x 512 is too large for one warp, so warp w takes the w-th 16 of every 64 columns, in both
// products. Its scores are therefore partial sums. The warps add them through shared memory, each runs the
// softmax of four rows (eight lanes to a row, four keys to a lane), and the probs go back through shared
// memory.
//
// Over a packed cache, warp w takes the 128 columns of a row's w-th scale instead, and 16 of the RoPE
// columns. It multiplies its scores and its copy of the probs by the keys' scales, so the values stay exact.
#pragma once

#include "attention/sm80/producer.cuh"
#include "cuda/mma.cuh"
#include "cuda/widen.cuh"

namespace fi::attention::mla {

constexpr int kMTileWarps = 4;
constexpr int kFirstMTileBarrier = 1;  // A named barrier for each M tile's warps.

// With `kPairsUp`, a CTA is small enough for two to share an SM.
template <DType kCacheType, int kPaddedValueDim, int kTileRows, bool kBatchInvariant, bool kPairsUp = false>
struct Config {
  static constexpr bool kInvariant = kBatchInvariant, kPaired = kPairsUp;
  static constexpr DType kCache = kCacheType;
  static constexpr bool kPacked = kCache == DType::u8, kFp8 = kCache == DType::e4m3 || kPacked;
  static constexpr DType kMath = kFp8 ? DType::f16 : kCache;
  static constexpr int kMTiles = kTileRows / kMmaRows, kConsumerWarps = kMTiles * kMTileWarps;
  static constexpr int kProducerWarps = kPaired ? 2 : 4, kThreads = 32 * (kConsumerWarps + kProducerWarps);
  // A slice is 16 columns for each warp, which are neighbours unless the cache is packed.
  static constexpr int kValueSlices = kPaddedValueDim / 64, kKeySlices = kValueSlices + kRopeDim / 64;
  static constexpr int kSliceColumns = kPacked ? 16 : 64, kWarpColumns = kPacked ? 128 : 16;
  static constexpr int kSliceBytes = kSliceColumns * size_of(kCache),
                       kRowBytes = row_bytes(kCache, kPaddedValueDim);
  using Stage = SmemRows<kMmaKeys, kRowBytes>;
  using Share = SmemRows<kMmaKeys / kProducerWarps, kRowBytes>;

  // An item is what one thread holds of a row in two slices.
  struct Items {
    static constexpr int kColumns = 8, kPerRow = kPaddedValueDim / kColumns, kPerThread = kValueSlices / 2;
    static __device__ int column(int item, int pair) {
      const int within = kFp8 ? item % 4 * 4 + pair % 2 * 2 : item % 4 * 2 + pair % 2 * 8;
      return (item / 16 * 2 + pair / 2) * kSliceColumns + item / 4 % 4 * kWarpColumns + within;
    }
  };
};

// What an M tile's warps pass to each other. Rows are padded against bank conflicts.
template <bool kPacked>
struct Exchange {
  alignas(16) float partial_scores[kMTileWarps][kMmaRows][kMmaKeys + 8];
  alignas(16) std::conditional_t<kPacked, float, uint16_t> probs[kMmaRows][kMmaKeys + 8];
  float correction[kMmaRows];
  float2 statistics[kMmaRows];  // row_max and row_sum.
  OutputRow rows[kMmaRows];
};

template <class C>
class Mainloop {
  // FP8 keys reach a lane four columns in a row, so its query columns follow suit.
  static constexpr int kLaneColumns = C::kFp8 ? 4 : 2;

  struct Layout {
    static constexpr int kRows = 1, kFirstLaneBit = 1, kEndLaneBit = 8;
    static __device__ constexpr int row(int) { return 0; }
    static __device__ constexpr int key(int i) { return i; }
  };
  using RowSoftmax = Softmax<Layout, C::kMath>;

  const Params& p;
  Exchange<C::kPacked>& exchange;
  // In the products, lane 4g + c holds rows g and g + 8, which `h` numbers.
  const int m_tile, warp, lane = threadIdx.x % 32, g = lane / 4, c = lane % 4,
                          softmax_row = 4 * warp + lane / 8;
  QueryReader<64 * C::kValueSlices> q_rows[2];
  KeyRange visible[1];
  static constexpr int kSlices = C::kPacked ? C::kValueSlices : C::kKeySlices;  // In the cache's dtype.
  uint32_t q[2][2 * kSlices] = {}, q_rope[2][2] = {};
  float scale, q_scale[2] = {1, 1};
  RowSoftmax softmax;
  float acc_o[C::kValueSlices][2][4] = {};
  float unit[2] = {};  // Over a packed cache: what 1 stands for in each row of acc_o.

 public:
  // Reads nothing, so it can run ahead of the PDL wait.
  __device__ __forceinline__ Mainloop(const Params& p, Exchange<C::kPacked>& exchange, int m_tile, int warp,
                                      const Segment& s, const Tile& tile)
      : p(p), exchange(exchange), m_tile(m_tile), warp(warp) {
    const auto row = [&](int i) { return QueryRow::of(p, s, tile, kMmaRows * m_tile + i); };
#pragma unroll
    for (int h = 0; h < 2; ++h)
      q_rows[h] = QueryReader<64 * C::kValueSlices>::of(p, s, row(8 * h + g),
                                                        C::kWarpColumns * warp + kLaneColumns * c);
    visible[0] = visible_keys(p, s.request, row(softmax_row).token);
  }

  __device__ void sync() const { cuda::named_barrier_sync<32 * kMTileWarps>(kFirstMTileBarrier + m_tile); }

  // Starts the loads, and does not wait for them.
  __device__ __forceinline__ void load_q() {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      q_rows[h].load(p, q[h], [](int i) { return i / 2 * C::kSliceColumns + i % 2 * (C::kFp8 ? 2 : 8); });
      if constexpr (C::kPacked) {
        const int back = (C::kWarpColumns - 16) * warp + 2 * c;
        const auto& [main, pe, pe_first, end] = q_rows[h];
        QueryReader<PackedRow::kValues>{main - back, pe - back, pe_first + back, end ? end + back : 0}.load(
            p, q_rope[h], [](int i) { return PackedRow::kValues + 8 * i; });
      }
    }
    scale = p.k_scale[0];
  }

  // The first use of what `load_q` read.
  __device__ __forceinline__ void prepare_q() {
    scale = score_scale(p, scale);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (C::kFp8 && p.dtype == DType::bf16) {
        q_scale[h] = narrow_to_f16([&](auto visit) {
#pragma unroll
          for (uint32_t& word : q[h]) visit(word);
        });
      }
    }
  }

  __device__ __forceinline__ void reset() {
    softmax = {}, unit[0] = unit[1] = 0;
    each_acc_o([](float& x, int) { x = 0; });
  }

  __device__ __forceinline__ void step(const uint8_t* stage, int first_key, uint32_t present) {
    multiply_keys(stage);
    sync();
    compute_probs(first_key + lane % 8 * 4, present >> lane % 8 * 4);
    sync();
    const float correction[2] = {exchange.correction[g], exchange.correction[8 + g]};
    if constexpr (C::kPacked) {
      multiply_packed_values(stage, correction);
    } else {
      if (__any_sync(cuda::kAllLanes, correction[0] != 1 || correction[1] != 1))
        each_acc_o([&](float& x, int h) { x *= correction[h]; });
      const uint32_t probs = cuda::smem_address(&exchange.probs[lane % 16][lane / 16 * 8]);
      multiply_values(stage, {cuda::ldmatrix<false>(probs), cuda::ldmatrix<false>(probs + 32)});
    }
  }

  // Before `each_item`.
  __device__ __forceinline__ void share_statistics() const {
    const float row_sum = softmax.total_row_sum(0);
    if (lane % 8 == 0) exchange.statistics[softmax_row] = {softmax.row_max[0], row_sum};
    sync();
  }

  // This thread's item j of its row h, among the tile's items.
  __device__ int item(int h, int j) const {
    return (kMmaRows * m_tile + 8 * h + g) * C::Items::kPerRow + 16 * j + 4 * warp + c;
  }
  __device__ OutputRow output_row(int h) const { return exchange.rows[8 * h + g]; }

  // Calls `visit(item, output_row, partial, new_row)` for each of this thread's items whose row exists. The
  // second row moves into the first's registers, so that both run the same code.
  template <class Visit>
  __device__ __forceinline__ void each_item(Visit visit) {
#pragma unroll 1
    for (int h = 0; h < 2 && output_row(h).out; ++h) {
      const float2 statistics = exchange.statistics[8 * h + g];
      const OutputRow to = output_row(h);
#pragma unroll
      for (int j = 0; j < C::Items::kPerThread; ++j) {
        Partial<8> x{statistics.x, statistics.y};
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          float* const first_row =
              &acc_o[2 * j + e / 4][C::kFp8 ? e % 2 : e / 2 % 2][C::kFp8 ? e / 2 % 2 : e % 2];
          x.acc_o[e] = C::kPacked ? first_row[0] * (h ? unit[1] : unit[0]) : first_row[0],
          first_row[0] = first_row[2];
        }
        visit(item(h, j), to, x, j == 0);
      }
    }
  }

 private:
  template <class Visit>
  __device__ __forceinline__ void each_acc_o(Visit visit) {
#pragma unroll
    for (int i = 0; i < 8 * C::kValueSlices; ++i) visit(acc_o[i / 8][i / 4 % 2][i % 4], i / 2 % 2);
  }

  __device__ __forceinline__ void multiply_keys(const uint8_t* stage) const {
    float acc_s[kMmaKeys / 8][4] = {};
    const uint32_t keys = cuda::smem_address(stage) +
                          (C::kFp8 ? C::Stage::offset(lane, warp * C::kWarpColumns / 16)
                                   : C::Stage::offset(lane % 8 + lane / 16 * 8, 2 * warp + lane / 8 % 2));
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      uint2 k[kMmaKeys / 8];
      const uint4 x = cuda::ldmatrix<false>(keys + i * C::kSliceBytes);
      if constexpr (C::kFp8) {
        const auto widen = [](uint32_t word) {
          return uint2{cuda::widen_e4m3(word), cuda::widen_e4m3<true>(word)};
        };
        k[0] = widen(x.x), k[1] = widen(x.y), k[2] = widen(x.z), k[3] = widen(x.w);
      } else {
        const uint4 y = cuda::ldmatrix<false>(keys + i * C::kSliceBytes + 16 * C::kRowBytes);
        k[0] = {x.x, x.y}, k[1] = {x.z, x.w}, k[2] = {y.x, y.y}, k[3] = {y.z, y.w};
      }
#pragma unroll
      for (int n = 0; n < 4; ++n)
        cuda::mma<C::kMath>(acc_s[n], {q[0][2 * i], q[1][2 * i], q[0][2 * i + 1], q[1][2 * i + 1]}, k[n]);
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      acc_s[i / 4][i % 4] *= q_scale[i / 2 % 2];
      if (C::kPacked) acc_s[i / 4][i % 4] *= key_scale(stage, i / 4 * 8 + 2 * c + i % 2);
    }
    if constexpr (C::kPacked) multiply_packed_rope(stage, acc_s);
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const int n = j / 2, h = j % 2;
      *reinterpret_cast<float2*>(&exchange.partial_scores[warp][8 * h + g][8 * n + 2 * c]) = {
          acc_s[n][2 * h], acc_s[n][2 * h + 1]};
    }
  }

  __device__ float key_scale(const uint8_t* stage, int key) const {
    return reinterpret_cast<const float*>(stage + key * C::kRowBytes + PackedRow::kScalesAt)[warp];
  }

  __device__ __forceinline__ void multiply_packed_rope(const uint8_t* stage,
                                                       float (&acc_s)[kMmaKeys / 8][4]) const {
    const uint32_t keys = cuda::smem_address(stage) + PackedRow::kRopeAt + C::Stage::offset(lane, 2 * warp);
    const uint4 a{q_rope[0][0], q_rope[1][0], q_rope[0][1], q_rope[1][1]};
    const uint4 x = cuda::ldmatrix<false>(keys), y = cuda::ldmatrix<false>(keys + 16);
    const uint2 k[] = {{x.x, y.x}, {x.y, y.y}, {x.z, y.z}, {x.w, y.w}};
    if (p.dtype == DType::bf16) {
#pragma unroll
      for (int n = 0; n < 4; ++n) cuda::mma<DType::bf16>(acc_s[n], a, k[n]);
    } else {
      const auto to_f16 = [](uint32_t word) {
        const float2 pair = cuda::unpack(DType::bf16, word);
        return cuda::pack(DType::f16, pair.x, pair.y);
      };
#pragma unroll
      for (int n = 0; n < 4; ++n) cuda::mma<DType::f16>(acc_s[n], a, {to_f16(k[n].x), to_f16(k[n].y)});
    }
  }

  // Probs times scales may have any size, so `unit` follows a row's largest, as row_max does its scores. That
  // one is from 2^8 to 2^15 units, which suits fp16.
  __device__ __forceinline__ void multiply_packed_values(const uint8_t* stage, const float (&correction)[2]) {
    constexpr float kUsual = 0x1p8f, kMost = 0x1p15f, kLeastUnit = 1e-36f;
    float2 weights[kMmaKeys / 8][2];
    float largest[2] = {};
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const int key = j / 2 * 8 + 2 * c, h = j % 2;
      const float2 probs = *reinterpret_cast<const float2*>(&exchange.probs[8 * h + g][key]);
      const float2 x =
          weights[j / 2][h] = {probs.x * key_scale(stage, key), probs.y * key_scale(stage, key + 1)};
      largest[h] = fmaxf(largest[h], fmaxf(fabsf(x.x), fabsf(x.y)));
    }
    unit[0] *= correction[0], unit[1] *= correction[1];
    if (__any_sync(cuda::kAllLanes, largest[0] > kMost * unit[0] || largest[1] > kMost * unit[1])) {
      float ratio[2];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const float top = cuda::warp_reduce_max(largest[h], 1, 4);
        const float moved = top > kMost * unit[h] ? fmaxf(top / kUsual, kLeastUnit) : unit[h];
        ratio[h] = moved == unit[h] ? 1 : __fdividef(unit[h], moved), unit[h] = moved;
      }
      each_acc_o([&](float& x, int h) { x *= ratio[h]; });
    }
    const auto pair = [&](int n, int h) {
      const float inverse = __fdividef(1, fmaxf(unit[h], kLeastUnit));
      return cuda::pack(DType::f16, weights[n][h].x * inverse, weights[n][h].y * inverse);
    };
    multiply_values(stage, {{pair(0, 0), pair(0, 1), pair(1, 0), pair(1, 1)},
                            {pair(2, 0), pair(2, 1), pair(3, 0), pair(3, 1)}});
  }

  __device__ __forceinline__ void compute_probs(int first_key, uint32_t present) {
    float s[4] = {}, correction = 1;
#pragma unroll
    for (int w = 0; w < kMTileWarps; ++w) {
      const float4 x = reinterpret_cast<const float4*>(exchange.partial_scores[w][softmax_row])[lane % 8];
      s[0] += x.x, s[1] += x.y, s[2] += x.z, s[3] += x.w;
    }
    RowSoftmax::template scale_and_cap<false>(p, {scale}, s);
    RowSoftmax::mask(s, visible, first_key);
#pragma unroll
    for (int i = 0; i < 4; ++i) s[i] = present >> i & 1 ? s[i] : -INFINITY;
    softmax.online_softmax(s, [&](auto of_row) { correction = of_row[0]; });
    if constexpr (C::kPacked) {
      reinterpret_cast<float4*>(exchange.probs[softmax_row])[lane % 8] = {s[0], s[1], s[2], s[3]};
    } else {
      reinterpret_cast<uint2*>(exchange.probs[softmax_row])[lane % 8] = {cuda::pack(C::kMath, s[0], s[1]),
                                                                         cuda::pack(C::kMath, s[2], s[3])};
    }
    if (lane % 8 == 0) exchange.correction[softmax_row] = correction;
  }

  __device__ __forceinline__ void multiply_values(const uint8_t* stage, const uint4 (&a)[2]) {
    const uint32_t values =
        cuda::smem_address(stage) + (C::kFp8 ? C::Stage::offset(lane, warp * C::kWarpColumns / 16)
                                             : C::Stage::offset(lane % 16, 2 * warp + lane / 16));
#pragma unroll
    for (int i = 0; i < C::kValueSlices; ++i) {
      uint2 v[2][2];  // By half of the keys, and by N tile of columns.
      const uint4 x = cuda::ldmatrix<true>(values + i * C::kSliceBytes);
      if constexpr (C::kFp8) {
        // Each word has two columns of two keys. The even columns make one N tile and the odd ones the other.
        const auto widen = [](uint32_t early, uint32_t late, uint2(&tiles)[2]) {
          early = __byte_perm(early, 0, 0x3120), late = __byte_perm(late, 0, 0x3120);
          const uint4 wide = cuda::widen_e4m3_to<C::kMath>(early, late);
          tiles[0] = {wide.x, wide.z}, tiles[1] = {wide.y, wide.w};
        };
        widen(x.x, x.y, v[0]), widen(x.z, x.w, v[1]);
      } else {
        const uint4 y = cuda::ldmatrix<true>(values + i * C::kSliceBytes + 16 * C::kRowBytes);
        v[0][0] = {x.x, x.y}, v[0][1] = {x.z, x.w}, v[1][0] = {y.x, y.y}, v[1][1] = {y.z, y.w};
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) cuda::mma<C::kMath>(acc_o[i][j % 2], a[j / 2], v[j / 2][j % 2]);
    }
  }
};

}  // namespace fi::attention::mla
