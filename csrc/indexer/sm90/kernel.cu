// indexer_scores with wgmma. An e4m3 q is multiplied in FP8, and for any other the keys are widened exactly.
#include "indexer/kernel.cuh"

namespace fi::indexer {
namespace {

// As `cuda::wgmma`, for 32 e4m3 columns of `a`.
template <int kCount>
__device__ __forceinline__ void wgmma_e4m3(float (&d)[kCount], const uint4& a, const cuda::SmemDescriptor& b,
                                           bool accumulates) {
  // clang-format off
#define FI_WGMMA_E4M3(n, count, operands, adds)                                                        \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, " adds ", 0; "                                          \
               "wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 {" FI_NAMES_##count "}, "     \
               operands ", p, 1, 1; }"                                                                 \
               : FI_SUMS_##count(0)                                                                    \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b.bits()), "r"(uint32_t{accumulates}))
  if constexpr (kCount == 32) {
    FI_WGMMA_E4M3(64, 32, "{%32, %33, %34, %35}, %36", "%37");
  } else {
    FI_WGMMA_E4M3(128, 64, "{%64, %65, %66, %67}, %68", "%69");
  }
#undef FI_WGMMA_E4M3
  // clang-format on
}

template <DType kQueryType>
struct Wgmma {
  static constexpr DType kType = kQueryType, kOperand = kQueryType;
  // 64 KB of queries.
  static constexpr int kColumns = 512 / size_of(kOperand), kBlockCost = size_of(kOperand);
  using Queries = QueryTile<kOperand, kColumns>;

  static __device__ __forceinline__ void publish() { cuda::fence_proxy_async(); }

  template <int kCount, int kSteps>
  static __device__ __forceinline__ void multiply(float (&dots)[kCount], const uint4 (&keys)[kSteps],
                                                  const Queries& queries, int column) {
    const auto first = cuda::SmemDescriptor::at(cuda::smem_address(queries.values), Queries::kGroupBytes) +
                       column / 8 * Queries::kGroupBytes;
    cuda::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const cuda::SmemDescriptor b = first + Queries::offset(0, 2 * i);
      if constexpr (kOperand == DType::e4m3) {
        wgmma_e4m3(dots, keys[i], b, i > 0);
      } else {
        cuda::wgmma<kOperand, false>(dots, keys[i], b, i > 0);
      }
    }
    cuda::wgmma_commit();
    cuda::wgmma_wait<0>();
    cuda::fence_operand(dots);
  }
};

}  // namespace

void scores_sm90(const Params& p, Gpu gpu) {
  if (p.dtype == DType::e4m3) return launch<Wgmma<DType::e4m3>>(p, gpu);
  if (p.dtype == DType::f16) return launch<Wgmma<DType::f16>>(p, gpu);
  launch<Wgmma<DType::bf16>>(p, gpu);
}

}  // namespace fi::indexer
