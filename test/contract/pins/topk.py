# ruff: noqa: E501
from expecttest import Expect

PINS = {}
# fmt: off
PINS.update(topk_softmax=Expect("""\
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
"""))
PINS.update(topk_sigmoid=Expect("""\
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
"""))
PINS.update(topk_sqrt_softplus=Expect("""\
fi::topk_sqrt_softplus(Tensor logits, SymInt k, *, bool renormalize=True, float scale=1., Tensor? bias=None, SymInt groups=1, SymInt top_groups=1, Tensor? padding=None) -> (Tensor, Tensor)
fi::topk_sqrt_softplus.out(Tensor logits, SymInt k, *, bool renormalize=True, float scale=1., Tensor? bias=None, SymInt groups=1, SymInt top_groups=1, Tensor? padding=None, Tensor(a!) weights, Tensor(b!) ids) -> ()

logits a scalar -> topk_sqrt_softplus: logits has shape [], but must be [..., experts]
logits with no experts -> topk_sqrt_softplus: logits has 0 experts, but must have from 1 to 1024
logits with too many experts -> topk_sqrt_softplus: logits has 1025 experts, but must have from 1 to 1024
logits whose rows do not merge -> topk_sqrt_softplus: logits has shape [2, 3, 96] and strides [384, 96, 1], but its leading dimensions must merge into one
k zero -> topk_sqrt_softplus: k is 0, but must be from 1 to 32
k past the limit -> topk_sqrt_softplus: k is 33, but must be from 1 to 32
k past the experts -> topk_sqrt_softplus: k is 6, but must be at most the 4 experts
k past the top groups -> topk_sqrt_softplus: k is 6, but must be at most the 4 experts in the top groups
groups zero -> topk_sqrt_softplus: groups is 0, but must be from 1 to 32
groups past the limit -> topk_sqrt_softplus: groups is 48, but must be from 1 to 32
groups unequal -> topk_sqrt_softplus: groups is 7, but must divide the 96 experts
top_groups zero -> topk_sqrt_softplus: top_groups is 0, but must be from 1 to 8
top_groups past the groups -> topk_sqrt_softplus: top_groups is 9, but must be from 1 to 8
scale infinite -> topk_sqrt_softplus: scale is inf, but must be finite
bias too short -> topk_sqrt_softplus: bias has shape [95], but must have shape [96]
padding too short -> topk_sqrt_softplus: padding has shape [2], but must have shape [3]
weights too narrow -> topk_sqrt_softplus: weights has shape [3, 5], but must have shape [3, 6]
weights in bf16 -> topk_sqrt_softplus: weights is bfloat16, but must be float32
ids in int64 -> topk_sqrt_softplus: ids is int64, but must be int32
ids on top of weights -> topk_sqrt_softplus: ids overlaps weights, but must have memory of its own
logits in torch.float64 -> topk_sqrt_softplus: logits is float64, but must be float16, bfloat16 or float32
logits with a last stride of 2 -> topk_sqrt_softplus: logits has strides [192, 2], but its last stride must be 1
bias in torch.float64 -> topk_sqrt_softplus: bias is float64, but must be float16, bfloat16 or float32
bias with more dimensions -> topk_sqrt_softplus: bias has shape [1, 1, 96], but must have shape [96]
padding in torch.int16 -> topk_sqrt_softplus: padding is int16, but must be bool
padding with more dimensions -> topk_sqrt_softplus: padding has shape [1, 1, 3], but must have shape [3]
weights in torch.float64 -> topk_sqrt_softplus: weights is float64, but must be float32
weights with more dimensions -> topk_sqrt_softplus: weights has shape [1, 1, 3, 6], but must have shape [3, 6]
weights with a last stride of 2 -> topk_sqrt_softplus: weights has strides [12, 2], but its last stride must be 1
weights broadcast -> topk_sqrt_softplus: weights has strides [0, 1], but is written, so its elements must not overlap
ids in torch.int16 -> topk_sqrt_softplus: ids is int16, but must be int32
ids with more dimensions -> topk_sqrt_softplus: ids has shape [1, 1, 3, 6], but must have shape [3, 6]
ids broadcast -> topk_sqrt_softplus: ids has strides [0, 1], but is written, so its elements must not overlap
"""))
PINS.update(topk=Expect("""\
fi::topk(Tensor x, SymInt k, *, bool sorted=True, Tensor? lengths=None, Tensor? block_tables=None, SymInt page_size=1, Tensor? requests=None, Tensor? starts=None, bool with_values=True) -> (Tensor, Tensor)
fi::topk.out(Tensor x, SymInt k, *, bool sorted=True, Tensor? lengths=None, Tensor? block_tables=None, SymInt page_size=1, Tensor? requests=None, Tensor? starts=None, bool with_values=True, Tensor(a!) values, Tensor(b!) ids) -> ()

x a scalar -> topk: x has shape [], but must be [..., columns]
x with too many columns -> topk: x has 1048577 columns, but must have at most 1048576
x whose rows do not merge -> topk: x has shape [2, 3, 1500] and strides [6000, 1500, 1], but its leading dimensions must merge into one
k negative -> topk: k is -1, but must be from 0 to 4096
k past the limit -> topk: k is 4097, but must be from 0 to 4096
lengths too short -> topk: lengths has shape [2], but must have shape [3]
block_tables with too few rows -> topk: block_tables has 2 rows, but without requests it needs one for each of x's 3
page_size zero -> topk: page_size is 0, but must be from 1 to 1073741824
page_size without a table -> topk: page_size is 16, but needs block_tables
requests without a table -> topk: requests was given, but needs block_tables
requests too short -> topk: requests has shape [2], but must have shape [3]
starts too short -> topk: starts has shape [2], but must have shape [3]
values not wanted -> topk: values has shape [3, 40], but must have shape [3, 0]
values too narrow -> topk: values has shape [3, 39], but must have shape [3, 40]
values in fp32 -> topk: values is float32, but must be bfloat16
values on top of x -> topk: values overlaps x, but must have memory of its own
ids in int64 -> topk: ids is int64, but must be int32
ids with too few rows -> topk: ids has shape [2, 40], but must have shape [3, 40]
x in torch.float64 -> topk: x is float64, but must be float16, bfloat16 or float32
x with a last stride of 2 -> topk: x has strides [3000, 2], but its last stride must be 1
lengths in torch.int16 -> topk: lengths is int16, but must be int32 or int64
lengths with more dimensions -> topk: lengths has shape [1, 1, 3], but must have shape [3]
starts in torch.int16 -> topk: starts is int16, but must be int32 or int64
starts with more dimensions -> topk: starts has shape [1, 1, 3], but must have shape [3]
block_tables in torch.int16 -> topk: block_tables is int16, but must be int32 or int64
block_tables with more dimensions -> topk: block_tables has shape [1, 1, 2, 94], but must be [requests, max_pages]
requests in torch.int16 -> topk: requests is int16, but must be int32 or int64
requests with more dimensions -> topk: requests has shape [1, 1, 3], but must have shape [3]
values in torch.float64 -> topk: values is float64, but must be bfloat16
values with more dimensions -> topk: values has shape [1, 1, 3, 40], but must have shape [3, 40]
values with a last stride of 2 -> topk: values has strides [80, 2], but its last stride must be 1
values broadcast -> topk: values has strides [0, 1], but is written, so its elements must not overlap
ids in torch.int16 -> topk: ids is int16, but must be int32
ids with more dimensions -> topk: ids has shape [1, 1, 3, 40], but must have shape [3, 40]
ids broadcast -> topk: ids has strides [0, 1], but is written, so its elements must not overlap
"""))
