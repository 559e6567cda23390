"""A QKV product, its rotation and the cache write."""

import torch
from torch import Tensor

from ._scales import product
from .cache import rope_append_kv
from .linear import linear
from .norm import add_rmsnorm


@torch.no_grad()
def linear_rope_append_kv(
    x: Tensor,
    weight: Tensor,
    kv_cache: Tensor,
    slots: Tensor,
    positions: Tensor | None,
    cos_sin: Tensor,
    bias: Tensor | None = None,
    *,
    sin: Tensor | None = None,
    v_cache: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    k_scale_factor: float | None = None,
    v_scale_factor: float | None = None,
    weight_scale: Tensor | None = None,
    frozen: bool = False,
    counters: Tensor | None = None,
) -> Tensor:
    """`rope_append_kv` of `linear`'s result, whose heads are q's, then k's, then v's."""
    kv_heads, head_dim = kv_cache.shape[-2:]
    heads = linear(x, weight, bias, weight_scale=weight_scale).unflatten(1, (-1, head_dim))
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    k_scale, v_scale = product(k_scale, k_scale_factor, x.device), product(v_scale, v_scale_factor, x.device)
    return rope_append_kv(
        q,
        k,
        v,
        kv_cache,
        slots,
        positions,
        cos_sin,
        sin=sin,
        v_cache=v_cache,
        k_scale=k_scale,
        v_scale=v_scale,
    )


@torch.no_grad()
def add_rmsnorm_linear_rope_append_kv(
    x: Tensor,
    residual: Tensor,
    norm_weight: Tensor,
    weight: Tensor,
    kv_cache: Tensor,
    slots: Tensor,
    positions: Tensor | None,
    cos_sin: Tensor,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_bias: float = 0.0,
    sin: Tensor | None = None,
    v_cache: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    k_scale_factor: float | None = None,
    v_scale_factor: float | None = None,
    weight_scale: Tensor | None = None,
    frozen: bool = False,
    counters: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`linear_rope_append_kv` of `add_rmsnorm`'s first result, and its second."""
    normed, new_residual = add_rmsnorm(x, residual, norm_weight, eps, weight_bias=weight_bias)
    k_scale, v_scale = product(k_scale, k_scale_factor, x.device), product(v_scale, v_scale_factor, x.device)
    args = normed, weight, kv_cache, slots, positions, cos_sin, bias
    q = linear_rope_append_kv(
        *args, sin=sin, v_cache=v_cache, k_scale=k_scale, v_scale=v_scale, weight_scale=weight_scale
    )
    return q, new_residual
