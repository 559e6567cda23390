"""Attention over a paged cache or ragged keys, one request at a time."""

import math
from typing import Any

import torch
from torch import Tensor

from ._scales import product


def paged_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    *,
    scale: float | None = None,
    window_left: int = -1,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    k_scale_factor: float | None = None,
    v_scale_factor: float | None = None,
    kv_starts: Tensor | None = None,
    lse: Tensor | None = None,
    scratch: Tensor | None = None,
    counters: Tensor | None = None,
    batch_invariant: bool = False,
    tactic: int = 0,
) -> Tensor:
    """A causal `paged_prefill` whose requests all have one query (`[B, Hq, D]`) or `q.shape[1]`."""
    q_len = q.shape[1] if q.dim() == 4 else 1
    rows = q.flatten(0, -3)
    rows_lse = None if lse is None else lse.new_empty(rows.shape[:-1])
    out = paged_prefill(
        rows,
        k_cache,
        v_cache,
        block_tables,
        seq_lens,
        torch.arange(len(q) + 1) * q_len,
        q_len,
        scale=scale,
        window_left=window_left,
        softcap=softcap,
        sinks=sinks,
        k_scale=k_scale,
        v_scale=v_scale,
        k_scale_factor=k_scale_factor,
        v_scale_factor=v_scale_factor,
        kv_starts=kv_starts,
        lse=rows_lse,
    )
    if lse is not None and rows_lse is not None:
        lse.copy_(rows_lse.view(lse.shape))
    return out.view(*q.shape[:-1], v_cache.shape[-1])


@torch.no_grad()
def paged_prefill(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor,
    max_q_len: int,
    *,
    causal: bool = True,
    window_right: int = -1,
    scale: float | None = None,
    window_left: int = -1,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    k_scale_factor: float | None = None,
    v_scale_factor: float | None = None,
    kv_starts: Tensor | None = None,
    lse: Tensor | None = None,
    scratch: Tensor | None = None,
    counters: Tensor | None = None,
    batch_invariant: bool = False,
    tactic: int = 0,
) -> Tensor:
    """Attend rows `cu_seqlens_q[b]:cu_seqlens_q[b + 1]` of `q` to the `seq_lens[b]` keys of request b.

    A length includes the queries, so query i of n sits at position `seq_lens[b] - n + i`. It sees the
    keys from `max(kv_starts[b], position - window_left)` on: up to its own position if `causal`, and
    otherwise up to `position + window_right`. A window of -1 has no end. A row that sees no key, or belongs
    to no request, gives 0.

    `max_q_len`, `scratch`, `counters`, `batch_invariant` and `tactic` serve the kernels only.
    """
    dtype = torch.promote_types(q.dtype, torch.float32)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    sinks = q.new_full(q.shape[1:2], -math.inf, dtype=dtype) if sinks is None else sinks.to(dtype)
    starts = [0] * len(seq_lens) if kv_starts is None else kv_starts.tolist()
    bounds = cu_seqlens_q.tolist()
    k_scale, v_scale = product(k_scale, k_scale_factor, q.device), product(v_scale, v_scale_factor, q.device)

    out = q.new_zeros(*q.shape[:-1], v_cache.shape[-1])
    row_lse = sinks.repeat(len(q), 1)
    for request, length in enumerate(seq_lens.tolist()):
        rows = slice(bounds[request], bounds[request + 1])
        first_position = length - (rows.stop - rows.start)
        first_key = max(0, starts[request], first_position - window_left if window_left >= 0 else 0)
        if rows.start == rows.stop or first_key >= length:
            continue

        # Only keys that some row sees are gathered: the rest of the table and cache may hold anything.
        keys = torch.arange(first_key, length, device=q.device)
        k = _gather(k_cache, block_tables[request], keys, k_scale, dtype)
        v = _gather(v_cache, block_tables[request], keys, v_scale, dtype)
        positions = torch.arange(first_position, length, device=q.device)
        visible = _visible(positions, keys, window_left, 0 if causal else window_right)
        out[rows], row_lse[rows] = _attend(q[rows].to(dtype), k, v, visible, scale, softcap, sinks)

    if lse is not None:
        lse.copy_(row_lse)
    return out


def ragged_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_q_len: int,
    *,
    causal: bool = True,
    window_right: int = -1,
    scale: float | None = None,
    window_left: int = -1,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    k_scale_factor: float | None = None,
    v_scale_factor: float | None = None,
    lse: Tensor | None = None,
    scratch: Tensor | None = None,
    counters: Tensor | None = None,
    batch_invariant: bool = False,
    tactic: int = 0,
) -> Tensor:
    """A `paged_prefill` on pages of one token, of which request b owns those from `cu_seqlens_k[b]` on."""
    lengths = cu_seqlens_k.diff()
    table = cu_seqlens_k[:-1, None] + torch.arange(max(lengths.tolist(), default=0), device=q.device)
    return paged_prefill(
        q,
        k[:, None],
        v[:, None],
        table,
        lengths,
        cu_seqlens_q,
        max_q_len,
        causal=causal,
        window_right=window_right,
        scale=scale,
        window_left=window_left,
        softcap=softcap,
        sinks=sinks,
        k_scale=k_scale,
        v_scale=v_scale,
        k_scale_factor=k_scale_factor,
        v_scale_factor=v_scale_factor,
        lse=lse,
    )


def mla_decode(
    q: Tensor,
    kv_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    scale: float,
    *,
    value_dim: int = 512,
    q_pe: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_q_len: int | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    k_scale_factor: float | None = None,
    v_scale_factor: float | None = None,
    lse: Tensor | None = None,
    scratch: Tensor | None = None,
    counters: Tensor | None = None,
    batch_invariant: bool = False,
    tactic: int = 0,
) -> Tensor:
    """Causal attention with one KV head, whose values are the first `value_dim` columns of its keys."""
    q = q if q_pe is None else torch.cat([q, q_pe], -1)
    keys = kv_cache[:, :, None]
    paged = (q, keys, keys[..., :value_dim], block_tables, seq_lens)
    options: dict[str, Any] = {
        "scale": scale,
        "sinks": sinks,
        "k_scale": k_scale,
        "v_scale": v_scale,
        "k_scale_factor": k_scale_factor,
        "v_scale_factor": v_scale_factor,
        "lse": lse,
    }
    if cu_seqlens_q is None:
        return paged_decode(*paged, **options)
    return paged_prefill(*paged, cu_seqlens_q, len(q), **options)


def sparse_mla(
    q: Tensor,
    kv_cache: Tensor,
    slots: Tensor,
    scale: float,
    *,
    value_dim: int = 512,
    q_pe: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    k_scale_factor: float | None = None,
    v_scale_factor: float | None = None,
    lse: Tensor | None = None,
    scratch: Tensor | None = None,
    counters: Tensor | None = None,
    batch_invariant: bool = False,
    tactic: int = 0,
) -> Tensor:
    """`mla_decode` with a request for each token, over a copy of the rows that it names in pages of 1."""
    named = slots >= 0
    page_size = kv_cache.shape[1]
    rows = kv_cache[slots[named].long() // page_size, slots[named].long() % page_size]
    if rows.dtype == torch.uint8:
        values, scales, rope = (x.flatten().clone() for x in rows.split([512, 16, 128], -1))
        dtype = torch.promote_types(q.dtype, torch.float32)
        latent = values.view(torch.float8_e4m3fn).view(-1, 128).to(dtype)
        latent *= scales.view(torch.float32)[:, None]
        rows = torch.cat([latent.view(-1, 512), rope.view(torch.bfloat16).view(-1, 64)], -1)
    lengths = named.sum(-1)
    table = (lengths.cumsum(0) - lengths)[:, None] + torch.arange(slots.shape[1], device=slots.device)
    return mla_decode(
        q,
        rows[:, None],
        table,
        lengths,
        scale,
        value_dim=value_dim,
        q_pe=q_pe,
        sinks=sinks,
        k_scale=k_scale,
        v_scale=v_scale,
        k_scale_factor=k_scale_factor,
        v_scale_factor=v_scale_factor,
        lse=lse,
    )


def _gather(cache: Tensor, pages: Tensor, keys: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The `[keys, Hkv, D]` entries at positions `keys` of the request that owns `pages`."""
    page_size = cache.shape[1]
    entries = cache[pages[keys // page_size].long(), keys % page_size].to(dtype)
    return entries if scale is None else entries * scale.reshape(-1, 1)


def _visible(positions: Tensor, keys: Tensor, window_left: int, window_right: int) -> Tensor:
    """The `[queries, keys]` mask of what each query sees."""
    behind = positions[:, None] - keys
    visible = behind >= -window_right if window_right >= 0 else torch.ones_like(behind, dtype=torch.bool)
    return visible & (behind <= window_left) if window_left >= 0 else visible


def _attend(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float, softcap: float, sinks: Tensor
) -> tuple[Tensor, Tensor]:
    """The `[queries, Hq, Dv]` output and `[queries, Hq]` log-sum-exp of one request."""
    heads = (k.shape[1], q.shape[1] // k.shape[1])  # (KV head, query head within its group)
    scores = torch.einsum("qhgd,khd->qhgk", q.unflatten(1, heads), k) * scale
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~visible[:, None, None], -math.inf)

    # A sink is one more logit in the softmax, whose share of the weight is thrown away.
    logits = torch.cat([scores, sinks.reshape(*heads, 1).expand(len(q), -1, -1, -1)], dim=-1)
    lse = logits.logsumexp(-1, keepdim=True)
    weights = logits.softmax(-1)[..., :-1].masked_fill(lse == -math.inf, 0.0)
    return torch.einsum("qhgk,khd->qhgd", weights, v).flatten(1, 2), lse.flatten(1)
