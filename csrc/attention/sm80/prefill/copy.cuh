// The mma.sync prefill kernel's tiles in shared memory, and the copies that fill them. kernel.cuh has the
// overview.
#pragma once

#include "attention/common/paged_kv.cuh"
#include "attention/common/query.cuh"
#include "attention/host/choose_mma_prefill.h"
#include "cuda/widen.cuh"

namespace fi::attention::mma_prefill {

using prefill::kRows, prefill::WorkTile;

template <DType kDataType, int kShapeIndex>
struct Config {
  static constexpr DType kType = kDataType;
  static constexpr Shape kShape = kShapes[kShapeIndex];
  static constexpr int kKeyDim = kShape.key_dim, kValueDim = kShape.value_dim, kKeys = kShape.keys;
  static constexpr int kRegisterDim = kShape.register_dim, kResidentBlocks = kShape.resident_blocks;
  static constexpr int kThreads = 32 * kShape.warps;
  static constexpr int kWarpRows = kRows / kShape.warps, kMTiles = kWarpRows / 16;
  static constexpr int kWarpKeys = kKeys / kShape.warps;  // The rows of K and V that a warp copies.
  // In bytes. A stage holds K and then V.
  static constexpr int kStageBytes = kShape.stage_bytes(), kValuesAt = 2 * kKeys * kKeyDim;
  static constexpr int kQueriesAt = kShape.q_offset();
};

// A tile is cut into panels of 64 columns. The 16-byte chunks of a panel's row are swizzled, so that one
// chunk of eight consecutive rows covers all banks.
constexpr int kPanelColumns = 64, kRowBytes = 2 * kPanelColumns;

__device__ __forceinline__ uint32_t swizzled(unsigned row, unsigned chunk) {
  return row * kRowBytes + 16 * (chunk ^ row % 8);
}

// From a lane's address in the first 16 columns of a tile of `kTileRows`, to that in the `slice`-th 16.
template <int kTileRows>
__device__ __forceinline__ uint32_t in_slice(uint32_t address, int slice) {
  return (address ^ slice % 4 * 32) + slice / 4 * kTileRows * kRowBytes;
}

// In every copy, eight lanes take one panel's row, so a warp takes four rows at a time.
template <class C>
class Copier {
 public:
  __device__ __forceinline__ Copier(const Params& p, const WorkTile& work, int warp)
      : p(p), work(work), warp(warp) {}

  // The warp's own rows of q.
  __device__ __forceinline__ void copy_queries(uint32_t to) const {
#pragma unroll 1
    for (int row = warp * C::kWarpRows + lane / 8; row < (warp + 1) * C::kWarpRows; row += 4) {
      const QueryRow query = QueryRow::of(p, work.segment, work.tile, row);
      copy_row<kRows, C::kKeyDim, false>(to + swizzled(row, chunk), query.in(p.q, work.segment),
                                         query.exists ? p.head_dim : 0);
    }
  }

  // If `step` is the first of `kLookupSteps`, starts to read the pages of the warp's keys in them, one key's
  // to a lane.
  __device__ __forceinline__ void look_up(unsigned step) {
    if (step % kLookupSteps) return;
    const Request& r = work.segment.request;
    const int key =
        work.first_key + (step + lane / C::kWarpKeys) * C::kKeys + warp * C::kWarpKeys + lane % C::kWarpKeys;
    // The high half of an int64 is left to `finds_bad_page`.
    const Indices low_halves{table_row(p, work.segment.index).data, p.table.stride};
    const PageId id =
        PageId::of_entry(p, low_halves, p.page_size.quotient(key), r.first_key <= key && key < r.length);
    own = KvSlot::of(p, r.k_first, key, id.low);
  }

  // After `look_up(step)`. A key that no query sees, or whose page does not exist, becomes zeros: a mask
  // alone would let V's NaN through.
  __device__ __forceinline__ void copy_step(unsigned step, uint32_t stage) const {
    if (p.cache_dtype == DType::e4m3) return copy_rows<true>(step, stage);
    copy_rows<false>(step, stage);
  }

  // FP8 lands in the first half of each chunk. The thread that copied it widens it, so that takes no barrier.
  __device__ __forceinline__ void widen_step(uint8_t* stage) const {
#pragma unroll 1
    for (int i = 0; i < C::kWarpKeys; i += 4) {
      uint8_t* const row = stage + swizzled(warp * C::kWarpKeys + i + lane / 8, chunk);
      constexpr int kPanels = (C::kKeyDim + C::kValueDim) / kPanelColumns, kPanelBytes = C::kKeys * kRowBytes;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const uint2 x = *reinterpret_cast<const uint2*>(row + panel * kPanelBytes);
        *reinterpret_cast<uint4*>(row + panel * kPanelBytes) = cuda::widen_e4m3_to<C::kType>(x.x, x.y);
      }
    }
  }

  // Whether this thread finds a bad page among the request's. Each work tile looks at all of them, or each
  // split at its share, since every row of the request must turn to NaN.
  __device__ __forceinline__ bool finds_bad_page() const {
    const Request& r = work.segment.request;
    const Indices table = table_row(p, work.segment.index);
    const int end = p.ragged() || r.first_key == r.length ? 0 : pages_in_use(p, r);
    bool bad = false;
#pragma unroll 1
    for (int first = p.page_size.quotient(r.first_key) + work.split * kBatch * C::kThreads; first < end;
         first += work.splits * kBatch * C::kThreads) {
      PageId ids[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        ids[i] =
            PageId::of_entry(p, table, lesser<int>(first + i * C::kThreads + threadIdx.x, end - 1), true);
#pragma unroll
      for (const PageId& entry : ids) bad |= entry.page() >= uint32_t(p.pages);
    }
    return bad;
  }

 private:
  static constexpr int kBatch = 4;  // Entries of the table that a thread checks at once.

  static constexpr int kLookupSteps = 32 / C::kWarpKeys;

  const Params& p;
  const WorkTile& work;
  const int warp;
  const unsigned lane = threadIdx.x % 32, chunk = lane % 8;
  const uint32_t kv_head = cuda::uniform(work.tile.kv_head);
  KvSlot own;

  template <bool kFp8>
  __device__ __forceinline__ void copy_rows(unsigned step, uint32_t stage) const {
#pragma unroll
    for (int i = 0; i < C::kWarpKeys; i += 4) {
      const int holder = step * C::kWarpKeys + i + lane / 8;  // A shuffle takes it modulo 32.
      const KvSlot slot{__shfl_sync(cuda::kAllLanes, own.page, holder),
                        __shfl_sync(cuda::kAllLanes, own.token, holder)};
      const uint32_t to = stage + swizzled(warp * C::kWarpKeys + i + lane / 8, chunk);
      copy_row<C::kKeys, C::kKeyDim, kFp8>(to, p.k.at(slot.page, slot.token, kv_head),
                                           slot.exists(p) ? p.head_dim : 0);
      copy_row<C::kKeys, C::kValueDim, kFp8>(to + C::kValuesAt, p.v.at(slot.page, slot.token, kv_head),
                                             slot.exists(p) ? p.value_dim : 0);
    }
  }

  // This lane's chunk of each panel. Columns from `columns` on become zeros.
  template <int kTileRows, int kColumns, bool kFp8>
  __device__ __forceinline__ void copy_row(uint32_t to, const char* row, int columns) const {
    constexpr int kSize = kFp8 ? 1 : 2;
#pragma unroll
    for (int first = 0; first < kColumns; first += kPanelColumns, to += kTileRows * kRowBytes) {
      const char* const from = row + 8 * kSize * chunk + first * kSize;
      const bool zeros = first + 8 * int(chunk) >= columns;
      if constexpr (kFp8) {
        asm volatile(
            "{ .reg .pred p; setp.ne.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 8, p; }" ::"r"(to),
            "l"(from), "r"(uint32_t{zeros})
            : "memory");
      } else {
        cuda::cp_async(to, from, zeros);
      }
    }
  }
};

}  // namespace fi::attention::mma_prefill
