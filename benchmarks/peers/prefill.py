"""The prefill peers. Whatever they can plan is planned here, outside the timed graph."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.case import Contestant
from benchmarks.decode import Inputs
from benchmarks.peers import keeping_results, versions
from benchmarks.peers.decode import FP8_MATH_TOLERANCE
from benchmarks.peers.fa3 import planned
from benchmarks.prefill import Prefill
from torch_fi_ops.tuning.clock import with_own_indices


def fa3(case: Prefill, num_splits: int) -> Contestant:
    """FlashAttention-3, choosing its splits (0) or keeping every tile's keys whole (1)."""
    first = case.sets[0]
    forward = planned(
        first.q,
        first.k_cache,
        first.v_cache,
        case.q_lens,
        case.lengths,
        case.head_dim**-0.5,
        block_tables=case.block_tables,
        num_splits=num_splits,
        **case.options,
    )
    # FA3 needs q in the cache's dtype. The cast is not timed, which favours it.
    launches = [
        with_own_indices(partial(forward, s.q.to(case.kv_dtype), s.k_cache, s.v_cache, out=s.out))
        for s in case.sets
    ]
    is_fp8 = case.kv_dtype.itemsize == 1
    return Contestant(launches, partial(case.check, tolerance=FP8_MATH_TOLERANCE) if is_fp8 else case.check)


def fa2(case: Prefill) -> Contestant:
    """FlashAttention-2, through the op behind torch's flash SDPA, which also takes ragged batches.

    It has no pages and no sinks, so it gets its keys in order and the check adds the sinks. Neither is timed,
    which favours it. V is padded to the keys' head size.
    """
    if case.kv_dtype.itemsize == 1:
        raise NotImplementedError("it takes no FP8")
    uniform = len({*zip(case.q_lens, case.lengths, strict=True)}) == 1

    def in_order(cache: torch.Tensor) -> torch.Tensor:
        if case.block_tables is None:
            return cache
        rows = zip(case.block_tables, case.lengths, strict=True)
        return torch.cat(
            [cache[pages[: math.ceil(n / cache.shape[1])]].flatten(0, 1)[:n] for pages, n in rows]
        )

    def bind(s: Inputs) -> partial[Any]:
        qkv = s.q, in_order(s.k_cache), F.pad(in_order(s.v_cache), (0, case.head_dim - case.value_dim))
        return partial(
            torch.ops.aten._flash_attention_forward,
            *(x.unflatten(0, (len(case.lengths), -1)) if uniform else x for x in qkv),
            *((None, None) if uniform else (case.cu_seqlens_q, case.cu_seqlens_k)),
            max(case.q_lens),
            max(case.lengths),
            dropout_p=0.0,
            is_causal=True,
            return_debug_mask=False,
            window_size_left=case.window_left if case.window_left >= 0 else None,
        )

    def check(returned: tuple[torch.Tensor, ...]) -> None:
        out, lse = returned[0].flatten(0, -3)[..., : case.value_dim], returned[1].mT.flatten(0, -2)
        case.sets[0].out.copy_(out if case.sinks is None else out * (lse - case.sinks).sigmoid()[..., None])
        case.check()

    return Contestant(keeping_results([with_own_indices(bind(s)) for s in case.sets]), check)


def cudnn(case: Prefill) -> Contestant:
    """cuDNN's attention, through `scaled_dot_product_attention`."""
    plain = case.block_tables is None and case.sinks is None and case.window_left < 0
    if not plain or len({*case.q_lens, *case.lengths}) > 1:
        raise NotImplementedError("it takes only whole prompts of one length, with no pages, sinks or window")
    versions["cudnn"] = str(torch.backends.cudnn.version())

    def heads_first(x: torch.Tensor) -> torch.Tensor:
        return x.unflatten(0, (len(case.lengths), -1)).transpose(1, 2)

    def attend(*tensors: torch.Tensor) -> torch.Tensor:
        q, k, v = map(heads_first, tensors)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(
                q, k, v, is_causal=True, enable_gqa=case.q_heads != case.kv_heads
            )

    def check(returned: torch.Tensor) -> None:
        heads_first(case.sets[0].out).copy_(returned)
        case.check()

    return Contestant(keeping_results([partial(attend, s.q, s.k_cache, s.v_cache) for s in case.sets]), check)


PEERS = {
    "fa3": partial(fa3, num_splits=0),
    "fa3_whole": partial(fa3, num_splits=1),
    "fa2": fa2,
    "cudnn": cudnn,
}
