// mla_wgmma's producer for keys that lie anywhere. Each of its warps looks up 16 rows of every step, two
// steps at a time, and copies them with cp.async. `kProducerBarrier` signals that the last warp has found the
// next segment.
//
// A packed row's values and scales go to a buffer of their own, a step ahead. The warp widens them from there
// into the stage, a group of 8 rows at a time, and refills that group of the buffer at once.
#pragma once

#include "attention/sm90/mla_wgmma/producer.cuh"
#include "cuda/widen.cuh"

namespace fi::attention::mla {

template <int kDim, bool kPacked>
class GatherProducer : public ProducerBase<kDim, kPacked> {
  using Base = ProducerBase<kDim, kPacked>;
  static constexpr int kWarps = 4, kOwnRows = kKeys / kWarps, kOwnGroups = kOwnRows / 8,
                       kRopeAt = kPacked ? PackedRow::kRopeAt : 2 * kDim;
  static constexpr int kWindowSteps = 32 / kOwnRows;
  // A row is known by its offset in the cache, in chunks of 16 bytes. These two are copied as zeros.
  static constexpr uint32_t kBadRow = ~1u, kNoRow = ~0u;

 public:
  static constexpr bool kGathers = true;

  struct Maps {
    static Maps of(const Params&, const Launch&, Gpu) { return {}; }
  };

  __device__ GatherProducer(const Params& p, const Launch& l, const Maps&, typename Base::Shared& shared)
      : Base(p, l, shared) {}

 protected:
  using Base::l, Base::lane, Base::p, Base::segment, Base::shared, Base::t, Base::warp;

  __device__ void init_barriers() const { shared.kv.init(kWarps, kPacked ? 0 : 32 * kWarps, 8); }

  // Brings the table's entries for four steps into L2.
  __device__ __forceinline__ void look_ahead(const Segment& s, int first_step) const {
    const Indices table = table_row(p, s.index);
    if (const int key = first_step * kKeys + 8 * lane; warp == kLookupWarp && key < s.request.length)
      cuda::prefetch_l2(table.data + p.page_size.quotient(key) * table.stride);
  }

  __device__ __forceinline__ void produce() const {
    int number = 0, step = segment(0).first_step, in_window = 0;
    uint32_t window = look_up(segment(0), step);  // Lane 16i + r has row r of the window's i-th step.
    const auto rows = [&] {
      return __shfl_sync(cuda::kAllLanes, window, in_window * kOwnRows + lane % kOwnRows);
    };
#pragma unroll 1
    for (int group = 0; kPacked && group < kOwnGroups; ++group) copy_packed_rows(group, rows());
#pragma unroll 1
    for (unsigned n = 0; voted(!segment(number).empty()); ++n) {
      const unsigned stage = n % kStages;
      uint8_t* const groups = shared.stages[stage] + first_group() * Base::kGroupBytes;
      const uint32_t row = rows();
      const unsigned bits = __ballot_sync(cuda::kAllLanes, lane < kOwnRows ? row < kBadRow : row == kBadRow);
      const bool widens = kPacked && uint16_t(bits);
      shared.kv.producer_acquire(n);
      if (!widens) copy_rows<kDim / 64>(groups, row, 0);
      copy_rows<1>(shared.rope[stage] + first_group() * kAtomBytes, row, kRopeAt);
      if (kPacked) cuda::cp_async_commit();
      // Lanes 0 and 1 write the warp's bits of `present` and `poisoned`.
      if (lane < 2)
        reinterpret_cast<uint16_t*>(&shared.steps[stage])[kWarps * lane + warp % kWarps] =
            bits >> kOwnRows * lane;
      const bool ends = voted(++step == segment(number).end_step);
      if (ends) {
        if (warp == kLookupWarp) this->find_next_segment(number);
        cuda::named_barrier_sync<32 * kWarps>(kProducerBarrier);
        step = segment(++number).first_step;
      }
      if (!kPacked) shared.kv.full[stage].cp_async_arrive(), shared.kv.producer_commit(n);
      if (ends || ++in_window == kWindowSteps) window = look_up(segment(number), step), in_window = 0;
      if constexpr (kPacked) {
        // Groups of copies are committed in the order of their use: a step's packed groups, then its RoPE
        // columns.
#pragma unroll 1
        for (int group = 0; group < kOwnGroups; ++group) {
          cuda::cp_async_wait<kOwnGroups>();
          __syncwarp();
          if (widens) widen(group, groups + group * Base::kGroupBytes);
          __syncwarp();
          copy_packed_rows(group, rows());
        }
        cuda::cp_async_wait<kOwnGroups>();
        shared.kv.producer_commit(n);
      }
    }
  }

 private:
  __device__ int first_group() const { return warp % kWarps * kOwnGroups; }
  __device__ const char* address(uint32_t offset, int byte) const {
    const char* at = p.k.data + byte + 16ull * offset;
    asm("" : "+l"(at));  // Or the compiler keeps a sum of its own for each copy.
    return at;
  }

  __device__ __forceinline__ uint32_t look_up(const Segment& s, int first_step) const {
    const int step = first_step + lane / kOwnRows, key = step * kKeys + 8 * first_group() + lane % kOwnRows;
    // With one KV head, a tile's number is its place among the request's rows.
    const int first_row = (s.unit * t.team_size.value + this->team_rank(blockIdx.x)) * kRows;
    const bool in_use =
        step < s.end_step && first_row < s.request.q_len * p.group.value && key < s.request.length;
    const PageId id = PageId::of_entry(p, table_row(p, s.index), p.page_size.quotient(key), in_use);
    look_ahead(s, first_step + kWindowSteps);
    const KvSlot slot = KvSlot::of(p, 0, key, id.page());
    const bool wanted = in_use && !(p.sparse && id.saturated(p.table) == -1);
    if (!wanted || !slot.exists(p)) return wanted || s.request.fault != Fault::none ? kBadRow : kNoRow;

    return latent_offset(p, slot.page, slot.token) >> 4;
  }

  // Eight lanes to a row, four rows at a time, into groups of `kAtoms` atoms.
  template <int kAtoms>
  __device__ __forceinline__ void copy_rows(const uint8_t* to, uint32_t row, int first_byte) const {
#pragma unroll
    for (int first = 0; first < kOwnRows; first += 4) {
      const uint32_t offset = __shfl_sync(cuda::kAllLanes, row, first + lane / 8);
      const uint32_t place = cuda::smem_address(to) + cuda::swizzled(first + lane / 8, lane % 8);
      const char* const from = address(offset, first_byte + lane % 8 * 16);
#pragma unroll
      for (int atom = 0; atom < kAtoms; ++atom)
        cuda::cp_async(place + (first / 8 * kAtoms + atom) * kAtomBytes, from + 128 * atom, offset >= kBadRow,
                       l.policy);
    }
  }

  __device__ uint8_t* packed_row(int group, int row) const {
    return shared.packed[8 * (first_group() + group) + row];
  }

  // A row at a time, then their scales. The RoPE columns go to L2 meanwhile.
  __device__ __forceinline__ void copy_packed_rows(int group, uint32_t row) const {
    const uint32_t to = cuda::smem_address(packed_row(group, 0));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t offset = __shfl_sync(cuda::kAllLanes, row, 8 * group + i);
      cuda::cp_async(to + i * PackedRow::kRopeAt + 16 * lane, address(offset, 16 * lane), offset >= kBadRow,
                     l.policy);
    }
    if (lane / 8 == group) {
      const char* const scales = address(row, PackedRow::kScalesAt);
      cuda::cp_async(to + lane % 8 * PackedRow::kRopeAt + PackedRow::kScalesAt, scales, row >= kBadRow);
      if (row < kBadRow) cuda::prefetch_l2(scales + 128);
    }
    cuda::cp_async_commit();
  }

  // Lane 8j + r takes the j-th 16 values of row r in each of the group's atoms.
  __device__ __forceinline__ void widen(int group, uint8_t* atoms) const {
    constexpr int kAtoms = kDim / 64, kAhead = 2;
    const uint8_t* const row = packed_row(group, lane % 8);
    const auto scales =
        std::bit_cast<std::array<float, 4>>(*reinterpret_cast<const float4*>(row + PackedRow::kScalesAt));
    uint4 codes[kAtoms];
#pragma unroll
    for (int atom = -kAhead; atom < kAtoms; ++atom) {
      if (atom + kAhead < kAtoms)
        codes[atom + kAhead] = reinterpret_cast<const uint4*>(row)[4 * (atom + kAhead) + lane / 8];
      if (atom < 0) continue;
      const auto scaled = [&](uint32_t halves) {
        const float2 x = cuda::unpack(DType::f16, halves);
        return cuda::pack(DType::bf16, x.x * scales[atom / 2], x.y * scales[atom / 2]);
      };
      const auto store = [&](int odd, uint32_t low, uint32_t high) {
        const uint4 x = cuda::widen_e4m3_to<DType::f16>(low, high);
        *reinterpret_cast<uint4*>(atoms + atom * kAtomBytes + cuda::swizzled(lane, lane / 8 * 2 + odd)) = {
            scaled(x.x), scaled(x.y), scaled(x.z), scaled(x.w)};
      };
      store(0, codes[atom].x, codes[atom].y), store(1, codes[atom].z, codes[atom].w);
    }
  }
};

}  // namespace fi::attention::mla
