"""`paged_prefill` and `ragged_prefill`, beside FlashAttention-2 and -3 and cuDNN."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from benchmarks.case import (
    Builder,
    Case,
    Contestant,
    Spec,
    attention_variants,
    check_rows,
    h100_limit_us,
    offsets,
    on_one_workspace,
)
from benchmarks.decode import TOLERANCE, Inputs, query_dtype, shuffled_pages
from torch_fi_ops import reference

CHECKED_ROWS = 24


class Prefill(Case):
    """Causal. Without a page size the keys are ragged, and the sets' caches are `[Tk, Hkv, D]`."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        super().__init__(spec, device)
        self.q_heads: int = spec["q_heads"]
        self.kv_heads: int = spec["kv_heads"]
        self.head_dim: int = spec["head_dim"]
        self.value_dim: int = spec.get("head_dim_v") or self.head_dim
        self.window_left: int = spec.get("window_left", -1)
        self.kv_dtype: torch.dtype = getattr(torch, spec.get("kv_dtype", "bfloat16"))
        self.q_lens: list[int] = [q_len for count, q_len, _ in spec["seqs"] for _ in range(count)]
        self.lengths: list[int] = [length for count, _, length in spec["seqs"] for _ in range(count)]
        self.cu_seqlens_q, self.cu_seqlens_k = offsets(self.q_lens, device), offsets(self.lengths, device)
        self.seq_lens = self.cu_seqlens_k.diff()

        self.block_tables: torch.Tensor | None = None
        slots: tuple[int, ...] = (sum(self.lengths),)
        if page_size := spec.get("page_size"):
            _, page_ids, self.block_tables = shuffled_pages(self.seq_lens, page_size, max(self.lengths))
            slots = (len(page_ids), page_size)

        self.sinks = (self.randn(self.q_heads) + 4).float() if spec.get("sinks") else None
        self.options: dict[str, Any] = {"sinks": self.sinks, "window_left": self.window_left}
        self.sets = [self._make_inputs(slots) for _ in range(self.count_sets(self._bytes_moved()))]

    def limit_us(self) -> float:
        window = self.window_left + 1 if self.window_left >= 0 else max(self.lengths)
        requests = zip(self.q_lens, self.lengths, strict=True)
        pairs = sum(min(length - i, window) for q_len, length in requests for i in range(q_len))
        return h100_limit_us(self._bytes_moved(), 2 * pairs * self.q_heads * (self.head_dim + self.value_dim))

    def ours(self) -> Contestant:
        op = torch.ops.fi.ragged_prefill if self.block_tables is None else torch.ops.fi.paged_prefill
        launches = [self._bind(op.out, s, out=s.out) for s in self.sets]
        return Contestant(on_one_workspace(launches, self.device), self.check)

    def reference(self) -> Contestant:
        op = reference.ragged_prefill if self.block_tables is None else reference.paged_prefill
        return Contestant([self._bind(op, s) for s in self.sets], lambda _: None)

    def variants(self, tactics: Sequence[int]) -> dict[str, Builder]:
        return attention_variants(self.ours, tactics)

    def reset(self) -> None:
        self.sets[0].out.fill_(math.nan)

    def check(self, _returned: object = None, *, tolerance: float = TOLERANCE) -> None:
        """Compares a sample of the first set's rows. Each is a decode of the keys up to its own."""
        first = self.sets[0]
        if not first.out.isfinite().all():
            raise AssertionError("wrong result: not finite, or not written")
        rows, expected = self._expected
        check_rows(first.out[rows], expected, tolerance)

    @cached_property
    def _expected(self) -> tuple[torch.Tensor, torch.Tensor]:
        first = self.sets[0]
        rows = torch.linspace(0, len(first.q) - 1, CHECKED_ROWS, device=self.device).round().int()
        requests = torch.searchsorted(self.cu_seqlens_q, rows, right=True) - 1
        lengths = self.seq_lens[requests] - (self.cu_seqlens_q[requests + 1] - 1 - rows)
        k, v, table = first.k_cache, first.v_cache, self.block_tables
        if table is None:
            k, v = k[:, None], v[:, None]
            table = self.cu_seqlens_k[:-1, None] + torch.arange(max(self.lengths), device=self.device)
        return rows, reference.paged_decode(first.q[rows], k, v, table[requests], lengths, **self.options)

    def _bind(self, op: Callable[..., Any], s: Inputs, **keywords: Any) -> partial[Any]:
        requests = (
            (self.cu_seqlens_q, self.cu_seqlens_k)
            if self.block_tables is None
            else (self.block_tables, self.seq_lens, self.cu_seqlens_q)
        )
        return partial(op, s.q, s.k_cache, s.v_cache, *requests, max(self.q_lens), **self.options, **keywords)

    def _make_inputs(self, slots: tuple[int, ...]) -> Inputs:
        q = self.randn(sum(self.q_lens), self.q_heads, self.head_dim, dtype=query_dtype(self.kv_dtype))
        k, v = (
            self.randn(*slots, self.kv_heads, dim, dtype=self.kv_dtype)
            for dim in (self.head_dim, self.value_dim)
        )
        return Inputs(q, k, v, q.new_empty(*q.shape[:-1], self.value_dim))

    def _bytes_moved(self) -> int:
        keys = sum(self.lengths) * self.kv_heads * self.kv_dtype.itemsize
        queries = sum(self.q_lens) * self.q_heads * torch.bfloat16.itemsize
        return (keys + queries) * (self.head_dim + self.value_dim)
