# ruff: noqa: E501
"""The schemas and error messages that users see. `EXPECTTEST_ACCEPT=1` rewrites them after a change."""

from calls import Call
from cases import PAGED_DECODE, every_case
from expecttest import Expect
from refusals import bad_arguments, bad_workspaces, refusal


def messages(case, calls):
    return [f"{label} -> {refusal(case.in_place, keywords)}" for label, keywords in calls.items()]


@every_case
def test_schemas_and_messages(case):
    schemas = [str(overload._schema) for _, overload in sorted(case.overloads.items())]
    calls = bad_arguments(Call(case, case.values("full"), "cpu"))
    PINS[case.name].assert_expected("\n".join([*schemas, "", *messages(case, calls), ""]))


def test_workspace_messages():
    calls = bad_workspaces(Call(PAGED_DECODE, PAGED_DECODE.values("bare"), "cpu"))
    WORKSPACE.assert_expected("\n".join([*messages(PAGED_DECODE, calls), ""]))


WORKSPACE = Expect("""\
scratch missing -> paged_decode: counters was given without scratch, but a workspace needs both
scratch too small -> paged_decode: scratch has 4095 bytes, but must have at least 4096 on this device; torch_fi_ops.Workspace has the right size
scratch not contiguous -> paged_decode: scratch has strides [0], but is written, so its elements must not overlap
scratch misaligned -> paged_decode: scratch starts 1 bytes past a multiple of 16, but must be aligned to 16
scratch in fp32 -> paged_decode: scratch is float32, but must be uint8
counters missing -> paged_decode: scratch was given without counters, but a workspace needs both
counters too few -> paged_decode: counters has 508 bytes, but must have at least 512 on this device; torch_fi_ops.Workspace has the right size
counters too few bytes -> paged_decode: counters has 511 bytes, but must have at least 512 on this device; torch_fi_ops.Workspace has the right size
counters not contiguous -> paged_decode: counters has strides [2], but must be contiguous
counters misaligned -> paged_decode: counters starts 1 bytes past a multiple of 16, but must be aligned to 16
counters in fp32 -> paged_decode: counters is float32, but must be int32 or uint8
counters inside scratch -> paged_decode: counters overlaps scratch, but must have memory of its own
""")

PINS = {}
PINS["paged_decode"] = Expect("""\
fi::paged_decode(Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_tables, Tensor seq_lens, *, float? scale=None, SymInt window_left=-1, float softcap=0., Tensor? sinks=None, Tensor? k_scale=None, Tensor? v_scale=None, Tensor? kv_starts=None, Tensor(a!)? lse=None, Tensor(b!)? scratch=None, Tensor(c!)? counters=None) -> Tensor
fi::paged_decode.out(Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_tables, Tensor seq_lens, *, float? scale=None, SymInt window_left=-1, float softcap=0., Tensor? sinks=None, Tensor? k_scale=None, Tensor? v_scale=None, Tensor? kv_starts=None, Tensor(a!)? lse=None, Tensor(b!)? scratch=None, Tensor(c!)? counters=None, Tensor(d!) out) -> ()

q with heads in no groups -> paged_decode: q has 7 heads, but needs a multiple of k_cache's 2
q with more dimensions -> paged_decode: q has shape [1, 1, 3, 3, 8, 64], but must be [B, Hq, D] or [B, q_len, Hq, D]
k_cache with a head size of 12 -> paged_decode: k_cache has head size 12, but needs a multiple of 8 from 8 to 256
k_cache with a head size of 264 -> paged_decode: k_cache has head size 264, but needs a multiple of 8 from 8 to 256
k_cache of another head size -> paged_decode: k_cache has shape [58, 16, 2, 32], but must have shape [58, 16, 2, 64]
k_cache of another 16-bit type -> paged_decode: k_cache is float16, but must be bfloat16 or float8_e4m3fn
k_cache in e5m2 -> paged_decode: k_cache is float8_e5m2, but must be bfloat16 or float8_e4m3fn
k_cache with empty pages -> paged_decode: k_cache has shape [58, 0, 2, 64], but needs fewer than 2^31 pages, of 1 to 2^29 tokens
k_cache with no heads -> paged_decode: q has 8 heads, but needs a multiple of k_cache's 0
v_cache with fewer pages -> paged_decode: v_cache has shape [57, 16, 2, 48], but must have shape [58, 16, 2, 48]
v_cache with smaller pages -> paged_decode: v_cache has shape [58, 15, 2, 48], but must have shape [58, 16, 2, 48]
v_cache with fewer heads -> paged_decode: v_cache has shape [58, 16, 1, 48], but must have shape [58, 16, 2, 48]
v_cache with a head size of 12 -> paged_decode: v_cache has head size 12, but needs a multiple of 8 from 8 to 256
v_cache with a head size of 264 -> paged_decode: v_cache has head size 264, but needs a multiple of 8 from 8 to 256
v_cache alone in FP8 -> paged_decode: v_cache is float8_e4m3fn, but must be bfloat16
seq_lens too short -> paged_decode: seq_lens has shape [2], but must have shape [3]
kv_starts too short -> paged_decode: kv_starts has shape [2], but must have shape [3]
sinks for each KV head -> paged_decode: sinks has shape [2], but must have shape [8]
sinks of another 16-bit type -> paged_decode: sinks is float16, but must be bfloat16 or float32
k_scale for each query head -> paged_decode: k_scale has shape [8], but must have one element or shape [2]
v_scale empty -> paged_decode: v_scale has shape [0], but must have one element or shape [2]
scale NaN -> paged_decode: scale is nan, but must be finite
softcap negative -> paged_decode: softcap is -1, but must be finite and positive, or 0 for none
softcap NaN -> paged_decode: softcap is nan, but must be finite and positive, or 0 for none
window_left below -1 -> paged_decode: window_left is -2, but must be 0 or more, or -1 for no window
lse with too few heads -> paged_decode: lse has shape [3, 3, 7], but must have shape [3, 3, 8]
lse in q's dtype -> paged_decode: lse is bfloat16, but must be float32
out with too few rows -> paged_decode: out has shape [2, 3, 8, 48], but must have shape [3, 3, 8, 48]
out on top of q -> paged_decode: out overlaps q, but must have memory of its own
out with K's head size -> paged_decode: out has shape [3, 3, 8, 64], but must have shape [3, 3, 8, 48]
out of another 16-bit type -> paged_decode: out is float16, but must be bfloat16
block_tables with too few rows -> paged_decode: block_tables has shape [2, 19], but must have shape [3, 19]
q in torch.float64 -> paged_decode: q is float64, but must be float16, bfloat16 or float32
q with a last stride of 2 -> paged_decode: q has strides [3072, 1024, 128, 2], but its last stride must be 1
k_cache in torch.float64 -> paged_decode: k_cache is float64, but must be bfloat16 or float8_e4m3fn
k_cache with more dimensions -> paged_decode: k_cache has shape [1, 1, 58, 16, 2, 64], but must be [pages, page_size, Hkv, D]
k_cache with a last stride of 2 -> paged_decode: k_cache has strides [4096, 256, 128, 2], but its last stride must be 1
v_cache in torch.float64 -> paged_decode: v_cache is float64, but must be bfloat16
v_cache with more dimensions -> paged_decode: v_cache has shape [1, 1, 58, 16, 2, 48], but must be [pages, page_size, Hkv, D]
v_cache with a last stride of 2 -> paged_decode: v_cache has strides [3072, 192, 96, 2], but its last stride must be 1
block_tables in torch.int16 -> paged_decode: block_tables is int16, but must be int32 or int64
block_tables with more dimensions -> paged_decode: block_tables has shape [1, 1, 3, 19], but must be [B, max_pages]
seq_lens in torch.int16 -> paged_decode: seq_lens is int16, but must be int32 or int64
seq_lens with more dimensions -> paged_decode: seq_lens has shape [1, 1, 3], but must be a vector
sinks in torch.float64 -> paged_decode: sinks is float64, but must be bfloat16 or float32
sinks with more dimensions -> paged_decode: sinks has shape [1, 1, 8], but must have shape [8]
k_scale in torch.float64 -> paged_decode: k_scale is float64, but must be float32
k_scale with more dimensions -> paged_decode: k_scale has shape [1, 1, 2], but must have one element or shape [2]
v_scale in torch.float64 -> paged_decode: v_scale is float64, but must be float32
kv_starts in torch.int16 -> paged_decode: kv_starts is int16, but must be int32 or int64
kv_starts with more dimensions -> paged_decode: kv_starts has shape [1, 1, 3], but must be a vector
lse in torch.float64 -> paged_decode: lse is float64, but must be float32
lse with more dimensions -> paged_decode: lse has shape [1, 1, 3, 3, 8], but must have shape [3, 3, 8]
lse broadcast -> paged_decode: lse has strides [0, 8, 1], but is written, so its elements must not overlap
out in torch.float64 -> paged_decode: out is float64, but must be bfloat16
out with more dimensions -> paged_decode: out has shape [1, 1, 3, 3, 8, 48], but must have shape [3, 3, 8, 48]
out with a last stride of 2 -> paged_decode: out has strides [2304, 768, 96, 2], but its last stride must be 1
out broadcast -> paged_decode: out has strides [0, 384, 48, 1], but is written, so its elements must not overlap
""")
PINS["paged_prefill"] = Expect("""\
fi::paged_prefill(Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_tables, Tensor seq_lens, Tensor cu_seqlens_q, SymInt max_q_len, *, bool causal=True, float? scale=None, SymInt window_left=-1, float softcap=0., Tensor? sinks=None, Tensor? k_scale=None, Tensor? v_scale=None, Tensor? kv_starts=None, Tensor(a!)? lse=None, Tensor(b!)? scratch=None, Tensor(c!)? counters=None) -> Tensor
fi::paged_prefill.out(Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_tables, Tensor seq_lens, Tensor cu_seqlens_q, SymInt max_q_len, *, bool causal=True, float? scale=None, SymInt window_left=-1, float softcap=0., Tensor? sinks=None, Tensor? k_scale=None, Tensor? v_scale=None, Tensor? kv_starts=None, Tensor(a!)? lse=None, Tensor(b!)? scratch=None, Tensor(c!)? counters=None, Tensor(d!) out) -> ()

q with heads in no groups -> paged_prefill: q has 7 heads, but needs a multiple of k_cache's 2
q with more dimensions -> paged_prefill: q has shape [1, 1, 15, 8, 64], but must be [T, Hq, D]
k_cache with a head size of 12 -> paged_prefill: k_cache has head size 12, but needs a multiple of 8 from 8 to 256
k_cache with a head size of 264 -> paged_prefill: k_cache has head size 264, but needs a multiple of 8 from 8 to 256
k_cache of another head size -> paged_prefill: k_cache has shape [58, 16, 2, 32], but must have shape [58, 16, 2, 64]
k_cache of another 16-bit type -> paged_prefill: k_cache is float16, but must be bfloat16 or float8_e4m3fn
k_cache in e5m2 -> paged_prefill: k_cache is float8_e5m2, but must be bfloat16 or float8_e4m3fn
k_cache with empty pages -> paged_prefill: k_cache has shape [58, 0, 2, 64], but needs fewer than 2^31 pages, of 1 to 2^29 tokens
k_cache with no heads -> paged_prefill: q has 8 heads, but needs a multiple of k_cache's 0
v_cache with fewer pages -> paged_prefill: v_cache has shape [57, 16, 2, 48], but must have shape [58, 16, 2, 48]
v_cache with smaller pages -> paged_prefill: v_cache has shape [58, 15, 2, 48], but must have shape [58, 16, 2, 48]
v_cache with fewer heads -> paged_prefill: v_cache has shape [58, 16, 1, 48], but must have shape [58, 16, 2, 48]
v_cache with a head size of 12 -> paged_prefill: v_cache has head size 12, but needs a multiple of 8 from 8 to 256
v_cache with a head size of 264 -> paged_prefill: v_cache has head size 264, but needs a multiple of 8 from 8 to 256
v_cache alone in FP8 -> paged_prefill: v_cache is float8_e4m3fn, but must be bfloat16
seq_lens too short -> paged_prefill: seq_lens has shape [2], but must have shape [3]
kv_starts too short -> paged_prefill: kv_starts has shape [2], but must have shape [3]
sinks for each KV head -> paged_prefill: sinks has shape [2], but must have shape [8]
sinks of another 16-bit type -> paged_prefill: sinks is float16, but must be bfloat16 or float32
k_scale for each query head -> paged_prefill: k_scale has shape [8], but must have one element or shape [2]
v_scale empty -> paged_prefill: v_scale has shape [0], but must have one element or shape [2]
scale NaN -> paged_prefill: scale is nan, but must be finite
softcap negative -> paged_prefill: softcap is -1, but must be finite and positive, or 0 for none
softcap NaN -> paged_prefill: softcap is nan, but must be finite and positive, or 0 for none
window_left below -1 -> paged_prefill: window_left is -2, but must be 0 or more, or -1 for no window
lse with too few heads -> paged_prefill: lse has shape [15, 7], but must have shape [15, 8]
lse in q's dtype -> paged_prefill: lse is bfloat16, but must be float32
out with too few rows -> paged_prefill: out has shape [14, 8, 48], but must have shape [15, 8, 48]
out on top of q -> paged_prefill: out overlaps q, but must have memory of its own
out with K's head size -> paged_prefill: out has shape [15, 8, 64], but must have shape [15, 8, 48]
out of another 16-bit type -> paged_prefill: out is float16, but must be bfloat16
cu_seqlens_q too short -> paged_prefill: cu_seqlens_q has shape [3], but must have shape [4]
max_q_len negative -> paged_prefill: max_q_len is -1, but must be 0 or more
q in torch.float64 -> paged_prefill: q is float64, but must be float16, bfloat16 or float32
q with a last stride of 2 -> paged_prefill: q has strides [1024, 128, 2], but its last stride must be 1
k_cache in torch.float64 -> paged_prefill: k_cache is float64, but must be bfloat16 or float8_e4m3fn
k_cache with more dimensions -> paged_prefill: k_cache has shape [1, 1, 58, 16, 2, 64], but must be [pages, page_size, Hkv, D]
k_cache with a last stride of 2 -> paged_prefill: k_cache has strides [4096, 256, 128, 2], but its last stride must be 1
v_cache in torch.float64 -> paged_prefill: v_cache is float64, but must be bfloat16
v_cache with more dimensions -> paged_prefill: v_cache has shape [1, 1, 58, 16, 2, 48], but must be [pages, page_size, Hkv, D]
v_cache with a last stride of 2 -> paged_prefill: v_cache has strides [3072, 192, 96, 2], but its last stride must be 1
block_tables in torch.int16 -> paged_prefill: block_tables is int16, but must be int32 or int64
block_tables with more dimensions -> paged_prefill: block_tables has shape [1, 1, 3, 19], but must be [B, max_pages]
seq_lens in torch.int16 -> paged_prefill: seq_lens is int16, but must be int32 or int64
seq_lens with more dimensions -> paged_prefill: seq_lens has shape [1, 1, 3], but must be a vector
sinks in torch.float64 -> paged_prefill: sinks is float64, but must be bfloat16 or float32
sinks with more dimensions -> paged_prefill: sinks has shape [1, 1, 8], but must have shape [8]
k_scale in torch.float64 -> paged_prefill: k_scale is float64, but must be float32
k_scale with more dimensions -> paged_prefill: k_scale has shape [1, 1, 2], but must have one element or shape [2]
v_scale in torch.float64 -> paged_prefill: v_scale is float64, but must be float32
kv_starts in torch.int16 -> paged_prefill: kv_starts is int16, but must be int32 or int64
kv_starts with more dimensions -> paged_prefill: kv_starts has shape [1, 1, 3], but must be a vector
lse in torch.float64 -> paged_prefill: lse is float64, but must be float32
lse with more dimensions -> paged_prefill: lse has shape [1, 1, 15, 8], but must have shape [15, 8]
lse broadcast -> paged_prefill: lse has strides [0, 1], but is written, so its elements must not overlap
cu_seqlens_q in torch.int16 -> paged_prefill: cu_seqlens_q is int16, but must be int32 or int64
cu_seqlens_q with more dimensions -> paged_prefill: cu_seqlens_q has shape [1, 1, 4], but must be a vector
out in torch.float64 -> paged_prefill: out is float64, but must be bfloat16
out with more dimensions -> paged_prefill: out has shape [1, 1, 15, 8, 48], but must have shape [15, 8, 48]
out with a last stride of 2 -> paged_prefill: out has strides [768, 96, 2], but its last stride must be 1
out broadcast -> paged_prefill: out has strides [0, 48, 1], but is written, so its elements must not overlap
""")
PINS["append_cache"] = Expect("""\
fi::append_cache(Tensor x, Tensor(a!) cache, Tensor slots, *, Tensor? scale=None) -> ()

cache with fewer heads -> append_cache: cache has shape [3, 16, 1, 64], but must have shape [3, 16, 2, 64]
cache with narrower heads -> append_cache: cache has shape [3, 16, 2, 56], but must have shape [3, 16, 2, 64]
cache of another 16-bit type -> append_cache: cache is float16, but must be bfloat16 or float8_e4m3fn
cache in e5m2 -> append_cache: cache is float8_e5m2, but must be bfloat16 or float8_e4m3fn
slots for more rows than there are -> append_cache: slots has 10 entries, but x has only 9 rows
scale of three elements -> append_cache: scale has shape [3], but must have one element or shape [2]
x in torch.float64 -> append_cache: x is float64, but must be float16, bfloat16 or float32
x with a last stride of 2 -> append_cache: x has strides [256, 128, 2], but its last stride must be 1
cache in torch.float64 -> append_cache: cache is float64, but must be bfloat16 or float8_e4m3fn
cache with more dimensions -> append_cache: cache has shape [1, 1, 3, 16, 2, 64], but must have shape [1, 1, 2, 64]
cache with a last stride of 2 -> append_cache: cache has strides [4096, 256, 128, 2], but its last stride must be 1
cache broadcast -> append_cache: cache has strides [0, 128, 64, 1], but is written, so its elements must not overlap
slots in torch.int16 -> append_cache: slots is int16, but must be int32 or int64
slots with more dimensions -> append_cache: slots has shape [1, 1, 7], but must be a vector
scale in torch.float64 -> append_cache: scale is float64, but must be float32
scale with more dimensions -> append_cache: scale has shape [1, 1, 2], but must have one element or shape [2]
""")
PINS["append_kv"] = Expect("""\
fi::append_kv(Tensor k, Tensor v, Tensor(a!) kv_cache, Tensor slots, *, Tensor(b!)? v_cache=None, Tensor? k_scale=None, Tensor? v_scale=None) -> ()

k with more dimensions -> append_kv: k has shape [1, 9, 2, 64], but must be [T, Hkv, D]
v with fewer rows -> append_kv: v has shape [8, 2, 48], but must have shape [9, 2, 48]
v with fewer heads -> append_kv: v has shape [9, 1, 48], but must have shape [9, 2, 48]
v of another 16-bit type -> append_kv: v is float16, but must be bfloat16
kv_cache with narrower heads -> append_kv: kv_cache has shape [3, 16, 2, 56], but must have shape [3, 16, 2, 64]
kv_cache of K alone with no v_cache -> append_kv: kv_cache has shape [3, 16, 2, 64], but must be [pages, 2, page_size, Hkv, D] without v_cache
kv_cache in three parts -> append_kv: kv_cache has shape [3, 3, 16, 2, 64], but must be [pages, 2, page_size, Hkv, D] without v_cache
v narrower than the pool it shares with k -> append_kv: v has shape [9, 2, 48], but must have shape [9, 2, 64]
v_cache on top of kv_cache -> append_kv: v_cache overlaps kv_cache, but must have memory of its own
v_cache alone in FP8 -> append_kv: v_cache is float8_e4m3fn, but must be bfloat16
v_cache with fewer pages -> append_kv: v_cache has shape [2, 16, 2, 48], but must have shape [3, 16, 2, 48]
v_cache with smaller pages -> append_kv: v_cache has shape [3, 15, 2, 48], but must have shape [3, 16, 2, 48]
v_cache with narrower heads -> append_kv: v_cache has shape [3, 16, 2, 40], but must have shape [3, 16, 2, 48]
slots for more rows than there are -> append_kv: slots has 10 entries, but k has only 9 rows
k_scale of three elements -> append_kv: k_scale has shape [3], but must have one element or shape [2]
v_scale empty -> append_kv: v_scale has shape [0], but must have one element or shape [2]
k in torch.float64 -> append_kv: k is float64, but must be float16, bfloat16 or float32
k with a last stride of 2 -> append_kv: k has strides [256, 128, 2], but its last stride must be 1
v in torch.float64 -> append_kv: v is float64, but must be bfloat16
v with more dimensions -> append_kv: v has shape [1, 1, 9, 2, 48], but must be [T, Hkv, Dv]
v with a last stride of 2 -> append_kv: v has strides [192, 96, 2], but its last stride must be 1
kv_cache in torch.float64 -> append_kv: kv_cache is float64, but must be bfloat16 or float8_e4m3fn
kv_cache with more dimensions -> append_kv: kv_cache has shape [1, 1, 3, 16, 2, 64], but must be [pages, page_size, Hkv, D] when v_cache is given
kv_cache with a last stride of 2 -> append_kv: kv_cache has strides [4096, 256, 128, 2], but its last stride must be 1
kv_cache broadcast -> append_kv: kv_cache has strides [0, 128, 64, 1], but is written, so its elements must not overlap
slots in torch.int16 -> append_kv: slots is int16, but must be int32 or int64
slots with more dimensions -> append_kv: slots has shape [1, 1, 7], but must be a vector
v_cache in torch.float64 -> append_kv: v_cache is float64, but must be bfloat16
v_cache with more dimensions -> append_kv: v_cache has shape [1, 1, 3, 16, 2, 48], but must have shape [3, 16, 2, 48]
v_cache with a last stride of 2 -> append_kv: v_cache has strides [3072, 192, 96, 2], but its last stride must be 1
v_cache broadcast -> append_kv: v_cache has strides [0, 96, 48, 1], but is written, so its elements must not overlap
k_scale in torch.float64 -> append_kv: k_scale is float64, but must be float32
k_scale with more dimensions -> append_kv: k_scale has shape [1, 1, 2], but must have one element or shape [2]
v_scale in torch.float64 -> append_kv: v_scale is float64, but must be float32
""")
PINS["rmsnorm"] = Expect("""\
fi::rmsnorm(Tensor x, Tensor weight, float eps=9.9999999999999995e-07, *, float weight_bias=0.) -> Tensor
fi::rmsnorm.out(Tensor x, Tensor weight, float eps=9.9999999999999995e-07, *, float weight_bias=0., Tensor(a!) out) -> ()

x a scalar -> rmsnorm: x has shape [], but must be [..., hidden]
weight too short -> rmsnorm: weight has shape [319], but must have shape [320]
weight of another 16-bit type -> rmsnorm: weight is float16, but must be bfloat16 or float32
eps negative -> rmsnorm: eps is -1e-06, but must be finite and not negative
eps NaN -> rmsnorm: eps is nan, but must be finite and not negative
out with too few rows -> rmsnorm: out has shape [2, 4, 320], but must have shape [3, 4, 320]
out one row into x -> rmsnorm: out overlaps x, but must have memory of its own
out in fp32 -> rmsnorm: out is float32, but must be bfloat16
x in torch.float64 -> rmsnorm: x is float64, but must be float16, bfloat16 or float32
x with a last stride of 2 -> rmsnorm: x has strides [2560, 640, 2], but its last stride must be 1
weight in torch.float64 -> rmsnorm: weight is float64, but must be bfloat16 or float32
weight with more dimensions -> rmsnorm: weight has shape [1, 1, 320], but must have shape [320]
out in torch.float64 -> rmsnorm: out is float64, but must be bfloat16
out with more dimensions -> rmsnorm: out has shape [1, 1, 3, 4, 320], but must have shape [3, 4, 320]
out with a last stride of 2 -> rmsnorm: out has strides [2560, 640, 2], but its last stride must be 1
out broadcast -> rmsnorm: out has strides [0, 320, 1], but is written, so its elements must not overlap
""")
PINS["topk_softmax"] = Expect("""\
fi::topk_softmax(Tensor logits, SymInt k, *, bool renormalize=True, float scale=1., Tensor? bias=None, SymInt groups=1, SymInt top_groups=1, Tensor? padding=None) -> (Tensor, Tensor)
fi::topk_softmax.out(Tensor logits, SymInt k, *, bool renormalize=True, float scale=1., Tensor? bias=None, SymInt groups=1, SymInt top_groups=1, Tensor? padding=None, Tensor(a!) weights, Tensor(b!) ids) -> ()

logits a scalar -> topk_softmax: logits has shape [], but must be [..., experts]
logits with no experts -> topk_softmax: logits has 0 experts, but must have from 1 to 1024
logits with too many experts -> topk_softmax: logits has 1025 experts, but must have from 1 to 1024
logits whose rows do not merge -> topk_softmax: logits has shape [2, 3, 96] and strides [384, 96, 1], but its leading dimensions must merge into one
k zero -> topk_softmax: k is 0, but must be from 1 to 32
k past the limit -> topk_softmax: k is 33, but must be from 1 to 32
k past the experts -> topk_softmax: k is 6, but must be at most the 4 experts
k past the top groups -> topk_softmax: k is 6, but must be at most the 4 experts in the top groups
groups zero -> topk_softmax: groups is 0, but must be from 1 to 32
groups past the limit -> topk_softmax: groups is 48, but must be from 1 to 32
groups unequal -> topk_softmax: groups is 7, but must divide the 96 experts
top_groups zero -> topk_softmax: top_groups is 0, but must be from 1 to 8
top_groups past the groups -> topk_softmax: top_groups is 9, but must be from 1 to 8
scale infinite -> topk_softmax: scale is inf, but must be finite
bias too short -> topk_softmax: bias has shape [95], but must have shape [96]
padding too short -> topk_softmax: padding has shape [2], but must have shape [3]
weights too narrow -> topk_softmax: weights has shape [3, 5], but must have shape [3, 6]
weights in bf16 -> topk_softmax: weights is bfloat16, but must be float32
ids in int64 -> topk_softmax: ids is int64, but must be int32
ids on top of weights -> topk_softmax: ids overlaps weights, but must have memory of its own
logits in torch.float64 -> topk_softmax: logits is float64, but must be float16, bfloat16 or float32
logits with a last stride of 2 -> topk_softmax: logits has strides [192, 2], but its last stride must be 1
bias in torch.float64 -> topk_softmax: bias is float64, but must be float16, bfloat16 or float32
bias with more dimensions -> topk_softmax: bias has shape [1, 1, 96], but must have shape [96]
padding in torch.int16 -> topk_softmax: padding is int16, but must be bool
padding with more dimensions -> topk_softmax: padding has shape [1, 1, 3], but must have shape [3]
weights in torch.float64 -> topk_softmax: weights is float64, but must be float32
weights with more dimensions -> topk_softmax: weights has shape [1, 1, 3, 6], but must have shape [3, 6]
weights with a last stride of 2 -> topk_softmax: weights has strides [12, 2], but its last stride must be 1
weights broadcast -> topk_softmax: weights has strides [0, 1], but is written, so its elements must not overlap
ids in torch.int16 -> topk_softmax: ids is int16, but must be int32
ids with more dimensions -> topk_softmax: ids has shape [1, 1, 3, 6], but must have shape [3, 6]
ids broadcast -> topk_softmax: ids has strides [0, 1], but is written, so its elements must not overlap
""")
PINS["topk_sigmoid"] = Expect("""\
fi::topk_sigmoid(Tensor logits, SymInt k, *, bool renormalize=True, float scale=1., Tensor? bias=None, SymInt groups=1, SymInt top_groups=1, Tensor? padding=None) -> (Tensor, Tensor)
fi::topk_sigmoid.out(Tensor logits, SymInt k, *, bool renormalize=True, float scale=1., Tensor? bias=None, SymInt groups=1, SymInt top_groups=1, Tensor? padding=None, Tensor(a!) weights, Tensor(b!) ids) -> ()

logits a scalar -> topk_sigmoid: logits has shape [], but must be [..., experts]
logits with no experts -> topk_sigmoid: logits has 0 experts, but must have from 1 to 1024
logits with too many experts -> topk_sigmoid: logits has 1025 experts, but must have from 1 to 1024
logits whose rows do not merge -> topk_sigmoid: logits has shape [2, 3, 96] and strides [384, 96, 1], but its leading dimensions must merge into one
k zero -> topk_sigmoid: k is 0, but must be from 1 to 32
k past the limit -> topk_sigmoid: k is 33, but must be from 1 to 32
k past the experts -> topk_sigmoid: k is 6, but must be at most the 4 experts
k past the top groups -> topk_sigmoid: k is 6, but must be at most the 4 experts in the top groups
groups zero -> topk_sigmoid: groups is 0, but must be from 1 to 32
groups past the limit -> topk_sigmoid: groups is 48, but must be from 1 to 32
groups unequal -> topk_sigmoid: groups is 7, but must divide the 96 experts
top_groups zero -> topk_sigmoid: top_groups is 0, but must be from 1 to 8
top_groups past the groups -> topk_sigmoid: top_groups is 9, but must be from 1 to 8
scale infinite -> topk_sigmoid: scale is inf, but must be finite
bias too short -> topk_sigmoid: bias has shape [95], but must have shape [96]
padding too short -> topk_sigmoid: padding has shape [2], but must have shape [3]
weights too narrow -> topk_sigmoid: weights has shape [3, 5], but must have shape [3, 6]
weights in bf16 -> topk_sigmoid: weights is bfloat16, but must be float32
ids in int64 -> topk_sigmoid: ids is int64, but must be int32
ids on top of weights -> topk_sigmoid: ids overlaps weights, but must have memory of its own
logits in torch.float64 -> topk_sigmoid: logits is float64, but must be float16, bfloat16 or float32
logits with a last stride of 2 -> topk_sigmoid: logits has strides [192, 2], but its last stride must be 1
bias in torch.float64 -> topk_sigmoid: bias is float64, but must be float16, bfloat16 or float32
bias with more dimensions -> topk_sigmoid: bias has shape [1, 1, 96], but must have shape [96]
padding in torch.int16 -> topk_sigmoid: padding is int16, but must be bool
padding with more dimensions -> topk_sigmoid: padding has shape [1, 1, 3], but must have shape [3]
weights in torch.float64 -> topk_sigmoid: weights is float64, but must be float32
weights with more dimensions -> topk_sigmoid: weights has shape [1, 1, 3, 6], but must have shape [3, 6]
weights with a last stride of 2 -> topk_sigmoid: weights has strides [12, 2], but its last stride must be 1
weights broadcast -> topk_sigmoid: weights has strides [0, 1], but is written, so its elements must not overlap
ids in torch.int16 -> topk_sigmoid: ids is int16, but must be int32
ids with more dimensions -> topk_sigmoid: ids has shape [1, 1, 3, 6], but must have shape [3, 6]
ids broadcast -> topk_sigmoid: ids has strides [0, 1], but is written, so its elements must not overlap
""")
PINS["topk"] = Expect("""\
fi::topk(Tensor x, SymInt k, *, bool sorted=True, Tensor? lengths=None) -> (Tensor, Tensor)
fi::topk.out(Tensor x, SymInt k, *, bool sorted=True, Tensor? lengths=None, Tensor(a!) values, Tensor(b!) ids) -> ()

x a scalar -> topk: x has shape [], but must be [..., columns]
x with too many columns -> topk: x has 1048577 columns, but must have at most 1048576
x whose rows do not merge -> topk: x has shape [2, 3, 1500] and strides [6000, 1500, 1], but its leading dimensions must merge into one
k negative -> topk: k is -1, but must be from 0 to 4096
k past the limit -> topk: k is 4097, but must be from 0 to 4096
lengths too short -> topk: lengths has shape [2], but must have shape [3]
values too narrow -> topk: values has shape [3, 39], but must have shape [3, 40]
values in fp32 -> topk: values is float32, but must be bfloat16
values on top of x -> topk: values overlaps x, but must have memory of its own
ids in int64 -> topk: ids is int64, but must be int32
ids with too few rows -> topk: ids has shape [2, 40], but must have shape [3, 40]
x in torch.float64 -> topk: x is float64, but must be float16, bfloat16 or float32
x with a last stride of 2 -> topk: x has strides [3000, 2], but its last stride must be 1
lengths in torch.int16 -> topk: lengths is int16, but must be int32 or int64
lengths with more dimensions -> topk: lengths has shape [1, 1, 3], but must have shape [3]
values in torch.float64 -> topk: values is float64, but must be bfloat16
values with more dimensions -> topk: values has shape [1, 1, 3, 40], but must have shape [3, 40]
values with a last stride of 2 -> topk: values has strides [80, 2], but its last stride must be 1
values broadcast -> topk: values has strides [0, 1], but is written, so its elements must not overlap
ids in torch.int16 -> topk: ids is int16, but must be int32
ids with more dimensions -> topk: ids has shape [1, 1, 3, 40], but must have shape [3, 40]
ids broadcast -> topk: ids has strides [0, 1], but is written, so its elements must not overlap
""")
