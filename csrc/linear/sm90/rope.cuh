// The epilogue of a QKV product that rotates q and k and writes the cache. A tile lies within one head, and a
// thread's low and high rows of the weight are half a head apart, so it holds both elements of a pair.
#pragma once

#include "cache/slot.cuh"
#include "linear/sm90/shared.cuh"

namespace fi::linear {

template <DType kType, int kTokens>
class RopeOutput {
 public:
  static constexpr int kRuns = lesser(kTokens / 8, kMaxRopeRuns);

  // Lane l looks up the position and the slot of token l % 8 in the warp's run l / 8.
  __device__ __forceinline__ void look_up(const Params& p, const cache::RopeParams& rope, const Tiling& t,
                                          int tile, int fragment) {
    const int lane = threadIdx.x % 32, first_column = tile * t.tile_columns;
    const int token = t.first_token(fragment) + (lane / 8 << (3 + t.turns_log2 + t.splits_log2)) + lane % 8;
    const int within = t.first_column(t.group_of(fragment), 0);
    const bool exists = token < p.rows.count && within < t.tile_columns;
    pair = (first_column + within + lane / 4) & (p.half_head - 1);

    int head = (first_column >> (__ffs(p.half_head) - 1)) - rope.q_heads;
    const bool is_q = head < 0, is_v = head >= rope.kv.writes[0].heads;
    head += is_q ? rope.q_heads : is_v ? -rope.kv.writes[0].heads : 0;
    const cache::Write& write = rope.kv.writes[is_v];
    rotates = !is_v, to_fp8 = !is_q && rope.kv.cache_dtype == DType::e4m3;
    const int64_t given = exists && rotates && rope.positions.data ? rope.positions[token] : token,
                  slot = exists && !is_q && token < rope.kv.tokens ? rope.kv.slots[token] : -1;
    scale = is_q ? 1 : write.scale[head];
    position = exists && rotates && uint64_t(given) < uint64_t(rope.max_positions) ? given : -1;
    to = !exists ? nullptr : is_q ? rope.out.at(token, head) : cache::slot_row(rope.kv, write, slot, head);
  }

  // Nothing waits for these loads until `store`. The branch is outside the loop, since two predicated loads
  // of one register would wait for each other.
  __device__ __forceinline__ void load_angles(const cache::RopeParams& rope) {
    rope.cos_sin_dtype == kType ? load_as<uint16_t>(rope) : load_as<uint32_t>(rope);
  }

  // `sums` are those of run `run`, with their bias.
  __device__ __forceinline__ void store(const Params& p, const cache::RopeParams& rope, int run,
                                        float4 sums) const {
#pragma unroll
    for (int i = 2 * run; i < 2 * run + 2; ++i) {
      char* const row = reinterpret_cast<char*>(__shfl_sync(cuda::kAllLanes, uint64_t(to), lane_of(i)));
      float a = i % 2 ? sums.y : sums.x, b = i % 2 ? sums.w : sums.z;
      if (rotates) {
        const auto widen = [&](uint32_t word) {
          return rope.cos_sin_dtype == kType ? cuda::unpack(kType, word).x : __uint_as_float(word);
        };
        const float cos = widen(angles[i][0]), sin = widen(angles[i][1]), rotated = a * cos - b * sin;
        b = b * cos + a * sin, a = rotated;
      }
      if (scale != 1) a /= scale, b /= scale;
      if (!row) continue;
      const int low = pair, high = pair + p.half_head;
      if (to_fp8) {
        const uint32_t both = cuda::pack_fp8(DType::e4m3, a, b);
        row[low] = both, row[high] = both >> 8;
      } else {
        const uint32_t both = cuda::pack(kType, a, b);
        reinterpret_cast<uint16_t*>(row)[low] = both, reinterpret_cast<uint16_t*>(row)[high] = both >> 16;
      }
    }
  }

 private:
  // Of the token that this lane has looked up: the head's row or null, and a row of the angles or -1.
  char* to;
  int position;
  int pair;  // Within the head.
  float scale;
  bool rotates, to_fp8;
  uint32_t angles[2 * kRuns][2];  // The cosine and the sine for each token of this lane's sums.

  template <class Bits>
  __device__ __forceinline__ void load_as(const cache::RopeParams& rope) {
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) {
      const int row = __shfl_sync(cuda::kAllLanes, position, lane_of(i));
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        // All ones are NaN in any type.
        angles[i][j] = row < 0 ? ~0u : reinterpret_cast<const Bits*>(rope.cos_sin[j].at(row, 0))[pair];
      }
    }
  }

  // The lane that has looked up the i-th token of this one.
  static __device__ int lane_of(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }
};

}  // namespace fi::linear
