"""Writes into a paged cache."""

import torch
from torch import Tensor


@torch.no_grad()
def append_cache(x: Tensor, cache: Tensor, slots: Tensor, *, scale: Tensor | None = None) -> None:
    """Store `x[t] / scale` at slot `slots[t]`, which is `page * page_size + offset`.

    Negative slots and rows past the end of `slots` are skipped. `scale` has one element, or one for
    each head of a `[T, heads, D]` input. An FP8 cache saturates, and NaN stays NaN.
    """
    live = slots >= 0
    rows = x[: len(slots)][live].to(torch.promote_types(x.dtype, torch.float32))
    if scale is not None:
        rows = rows / (scale.reshape(()) if scale.numel() == 1 else scale.reshape(-1, 1))
    if cache.dtype == torch.float8_e4m3fn:
        largest = torch.finfo(cache.dtype).max
        rows = rows.clamp(-largest, largest)
    targets, page_size = slots[live].long(), cache.shape[1]
    cache[targets // page_size, targets % page_size] = rows.to(cache.dtype)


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
    """`append_cache` into `kv_cache[:, 0]` and `kv_cache[:, 1]`, or into `kv_cache` and `v_cache`."""
    k_pool, v_pool = kv_cache.unbind(1) if v_cache is None else (kv_cache, v_cache)
    append_cache(k, k_pool, slots, scale=k_scale)
    append_cache(v, v_pool, slots, scale=v_scale)
