"""Combining attention over separate sets of keys."""

import math

import torch
from torch import Tensor


@torch.no_grad()
def merge_states(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of the two outputs, weighted by `exp(lse)`. A side with no weight may hold anything."""
    dtype = torch.promote_types(out_a.dtype, torch.float32)
    sides = torch.stack([lse_a, lse_b]).to(dtype)
    lse = sides.logsumexp(0)
    weights = sides.softmax(0).masked_fill(lse == -math.inf, 0.0)[..., None]
    terms = weights * torch.stack([out_a, out_b])
    return terms.masked_fill(weights == 0, 0.0).sum(0).to(out_a.dtype), lse
