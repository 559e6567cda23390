// A loader warp: looks up pages, one key to a lane, and copies their rows into its ring.
#pragma once

#include "attention/decode/config.h"
#include "cuda/memory.cuh"
#include "cuda/sync.cuh"

namespace fi::attention::decode {

struct Ring {
  cuda::Barrier full[kMaxStages], empty[kMaxStages];
};

// All ones is NaN in every cache dtype. Bad data reads this row, and so turns its request to NaN.
struct PoisonRow {
  alignas(16) uint8_t bytes[2 * kMaxHeadDim];

  constexpr PoisonRow() : bytes() {
    for (uint8_t& byte : bytes) byte = 0xff;
  }
};
static __device__ const PoisonRow kPoison;

// A lane's page ids for four steps. They stay in two words, as loaded, so that nothing waits for them early.
struct PageIds {
  static constexpr int kSteps = 4;
  uint32_t low[kSteps], high[kSteps];

  __device__ void pop() {
#pragma unroll
    for (int i = 1; i < kSteps; ++i) low[i - 1] = low[i], high[i - 1] = high[i];
  }
};

// Null for a key that the request does not have, whose row is then zeros: masking alone would let NaN in.
struct KeyRows {
  const char *k, *v;
};

template <class C>
class Loader {
 public:
  __device__ Loader(const Params& p, const Launch& l, const Segment& s)
      : p(p), l(l), s(s), tile(Assignment::of(p, l.tiling, s, threadIdx.x / 32 % kPipes, C::kKeys)) {}

  __device__ __forceinline__ PageIds look_up(int first_step) const {
    const Indices table = table_row(p, s.index);
    PageIds ids{};
#pragma unroll
    for (int i = 0; i < PageIds::kSteps; ++i) {
      if (first_step + i >= s.end_step || !has(key(first_step + i))) continue;
      const auto* entry =
          reinterpret_cast<const uint32_t*>(table.data + p.page_size.quotient(key(first_step + i)) * table.stride);
      ids.low[i] = cuda::load_relaxed(entry);
      if (table.wide) ids.high[i] = cuda::load_relaxed(entry + 1);
    }
    return ids;
  }

  // Calls `visit(step, rows)` for the steps up to `end_step`. `ids` are those of the segment's first steps.
  template <class Visit>
  __device__ __forceinline__ void walk(PageIds ids, int end_step, Visit visit) const {
#pragma unroll 1
    for (int step = s.first_step; step < end_step;) {
      const int batch_end = lesser(step + PageIds::kSteps, end_step);
      const PageIds next = batch_end < end_step ? look_up(batch_end) : PageIds{};
#pragma unroll 1
      for (; step < batch_end; ++step, ids.pop()) visit(step, locate(key(step), ids));
      ids = next;
    }
  }

  __device__ __forceinline__ void prefetch(KeyRows rows) const {
    if (!rows.k) return;
    const auto fetch = [&](const char* row, int bytes) {
      if (l.prefetch_mode == 2) return cuda::prefetch_bytes(row, bytes);
      for (int at = 0; at < bytes; at += l.prefetch_mode == 0 ? 128 : 64) cuda::prefetch_line(row + at);
    };
    const bool second_half = threadIdx.x % 32 >= C::kKeys;
    fetch(second_half ? rows.v : rows.k, second_half ? v_bytes() : k_bytes());
    if (C::kKeys == 32) fetch(rows.v, v_bytes());
  }

  __device__ __forceinline__ void fill(uint8_t* stage, cuda::Barrier& full, KeyRows rows, uint64_t policy) const {
    if (p.cache_aligned) {
      copy(cuda::shared_address(stage), rows, policy);
      full.arrive_after_copies();
    } else {
      copy_unaligned(stage, rows);
      full.arrive();
    }
  }

 private:
  const Params& p;
  const Launch& l;
  const Segment& s;
  const Assignment tile;

  __device__ int k_bytes() const { return p.head_dim * size_of(C::kCache); }
  __device__ int v_bytes() const { return p.value_dim * size_of(C::kCache); }
  __device__ int key(int step) const { return tile.first_key(l.tiling, s, step) + threadIdx.x % C::kKeys; }
  __device__ bool has(int key) const { return tile.exists && key < s.request.length; }

  __device__ __forceinline__ KeyRows locate(int key, const PageIds& ids) const {
    const auto* poison = reinterpret_cast<const char*>(kPoison.bytes);
    if (s.request.fault != Fault::none) return {poison, poison};
    if (!has(key)) return {};
    if (ids.high[0] != 0 || ids.low[0] >= uint32_t(p.pages)) return {poison, poison};
    const uint32_t token = p.page_size.remainder(key);
    return {p.k.at(ids.low[0], token, tile.kv_head), p.v.at(ids.low[0], token, tile.kv_head)};
  }

  // Eight lanes take 128 consecutive bytes of a row.
  __device__ __forceinline__ void copy(uint32_t stage, KeyRows rows, uint64_t policy) const {
    constexpr int kLanes = lesser(C::kChunks, 8), kRowsAtOnce = 32 / kLanes;
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int first = 0; first < C::kKeys; first += kRowsAtOnce) {
        const int row = first + lane / kLanes;
        const auto* from = reinterpret_cast<const char*>(
            __shfl_sync(cuda::kAllLanes, reinterpret_cast<uintptr_t>(half ? rows.v : rows.k), row));
#pragma unroll
        for (int base = 0; base < C::kChunks; base += kLanes) {
          const int chunk = base + lane % kLanes;
          const int bytes = clamp((half ? v_bytes() : k_bytes()) - 16 * chunk, 0, 16);
          cuda::copy_async(stage + half * C::kStageBytes / 2 + C::offset(row, lane % kLanes) + 16 * base, from + 16 * chunk,
                     from ? bytes : 0, policy);
        }
      }
    }
  }

  // A byte at a time, for caches whose rows do not start on multiples of 16 bytes.
  __device__ __forceinline__ void copy_unaligned(uint8_t* stage, KeyRows rows) const {
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int half = lane / C::kKeys; half < 2; half += 32 / C::kKeys) {
      const char* from = half ? rows.v : rows.k;
      const int bytes = !from ? 0 : half ? v_bytes() : k_bytes();
#pragma unroll 1
      for (int at = 0; at < C::kRowBytes; ++at) {
        stage[half * C::kStageBytes / 2 + C::offset(lane % C::kKeys, at / 16) + at % 16] = at < bytes ? from[at] : 0;
      }
    }
  }
};

}  // namespace fi::attention::decode
