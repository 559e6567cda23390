"""Linear layers for the few rows of a decode step, alone or fused with the add and RMSNorm before them."""

from typing import Any

import torch
from torch import Tensor

from ._arguments import TYPE_ERRORS, check_types
from ._library import define
from .workspace import Workspace

_GATES = {None: 0, "silu": 1, "gelu_tanh": 2}

_OPTIONS = (
    "int gate=0, Tensor? weight_scale=None, bool frozen=False, Tensor(a!)? scratch=None, "
    "Tensor(b!)? counters=None"
)
_LINEAR = f"Tensor x, Tensor weight, Tensor? bias=None, *, {_OPTIONS}"
_NORM_LINEAR = (
    "Tensor x, Tensor residual, Tensor norm_weight, Tensor weight, Tensor? bias=None, float eps=1e-06, *, "
    f"float weight_bias=0.0, {_OPTIONS}"
)


def _new_out(x: Tensor, weight: Tensor, gate: int) -> Tensor:
    rows = weight.shape[0] if weight.dim() else 0
    return x.new_empty((*x.shape[:-1], rows // 2 if gate else rows))


def _linear(x: Tensor, weight: Tensor, *args: Any, gate: int = 0, **kwargs: Any) -> Tensor:
    out = _new_out(x, weight, gate)
    torch.ops.fi.linear.out(x, weight, *args, gate=gate, **kwargs, out=out)
    return out


def _add_rmsnorm_linear(
    x: Tensor, residual: Tensor, norm_weight: Tensor, weight: Tensor, *args: Any, gate: int = 0, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    out, new_residual = _new_out(x, weight, gate), x.new_empty(x.shape)
    torch.ops.fi.add_rmsnorm_linear.out(
        x, residual, norm_weight, weight, *args, gate=gate, **kwargs, out=out, new_residual=new_residual
    )
    return out, new_residual


define(f"linear.out({_LINEAR}, Tensor(c!) out) -> ()")
define(f"linear({_LINEAR}) -> Tensor", _linear, decomposes=True)
define(f"add_rmsnorm_linear.out({_NORM_LINEAR}, Tensor(c!) out, Tensor(d!) new_residual) -> ()")
define(f"add_rmsnorm_linear({_NORM_LINEAR}) -> (Tensor, Tensor)", _add_rmsnorm_linear, decomposes=True)


def _options(
    op: str, gate: str | int | None, weight_scale: Tensor | None, frozen: bool, workspace: Workspace | None
) -> dict[str, Any]:
    if isinstance(gate, str) and gate not in _GATES:
        raise ValueError(f"{op}: gate is {gate!r}, but must be None, 'silu' or 'gelu_tanh'")
    return {
        "gate": gate if isinstance(gate, int) else _GATES[gate],
        "weight_scale": weight_scale,
        "frozen": frozen,
        "counters": None if workspace is None else workspace.counters,
    }


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    gate: str | int | None = None,
    weight_scale: Tensor | None = None,
    frozen: bool = False,
    workspace: Workspace | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x @ (weight * weight_scale).T + bias`, with an optional gate. Over 64 rows, it calls torch's product.

    Args:
        x: `[..., K]`, in fp16 or bf16, or on the CPU also fp32.
        weight: `[N, K]`, in x's dtype or `float8_e4m3fn`. K is a multiple of 8, or of 16 in FP8.
        bias: `[N]`, in x's dtype or fp32.
        gate: `"silu"` or `"gelu_tanh"` (1 or 2 on the raw op) gives `act(y[..., :N/2]) * y[..., N/2:]`.
        weight_scale: For FP8 weights: fp32 `[1]`, `[N]` or `[ceil(N / 128), ceil(K / 128)]`.
        frozen: Promises that no launch still in flight writes `weight`, so that it may be loaded while the
            previous kernel runs.
        workspace: Needed by `add_rmsnorm_linear` alone, to do its norm in the same launch at up to 64 rows.
        out: `[..., N]`, or `[..., N / 2]` with a gate. Holds the result if given, and overlaps no input.
    """
    try:
        options = _options("linear", gate, weight_scale, frozen, workspace)
        if out is None:
            return torch.ops.fi.linear.default(x, weight, bias, **options)
        torch.ops.fi.linear.out(x, weight, bias, **options, out=out)
        return out
    except TYPE_ERRORS:
        check_types(linear, locals())
        raise


def add_rmsnorm_linear(
    x: Tensor,
    residual: Tensor,
    norm_weight: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_bias: float = 0.0,
    gate: str | int | None = None,
    weight_scale: Tensor | None = None,
    frozen: bool = False,
    workspace: Workspace | None = None,
    out: Tensor | None = None,
    new_residual: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`linear` of the norm that `add_rmsnorm(x, residual, norm_weight, eps, weight_bias=...)` gives.

    Args:
        residual: Of x's shape and dtype.
        norm_weight: `[K]`, in x's dtype or fp32.
        weight_bias: Added to `norm_weight`. Gemma's is 1.
        new_residual: Holds `x + residual` if given. Unlike `add_rmsnorm`'s, it may not be `residual`.

    Returns:
        `(out, new_residual)`.
    """
    args = x, residual, norm_weight, weight, bias, eps
    try:
        options = _options("add_rmsnorm_linear", gate, weight_scale, frozen, workspace)
        if out is None and new_residual is None:
            return torch.ops.fi.add_rmsnorm_linear.default(*args, weight_bias=weight_bias, **options)
        out = _new_out(x, weight, options["gate"]) if out is None else out
        new_residual = x.new_empty(x.shape) if new_residual is None else new_residual
        torch.ops.fi.add_rmsnorm_linear.out(
            *args, weight_bias=weight_bias, **options, out=out, new_residual=new_residual
        )
        return out, new_residual
    except TYPE_ERRORS:
        check_types(add_rmsnorm_linear, locals())
        raise
