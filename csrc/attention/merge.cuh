// The merge of a unit that several blocks share, within the launch that computes it.
//
// Each block posts its partial result to a mailbox in the counters, and then merges one slice of the
// unit from the mailboxes of all, in the order of the keys. A word of zero means "not here yet", so the
// data is its own signal: no fence and no atomic lies between a post and its use. The reader zeroes it.
#pragma once

#include "attention/counters.h"
#include "attention/schedule.h"
#include "attention/softmax.cuh"
#include "cuda/memory.cuh"
#include "cuda/sync.cuh"

namespace fi::attention {

struct Mail {
  uint4 sum;
  uint2 statistics;

  static __device__ Mail of(const Partial& x) {
    const auto word = [](float value) { return value == 0 ? 0x80000000 : __float_as_uint(value); };
    return {{word(x.sum.x), word(x.sum.y), word(x.sum.z), word(x.sum.w)}, {word(x.reference), word(x.weight)}};
  }

  __device__ bool arrived() const {
    return __vimin3_u32(__vimin3_u32(sum.x, sum.y, sum.z), sum.w, min(statistics.x, statistics.y)) != 0;
  }

  __device__ Partial open() const {
    return {__uint_as_float(statistics.x),
            __uint_as_float(statistics.y),
            {__uint_as_float(sum.x), __uint_as_float(sum.y), __uint_as_float(sum.z), __uint_as_float(sum.w)}};
  }
};

// The place of one item.
struct Mailbox {
  uint4* sum;
  uint2* statistics;

  static __device__ Mailbox of(const Counters& counters, int block, Part part, unsigned item) {
    uint32_t* box = counters.mailbox(block, part);
    return {reinterpret_cast<uint4*>(box) + item, reinterpret_cast<uint2*>(box) + (2 * counters.items + item)};
  }

  __device__ Mail read() const { return {cuda::load_relaxed(sum), cuda::load_relaxed(statistics)}; }
  __device__ void write(const Mail& mail) const {
    cuda::store_relaxed(sum, mail.sum);
    cuda::store_relaxed(statistics, mail.statistics);
  }
};

// Gathers one item from the mailboxes of a unit's sharers, with `lanes` neighbouring threads.
class Collector {
 public:
  static constexpr int kBatch = 4;  // Mailboxes that a thread reads at once.

  static __device__ int lanes_log2(const Sharers& sharers) { return lesser(32 - __clz((sharers.count - 1) / kBatch), 5); }

  // For the whole warp. Each of an item's lanes gets the total. Threads without an item pass no sharers.
  static __device__ __forceinline__ Partial total(const Counters& counters, Sharers sharers, int item, int lanes) {
    Partial all;
#pragma unroll 1
    for (int rank = threadIdx.x & (lanes - 1); rank < sharers.count; rank += kBatch * lanes) {
      add_batch(counters, sharers, item, rank, lanes, all);
    }
    if (lanes == 1) return all;
    float highest = all.reference;
#pragma unroll
    for (int bit = 1; bit < 32 && bit < lanes; bit *= 2) highest = fmaxf(highest, __shfl_xor_sync(cuda::kAllLanes, highest, bit));
    all.rebase(highest);
#pragma unroll
    for (int bit = 1; bit < 32 && bit < lanes; bit *= 2) {
      const auto add = [&](float& x) { x += __shfl_xor_sync(cuda::kAllLanes, x, bit); };
      add(all.weight), add(all.sum.x), add(all.sum.y), add(all.sum.z), add(all.sum.w);
    }
    return all;
  }

 private:
  // Several seconds. Only counters that two launches share at once can run this out, and give NaN.
  static constexpr int kMaxPolls = 1 << 24;
  // After these, a long wait is likely, and polls should leave L2 to the blocks that still work.
  static constexpr int kEagerPolls = 8;

  static __device__ __forceinline__ void add_batch(const Counters& counters, Sharers sharers, int item, int first_rank,
                                                   int stride, Partial& all) {
    Mailbox boxes[kBatch];
    Mail mail[kBatch];
    bool exists[kBatch], missing[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int rank = first_rank + i * stride;
      boxes[i] = Mailbox::of(counters, sharers.first + rank, rank == 0 ? kFirstPart : kLaterPart, item);
      missing[i] = exists[i] = rank < sharers.count;
      mail[i] = Mail::of(Partial{});
    }
    int polls = kMaxPolls;
    bool waiting;
#pragma unroll 1
    do {
      waiting = false;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (missing[i]) mail[i] = boxes[i].read();
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) waiting |= missing[i] = !mail[i].arrived();
      if (waiting && polls < kMaxPolls - kEagerPolls) __nanosleep(300);
    } while (waiting && --polls);
    Partial parts[kBatch + 1] = {all};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      parts[i + 1] = mail[i].open();
      if (exists[i]) boxes[i].write({});
    }
    all = Partial::total(parts);
    if (waiting) all.weight = NAN;
  }
};

// A block's slice of a unit of `items`. Item i is in the row `destination(i / kItemsPerRow)`.
// `thread` numbers the block's threads, in whole warps.
template <int kThreads, int kItemsPerRow, class Destinations>
__device__ __forceinline__ void merge_slice(const Params& p, const Counters& counters, Sharers sharers, int block,
                                            int items, int thread, Destinations destination) {
  const int slice = ceil_div<unsigned>(items, sharers.count), lanes_log2 = Collector::lanes_log2(sharers);
  const int first = (block - sharers.first) * slice, end = lesser(first + slice, items);
#pragma unroll 1
  for (int base = first; base + ((thread & ~31) >> lanes_log2) < end; base += kThreads >> lanes_log2) {
    const unsigned item = base + (thread >> lanes_log2), column = item % kItemsPerRow * 4;
    const Destination row = item < end ? destination(item / kItemsPerRow) : Destination{};
    const bool wanted = row.wants(p, column);
    const Partial all = Collector::total(counters, wanted ? sharers : Sharers{}, item, 1 << lanes_log2);
    if (wanted && (thread & ((1 << lanes_log2) - 1)) == 0) row.write(p, column, all);
  }
}

// Makes waiting for mail safe when the grid is not all resident, as beside another stream's kernel.
//
// Blocks post before they wait, so a block may wait once all have started. The last to start tells the
// others, each through a two-party counter that wraps back to zero. A block that tires of waiting for
// that word counts first and leaves, which frees its place, and the last starter takes over its duties.
// The struct is in shared memory.
class RollCall {
 public:
  // For one thread, before a barrier.
  __device__ void init() {
    answered.init(2);
    any_adopted = false;
  }

  // For one warp. Nothing looks at the ticket before `announce`, so the warp need not stall here.
  __device__ uint32_t check_in(const Counters& counters) const {
    return threadIdx.x % 32 == 0 ? atomicInc(counters.started(), gridDim.x - 1) : ~0u;
  }

  // For the same warp.
  __device__ __forceinline__ void announce(const Counters& counters, uint32_t ticket) {
    const int lane = threadIdx.x % 32;
    if (__any_sync(cuda::kAllLanes, ticket == gridDim.x - 1)) {
      uint32_t left[kMaxBlocks / 32], mine = 0;
#pragma unroll
      for (int i = 0; i < kMaxBlocks / 32; ++i) {
        left[i] = 32 * i + lane < gridDim.x ? atomicInc(counters.handshake(32 * i + lane), 1) : 0;
      }
#pragma unroll
      for (int i = 0; i < kMaxBlocks / 32; ++i) mine |= left[i] << i;
      adopted[lane] = mine;
      if (__any_sync(cuda::kAllLanes, mine) && lane == 0) any_adopted = true;
      __syncwarp();
    }
    if (lane == 0) answered.arrive();
  }

  // For one thread of another warp.
  __device__ __forceinline__ void listen(const Counters& counters) {
    constexpr int kPatience = 128;  // Polls: some 40 us.
    uint32_t* handshake = counters.handshake(blockIdx.x);
    bool told = false;
#pragma unroll 1
    for (int poll = 0; !told && poll < kPatience; ++poll) told = cuda::load_relaxed(handshake);
    if (told) {
      atomicInc(handshake, 1);
    } else {
      told = atomicInc(handshake, 1);
    }
    all_started = told;
    answered.arrive();
  }

  __device__ bool may_wait() {
    answered.wait(0);
    return all_started;
  }

  // After `may_wait`: the first adopted block from `block` on, or -1.
  __device__ int next_adopted(int block) const {
#pragma unroll 1
    for (; any_adopted && block < gridDim.x; ++block) {
      if (adopted[block % 32] >> block / 32 & 1) return block;
    }
    return -1;
  }

 private:
  cuda::Barrier answered;
  uint8_t adopted[32];  // Bit i of entry j stands for block 32 i + j.
  bool any_adopted, all_started;
};

}  // namespace fi::attention
