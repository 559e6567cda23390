"""Keeps a bad argument a ValueError under every torch.

The kernels' checks throw `std::invalid_argument`, and the stable ABI has nothing better. torch 2.13 raises
that as ValueError, but 2.16 as RuntimeError.
"""

import re
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

# The checks' messages start with the op's name. So do those of a communicator that can no longer be used.
_BAD_ARGUMENT = re.compile(r"(?!torch_fi_ops)\w+: (?!.*(communicator is closed|needs a new communicator))")


def restore() -> None:
    """Call this once all ops are defined. It changes nothing under a torch that has no need of it."""
    if not _torch_loses_them():
        return
    names = torch._C._dispatch_get_all_op_names()
    for name in {name[4:].partition(".")[0] for name in names if name.startswith("fi::")}:
        packet = getattr(torch.ops.fi, name)
        for op in packet, *(getattr(packet, overload) for overload in packet.overloads()):
            op._op = _with_value_errors(op._op)


def _torch_loses_them() -> bool:
    try:
        torch.ops.fi.rmsnorm.default(torch.empty((), device="cpu"), None)
    except (ValueError, RuntimeError) as error:
        return isinstance(error, RuntimeError)
    return False


def _with_value_errors(op: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(op)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return op(*args, **kwargs)
        except RuntimeError as error:
            if type(error) is RuntimeError and _BAD_ARGUMENT.match(str(error)):
                raise ValueError(*error.args) from None
            raise

    return call
