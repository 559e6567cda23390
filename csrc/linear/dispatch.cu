// Launches the kernel that choose.h picks.
#include "cuda/launch.h"
#include "linear/choose.h"
#include "linear/kernels.h"

namespace fi::linear {

void linear_cuda(const Params& p, Gpu gpu) {
  if constexpr (cuda::kWithHopper) {
    const DeviceCaps& device = cuda::device_caps(gpu.index);
    if (suits_sm90(p, device)) {
      const auto kernel = p.rope || p.norm.counters ? linear_sm90<true> : linear_sm90<false>;
      return kernel(p, choose_tiling(p, device), gpu);
    }
  }
  linear_sm80(p, gpu);
}

}  // namespace fi::linear
