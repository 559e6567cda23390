"""Writes into a paged cache."""

import torch
from torch import Tensor

from ._arguments import KV_SCALES, TYPE_ERRORS, check_types, with_kv_scales, with_scale
from ._library import define

define(
    "append_cache(Tensor x, Tensor(a!) cache, Tensor slots, *, Tensor? x_pe=None, Tensor? scale=None, "
    "float? scale_factor=None) -> ()"
)
define(
    "append_kv(Tensor k, Tensor v, Tensor(a!) kv_cache, Tensor slots, *, Tensor(b!)? v_cache=None, "
    f"{KV_SCALES}) -> ()"
)
define(
    "append_packed(Tensor x, Tensor(a!) cache, Tensor slots, *, Tensor? x_pe=None, bool pow2_scales=False) "
    "-> ()"
)

_ROPE = (
    "Tensor q, Tensor k, Tensor v, Tensor(a!) kv_cache, Tensor slots, Tensor? positions, Tensor cos_sin, *, "
    "Tensor? sin=None, Tensor(b!)? v_cache=None, bool interleaved=False, Tensor? q_norm=None, "
    f"Tensor? k_norm=None, float eps=1e-06, {KV_SCALES}"
)
define(f"rope_append_kv({_ROPE}) -> Tensor", lambda q, *args, **kwargs: q.new_empty(q.shape))
define(f"rope_append_kv.out({_ROPE}, Tensor(c!) out) -> ()")


def append_cache(
    x: Tensor,
    cache: Tensor,
    slots: Tensor,
    *,
    x_pe: Tensor | None = None,
    scale: Tensor | float | None = None,
) -> None:
    """Stores `x[t] / scale` in slot `slots[t]` of the cache.

    Args:
        x: `[T, ...]`.
        cache: `[pages, page_size, ...]`, in x's dtype or `float8_e4m3fn`, which saturates.
        slots: At most `T` slots, each `page * page_size + offset`. A negative slot is skipped, and so
            are the rows past the last.
        x_pe: Of x's shape but for the last size. Its columns follow x's in the cache, as if concatenated.
        scale: A number, or in fp32 one element, or `[heads]` for an `x` of `[T, heads, D]`.
    """
    try:
        torch.ops.fi.append_cache.default(x, cache, slots, **with_scale({"x_pe": x_pe}, "scale", scale))
    except TYPE_ERRORS:
        check_types(append_cache, locals())
        raise


def append_kv(
    k: Tensor,
    v: Tensor,
    kv_cache: Tensor,
    slots: Tensor,
    *,
    v_cache: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> None:
    """`append_cache` of keys and values in one launch.

    Args:
        k: `[T, Hkv, D]`.
        v: `[T, Hkv, D]`. Its head size may differ if `v_cache` is given.
        kv_cache: `[pages, 2, page_size, Hkv, D]`, of which attention reads `kv_cache[:, 0]` and
            `kv_cache[:, 1]`. With `v_cache`, it is the keys' `[pages, page_size, Hkv, D]` alone.
        slots: As in `append_cache`.
        v_cache: The values' pool. It may interleave with `kv_cache`, unless both are inputs of a
            compiled function.
        k_scale: A number, or in fp32 one element or `[Hkv]`. The cache stores `k / k_scale`.
        v_scale: The same for the values.
    """
    try:
        options = with_kv_scales({"v_cache": v_cache}, k_scale, v_scale)
        torch.ops.fi.append_kv.default(k, v, kv_cache, slots, **options)
    except TYPE_ERRORS:
        check_types(append_kv, locals())
        raise


def append_packed(
    x: Tensor, cache: Tensor, slots: Tensor, *, x_pe: Tensor | None = None, pow2_scales: bool = False
) -> None:
    """Quantises each 128 values of `x[t]` to e4m3 with a scale of their own, into slot `slots[t]`.

    Args:
        x: An indexer's keys, `[T, 128]`, or latents with their RoPE keys, `[T, 576]`.
        cache: uint8, in one of vLLM's two layouts. `[pages, page_size, 132]` is for an indexer's keys: a
            page holds the values of all its tokens, then their fp32 scales. `[pages, page_size, 656]` is for
            latents: a token holds 512 values, their four scales, and the RoPE key in bf16.
        slots: As in `append_cache`.
        x_pe: The RoPE keys apart, `[T, 64]`. `x` is then `[T, 512]`.
        pow2_scales: Whether a scale, which is the largest magnitude over 448, is rounded up to a power of 2.
    """
    try:
        torch.ops.fi.append_packed.default(x, cache, slots, x_pe=x_pe, pow2_scales=pow2_scales)
    except TYPE_ERRORS:
        check_types(append_packed, locals())
        raise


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
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Normalises each head of q and k if asked, rotates them, and does `append_kv`, in one launch.

    The steps are computed in fp32 and rounded once. `k` and `v` are left as they are.

    Args:
        q: `[T, Hq, D]`. Head sizes, v's too, are even and at most 512.
        positions: `[T]` rows of `cos_sin`, also for the tokens whose slot is skipped. One that is out of
            range raises on the CPU, and gives NaN in that token's q and key on a GPU. With None, token t
            uses row t.
        cos_sin: `[positions, rotary_dim]`, cosines then sines, in q's dtype or fp32. Only the first
            `rotary_dim` elements of a head are rotated.
        sin: The sines apart. `cos_sin` is then the cosines alone, and both are `[positions, rotary_dim / 2]`.
        interleaved: Whether element `2i` pairs with `2i + 1` (GPT-J), not `i` with `i + rotary_dim / 2`.
        q_norm: `[D]`, in q's dtype or fp32: the weight of an `rmsnorm` of each head before the rotation.
        k_norm: The same for the keys.
        eps: That of both norms.
        out: Holds the result if given. It may be `q`.

    The other arguments are those of `append_kv`.

    Returns:
        The rotated q.
    """
    try:
        args = (q, k, v, kv_cache, slots, positions, cos_sin)
        options = {
            "sin": sin,
            "v_cache": v_cache,
            "interleaved": interleaved,
            "q_norm": q_norm,
            "k_norm": k_norm,
            "eps": eps,
        }
        options = with_kv_scales(options, k_scale, v_scale)
        if out is None:
            return torch.ops.fi.rope_append_kv.default(*args, **options)
        torch.ops.fi.rope_append_kv.out(*args, **options, out=out)
        return out
    except TYPE_ERRORS:
        check_types(rope_append_kv, locals())
        raise
