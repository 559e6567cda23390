"""The peers of sparse MLA. Plans, and FlashMLA's padding of q to 64 heads, are made outside the graph."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.case import Contestant
from benchmarks.peers import keeping_results, load_vllm_library
from benchmarks.peers.fa3 import planned
from benchmarks.sparse_mla import DIM, VALUE_DIM, SparseMla
from torch_fi_ops.tuning.clock import with_own_indices


def flashmla(case: SparseMla) -> Contestant:
    """Its decode kernel takes a packed cache, and its prefill kernel one in bf16."""
    load_vllm_library("_flashmla_C")
    ops, padding = torch.ops._flashmla_C, 64 * math.ceil(case.heads / 64) - case.heads
    inputs = [(F.pad(s.q, (0, 0, 0, padding)), s.slots[:, None]) for s in case.sets]

    def decode(q: torch.Tensor, slots: torch.Tensor, *plan: Any) -> partial[Any]:
        rest = (None, None, *plan, None, None, None, VALUE_DIM, case.scale)
        return partial(ops.sparse_decode_fwd, q[:, None], case.cache[:, :, None], slots, *rest)

    if case.packed:
        plan = decode(*inputs[0], None, None)()[2:]
        launches = [decode(*pair, *plan) for pair in inputs]
    else:
        keys, rest = case.cache.view(-1, 1, DIM), (case.scale, VALUE_DIM, None, None, None)
        launches = [partial(ops.sparse_prefill_fwd, q, keys, slots, *rest) for q, slots in inputs]
    return Contestant(
        keeping_results([with_own_indices(launch) for launch in launches]),
        lambda returned: case.check(returned[0].view(case.tokens, -1, VALUE_DIM)[:, : case.heads]),
    )


def fa3(case: SparseMla) -> Contestant:
    """A request for each token, over pages of 1, as in vLLM's FLASH_ATTN_MLA_SPARSE."""
    if case.packed:
        raise NotImplementedError("it takes no packed cache")
    latent, rope = case.cache.view(-1, 1, 1, DIM).split(VALUE_DIM, -1)
    first, lengths = case.sets[0], ([1] * case.tokens, [case.k] * case.tokens)
    forward = planned(first.q[..., VALUE_DIM:], rope, latent, *lengths, case.scale, block_tables=first.slots)
    launches = [
        partial(
            forward,
            s.q[..., VALUE_DIM:],
            rope,
            latent,
            q_v=s.q[..., :VALUE_DIM],
            page_table=s.slots,
            out=s.out,
        )
        for s in case.sets
    ]
    return Contestant([with_own_indices(launch) for launch in launches], case.check)


PEERS = {"flashmla": flashmla, "fa3": fa3}
