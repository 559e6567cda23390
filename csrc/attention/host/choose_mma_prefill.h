// The tiles and the grid of the mma.sync prefill kernel, for GPUs without wgmma.
#pragma once

#include <array>

#include "attention/host/choose_common.h"
#include "attention/schedule/work_tiles.h"

namespace fi::attention::mma_prefill {

// The schedule counts keys in the wgmma kernel's steps, for which its limits on splits were fitted.
constexpr int kScheduleKeysLog2 = 7;

struct Shape {
  int key_dim, value_dim;  // Smaller heads are padded with zeros.
  int warps, keys;         // Of a CTA, and of a step.
  int register_dim;        // The columns of q that stay in registers. The rest stay in shared memory.
  int resident_blocks;     // As many CTAs as an SM has registers for.

  constexpr int stage_bytes() const { return 2 * keys * (key_dim + value_dim); }
  // q follows the two stages, but its columns for the registers pass through the second.
  constexpr int q_offset() const {
    return stage_bytes() + greater(stage_bytes() - 2 * prefill::kRows * register_dim, 0);
  }
  constexpr int shared_bytes() const { return q_offset() + 2 * prefill::kRows * key_dim; }
};

// With heads of 128, steps of 64 keys are 7% quicker on an H100, but no Ampere or Ada SM holds two such CTAs.
constexpr std::array kShapes = {
    Shape{64, 64, 4, 64, 64, 2},
    Shape{128, 128, 4, 32, 64, 2},
    Shape{192, 128, 4, 32, 64, 2},
    Shape{256, 256, 8, 32, 256, 1},
};

// The index of the smallest shape that holds the call's heads, or -1.
inline int shape_of(const Params& p) {
  for (unsigned i = 0; i < kShapes.size(); ++i) {
    if (p.head_dim <= kShapes[i].key_dim && p.value_dim <= kShapes[i].value_dim) return i;
  }
  return -1;
}

inline Launch choose(const Params& p, const DeviceCaps& caps) {
  using namespace prefill;
  const Shape& shape = kShapes[shape_of(p)];
  const bool may_split = !p.batch_invariant && p.max_keys > (kShortestSplitTile - 1) << kScheduleKeysLog2;
  Launch l{Kernel::mma_prefill,
           {kRowsLog2, 0, kScheduleKeysLog2},
           {nullptr, may_split ? lesser(query_rows(p), kRows) * shape.value_dim / 8 : 0}};
  l.shared_bytes = shape.shared_bytes();
  // The kernel's static shared memory and the driver's take a kilobyte each.
  const int per_sm =
      lesser(shape.resident_blocks, caps.shared_per_multiprocessor / (l.shared_bytes + (2 << 10)));
  const int most = per_sm * max_blocks(caps);
  // Spare CTAs would leave some SMs with two work tiles and others with none.
  const int64_t tiles = int64_t{p.kv_heads} * greater(p.batch, 1) * ceil_div(query_rows(p), kRows);
  l.teams = Divisor(p.tactic.blocks(may_split ? most : lesser<int64_t>(tiles, most), most));
  return l;
}

}  // namespace fi::attention::mma_prefill
