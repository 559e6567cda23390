"""A decode step of a whole Llama layer: five launches, beside the same with less fusion."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torch_fi_ops as fi
from benchmarks.case import Builder, Case, Contestant, Spec, check_rows, h100_limit_us
from benchmarks.rope import random_cos_sin
from torch_fi_ops import reference

HEAD_DIM, PAGE_SIZE = 128, 16


class Layer(Case):
    """`rows` requests of `context` tokens. With `fp8`, the weights are e4m3 with a scale per channel."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        super().__init__(spec, device)
        rows, context, hidden, inner = (spec[name] for name in ("rows", "context", "hidden", "intermediate"))
        self.heads = [spec["q_heads"], spec["kv_heads"], spec["kv_heads"]]
        randn = partial(self.randn, dtype=getattr(torch, spec.get("dtype", "bfloat16")))
        self.x, self.residual, self.norm = randn(rows, hidden), randn(rows, hidden), randn(hidden)
        self.tables = torch.randperm(rows * context // PAGE_SIZE, device=device).int().view(rows, -1)
        self.lengths = torch.full((rows,), context, dtype=torch.int32, device=device)
        slots = (self.tables[:, -1] + 1) * PAGE_SIZE - 1
        self.rope = slots, self.lengths - 1, random_cos_sin(context, HEAD_DIM, device).to(self.x.dtype)
        self.workspace = fi.Workspace(device)

        def weight(n: int, k: int) -> dict[str, Any]:
            if not spec.get("fp8"):
                return {"weight": randn(n, k) / math.sqrt(k), "frozen": True}
            scale = torch.full((n,), 1 / math.sqrt(k), device=device)
            return {"weight": randn(n, k, dtype=torch.float8_e4m3fn), "weight_scale": scale, "frozen": True}

        q_width, qkv_width = self.heads[0] * HEAD_DIM, sum(self.heads) * HEAD_DIM
        shapes = (qkv_width, hidden), (hidden, q_width), (2 * inner, hidden), (hidden, inner)

        def new_set() -> tuple[Any, ...]:
            cache = randn(self.tables.numel(), 2, PAGE_SIZE, self.heads[1], HEAD_DIM)
            return cache, *(weight(n, k) for n, k in shapes)

        first = new_set()
        self.bytes = first[0].nbytes + sum(w["weight"].nbytes for w in first[1:])
        self.sets = [first, *(new_set() for _ in range(self.count_sets(self.bytes) - 1))]
        self.expected = self._step(reference, 8, *first)

    def limit_us(self) -> float:
        return h100_limit_us(self.bytes)

    def ours(self) -> Contestant:
        return self._contestant(fi, 5)

    def reference(self) -> Contestant:
        return self._contestant(reference, 8)

    def yardsticks(self) -> dict[str, Builder]:
        """`six` has a launch for RoPE and the cache write, and `eight` one for each norm as well."""
        return {"six": partial(self._contestant, fi, 6), "eight": partial(self._contestant, fi, 8)}

    def reset(self) -> None:
        slots = self.rope[0].long()
        self.sets[0][0][slots // PAGE_SIZE, :, slots % PAGE_SIZE] = math.nan

    def _contestant(self, ops: Any, launches: int) -> Contestant:
        steps = [partial(self._step, ops, launches, *tensors) for tensors in self.sets]
        return Contestant(steps, lambda out: check_rows(out, self.expected, 0.02))

    def _step(self, ops: Any, launches: int, cache: Tensor, *weights: dict[str, Any]) -> Tensor:
        qkv, out, gate_up, down = weights
        shared = {"workspace": self.workspace} if ops is fi else {}

        def norm_linear(x: Tensor, residual: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
            if launches < 8:
                return ops.add_rmsnorm_linear(x, residual, self.norm, **options, **shared)
            x, residual = ops.add_rmsnorm(x, residual, self.norm)
            return ops.linear(x, **options), residual

        if launches == 5:
            args = self.x, self.residual, self.norm, qkv["weight"], cache, *self.rope
            options = {name: value for name, value in qkv.items() if name != "weight"}
            q, residual = ops.add_rmsnorm_linear_rope_append_kv(*args, **options, **shared)
        else:
            x, residual = norm_linear(self.x, self.residual, **qkv)
            q = ops.rope_append_kv(*x.unflatten(1, (-1, HEAD_DIM)).split(self.heads, 1), cache, *self.rope)
        x = ops.paged_decode(q, cache[:, 0], cache[:, 1], self.tables, self.lengths, **shared)
        x, _ = norm_linear(ops.linear(x.flatten(1), **out), residual, **gate_up, gate="silu")
        return ops.linear(x, **down)
