// Prints the kernel, tiles and grid that some calls get on five GPUs. Then checks that random calls' launches
// fit.
#include <cstdio>

#include "attention/host/choose.cpp"
#include "attention/host/choose_mla.cpp"
#include "gpus.h"
#include "trials.h"

using namespace fi;
using namespace fi::attention;

namespace {

Params call(int batch, int q_len, int keys, int kv_heads, int group, int dim, DType cache = DType::bf16) {
  Params p{};
  p.batch = batch, p.max_q_len = q_len, p.max_keys = keys, p.kv_heads = kv_heads, p.group = Divisor(group);
  p.latent = dim == kMaxLatentDim;
  p.head_dim = p.pe_first = dim, p.value_dim = p.latent ? kMaxLatentValueDim : dim;
  p.pages = 1 << 20, p.page_size = Divisor(p.latent ? 64 : 16), p.table.stride = 4;
  p.window_left = kMaxKeys, p.causal = p.q_aligned = p.out_aligned = p.cache_aligned = true;
  p.dtype = DType::bf16, p.cache_dtype = cache;
  return p;
}

Params sparse(Params p) {
  p.sparse = true, p.max_q_len = 1, p.slots_per_page = p.page_size, p.page_size = Divisor(1);
  return p;
}

Params invariant(Params p) { return p.batch_invariant = true, p; }

void print(const char* name, const Params& p) {
  std::printf("%s\n", name);
  for (const auto& [gpu, caps] : kGpus) {
    const Launch l = choose(p, caps);
    const char* kernels[] = {"decode", "mla_mma", "mla_wgmma", "prefill", "mma_prefill", "decode_wgmma"};
    std::printf("  %-4s %s, %d x %d rows by %d keys, %d CTAs", gpu, kernels[int(l.kernel)],
                l.tiling.team_size.value << l.tiling.tiles_log2,
                l.kernel == Kernel::prefill ? l.tiling.work_tile_rows.value : 1 << l.tiling.rows_log2,
                1 << l.tiling.keys_log2, l.blocks());
    l.stages ? std::printf(", %d stages in %d KB\n", l.stages, l.shared_bytes >> 10) : std::printf("\n");
  }
}

void check_fits(const Params& p, const DeviceCaps& caps) {
  const Launch l = choose(p, caps);
  // The limit is the residency check's, which mma_prefill does without.
  CHECK(l.blocks() <= kMaxBlocks || l.kernel == Kernel::mma_prefill);
  CHECK(l.blocks() >= 1 && l.counters.items % 4 == 0);
  CHECK(Counters::size(l.partial_slots(), l.counters.items) <= max_counters(caps));
  CHECK(l.kernel == Kernel::decode || l.kernel == Kernel::mla_mma ||
        caps.wgmma != (l.kernel == Kernel::mma_prefill));
  if (l.kernel == Kernel::mma_prefill) CHECK(l.shared_bytes + 1024 <= kPortableSharedBytes);
  if (l.kernel == Kernel::decode_wgmma) {
    // The mainloop holds two stages, and FP8's widened stages follow from there being `kStages`.
    CHECK(!p.batch_invariant && l.stages > 2 && l.stages <= decode_wgmma::kStages && l.lookup_steps >= 1);
    CHECK(p.cache_dtype != DType::e4m3 || l.stages == decode_wgmma::kStages);
  }
  if (l.kernel == Kernel::decode || l.kernel == Kernel::mla_mma) {
    CHECK(l.stages >= 1 && l.stages <= kMaxStages && l.lookup_steps >= 1);
    CHECK(l.shared_bytes + kMaxStaticSharedBytes <= caps.shared_per_block);
  }
  if (p.batch_invariant) {
    Params other = p;
    other.batch = draw(1, 500), other.max_keys = 1 + draw_up_to_bits(20),
    other.tactic.width = Tactic::Width::half;
    const Tiling a = l.tiling, b = choose(other, caps).tiling;
    CHECK(a.rows_log2 == b.rows_log2 && a.tiles_log2 == b.tiles_log2 && a.keys_log2 == b.keys_log2);
    CHECK(a.fixed_split_log2 == b.fixed_split_log2);
  }
}

}  // namespace

int main() {
  print("Llama-3-8B, 1 x 1k", call(1, 1, 1024, 8, 4, 128));
  print("Llama-3-8B, 64 x 4k", call(64, 1, 4096, 8, 4, 128));
  print("Llama-3-8B, 64 x 4k, batch-invariant", invariant(call(64, 1, 4096, 8, 4, 128)));
  print("Llama-3-70B at TP 8, 32 x 4k in FP8", call(32, 1, 4096, 1, 8, 128, DType::e4m3));
  print("Llama-3-70B at TP 8, 4 x 16k, 8 tokens", call(4, 8, 16384, 1, 8, 128));
  print("Llama-3-8B, a prompt of 2k", call(1, 2048, 2048, 8, 4, 128));
  print("Llama-3-8B, 64 x 4k, 32 tokens", call(64, 32, 4096, 8, 4, 128));
  print("gpt-oss, a prompt of 2k", call(1, 2048, 2048, 8, 8, 64));
  print("Heads of 512, 32 x 4k", call(32, 1, 4096, 4, 8, 512));
  print("MLA, 16 heads, 1 x 8k", call(1, 1, 8192, 1, 16, 576));
  print("MLA, 16 heads, 128 x 4k in FP8", call(128, 1, 4096, 1, 16, 576, DType::e4m3));
  print("MLA, 128 heads, 128 x 4k", call(128, 1, 4096, 1, 128, 576));
  print("Sparse MLA, 16 heads, 4 tokens", sparse(call(4, 1, 2048, 1, 16, 576)));
  print("Sparse MLA, 128 heads, 2,048 tokens, packed", sparse(call(2048, 1, 2048, 1, 128, 576, DType::u8)));

  for (trial_number = 0; trial_number < 20000; ++trial_number) {
    const bool latent = draw(0, 2) == 0;
    Params p = call(1 + draw_up_to_bits(10), 1 + draw_up_to_bits(draw(0, 1) ? 2 : 12),
                    1 + draw_up_to_bits(20), latent ? 1 : draw(1, 16), 1 + draw_up_to_bits(7),
                    latent ? kMaxLatentDim : 8 * draw(1, 64), draw(0, 1) ? DType::bf16 : DType::e4m3);
    p.page_size = Divisor(1 + draw_up_to_bits(8));
    if (!latent && draw(0, 3) == 0) p.window_left = draw_up_to_bits(10);
    if (latent && draw(0, 2) == 0) p = sparse(p), p.cache_dtype = draw(0, 1) ? DType::u8 : p.cache_dtype;
    p.tactic = Tactic::of(draw(0, 1) * draw(0, Tactic::kCount - 1));
    if ((p.batch_invariant = draw(0, 2) == 0)) p.tactic.shape = Tactic::Shape::chosen;
    check_fits(p, kGpus[draw(0, std::size(kGpus) - 1)].caps);
  }
}
