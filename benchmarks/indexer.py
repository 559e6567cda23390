"""`indexer_scores`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torch_fi_ops as fi
from benchmarks.case import Case, Contestant, Spec, check_rows, h100_limit_us, offsets
from torch_fi_ops import reference
from torch_fi_ops.tuning.clock import with_own_indices

DIM, KEY_BYTES = 128, 132
TOLERANCE = 2e-3


@dataclass
class Inputs:
    q: Tensor
    weights: Tensor
    k_cache: Tensor
    scores: Tensor


class Indexer(Case):
    """A workload's `requests` are `[count, keys, tokens]`. Pages are scattered over the cache.

    It has 64 heads in e4m3 and pages of 64, unless it gives `heads`, `dtype` or `page_size`. `max_len` is the
    longest request, unless it is given.
    """

    def __init__(self, spec: Spec, device: torch.device) -> None:
        super().__init__(spec, device)
        self.lengths: list[int] = [keys for count, keys, _ in spec["requests"] for _ in range(count)]
        self.q_lens: list[int] = [tokens for count, _, tokens in spec["requests"] for _ in range(count)]
        self.heads: int = spec.get("heads", 64)
        self.dtype: torch.dtype = getattr(torch, spec.get("dtype", "float8_e4m3fn"))
        self.page_size: int = spec.get("page_size", 64)
        self.max_len: int = spec.get("max_len", max(self.lengths))
        self.seq_lens = torch.tensor(self.lengths, dtype=torch.int32, device=device)
        self.cu_seqlens_q = offsets(self.q_lens, device)

        places = torch.arange(0, self.max_len, self.page_size, device=device)
        used = places < self.seq_lens[:, None]
        self.pages = int(used.sum())
        self.block_tables = torch.zeros_like(used, dtype=torch.int32)
        self.block_tables[used] = torch.randperm(self.pages, dtype=torch.int32, device=device)
        k_cache = torch.empty(self.pages, self.page_size, KEY_BYTES, dtype=torch.uint8, device=device)
        slots = torch.arange(self.pages * self.page_size, device=device)
        fi.append_packed(self.randn(len(slots), DIM), k_cache, slots, pow2_scales=True)
        self.sets = [self._make_inputs(k_cache) for _ in range(self.count_sets(self._bytes_moved()))]

    def limit_us(self) -> float:
        """FP8 products count at twice the rate of bf16's."""
        flops = 2 * self._pairs() * self.heads * DIM
        return h100_limit_us(self._bytes_moved(), flops * self.dtype.itemsize // 2)

    def ours(self) -> Contestant:
        lengths = self.seq_lens.new_empty(sum(self.q_lens))
        op = torch.ops.fi.indexer_scores.out
        launches = [with_own_indices(self._bind(op, s, scores=s.scores, lengths=lengths)) for s in self.sets]
        return Contestant(launches, lambda _: self.check(self.sets[0].scores))

    def reference(self) -> Contestant:
        return Contestant([self._bind(reference.indexer_scores, s) for s in self.sets], lambda _: None)

    def reset(self) -> None:
        self.sets[0].scores.fill_(math.nan)

    def check(self, scores: Tensor) -> None:
        """The last token of a few requests, and the first: all of a prefill would not fit in memory."""
        first, bounds = self.sets[0], self.cu_seqlens_q.tolist()
        for request in {0, len(self.lengths) // 2, len(self.lengths) - 1}:
            for token in {bounds[request], bounds[request + 1] - 1}:
                seen = self.lengths[request] - (bounds[request + 1] - 1 - token)
                expected, _ = reference.indexer_scores(
                    first.q[token, None],
                    first.weights[token, None],
                    first.k_cache,
                    self.block_tables[request, None],
                    torch.tensor([seen]),
                    torch.tensor([0, 1]),
                    seen,
                )
                check_rows(scores[token, :seen], expected, TOLERANCE)

    def _bind(self, op: Callable[..., Any], s: Inputs, **outs: Tensor) -> partial[Any]:
        requests = (self.block_tables, self.seq_lens, self.cu_seqlens_q, self.max_len)
        return partial(op, s.q, s.weights, s.k_cache, *requests, **outs)

    def _make_inputs(self, k_cache: Tensor) -> Inputs:
        tokens = sum(self.q_lens)
        weights = torch.rand(tokens, self.heads, device=self.device) - 0.25
        q = self.randn(tokens, self.heads, DIM, dtype=self.dtype)
        return Inputs(q, weights, k_cache.clone(), weights.new_empty(tokens, self.max_len))

    def _pairs(self) -> int:
        return sum(n * keys - n * (n - 1) // 2 for keys, n in zip(self.lengths, self.q_lens, strict=True))

    def _bytes_moved(self) -> int:
        queries = sum(self.q_lens) * self.heads * (DIM * self.dtype.itemsize + 4)
        return sum(self.lengths) * KEY_BYTES + queries + 4 * self._pairs()
