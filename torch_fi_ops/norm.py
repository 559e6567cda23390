"""RMSNorm."""

import torch
from torch import Tensor

from ._library import define

_PLAIN = "Tensor x, Tensor weight, float eps=1e-06, *, float weight_bias=0.0"

define(f"rmsnorm({_PLAIN}) -> Tensor", lambda x, *args, **kwargs: x.new_empty(x.shape))
define(f"rmsnorm.out({_PLAIN}, Tensor(a!) out) -> ()")


def rmsnorm(
    x: Tensor, weight: Tensor, eps: float = 1e-6, *, weight_bias: float = 0.0, out: Tensor | None = None
) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * (weight + weight_bias)` over the last dimension.

    Args:
        x: `[..., hidden]`.
        weight: `[hidden]`, in x's dtype or fp32.
        out: Holds the result if given. It may be `x`.
    """
    if out is None:
        return torch.ops.fi.rmsnorm.default(x, weight, eps, weight_bias=weight_bias)
    torch.ops.fi.rmsnorm.out(x, weight, eps, weight_bias=weight_bias, out=out)
    return out
