// What an all-reduce kernel is told.
#pragma once

#include "allreduce/plan.h"

namespace fi::allreduce {

// A rank's own, in device memory, and zero at first.
struct alignas(8) State {
  uint32_t turn;    // See `share_of_turn`.
  uint32_t failed;  // Set for good once a wait has timed out.
};

// One rank's view of the others. It does not change while a communicator is open.
struct Link {
  char* buffers[kMaxRanks];  // By rank. Each starts out as bytes of 0xff.
  uint32_t* alarm;           // In host memory: a copy of `State::failed`.
  int64_t timeout_ns;
  int rank;
  bool shares_gpu;  // The ranks are streams of one GPU.
};

struct Params {
  Link link;
  State* state;
  int64_t mailbox_bytes;
  Routes routes;
  norm::Layout layout;
  int threads_log2;   // For rows that share a block.
  int rows_per_block;
  norm::Params norm;  // Without a residual there is no norm, and `out` takes the sum.
};

void allreduce_cuda(const Params& p, int blocks, Gpu gpu);

// Loading a kernel waits for the current GPU to be idle, which it never is while a rank on it waits for this
// one. This loads a communicator's kernels beforehand.
void load_kernels(const Capacity& capacity);

}  // namespace fi::allreduce
