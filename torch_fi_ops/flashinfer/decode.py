"""FlashInfer's paged decode."""

import math
from typing import Any

import torch
from torch import Tensor

from . import _attention
from ._arguments import check_choice, refuse
from ._attention import Cache, Scale, Sinks
from .mla import trtllm_batch_decode_with_kv_cache_mla
from .utils import get_trtllm_gen_multi_ctas_kv_counter_bytes

__all__ = [
    "get_trtllm_gen_multi_ctas_kv_counter_bytes",
    "trtllm_batch_decode_with_kv_cache",
    "trtllm_batch_decode_with_kv_cache_mla",
]


def trtllm_batch_decode_with_kv_cache(
    query: Tensor,
    kv_cache: Cache,
    workspace_buffer: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    bmm1_scale: Scale = 1.0,
    bmm2_scale: Scale = 1.0,
    window_left: int = -1,
    out: Tensor | None = None,
    out_dtype: torch.dtype | str | None = None,
    o_sf_scale: float | None = None,
    o_sf_vec_size: int | None = None,
    sinks: Sinks = None,
    kv_layout: str = "HND",
    enable_pdl: bool | None = None,
    backend: str = "auto",
    q_len_per_req: int | None = 1,
    o_scale: float | None = 1.0,
    mask: Tensor | None = None,
    max_q_len: int | None = None,
    cum_seq_lens_q: Tensor | None = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    kv_cache_sf: Cache | None = None,
    uses_shared_paged_kv_idx: bool = True,
    lse: Tensor | None = None,
    return_lse: bool = False,
    bmm1_scale_log2: Tensor | None = None,
    multi_ctas_kv_counter_buffer: Tensor | None = None,
    enable_block_sparse_attention: bool = False,
    cp_world: int = 1,
    cp_rank: int = 0,
    causal_seqlens_kv_global: Tensor | None = None,
    bf16q_fp8kv_transform_mode: str | None = None,
    request_order: Tensor | None = None,
    request_order_plan: Any = None,
    sparse_top_k: int = 0,
    length_aware_schedule: bool = False,
) -> Any:
    """`paged_decode`, or `paged_prefill` with `cum_seq_lens_q`. A request's tokens are causal.

    Args:
        query: `[tokens, Hq, D]`, with `q_len_per_req` tokens for each request.
        kv_cache: K and V as a pair, or stacked in dimension 1. Each is `[pages, Hkv, page_size, D]` if
            `kv_layout` is "HND", and `[pages, page_size, Hkv, D]` if it is "NHD".
        bmm1_scale: The whole factor on the scores: `1 / sqrt(D)` is not implied.
        bmm2_scale: Multiplies the output.
        cum_seq_lens_q: `[B + 1]`. With `max_q_len`, it takes the place of `q_len_per_req`.
        bmm1_scale_log2: `bmm1_scale * log2(e)` as a tensor, which then takes its place.
        multi_ctas_kv_counter_buffer: Zeroed once. It saves a memset for each call if it has the size that
            `get_trtllm_gen_multi_ctas_kv_counter_bytes` gives.

    Returns:
        `out`, or `(out, lse)` with `return_lse`. `lse` is `[tokens, Hq]`, in base 2.
    """
    op = "trtllm_batch_decode_with_kv_cache"
    dtype = _attention.result_dtype(op, out, out_dtype, query.dtype)
    refuse(
        op,
        o_sf_scale=o_sf_scale is not None,
        o_sf_vec_size=o_sf_vec_size is not None,
        o_scale=o_scale is not None and o_scale != 1,
        mask=mask is not None,
        skip_softmax_threshold_scale_factor=bool(skip_softmax_threshold_scale_factor),
        kv_cache_sf=kv_cache_sf is not None,
        sparse_top_k=sparse_top_k != 0,
        uses_shared_paged_kv_idx=not uses_shared_paged_kv_idx,
        enable_block_sparse_attention=enable_block_sparse_attention,
        cp_world=cp_world != 1,
        cp_rank=cp_rank != 0,
        causal_seqlens_kv_global=causal_seqlens_kv_global is not None,
        request_order=request_order is not None,
        request_order_plan=request_order_plan is not None,
    )
    check_choice(op, "backend", backend, ("auto", "xqa", "trtllm-gen", "cake"))
    check_choice(
        op, "bf16q_fp8kv_transform_mode", bf16q_fp8kv_transform_mode, (None, "k_only", "separate_kv")
    )
    _attention.check_packed(op, query)
    if (cum_seq_lens_q is None) != (max_q_len is None):
        raise ValueError(f"{op}: one of cum_seq_lens_q and max_q_len was given, but it needs both or neither")

    packing: tuple[Any, ...] = ()
    if cum_seq_lens_q is not None:
        kernel, q_len, batch = torch.ops.fi.paged_prefill.out, 1, cum_seq_lens_q.numel() - 1
        packing = (cum_seq_lens_q, max_q_len)
    elif q_len_per_req is not None and q_len_per_req > 0 and query.shape[0] % q_len_per_req == 0:
        kernel, q_len, batch = torch.ops.fi.paged_decode.out, q_len_per_req, query.shape[0] // q_len_per_req
    else:
        raise ValueError(
            f"{op}: q_len_per_req is {q_len_per_req}, but must divide the {query.shape[0]} tokens"
        )

    k_cache, v_cache = _attention.split_cache(op, kv_cache, kv_layout)
    scales = _attention.scale_options(op, bmm1_scale, bmm2_scale, query.device)
    if bmm1_scale_log2 is not None:
        _attention.check_scale(op, "bmm1_scale_log2", bmm1_scale_log2, query.device)
        scales |= {"scale": math.log(2), "k_scale": bmm1_scale_log2}
    return _attention.attend(
        op,
        kernel,
        query,
        k_cache,
        v_cache,
        _attention.first_rows(op, "block_tables", block_tables, batch),
        _attention.first_rows(op, "seq_lens", seq_lens, batch),
        *packing,
        value_size=v_cache.shape[-1],
        dtype=dtype,
        out=out,
        lse=lse,
        return_lse=return_lse,
        q_len=q_len,
        window_left=window_left,
        sinks=_attention.sink_logits(op, sinks),
        **scales,
        **_attention.workspace_options(op, multi_ctas_kv_counter_buffer, query.device),
    )
