"""FlashMLA's calls over `mla_decode` and `sparse_mla`: `from torch_fi_ops import flash_mla`.

The functions take the arguments of FlashMLA as vLLM ships it, and of SGLang's build. One that our op cannot
honour raises `NotImplementedError`, which names it.
"""

import math
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

import torch_fi_ops as fi

from ._adapter_arguments import PACKED_ROW_BYTES, check_dims, check_result, first_slots, refuse

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]

_FP8 = torch.float8_e4m3fn
# The int32 values in a row of FlashMLA's schedule, which is the width of the buffers that engines copy it to.
_SCHEDULE_WIDTH = 8


@dataclass
class FlashMLASchedMeta:
    """Stands for FlashMLA's schedule. It stays empty, since our kernels divide the work on the device."""

    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(cache_seqlens: Tensor | None = None, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """Placeholders for `tile_scheduler_metadata` and `num_splits`, which fit any call.

    Returns:
        `(FlashMLASchedMeta(), None)`. Callers that pass `cache_seqlens` may copy the results into a graph's
        buffers, so they get int32 zeros of shapes `[1, 8]` and `[B + 1]`.
    """
    if cache_seqlens is None:
        return FlashMLASchedMeta(), None
    zeros = cache_seqlens.new_zeros(_SCHEDULE_WIDTH + cache_seqlens.shape[0] + 1, dtype=torch.int32)
    return zeros[None, :_SCHEDULE_WIDTH], zeros[_SCHEDULE_WIDTH:]


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
    *,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
    workspace: fi.Workspace | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends to cached rows whose first `head_dim_v` columns are also the values.

    Args:
        q: `[B, q_len, H, D]`. FP8 queries give bfloat16.
        k_cache: `[pages, page_size, 1, D]`, in q's dtype or `float8_e4m3fn`, with any page size. With
            `indices` it may also hold packed rows of 656 bytes.
        softmax_scale: Defaults to `D ** -0.5`.
        causal: If false, all of a request's tokens see every key, which takes a launch for each token.
        indices: `[B, q_len, k]`, the slots that each token attends to, or -1. They replace `block_table` and
            `cache_seqlens`.
        attn_sink: fp32 `[H]`, with `indices`. It counts in the softmax, but not in `lse`.
        topk_length: `[B]`, how many of a request's `indices` count.
        descale_q: fp32, one element. Multiplies `q`.
        descale_k: The same for the cache, as keys and as values.
        workspace: Saves each call a memset.

    Returns:
        `out`, `[B, q_len, H, head_dim_v]`, and `lse`, `[B, H, q_len]`. As in FlashMLA, that is a transposed
        view of natural logs, with +inf for a row that sees no key.
    """
    op = "flash_mla_with_kvcache"
    check_dims(op, "q", q, 4, "[batch, tokens, H, D]")
    check_dims(op, "k_cache", k_cache, 4, "[pages, page_size, 1, D]")
    sparse = indices is not None
    packed = sparse and k_cache.itemsize == 1 and k_cache.shape[-1] == PACKED_ROW_BYTES
    refuse(
        op,
        extra_k_cache=extra_k_cache is not None,
        extra_indices_in_kvcache=extra_indices_in_kvcache is not None,
        extra_topk_length=extra_topk_length is not None,
        # Other caches with scales inside their rows.
        is_fp8_kvcache=is_fp8_kvcache and k_cache.shape[-1] != q.shape[-1] and not packed,
        k_cache=k_cache.shape[2] != 1 or (k_cache.itemsize == 1 and k_cache.dtype != _FP8 and not packed),
    )
    if sparse and causal:
        raise ValueError(f"{op}: causal is True, but must be False with indices, which are the only mask")
    if not sparse and (attn_sink is not None or topk_length is not None):
        raise ValueError(f"{op}: attn_sink or topk_length was given, but they need indices")
    for name, descale in (("descale_q", descale_q), ("descale_k", descale_k)):
        refuse(op, **{name: descale is not None and descale.numel() != 1})

    batch, q_len, heads, width = q.shape
    q = q.bfloat16() if q.dtype == _FP8 else q  # Exact: bf16 holds every FP8 value.
    if out is None:
        out = q.new_empty(batch, q_len, heads, head_dim_v)
    check_result(op, "out", out, (batch, q_len, heads, head_dim_v), q.device)
    k_scale = descale_k if descale_q is None else descale_q if descale_k is None else descale_q * descale_k
    scale = width**-0.5 if softmax_scale is None else softmax_scale
    # vLLM asks for batch invariance by writing a schedule of its own, with no splits, into the metadata.
    has_own_schedule = getattr(tile_scheduler_metadata, "tile_scheduler_metadata", None) is not None
    options: dict[str, Any] = {"value_dim": head_dim_v, "k_scale": k_scale, "v_scale": descale_k}
    options |= {"workspace": workspace, "batch_invariant": enable_batch_invariant or has_own_schedule}
    cache = k_cache[:, :, 0]

    if indices is not None:
        check_dims(op, "indices", indices, 3, "[batch, tokens, k]")
        check_result(op, "indices", indices, (batch, q_len, indices.shape[2]), q.device)
        if not out.is_contiguous():
            raise ValueError(f"{op}: out has strides {list(out.stride())}, but must be contiguous")
        if topk_length is not None:
            check_result(op, "topk_length", topk_length, (batch,), q.device)
            indices = first_slots(indices, topk_length[:, None])
        q, slots, rows = (x.flatten(0, 1) for x in (q, indices, out))
        cache = cache.view(torch.uint8) if packed else cache
        lse = _attend_to_slots(op, q, cache, slots, scale, attn_sink, rows, **options)
        return out, lse.view(batch, q_len, heads).mT

    if block_table is None or cache_seqlens is None:
        raise ValueError(f"{op}: block_table or cache_seqlens is None, but dense attention needs both")
    lse = q.new_empty(batch, q_len, heads, dtype=torch.float32)
    for tokens in [slice(None)] if causal else [slice(i, i + 1) for i in range(q_len)]:
        results: dict[str, Any] = {"out": out[:, tokens], "lse": lse[:, tokens]}
        fi.mla_decode(q[:, tokens], cache, block_table, cache_seqlens, scale, **options, **results)
    return out, _mark_empty_rows(lse).mT


class _MaxLogits:
    """Stands where FlashMLA returns each row's greatest score, which engines drop."""

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("flash_mla_sparse_fwd: torch_fi_ops does not compute max_logits")

    __getitem__ = __add__ = __sub__ = __mul__ = __truediv__ = __torch_function__

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and hasattr(Tensor, name):
            self.__torch_function__()
        raise AttributeError(name)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
    *,
    workspace: fi.Workspace | None = None,
) -> tuple[Tensor, Any, Tensor]:
    """Attends to the rows of `kv` that each token names. Their first `d_v` columns are also the values.

    Args:
        q: `[T, H, D]`, with any `H` up to 128.
        kv: `[keys, 1, D]`, in q's dtype.
        indices: `[T, 1, k]`. One that is negative, or `keys` or more, is skipped.
        attn_sink: fp32 `[H]`. It counts in the softmax, but not in `lse`.
        topk_length: `[T]`, how many of a token's `indices` count.
        workspace: Saves each call a memset.

    Returns:
        `(out, max_logits, lse)`. `lse` is `[T, H]`, in natural logs, with +inf for a row that sees no key.
        Any use of `max_logits` raises `NotImplementedError`.
    """
    op = "flash_mla_sparse_fwd"
    check_dims(op, "q", q, 3, "[tokens, H, D]")
    check_dims(op, "kv", kv, 3, "[keys, 1, D]")
    check_dims(op, "indices", indices, 3, "[tokens, 1, k]")
    refuse(op, kv=kv.shape[1] != 1 or kv.itemsize == 1)
    check_result(op, "indices", indices, (len(q), 1, indices.shape[2]), q.device)
    out = q.new_empty(*q.shape[:2], d_v) if out is None else out
    slots = indices[:, 0]
    slots = slots.where(slots.clamp(0, len(kv) - 1) == slots, -1)
    if topk_length is not None:
        check_result(op, "topk_length", topk_length, (len(q),), q.device)
        slots = first_slots(slots, topk_length)
    lse = _attend_to_slots(op, q, kv, slots, sm_scale, attn_sink, out, value_dim=d_v, workspace=workspace)
    return out, _MaxLogits(), lse


def _attend_to_slots(
    op: str,
    q: Tensor,
    cache: Tensor,
    slots: Tensor,
    scale: float,
    sink: Tensor | None,
    out: Tensor,
    **options: Any,
) -> Tensor:
    """Fills `out` and returns `lse`. That has to leave the sink out, so the sink is applied afterwards."""
    if sink is not None:
        check_result(op, "attn_sink", sink, (q.shape[1],), q.device)
    _, lse = fi.sparse_mla(q, cache, slots, scale, out=out, return_lse=True, **options)
    if sink is not None:
        # With no key and a sink of -inf the share is undefined, and the row is 0 already.
        out.mul_((lse - sink).sigmoid_().nan_to_num_()[..., None])
    return _mark_empty_rows(lse)


def _mark_empty_rows(lse: Tensor) -> Tensor:
    return lse.nan_to_num_(nan=math.nan, posinf=math.inf, neginf=math.inf)
