"""vLLM's FlashAttention-3, which is a peer of decode, MLA and prefill."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.case import offsets
from benchmarks.peers import load_vllm_library


def planned(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_lens: list[int],
    lengths: list[int],
    scale: float,
    *,
    block_tables: Tensor | None = None,
    window_left: int = -1,
    sinks: Tensor | None = None,
    num_splits: int = 0,
) -> Callable[..., Any]:
    """The causal op for tensors like `q`, `k` and `v`, with a precomputed schedule.

    The result takes those three and `out`. Keys are ragged without `block_tables`. With a `num_splits`
    of 0, FA3 chooses.
    """
    load_vllm_library("_vllm_fa3_C")
    ops = torch.ops._vllm_fa3_C
    shared = {
        "cu_seqlens_q": offsets(q_lens, q.device),
        "cu_seqlens_k": offsets(lengths, q.device) if block_tables is None else None,
        "seqused_k": torch.tensor(lengths, dtype=torch.int32, device=q.device),
        "max_seqlen_q": max(q_lens),
        "max_seqlen_k": max(lengths),
        "is_causal": True,
        "window_size_left": window_left,
        "window_size_right": 0 if window_left >= 0 else -1,
        "num_splits": num_splits,
        "sm_margin": 0,
        **dict.fromkeys(["cu_seqlens_k_new", "seqused_q", "leftpad_k", "pack_gqa"]),
    }
    schedule = ops.get_scheduler_metadata(
        batch_size=len(lengths),
        num_heads=q.shape[-2],
        num_heads_k=k.shape[-2],
        headdim=k.shape[-1],
        headdim_v=v.shape[-1],
        qkv_dtype=k.dtype,
        page_size=None if block_tables is None else k.shape[1],
        max_seqlen_k_new=0,
        has_softcap=False,
        **shared,
    )
    descale = torch.ones(len(lengths), k.shape[-2], device=q.device) if k.itemsize == 1 else None
    return partial(
        ops.fwd.default,
        page_table=block_tables,
        softmax_scale=scale,
        softcap=0.0,
        is_rotary_interleaved=True,
        scheduler_metadata=schedule,
        s_aux=None if sinks is None else sinks.bfloat16(),
        cp_world_size=1,
        cp_rank=0,
        **dict.fromkeys(["q_descale", "k_descale", "v_descale"], descale),
        **dict.fromkeys(["k_new", "v_new", "q_v", "kv_batch_idx", "cp_tot_seqused_k"]),
        **dict.fromkeys(["rotary_cos", "rotary_sin", "seqlens_rotary"]),
        **shared,
    )
