"""`verify_draft` on a greedy draft. It has no peer."""

from functools import partial
from typing import Any

import torch

from benchmarks.case import Contestant, Spec
from benchmarks.sampling import Sampling
from torch_fi_ops import reference


class VerifyDraft(Sampling):
    """`requests` drafts of `drafted` tokens. With `draft_probs`, the draft model was sure of each."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        requests, positions = spec["requests"], spec["drafted"] + 1
        super().__init__(spec | {"rows": requests * positions}, device)
        self.options = {name: x[:requests] for name, x in self.options.items()}
        self.seeds, self.ids = self.seeds[:requests], self.ids.view(requests, positions)
        self.counts = torch.empty(requests, dtype=torch.int32, device=device)
        self.drafts = []
        for rows in self.sets:
            logits = rows.view(requests, positions, -1)
            best = logits[:, :-1].argmax(2, keepdim=True)
            probs = torch.zeros_like(logits[:, :-1]).scatter_(2, best, 1) if spec.get("draft_probs") else None
            self.drafts.append((logits, best[..., 0].int(), probs))

    def ours(self) -> Contestant:
        return self._with_offsets(partial(torch.ops.fi.verify_draft.out, ids=self.ids, counts=self.counts))

    def reference(self) -> Contestant:
        return self._with_offsets(reference.verify_draft)

    def _with_offsets(self, op: Any) -> Contestant:
        launches = [
            partial(op, x, ids, self.seeds, torch.full_like(self.seeds, i), draft_probs=probs, **self.options)
            for i, (x, ids, probs) in enumerate(self.drafts)
        ]
        return Contestant(launches, self._check_first_request)

    def _check_first_request(self, returned: tuple[torch.Tensor, torch.Tensor] | None) -> None:
        ids, counts = returned or (self.ids, self.counts)
        count = max(int(counts[0]), 1)
        self._check_kept(self.sets[0][:count], ids[0, :count])
