"""What is measured. This imports no torch, so that the workers start without waiting for it."""

from dataclasses import dataclass, field
from typing import Any

# Each pair runs one model on the same weights and inputs: ours, then the peer.
PAIRS = {"example": ("ours", "fa3"), "transformers": ("patched", "sdpa")}

# The most steps that a side takes, warm-up and profile included. Caches have room for them.
MAX_STEPS = 64


@dataclass(frozen=True)
class Row:
    """A decode step of requests that have `lengths` tokens, or the first token after such a prompt."""

    name: str
    lengths: tuple[int, ...]
    decodes: bool = True
    pairs: tuple[str, ...] = tuple(PAIRS)


def _batch(*groups: tuple[int, int]) -> tuple[int, ...]:
    return tuple(length for count, length in groups for _ in range(count))


# By the name of a preset in examples/checkpoint.py.
ROWS = {
    "Llama-3-8B": [
        Row("decode-1", (4096,)),
        Row("decode-32", _batch((32, 2048))),
        Row("first-token-8k", (8192,), decodes=False),
        # The largest job goes late, when most other processes have given their memory back.
        Row("decode-64-skewed-4k", _batch((1, 4096), (3, 2048), (12, 1000), (48, 300))),
        # A static cache is as wide as its longest request, which would make this one 550 GB.
        Row("decode-64-skewed-64k", _batch((1, 65536), (3, 8192), (12, 2000), (48, 300)), pairs=("example",)),
    ],
    "tiny": [
        Row("first-token", (64,), decodes=False),
        Row("decode-3-skewed", _batch((1, 90), (2, 7))),
    ],
}


@dataclass(frozen=True)
class Job:
    """One row for one pair."""

    preset: str
    row: Row
    pair: str
    device: str
    backend: str
    seconds: float

    @property
    def name(self) -> str:
        return f"{self.pair}/{self.row.name}"


@dataclass
class Outcome:
    """A job's figures. Each side is in `ms` or in `errors`.

    Attributes:
        ms: The wall time of each side's step, round by round.
        logit_difference: The largest distance between the sides' first logits for a request, over their norm.
        late_graphs: How many graphs the rehearsal left to be compiled. They cost time, but no accuracy.
    """

    ms: dict[str, list[float]] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    logit_difference: float | None = None
    late_graphs: int = 0
    machine: dict[str, Any] = field(default_factory=dict)
