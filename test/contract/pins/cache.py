# ruff: noqa: E501
from expecttest import Expect

PINS = {}
# fmt: off
PINS.update(append_cache=Expect("""\
fi::append_cache(Tensor x, Tensor(a!) cache, Tensor slots, *, Tensor? x_pe=None, Tensor? scale=None, float? scale_factor=None) -> ()

cache with fewer heads -> append_cache: cache has shape [3, 16, 1, 80], but must have shape [3, 16, 2, 80]
cache with narrower heads -> append_cache: cache has shape [3, 16, 2, 72], but must have shape [3, 16, 2, 80]
cache as wide as x alone -> append_cache: cache has shape [3, 16, 2, 64], but must have shape [3, 16, 2, 80]
x_pe with fewer rows -> append_cache: x_pe has shape [8, 2, 16], but must have shape [9, 2, 16]
x_pe of another 16-bit type -> append_cache: x_pe is float16, but must be bfloat16
x a vector beside x_pe -> append_cache: x has shape [9], but must be [T, ..., D] when x_pe is given
scale_factor 0 -> append_cache: scale_factor is 0, but must be finite and not 0 in fp32
cache of another 16-bit type -> append_cache: cache is float16, but must be bfloat16 or float8_e4m3fn
cache in e5m2 -> append_cache: cache is float8_e5m2, but must be bfloat16 or float8_e4m3fn
slots for more rows than there are -> append_cache: slots has 10 entries, but x has only 9 rows
scale of three elements -> append_cache: scale has shape [3], but must have one element or shape [2]
x in torch.float64 -> append_cache: x is float64, but must be float16, bfloat16 or float32
x with a last stride of 2 -> append_cache: x has strides [256, 128, 2], but its last stride must be 1
cache in torch.float64 -> append_cache: cache is float64, but must be bfloat16 or float8_e4m3fn
cache with more dimensions -> append_cache: cache has shape [1, 1, 3, 16, 2, 80], but must have shape [1, 1, 2, 80]
cache with a last stride of 2 -> append_cache: cache has strides [5120, 320, 160, 2], but its last stride must be 1
cache broadcast -> append_cache: cache has strides [0, 160, 80, 1], but is written, so its elements must not overlap
slots in torch.int16 -> append_cache: slots is int16, but must be int32 or int64
slots with more dimensions -> append_cache: slots has shape [1, 1, 7], but must be a vector
x_pe in torch.float64 -> append_cache: x_pe is float64, but must be bfloat16
x_pe with more dimensions -> append_cache: x_pe has shape [1, 1, 9, 2, 16], but must be x's shape with any last size
x_pe with a last stride of 2 -> append_cache: x_pe has strides [64, 32, 2], but its last stride must be 1
scale in torch.float64 -> append_cache: scale is float64, but must be float32
scale with more dimensions -> append_cache: scale has shape [1, 1, 2], but must have one element or shape [2]
"""))
PINS.update(append_kv=Expect("""\
fi::append_kv(Tensor k, Tensor v, Tensor(a!) kv_cache, Tensor slots, *, Tensor(b!)? v_cache=None, Tensor? k_scale=None, Tensor? v_scale=None, float? k_scale_factor=None, float? v_scale_factor=None) -> ()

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
k_scale_factor infinite -> append_kv: k_scale_factor is inf, but must be finite and not 0 in fp32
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
"""))
PINS.update(rope_append_kv=Expect("""\
fi::rope_append_kv(Tensor q, Tensor k, Tensor v, Tensor(a!) kv_cache, Tensor slots, Tensor? positions, Tensor cos_sin, *, Tensor? sin=None, Tensor(b!)? v_cache=None, bool interleaved=False, Tensor? q_norm=None, Tensor? k_norm=None, float eps=9.9999999999999995e-07, Tensor? k_scale=None, Tensor? v_scale=None, float? k_scale_factor=None, float? v_scale_factor=None) -> Tensor
fi::rope_append_kv.out(Tensor q, Tensor k, Tensor v, Tensor(a!) kv_cache, Tensor slots, Tensor? positions, Tensor cos_sin, *, Tensor? sin=None, Tensor(b!)? v_cache=None, bool interleaved=False, Tensor? q_norm=None, Tensor? k_norm=None, float eps=9.9999999999999995e-07, Tensor? k_scale=None, Tensor? v_scale=None, float? k_scale_factor=None, float? v_scale_factor=None, Tensor(c!) out) -> ()

k with more dimensions -> rope_append_kv: k has shape [1, 1, 9, 2, 64], but must be [T, Hkv, D]
v with fewer rows -> rope_append_kv: v has shape [8, 2, 48], but must have shape [9, 2, 48]
v with fewer heads -> rope_append_kv: v has shape [9, 1, 48], but must have shape [9, 2, 48]
v of another 16-bit type -> rope_append_kv: v is float16, but must be bfloat16
kv_cache with narrower heads -> rope_append_kv: kv_cache has shape [3, 16, 2, 56], but must have shape [3, 16, 2, 64]
kv_cache of K alone with no v_cache -> rope_append_kv: kv_cache has shape [3, 16, 2, 64], but must be [pages, 2, page_size, Hkv, D] without v_cache
kv_cache in three parts -> rope_append_kv: kv_cache has shape [3, 3, 16, 2, 64], but must be [pages, 2, page_size, Hkv, D] without v_cache
v narrower than the pool it shares with k -> rope_append_kv: v has shape [9, 2, 48], but must have shape [9, 2, 64]
v_cache on top of kv_cache -> rope_append_kv: v_cache overlaps kv_cache, but must have memory of its own
v_cache alone in FP8 -> rope_append_kv: v_cache is float8_e4m3fn, but must be bfloat16
v_cache with fewer pages -> rope_append_kv: v_cache has shape [2, 16, 2, 48], but must have shape [3, 16, 2, 48]
v_cache with smaller pages -> rope_append_kv: v_cache has shape [3, 15, 2, 48], but must have shape [3, 16, 2, 48]
v_cache with narrower heads -> rope_append_kv: v_cache has shape [3, 16, 2, 40], but must have shape [3, 16, 2, 48]
slots for more rows than there are -> rope_append_kv: slots has 10 entries, but k has only 9 rows
k_scale of three elements -> rope_append_kv: k_scale has shape [3], but must have one element or shape [2]
k_scale_factor infinite -> rope_append_kv: k_scale_factor is inf, but must be finite and not 0 in fp32
v_scale empty -> rope_append_kv: v_scale has shape [0], but must have one element or shape [2]
q with more dimensions -> rope_append_kv: q has shape [1, 9, 6, 64], but must be [T, Hq, D]
q with an odd head size -> rope_append_kv: q has head size 63, but needs an even one from 2 to 512
q with a head size of 514 -> rope_append_kv: q has head size 514, but needs an even one from 2 to 512
k with fewer rows than q -> rope_append_kv: k has shape [8, 2, 64], but must have shape [9, 2, 64]
k with narrower heads than q -> rope_append_kv: k has shape [9, 2, 56], but must have shape [9, 2, 64]
k of another 16-bit type -> rope_append_kv: k is float16, but must be bfloat16
v with an odd head size -> rope_append_kv: v has head size 47, but needs an even one from 2 to 512
positions too short -> rope_append_kv: positions has shape [8], but must have shape [9]
cos_sin of an odd width -> rope_append_kv: cos_sin has 15 columns, but needs an even number up to the head size 64
cos_sin wider than a head -> rope_append_kv: cos_sin has 66 columns, but needs an even number up to the head size 64
cos_sin wider than half a head -> rope_append_kv: cos_sin has 33 columns, but needs at most half of the head size 64
cos_sin too short for no positions -> rope_append_kv: cos_sin has 3 rows, but without positions needs one for each of q's 9
sin with fewer rows -> rope_append_kv: sin has shape [49, 16], but must have shape [50, 16]
sin alone in q's dtype -> rope_append_kv: sin is bfloat16, but must be float32
cos_sin of another 16-bit type -> rope_append_kv: cos_sin is float16, but must be bfloat16 or float32
q_norm too short -> rope_append_kv: q_norm has shape [63], but must have shape [64]
k_norm of another 16-bit type -> rope_append_kv: k_norm is float16, but must be bfloat16 or float32
eps negative -> rope_append_kv: eps is -1e-06, but must be finite and not negative
out with too few heads -> rope_append_kv: out has shape [9, 5, 64], but must have shape [9, 6, 64]
out in fp32 -> rope_append_kv: out is float32, but must be bfloat16
out on top of k -> rope_append_kv: out overlaps k, but must have memory of its own
q in torch.float64 -> rope_append_kv: q is float64, but must be float16, bfloat16 or float32
q with a last stride of 2 -> rope_append_kv: q has strides [768, 128, 2], but its last stride must be 1
k in torch.float64 -> rope_append_kv: k is float64, but must be bfloat16
k with a last stride of 2 -> rope_append_kv: k has strides [256, 128, 2], but its last stride must be 1
v in torch.float64 -> rope_append_kv: v is float64, but must be bfloat16
v with more dimensions -> rope_append_kv: v has shape [1, 1, 9, 2, 48], but must be [T, Hkv, Dv]
v with a last stride of 2 -> rope_append_kv: v has strides [192, 96, 2], but its last stride must be 1
kv_cache in torch.float64 -> rope_append_kv: kv_cache is float64, but must be bfloat16 or float8_e4m3fn
kv_cache with more dimensions -> rope_append_kv: kv_cache has shape [1, 1, 3, 16, 2, 64], but must be [pages, page_size, Hkv, D] when v_cache is given
kv_cache with a last stride of 2 -> rope_append_kv: kv_cache has strides [4096, 256, 128, 2], but its last stride must be 1
kv_cache broadcast -> rope_append_kv: kv_cache has strides [0, 128, 64, 1], but is written, so its elements must not overlap
slots in torch.int16 -> rope_append_kv: slots is int16, but must be int32 or int64
slots with more dimensions -> rope_append_kv: slots has shape [1, 1, 7], but must be a vector
v_cache in torch.float64 -> rope_append_kv: v_cache is float64, but must be bfloat16
v_cache with more dimensions -> rope_append_kv: v_cache has shape [1, 1, 3, 16, 2, 48], but must have shape [3, 16, 2, 48]
v_cache with a last stride of 2 -> rope_append_kv: v_cache has strides [3072, 192, 96, 2], but its last stride must be 1
v_cache broadcast -> rope_append_kv: v_cache has strides [0, 96, 48, 1], but is written, so its elements must not overlap
k_scale in torch.float64 -> rope_append_kv: k_scale is float64, but must be float32
k_scale with more dimensions -> rope_append_kv: k_scale has shape [1, 1, 2], but must have one element or shape [2]
v_scale in torch.float64 -> rope_append_kv: v_scale is float64, but must be float32
positions in torch.int16 -> rope_append_kv: positions is int16, but must be int32 or int64
positions with more dimensions -> rope_append_kv: positions has shape [1, 1, 9], but must be a vector
cos_sin in torch.float64 -> rope_append_kv: cos_sin is float64, but must be bfloat16 or float32
cos_sin with more dimensions -> rope_append_kv: cos_sin has shape [1, 1, 50, 16], but must be [positions, rotary_dim / 2] when sin is given
cos_sin with a last stride of 2 -> rope_append_kv: cos_sin has strides [32, 2], but its last stride must be 1
sin in torch.float64 -> rope_append_kv: sin is float64, but must be float32
sin with more dimensions -> rope_append_kv: sin has shape [1, 1, 50, 16], but must have shape [50, 16]
sin with a last stride of 2 -> rope_append_kv: sin has strides [32, 2], but its last stride must be 1
q_norm in torch.float64 -> rope_append_kv: q_norm is float64, but must be bfloat16 or float32
q_norm with more dimensions -> rope_append_kv: q_norm has shape [1, 1, 64], but must have shape [64]
k_norm in torch.float64 -> rope_append_kv: k_norm is float64, but must be bfloat16 or float32
k_norm with more dimensions -> rope_append_kv: k_norm has shape [1, 1, 64], but must have shape [64]
out in torch.float64 -> rope_append_kv: out is float64, but must be bfloat16
out with more dimensions -> rope_append_kv: out has shape [1, 1, 9, 6, 64], but must have shape [9, 6, 64]
out with a last stride of 2 -> rope_append_kv: out has strides [768, 128, 2], but its last stride must be 1
out broadcast -> rope_append_kv: out has strides [0, 64, 1], but is written, so its elements must not overlap
"""))
PINS.update(append_packed=Expect("""\
fi::append_packed(Tensor x, Tensor(a!) cache, Tensor slots, *, Tensor? x_pe=None, bool pow2_scales=False) -> ()

x with heads -> append_packed: x has shape [9, 1, 512], but must be [T, D]
x with the RoPE key beside x_pe -> append_packed: x has shape [9, 576], but must have shape [9, 512]
x without a RoPE key -> append_packed: x has shape [9, 512], but must have shape [9, 576]
x too wide for an indexer's cache -> append_packed: x has shape [9, 512], but must have shape [9, 128]
x_pe for an indexer's cache -> append_packed: x_pe was given, but a cache of 132 bytes a token has no place for it
x_pe narrower -> append_packed: x_pe has shape [9, 56], but must have shape [9, 64]
x_pe of another 16-bit type -> append_packed: x_pe is float16, but must be bfloat16
cache of 576 bytes a token -> append_packed: cache has shape [3, 16, 576], but must be [pages, page_size, 132 or 656]
cache in FP8 -> append_packed: cache is float8_e4m3fn, but must be uint8
cache misaligned -> append_packed: cache has a token that is not aligned to 4 bytes, but its fp32 scales must be
cache with gaps in an indexer's page -> append_packed: cache has strides [10496, 656, 1], but each of its pages must be contiguous
slots for more rows than there are -> append_packed: slots has 10 entries, but x has only 9 rows
x in torch.float64 -> append_packed: x is float64, but must be float16, bfloat16 or float32
x with a last stride of 2 -> append_packed: x has strides [1024, 2], but its last stride must be 1
cache in torch.int16 -> append_packed: cache is int16, but must be uint8
cache with more dimensions -> append_packed: cache has shape [1, 1, 3, 16, 656], but must be [pages, page_size, 132 or 656]
cache broadcast -> append_packed: cache has strides [0, 656, 1], but is written, so its elements must not overlap
slots in torch.int16 -> append_packed: slots is int16, but must be int32 or int64
slots with more dimensions -> append_packed: slots has shape [1, 1, 7], but must be a vector
x_pe in torch.float64 -> append_packed: x_pe is float64, but must be bfloat16
x_pe with more dimensions -> append_packed: x_pe has shape [1, 1, 9, 64], but must have shape [9, 64]
x_pe with a last stride of 2 -> append_packed: x_pe has strides [128, 2], but its last stride must be 1
"""))
