"""What the tests need to know about an op, and helpers for saying it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from hypothesis import strategies as st

import torch_fi_ops  # noqa: F401 (registers the ops)

FP8 = torch.float8_e4m3fn
HALVES = [torch.bfloat16, torch.float16]
FLOATS = [*HALVES, torch.float32]

INDEX_DTYPES = st.sampled_from([torch.int32, torch.int64])
SCALE_KINDS = st.sampled_from([None, "scalar", "one", "per head"])
SCALE_FACTORS = st.sampled_from([None, None, 0.3, 1.0, -2.5])


@dataclass(frozen=True)
class Case:
    """An op's entry in the table. Which arguments it writes and returns is read from its schemas."""

    name: str
    # Keywords -> the op's arguments by name, on the CPU, activations first. Every keyword has a default.
    # `batch` may be 0, and `seed` changes all the data (lengths too) but no shape and no scalar.
    make: Callable[..., dict]
    # A device type -> a hypothesis strategy for the keywords of `make`.
    strategy: Callable[[str], st.SearchStrategy]
    # Named keywords of `make`. "bare" has no optional argument, and "full" has them all, but for a
    # scale's number (`*_factor`), which a wrapper takes in place of its tensor. Neither uses FP8 unless it
    # must, because opcheck cannot compare it.
    variants: dict[str, dict]
    # The "full" arguments and outputs, as attributes -> {"<argument> <fault>": replacement}. A replacement
    # is that argument's value or a dict of several. refusals.py adds the faults that any tensor can have.
    bad: Callable[..., dict]
    # Whether results must have the bits of the reference.
    bitwise: bool = False
    # test_isolation.py puts NaN and inf in every floating-point input of two dimensions or more, but these.
    always_finite: tuple[str, ...] = ()
    # The uint8 caches that stay aligned to 4 bytes, and whose pages stay contiguous, in every layout.
    packed: tuple[str, ...] = ()
    # Results by name -> masks of what the op does not write in them, where the reference has NaN.
    unwritten: Callable[[dict], dict] | None = None

    @cached_property
    def overloads(self):
        packet = getattr(torch.ops.fi, self.name)
        return {name: getattr(packet, name) for name in packet.overloads()}

    @cached_property
    def default(self):
        return self.overloads["default"]

    @cached_property
    def in_place(self):
        return self.overloads.get("out", self.default)

    @cached_property
    def mutated(self):
        return _written(self.default)

    @cached_property
    def results(self):
        return [name for name in _written(self.in_place) if name not in self.mutated]

    @property
    def takes_workspace(self):
        return "counters" in self.mutated

    def values(self, variant, **keywords):
        return self.make(**(self.variants[variant] | keywords))


def _written(overload):
    return [arg.name for arg in overload._schema.arguments if arg.alias_info and arg.alias_info.is_write]


def given_only(**arguments):
    return {name: value for name, value in arguments.items() if value is not None}


def make_scale(kind, heads, generator):
    """Between 0.25 and 1.25, so never a power of two and rarely near 1."""
    shape = {None: None, "scalar": (), "one": (1,), "per head": (heads,)}[kind]
    return None if shape is None else torch.rand(shape, generator=generator) + 0.25


def resized(tensor, dim, size):
    """A new tensor like `tensor` but for one dimension. It is never read, because the call is refused."""
    shape = list(tensor.shape)
    shape[dim] = size
    return tensor.new_empty(shape)


def retyped(tensor, dtype):
    return torch.empty_like(tensor, dtype=dtype)
