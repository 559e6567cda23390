"""A layer's QKV product with RoPE and the cache write as its epilogue."""

from typing import Any

import torch
from torch import Tensor

from ._arguments import KV_SCALES, TYPE_ERRORS, check_types, with_kv_scales
from ._library import define
from .workspace import Workspace

_TENSORS = (
    "Tensor weight, Tensor(a!) kv_cache, Tensor slots, Tensor? positions, Tensor cos_sin, Tensor? bias=None"
)
_OPTIONS = (
    f"Tensor? sin=None, Tensor(b!)? v_cache=None, {KV_SCALES}, Tensor? weight_scale=None, bool frozen=False, "
    "Tensor(c!)? counters=None"
)
_PLAIN = f"Tensor x, {_TENSORS}, *, {_OPTIONS}"
_WITH_NORM = (
    f"Tensor x, Tensor residual, Tensor norm_weight, {_TENSORS}, float eps=1e-06, *, float weight_bias=0.0, "
    f"{_OPTIONS}"
)


def _new_q(x: Tensor, weight: Tensor, kv_cache: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Shapes that do not fit give some tensor, and the kernel then names the fault."""
    if x.dim() != 2 or weight.dim() != 2 or kv_cache.dim() < 2 or kv_cache.shape[-1] == 0:
        return x.new_empty(0)
    kv_heads, head_dim = kv_cache.shape[-2:]
    return x.new_empty(x.shape[0], torch.sym_max(weight.shape[0] // head_dim - 2 * kv_heads, 0), head_dim)


def _new_results(
    x: Tensor, residual: Tensor, norm_weight: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    return _new_q(x, *args), x.new_empty(x.shape)


define(f"linear_rope_append_kv({_PLAIN}) -> Tensor", _new_q)
define(f"linear_rope_append_kv.out({_PLAIN}, Tensor(d!) out) -> ()")
define(f"add_rmsnorm_linear_rope_append_kv({_WITH_NORM}) -> (Tensor, Tensor)", _new_results)
define(f"add_rmsnorm_linear_rope_append_kv.out({_WITH_NORM}, Tensor(d!) out, Tensor(e!) new_residual) -> ()")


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
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    weight_scale: Tensor | None = None,
    frozen: bool = False,
    workspace: Workspace | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`rope_append_kv` of the q, k and v that `linear(x, weight, bias)` gives side by side.

    Element `i` pairs with `i + rotary_dim / 2`, and the heads have no norm.

    Args:
        x: `[T, K]`.
        weight: `[(Hq + 2 * Hkv) * D, K]`: the rows of q, then k, then v. The cache's shape gives Hkv and D.
        out: `[T, Hq, D]`. Holds the result if given, and overlaps no input.

    The other arguments are those of `linear` and `rope_append_kv`.

    Returns:
        The rotated q.
    """
    args = x, weight, kv_cache, slots, positions, cos_sin, bias
    try:
        options = with_kv_scales(_options(sin, v_cache, weight_scale, frozen, workspace), k_scale, v_scale)
        if out is None:
            return torch.ops.fi.linear_rope_append_kv.default(*args, **options)
        torch.ops.fi.linear_rope_append_kv.out(*args, **options, out=out)
        return out
    except TYPE_ERRORS:
        check_types(linear_rope_append_kv, locals())
        raise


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
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    weight_scale: Tensor | None = None,
    frozen: bool = False,
    workspace: Workspace | None = None,
    out: Tensor | None = None,
    new_residual: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`linear_rope_append_kv` of a norm, whose arguments are those of `add_rmsnorm_linear`.

    Returns:
        `(q, new_residual)`.
    """
    args = x, residual, norm_weight, weight, kv_cache, slots, positions, cos_sin, bias, eps
    op = torch.ops.fi.add_rmsnorm_linear_rope_append_kv
    try:
        options = with_kv_scales(_options(sin, v_cache, weight_scale, frozen, workspace), k_scale, v_scale)
        if out is None and new_residual is None:
            return op.default(*args, weight_bias=weight_bias, **options)
        out = _new_q(x, weight, kv_cache) if out is None else out
        new_residual = x.new_empty(x.shape) if new_residual is None else new_residual
        op.out(*args, weight_bias=weight_bias, **options, out=out, new_residual=new_residual)
        return out, new_residual
    except TYPE_ERRORS:
        check_types(add_rmsnorm_linear_rope_append_kv, locals())
        raise


def _options(
    sin: Tensor | None,
    v_cache: Tensor | None,
    weight_scale: Tensor | None,
    frozen: bool,
    workspace: Workspace | None,
) -> dict[str, Any]:
    counters = None if workspace is None else workspace.counters
    return {
        "sin": sin,
        "v_cache": v_cache,
        "weight_scale": weight_scale,
        "frozen": frozen,
        "counters": counters,
    }
