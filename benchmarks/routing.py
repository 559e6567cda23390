"""The routers, beside vLLM's."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import torch_fi_ops  # noqa: F401 (registers the ops)
from benchmarks.case import Case, Contestant, Spec, h100_limit_us
from torch_fi_ops import reference

TOLERANCE = 2e-3
# Biased scores that are equal to within rounding may choose another expert, or another group.
NEAR_TIE_SHARE = 0.002


@dataclass
class Inputs:
    logits: torch.Tensor
    weights: torch.Tensor
    ids: torch.Tensor


class Routing(Case):
    """A workload with a `scale` has fp32 logits and a bias, and its `score` is by default a sigmoid."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        super().__init__(spec, device)
        self.tokens: int = spec["tokens"]
        self.experts: int = spec["experts"]
        self.k: int = spec["k"]
        self.biased = "scale" in spec
        self.op = "topk_" + spec.get("score", "sigmoid" if self.biased else "softmax")
        self.dtype = torch.float32 if self.biased else torch.bfloat16
        self.options: dict[str, Any] = {}
        if self.biased:
            self.options = {name: spec.get(name, 1) for name in ("groups", "top_groups", "scale")}
            self.options["bias"] = 0.1 * self.randn(self.experts, dtype=torch.float32)
        self.sets = [self._make_inputs() for _ in range(self.count_sets(self._bytes_moved()))]

    def limit_us(self) -> float:
        return h100_limit_us(self._bytes_moved())

    def ours(self) -> Contestant:
        op = partial(getattr(torch.ops.fi, self.op).out, **self.options)
        launches = [partial(op, s.logits, self.k, weights=s.weights, ids=s.ids) for s in self.sets]
        return Contestant(launches, self.check)

    def reference(self) -> Contestant:
        op = partial(getattr(reference, self.op), **self.options)
        return Contestant([partial(op, s.logits, self.k) for s in self.sets], lambda _: None)

    def reset(self) -> None:
        self.sets[0].weights.fill_(math.nan)
        self.sets[0].ids.fill_(-1)

    def check(self, returned: Any = None) -> None:
        """Compares the chosen logits and their weights, since a peer may order results and ties otherwise."""
        first = self.sets[0]
        logits = first.logits.cpu()
        weights, ids = (t.cpu() for t in returned or (first.weights, first.ids))
        if ids.min() < 0 or ids.max() >= self.experts or (ids.sort().values.diff() == 0).any():
            raise AssertionError("wrong result: ids are out of range, repeated or not written")

        def by_logit(weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
            chosen, order = logits.float().gather(1, ids.long()).sort()
            return torch.cat([chosen, weights.float().gather(1, order)], 1)

        options = {name: x.cpu() if torch.is_tensor(x) else x for name, x in self.options.items()}
        expected = by_logit(*getattr(reference, self.op)(logits, self.k, **options))
        wrong = int((~by_logit(weights, ids).isclose(expected, rtol=TOLERANCE)).any(1).sum())
        if wrong > self.biased * NEAR_TIE_SHARE * self.tokens:
            raise AssertionError(f"wrong result in {wrong} of {self.tokens} rows")

    def _make_inputs(self) -> Inputs:
        weights = torch.empty(self.tokens, self.k, device=self.device)
        logits = self.randn(self.tokens, self.experts, dtype=self.dtype)
        return Inputs(logits, weights, torch.empty_like(weights, dtype=torch.int32))

    def _bytes_moved(self) -> int:
        return self.tokens * (self.experts * self.dtype.itemsize + self.k * 8)
