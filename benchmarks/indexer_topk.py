"""`topk` as a sparse attention layer calls it: unsorted, over fp32 scores with lengths, maybe into slots."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import torch_fi_ops  # noqa: F401 (registers the ops)
from benchmarks.case import Builder, Case, Contestant, Spec, h100_limit_us
from torch_fi_ops import reference

K = 2048


@dataclass
class Inputs:
    x: torch.Tensor
    lengths: torch.Tensor
    values: torch.Tensor
    ids: torch.Tensor
    block_tables: torch.Tensor | None
    requests: torch.Tensor | None


class IndexerTopk(Case):
    """`lengths` has the first row's and the last's, with even steps between. By default rows are full.

    With a `page_size`, ids become slots. Rows are requests of their own, unless the workload is a `prefill`.
    """

    def __init__(self, spec: Spec, device: torch.device) -> None:
        super().__init__(spec, device)
        self.rows: int = spec["rows"]
        self.columns: int = spec["columns"]
        self.k: int = spec.get("k", K)
        self.page_size: int = spec.get("page_size", 1)
        first, last = spec.get("lengths", [self.columns] * 2)
        self.longest: int = max(first, last)
        self.lengths = torch.linspace(first, last, self.rows).round().int()
        count = self.count_sets(max(self._bytes_moved(), self.rows * self.columns // 4))
        self.sets = [self._make_inputs("page_size" in spec, spec.get("prefill", False)) for _ in range(count)]

    def limit_us(self) -> float:
        return h100_limit_us(self._bytes_moved())

    def ours(self) -> Contestant:
        op = torch.ops.fi.topk.out
        return Contestant([self._bind(op, s, values=s.values, ids=s.ids) for s in self.sets], self.check)

    def yardsticks(self) -> dict[str, Builder]:
        """The peers give only ids, and `ours` writes the values as well."""
        op = partial(torch.ops.fi.topk.out, with_values=False)
        launches = [self._bind(op, s, values=s.values[:, :0], ids=s.ids) for s in self.sets]
        return {"ids_only": lambda: Contestant(launches, self.check)}

    def reference(self) -> Contestant:
        return Contestant([self._bind(reference.topk, s) for s in self.sets], lambda _: None)

    def reset(self) -> None:
        self.sets[0].ids.fill_(-2)

    def check(self, returned: Any = None, *, slots: bool = True) -> None:
        """Accepts any order and any choice among ties. Without `slots`, the table was not applied."""
        first = self.sets[0]
        ids = (first.ids if returned is None else returned).long()
        padding = ids == -1
        if slots and first.block_tables is not None:
            entries = first.block_tables.flatten().argsort() % first.block_tables.shape[1]
            ids = entries[ids.clamp_min(0) // self.page_size] * self.page_size + ids % self.page_size
        ordered = ids.masked_fill(padding, -1).sort().values
        if (ordered < -1).any() or (ordered >= first.lengths[:, None]).any():
            raise AssertionError("wrong result: ids are out of range or not written")
        if ((ordered.diff() == 0) & (ordered[:, 1:] >= 0)).any():
            raise AssertionError("wrong result: ids are repeated")
        values = first.x.gather(1, ordered.clamp_min(0)).masked_fill(ordered < 0, -torch.inf)
        expected, _ = reference.topk(first.x[:, : self.longest], self.k, lengths=first.lengths)
        if not torch.equal(values.sort(descending=True).values, expected):
            raise AssertionError("wrong result: the values are not the largest")

    def _bind(self, op: Callable[..., Any], s: Inputs, **results: torch.Tensor) -> partial[Any]:
        paging = {"block_tables": s.block_tables, "page_size": self.page_size, "requests": s.requests}
        return partial(op, s.x, self.k, sorted=False, lengths=s.lengths, **paging, **results)

    def _make_inputs(self, paged: bool, prefill: bool) -> Inputs:
        x = self.randn(self.rows, self.columns, dtype=torch.float32)
        ids = x.new_empty(self.rows, self.k, dtype=torch.int32)
        shape = torch.Size([1 if prefill else self.rows, -(-self.columns // self.page_size)])
        table = torch.randperm(shape.numel(), device=self.device).int().view(shape) if paged else None
        requests = ids.new_zeros(self.rows) if paged and prefill else None
        return Inputs(x, self.lengths.to(self.device), x.new_empty(ids.shape), ids, table, requests)

    def _bytes_moved(self) -> int:
        return 4 * int(self.lengths.sum()) + 8 * self.rows * self.k
