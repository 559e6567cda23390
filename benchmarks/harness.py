"""Runs one case: builds, checks and times each contestant."""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch

from benchmarks import timing
from benchmarks.case import Builder, Case

OURS = "ours"


@dataclass
class Result:
    """One case's figures in microseconds, by contestant. One that failed has only an entry in `errors`."""

    name: str
    limit_us: float | None
    columns: list[str]
    peers: list[str]
    us: dict[str, float] = field(default_factory=dict)
    host_us: dict[str, float] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    @property
    def best_peer(self) -> str | None:
        return min((peer for peer in self.peers if peer in self.us), key=self.us.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        return self.us[self.best_peer] / self.us[OURS] if self.best_peer and OURS in self.us else None

    @property
    def share_of_limit(self) -> float | None:
        return self.limit_us / self.us[OURS] if self.limit_us and OURS in self.us else None


@torch.no_grad()
def run_case(case: Case, *, chosen: Collection[str] | None = None, isolated: bool = False) -> Result:
    """Measures our op and the `chosen` peers, by default all of them."""
    on_gpu = case.device.type == "cuda"
    peers: dict[str, Builder] = case.peers() if on_gpu else {"reference": case.reference}
    others = peers | (case.yardsticks() if on_gpu else {})
    builders = {OURS: case.ours} | {name: others[name] for name in others if chosen is None or name in chosen}
    result = Result(case.name, case.limit_us() if on_gpu else None, list(builders), list(peers))
    for name, build in builders.items():
        try:
            contestant = build()
            case.reset()
            contestant.verify()
            if on_gpu:
                result.us[name] = timing.graph_time(contestant.launches, isolated=isolated)
                result.host_us[name] = timing.host_time(contestant.launches[0])
            else:
                result.us[name] = timing.cpu_time(contestant.launches)
        except Exception as error:  # Peers are foreign code, and one that breaks must not end the run.
            result.errors[name] = f"{type(error).__name__}: {error}"
    return result
