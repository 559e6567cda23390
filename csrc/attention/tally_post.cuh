// How tallies are stored, posted and merged, for batch-invariant calls.
#pragma once

#include "attention/merge.cuh"
#include "attention/tally.h"

namespace fi::attention {

// Stands in for `FloatPost`.
template <int kItemColumns>
struct TallyPost {
  static constexpr int kColumns = kItemColumns;
  using Sum = Tally<kColumns>;
  static constexpr int kVectors = sizeof(Sum) / 16;
  static_assert(sizeof(Sum) <= 4 * kWordsPerItem * items_per_tally(kColumns));

  struct Words {
    uint4 vectors[kVectors];

    template <class Change>
    __device__ __forceinline__ Words changed(Change change) const {
      Words all;
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        all.vectors[i] = {change(vectors[i].x), change(vectors[i].y), change(vectors[i].z),
                          change(vectors[i].w)};
      }
      return all;
    }

    __device__ __forceinline__ bool arrived() const {
      uint32_t least = ~0u;
      changed([&](uint32_t word) { return least = min(least, word); });
      return least != 0;
    }
  };
  using Letter = Words;

  // The place of one item. Each of its vectors lies beside those of the other items.
  struct Box {
    uint4* first;
    int stride;

    static __device__ Box of(const Counters& counters, uint32_t* box, unsigned item) {
      return {reinterpret_cast<uint4*>(box) + item,
              int(unsigned(counters.items) / items_per_tally(kColumns))};
    }
    static __device__ Box of(const Counters& counters, int index, unsigned item) {
      return of(counters, counters.mailbox(index), item);
    }

    __device__ __forceinline__ Letter read() const {
      Letter letter;
#pragma unroll
      for (int i = 0; i < kVectors; ++i) letter.vectors[i] = cuda::load_relaxed(first + i * stride);
      return letter;
    }
    __device__ __forceinline__ void write(const Letter& letter) const {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) cuda::store_relaxed(first + i * stride, letter.vectors[i]);
    }

    // For a block's running total, which no other block reads and which may be in shared memory.
    __device__ __forceinline__ Sum load() const {
      Words words;
#pragma unroll
      for (int i = 0; i < kVectors; ++i) words.vectors[i] = first[i * stride];
      return std::bit_cast<Sum>(words);
    }
    __device__ __forceinline__ void store(const Sum& sum) const { store(std::bit_cast<Words>(sum)); }
    __device__ __forceinline__ void clear() const { store(Words{}); }

   private:
    __device__ __forceinline__ void store(const Words& words) const {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) first[i * stride] = words.vectors[i];
    }
  };

  static __device__ __forceinline__ Letter letter(const Sum& sum) {
    return std::bit_cast<Words>(sum).changed([](uint32_t word) { return max(word ^ kUnusedWord, 1u); });
  }
  static __device__ __forceinline__ Letter nothing() { return letter({}); }

  template <int kCount>
  static __device__ __forceinline__ void add(Sum& all, const Letter (&letters)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      all = all + std::bit_cast<Sum>(letters[i].changed([](uint32_t word) { return word ^ kUnusedWord; }));
  }

  static __device__ void spoil(Sum& all) { all.spoil(); }

  static __device__ __forceinline__ Partial<kColumns> across_lanes(Sum all, int lanes) {
#pragma unroll 1
    for (int bit = 1; bit < lanes; bit *= 2) {
      const auto other = [&](uint32_t word) { return __shfl_xor_sync(cuda::kAllLanes, word, bit); };
      all = all + std::bit_cast<Sum>(std::bit_cast<Words>(all).changed(other));
    }
    Partial<kColumns> total;
    all.read(total.reference, total.weight, total.sum);
    return total;
  }

 private:
  // No finite tally has this word, so it can be the one that is posted as zero.
  static constexpr uint32_t kUnusedWord = 0x80000001;
};

}  // namespace fi::attention
