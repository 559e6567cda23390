# ruff: noqa: E501
from expecttest import Expect

PINS = {}
# fmt: off
PINS.update(linear=Expect("""\
fi::linear(Tensor x, Tensor weight, Tensor? bias=None, *, int gate=0, Tensor? weight_scale=None, bool frozen=False, Tensor(a!)? scratch=None, Tensor(b!)? counters=None) -> Tensor
fi::linear.out(Tensor x, Tensor weight, Tensor? bias=None, *, int gate=0, Tensor? weight_scale=None, bool frozen=False, Tensor(a!)? scratch=None, Tensor(b!)? counters=None, Tensor(c!) out) -> ()

x a scalar -> linear: x has shape [], but must be [..., K]
weight with another K -> linear: weight has shape [264, 304], but must have shape [264, 320]
weight in e5m2 -> linear: weight is float8_e5m2, but must be bfloat16 or float8_e4m3fn
weight of another 16-bit type -> linear: weight is float16, but must be bfloat16 or float8_e4m3fn
weight transposed -> linear: weight has strides [1, 264], but its last stride must be 1
weight in FP8 with a K of 312 -> linear: weight has shape [264, 312], but K must be a multiple of 16 in float8_e4m3fn
weight with a K of 316 -> linear: weight has shape [264, 316], but K must be a multiple of 8 in bfloat16
weight with odd rows under a gate -> linear: weight has shape [263, 320], but a gate needs an even number of rows
bias too short -> linear: bias has shape [263], but must have shape [264]
bias of another 16-bit type -> linear: bias is float16, but must be bfloat16 or float32
gate unknown -> linear: gate is 3, but must be 0 (none), 1 (silu) or 2 (gelu_tanh)
weight_scale for 16-bit weights -> linear: weight_scale was given, but weight is bfloat16 and only float8_e4m3fn has scales
weight_scale as a column -> linear: weight_scale has shape [264, 1], but must have shape [1], [264] or [3, 3]
weight_scale with too few blocks -> linear: weight_scale has shape [3, 2], but must have shape [1], [264] or [3, 3]
out with too few rows -> linear: out has shape [2, 1, 132], but must have shape [3, 1, 132]
out as wide as without a gate -> linear: out has shape [3, 1, 264], but must have shape [3, 1, 132]
out in fp32 -> linear: out is float32, but must be bfloat16
out on top of x -> linear: out overlaps x, but must have memory of its own
x in torch.float64 -> linear: x is float64, but must be float16, bfloat16 or float32
x with a last stride of 2 -> linear: x has strides [640, 640, 2], but its last stride must be 1
weight in torch.float64 -> linear: weight is float64, but must be bfloat16 or float8_e4m3fn
weight with more dimensions -> linear: weight has shape [1, 1, 264, 320], but must be [N, K]
weight with a last stride of 2 -> linear: weight has strides [640, 2], but its last stride must be 1
bias in torch.float64 -> linear: bias is float64, but must be bfloat16 or float32
bias with more dimensions -> linear: bias has shape [1, 1, 264], but must have shape [264]
weight_scale in torch.float64 -> linear: weight_scale is float64, but must be float32
weight_scale with more dimensions -> linear: weight_scale has shape [1, 1, 3, 3], but must have shape [1], [264] or [3, 3]
weight_scale with a last stride of 2 -> linear: weight_scale has strides [6, 2], but its last stride must be 1
out in torch.float64 -> linear: out is float64, but must be bfloat16
out with more dimensions -> linear: out has shape [1, 1, 3, 1, 132], but must have shape [3, 1, 132]
out with a last stride of 2 -> linear: out has strides [264, 264, 2], but its last stride must be 1
out broadcast -> linear: out has strides [0, 132, 1], but is written, so its elements must not overlap
"""))
PINS.update(add_rmsnorm_linear=Expect("""\
fi::add_rmsnorm_linear(Tensor x, Tensor residual, Tensor norm_weight, Tensor weight, Tensor? bias=None, float eps=9.9999999999999995e-07, *, float weight_bias=0., int gate=0, Tensor? weight_scale=None, bool frozen=False, Tensor(a!)? scratch=None, Tensor(b!)? counters=None) -> (Tensor, Tensor)
fi::add_rmsnorm_linear.out(Tensor x, Tensor residual, Tensor norm_weight, Tensor weight, Tensor? bias=None, float eps=9.9999999999999995e-07, *, float weight_bias=0., int gate=0, Tensor? weight_scale=None, bool frozen=False, Tensor(a!)? scratch=None, Tensor(b!)? counters=None, Tensor(c!) out, Tensor(d!) new_residual) -> ()

x a scalar -> add_rmsnorm_linear: x has shape [], but must be [..., K]
weight with another K -> add_rmsnorm_linear: weight has shape [264, 304], but must have shape [264, 320]
weight in e5m2 -> add_rmsnorm_linear: weight is float8_e5m2, but must be bfloat16 or float8_e4m3fn
weight of another 16-bit type -> add_rmsnorm_linear: weight is float16, but must be bfloat16 or float8_e4m3fn
weight transposed -> add_rmsnorm_linear: weight has strides [1, 264], but its last stride must be 1
weight in FP8 with a K of 312 -> add_rmsnorm_linear: weight has shape [264, 312], but K must be a multiple of 16 in float8_e4m3fn
weight with a K of 316 -> add_rmsnorm_linear: weight has shape [264, 316], but K must be a multiple of 8 in bfloat16
weight with odd rows under a gate -> add_rmsnorm_linear: weight has shape [263, 320], but a gate needs an even number of rows
bias too short -> add_rmsnorm_linear: bias has shape [263], but must have shape [264]
bias of another 16-bit type -> add_rmsnorm_linear: bias is float16, but must be bfloat16 or float32
gate unknown -> add_rmsnorm_linear: gate is 3, but must be 0 (none), 1 (silu) or 2 (gelu_tanh)
weight_scale for 16-bit weights -> add_rmsnorm_linear: weight_scale was given, but weight is bfloat16 and only float8_e4m3fn has scales
weight_scale as a column -> add_rmsnorm_linear: weight_scale has shape [264, 1], but must have shape [1], [264] or [3, 3]
weight_scale with too few blocks -> add_rmsnorm_linear: weight_scale has shape [3, 2], but must have shape [1], [264] or [3, 3]
out with too few rows -> add_rmsnorm_linear: out has shape [2, 1, 132], but must have shape [3, 1, 132]
out as wide as without a gate -> add_rmsnorm_linear: out has shape [3, 1, 264], but must have shape [3, 1, 132]
out in fp32 -> add_rmsnorm_linear: out is float32, but must be bfloat16
out on top of x -> add_rmsnorm_linear: out overlaps x, but must have memory of its own
residual with too few rows -> add_rmsnorm_linear: residual has shape [2, 1, 320], but must have shape [3, 1, 320]
residual in fp32 -> add_rmsnorm_linear: residual is float32, but must be bfloat16
norm_weight too short -> add_rmsnorm_linear: norm_weight has shape [319], but must have shape [320]
eps negative -> add_rmsnorm_linear: eps is -1e-06, but must be finite and not negative
weight_bias infinite -> add_rmsnorm_linear: weight_bias is inf, but must be finite
new_residual with too few rows -> add_rmsnorm_linear: new_residual has shape [2, 1, 320], but must have shape [3, 1, 320]
new_residual on top of residual -> add_rmsnorm_linear: new_residual overlaps residual, but must have memory of its own
new_residual on top of x -> add_rmsnorm_linear: new_residual overlaps x, but must have memory of its own
new_residual on top of out -> add_rmsnorm_linear: out overlaps new_residual, but must have memory of its own
x in torch.float64 -> add_rmsnorm_linear: x is float64, but must be float16, bfloat16 or float32
x with a last stride of 2 -> add_rmsnorm_linear: x has strides [640, 640, 2], but its last stride must be 1
residual in torch.float64 -> add_rmsnorm_linear: residual is float64, but must be bfloat16
residual with more dimensions -> add_rmsnorm_linear: residual has shape [1, 1, 3, 1, 320], but must have shape [3, 1, 320]
residual with a last stride of 2 -> add_rmsnorm_linear: residual has strides [640, 640, 2], but its last stride must be 1
norm_weight in torch.float64 -> add_rmsnorm_linear: norm_weight is float64, but must be bfloat16 or float32
norm_weight with more dimensions -> add_rmsnorm_linear: norm_weight has shape [1, 1, 320], but must have shape [320]
weight in torch.float64 -> add_rmsnorm_linear: weight is float64, but must be bfloat16 or float8_e4m3fn
weight with more dimensions -> add_rmsnorm_linear: weight has shape [1, 1, 264, 320], but must be [N, K]
weight with a last stride of 2 -> add_rmsnorm_linear: weight has strides [640, 2], but its last stride must be 1
bias in torch.float64 -> add_rmsnorm_linear: bias is float64, but must be bfloat16 or float32
bias with more dimensions -> add_rmsnorm_linear: bias has shape [1, 1, 264], but must have shape [264]
weight_scale in torch.float64 -> add_rmsnorm_linear: weight_scale is float64, but must be float32
weight_scale with more dimensions -> add_rmsnorm_linear: weight_scale has shape [1, 1, 3, 3], but must have shape [1], [264] or [3, 3]
weight_scale with a last stride of 2 -> add_rmsnorm_linear: weight_scale has strides [6, 2], but its last stride must be 1
out in torch.float64 -> add_rmsnorm_linear: out is float64, but must be bfloat16
out with more dimensions -> add_rmsnorm_linear: out has shape [1, 1, 3, 1, 132], but must have shape [3, 1, 132]
out with a last stride of 2 -> add_rmsnorm_linear: out has strides [264, 264, 2], but its last stride must be 1
out broadcast -> add_rmsnorm_linear: out has strides [0, 132, 1], but is written, so its elements must not overlap
new_residual in torch.float64 -> add_rmsnorm_linear: new_residual is float64, but must be bfloat16
new_residual with more dimensions -> add_rmsnorm_linear: new_residual has shape [1, 1, 3, 1, 320], but must have shape [3, 1, 320]
new_residual with a last stride of 2 -> add_rmsnorm_linear: new_residual has strides [640, 640, 2], but its last stride must be 1
new_residual broadcast -> add_rmsnorm_linear: new_residual has strides [0, 320, 1], but is written, so its elements must not overlap
"""))
PINS.update(linear_rope_append_kv=Expect("""\
fi::linear_rope_append_kv(Tensor x, Tensor weight, Tensor(a!) kv_cache, Tensor slots, Tensor? positions, Tensor cos_sin, Tensor? bias=None, *, Tensor? sin=None, Tensor(b!)? v_cache=None, Tensor? k_scale=None, Tensor? v_scale=None, float? k_scale_factor=None, float? v_scale_factor=None, Tensor? weight_scale=None, bool frozen=False, Tensor(c!)? counters=None) -> Tensor
fi::linear_rope_append_kv.out(Tensor x, Tensor weight, Tensor(a!) kv_cache, Tensor slots, Tensor? positions, Tensor cos_sin, Tensor? bias=None, *, Tensor? sin=None, Tensor(b!)? v_cache=None, Tensor? k_scale=None, Tensor? v_scale=None, float? k_scale_factor=None, float? v_scale_factor=None, Tensor? weight_scale=None, bool frozen=False, Tensor(c!)? counters=None, Tensor(d!) out) -> ()

x with more dimensions -> linear_rope_append_kv: x has shape [1, 9, 320], but must be [T, K]
weight with another K -> linear_rope_append_kv: weight has shape [384, 304], but must have shape [384, 320]
weight with part of a head -> linear_rope_append_kv: weight has 376 rows, but must have (Hq + 2 * 2) * 64 for kv_cache, with Hq at least 1
weight with no rows for q -> linear_rope_append_kv: weight has 256 rows, but must have (Hq + 2 * 2) * 64 for kv_cache, with Hq at least 1
bias too short -> linear_rope_append_kv: bias has shape [383], but must have shape [384]
kv_cache with an odd head size -> linear_rope_append_kv: kv_cache has head size 63, but needs an even one from 2 to 512
kv_cache of K alone with no v_cache -> linear_rope_append_kv: kv_cache has shape [3, 16, 2, 64], but must be [pages, 2, page_size, Hkv, D] without v_cache
kv_cache of another 16-bit type -> linear_rope_append_kv: kv_cache is float16, but must be bfloat16 or float8_e4m3fn
v_cache with narrower heads -> linear_rope_append_kv: v_cache has shape [3, 16, 2, 56], but must have shape [3, 16, 2, 64]
v_cache on top of kv_cache -> linear_rope_append_kv: v_cache overlaps kv_cache, but must have memory of its own
slots for more rows than there are -> linear_rope_append_kv: slots has 10 entries, but x has only 9 rows
positions too short -> linear_rope_append_kv: positions has shape [8], but must have shape [9]
cos_sin wider than a head -> linear_rope_append_kv: cos_sin has 66 columns, but needs an even number up to the head size 64
sin with fewer rows -> linear_rope_append_kv: sin has shape [49, 32], but must have shape [50, 32]
k_scale of three elements -> linear_rope_append_kv: k_scale has shape [3], but must have one element or shape [2]
v_scale_factor infinite -> linear_rope_append_kv: v_scale_factor is inf, but must be finite and not 0 in fp32
out with too few heads -> linear_rope_append_kv: out has shape [9, 1, 64], but must have shape [9, 2, 64]
out in fp32 -> linear_rope_append_kv: out is float32, but must be bfloat16
out on top of x -> linear_rope_append_kv: out overlaps x, but must have memory of its own
x in torch.float64 -> linear_rope_append_kv: x is float64, but must be float16, bfloat16 or float32
x with a last stride of 2 -> linear_rope_append_kv: x has strides [640, 2], but its last stride must be 1
weight in torch.float64 -> linear_rope_append_kv: weight is float64, but must be bfloat16 or float8_e4m3fn
weight with more dimensions -> linear_rope_append_kv: weight has shape [1, 1, 384, 320], but must be [N, K]
weight with a last stride of 2 -> linear_rope_append_kv: weight has strides [640, 2], but its last stride must be 1
bias in torch.float64 -> linear_rope_append_kv: bias is float64, but must be bfloat16 or float32
bias with more dimensions -> linear_rope_append_kv: bias has shape [1, 1, 384], but must have shape [384]
weight_scale in torch.float64 -> linear_rope_append_kv: weight_scale is float64, but must be float32
weight_scale with more dimensions -> linear_rope_append_kv: weight_scale has shape [1, 1, 3, 3], but must have shape [1], [384] or [3, 3]
weight_scale with a last stride of 2 -> linear_rope_append_kv: weight_scale has strides [6, 2], but its last stride must be 1
kv_cache in torch.float64 -> linear_rope_append_kv: kv_cache is float64, but must be bfloat16 or float8_e4m3fn
kv_cache with more dimensions -> linear_rope_append_kv: kv_cache has shape [1, 1, 3, 16, 2, 64], but must be [pages, page_size, Hkv, D] when v_cache is given
kv_cache with a last stride of 2 -> linear_rope_append_kv: kv_cache has strides [4096, 256, 128, 2], but its last stride must be 1
kv_cache broadcast -> linear_rope_append_kv: kv_cache has strides [0, 128, 64, 1], but is written, so its elements must not overlap
slots in torch.int16 -> linear_rope_append_kv: slots is int16, but must be int32 or int64
slots with more dimensions -> linear_rope_append_kv: slots has shape [1, 1, 7], but must be a vector
v_cache in torch.float64 -> linear_rope_append_kv: v_cache is float64, but must be bfloat16
v_cache with more dimensions -> linear_rope_append_kv: v_cache has shape [1, 1, 3, 16, 2, 64], but must have shape [3, 16, 2, 64]
v_cache with a last stride of 2 -> linear_rope_append_kv: v_cache has strides [4096, 256, 128, 2], but its last stride must be 1
v_cache broadcast -> linear_rope_append_kv: v_cache has strides [0, 128, 64, 1], but is written, so its elements must not overlap
k_scale in torch.float64 -> linear_rope_append_kv: k_scale is float64, but must be float32
k_scale with more dimensions -> linear_rope_append_kv: k_scale has shape [1, 1, 2], but must have one element or shape [2]
v_scale in torch.float64 -> linear_rope_append_kv: v_scale is float64, but must be float32
positions in torch.int16 -> linear_rope_append_kv: positions is int16, but must be int32 or int64
positions with more dimensions -> linear_rope_append_kv: positions has shape [1, 1, 9], but must be a vector
cos_sin in torch.float64 -> linear_rope_append_kv: cos_sin is float64, but must be bfloat16 or float32
cos_sin with more dimensions -> linear_rope_append_kv: cos_sin has shape [1, 1, 50, 32], but must be [positions, rotary_dim / 2] when sin is given
cos_sin with a last stride of 2 -> linear_rope_append_kv: cos_sin has strides [64, 2], but its last stride must be 1
sin in torch.float64 -> linear_rope_append_kv: sin is float64, but must be float32
sin with more dimensions -> linear_rope_append_kv: sin has shape [1, 1, 50, 32], but must have shape [50, 32]
sin with a last stride of 2 -> linear_rope_append_kv: sin has strides [64, 2], but its last stride must be 1
out in torch.float64 -> linear_rope_append_kv: out is float64, but must be bfloat16
out with more dimensions -> linear_rope_append_kv: out has shape [1, 1, 9, 2, 64], but must have shape [9, 2, 64]
out with a last stride of 2 -> linear_rope_append_kv: out has strides [256, 128, 2], but its last stride must be 1
out broadcast -> linear_rope_append_kv: out has strides [0, 64, 1], but is written, so its elements must not overlap
"""))
PINS.update(add_rmsnorm_linear_rope_append_kv=Expect("""\
fi::add_rmsnorm_linear_rope_append_kv(Tensor x, Tensor residual, Tensor norm_weight, Tensor weight, Tensor(a!) kv_cache, Tensor slots, Tensor? positions, Tensor cos_sin, Tensor? bias=None, float eps=9.9999999999999995e-07, *, float weight_bias=0., Tensor? sin=None, Tensor(b!)? v_cache=None, Tensor? k_scale=None, Tensor? v_scale=None, float? k_scale_factor=None, float? v_scale_factor=None, Tensor? weight_scale=None, bool frozen=False, Tensor(c!)? counters=None) -> (Tensor, Tensor)
fi::add_rmsnorm_linear_rope_append_kv.out(Tensor x, Tensor residual, Tensor norm_weight, Tensor weight, Tensor(a!) kv_cache, Tensor slots, Tensor? positions, Tensor cos_sin, Tensor? bias=None, float eps=9.9999999999999995e-07, *, float weight_bias=0., Tensor? sin=None, Tensor(b!)? v_cache=None, Tensor? k_scale=None, Tensor? v_scale=None, float? k_scale_factor=None, float? v_scale_factor=None, Tensor? weight_scale=None, bool frozen=False, Tensor(c!)? counters=None, Tensor(d!) out, Tensor(e!) new_residual) -> ()

x with more dimensions -> add_rmsnorm_linear_rope_append_kv: x has shape [1, 9, 320], but must be [T, K]
weight with another K -> add_rmsnorm_linear_rope_append_kv: weight has shape [384, 304], but must have shape [384, 320]
weight with part of a head -> add_rmsnorm_linear_rope_append_kv: weight has 376 rows, but must have (Hq + 2 * 2) * 64 for kv_cache, with Hq at least 1
weight with no rows for q -> add_rmsnorm_linear_rope_append_kv: weight has 256 rows, but must have (Hq + 2 * 2) * 64 for kv_cache, with Hq at least 1
bias too short -> add_rmsnorm_linear_rope_append_kv: bias has shape [383], but must have shape [384]
kv_cache with an odd head size -> add_rmsnorm_linear_rope_append_kv: kv_cache has head size 63, but needs an even one from 2 to 512
kv_cache of K alone with no v_cache -> add_rmsnorm_linear_rope_append_kv: kv_cache has shape [3, 16, 2, 64], but must be [pages, 2, page_size, Hkv, D] without v_cache
kv_cache of another 16-bit type -> add_rmsnorm_linear_rope_append_kv: kv_cache is float16, but must be bfloat16 or float8_e4m3fn
v_cache with narrower heads -> add_rmsnorm_linear_rope_append_kv: v_cache has shape [3, 16, 2, 56], but must have shape [3, 16, 2, 64]
v_cache on top of kv_cache -> add_rmsnorm_linear_rope_append_kv: v_cache overlaps kv_cache, but must have memory of its own
slots for more rows than there are -> add_rmsnorm_linear_rope_append_kv: slots has 10 entries, but x has only 9 rows
positions too short -> add_rmsnorm_linear_rope_append_kv: positions has shape [8], but must have shape [9]
cos_sin wider than a head -> add_rmsnorm_linear_rope_append_kv: cos_sin has 66 columns, but needs an even number up to the head size 64
sin with fewer rows -> add_rmsnorm_linear_rope_append_kv: sin has shape [49, 32], but must have shape [50, 32]
k_scale of three elements -> add_rmsnorm_linear_rope_append_kv: k_scale has shape [3], but must have one element or shape [2]
v_scale_factor infinite -> add_rmsnorm_linear_rope_append_kv: v_scale_factor is inf, but must be finite and not 0 in fp32
out with too few heads -> add_rmsnorm_linear_rope_append_kv: out has shape [9, 1, 64], but must have shape [9, 2, 64]
out in fp32 -> add_rmsnorm_linear_rope_append_kv: out is float32, but must be bfloat16
out on top of x -> add_rmsnorm_linear_rope_append_kv: out overlaps x, but must have memory of its own
residual with too few rows -> add_rmsnorm_linear_rope_append_kv: residual has shape [8, 320], but must have shape [9, 320]
eps negative -> add_rmsnorm_linear_rope_append_kv: eps is -1e-06, but must be finite and not negative
new_residual on top of residual -> add_rmsnorm_linear_rope_append_kv: new_residual overlaps residual, but must have memory of its own
x in torch.float64 -> add_rmsnorm_linear_rope_append_kv: x is float64, but must be float16, bfloat16 or float32
x with a last stride of 2 -> add_rmsnorm_linear_rope_append_kv: x has strides [640, 2], but its last stride must be 1
residual in torch.float64 -> add_rmsnorm_linear_rope_append_kv: residual is float64, but must be bfloat16
residual with more dimensions -> add_rmsnorm_linear_rope_append_kv: residual has shape [1, 1, 9, 320], but must have shape [9, 320]
residual with a last stride of 2 -> add_rmsnorm_linear_rope_append_kv: residual has strides [640, 2], but its last stride must be 1
norm_weight in torch.float64 -> add_rmsnorm_linear_rope_append_kv: norm_weight is float64, but must be bfloat16 or float32
norm_weight with more dimensions -> add_rmsnorm_linear_rope_append_kv: norm_weight has shape [1, 1, 320], but must have shape [320]
weight in torch.float64 -> add_rmsnorm_linear_rope_append_kv: weight is float64, but must be bfloat16 or float8_e4m3fn
weight with more dimensions -> add_rmsnorm_linear_rope_append_kv: weight has shape [1, 1, 384, 320], but must be [N, K]
weight with a last stride of 2 -> add_rmsnorm_linear_rope_append_kv: weight has strides [640, 2], but its last stride must be 1
bias in torch.float64 -> add_rmsnorm_linear_rope_append_kv: bias is float64, but must be bfloat16 or float32
bias with more dimensions -> add_rmsnorm_linear_rope_append_kv: bias has shape [1, 1, 384], but must have shape [384]
weight_scale in torch.float64 -> add_rmsnorm_linear_rope_append_kv: weight_scale is float64, but must be float32
weight_scale with more dimensions -> add_rmsnorm_linear_rope_append_kv: weight_scale has shape [1, 1, 3, 3], but must have shape [1], [384] or [3, 3]
weight_scale with a last stride of 2 -> add_rmsnorm_linear_rope_append_kv: weight_scale has strides [6, 2], but its last stride must be 1
kv_cache in torch.float64 -> add_rmsnorm_linear_rope_append_kv: kv_cache is float64, but must be bfloat16 or float8_e4m3fn
kv_cache with more dimensions -> add_rmsnorm_linear_rope_append_kv: kv_cache has shape [1, 1, 3, 16, 2, 64], but must be [pages, page_size, Hkv, D] when v_cache is given
kv_cache with a last stride of 2 -> add_rmsnorm_linear_rope_append_kv: kv_cache has strides [4096, 256, 128, 2], but its last stride must be 1
kv_cache broadcast -> add_rmsnorm_linear_rope_append_kv: kv_cache has strides [0, 128, 64, 1], but is written, so its elements must not overlap
slots in torch.int16 -> add_rmsnorm_linear_rope_append_kv: slots is int16, but must be int32 or int64
slots with more dimensions -> add_rmsnorm_linear_rope_append_kv: slots has shape [1, 1, 7], but must be a vector
v_cache in torch.float64 -> add_rmsnorm_linear_rope_append_kv: v_cache is float64, but must be bfloat16
v_cache with more dimensions -> add_rmsnorm_linear_rope_append_kv: v_cache has shape [1, 1, 3, 16, 2, 64], but must have shape [3, 16, 2, 64]
v_cache with a last stride of 2 -> add_rmsnorm_linear_rope_append_kv: v_cache has strides [4096, 256, 128, 2], but its last stride must be 1
v_cache broadcast -> add_rmsnorm_linear_rope_append_kv: v_cache has strides [0, 128, 64, 1], but is written, so its elements must not overlap
k_scale in torch.float64 -> add_rmsnorm_linear_rope_append_kv: k_scale is float64, but must be float32
k_scale with more dimensions -> add_rmsnorm_linear_rope_append_kv: k_scale has shape [1, 1, 2], but must have one element or shape [2]
v_scale in torch.float64 -> add_rmsnorm_linear_rope_append_kv: v_scale is float64, but must be float32
positions in torch.int16 -> add_rmsnorm_linear_rope_append_kv: positions is int16, but must be int32 or int64
positions with more dimensions -> add_rmsnorm_linear_rope_append_kv: positions has shape [1, 1, 9], but must be a vector
cos_sin in torch.float64 -> add_rmsnorm_linear_rope_append_kv: cos_sin is float64, but must be bfloat16 or float32
cos_sin with more dimensions -> add_rmsnorm_linear_rope_append_kv: cos_sin has shape [1, 1, 50, 32], but must be [positions, rotary_dim / 2] when sin is given
cos_sin with a last stride of 2 -> add_rmsnorm_linear_rope_append_kv: cos_sin has strides [64, 2], but its last stride must be 1
sin in torch.float64 -> add_rmsnorm_linear_rope_append_kv: sin is float64, but must be float32
sin with more dimensions -> add_rmsnorm_linear_rope_append_kv: sin has shape [1, 1, 50, 32], but must have shape [50, 32]
sin with a last stride of 2 -> add_rmsnorm_linear_rope_append_kv: sin has strides [64, 2], but its last stride must be 1
out in torch.float64 -> add_rmsnorm_linear_rope_append_kv: out is float64, but must be bfloat16
out with more dimensions -> add_rmsnorm_linear_rope_append_kv: out has shape [1, 1, 9, 2, 64], but must have shape [9, 2, 64]
out with a last stride of 2 -> add_rmsnorm_linear_rope_append_kv: out has strides [256, 128, 2], but its last stride must be 1
out broadcast -> add_rmsnorm_linear_rope_append_kv: out has strides [0, 64, 1], but is written, so its elements must not overlap
new_residual in torch.float64 -> add_rmsnorm_linear_rope_append_kv: new_residual is float64, but must be bfloat16
new_residual with more dimensions -> add_rmsnorm_linear_rope_append_kv: new_residual has shape [1, 1, 9, 320], but must have shape [9, 320]
new_residual with a last stride of 2 -> add_rmsnorm_linear_rope_append_kv: new_residual has strides [640, 2], but its last stride must be 1
new_residual broadcast -> add_rmsnorm_linear_rope_append_kv: new_residual has strides [0, 1], but is written, so its elements must not overlap
"""))
