// rope_append_kv: a block takes heads of q, K or V, a few lanes one head, and each lane eight pairs of
// elements.
//
// The kernel is bound by its instructions: by their number when there are many tokens, and by fetching them
// when there are few. So the host reduces q, K and V to one form, and what is rare stands at the end.
#include "cache/slot.cuh"
#include "core/index_words.h"
#include "cuda/launch.h"
#include "cuda/memory.cuh"
#include "cuda/sync.cuh"

namespace fi::cache {
namespace {

using cuda::Chunk;
using cuda::kChunk;
using cuda::RawChunk;

constexpr int kThreads = 128;

// q, K or V. `out` is a pool of pages of 1, and the slot of a token of q is its number.
struct Part {
  TokenView x;
  PagedView pool;
  Indices slots;
  const char* weight;
  int64_t rows, capacity, page_size;  // A row is a head of a token.
  Divisor heads, usual_page_size;
  unsigned first_block;
  int width, rotary_dim;
  bool positioned;  // A position out of range makes it NaN.
  bool fp32_weight, to_fp8;
  bool converts;  // To FP8, or by a scale.
  Scales scale;
};

struct Launch {
  unsigned first_blocks[2];  // Of K and V.
  int lanes_log2;            // Per head.
  Indices positions;
  TokenView cos_sin[2];
  int64_t max_positions;
  float eps;
  bool interleaved, fp32_angles;
  Part parts[3];
};

// A lane's two chunks, and the number of elements from the start of each to the end of its part.
struct Columns {
  int first[2], count[2];

  static __device__ Columns consecutive(int start, int end) {
    return {{start, start + kChunk}, {end - start, end - start - kChunk}};
  }
};

__device__ __forceinline__ void rotate(float& a, float& b, float cos, float sin) {
  const float rotated = a * cos - b * sin;
  b = b * cos + a * sin;
  a = rotated;
}

// Element `token` of `indices`, or `token` itself if there are none.
template <class Int>
struct Lookup {
  IndexWords words;

  __device__ Lookup(const Indices& indices, Int token, bool wanted)
      : words{int(token), int(uint64_t{token} >> 32)} {
    words.load({indices.data + token * indices.stride, 0, indices.wide}, 0, wanted && indices.data);
  }
  // Or `limit`, if it is negative or more.
  __device__ Int below(const Indices& indices, Int limit) const {
    if constexpr (sizeof(Int) == 4) return words.high ? limit : lesser<Int>(words.low, limit);
    const bool narrow = indices.data && !indices.wide;
    return lesser<Int>(narrow ? int64_t{words.low} : int64_t{words.high} << 32 | uint32_t(words.low), limit);
  }
};

// In a `kUsual` call, all is aligned, and there are fewer than 2^31 rows, slots and positions.
template <DType kType, bool kUsual>
__global__ void __launch_bounds__(kThreads, 7) rope_kernel(const __grid_constant__ Launch l) {
  using Int = std::conditional_t<kUsual, uint32_t, uint64_t>;
  constexpr int kBytes = size_of(kType);
  const Part& part = l.parts[(blockIdx.x >= l.first_blocks[0]) + (blockIdx.x >= l.first_blocks[1])];
  const int lanes = 1 << l.lanes_log2, lane = threadIdx.x & (lanes - 1);
  const Int row =
      Int{blockIdx.x - part.first_block} * (kThreads >> l.lanes_log2) + (threadIdx.x >> l.lanes_log2);
  const Int token = kUsual ? part.heads.quotient(row) : row / part.heads.value;
  const unsigned head = row - token * part.heads.value;
  const bool exists = row < Int(part.rows);
  const int half = part.rotary_dim >> 1, pair = kChunk * lane;
  const bool rotates = exists && pair < half;

  // The lanes that do not rotate take the elements past `rotary_dim`.
  Columns at = Columns::consecutive(part.rotary_dim + 2 * (pair - ((half + kChunk - 1) & -kChunk)),
                                    exists ? part.width : INT32_MIN / 2);
  if (rotates) {
    at = l.interleaved ? Columns::consecutive(2 * pair, part.rotary_dim)
                       : Columns{{pair, half + pair}, {half - pair, half - pair}};
  }
  const char* from = part.x.at(token, head);
  const DType weight_type = part.fp32_weight ? DType::f32 : kType,
              angle_type = l.fp32_angles ? DType::f32 : kType;
  const auto angles_at = [&](int i, Int position) {
    return l.cos_sin[i].at(position, 0) + pair * size_of(angle_type);
  };

  if (exists && 2 * pair < part.width) cuda::prefetch_l2(from + 2 * pair * kBytes);

  cuda::pdl_wait();
  cuda::pdl_launch_dependents();
  const Lookup<Int> raw_position(l.positions, token, exists && part.positioned),
      raw_slot(part.slots, token, exists);
  RawChunk raw[2], raw_weights[2], raw_angles[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    raw[i] = RawChunk::load(kType, from + at.first[i] * kBytes, at.count[i], kUsual);
    raw_weights[i] = RawChunk::load(weight_type, part.weight + at.first[i] * size_of(weight_type),
                                    part.weight ? at.count[i] : 0, kUsual);
  }
  // Its factor comes later: a product here would wait for this load.
  const float scale = Scales{part.scale.data, part.scale.stride}[head];
  const Int position = raw_position.below(l.positions, l.max_positions);
  const bool known = position < Int(l.max_positions);
#pragma unroll
  for (int i = 0; i < 2; ++i)
    raw_angles[i] =
        RawChunk::load(angle_type, angles_at(i, position), rotates && known ? half - pair : 0, kUsual);

  Chunk x[2] = {raw[0].widen(kType), raw[1].widen(kType)};
  if (part.weight) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 2 * kChunk; ++i) squares += x[i / kChunk][i % kChunk] * x[i / kChunk][i % kChunk];
#pragma unroll 1
    for (int bit = 1; bit < (kUsual ? lanes : lesser(lanes, 32)); bit *= 2)
      squares += __shfl_xor_sync(cuda::kAllLanes, squares, bit);
    // The widest heads take 33 lanes, and so two warps, if `rotary_dim` leaves one lane part full.
    if (!kUsual && lanes > 32) {
      __shared__ float warp_sums[kThreads / 32];
      if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = squares;
      __syncthreads();
      squares += warp_sums[threadIdx.x / 32 ^ 1];
    }
    const float factor = rsqrtf(__fdividef(squares, part.width) + l.eps);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Chunk weights = raw_weights[i].widen(weight_type);
#pragma unroll
      for (int j = 0; j < kChunk; ++j) x[i][j] = x[i][j] * factor * weights[j];
    }
  }
  if (rotates) {
    const Chunk cos = raw_angles[0].widen(angle_type), sin = raw_angles[1].widen(angle_type);
    if (__builtin_expect(l.interleaved, false)) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) rotate(x[i / 4][i % 4 * 2], x[i / 4][i % 4 * 2 + 1], cos[i], sin[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) rotate(x[0][i], x[1][i], cos[i], sin[i]);
    }
  }

  const Int slot = raw_slot.below(part.slots, part.capacity);
  if (slot == Int(part.capacity)) return;
  const Int page = kUsual ? part.usual_page_size.quotient(slot) : slot / part.page_size;
  char* to = part.pool.at(page, slot - page * Int(part.page_size), head);
  const bool lost = part.positioned && !known;
  if (__builtin_expect(!part.converts && !lost, true)) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      RawChunk::narrow(kType, x[i]).store(kBytes, to + at.first[i] * kBytes, at.count[i], kUsual);
    return;
  }
#pragma unroll 1
  for (int i = 0; i < 2; ++i, x[0] = x[1], at.first[0] = at.first[1], at.count[0] = at.count[1]) {
    if (lost || part.scale.given()) divide(x[0], lost ? NAN : scale * part.scale.factor);
    if (part.to_fp8) {
      RawChunk::narrow(DType::e4m3, x[0]).store(1, to + at.first[0], at.count[0], kUsual);
    } else {
      RawChunk::narrow(kType, x[0]).store(kBytes, to + at.first[0] * kBytes, at.count[0], kUsual);
    }
  }
}

Part describe_part(const Write& write, int64_t tokens, const Floats& weight) {
  return {.x = write.x,
          .pool = write.pool,
          .weight = weight.data,
          .rows = tokens * write.heads,
          .capacity = tokens,
          .page_size = 1,
          .heads = Divisor(write.heads),
          .width = write.width,
          .fp32_weight = weight.dtype == DType::f32,
          .converts = write.scale.given(),
          .scale = write.heads > 0 ? write.scale : Scales{}};
}

template <DType kType>
void launch(const RopeParams& p, Gpu gpu) {
  const auto& [k, v] = p.kv.writes;
  const int lanes = greater(ceil_div(p.rotary_dim, 2 * kChunk) + ceil_div(k.width - p.rotary_dim, 2 * kChunk),
                            ceil_div(v.width, 2 * kChunk));
  const Write q{p.q, {p.out.data, p.out.token_stride, 0, p.out.head_stride}, {}, p.q_heads, k.width};
  Launch l{.lanes_log2 = ceil_log2(lanes),
           .positions = p.positions,
           .cos_sin = {p.cos_sin[0], p.cos_sin[1]},
           .max_positions = p.max_positions,
           .eps = p.eps,
           .interleaved = p.interleaved,
           .fp32_angles = p.cos_sin_dtype == DType::f32,
           .parts = {describe_part(q, p.q_tokens, p.q_norm), describe_part(k, p.kv.tokens, p.k_norm),
                     describe_part(v, p.kv.tokens, {})}};
  int64_t blocks = 0, largest = greater(p.kv.capacity, p.max_positions);
  for (int i = 0; i < 3; ++i) {
    Part& part = l.parts[i];
    part.positioned = i < 2;
    part.rotary_dim = i < 2 ? p.rotary_dim : 0;
    if (i > 0) {
      part.first_block = l.first_blocks[i - 1] = blocks;
      part.slots = p.kv.slots;
      part.capacity = p.kv.capacity;
      part.page_size = p.kv.page_size;
      part.usual_page_size = Divisor(lesser<int64_t>(p.kv.page_size, INT32_MAX));
      part.to_fp8 = p.kv.cache_dtype == DType::e4m3;
      part.converts |= part.to_fp8;
    }
    blocks += ceil_div<int64_t>(part.rows << l.lanes_log2, kThreads);
    largest = greater(largest, part.rows + kThreads);
  }
  if (p.kv.aligned && largest <= INT32_MAX)
    return cuda::launch<rope_kernel<kType, true>>({blocks, kThreads}, gpu, l);
  cuda::launch<rope_kernel<kType, false>>({blocks, kThreads}, gpu, l);
}

}  // namespace

void rope_append_cuda(const RopeParams& p, Gpu gpu) {
  if (p.kv.dtype == DType::f16) return launch<DType::f16>(p, gpu);
  if (p.kv.dtype == DType::bf16) return launch<DType::bf16>(p, gpu);
  launch<DType::f32>(p, gpu);
}

}  // namespace fi::cache
