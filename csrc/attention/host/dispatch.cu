// Launches the kernel that `choose` names.
#include "attention/host/choose.h"

namespace fi::attention {

int64_t max_counters_cuda(int device) { return max_counters(cuda::device_caps(device)); }

void attend_cuda(const Params& p, const std::function<uint32_t*(int64_t)>& counters, Gpu gpu) {
  Launch l = choose(p, cuda::device_caps(gpu.index));
  l.counters.words = counters(Counters::size(l.partial_slots(), l.counters.items));
  if (l.kernel == Kernel::mla_mma) return launch_mla_mma(p, l, gpu);
  if constexpr (cuda::kWithHopper) {
    if (l.kernel == Kernel::mla_wgmma) return launch_mla_wgmma(p, l, gpu);
    if (l.kernel == Kernel::decode_wgmma) {
      return static_switch<DType::f16, DType::bf16, DType::e4m3>(
          p.cache_dtype, [&]<DType kCache> { launch_decode_wgmma<kCache>(p, l, gpu); });
    }
    if (l.kernel == Kernel::prefill) {
      // FP8 widens to fp16 four times as fast as to bf16, and queries in registers can follow it there.
      const bool narrows =
          p.cache_dtype == DType::e4m3 && prefill::q_in_registers(prefill::padded_key_dim(p));
      return (p.dtype == DType::f16 || narrows ? launch_prefill<DType::f16>
                                               : launch_prefill<DType::bf16>)(p, l, gpu);
    }
  }
#ifdef FI_WITH_PORTABLE
  if (l.kernel == Kernel::mma_prefill)
    return (p.dtype == DType::f16 ? launch_mma_prefill<DType::f16> : launch_mma_prefill<DType::bf16>)(p, l,
                                                                                                      gpu);
#endif
  static_switch<DType::f16, DType::bf16, DType::e4m3>(
      p.cache_dtype, [&]<DType kCache> { launch_decode<kCache>(p, l, gpu); });
}

}  // namespace fi::attention
