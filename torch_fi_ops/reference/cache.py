"""Writes into a paged cache."""

import torch
from torch import Tensor

from ._scales import product
from .norm import rmsnorm


@torch.no_grad()
def append_cache(
    x: Tensor,
    cache: Tensor,
    slots: Tensor,
    *,
    x_pe: Tensor | None = None,
    scale: Tensor | None = None,
    scale_factor: float | None = None,
) -> None:
    """Store `x[t] / scale` at slot `slots[t]`, which is `page * page_size + offset`.

    Negative slots and rows past the end of `slots` are skipped. `scale` has one element, or one for
    each head of a `[T, heads, D]` input. An FP8 cache saturates, and NaN stays NaN.
    """
    x = x if x_pe is None else torch.cat([x, x_pe], -1)
    scale, live = product(scale, scale_factor, x.device), slots >= 0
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
    k_scale_factor: float | None = None,
    v_scale_factor: float | None = None,
) -> None:
    """`append_cache` into `kv_cache[:, 0]` and `kv_cache[:, 1]`, or into `kv_cache` and `v_cache`."""
    k_pool, v_pool = kv_cache.unbind(1) if v_cache is None else (kv_cache, v_cache)
    append_cache(k, k_pool, slots, scale=k_scale, scale_factor=k_scale_factor)
    append_cache(v, v_pool, slots, scale=v_scale, scale_factor=v_scale_factor)


@torch.no_grad()
def append_packed(
    x: Tensor, cache: Tensor, slots: Tensor, *, x_pe: Tensor | None = None, pow2_scales: bool = False
) -> None:
    """Store groups of 128 values in e4m3 with their fp32 scales, in the layout of `cache`'s last size.

    A scale is the group's largest magnitude, NaN aside, over 448, with vLLM's floor for that layout.
    """
    x = x if x_pe is None else torch.cat([x, x_pe], -1)
    live, page_size, latent = slots >= 0, cache.shape[1], cache.shape[2] == 656
    rows, pages, tokens = (
        x[: len(slots)][live],
        slots[live].long() // page_size,
        slots[live].long() % page_size,
    )
    groups = rows[:, :512].float().unflatten(1, (-1, 128))
    amax = groups.abs().nan_to_num(0.0, torch.inf).amax(-1, keepdim=True)
    largest = torch.full_like(amax, 448)  # A GPU would multiply by a number's reciprocal.
    scales = (amax / largest).clamp(min=1e-4) if latent else amax.clamp(min=1e-4) / largest
    if pow2_scales:
        scales = scales.double().log2().ceil().exp2().float()
    quotients = (groups / scales).clamp(-448, 448).flatten(1)
    values = quotients.to(torch.float8_e4m3fn).view(torch.uint8).masked_fill(quotients.isnan(), 0x7F)
    scale_bytes = scales.view(torch.uint8).flatten(1)
    if latent:
        cache[pages, tokens] = torch.cat([values, scale_bytes, rows[:, 512:].bfloat16().view(torch.uint8)], 1)
    else:
        all_values, all_scales = cache.view(len(cache), page_size * 132).split(
            [page_size * 128, page_size * 4], 1
        )
        all_values.unflatten(1, (-1, 128))[pages, tokens] = values
        all_scales.unflatten(1, (-1, 4))[pages, tokens] = scale_bytes


@torch.no_grad()
def rope_append_kv(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_cache: Tensor,
    slots: Tensor,
    positions: Tensor | None,
    cos_sin: Tensor,
    *,
    sin: Tensor | None = None,
    v_cache: Tensor | None = None,
    interleaved: bool = False,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    k_scale_factor: float | None = None,
    v_scale_factor: float | None = None,
) -> Tensor:
    """Normalise and rotate each head of q and k with one rounding, append k and v, and return q."""
    wide = torch.promote_types(q.dtype, torch.float32)
    cos_sin = cos_sin if sin is None else torch.cat([cos_sin, sin], 1)
    half = cos_sin.shape[1] // 2
    angles = cos_sin[slice(len(q)) if positions is None else positions, None].to(wide)
    cosines, sines = angles[..., :half], angles[..., half:]
    first = slice(0, 2 * half, 2) if interleaved else slice(0, half)
    second = slice(1, 2 * half, 2) if interleaved else slice(half, 2 * half)

    def rotate(x: Tensor, weight: Tensor | None) -> Tensor:
        x = x.to(wide, copy=True) if weight is None else rmsnorm(x.to(wide), weight, eps)
        a, b = x[..., first], x[..., second]
        x[..., first], x[..., second] = a * cosines - b * sines, b * cosines + a * sines
        return x

    k_scale, v_scale = product(k_scale, k_scale_factor, q.device), product(v_scale, v_scale_factor, q.device)
    append_kv(rotate(k, k_norm), v, kv_cache, slots, v_cache=v_cache, k_scale=k_scale, v_scale=v_scale)
    return rotate(q, q_norm).to(q.dtype)
