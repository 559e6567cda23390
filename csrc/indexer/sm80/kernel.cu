// indexer_scores with mma.sync, for every GPU. Whatever is FP8 is widened exactly.
#include "indexer/kernel.cuh"

namespace fi::indexer {
namespace {

// Accepted spills: under 50 bytes of the outer loops' counters, which the mainloop does not touch.
template <DType kQueryType>
struct Mma {
  static constexpr DType kType = kQueryType, kOperand = kType == DType::bf16 ? DType::bf16 : DType::f16;
  // With 32 KB of queries, an A100's SM holds two CTAs.
  static constexpr int kColumns = 128, kBlockCost = 4;
  using Queries = QueryTile<kOperand, kColumns>;

  static __device__ __forceinline__ void publish() {}

  template <int kCount>
  static __device__ __forceinline__ void multiply(float (&dots)[kCount], const uint4 (&keys)[8],
                                                  const Queries& queries, int column) {
    const int lane = threadIdx.x % 32;
    const uint32_t first = cuda::smem_address(queries.values) + column / 8 * Queries::kGroupBytes;
#pragma unroll
    for (float& dot : dots) dot = 0;
    // 32 columns at a time, so that the caller can free their registers while the next are multiplied.
#pragma unroll
    for (int part = 0; part < kCount / 4; part += 4) {
#pragma unroll
      for (int n = 0; n < 16; ++n) {
        const int i = n / 4, j = part + n % 4;
        const uint4 b = cuda::ldmatrix<false>(first + j * Queries::kGroupBytes +
                                              Queries::offset(lane % 8, 4 * i + lane / 8));
        cuda::mma<kOperand>(dots + 4 * j, keys[2 * i], {b.x, b.y});
        cuda::mma<kOperand>(dots + 4 * j, keys[2 * i + 1], {b.z, b.w});
      }
    }
  }
};

}  // namespace

void scores_cuda(const Params& p, Gpu gpu) {
  if constexpr (cuda::kWithHopper) {
    if (cuda::device_caps(gpu.index).wgmma) return scores_sm90(p, gpu);
  }
  if (p.dtype == DType::e4m3) return launch<Mma<DType::e4m3>>(p, gpu);
  if (p.dtype == DType::f16) return launch<Mma<DType::f16>>(p, gpu);
  launch<Mma<DType::bf16>>(p, gpu);
}

}  // namespace fi::indexer
