// Cache writes on the CPU.
#include <algorithm>

#include "cache/params.h"
#include "cpu/buffer.h"
#include "cpu/convert.h"
#include "host/parallel.h"

namespace fi::cache {
namespace {

constexpr int64_t kElementsPerThread = 1 << 15;
// Slots are dealt to threads in runs of this many, so that neighbours seldom share a cache line.
constexpr int64_t kSlotRun = 16;

// Each slot has one writer, so the last of the tokens that share a slot wins, whatever the threads do.
FI_VECTORIZED void append_shares(const Params& p, int64_t shares, int64_t begin, int64_t end) {
  const cpu::Buffer row(greater(p.writes[0].width, p.writes[1].width));
  for (int64_t token = 0; token < p.tokens; ++token) {
    const int64_t slot = p.slots[token], share = slot / kSlotRun % shares;
    if (slot < 0 || share < begin || share >= end) continue;
    const int64_t page = slot / p.page_size, offset = slot % p.page_size;
    for (const Write& write : p.writes) {
      for (int head = 0; head < write.heads; ++head) {
        const char* from = write.x.at(token, head);
        char* to = write.pool.at(page, offset, head);
        if (!write.scale.data && p.dtype == p.cache_dtype) {
          std::copy_n(from, int64_t{write.width} * size_of(p.dtype), to);
        } else {
          cpu::load_row(p.dtype, from, write.width, row.data());
          cpu::store_scaled_row(row.data(), write.width, write.scale[head], p.cache_dtype, to);
        }
      }
    }
  }
}

}  // namespace

void append_cpu(const Params& p) {
  int64_t elements = 0;
  for (const Write& write : p.writes) elements += p.tokens * write.heads * write.width;
  const int64_t shares = clamp<int64_t>(elements / kElementsPerThread, 1, thread_count());
  parallel_for(shares, 1, [&](int64_t begin, int64_t end) { append_shares(p, shares, begin, end); });
}

}  // namespace fi::cache
