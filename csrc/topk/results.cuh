// Writes a row's results from their ids.
#pragma once

#include <type_traits>

#include "topk/row.cuh"

namespace fi::topk {

template <DType kType>
class Results {
 public:
  __device__ __forceinline__ Results(const SelectParams& p, uint32_t index, const Extent& row)
      : p_(p),
        x_(pinned<const Bits>(row.data)),
        values_(pinned<Bits>(p.values.row(index))),
        ids_(pinned<int>(p.ids.row(index))),
        pages_(pinned<const char>(p.tables.pages_of(row.request).data)),
        filler_(row.bad ? kNan : kMinusInfinity) {}

  // The loads of a batch are in flight at once. An id of -1 pads its place if `kPads`, and has none
  // otherwise.
  template <bool kPads, int kBatch>
  __device__ __forceinline__ void write(const int (&ids)[kBatch], const int (&places)[kBatch]) const {
    const BlockTables& tables = p_.tables;
    const auto has_place = [&](int i) { return kPads ? places[i] < p_.k : ids[i] >= 0; };
    int results[kBatch];
    Bits values[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      results[i] = ids[i];
      if (kPads) values[i] = filler_;
      if (p_.values.data && ids[i] >= 0) values[i] = x_[ids[i]];
    }
    if (tables.given) {
      Index pages[kBatch];
      uint32_t entries[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        entries[i] = __umulhi(2 * ids[i], tables.page_size.multiplier) >> (tables.page_size.shift - 31);
        const auto* const at =
            reinterpret_cast<const uint32_t*>(pages_ + uint64_t{entries[i]} * uint32_t(tables.pages.stride));
        if (ids[i] >= 0) pages[i].low = at[0];
        if (ids[i] >= 0 && tables.pages.wide) pages[i].high = at[1];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (kPads && ids[i] < 0) continue;
        results[i] += (pages[i].low - entries[i]) * tables.page_size.value;
        if (pages[i].high || pages[i].low > tables.last_page) results[i] = -1, values[i] = kNan;
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (has_place(i)) ids_[places[i]] = results[i];
    }
    if (!p_.values.data) return;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (has_place(i)) values_[places[i]] = values[i];
    }
  }

 private:
  using Bits = std::conditional_t<kType == DType::f32, uint32_t, uint16_t>;
  static constexpr Bits kNan = Bits(~Bits{}) >> 1;
  static constexpr Bits kMinusInfinity = kType == DType::f32   ? Bits(0xff800000)
                                         : kType == DType::f16 ? 0xfc00
                                                               : 0xff80;

  // Keeps an address in a register. The compiler would add up its parts again for each access.
  template <class T>
  static __device__ __forceinline__ T* pinned(const char* address) {
    asm("" : "+l"(address));
    __builtin_assume(__isGlobal(address));
    return reinterpret_cast<T*>(const_cast<char*>(address));
  }

  const SelectParams& p_;
  const Bits* const x_;
  Bits* const values_;
  int* const ids_;
  const char* const pages_;
  const Bits filler_;
};

}  // namespace fi::topk
