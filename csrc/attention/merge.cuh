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

  static __device__ void post(const Counters& counters, Part part, int item, const Partial& x) {
    const auto word = [](float value) { return value == 0 ? 0x80000000 : __float_as_uint(value); };
    Mail{{word(x.sum.x), word(x.sum.y), word(x.sum.z), word(x.sum.w)}, {word(x.reference), word(x.weight)}}.store(
        counters, counters.mailbox(blockIdx.x, part), item);
  }

  static __device__ Mail load(const Counters& counters, const uint32_t* box, int item) {
    return {cuda::load_relaxed(reinterpret_cast<const uint4*>(box) + item),
            cuda::load_relaxed(reinterpret_cast<const uint2*>(box + 4 * counters.items) + item)};
  }

  __device__ void store(const Counters& counters, uint32_t* box, int item) const {
    cuda::store_relaxed(reinterpret_cast<uint4*>(box) + item, sum);
    cuda::store_relaxed(reinterpret_cast<uint2*>(box + 4 * counters.items) + item, statistics);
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

// The slice of a shared unit that one block merges. It is empty if there is none.
struct Duty {
  static constexpr int kBatch = 4;  // Mailboxes that a thread reads at once.

  Sharers sharers;
  int first_item, end_item;
  int lanes_log2;  // The threads per item.

  static __device__ Duty of(Sharers sharers, int block, int items) {
    const unsigned rank = block - sharers.first, count = sharers.count;
    return {sharers, int(rank * items / count), int((rank + 1) * items / count),
            lesser(32 - __clz((count - 1) / kBatch), 5)};
  }

  // For the whole block. Item i is in row `i / kItemsPerRow` of `rows`.
  template <int kThreads, int kItemsPerRow>
  __device__ __forceinline__ void merge(const Params& p, const Counters& counters, const Destination* rows) const {
    const int lanes = 1 << lanes_log2, lane = threadIdx.x & (lanes - 1);
    const int warp_offset = (threadIdx.x & ~31) >> lanes_log2;
#pragma unroll 1
    for (int base = first_item; base + warp_offset < end_item; base += kThreads >> lanes_log2) {
      const int item = base + (threadIdx.x >> lanes_log2), column = item % kItemsPerRow * 4;
      const Destination row = item < end_item ? rows[item / kItemsPerRow] : Destination{};
      const bool wanted = row.wants(p, column);
      Partial all;
#pragma unroll 1
      for (int rank = lane; wanted && rank < sharers.count; rank += kBatch * lanes) {
        collect(counters, item, rank, lanes, all);
      }
      all.rebase(cuda::lanes_max(all.reference, 1, lanes));
      for (int bit = 1; bit < lanes; bit *= 2) {
        for (float* x : {&all.weight, &all.sum.x, &all.sum.y, &all.sum.z, &all.sum.w}) {
          *x += __shfl_xor_sync(cuda::kAllLanes, *x, bit);
        }
      }
      if (wanted && lane == 0) row.write(p, column, all);
    }
  }

 private:
  // Several seconds. Only counters that two launches share at once can run this out, and give NaN.
  static constexpr int kMaxPolls = 1 << 24;

  __device__ __forceinline__ void collect(const Counters& counters, int item, int first_rank, int stride,
                                          Partial& all) const {
    const auto box = [&](int i) {
      const int rank = first_rank + i * stride;
      return counters.mailbox(sharers.first + rank, rank == 0 ? kFirstPart : kLaterPart);
    };
    const auto exists = [&](int i) { return first_rank + i * stride < sharers.count; };
    Mail mail[kBatch] = {};
    bool complete = false;
#pragma unroll 1
    for (int poll = 0; !complete && poll < kMaxPolls; ++poll) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (exists(i)) mail[i] = Mail::load(counters, box(i), item);
      }
      complete = true;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) complete &= !exists(i) || mail[i].arrived();
    }
    Partial parts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (!exists(i)) continue;
      parts[i] = mail[i].open();
      Mail{}.store(counters, box(i), item);
    }
    all.absorb(parts);
    if (!complete) all.weight = NAN;
  }
};

// Makes waiting for mail safe when the grid is not all resident, as beside another stream's kernel.
//
// Blocks post before they wait, so a block may wait once all have started. The last to start tells the
// others, each through a two-party counter that wraps back to zero. A block that tires of waiting for
// that word counts first and leaves, which frees its place, and the last starter takes over its duties.
// One warp of each block does all this. The struct is in shared memory.
struct RollCall {
  static constexpr uint32_t kNotLast = ~0u;

  uint32_t adopted[kMaxBlocks / 32];  // A bit per block.
  bool may_wait;

  // Nothing looks at the ticket before `announce`, so the warp need not stall here.
  __device__ uint32_t check_in(const Counters& counters) {
    if (threadIdx.x % 32 < kMaxBlocks / 32) adopted[threadIdx.x % 32] = 0;
    return threadIdx.x % 32 == 0 ? atomicInc(counters.started(), gridDim.x - 1) : kNotLast;
  }

  // Only the first call does anything.
  __device__ void announce(const Counters& counters, uint32_t& ticket) {
    if (__any_sync(cuda::kAllLanes, ticket == gridDim.x - 1)) tell_all(counters);
    ticket = kNotLast;
  }

  __device__ void await(const Counters& counters) {
    if (threadIdx.x % 32 != 0) return;
    constexpr int kPatience = 128;  // Polls: some 40 us.
    uint32_t* handshake = counters.handshake(blockIdx.x);
    for (int poll = 0; poll < kPatience; ++poll) {
      if (cuda::load_relaxed(handshake)) {
        atomicInc(handshake, 1);
        may_wait = true;
        return;
      }
    }
    may_wait = atomicInc(handshake, 1);
  }

  // The first adopted block from `block` on, or -1.
  __device__ int next_adopted(int block) const {
    const int lane = threadIdx.x % 32;
    const uint32_t word = lane < kMaxBlocks / 32 && lane >= block / 32 ? adopted[lane] : 0;
    const uint32_t later = lane == block / 32 ? word & (~0u << block % 32) : word;
    return __reduce_min_sync(cuda::kAllLanes, later ? 32u * lane + __ffs(later) - 1 : ~0u);
  }

 private:
  __device__ __forceinline__ void tell_all(const Counters& counters) {
    uint32_t left[kMaxBlocks / 32];
#pragma unroll
    for (int i = 0; i < kMaxBlocks / 32; ++i) {
      const int block = 32 * i + threadIdx.x % 32;
      left[i] = block < gridDim.x ? atomicInc(counters.handshake(block), 1) : 0;
    }
#pragma unroll
    for (int i = 0; i < kMaxBlocks / 32; ++i) {
      const uint32_t word = __ballot_sync(cuda::kAllLanes, left[i]);
      if (threadIdx.x % 32 == i) adopted[i] = word;
    }
  }
};

}  // namespace fi::attention
