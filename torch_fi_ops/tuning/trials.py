"""Stand-ins for an attention call: its shapes, options and lengths, on tensors of their own."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..attention import mla_decode, paged_decode, paged_prefill, ragged_prefill
from ..sparse_attention import sparse_mla
from ..workspace import Workspace
from .clock import WEIGHTS, with_own_indices

_OPS: dict[str, Callable[..., Any]] = {
    op.__name__: op for op in (paged_decode, paged_prefill, ragged_prefill, mla_decode, sparse_mla)
}
_PLUMBING = ("workspace", "scratch", "counters", "out", "lse", "return_lse", "tactic")
# The raw ops' form of a number as a scale. The wrappers, which run the trials, have no such keyword, and it
# has no bearing on the speed.
_SCALE_FACTORS = ("k_scale_factor", "v_scale_factor")
_SETTINGS = ("causal", "window_left", "window_right", "softcap", "value_dim", "max_q_len", "batch_invariant")
_QUERIES = ("q", "q_pe")
_CACHES = ("k_cache", "v_cache", "kv_cache")
# A layer finds none of its cache in L2, so the launches of a trial together read several times that much.
# With one launch for each of the clock's weights, the products alone do.
_L2_MULTIPLE = 4
# Beyond this, requests share pages, but too far apart to help each other through L2.
_MOST_POOL_BYTES = 2**30


class Problem:
    """What decides the speed of one call. `key` names it in a file of results."""

    def __init__(
        self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], batch_size: int | None
    ) -> None:
        self.name = getattr(op, "__name__", repr(op)).partition(".")[0]
        if self.name not in _OPS:
            raise ValueError(f"autotune: op is {self.name}, but must be one of {', '.join(_OPS)}")
        if batch_size is not None and batch_size < 1:
            raise ValueError(f"autotune: batch_size is {batch_size}, but must be 1 or more")
        self._op = _OPS[self.name]
        signature = inspect.signature(self._op)
        keywords = {k: x for k, x in kwargs.items() if k not in (*_PLUMBING, *_SCALE_FACTORS)}
        inputs = signature.bind(*args, **keywords).arguments
        self._inputs = {k: x for k, x in inputs.items() if x is not None}
        self._wants_lse = kwargs.get("lse") is not None or bool(kwargs.get("return_lse"))
        self.device: torch.device = inputs["q"].device
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise ValueError("autotune: it was called during graph capture, but must run before it")
        # The op says what is wrong with a call better than a failing trial would.
        self._out_size = self._op(**self._inputs).shape[-1]

        self._read_requests(batch_size)
        self.key = self._describe({k: p.default for k, p in signature.parameters.items()})

    def _read_requests(self, batch_size: int | None) -> None:
        x = self._inputs
        if "slots" in x:
            lengths, capacity = (x["slots"] >= 0).sum(-1).tolist(), x["slots"].shape[1]
        elif self._caches:
            lengths, capacity = x["seq_lens"].tolist(), x["block_tables"].shape[1] * self._caches[0].shape[1]
        else:
            lengths, capacity = x["cu_seqlens_k"].diff().tolist(), len(x["k"])
        if "cu_seqlens_q" in x:
            q_lens = x["cu_seqlens_q"].diff().tolist()
        else:
            q_lens = [math.prod(x["q"].shape[1:-2])] * len(lengths)
        if batch_size is not None and not lengths:
            raise ValueError(f"autotune: batch_size is {batch_size}, but the call has no request to repeat")
        if not all(0 <= n <= capacity for n in lengths) or not all(n >= 0 for n in q_lens):
            raise ValueError(f"autotune: lengths must be from 0 to {capacity}, and offsets must not fall")
        self._requests = [i % len(lengths) for i in range(batch_size or len(lengths))]
        self.lengths: list[int] = [lengths[i] for i in self._requests]
        self.q_lens: list[int] = [q_lens[i] for i in self._requests]

    @property
    def _caches(self) -> list[Tensor]:
        return [self._inputs[name] for name in _CACHES if name in self._inputs]

    def _describe(self, defaults: dict[str, Any]) -> str:
        """Lengths count to the next power of two, and the number of pages not at all."""
        words = [self.name, f"batch={len(self.lengths)}"]
        for name, counts in (("queries", self.q_lens), ("keys", self.lengths)):
            total, most = (1 << max(n - 1, 0).bit_length() for n in (sum(counts), max(counts, default=0)))
            words.append(f"{name}={total}/{most}")
        for name, x in sorted(self._inputs.items()):
            if name in (*_QUERIES, "k", "v", *_CACHES):
                words.append(f"{name}={str(x.dtype).removeprefix('torch.')}{list(x.shape[1:])}")
            elif name in ("block_tables", "slots"):
                words.append(f"{name}={x.shape[1]}")
            elif name in _SETTINGS and x != defaults[name]:
                words.append(f"{name}={x}")
        return " ".join(word.replace(" ", "") for word in words)

    def trials(self, l2_bytes: int) -> list[Callable[..., Any]]:
        """Launches, each on other keys, that take `tactic` and allocate nothing."""
        shared: dict[str, Any] = self._inputs | self._queries() | {"workspace": Workspace(self.device)}
        if "kv_starts" in shared:
            shared["kv_starts"] = shared["kv_starts"][self._requests]
        cached = self._sparse_keys if "slots" in shared else self._paged_keys
        sets = cached(l2_bytes) if self._caches else self._ragged_keys(l2_bytes)
        sets *= math.ceil(WEIGHTS / len(sets))
        return [with_own_indices(partial(self._op, **shared | keys)) for keys in sets]

    def _queries(self) -> dict[str, Tensor]:
        packed = "cu_seqlens_q" in self._inputs
        rows = sum(self.q_lens) if packed else len(self.q_lens)
        tensors = {name: _random_like(x, rows) for name, x in self._inputs.items() if name in _QUERIES}
        q = tensors["q"]
        tensors["out"] = q.new_empty(*q.shape[:-1], self._out_size)
        if self._wants_lse:
            tensors["lse"] = q.new_empty(q.shape[:-1], dtype=torch.float32)
        return tensors | ({"cu_seqlens_q": self._offsets(self.q_lens)} if packed else {})

    def _ragged_keys(self, l2_bytes: int) -> list[dict[str, Tensor]]:
        tokens, offsets = sum(self.lengths), self._offsets(self.lengths)
        k, v = self._inputs["k"], self._inputs["v"]
        return [
            {"k": _random_like(k, tokens), "v": _random_like(v, tokens), "cu_seqlens_k": offsets}
            for _ in range(_count_sets(tokens * (_row_bytes(k) + _row_bytes(v)), l2_bytes))
        ]

    def _paged_keys(self, l2_bytes: int) -> list[dict[str, Tensor]]:
        table, page_size = self._inputs["block_tables"], self._caches[0].shape[1]
        page_bytes = sum(map(_row_bytes, self._caches))
        window = self._inputs.get("window_left", -1)
        lengths, q_lens = torch.tensor(self.lengths)[:, None], torch.tensor(self.q_lens)[:, None]
        starts = torch.arange(table.shape[1]) * page_size
        read = (starts < lengths) & ((starts + page_size > lengths - q_lens - window) | (window < 0))
        count = int(read.sum())
        sets = _count_sets(count * page_bytes, l2_bytes)
        pages = max(min(sets * count, _MOST_POOL_BYTES // page_bytes), 1)

        shared = {name: _random_like(x, pages) for name, x in self._inputs.items() if name in _CACHES}
        shared["seq_lens"] = self._inputs["seq_lens"][self._requests]
        ids = torch.randperm(pages, generator=torch.Generator())[torch.arange(sets * count) % pages]
        tables = torch.zeros(sets, *read.shape, dtype=ids.dtype).masked_scatter_(read, ids).to(table)
        return [shared | {"block_tables": each} for each in tables]

    def _sparse_keys(self, l2_bytes: int) -> list[dict[str, Tensor]]:
        """Each set has the call's own slots, renumbered, so that its tokens share as many keys."""
        cache, slots = self._inputs["kv_cache"], self._inputs["slots"][self._requests]
        distinct, numbers = slots.unique(return_inverse=True)
        page_size, count = cache.shape[1], len(distinct)
        sets = _count_sets(count * _row_bytes(cache) // page_size, l2_bytes)
        pages = max(min(math.ceil(sets * count / page_size), _MOST_POOL_BYTES // _row_bytes(cache)), 1)
        ids = torch.randperm(pages * page_size, generator=torch.Generator()).to(slots)
        shared = {"kv_cache": _random_like(cache, pages)}
        return [
            shared | {"slots": ids[(numbers + i * count) % len(ids)].masked_fill(slots < 0, -1)}
            for i in range(sets)
        ]

    def _offsets(self, counts: list[int]) -> Tensor:
        return torch.tensor(list(accumulate(counts, initial=0)), dtype=torch.int32, device=self.device)


def _count_sets(bytes_read: int, l2_bytes: int) -> int:
    return min(_L2_MULTIPLE * l2_bytes // max(bytes_read, 1) + 1, WEIGHTS)


def _row_bytes(x: Tensor) -> int:
    return math.prod(x.shape[1:]) * x.element_size()


def _random_like(x: Tensor, rows: int) -> Tensor:
    """That many rows, laid out in x's order. It leaves the caller's random numbers as they were."""
    order = sorted(range(x.dim()), key=lambda dim: (dim == x.dim() - 1, -x.stride()[dim]))
    result = torch.empty_permuted((rows, *x.shape[1:]), order, dtype=x.dtype, device=x.device)
    if x.dtype == torch.uint8:  # A packed cache. Bytes of 56 to 63 are near 1 as e4m3, and small as scales.
        return result.copy_(torch.randint(56, 64, x.shape[1:], generator=torch.Generator()))
    return result.copy_(torch.randn(x.shape[1:], generator=torch.Generator()))
