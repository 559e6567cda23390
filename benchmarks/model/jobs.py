"""What is measured. This imports no torch, so that the workers start without waiting for it."""

from dataclasses import dataclass, field
from typing import Any

# Each pair runs one model on the same weights and inputs: ours, then the peer.
PAIRS = {"example": ("ours", "fa3"), "transformers": ("patched", "sdpa")}

# The most steps that a job takes, warm-up and profile included. Caches have room for them.
MAX_STEPS = 32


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
        # A static cache is as wide as its longest request, which makes this one 35 GB.
        Row("decode-64-skewed-4k", _batch((1, 4096), (3, 2048), (12, 1000), (48, 300))),
        Row("decode-64-skewed-64k", _batch((1, 65536), (3, 8192), (12, 2000), (48, 300)), pairs=("example",)),
    ],
    "tiny": [
        Row("decode-1", (40,)),
        Row("first-token", (64,), decodes=False),
        Row("decode-4-skewed", _batch((1, 90), (3, 7))),
    ],
}


@dataclass(frozen=True)
class Job:
    preset: str
    row: Row
    pair: str
    contestant: str
    device: str
    backend: str
    profile: bool

    @property
    def is_ours(self) -> bool:
        return self.contestant == PAIRS[self.pair][0]


@dataclass
class Outcome:
    """A job's figures, or else its `error`.

    Attributes:
        ms: The median wall time of a step.
        logits: The first of each request's logits from the first step, to compare within a pair.
        late_graphs: How many graphs the rehearsal left to be compiled. They cost time, but no accuracy.
        profile: Microseconds by kernel in one step, largest first.
    """

    ms: float | None = None
    error: str | None = None
    logits: list[list[float]] = field(default_factory=list)
    late_graphs: int = 0
    profile: dict[str, float] = field(default_factory=dict)
    machine: dict[str, Any] = field(default_factory=dict)
