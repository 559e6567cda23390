// The life of a persistent block: plan a run, work through it, merge the units that it shares.
#pragma once

#include "attention/grid.h"
#include "attention/merge.cuh"
#include "attention/plan.cuh"
#include "attention/roll_call.cuh"
#include "attention/tally_post.cuh"

namespace fi::attention {

// A short request is all latency, and a lone warp retires only some 300 instructions in a microsecond. So the
// first plan is a guess, made while the previous kernel may still be writing the lengths, and each warp
// works out its addresses from it before it waits. In the rare case that the guess was wrong, all start over.
//
// `Items` says how a row of the output is cut into items. The plan keeps `kKept` requests at hand.
template <int kThreads, class Items, bool kInvariant, int kKept = kThreads>
class Persistent {
 public:
  struct Shared {
    Plan<kThreads, kKept, kInvariant> plan;
    RollCall roll_call;
    Segment parked[kThreads / 32];
  };

  __device__ Persistent(const Params& p, const Grid& grid, Shared& shared)
      : p(p),
        grid(grid),
        t(grid.tiling),
        plan(shared.plan),
        roll_call(shared.roll_call),
        parking(shared.parked) {}

 protected:
  using Post = std::conditional_t<kInvariant, TallyPost<Items::kColumns>, FloatPost<Items::kColumns>>;
  using Sum = typename Post::Sum;

  const Params& p;
  const Grid& grid;
  const Tiling& t;
  Plan<kThreads, kKept, kInvariant>& plan;
  const int warp = cuda::warp_index(), lane = threadIdx.x % 32;
  bool guessing = true;

  // `work(s)` takes `s` from the run's first segment to its last, or returns false as soon as `confirm`
  // does. Merging starts with thread `first_merger`.
  template <class Work>
  __device__ __forceinline__ void run(int first_merger, Work work) {
    if (threadIdx.x == kThreads - 1) roll_call.init();
    int block = blockIdx.x;
    bool adopting = false;
#pragma unroll 1
    for (;;) {
      seen = plan.make(p, t, grid.teams, block >> grid.team_log2);
      Segment s = plan.first;
      if (adopting) {
        while (advance(s)) continue;
      } else if (!work(s)) {
        continue;
      }
      if (adopting || roll_call.may_wait()) {
        merge(s, block, threadIdx.x - first_merger + (threadIdx.x < first_merger ? kThreads : 0));
      }
      block = roll_call.next_adopted(adopting ? block + 1 : 0);
      if (block < 0) return;
      adopting = true;
      cuda::sync_block();
    }
  }

  // Each warp calls this while `guessing`, after `wait_for_inputs`. One of them calls the roll.
  template <class Meanwhile>
  __device__ __forceinline__ bool confirm(bool calls_roll, Meanwhile meanwhile) {
    const uint32_t ticket = calls_roll ? roll_call.check_in(grid.counters) : 0;
    const bool holds = !guessing || plan.holds(p, seen);
    meanwhile();
    if (calls_roll) roll_call.announce(grid.counters, ticket);
    guessing = false, seen = {};
    return holds;
  }
  __device__ __forceinline__ bool confirm() {
    return confirm(false, [] {});
  }

  // For one warp, at the end of its work.
  __device__ __forceinline__ void listen() const {
    if (lane == 0) roll_call.listen(grid.counters);
    __syncwarp();
  }

  __device__ __forceinline__ bool advance(Segment& s) const { return plan.advance(p, t, s); }

  // Moves a warp's segment out of its registers, which the loop over the keys needs.
  __device__ __forceinline__ const Segment& park(const Segment& s) const {
    __syncwarp();
    if (lane == 0) parking[warp] = s;
    __syncwarp();
    return parking[warp];
  }

  // How many of a unit's tiles one block has. Their rows are numbered with the tiles innermost, so that
  // those that exist come first.
  __device__ int own_tiles_log2() const { return t.tiles_log2 - grid.team_log2; }
  __device__ int member(int block) const { return block & ((1 << grid.team_log2) - 1); }

  __device__ int items(const Segment& s) const {
    return lesser(s.request.q_len * p.group.value, 1 << t.rows_log2) * Items::kPerRow << own_tiles_log2();
  }

  __device__ __forceinline__ void post(Part part, int item, const Sum& sum) const {
    const int box = member(blockIdx.x) * grid.teams.value + (blockIdx.x >> grid.team_log2);
    Post::Box::of(grid.counters, 2 * box + part, item).write(Post::letter(sum));
  }

  // Writes an item of a whole unit, or posts one of a part.
  __device__ __forceinline__ void deliver(Part part, const Destination& to, unsigned item,
                                          const Sum& sum) const {
    part == kWhole ? to.write<Items>(p, item % Items::kPerRow, Post::across_lanes(sum, 1))
                   : post(part, item, sum);
  }

  // Where an item's tally over the segment's leaves so far is kept. It must be left cleared.
  __device__ __forceinline__ auto running_total(uint8_t* dynamic_shared, unsigned item) const {
    uint32_t* box = grid.total_offset < 0 ? grid.counters.mailbox(2 * gridDim.x + blockIdx.x)
                                          : reinterpret_cast<uint32_t*>(dynamic_shared + grid.total_offset);
    // Neighbouring rows take different banks.
    return Post::Box::of(grid.counters, box, item ^ (item / Items::kPerRow % 2 * 4));
  }

 private:
  RollCall& roll_call;
  Segment* const parking;
  RawRequest seen;

  __device__ __forceinline__ void merge(const Segment& last, int block, int thread) const {
#pragma unroll 1
    for (Segment s = plan.first;; s = last) {
      if (!s.empty() && part_of(t, s) != kWhole) {
        const Sharers teams = plan.run.sharers(t, s);
        const int box = 2 * (member(block) * grid.teams.value + teams.first),
                  slice = ceil_div<unsigned>(items(s), teams.count);
        const int first = ((block >> grid.team_log2) - teams.first) * slice;
        const Senders senders{teams.count, box + kFirstPart, box + kLaterPart, 2};
        merge_items<kThreads, Items, Post>(
            p, grid.counters, senders, first, lesser(first + slice, items(s)), thread, [&](int unit_row) {
              const int row = unit_row >> own_tiles_log2();
              const Tile tile = Tile::of(p, t, s, member(block) + unit_row - (row << own_tiles_log2()));
              return Destination::of(p, s, QueryRow::of(p, s, tile, row));
            });
      }
      if (s.position == last.position) return;
    }
  }
};

}  // namespace fi::attention
