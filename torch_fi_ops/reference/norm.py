"""RMSNorm."""

import torch
from torch import Tensor


@torch.no_grad()
def rmsnorm(x: Tensor, weight: Tensor, eps: float = 1e-6, *, weight_bias: float = 0.0) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * (weight + weight_bias)` over the last dimension, rounded once."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (normed * (weight.to(wide.dtype) + weight_bias)).to(x.dtype)
