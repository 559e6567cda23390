# ruff: noqa: E501
from expecttest import Expect

PINS = {}
# fmt: off
PINS.update(mla_decode=Expect("""\
fi::mla_decode(Tensor q, Tensor kv_cache, Tensor block_tables, Tensor seq_lens, float scale, *, SymInt value_dim=512, Tensor? q_pe=None, Tensor? cu_seqlens_q=None, SymInt? max_q_len=None, Tensor? sinks=None, Tensor? k_scale=None, Tensor? v_scale=None, float? k_scale_factor=None, float? v_scale_factor=None, Tensor(a!)? lse=None, Tensor(b!)? scratch=None, Tensor(c!)? counters=None, bool batch_invariant=False, SymInt tactic=0) -> Tensor
fi::mla_decode.out(Tensor q, Tensor kv_cache, Tensor block_tables, Tensor seq_lens, float scale, *, SymInt value_dim=512, Tensor? q_pe=None, Tensor? cu_seqlens_q=None, SymInt? max_q_len=None, Tensor? sinks=None, Tensor? k_scale=None, Tensor? v_scale=None, float? k_scale_factor=None, float? v_scale_factor=None, Tensor(a!)? lse=None, Tensor(b!)? scratch=None, Tensor(c!)? counters=None, bool batch_invariant=False, SymInt tactic=0, Tensor(d!) out) -> ()

q with 129 heads -> mla_decode: q has 129 heads, but the limit is 128
q of four dimensions, packed -> mla_decode: q has shape [1, 15, 8, 256], but must be [T, Hq, D]
q split at column 260 -> mla_decode: q has head size 260, but needs a multiple of 8 from 8 to 576
q_pe with fewer heads -> mla_decode: q_pe has shape [15, 7, 64], but must have shape [15, 8, 64]
q_pe of another 16-bit type -> mla_decode: q_pe is float16, but must be bfloat16
kv_cache with a head size of 324 -> mla_decode: kv_cache has head size 324, but needs a multiple of 8 from 8 to 576
kv_cache as wide as q alone -> mla_decode: kv_cache has shape [58, 16, 256], but must have shape [58, 16, 320]
kv_cache with a head size of 584 -> mla_decode: kv_cache has head size 584, but needs a multiple of 8 from 8 to 576
kv_cache of another head size -> mla_decode: kv_cache has shape [58, 16, 576], but must have shape [58, 16, 320]
kv_cache with a dimension for heads -> mla_decode: kv_cache has shape [58, 16, 1, 320], but must be [pages, page_size, D]
kv_cache of another 16-bit type -> mla_decode: kv_cache is float16, but must be bfloat16 or float8_e4m3fn
kv_cache in e5m2 -> mla_decode: kv_cache is float8_e5m2, but must be bfloat16 or float8_e4m3fn
kv_cache with empty pages -> mla_decode: kv_cache has shape [58, 0, 320], but needs fewer than 2^31 pages, of 1 to 2^29 tokens
value_dim 0 -> mla_decode: value_dim is 0, but must be a multiple of 8 from 8 to 320
value_dim 12 -> mla_decode: value_dim is 12, but must be a multiple of 8 from 8 to 320
value_dim past the row -> mla_decode: value_dim is 328, but must be a multiple of 8 from 8 to 320
value_dim 520 -> mla_decode: value_dim is 520, but must be a multiple of 8 from 8 to 512
seq_lens too short -> mla_decode: seq_lens has shape [2], but must have shape [3]
cu_seqlens_q too short -> mla_decode: cu_seqlens_q has shape [3], but must have shape [4]
cu_seqlens_q missing -> mla_decode: max_q_len was given without cu_seqlens_q, but ragged queries need both
max_q_len missing -> mla_decode: cu_seqlens_q was given without max_q_len, but ragged queries need both
max_q_len negative -> mla_decode: max_q_len is -1, but must be 0 or more
scale infinite -> mla_decode: scale is inf, but must be finite
sinks too few -> mla_decode: sinks has shape [7], but must have shape [8]
k_scale for each head -> mla_decode: k_scale has shape [8], but must have one element
lse with too few heads -> mla_decode: lse has shape [15, 7], but must have shape [15, 8]
out on top of q -> mla_decode: out overlaps q, but must have memory of its own
out as wide as the cache -> mla_decode: out has shape [15, 8, 320], but must have shape [15, 8, 256]
q in torch.float64 -> mla_decode: q is float64, but must be float16, bfloat16 or float32
q with a last stride of 2 -> mla_decode: q has strides [4096, 512, 2], but its last stride must be 1
block_tables in torch.int16 -> mla_decode: block_tables is int16, but must be int32 or int64
block_tables with more dimensions -> mla_decode: block_tables has shape [1, 1, 3, 19], but must be [B, max_pages]
seq_lens in torch.int16 -> mla_decode: seq_lens is int16, but must be int32 or int64
seq_lens with more dimensions -> mla_decode: seq_lens has shape [1, 1, 3], but must be a vector
sinks in torch.float64 -> mla_decode: sinks is float64, but must be bfloat16 or float32
sinks with more dimensions -> mla_decode: sinks has shape [1, 1, 8], but must have shape [8]
k_scale in torch.float64 -> mla_decode: k_scale is float64, but must be float32
v_scale in torch.float64 -> mla_decode: v_scale is float64, but must be float32
lse in torch.float64 -> mla_decode: lse is float64, but must be float32
lse with more dimensions -> mla_decode: lse has shape [1, 1, 15, 8], but must have shape [15, 8]
lse broadcast -> mla_decode: lse has strides [0, 1], but is written, so its elements must not overlap
cu_seqlens_q in torch.int16 -> mla_decode: cu_seqlens_q is int16, but must be int32 or int64
cu_seqlens_q with more dimensions -> mla_decode: cu_seqlens_q has shape [1, 1, 4], but must be a vector
kv_cache in torch.float64 -> mla_decode: kv_cache is float64, but must be bfloat16 or float8_e4m3fn
kv_cache with more dimensions -> mla_decode: kv_cache has shape [1, 1, 58, 16, 320], but must be [pages, page_size, D]
kv_cache with a last stride of 2 -> mla_decode: kv_cache has strides [10240, 640, 2], but its last stride must be 1
q_pe in torch.float64 -> mla_decode: q_pe is float64, but must be bfloat16
q_pe with more dimensions -> mla_decode: q_pe has shape [1, 1, 15, 8, 64], but must be q's shape with any last size
q_pe with a last stride of 2 -> mla_decode: q_pe has strides [1024, 128, 2], but its last stride must be 1
out in torch.float64 -> mla_decode: out is float64, but must be bfloat16
out with more dimensions -> mla_decode: out has shape [1, 1, 15, 8, 256], but must have shape [15, 8, 256]
out with a last stride of 2 -> mla_decode: out has strides [4096, 512, 2], but its last stride must be 1
out broadcast -> mla_decode: out has strides [0, 256, 1], but is written, so its elements must not overlap
"""))
PINS.update(sparse_mla=Expect("""\
fi::sparse_mla(Tensor q, Tensor kv_cache, Tensor slots, float scale, *, SymInt value_dim=512, Tensor? q_pe=None, Tensor? sinks=None, Tensor? k_scale=None, Tensor? v_scale=None, float? k_scale_factor=None, float? v_scale_factor=None, Tensor(a!)? lse=None, Tensor(b!)? scratch=None, Tensor(c!)? counters=None, bool batch_invariant=False, SymInt tactic=0) -> Tensor
fi::sparse_mla.out(Tensor q, Tensor kv_cache, Tensor slots, float scale, *, SymInt value_dim=512, Tensor? q_pe=None, Tensor? sinks=None, Tensor? k_scale=None, Tensor? v_scale=None, float? k_scale_factor=None, float? v_scale_factor=None, Tensor(a!)? lse=None, Tensor(b!)? scratch=None, Tensor(c!)? counters=None, bool batch_invariant=False, SymInt tactic=0, Tensor(d!) out) -> ()

q of four dimensions -> sparse_mla: q has shape [3, 1, 8, 512], but must be [T, H, D]
q with 129 heads -> sparse_mla: q has 129 heads, but the limit is 128
q too narrow for a packed cache -> sparse_mla: q has 320 columns, q_pe's included, but a packed kv_cache needs 576
q_pe with fewer heads -> sparse_mla: q_pe has shape [3, 7, 64], but must have shape [3, 8, 64]
kv_cache packed for the indexer -> sparse_mla: kv_cache has shape [7, 64, 132], but must have shape [7, 64, 656]
kv_cache of plain bytes -> sparse_mla: kv_cache has shape [7, 64, 576], but must have shape [7, 64, 656]
kv_cache packed with a last stride of 2 -> sparse_mla: kv_cache has strides [83968, 1312, 2], but its last stride must be 1
kv_cache of another head size -> sparse_mla: kv_cache has shape [7, 64, 320], but must have shape [7, 64, 576]
kv_cache of another 16-bit type -> sparse_mla: kv_cache is float16, but must be bfloat16, float8_e4m3fn or uint8
kv_cache with empty pages -> sparse_mla: kv_cache has shape [7, 0, 656], but needs fewer than 2^31 pages, of 1 to 2^29 tokens
kv_cache with 2^31 slots -> sparse_mla: kv_cache has shape [33554432, 64, 656], but needs fewer than 2^31 slots
slots for fewer tokens -> sparse_mla: slots has shape [2, 150], but must have shape [3, 150]
slots of one dimension -> sparse_mla: slots has shape [3], but must be [T, k]
value_dim 256 with a packed cache -> sparse_mla: value_dim is 256, but a packed kv_cache needs 512
value_dim 12 -> sparse_mla: value_dim is 12, but must be a multiple of 8 from 8 to 512
scale infinite -> sparse_mla: scale is inf, but must be finite
sinks too few -> sparse_mla: sinks has shape [7], but must have shape [8]
k_scale for each head -> sparse_mla: k_scale has shape [8], but must have one element
lse with too few heads -> sparse_mla: lse has shape [3, 7], but must have shape [3, 8]
out on top of q -> sparse_mla: out overlaps q, but must have memory of its own
q in torch.float64 -> sparse_mla: q is float64, but must be float16, bfloat16 or float32
q with a last stride of 2 -> sparse_mla: q has strides [8192, 1024, 2], but its last stride must be 1
kv_cache in torch.int16 -> sparse_mla: kv_cache has head size 656, but needs a multiple of 8 from 8 to 576
kv_cache with more dimensions -> sparse_mla: kv_cache has shape [1, 1, 7, 64, 656], but must be [pages, page_size, D]
slots in torch.int16 -> sparse_mla: slots is int16, but must be int32 or int64
slots with more dimensions -> sparse_mla: slots has shape [1, 1, 3, 150], but must be [T, k]
q_pe in torch.float64 -> sparse_mla: q_pe is float64, but must be bfloat16
q_pe with more dimensions -> sparse_mla: q_pe has shape [1, 1, 3, 8, 64], but must be q's shape with any last size
q_pe with a last stride of 2 -> sparse_mla: q_pe has strides [1024, 128, 2], but its last stride must be 1
sinks in torch.float64 -> sparse_mla: sinks is float64, but must be bfloat16 or float32
sinks with more dimensions -> sparse_mla: sinks has shape [1, 1, 8], but must have shape [8]
k_scale in torch.float64 -> sparse_mla: k_scale is float64, but must be float32
v_scale in torch.float64 -> sparse_mla: v_scale is float64, but must be float32
lse in torch.float64 -> sparse_mla: lse is float64, but must be float32
lse with more dimensions -> sparse_mla: lse has shape [1, 1, 3, 8], but must have shape [3, 8]
lse broadcast -> sparse_mla: lse has strides [0, 1], but is written, so its elements must not overlap
out in torch.float64 -> sparse_mla: out is float64, but must be bfloat16
out with more dimensions -> sparse_mla: out has shape [1, 1, 3, 8, 512], but must have shape [3, 8, 512]
out with a last stride of 2 -> sparse_mla: out has strides [8192, 1024, 2], but its last stride must be 1
out broadcast -> sparse_mla: out has strides [0, 512, 1], but is written, so its elements must not overlap
"""))
