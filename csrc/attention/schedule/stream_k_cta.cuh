// What the decode and MLA kernels share: a persistent CTA plans its range, works through it and combines.
//
//   1. All threads make the plan (plan.cuh), while the previous kernel may still be writing the lengths.
//      A batch too large to check in step 3 waits for that kernel first.
//   2. Each warp works out its first addresses from that plan.
//   3. Each warp waits for the previous kernel and calls `confirm`. If a length has changed, all go to 1.
//   4. The kernel's `work` runs the mainloop of each segment. An unsplit one goes to `out`, and a split to
//      one of the CTA's two partial slots.
//   5. If all CTAs are resident (residency.cuh), all threads combine the CTA's slice of each unit that it
//      has a split of (combine.cuh). The last CTA to start repeats 1 and 5 for any that could not wait.
//
// Steps 1 and 2 come before the wait because a short request is all latency: a lone warp retires only some
// 300 instructions in a microsecond.
#pragma once

#include "attention/combine/binned_combine.cuh"
#include "attention/combine/residency.cuh"
#include "attention/common/prefetch.cuh"
#include "attention/schedule/plan.cuh"

namespace fi::attention {

// `Items` says how a row of the output is cut into items. See `Plan` for `kCheckers` and `kKept`.
template <int kThreads, int kCheckers, class Items, bool kInvariant, int kKept = kThreads>
class StreamKCta {
 public:
  struct Shared {
    Plan<kThreads, kCheckers, kKept, kInvariant> plan;
    ResidencyCheck residency;
    cuda::Mbarrier stored;  // The CTA has stored its partial results.
    // Each warp's copy of the range's first segment, and of its current one.
    Segment firsts[kThreads / 32], stashes[kThreads / 32];
  };

 protected:
  __device__ StreamKCta(const Params& p, const Launch& l, Shared& shared)
      : p(p), l(l), t(l.tiling), plan(shared.plan), shared_(shared) {}

  const Params& p;
  const Launch& l;
  const Tiling& t;
  Plan<kThreads, kCheckers, kKept, kInvariant>& plan;
  const int warp = cuda::warp_index(), lane = threadIdx.x % 32;
  bool speculating = true;  // Until the warp's first `confirm`.

  enum class Next { kSegment, kStop, kPlanAgain };

  // Steps 1 to 4. `work(s)` takes each segment in turn, of which the first may be empty, and says what comes
  // next. It must ask for a new plan if `confirm` fails. Returns the last segment taken.
  template <class Work>
  __device__ __forceinline__ Segment run(int storing_warps, Work work) {
    if (threadIdx.x == 32) plan.init(), shared_.residency.init(), shared_.stored.init(32 * storing_warps);
    if (warp >= kThreads / 32 - kPrefetchWarps) prefetch_kv(p, l, kThreads / 32 - 1 - warp);
    if (p.requests() > plan.kCheckedRequests) cuda::pdl_wait();
    Segment s;
#pragma unroll 1
    while (walk_range(blockIdx.x, s, work) == Next::kPlanAgain) __syncthreads();
    return s;
  }

  // Step 5, given the range's last segment. `stores` is true in the `storing_warps`. The other warps are done
  // sooner and have their addresses ready when the partial results land, so the combine numbers its threads
  // from theirs, `first_combiner`.
  __device__ __forceinline__ void finish(Segment last, bool stores, int first_combiner) {
    cuda::pdl_launch_dependents();
    if (stores) shared_.stored.arrive();
    if (warp == first_combiner / 32) shared_.residency.await_notice(l.counters);
    const int thread = threadIdx.x - first_combiner + (threadIdx.x < first_combiner ? kThreads : 0);
    bool combines = shared_.residency.all_resident(), warms_up = l.warms_up_combine && !stores;
#pragma unroll 1
    for (int block = blockIdx.x, next = 0;; next = block + 1, combines = true) {
#pragma unroll 1
      for (Segment s = shared_.firsts[warp]; combines; s = last) {  // The range's two ends.
        if (!s.empty() && split_of(t, s) != kUnsplit) combine(s, block, thread, warms_up), warms_up = false;
        combines = s.position != last.position;
      }
      if ((block = shared_.residency.next_adopted(next)) < 0) return cuda::cp_async_wait_all();
      __syncthreads();
      walk_range(block, last, [](const Segment&) { return Next::kSegment; });
    }
  }

  // Whether the plan holds. Each warp calls this before it reads any input, and `meanwhile` may start such
  // reads. `kChecks` is for the first `kCheckers` warps.
  template <bool kChecks, class Meanwhile>
  __device__ __forceinline__ bool confirm(Meanwhile meanwhile) {
    const bool counts_start = kChecks && speculating && warp == kCheckers - 1;
    if (speculating) cuda::pdl_wait();
    const uint32_t ticket = counts_start ? shared_.residency.count_start(l.counters) : 0;
    if (kChecks && speculating) plan.check(p, seen_);
    meanwhile();
    const bool holds = !speculating || plan.holds();
    if (counts_start) shared_.residency.notify_if_last(l.counters, ticket);
    speculating = false, seen_ = {};
    return holds;
  }

  // Moves a warp's segment out of its registers, which the mainloop needs.
  __device__ __forceinline__ const Segment& stash(const Segment& s) const {
    return copy_for_warp(shared_.stashes[warp], s);
  }
  __device__ __forceinline__ const Segment& copy_for_warp(Segment& to, const Segment& s) const {
    __syncwarp();
    if (lane == 0) to = s;
    __syncwarp();
    return to;
  }

  // A CTA's place in its team, which is also its first tile of each unit.
  __device__ int team_rank(int block) const { return t.team_size.remainder(block); }
  __device__ int team_of(int block) const { return t.team_size.quotient(block); }

  // How many items this CTA has of a unit. Its rows are numbered with its tiles innermost, so that those that
  // exist come first.
  __device__ int items(const Segment& s) const {
    return lesser(s.request.q_len * p.group.value, 1 << t.rows_log2) * Items::kPerRow << t.tiles_log2;
  }

  // The mainloop runs over this many steps at a time: a fixed split, or the whole segment.
  __device__ int steps_per_epilogue(const Segment& s) const {
    return kInvariant ? t.fixed_split_steps(t.steps(s.request)) : s.end_step - s.first_step;
  }

  // Where the result of the steps from `step` on goes: to `out`, to a partial slot, or into the running sums.
  struct Epilogue {
    enum { kWrite, kStore, kBeginSum, kAddToSum } action;
    int slot;
    __device__ bool sums() const { return kInvariant && action >= kBeginSum; }
  };
  __device__ __forceinline__ Epilogue epilogue_of(const Segment& s, Split split, int step) const {
    // A unit of one fixed split is never split further, so it needs no binned sum.
    if (split == kUnsplit && (!kInvariant || s.end_step <= steps_per_epilogue(s))) return {Epilogue::kWrite};
    if (!kInvariant) return {Epilogue::kStore, first_slot(blockIdx.x, team_of(blockIdx.x)) + split};
    if (split != kUnsplit && plan.range.space.has_fixed_split_slots())
      return {Epilogue::kStore, fixed_split_slot(blockIdx.x, s.position + step)};
    return {step == s.first_step ? Epilogue::kBeginSum : Epilogue::kAddToSum};
  }

  // Calls `each_item(finish)`, which is to call `finish(item, output_row, partial, new_row)` for items whose
  // row exists.
  template <class EachItem>
  __device__ __forceinline__ void finish_items(Epilogue e, EachItem each_item) const {
    using Item = Partial<Items::kColumns>;
    if (e.action == Epilogue::kWrite) {
      float scale;
      each_item([&](unsigned item, const OutputRow& to, const Item& x, bool new_row) {
        if (new_row) scale = to.finalize(x.row_max, x.row_sum, item % Items::kPerRow == 0);
        to.store<Items>(p, item % Items::kPerRow, x.acc_o, scale);
      });
    } else if (!e.sums()) {
      each_item([&](unsigned item, const OutputRow&, const Item& x, bool) {
        PartialSlot::of(packed_counters(), e.slot, item).write(PackedPartial::of(x));
      });
    } else if constexpr (kInvariant) {
      each_item([&](unsigned item, const OutputRow&, const Item& x, bool) {
        add_to_running_sum(item, PackedPartial::rounded(x), e.action == Epilogue::kBeginSum);
      });
    }
  }

  // After a segment's last fixed split, for the thread that summed the item.
  __device__ __forceinline__ void flush_running_sum(Split split, unsigned item, const OutputRow& to) const {
    const auto total = std::bit_cast<Sum>(running_sum(item).template read<false>());
    running_sum(item).template write<false>({});  // It may be in the counters.
    if (split == kUnsplit) return to.write<Items>(p, item % Items::kPerRow, Binned::across_lanes(total, 1));
    const int slot = first_slot(blockIdx.x, team_of(blockIdx.x)) + split;
    Binned::Slot::of(l.counters, slot, item).write(Binned::Stored::of(total));
  }

 private:
  using Binned = BinnedCombine<Items::kColumns>;
  using Sum = typename Binned::Sum;

  Shared& shared_;
  RawRequest seen_;

  template <class Work>
  __device__ __forceinline__ Next walk_range(int block, Segment& s, Work work) {
    seen_ = plan.make(p, t, l.teams, team_of(block));
    s = plan.start;
    Next next = Next::kSegment;
    bool first = true;
#pragma unroll 1
    for (int64_t at = plan.range.begin; next == Next::kSegment && (plan.seek(p, t, at, s) || first);
         first = false) {
      if (first) copy_for_warp(shared_.firsts[warp], s);
      next = work(s);
      at = greater(s.next_position(t), at);
    }
    return next;
  }

  // The slots of the CTAs with one rank in their teams are consecutive.
  __device__ int first_slot(int block, int team) const {
    return 2 * (team_rank(block) * l.teams.value + team);
  }
  __device__ int fixed_split_slot(int block, int position) const {
    return team_rank(block) * l.teams.value * IterSpace::kSlotsPerRange +
           IterSpace::fixed_split_slot(position);
  }
  // The counters as slots of PackedPartial. In a batch-invariant call, each slot is cut into four of those.
  __device__ Counters packed_counters() const {
    static_assert(2 * kItemsPerBinnedSum == IterSpace::kSlotsPerRange);
    return {l.counters.words, int(unsigned(l.counters.items) / (kInvariant ? kItemsPerBinnedSum : 1))};
  }

  __device__ __forceinline__ auto running_sum(unsigned item) const {
    extern __shared__ __align__(128) uint8_t dynamic_shared[];
    return Binned::Slot::of(l.running_sum_offset < 0
                                ? l.counters.partial_slot(2 * gridDim.x + blockIdx.x)
                                : reinterpret_cast<uint32_t*>(dynamic_shared + l.running_sum_offset),
                            item);
  }

  __device__ __forceinline__ void add_to_running_sum(unsigned item, const Partial<Items::kColumns>& x,
                                                     bool begins) const {
    const FixedSplit fixed = fixed_split_of(x);
    Sum total{.bins = fixed.bins()};
    if (!begins) total = std::bit_cast<Sum>(running_sum(item).template read<false>());
    if (const Bins higher = total.bins.with(fixed.bins()); __builtin_expect(higher != total.bins, 0))
      total.raise_to(higher);
    total.add(fixed, x.acc_o);
    running_sum(item).template write<false>(std::bit_cast<typename Binned::Stored>(total));
  }

  // Combines the slice of `s`'s unit that falls to `block`.
  __device__ __forceinline__ void combine(const Segment& s, int block, int thread, bool warms_up) const {
    const SplitCtas teams = plan.range.split_ctas(t, s);
    const auto combine_as = [&]<class Combine>(const Counters& counters, SplitSlots slots) {
      const int slice = team_of(block) - teams.first;
      combine_slice<kThreads, Items, Combine>(
          p, counters, slots, items(s), slice, teams.count, thread,
          [&](int unit_row) {
            const int row = unit_row >> t.tiles_log2;
            const Tile tile = Tile::of(p, t, s, team_rank(block) + unit_row - (row << t.tiles_log2));
            const OutputRow to = OutputRow::of(p, s, QueryRow::of(p, s, tile, row));
            // Polling any sooner would only get in the way of the CTA's own consumers.
            shared_.stored.wait(0);
            return to;
          },
          0, warms_up);
    };
    if constexpr (kInvariant) {
      if (plan.range.space.has_fixed_split_slots()) {
        const int size = steps_per_epilogue(s), first = fixed_split_slot(block, s.position);
        return combine_as.template operator()<FixedSplitCombine<Items::kColumns>>(
            packed_counters(), {int(ceil_div<unsigned>(t.steps(s.request), size)), first, first,
                                IterSpace::fixed_split_slot(size)});
      }
    }
    const int first = first_slot(block, teams.first);
    combine_as.template operator()<std::conditional_t<kInvariant, Binned, FloatCombine<Items::kColumns>>>(
        l.counters, {teams.count, first + kFirstSplit, first + kLaterSplit, 2});
  }
};

}  // namespace fi::attention
