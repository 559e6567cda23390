"""What the attention ops have in common: the end of their schemas, and how a wrapper calls them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._library import define
from .workspace import Workspace

_PLUMBING = (
    "Tensor(a!)? lse=None, Tensor(b!)? scratch=None, Tensor(c!)? counters=None, bool batch_invariant=False, "
    "SymInt tactic=0"
)


def _last_size_of_v(k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> int:
    return v.shape[-1]


def given_value_dim(*args: Any, value_dim: int = 512, **kwargs: Any) -> int:
    return value_dim


def define_attention(name: str, arguments: str, value_dim: Callable[..., int] = _last_size_of_v) -> None:
    def allocate_and_call(q: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        out = q.new_empty(*q.shape[:-1], value_dim(*args, **kwargs))
        getattr(torch.ops.fi, name).out(q, *args, **kwargs, out=out)
        return out

    define(f"{name}.out({arguments}, {_PLUMBING}, Tensor(d!) out) -> ()")
    define(f"{name}({arguments}, {_PLUMBING}) -> Tensor", allocate_and_call, decomposes=True)


def attend(
    op: Any,
    args: tuple[Any, ...],
    options: dict[str, Any],
    workspace: Workspace | None,
    out: Tensor | None,
    lse: Tensor | None,
    return_lse: bool,
    batch_invariant: bool,
    tactic: int,
) -> Tensor | tuple[Tensor, Tensor]:
    if return_lse and lse is None:
        lse = args[0].new_empty(args[0].shape[:-1], dtype=torch.float32)
    options["batch_invariant"], options["tactic"] = batch_invariant, tactic
    if workspace is not None:
        options["counters"] = workspace.counters
    if out is None:
        out = op.default(*args, **options, lse=lse)
    else:
        op.out(*args, **options, lse=lse, out=out)
    return (out, lse) if return_lse and lse is not None else out
