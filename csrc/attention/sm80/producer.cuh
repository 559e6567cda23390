// The producer warps of the cp.async kernels, which copy K and V into a pipeline row by row. That serves any
// page size, stride and dtype, at the bandwidth of TMA.
#pragma once

#include "attention/common/paged_kv.cuh"
#include "attention/schedule/stream_k_cta.cuh"
#include "cuda/pipeline.cuh"

namespace fi::attention {

// All ones is NaN in every cache dtype. A page that does not exist reads as this row. Even a prob of 0 times
// its V is NaN, so every row of that request turns to NaN.
struct PoisonRow {
  alignas(16) uint8_t bytes[2 * kMaxLatentDim];

  constexpr PoisonRow() : bytes() {
    for (uint8_t& byte : bytes) byte = 0xff;
  }
};
static __device__ const PoisonRow kPoison;

// `kRows` rows of a cache in shared memory, each `kRowBytes` long, in chunks of 16 bytes.
template <int kRows, int kRowBytes>
struct SmemRows {
  static constexpr int kKeys = kRows, kBytes = kRows * kRowBytes, kLine = kRowBytes % 128 == 64 ? 64 : 128;
  static constexpr bool kSwizzled = kRowBytes % kLine == 0;

  // The swizzle: chunks are permuted within a line, so that one chunk of eight consecutive rows covers all
  // banks. Rows of an odd number of chunks do that as they are.
  static __device__ int offset(unsigned row, unsigned chunk) {
    return row * kRowBytes + 16 * (chunk ^ (!kSwizzled ? 0 : kLine == 128 ? row % 8 : row / 2 % 4));
  }

  // These two are for a warp whose lane i has the address of row `i % kRows`. Rows that are not `wanted`,
  // and bytes from `bytes` on, become zeros: a mask alone would let V's NaN through.
  template <class Wanted>
  static __device__ __forceinline__ void copy(uint32_t to, const char* row_address, Wanted wanted, int bytes,
                                              cuda::CachePolicy policy) {
    constexpr int kLanes = kLine / 16;
    const unsigned chunk = threadIdx.x % kLanes, own = threadIdx.x % 32 / kLanes;
#pragma unroll
    for (int first = 0; first < kRows; first += 32 / kLanes) {
      const int row = first + own;
      const auto* from = reinterpret_cast<const char*>(
          __shfl_sync(cuda::kAllLanes, reinterpret_cast<uintptr_t>(row_address), row));
      const uint32_t place = to + offset(first % 8 + own, chunk) + first / 8 * 8 * kRowBytes;
      const int left = wanted(row) ? bytes - 16 * int(chunk) : 0;
#pragma unroll
      for (int at = 0; at < kRowBytes; at += kLine) {
        if (at + 16 * chunk < kRowBytes)
          cuda::cp_async(place + at, from + 16 * chunk + at, at >= left, policy);
      }
    }
  }

  // A byte at a time, for rows that are not made of aligned chunks.
  template <class Wanted>
  static __device__ __forceinline__ void copy_unaligned(uint8_t* to, const char* from, Wanted wanted,
                                                        int bytes) {
    const int row = threadIdx.x % kRows;
#pragma unroll 1
    for (int at = threadIdx.x % 32 / kRows; at < kRowBytes; at += 32 / kRows) {
      to[offset(row, at / 16) + at % 16] = wanted(row) && at < bytes ? from[at] : 0;
    }
  }
};

using KvPipeline = cuda::Pipeline<kMaxStages>;

// `C::Share` is one producer warp's rows of K in a stage. As many rows of V follow them.
template <class C>
class CpAsyncCta : public StreamKCta<C::kThreads, C::kConsumerWarps, typename C::Items, C::kInvariant> {
  using Base = StreamKCta<C::kThreads, C::kConsumerWarps, typename C::Items, C::kInvariant>;
  using Share = typename C::Share;

 protected:
  using Base::Base, Base::l, Base::lane, Base::p, Base::plan, Base::speculating, Base::t;

  __device__ int first_key(const Segment& s, int step) const {
    return s.request.first_key + (step << t.keys_log2);
  }

  cuda::PipelineState state;

  // A producer warp's work: its share of each step of tile `in_unit`, from key `key_offset` of the step on.
  // Its rows of stage i go to `stages + i * stage_stride`.
  __device__ __forceinline__ bool produce(const Segment& s, KvPipeline& pipeline, int in_unit, int key_offset,
                                          uint8_t* stages, int stage_stride) {
    const Tile tile = Tile::of(p, t, s, in_unit);
    const Indices table = table_row(p, s.index);
    const int entries = tile.exists ? pages_in_use(p, s.request) : 0, step_keys = 1 << t.keys_log2;
    // A faulty request has no keys, but is given one, on a page that does not exist.
    const int length = s.request.fault != Fault::none ? 1 : tile.exists ? s.request.length : 0;
    const char *const k = p.k.at(0, 0, tile.kv_head), *const v = p.v.at(0, 0, tile.kv_head);
    const int end = first_key(s, s.end_step);
    const int release_key =
        first_key(s, clamp<int64_t>(plan.range.end - s.position - l.release_steps, 0, s.end_step));
    int key = first_key(s, s.first_step) + key_offset;
    // The consumers are still a few stages short of this segment.
    if (!speculating)
      QueryRow::of(p, s, tile, threadIdx.x & ((1 << t.rows_log2) - 1))
          .prefetch(p, s, lane >> t.rows_log2, greater(32 >> t.rows_log2, 1));
    PageWindow pages;
    if (!this->template confirm<false>([&] { pages = PageWindow::load(p, table, entries, key); }))
      return false;
#pragma unroll 1
    while (key < end) {
      // The next window of the table loads while this one's steps are copied.
      const int lookup_end = lesser(key + l.lookup_steps * step_keys, end);
      const PageWindow next = PageWindow::load(p, table, lookup_end < end ? entries : 0, lookup_end);
#pragma unroll 1
      for (; key < lookup_end; key += step_keys) {
        const KvSlot slot = pages.find(p, s.request.k_first, key + lane % Share::kKeys);
        const auto row = [&](const PagedView& cache, const char* head) {
          const char* found = head + slot.page * cache.page_stride + slot.token * cache.token_stride;
          return slot.exists(p) ? found : reinterpret_cast<const char*>(kPoison.bytes);
        };
        const char *const k_row = row(p.k, k), *const v_row = row(p.v, v);
        const int k_bytes = p.head_dim * size_of(C::kCache), v_bytes = p.value_dim * size_of(C::kCache);
        const auto wanted = [&](int i) { return i < length - key; };
        uint8_t* const stage = stages + state.stage * stage_stride;
        pipeline.producer_acquire(state);
        if (p.cache_aligned) {
          Share::copy(cuda::smem_address(stage), k_row, wanted, k_bytes, l.policy);
          Share::copy(cuda::smem_address(stage) + Share::kBytes, v_row, wanted, v_bytes, l.policy);
          pipeline.full[state.stage].cp_async_arrive();
        } else {
          Share::copy_unaligned(stage, k_row, wanted, k_bytes);
          Share::copy_unaligned(stage + Share::kBytes, v_row, wanted, v_bytes);
          pipeline.full[state.stage].arrive();
        }
        state.advance(l.stages);
        if (key >= release_key) cuda::pdl_launch_dependents();
      }
      pages = next;
    }
    return true;
  }
};

}  // namespace fi::attention
