"""Writes into a paged cache."""

import torch
from torch import Tensor

from ._library import define

define("append_cache(Tensor x, Tensor(a!) cache, Tensor slots, *, Tensor? scale=None) -> ()")
define(
    "append_kv(Tensor k, Tensor v, Tensor(a!) kv_cache, Tensor slots, *, Tensor(b!)? v_cache=None, "
    "Tensor? k_scale=None, Tensor? v_scale=None) -> ()"
)


def append_cache(x: Tensor, cache: Tensor, slots: Tensor, *, scale: Tensor | None = None) -> None:
    """Stores `x[t] / scale` in slot `slots[t]` of the cache.

    Args:
        x: `[T, ...]`.
        cache: `[pages, page_size, ...]`, in x's dtype or `float8_e4m3fn`, which saturates.
        slots: At most `T` slots, each `page * page_size + offset`. A negative slot is skipped, and so
            are the rows past the last.
        scale: fp32, one element, or `[heads]` for an `x` of `[T, heads, D]`.
    """
    torch.ops.fi.append_cache.default(x, cache, slots, scale=scale)


def append_kv(
    k: Tensor,
    v: Tensor,
    kv_cache: Tensor,
    slots: Tensor,
    *,
    v_cache: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """`append_cache` of keys and values in one launch.

    Args:
        k: `[T, Hkv, D]`.
        v: `[T, Hkv, D]`. Its head size may differ if `v_cache` is given.
        kv_cache: `[pages, 2, page_size, Hkv, D]`, of which attention reads `kv_cache[:, 0]` and
            `kv_cache[:, 1]`. With `v_cache`, it is the keys' `[pages, page_size, Hkv, D]` alone.
        slots: As in `append_cache`.
        v_cache: The values' pool. Under `torch.compile` it must not share storage with `kv_cache`.
        k_scale: fp32, one element or `[Hkv]`. The cache stores `k / k_scale`.
        v_scale: The same for the values.
    """
    torch.ops.fi.append_kv.default(k, v, kv_cache, slots, v_cache=v_cache, k_scale=k_scale, v_scale=v_scale)
