"""`sparse_mla`, beside FlashMLA's sparse kernels and FlashAttention-3 on pages of 1."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torch_fi_ops as fi
from benchmarks.case import (
    Builder,
    Case,
    Contestant,
    Spec,
    attention_variants,
    check_rows,
    h100_limit_us,
    on_one_workspace,
)
from benchmarks.mla import Mla
from torch_fi_ops import reference

DIM, VALUE_DIM, PACKED_BYTES, PAGE_SIZE = 576, 512, 656, 64
CHECKED_TOKENS = 8


@dataclass
class Inputs:
    q: Tensor
    slots: Tensor
    out: Tensor


class SparseMla(Case):
    """Tokens of a prefill pick among the same `context` slots. Without one, no two tokens share a slot."""

    scale = Mla.scale

    def __init__(self, spec: Spec, device: torch.device) -> None:
        super().__init__(spec, device)
        self.tokens, self.heads, self.k = spec["tokens"], spec["heads"], spec.get("k", 2048)
        self.packed: bool = spec.get("packed", False)
        context: int | None = spec.get("context")
        used = context or self.tokens * self.k
        self.cache_bytes = used * (PACKED_BYTES if self.packed else 2 * DIM)
        count = self.count_sets(self._bytes_moved())
        self.cache = self._make_cache(math.ceil(count * used / PAGE_SIZE))
        pools = torch.randperm(count * used, dtype=torch.int32, device=device).view(count, used)
        self.sets = [
            Inputs(
                self.randn(self.tokens, self.heads, DIM),
                self._pick(pool) if context else pool.view(self.tokens, self.k),
                self.randn(self.tokens, self.heads, VALUE_DIM),
            )
            for pool in pools
        ]

    def limit_us(self) -> float:
        return h100_limit_us(self._bytes_moved(), 2 * self.tokens * self.k * self.heads * (DIM + VALUE_DIM))

    def ours(self) -> Contestant:
        op = torch.ops.fi.sparse_mla.out
        launches = [partial(op, s.q, self.cache, s.slots, self.scale, out=s.out) for s in self.sets]
        return Contestant(on_one_workspace(launches, self.device), self.check)

    def reference(self) -> Contestant:
        launches = [partial(reference.sparse_mla, s.q, self.cache, s.slots, self.scale) for s in self.sets]
        return Contestant(launches, self.check)

    def variants(self, tactics: Sequence[int]) -> dict[str, Builder]:
        return attention_variants(self.ours, tactics)

    def reset(self) -> None:
        self.sets[0].out.fill_(math.nan)

    def check(self, returned: Any = None) -> None:
        """Checks a few tokens of what a contestant returned, or else of `out`."""
        first, some = self.sets[0], slice(None, None, math.ceil(self.tokens / CHECKED_TOKENS))
        expected = reference.sparse_mla(first.q[some].float(), self.cache, first.slots[some], self.scale)
        check_rows((returned if isinstance(returned, Tensor) else first.out)[some], expected, 2e-2)

    def _bytes_moved(self) -> int:
        return self.cache_bytes + self.tokens * (4 * self.k + 2 * self.heads * (DIM + VALUE_DIM))

    def _make_cache(self, pages: int) -> Tensor:
        rows = self.randn(pages * PAGE_SIZE, DIM)
        if not self.packed:
            return rows.view(pages, PAGE_SIZE, DIM)
        cache = rows.new_empty(pages, PAGE_SIZE, PACKED_BYTES, dtype=torch.uint8)
        fi.append_packed(rows, cache, torch.arange(len(rows), device=self.device))
        return cache

    def _pick(self, pool: Tensor) -> Tensor:
        """Each token takes k different slots of the pool."""
        picks = torch.rand(self.tokens, len(pool), device=self.device).topk(self.k, sorted=False).indices
        return pool[picks]
