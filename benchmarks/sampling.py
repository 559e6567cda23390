"""`sample`, beside vLLM's and FlashInfer's samplers."""

from functools import partial
from typing import Any

import torch

import torch_fi_ops  # noqa: F401 (registers the ops)
from benchmarks.case import Case, Contestant, Spec, h100_limit_us
from torch_fi_ops import reference
from torch_fi_ops.reference.sampling import kept_tokens

# The logits' standard deviations. At a temperature of 0.7, a top-p of 0.9 keeps tens of the peaked rows'
# tokens, and more than half of the flat rows'.
SPREADS = {"peaked": 3.0, "flat": 0.7}


class Sampling(Case):
    """Normal logits in bf16, unless the workload gives `dtype`. Each option is a tensor, as in an engine."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        super().__init__(spec, device)
        self.rows: int = spec["rows"]
        self.vocab: int = spec["vocab"]
        self.dtype: torch.dtype = getattr(torch, spec.get("dtype", "bfloat16"))
        self.numbers: dict[str, Any] = {
            name: spec[name] for name in ("temperature", "top_k", "top_p", "min_p") if name in spec
        }
        self.options = {
            name: torch.full((self.rows,), x, dtype=torch.int32 if name == "top_k" else None, device=device)
            for name, x in self.numbers.items()
        }
        self.sets = [
            SPREADS[spec["logits"]] * self.randn(self.rows, self.vocab, dtype=self.dtype)
            for _ in range(self.count_sets(self._bytes_read()))
        ]
        self.seeds = torch.arange(self.rows, device=device)
        self.ids = torch.empty(self.rows, dtype=torch.int32, device=device)

    def limit_us(self) -> float:
        return h100_limit_us(self._bytes_read())

    def ours(self) -> Contestant:
        return self._with_offsets(partial(torch.ops.fi.sample.out, ids=self.ids))

    def reference(self) -> Contestant:
        return self._with_offsets(reference.sample)

    def reset(self) -> None:
        self.ids.fill_(-1)

    def check(self, returned: torch.Tensor | None = None) -> None:
        """The peers have other random numbers, so this asks only that the first rows' tokens were kept."""
        ids = self.ids if returned is None else returned
        self._check_kept(self.sets[0][:4], ids[:4])

    def _check_kept(self, logits: torch.Tensor, ids: torch.Tensor) -> None:
        options: dict[str, Any] = {"top_k": 0, "top_p": 1.0, "min_p": 0.0} | self.numbers
        for row, token in zip(logits.double(), ids.tolist(), strict=True):
            kept = row == row.max() if options["temperature"] == 0 else kept_tokens(row, **options)
            if token < 0 or not kept[token]:
                raise AssertionError(f"wrong result: the options remove token {token}")

    def _with_offsets(self, op: Any) -> Contestant:
        """Each set has its own draws, because top-p's time depends on them."""
        offsets = [torch.full_like(self.seeds, i) for i in range(len(self.sets))]
        launches = [
            partial(op, x, self.seeds, at, **self.options) for x, at in zip(self.sets, offsets, strict=True)
        ]
        return Contestant(launches, self.check)

    def _bytes_read(self) -> int:
        return self.rows * self.vocab * self.dtype.itemsize
