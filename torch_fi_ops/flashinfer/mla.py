"""FlashInfer's MLA decode."""

from typing import Any

import torch
from torch import Tensor

from .._adapter_arguments import (
    PACKED_ROW_BYTES,
    check_choice,
    check_result,
    first_slots,
    locate_rows,
    refuse,
)
from . import _attention
from ._attention import Scale, Sinks

__all__ = ["trtllm_batch_decode_with_kv_cache_mla"]


def trtllm_batch_decode_with_kv_cache_mla(
    query: Tensor,
    kv_cache: Tensor,
    workspace_buffer: Tensor,
    qk_nope_head_dim: int,
    kv_lora_rank: int,
    qk_rope_head_dim: int,
    block_tables: Tensor,
    seq_lens: Tensor | None,
    max_seq_len: int,
    sparse_mla_top_k: int = 0,
    out: Tensor | None = None,
    bmm1_scale: Scale = 1.0,
    bmm2_scale: Scale = 1.0,
    sinks: Sinks = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    is_var_seq: bool = True,
    uses_shared_paged_kv_idx: bool = True,
    lse: Tensor | None = None,
    return_lse: bool = False,
    cute_dsl_impl: str = "auto",
    kv_scale_format: str = "auto",
    cum_seq_lens_q: Tensor | None = None,
    max_q_len: int | None = None,
    multi_ctas_kv_counter_buffer: Tensor | None = None,
    sparse_mla_top_k_lens: Tensor | None = None,
    enable_dcp: bool = False,
    cp_world: int = 1,
    cp_rank: int = 0,
    causal_seqlens_kv_global: Tensor | None = None,
    use_fp16_softmax: bool | None = None,
    return_lse_base: str | None = None,
    batch_invariant: bool = False,
) -> Any:
    """`mla_decode` or `sparse_mla`, with the scales and counters of `trtllm_batch_decode_with_kv_cache`.

    Args:
        query: `[B, q_len, H, D]`, or `[tokens, H, D]` with `cum_seq_lens_q`. `D` is `kv_lora_rank +
            qk_rope_head_dim`. FP8 queries give bfloat16, unless `out` has another dtype.
        kv_cache: `[pages, page_size, D]` or `[pages, 1, page_size, D]`. Sparse attention also reads uint8
            rows of 656 bytes, with any `kv_scale_format`.
        sparse_mla_top_k: If not 0, `block_tables` holds this many slots or -1 for each token of `query`.
        seq_lens: In sparse attention, how many slots count for each request or each token. None counts all.
        sparse_mla_top_k_lens: `[tokens]`, which takes the place of `seq_lens`.
        lse: `[tokens, H]` or `[B, q_len, H]`. A new one has the first shape, or with the backend
            "cute-dsl" the second.
        max_q_len: Goes with `cum_seq_lens_q`. Without it, the number of tokens serves as the bound.
        return_lse_base: "base2" or "basee". The default is base 2, except where FlashInfer's is e: with
            the backend "cute-dsl", and with "auto" and `cum_seq_lens_q`.

    Returns:
        `out`, which is `[..., H, kv_lora_rank]`, or `(out, lse)` with `return_lse`.
    """
    op = "trtllm_batch_decode_with_kv_cache_mla"
    refuse(
        op,
        skip_softmax_threshold_scale_factor=bool(skip_softmax_threshold_scale_factor),
        backend=backend == "cudnn",
        uses_shared_paged_kv_idx=not uses_shared_paged_kv_idx,
        enable_dcp=enable_dcp,
        cp_world=cp_world != 1,
        cp_rank=cp_rank != 0,
        causal_seqlens_kv_global=causal_seqlens_kv_global is not None,
        use_fp16_softmax=bool(use_fp16_softmax),
        batch_invariant=batch_invariant,
    )
    sparse = sparse_mla_top_k != 0
    backends = ("auto", "xqa", "trtllm-gen", "trtllm-native", "cute-dsl", "cake", *["sparse"] * sparse)
    check_choice(op, "backend", backend, backends)
    check_choice(op, "kv_scale_format", kv_scale_format, ("auto", "pow2_fp32", "arbitrary_fp32"))
    check_choice(op, "cute_dsl_impl", cute_dsl_impl, ("auto", "modular", "monolithic"))
    check_choice(op, "return_lse_base", return_lse_base, (None, "base2", "basee"))
    if sparse_mla_top_k_lens is not None and not sparse:
        raise ValueError(f"{op}: sparse_mla_top_k_lens was given, but it needs sparse_mla_top_k")
    packed, width = cum_seq_lens_q is not None, kv_lora_rank + qk_rope_head_dim
    if query.dim() != (3 if packed else 4) or query.shape[-1] != width:
        raise ValueError(
            f"{op}: query has shape {list(query.shape)}, but must be [B, q_len, H, {width}], or "
            f"[tokens, H, {width}] with cum_seq_lens_q, as kv_lora_rank + qk_rope_head_dim is {width}"
        )

    rows = query.shape[:-1]
    flat = (rows[0] * rows[1], rows[2]) if not packed else rows
    cache = kv_cache.squeeze(1) if kv_cache.dim() == 4 else kv_cache
    options: dict[str, Any] = {}
    if sparse:
        check_result(op, "block_tables", block_tables, (*rows[:-1], sparse_mla_top_k), query.device)
        options["packed_keys"] = cache.dtype == torch.uint8 and cache.shape[-1] == PACKED_ROW_BYTES
        slots, counts = block_tables.flatten(0, -2), sparse_mla_top_k_lens
        if counts is not None:
            check_result(op, "sparse_mla_top_k_lens", counts, flat[:1], query.device)
        elif seq_lens is not None:
            counts = _active_slots(op, seq_lens, query, cum_seq_lens_q, options["packed_keys"])
        kernel: Any = _sparse_mla
        args: tuple[Tensor, ...] = (slots if counts is None else first_slots(slots, counts),)
    elif seq_lens is None:
        raise ValueError(f"{op}: seq_lens is None, but dense attention needs the lengths")
    else:
        kernel, batch = torch.ops.fi.mla_decode.out, query.shape[0]
        if cum_seq_lens_q is not None:
            batch = cum_seq_lens_q.numel() - 1
            options = {"cu_seqlens_q": cum_seq_lens_q, "max_q_len": max_q_len or query.shape[0]}
        args = (
            _attention.first_rows(op, "block_tables", block_tables, batch),
            _attention.first_rows(op, "seq_lens", seq_lens, batch),
        )

    if lse is None and return_lse:
        lse = query.new_empty(rows if backend == "cute-dsl" else flat, dtype=torch.float32)
    natural_by_default = backend == "cute-dsl" or (backend == "auto" and packed and not sparse)
    out = _attention.attend(
        op,
        kernel,
        query,
        cache,
        *args,
        value_size=kv_lora_rank,
        dtype=_attention.result_dtype(op, out, None, _attention.at_least_half(query.dtype)),
        out=out,
        lse=lse.view(rows) if lse is not None and lse.shape == flat else lse,
        return_lse=False,
        base2=return_lse_base == "base2" if return_lse_base else not natural_by_default,
        value_dim=kv_lora_rank,
        sinks=_attention.sink_logits(op, sinks),
        **options,
        **_attention.scale_options(op, bmm1_scale, bmm2_scale, query.device),
        **_attention.workspace_options(op, multi_ctas_kv_counter_buffer, query.device),
    )
    return (out, lse) if return_lse else out


def _active_slots(
    op: str, seq_lens: Tensor, query: Tensor, starts: Tensor | None, packed_keys: bool
) -> Tensor | None:
    """How many of each token's slots count: its own length, or its request's less the tokens after it."""
    if starts is not None:
        request, place = locate_rows(starts, len(query))
        lengths = _attention.first_rows(op, "seq_lens", seq_lens, len(starts) - 1)[request]
        return (lengths - (starts.diff()[request] - 1 - place)).where(place >= 0, 0)
    batch, q_len = query.shape[:2]
    if seq_lens.shape in ((batch, q_len), (batch * q_len,)):
        return seq_lens.flatten()
    lengths = _attention.first_rows(op, "seq_lens", seq_lens, batch)
    if packed_keys:  # FlashInfer's kernel for that cache does not read a request's length.
        return None
    return (lengths[:, None] - torch.arange(q_len - 1, -1, -1, device=query.device)).flatten()


def _sparse_mla(q: Tensor, *args: Any, out: Tensor, lse: Tensor | None, **options: Any) -> None:
    """The op has one dimension of tokens."""
    if q.dim() == 4:
        for name, result in (("out", out), ("lse", lse)):
            if (
                result is not None
                and 1 not in q.shape[:2]
                and result.stride(0) != q.shape[1] * result.stride(1)
            ):
                raise ValueError(
                    f"trtllm_batch_decode_with_kv_cache_mla: {name} has strides {list(result.stride())}, "
                    "but sparse attention needs one stride for all tokens"
                )
        q, out, lse = q.flatten(0, 1), out.flatten(0, 1), None if lse is None else lse.flatten(0, 1)
    torch.ops.fi.sparse_mla.out(q, *args, **options, out=out, lse=lse)
