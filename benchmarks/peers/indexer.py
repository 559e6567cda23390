"""The peers of `indexer_scores`: vLLM's build of DeepGEMM, which needs nvcc as it runs."""

import functools
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.case import Contestant
from benchmarks.indexer import Indexer
from benchmarks.peers import keeping_results, load_vllm_library
from torch_fi_ops.reference.indexer import unpack_keys
from torch_fi_ops.tuning.clock import with_own_indices

LIBRARY = "_C_extension"


@functools.cache
def _load() -> Any:
    load_vllm_library(LIBRARY)
    library = next(Path(path) for path in torch.ops.loaded_libraries if Path(path).name.startswith(LIBRARY))
    torch.ops.deep_gemm.init(str(library.parent))
    torch.ops.deep_gemm.set_pdl(True)
    return torch.ops.deep_gemm


def deep_gemm(case: Indexer) -> Contestant:
    """Its paged kernel for up to two tokens a request, and else the one for prefill, as in vLLM."""
    if case.dtype != torch.float8_e4m3fn:
        raise NotImplementedError("DeepGEMM takes only an FP8 q")
    launches = _paged(case) if set(case.q_lens) in ({1}, {2}) else _gathered(case)
    return Contestant(keeping_results([with_own_indices(launch) for launch in launches]), case.check)


def _paged(case: Indexer) -> list[partial[Any]]:
    """The plan is not timed."""
    ops, tokens = _load(), case.q_lens[0]
    lengths = case.seq_lens[:, None] + torch.arange(1 - tokens, 1, dtype=torch.int32, device=case.device)
    plan = ops.get_paged_mqa_logits_metadata(lengths, case.page_size, ops.get_num_sms())
    op, rest = ops.fp8_fp4_paged_mqa_logits.default, (lengths, case.block_tables, plan, case.max_len)
    return [
        partial(op, s.q.unflatten(0, (-1, tokens)), None, s.k_cache[:, :, None], s.weights, *rest)
        for s in case.sets
    ]


def _gathered(case: Indexer) -> list[partial[Any]]:
    """It takes its keys out of their pages, and that copy is not timed."""
    counts = (case.seq_lens + case.page_size - 1) // case.page_size
    pages = case.block_tables[torch.arange(case.block_tables.shape[1], device=case.device) < counts[:, None]]
    q_lens = case.cu_seqlens_q.diff()
    starts = ((counts.cumsum(0) - counts) * case.page_size).repeat_interleave(q_lens)
    hidden = (
        case.cu_seqlens_q[1:].repeat_interleave(q_lens) - 1 - torch.arange(len(starts), device=case.device)
    )
    ends = starts + case.seq_lens.repeat_interleave(q_lens) - hidden
    op, rest = _load().fp8_fp4_mqa_logits.default, (starts.int(), ends.int(), case.max_len)
    return [partial(op, s.q, None, *unpack_keys(s.k_cache[pages]), s.weights, *rest) for s in case.sets]


PEERS = {"deep_gemm": deep_gemm}
