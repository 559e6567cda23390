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

// Up to 32 consecutive entries of a request's table, one to a lane. They stay in two words, as loaded, so
// that nothing waits for them early.
struct PageIds {
  int first_entry;
  uint32_t low, high;
};

struct KeyRows {
  const char *k, *v;
};

template <class C>
class Loader {
 public:
  __device__ __forceinline__ Loader(const Params& p, const Launch& l, const Segment& s, const Assignment& tile)
      : p(p),
        l(l),
        table(table_row(p, s.index).data),
        heads{p.k.at(0, 0, tile.kv_head), p.v.at(0, 0, tile.kv_head)},
        // A faulty request has no keys, but is given one, on a page that does not exist.
        length(s.request.fault != Fault::none ? 1 : tile.exists ? s.request.length : 0),
        entries(s.request.fault == Fault::none && length > 0 ? p.page_size.quotient(length - 1) + 1 : 0) {}

  // The pages of `lookup_steps` steps from `key` on.
  __device__ __forceinline__ PageIds look_up(int key) const {
    PageIds ids{p.page_size.quotient(key), ~0u, 0};
    if (const unsigned entry = ids.first_entry + lane; entry < entries) {
      const auto* words = reinterpret_cast<const uint32_t*>(table + entry * p.table.stride);
      ids.low = cuda::load_relaxed(words);
      if (p.table.wide) ids.high = cuda::load_relaxed(words + 1);
    }
    return ids;
  }

  // The rows of this lane's key, in the stage that starts at `first_key`.
  __device__ __forceinline__ KeyRows locate(int first_key, const PageIds& ids) const {
    const int key = first_key + lane % C::kKeys, entry = p.page_size.quotient(key);
    const uint32_t page = __shfl_sync(cuda::kAllLanes, ids.high ? ~0u : ids.low, entry - ids.first_entry);
    const uint32_t token = key - entry * p.page_size.value;
    const auto row = [&](const char* head, const PagedView& cache) {
      const char* found = head + page * cache.page_stride + token * cache.token_stride;
      return page < uint32_t(p.pages) ? found : reinterpret_cast<const char*>(kPoison.bytes);
    };
    return {row(heads.k, p.k), row(heads.v, p.v)};
  }

  __device__ __forceinline__ void prefetch(int first_key, KeyRows rows) const {
    const int keys = length - first_key;
#pragma unroll
    for (int first = 0; first < 2 * C::kKeys; first += 32) {
      const bool values = first + lane >= C::kKeys;
#pragma unroll
      for (int at = 0; at < C::kRowBytes; at += 128) {
        if (lane % C::kKeys < keys && at < bytes(values)) cuda::prefetch_line((values ? rows.v : rows.k) + at);
      }
    }
  }

  // Keys past the length become zeros: masking alone would let a NaN through.
  __device__ __forceinline__ void fill(uint8_t* stage, cuda::Barrier& full, int first_key, KeyRows rows) const {
    if (p.cache_aligned) {
      copy(cuda::shared_address(stage), length - first_key, rows);
      full.arrive_after_copies();
    } else {
      copy_unaligned(stage, length - first_key, rows);
      full.arrive();
    }
  }

 private:
  const Params& p;
  const Launch& l;
  const unsigned lane = threadIdx.x % 32;
  const char* const table;
  const KeyRows heads;
  const int length, entries;

  __device__ int bytes(bool values) const { return (values ? p.value_dim : p.head_dim) * size_of(C::kCache); }

  // Eight lanes take 128 consecutive bytes of a row.
  __device__ __forceinline__ void copy(uint32_t stage, int keys, KeyRows rows) const {
    constexpr int kLanes = lesser(C::kChunks, 8), kRowsAtOnce = 32 / kLanes;
    const int chunk = lane % kLanes;
#pragma unroll
    for (int values = 0; values < 2; ++values) {
#pragma unroll
      for (int first = 0; first < C::kKeys; first += kRowsAtOnce) {
        const int row = first + lane / kLanes;
        const auto* from = reinterpret_cast<const char*>(
            __shfl_sync(cuda::kAllLanes, reinterpret_cast<uintptr_t>(values ? rows.v : rows.k), row));
        const uint32_t to = stage + C::offset(first % 8 + lane / kLanes, chunk) + first / 8 * 8 * C::kRowBytes;
#pragma unroll
        for (int at = 0; at < C::kRowBytes; at += 128) {
          const bool zeros = row >= keys || at + 16 * chunk >= bytes(values);
          cuda::copy_async(to + values * C::kStageBytes / 2 + at, from + 16 * chunk + at, zeros, l.policy);
        }
      }
    }
  }

  // A byte at a time, for caches whose rows are not made of aligned chunks.
  __device__ __forceinline__ void copy_unaligned(uint8_t* stage, int keys, KeyRows rows) const {
    const int row = lane % C::kKeys;
#pragma unroll 1
    for (int values = lane / C::kKeys; values < 2; values += 32 / C::kKeys) {
      const char* from = values ? rows.v : rows.k;
      const int count = row < keys ? bytes(values) : 0;
#pragma unroll 1
      for (int at = 0; at < C::kRowBytes; ++at) {
        stage[values * C::kStageBytes / 2 + C::offset(row, at / 16) + at % 16] = at < count ? from[at] : 0;
      }
    }
  }
};

}  // namespace fi::attention::decode
