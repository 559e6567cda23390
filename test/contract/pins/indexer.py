# ruff: noqa: E501
from expecttest import Expect

PINS = {}
# fmt: off
PINS.update(indexer_scores=Expect("""\
fi::indexer_scores(Tensor q, Tensor weights, Tensor k_cache, Tensor block_tables, Tensor seq_lens, Tensor cu_seqlens_q, SymInt max_len) -> (Tensor, Tensor)
fi::indexer_scores.out(Tensor q, Tensor weights, Tensor k_cache, Tensor block_tables, Tensor seq_lens, Tensor cu_seqlens_q, SymInt max_len, *, Tensor(a!) scores, Tensor(b!) lengths) -> ()

q with fewer dimensions -> indexer_scores: q has shape [11, 128], but must be [T, H, 128]
q with heads of 64 -> indexer_scores: q has shape [11, 24, 64], but must have shape [11, 24, 128]
q with 129 heads -> indexer_scores: q has 129 heads, but needs 1 to 128
q with no heads -> indexer_scores: q has 0 heads, but needs 1 to 128
q in e5m2 -> indexer_scores: q is float8_e5m2, but must be float8_e4m3fn, float16, bfloat16 or float32
weights with fewer heads -> indexer_scores: weights has shape [11, 23], but must have shape [11, 24]
weights in bf16 -> indexer_scores: weights is bfloat16, but must be float32
k_cache without scales -> indexer_scores: k_cache has shape [32, 16, 128], but must have shape [32, 16, 132]
k_cache with empty pages -> indexer_scores: k_cache has shape [32, 0, 132], but needs fewer than 2^31 pages, of 1 to 2^23 tokens
k_cache with gaps in a page -> indexer_scores: k_cache has strides [2176, 136, 1], but each of its pages must be contiguous
k_cache misaligned -> indexer_scores: k_cache has a page that is not aligned to 4 bytes, but its fp32 scales must be
seq_lens too short -> indexer_scores: seq_lens has shape [2], but must have shape [3]
cu_seqlens_q too short -> indexer_scores: cu_seqlens_q has shape [3], but must have shape [4]
max_len negative -> indexer_scores: max_len is -1, but must be from 0 to 2^29
scores narrower than max_len -> indexer_scores: scores has shape [11, 149], but must have shape [11, 150]
scores in bf16 -> indexer_scores: scores is bfloat16, but must be float32
lengths in int64 -> indexer_scores: lengths is int64, but must be int32
lengths too short -> indexer_scores: lengths has shape [10], but must have shape [11]
q in torch.float64 -> indexer_scores: q is float64, but must be float8_e4m3fn, float16, bfloat16 or float32
q with a last stride of 2 -> indexer_scores: q has strides [6144, 256, 2], but its last stride must be 1
weights in torch.float64 -> indexer_scores: weights is float64, but must be float32
weights with more dimensions -> indexer_scores: weights has shape [1, 1, 11, 24], but must have shape [11, 24]
weights with a last stride of 2 -> indexer_scores: weights has strides [48, 2], but its last stride must be 1
k_cache in torch.int16 -> indexer_scores: k_cache is int16, but must be uint8
k_cache with more dimensions -> indexer_scores: k_cache has shape [1, 1, 32, 16, 132], but must be [pages, page_size, 132]
block_tables in torch.int16 -> indexer_scores: block_tables is int16, but must be int32 or int64
block_tables with more dimensions -> indexer_scores: block_tables has shape [1, 1, 3, 10], but must be [B, max_pages]
seq_lens in torch.int16 -> indexer_scores: seq_lens is int16, but must be int32 or int64
seq_lens with more dimensions -> indexer_scores: seq_lens has shape [1, 1, 3], but must be a vector
cu_seqlens_q in torch.int16 -> indexer_scores: cu_seqlens_q is int16, but must be int32 or int64
cu_seqlens_q with more dimensions -> indexer_scores: cu_seqlens_q has shape [1, 1, 4], but must be a vector
scores in torch.float64 -> indexer_scores: scores is float64, but must be float32
scores with more dimensions -> indexer_scores: scores has shape [1, 1, 11, 150], but must have shape [11, 150]
scores with a last stride of 2 -> indexer_scores: scores has strides [300, 2], but its last stride must be 1
scores broadcast -> indexer_scores: scores has strides [0, 1], but is written, so its elements must not overlap
lengths in torch.int16 -> indexer_scores: lengths is int16, but must be int32
lengths with more dimensions -> indexer_scores: lengths has shape [1, 1, 11], but must have shape [11]
lengths broadcast -> indexer_scores: lengths has strides [0], but is written, so its elements must not overlap
"""))
