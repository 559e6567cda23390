"""Loads the kernels, and defines the ops that they implement."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

from ._views import check_traced_writes, functionalize

_PATH = Path(__file__).with_name("_kernels.so")
if not _PATH.exists():
    raise ImportError(f"{_PATH} has not been built: run `make build` or `pip install .` in the checkout")

_library = torch.library.Library("fi", "DEF")
torch.ops.load_library(str(_PATH))


def architectures() -> str:
    """The GPU code that the build holds, in nvcc's names: `sm_80` is machine code, and `compute_80` PTX."""
    function = ctypes.CDLL(str(_PATH)).fi_architectures
    function.restype = ctypes.c_char_p
    return function().decode()


def loaded_code(device: int) -> str:
    """The code that this GPU runs and the features that it uses, or the reason that it runs none."""
    if not architectures():
        return "none, since the build has CPU kernels only"
    function = ctypes.CDLL(str(_PATH)).fi_loaded_code
    function.restype = ctypes.c_char_p
    return function(device).decode()


def writes_only(*args: Any, **kwargs: Any) -> None:
    """The fake of an op that returns nothing."""


def define(schema: str, fake: Callable[..., Any] = writes_only, *, decomposes: bool = False) -> None:
    """Defines one overload of an op in `torch.ops.fi`.

    With `decomposes`, a compiler traces through `fake`, which must allocate the result and call `.out`.
    Inductor needs that for an op that returns a tensor and whose mutated arguments may all be None.
    Eager calls go straight to the kernels either way.
    """
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    if decomposes:
        _library.impl(name, fake, "CompositeImplicitAutograd")
    else:
        torch.library.register_fake(
            f"fi::{name}", _checked(torch._C.parse_schema(f"fi::{schema}"), fake), lib=_library
        )
        if "!" in schema:
            torch.library.register_torch_dispatch(
                f"fi::{name}", FunctionalTensorMode, functionalize, lib=_library
            )


def _checked(schema: torch.FunctionSchema, fake: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*args: Any, **kwargs: Any) -> Any:
        # One meta tensor among real ones selects the fake, which would otherwise succeed and write nothing.
        devices = {str(arg.device) for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor)}
        if len(devices) > 1:
            found = " and ".join(sorted(devices))
            raise ValueError(
                f"{schema.name.removeprefix('fi::')}: tensors are on {found}, but must be on one device"
            )
        check_traced_writes(schema, args, kwargs)
        return fake(*args, **kwargs)

    return checked
