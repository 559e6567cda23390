"""The serving loop in examples/, on our ops or on FA3, cuBLAS and torch.compile's norms and gate.

A step is `Engine.step`, with the host's work. RoPE and the cache write are ours on both sides, and FA3's
schedule is made once, outside the timed steps. Both favour the peer.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_fi_ops as fi
from benchmarks.case import offsets
from benchmarks.model.jobs import MAX_STEPS, Job, Row
from benchmarks.peers import fa3
from torch_fi_ops import reference

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))

import checkpoint
import llama
from generate import DecodeStep, Engine, Request, compile_layer

PAGE_SIZE = 16
# transformers' Llama needs the heads to divide the hidden size.
PRESETS = checkpoint.PRESETS | {"tiny": replace(checkpoint.PRESETS["tiny"], heads=4)}


def shape(job: Job, rehearsal: bool) -> llama.Config:
    """A rehearsal's model has what it takes to compile a layer, and little else."""
    config = replace(PRESETS[job.preset], max_positions=max(job.row.lengths) + MAX_STEPS + 1)
    return replace(config, layers=2, vocab=512) if rehearsal else config


class OneSizeEngine(Engine):
    """Captures only the batch size that is timed, and keeps the last logits."""

    logits: Tensor

    def compile(self) -> dict[int, DecodeStep]:
        forward = partial(self.model, cache=self.cache, workspace=self.workspace, run_layer=compile_layer())
        size = 2 ** max(1, (self.max_batch - 1).bit_length())  # As the example pads it.
        return {size: DecodeStep(forward, self.decode_batch([], size).to(self.device))}

    def forward(self, batch: llama.Batch) -> Tensor:
        self.logits = super().forward(batch)
        return self.logits


def prepare(job: Job, rehearsal: bool) -> Callable[[bool], Callable[[], Tensor]]:
    """Draws the weights, and returns `build` for them."""
    model = checkpoint.random_model(shape(job, rehearsal), torch.device(job.device), torch.bfloat16)
    return partial(build, model, job.row)


def build(model: llama.Llama, row: Row, is_ours: bool) -> Callable[[], Tensor]:
    """Returns a function that takes one step, waits for its tokens and gives its logits."""
    # The model finds its ops through this global, which the other side sets too.
    vars(llama)["fi"] = ops = fi if is_ours else peer_ops(row)
    pages = sum(math.ceil((length + MAX_STEPS + 1) / PAGE_SIZE) for length in row.lengths)
    batch = len(row.lengths)
    engine = OneSizeEngine(model, max_batch=batch, pages=pages, page_size=PAGE_SIZE, compiled=row.decodes)
    torch.manual_seed(0)
    prompts = [torch.randint(model.config.vocab, (length,)).tolist() for length in row.lengths]
    if row.decodes:
        # Random keys and values stand in for a prefill.
        for pool in engine.cache:
            pool.normal_()
        for prompt in prompts:
            engine.submit(Request(prompt[:-1], MAX_STEPS + 2, output=prompt[-1:]))
        engine.running = engine.admit()

    def step() -> Tensor:
        vars(llama)["fi"] = ops
        for prompt in [] if row.decodes else prompts:
            engine.submit(Request(prompt, 1))
        engine.step()
        return engine.logits[:batch]

    return step


# Inside a compiled layer these two are inlined, and fuse with their neighbours.
@torch.compile(fullgraph=True, dynamic=False)
def silu_and_multiply(y: Tensor) -> Tensor:
    gates, values = y.chunk(2, dim=-1)
    return F.silu(gates) * values


@torch.compile(fullgraph=True, dynamic=False)
def add_rmsnorm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x.float() + residual.float()
    normed = total * torch.rsqrt(total.square().mean(-1, keepdim=True) + eps) * weight.float()
    return normed.to(x.dtype), total.to(x.dtype)


def linear(x: Tensor, weight: Tensor, gate: str | None = None, **_: Any) -> Tensor:
    y = F.linear(x, weight)
    return silu_and_multiply(y) if gate else y


def add_rmsnorm_linear(
    x: Tensor, residual: Tensor, norm: Tensor, weight: Tensor, eps: float, **options: Any
) -> tuple[Tensor, Tensor]:
    normed, residual = add_rmsnorm(x, residual, norm, eps)
    return linear(normed, weight, **options), residual


def add_rmsnorm_linear_rope_append_kv(
    x: Tensor,
    residual: Tensor,
    norm: Tensor,
    weight: Tensor,
    kv_cache: Tensor,
    *rope: Tensor,
    eps: float,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    qkv, residual = add_rmsnorm_linear(x, residual, norm, weight, eps)
    kv_heads, head_dim = kv_cache.shape[-2:]
    q, k, v = qkv.unflatten(1, (-1, head_dim)).tensor_split([-2 * kv_heads, -kv_heads], 1)
    return fi.rope_append_kv(q, k, v, kv_cache, *rope), residual


@cache
def peer_ops(row: Row) -> SimpleNamespace:
    """Stands in for `torch_fi_ops` in the example's model. On the CPU, our reference stands in for FA3."""
    plans: list[Callable[..., Any]] = []

    # FA3 has no fake, so a compiled layer calls it through an op of its own.
    @torch.library.custom_op("fi_benchmarks::peer_attention", mutates_args=())
    def attend(q: Tensor, k: Tensor, v: Tensor, tables: Tensor, seq_lens: Tensor) -> Tensor:
        padding = [0] * (len(seq_lens) - len(row.lengths))
        q_lens = [1] * len(seq_lens) if row.decodes else list(row.lengths)
        if not q.is_cuda:
            return reference.paged_prefill(q, k, v, tables, seq_lens, offsets(q_lens, q.device), max(q_lens))
        if not plans:
            lengths = [length + MAX_STEPS * row.decodes for length in row.lengths] + padding
            plans.append(fa3.planned(q, k, v, q_lens, lengths, q.shape[-1] ** -0.5, block_tables=tables))
        out = q.new_empty(q.shape)
        plans[0](q, k, v, out=out, page_table=tables, seqused_k=seq_lens)
        return out

    attend.register_fake(lambda q, *rest: q.new_empty(q.shape))

    def paged(
        q: Tensor, k: Tensor, v: Tensor, tables: Tensor, seq_lens: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        return attend(q, k, v, tables, seq_lens)

    return SimpleNamespace(
        linear=linear,
        add_rmsnorm_linear=add_rmsnorm_linear,
        add_rmsnorm_linear_rope_append_kv=add_rmsnorm_linear_rope_append_kv,
        paged_decode=paged,
        paged_prefill=paged,
    )
