// Index loads that do not stall the loads after them.
#pragma once

#include "core/views.h"

namespace fi {

// An element of `Indices` as it lies in memory. `Indices::operator[]` widens an int32 at once, and a warp
// waits for the load there even if the elements are int64.
struct IndexWords {
  int low = 0, high = 0;

  // Reads element `i` if it is `wanted`. The GPU reads L2, so a look ahead of the PDL wait leaves no stale
  // line in L1.
  FI_HD IndexWords& load(const Indices& from, unsigned i, bool wanted) {
    const auto* words = reinterpret_cast<const int*>(from.data + i * from.stride);
#ifdef __CUDA_ARCH__
    asm volatile(
        "{ .reg .pred p, q; setp.ne.u32 p, %3, 0; setp.ne.and.u32 q, %4, 0, p;"
        "@p ld.global.cg.u32 %0, [%2]; @q ld.global.cg.u32 %1, [%2 + 4]; }"
        : "+r"(low), "+r"(high)
        : "l"(words), "r"(int{wanted}), "r"(int{from.wide}));
#else
    if (wanted) low = words[0], high = from.wide ? words[1] : 0;
#endif
    return *this;
  }
  FI_HD int saturated(const Indices& from) const {
    return from.wide && high != low >> 31 ? high >> 31 ^ INT32_MAX : low;
  }
};

}  // namespace fi
