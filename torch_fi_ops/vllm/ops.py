"""The ops in `torch.ops.fi_vllm`, through which a graph that vLLM compiles reaches our kernels.

They return new tensors, which keeps the pass simple, and look up the cache and the slots at run time, as
vLLM's own attention op does. They serve small steps, which CUDA graphs replay without Python.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.attention import get_attention_context, unified_kv_cache_update
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name, direct_register_custom_op

import torch_fi_ops as fi

from . import allreduce, workspace

GATES = (None, "silu", "gelu_tanh")  # An op takes the index.

_library = torch.library.Library("fi_vllm", "FRAGMENT")


def _op(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    def define(function: Callable[..., Any]) -> Any:
        direct_register_custom_op(function.__name__, function, fake_impl=fake, target_lib=_library)
        return getattr(torch.ops.fi_vllm, function.__name__).default

    return define


def _like_first(x: Tensor, *args: Any) -> Tensor:
    return torch.empty_like(x)


# A mark says what vLLM's code has computed as `y`. The pass removes every mark, and keeps either `y` or ours.
@_op(_like_first)
def mark_linear(y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor | None) -> Tensor:
    return y.clone()


@_op(_like_first)
def mark_gate(y: Tensor, x: Tensor, gate: int) -> Tensor:
    return y.clone()


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor | None, gate: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(weight) // (2 if gate else 1))


def linear_options(scale: Tensor | None, gate: int = 0) -> dict[str, Any]:
    # Weights change only between steps, and a step starts with launches that wait for all earlier work.
    return {"gate": GATES[gate], "weight_scale": scale, "frozen": True}


@_op(_product)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor | None, gate: int) -> Tensor:
    return fi.linear(x, weight, bias, **linear_options(scale, gate))


@_op(lambda x, *args: (x.new_empty(x.shape), x.new_empty(x.shape)))
def add_rmsnorm(
    x: Tensor, residual: Tensor, norm_weight: Tensor, eps: float, weight_bias: float
) -> tuple[Tensor, Tensor]:
    return fi.add_rmsnorm(x, residual, norm_weight, eps, weight_bias=weight_bias)


@_op(lambda x, *args: (x.new_empty(x.shape), x.new_empty(x.shape)))
def allreduce_add_rmsnorm(
    x: Tensor, residual: Tensor, norm_weight: Tensor, eps: float, weight_bias: float
) -> tuple[Tensor, Tensor]:
    return allreduce.current().allreduce_add_rmsnorm(x, residual, norm_weight, eps, weight_bias=weight_bias)


@_op(lambda x, *args: (_product(x, *args[4:]), x.new_empty(x.shape)))
def add_rmsnorm_linear(
    x: Tensor,
    residual: Tensor,
    norm_weight: Tensor,
    eps: float,
    weight_bias: float,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    gate: int,
) -> tuple[Tensor, Tensor]:
    options: dict[str, Any] = linear_options(scale, gate) | {"workspace": workspace.current(x.device)}
    return fi.add_rmsnorm_linear(
        x, residual, norm_weight, weight, bias, eps, weight_bias=weight_bias, **options
    )


@_op(lambda q, *args: q.new_empty(0))
def append_kv(q: Tensor, k: Tensor, v: Tensor, layer_name: LayerNameType) -> Tensor:
    """vLLM's cache write, which attention follows by taking the result. `q` is there for the pass to see."""
    return unified_kv_cache_update(k, v, layer_name)


@_op(lambda q, *args: (q.new_empty(q.shape), q.new_empty(0)))
def rope_append_kv(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer_name: LayerNameType,
    positions: Tensor | None,
    cos_sin: Tensor,
    sin: Tensor | None,
    interleaved: bool,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    _, layer, kv_cache, slots = get_attention_context(_resolve_layer_name(layer_name))
    if slots is None:  # The profiling run has no cache.
        return q.new_zeros(q.shape), q.new_empty(0)
    k_cache, v_cache, scales = layer.impl.split_cache(layer, kv_cache)
    options: dict[str, Any] = {"sin": sin, "interleaved": interleaved, "q_norm": q_norm, "k_norm": k_norm}
    rotated = fi.rope_append_kv(
        q, k, v, k_cache, slots, positions, cos_sin, v_cache=v_cache, eps=eps, **options, **scales
    )
    return rotated, q.new_empty(0)


def _qkv_results(x: Tensor, heads: int, head_size: int, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    residual = args[-4]
    return (
        x.new_empty(x.shape[0], heads, head_size),
        x.new_empty(0),
        x.new_empty(0 if residual is None else x.shape),
    )


@_op(_qkv_results)
def linear_rope_append_kv(
    x: Tensor,
    heads: int,
    head_size: int,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    layer_name: LayerNameType,
    positions: Tensor | None,
    cos_sin: Tensor,
    sin: Tensor | None,
    residual: Tensor | None,
    norm_weight: Tensor | None,
    eps: float,
    weight_bias: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The results of `rope_append_kv`, and the new residual if x first goes through a norm."""
    _, layer, kv_cache, slots = get_attention_context(_resolve_layer_name(layer_name))
    shared, nothing = workspace.current(x.device), x.new_empty(0)
    if slots is None:  # The profiling run has no cache.
        total = x.new_empty(0) if residual is None else x + residual
        return x.new_zeros(len(x), heads, head_size), nothing, total.contiguous()
    k_cache, v_cache, scales = layer.impl.split_cache(layer, kv_cache)
    args = weight, k_cache, slots, positions, cos_sin, bias
    options = {
        "sin": sin,
        "v_cache": v_cache,
        "weight_scale": scale,
        "frozen": True,
        "workspace": shared,
    } | scales
    if residual is None or norm_weight is None:
        return fi.linear_rope_append_kv(x, *args, **options), nothing, x.new_empty(0)
    q, total = fi.add_rmsnorm_linear_rope_append_kv(
        x, residual, norm_weight, *args, eps, weight_bias=weight_bias, **options
    )
    return q, nothing, total
