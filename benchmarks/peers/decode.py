"""The decode peers. Whatever they can plan is planned here, outside the timed graph."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import torch

from benchmarks.case import Contestant
from benchmarks.peers import load_flashinfer, load_vllm_library

if TYPE_CHECKING:
    from benchmarks.decode import Decode

# With an FP8 cache, FA3 and XQA also round the queries and the softmax weights to FP8.
FP8_MATH_TOLERANCE = 0.2
WORKSPACE_BYTES = 256 << 20


def fa3(case: Decode) -> Contestant:
    """vLLM's FlashAttention-3, with a precomputed schedule and its own choice of splits."""
    load_vllm_library("_vllm_fa3_C")
    ops = torch.ops._vllm_fa3_C
    shared = {
        "cu_seqlens_q": _query_offsets(case),
        "seqused_k": case.seq_lens,
        "max_seqlen_q": case.q_len,
        "max_seqlen_k": max(case.lengths),
        "is_causal": True,
        "window_size_left": case.window_left,
        "window_size_right": 0 if case.window_left >= 0 else -1,
        "num_splits": 0,
        "sm_margin": 0,
        **dict.fromkeys(["cu_seqlens_k", "cu_seqlens_k_new", "seqused_q", "leftpad_k", "pack_gqa"]),
    }
    schedule = ops.get_scheduler_metadata(
        batch_size=case.batch,
        num_heads=case.q_heads,
        num_heads_k=case.kv_heads,
        headdim=case.head_dim,
        headdim_v=case.head_dim,
        qkv_dtype=case.kv_dtype,
        page_size=case.page_size,
        max_seqlen_k_new=0,
        has_softcap=False,
        **shared,
    )
    descale = torch.ones(case.batch, case.kv_heads, device=case.device) if case.is_fp8 else None
    forward = partial(
        ops.fwd.default,
        page_table=case.block_tables,
        softmax_scale=case.head_dim**-0.5,
        softcap=0.0,
        is_rotary_interleaved=True,
        scheduler_metadata=schedule,
        s_aux=None if case.sinks is None else case.sinks.bfloat16(),
        cp_world_size=1,
        cp_rank=0,
        **dict.fromkeys(["q_descale", "k_descale", "v_descale"], descale),
        **dict.fromkeys(["k_new", "v_new", "q_v", "kv_batch_idx", "cp_tot_seqused_k"]),
        **dict.fromkeys(["rotary_cos", "rotary_sin", "seqlens_rotary"]),
        **shared,
    )
    # FA3 needs q in the cache's dtype. The cast is not timed, which favours it.
    launches = [
        partial(forward, _tokens(s.q).to(case.kv_dtype), s.k_cache, s.v_cache, out=_tokens(s.out))
        for s in case.sets
    ]
    return Contestant(
        launches, partial(case.check, tolerance=FP8_MATH_TOLERANCE) if case.is_fp8 else case.check
    )


def xqa(case: Decode) -> Contestant:
    """TensorRT-LLM's XQA, as FlashInfer ships it."""
    run = partial(
        load_flashinfer().decode.xqa_batch_decode_with_kv_cache,
        workspace_buffer=torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=case.device),
        block_tables=case.block_tables,
        seq_lens=case.seq_lens,
        max_seq_len=max(case.lengths),
        bmm1_scale=case.head_dim**-0.5,
        window_left=case.window_left,
        sinks=case.sinks,
        kv_layout="NHD",
        enable_pdl=True,
        q_len_per_req=case.q_len,
        mask=_causal_bits(case) if case.q_len > 1 else None,
    )
    launches = [partial(run, _tokens(s.q), (s.k_cache, s.v_cache), out=_tokens(s.out)) for s in case.sets]
    return Contestant(
        launches, partial(case.check, tolerance=FP8_MATH_TOLERANCE) if case.is_fp8 else case.check
    )


def flashinfer_fa2(case: Decode) -> Contestant:
    """FlashInfer's tensor-core decode. It runs without the sinks, which favours it."""
    workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=case.device)
    wrapper = load_flashinfer().BatchDecodeWithPagedKVCacheWrapper(
        workspace, "NHD", use_tensor_cores=True, backend="fa2"
    )
    wrapper.plan(
        torch.nn.functional.pad(case.page_counts.cumsum(0), (1, 0)).int(),
        case.page_ids,
        (case.seq_lens - 1) % case.page_size + 1,
        case.q_heads,
        case.kv_heads,
        case.head_dim,
        case.page_size,
        window_left=case.window_left,
        q_data_type=torch.bfloat16,
        kv_data_type=case.kv_dtype,
        q_len_per_req=case.q_len,
    )
    launches = [
        partial(wrapper.run, _tokens(s.q), (s.k_cache, s.v_cache), out=_tokens(s.out), enable_pdl=True)
        for s in case.sets
    ]
    return Contestant(launches, partial(case.check, sinks=None))


def _tokens(x: torch.Tensor) -> torch.Tensor:
    return x.flatten(0, -3)


def _query_offsets(case: Decode) -> torch.Tensor:
    return torch.arange(case.batch + 1, dtype=torch.int32, device=case.device) * case.q_len


def _causal_bits(case: Decode) -> torch.Tensor:
    """Bit j of row i says that query token i sees query token j. Rows are padded to 32 bits."""
    halves = 2 * -(-case.q_len // 32)
    rows = [[((2 << i) - 1) >> (16 * half) & 0xFFFF for half in range(halves)] for i in range(case.q_len)]
    return torch.tensor([rows] * case.batch, dtype=torch.uint16).to(case.device)
