// The softmax and the items of a wgmma accumulator, whose layout cuda/wgmma.cuh describes. One warp's part of
// it is also a row of mma.sync accumulators.
#pragma once

#include "attention/common/epilogue.cuh"
#include "cuda/mma.cuh"

namespace fi::attention {

// Whether any lane has the condition. Even where all agree, a vote tells the assembler so, which then keeps
// the mainloop's descriptors in uniform registers.
__device__ __forceinline__ bool voted(bool condition) { return __any_sync(cuda::kAllLanes, condition); }

struct WgmmaLayout {
  static constexpr int kRows = 2, kFirstLaneBit = 1, kEndLaneBit = 4;
  static __device__ constexpr int row(int i) { return i / 2 % 2; }
  static __device__ constexpr int key(int i) { return i / 4 * 8 + i % 2; }
  static __device__ int first_key() { return threadIdx.x % 4 * 2; }
};

template <DType kType>
struct WgmmaSoftmax : Softmax<WgmmaLayout, kType> {
  using Base = Softmax<WgmmaLayout, kType>;
  using PerRow = typename Base::PerRow;

  // Returns the `scale` for `online_softmax`, where a positive one is free. Any other is applied here, as is
  // a soft cap. Both rows' scales have the same sign.
  template <bool kMayCap, int kCount>
  static __device__ __forceinline__ PerRow prescale(const Params& p, PerRow scale, float (&s)[kCount]) {
    if ((!kMayCap || p.softcap == 0) && scale[0] > 0) return scale;
    Base::template scale_and_cap<kMayCap>(p, scale, s);
    return {1, 1};
  }

  // The fast path, for a step with no mask. It does not look for the maximum, and gives the probs to
  // `take(slice, operand)`. If their sum is small enough, no row_max would have moved, and the bits are those
  // of `online_softmax`. Otherwise it returns false, with `s` and the statistics unchanged.
  template <int kCount, class Take>
  __device__ __forceinline__ bool try_without_max(const float (&s)[kCount], PerRow scale, Take take) {
    // A software pipeline in groups of four: an exponential starts one group after its FMA and is used two
    // groups later.
    constexpr int kGroup = 4, kLag = 8;
    // Less the exponential's error.
    constexpr float kLargestSum = 0.99f * (1 << int(Base::kRescaleThreshold));
    float probs[kCount];
    PerRow sums = Base::all(-0.f);
#pragma unroll
    for (int at = -kGroup; at < kCount + kLag; at += kGroup) {
#pragma unroll
      for (int j = at; j < at + kGroup; ++j) {
        if (j >= 0 && j < kCount) probs[j] = cuda::exp2_fast(probs[j]);
        if (const int i = j + kGroup; i < kCount) probs[i] = this->exponent(s[i], scale, i);
        if (const int i = j - kLag; i >= 0) {
          sums[WgmmaLayout::row(i)] += probs[i];
          if (i % 8 == 7) take(i / 8, operand(probs, i / 8));
        }
      }
    }
    // fmaxf drops a NaN, so one row's does not hide the other's overflow.
    if (__builtin_expect(voted(fmaxf(sums[0], sums[1]) > kLargestSum), 0)) return false;
    this->add_to_row_sum(sums);
    return true;
  }

  // Sixteen keys' probs, as the A operand of the product with V.
  template <int kCount>
  static __device__ __forceinline__ uint4 operand(const float (&probs)[kCount], int slice) {
    const auto pair = [&](int i) {
      return cuda::pack(kType, probs[8 * slice + i], probs[8 * slice + i + 1]);
    };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

  template <int kCount>
  static __device__ __forceinline__ void rescale(float (&acc_o)[kCount], PerRow correction) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) acc_o[i] *= correction[WgmmaLayout::row(i)];
  }
};

// An item is what one thread holds of 32 columns of a row.
template <int kValueDim>
struct WgmmaItems {
  static constexpr int kColumns = 8, kPerRow = kValueDim / kColumns;

  static __device__ int column(int item, int pair) { return item / 4 * 32 + 8 * pair + item % 4 * 2; }

  // One of a thread's rows. It holds the output's columns from `first_column` on, of which `columns` exist.
  // In a partial slot it starts at `first_item`.
  struct Target {
    OutputRow row;
    float row_max, row_sum;
    int first_column, columns, first_item;
  };

  // The epilogue of an accumulator, for a whole warp. `target(h)` describes row h. The second row moves into
  // the first's registers, so that both run the same code. `slot` is negative for an unsplit tile.
  template <int kCount, class Targets>
  static __device__ __forceinline__ void epilogue(DType dtype, float (&acc_o)[kCount],
                                                  const Counters& counters, int slot, Targets target) {
    const unsigned c = threadIdx.x % 4;
#pragma unroll 1
    for (int h = 0; h < 2; ++h) {
      const Target to = target(h);
      const auto item = [&](int j) {
        Partial<8> x{to.row_max, to.row_sum};
#pragma unroll
        for (int i = 0; i < 8; ++i) x.acc_o[i] = acc_o[16 * j + i / 2 * 4 + i % 2];
        return x;
      };
      if (slot < 0) {
        const float scale = to.row.finalize(to.row_max, to.row_sum, c == 0 && to.first_column == 0);
        uint4* const out = reinterpret_cast<uint4*>(to.row.out + 2 * to.first_column) + c;
#pragma unroll
        for (int j = 0; j < kCount / 16; ++j) {
          const uint4 chunk = transpose(dtype, item(j).acc_o, scale);
          if (to.row.out && 32 * j + 8 * c < to.columns) __stcg(out + 4 * j, chunk);
        }
      } else if (to.row.out) {
        const PartialSlot first = PartialSlot::of(counters, slot, to.first_item + c);
#pragma unroll
        for (int j = 0; j < kCount / 16; ++j)
          PartialSlot{first.body + 4 * j, first.tail + 4 * j}.write(PackedPartial::of(item(j)));
      }
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) acc_o[i / 2 * 4 + i % 2] = acc_o[i / 2 * 4 + 2 + i % 2];
    }
  }

 private:
  // A row's four lanes exchange an item's pairs, so that each has 8 neighbouring columns to store.
  static __device__ __forceinline__ uint4 transpose(DType dtype, const float (&x)[8], float scale) {
    const unsigned c = threadIdx.x % 4;
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = cuda::pack(dtype, x[2 * i] * scale, x[2 * i + 1] * scale);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int bit = i < 2 ? 1 : 2, low = i < 2 ? 2 * i : i - 2;
      const uint32_t got = __shfl_xor_sync(cuda::kAllLanes, c & bit ? words[low] : words[low + bit], bit);
      words[low] = c & bit ? got : words[low], words[low + bit] = c & bit ? words[low + bit] : got;
    }
    return {words[0], words[1], words[2], words[3]};
  }
};

}  // namespace fi::attention
