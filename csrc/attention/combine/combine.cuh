// The split-KV combine, within the launch that computes the splits.
//
// Each CTA of a split unit stores its partial result in a slot of the workspace, and then combines one slice
// of the unit's items from all of the slots, in the order of the keys. Stored words are never zero, so a
// reader polls the data itself: no fence and no atomic lies between a store and its use. The reader writes
// the zeros back.
#pragma once

#include "attention/combine/partial.cuh"
#include "attention/common/epilogue.cuh"

namespace fi::attention {

// How partial results are stored and added, unless the call is batch-invariant: see binned_combine.cuh.
template <int kItemColumns>
struct FloatCombine {
  static constexpr int kColumns = kItemColumns;
  static constexpr int kBatch = 4;  // Slots that a thread reads at once.
  using Sum = Partial<kColumns>;
  using Stored = PackedPartial;
  using Slot = PartialSlot;

  // Stands in for the splits past the last.
  static __device__ __forceinline__ Stored nothing() { return PackedPartial::of(Sum{}); }

  template <int kCount>
  static __device__ __forceinline__ void add(Sum& all, const Stored (&loaded)[kCount]) {
    Sum splits[kCount + 1] = {all};
#pragma unroll
    for (int i = 0; i < kCount; ++i) loaded[i].unpack(splits[i + 1]);
    all = Sum::combine(splits);
  }

  static __device__ void poison(Sum& all) { all.row_sum = NAN; }

  // The total over a power of two of neighbouring lanes.
  static __device__ __forceinline__ Sum across_lanes(Sum all, int lanes) {
    if (lanes == 1) return all;
    float highest = all.row_max;
#pragma unroll 1
    for (int bit = 1; bit < lanes; bit *= 2)
      highest = fmaxf(highest, __shfl_xor_sync(cuda::kAllLanes, highest, bit));
    all.rescale_to(highest);
#pragma unroll 1
    for (int bit = 1; bit < lanes; bit *= 2) {
      const auto add = [&](float& x) { x += __shfl_xor_sync(cuda::kAllLanes, x, bit); };
      add(all.row_sum);
#pragma unroll
      for (float& x : all.acc_o) add(x);
    }
    return all;
  }
};

// The slots of a unit's splits, in the order of their keys. All but the first are evenly spaced.
struct SplitSlots {
  int count, first, origin, spacing;

  __device__ int slot(int split) const { return split == 0 ? first : origin + split * spacing; }
};

// Waits for one item of `kBatch` splits, `stride` apart from `first_split` on, clears it and adds it to
// `all`.
template <class Combine>
__device__ __forceinline__ void add_splits(const Counters& counters, SplitSlots slots, int item,
                                           int first_split, int stride, typename Combine::Sum& all) {
  constexpr int kBatch = Combine::kBatch;
  // Several seconds. Only counters that two launches share at once can run this out, and give NaN.
  constexpr int kMaxPolls = 1 << 24;
  // After these, a long wait is likely, and polls should leave L2 to the CTAs that still work.
  constexpr int kEagerPolls = 8;
  typename Combine::Slot places[kBatch];
  typename Combine::Stored loaded[kBatch];
  bool exists[kBatch], missing[kBatch];
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const int split = first_split + i * stride;
    places[i] = Combine::Slot::of(counters, slots.slot(split), item);
    missing[i] = exists[i] = split < slots.count;
    loaded[i] = Combine::nothing();
  }
  int polls = kMaxPolls;
  bool waiting;
#pragma unroll 1
  do {
    waiting = false;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (missing[i]) loaded[i] = places[i].read();
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) waiting |= missing[i] = !loaded[i].arrived();
    if (waiting && polls < kMaxPolls - kEagerPolls) __nanosleep(300);
  } while (waiting && --polls);
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (exists[i]) places[i].write({});
  }
  Combine::add(all, loaded);
  if (waiting) Combine::poison(all);
}

// Combines slice number `slice` of `slices` of a unit's `items`, and writes the output. Row i of the unit
// goes to `output_row(i)`, from its item `first_in_row` on. `thread` numbers the CTA's `kThreads`, in whole
// warps. Neighbouring lanes share an item's splits.
//
// A warp that `warms_up` first goes through the code with no splits and no row. Past a kernel's first 64 KB,
// fetching that code takes longer than running it, and a warp with time to spare can do so for all.
template <int kThreads, class Items, class Combine = FloatCombine<Items::kColumns>, class OutputRows>
__device__ __forceinline__ void combine_slice(const Params& p, const Counters& counters, SplitSlots slots,
                                              int items, int slice, int slices, int thread,
                                              OutputRows output_row, int first_in_row = 0,
                                              bool warms_up = false) {
  const int size = ceil_div<unsigned>(items, slices), first = slice * size, end = lesser(first + size, items);
  // As many lanes to an item as have a batch to read, but no more than keep all items to one pass.
  const int useful_log2 = lesser(32 - __clz((slots.count - 1) / Combine::kBatch), 5);
  const int lanes_log2 = clamp(__clz(greater(end - first - 1, 0)) - __clz(kThreads) - 1, 0, useful_log2);
  const int lanes = 1 << lanes_log2;
#pragma unroll 1
  for (int base = first; warms_up || base + ((thread & ~31) >> lanes_log2) < end; warms_up = false) {
    const unsigned item = base + (thread >> lanes_log2);
    const OutputRow row = !warms_up && item < end ? output_row(item / Items::kPerRow) : OutputRow{};
    const SplitSlots own{row.out ? slots.count : 0, slots.first, slots.origin, slots.spacing};
    typename Combine::Sum sum;
    int split = thread & (lanes - 1);
#pragma unroll 1
    do {
      add_splits<Combine>(counters, own, item, split, lanes, sum);
    } while ((split += Combine::kBatch * lanes) < own.count);
    const auto all = Combine::across_lanes(sum, lanes);
    // An item past the row's end stores nothing.
    if (warms_up || (row.out && (thread & (lanes - 1)) == 0))
      row.write<Items>(p, warms_up ? kMaxHeadDim : first_in_row + item % Items::kPerRow, all);
    if (!warms_up) base += kThreads >> lanes_log2;
  }
}

}  // namespace fi::attention
