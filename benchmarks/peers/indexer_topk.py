"""The peers of the indexer's top-k. They give ids alone, in no fixed order.

vLLM's know the longest row on the host, and leave the block table to a second kernel that is not timed.
"""

from functools import partial
from typing import Any

import torch

from benchmarks.case import Contestant
from benchmarks.indexer_topk import IndexerTopk
from benchmarks.peers import load_flashinfer, load_vllm_library

# As in vLLM's indexer.
WORKSPACE_BYTES, COOPERATIVE_ROWS = 1 << 20, 64


def _op(name: str) -> Any:
    load_vllm_library("_C_stable_libtorch")
    return getattr(torch.ops._C, name).default


def _with_workspace(name: str, case: IndexerTopk) -> Contestant:
    op, workspace = _op(name), torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=case.device)
    launches = [partial(op, s.x, s.lengths, s.ids, workspace, case.k, case.longest) for s in case.sets]
    return Contestant(launches, partial(case.check, slots=False))


def vllm_cooperative(case: IndexerTopk) -> Contestant:
    if case.rows > COOPERATIVE_ROWS:
        raise ValueError(f"it takes at most {COOPERATIVE_ROWS} rows")
    return _with_workspace("cooperative_topk", case)


def vllm_decode(case: IndexerTopk) -> Contestant:
    op, sizes = _op("top_k_per_row_decode"), (case.rows, case.columns, 1, case.k)
    launches = [partial(op, s.x, 1, s.lengths, s.ids, *sizes) for s in case.sets]
    return Contestant(launches, partial(case.check, slots=False))


def vllm_prefill(case: IndexerTopk) -> Contestant:
    op, sizes = _op("top_k_per_row_prefill"), (case.rows, case.columns, 1, case.k)
    launches = [partial(op, s.x, torch.zeros_like(s.lengths), s.lengths, s.ids, *sizes) for s in case.sets]
    return Contestant(launches, partial(case.check, slots=False))


def flashinfer(case: IndexerTopk) -> Contestant:
    library = load_flashinfer()
    paged = partial(library.top_k_page_table_transform, page_size=case.page_size)
    launches = [
        partial(library.top_k_ragged_transform, s.x, torch.zeros_like(s.lengths), s.lengths, case.k)
        if s.block_tables is None
        else partial(paged, s.x, s.block_tables, s.lengths, case.k, s.requests, out=s.ids)
        for s in case.sets
    ]
    return Contestant(launches, case.check)


PEERS = {
    "vllm_cooperative": vllm_cooperative,
    "vllm_persistent": partial(_with_workspace, "persistent_topk"),
    "vllm_decode": vllm_decode,
    "vllm_prefill": vllm_prefill,
    "flashinfer": flashinfer,
}
