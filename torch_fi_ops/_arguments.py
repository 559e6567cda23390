"""What the wrappers do to their arguments before the dispatcher sees them, and after it has refused them."""

import numbers
import typing
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

# What the dispatcher, or a wrapper on its way there, raises for an argument of the wrong type.
TYPE_ERRORS = (RuntimeError, TypeError, AttributeError)

# The part of a schema that `with_kv_scales` fills.
KV_SCALES = (
    "Tensor? k_scale=None, Tensor? v_scale=None, float? k_scale_factor=None, float? v_scale_factor=None"
)

_ACCEPTED: dict[type, Any] = {int: (numbers.Integral, torch.SymInt), float: (numbers.Real, torch.SymFloat)}


def check_types(wrapper: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
    """Raises ValueError for the first of `arguments` that is not what `wrapper`'s annotations say.

    A wrapper calls this only once a call has failed with one of `TYPE_ERRORS`, so a good call pays nothing.
    """
    # From torch 2.14 on, a fake's error comes here too. Dynamo would fail on the hints, and hide that error.
    if torch.compiler.is_dynamo_compiling():
        return
    for name, hint in typing.get_type_hints(wrapper).items():
        kinds = typing.get_args(hint) or (hint,)
        if name in arguments and not any(isinstance(arguments[name], _ACCEPTED.get(k, k)) for k in kinds):
            *others, last = map(_name_of, kinds)
            wanted = f"{', '.join(others)} or {last}" if others else last
            found = _name_of(type(arguments[name]))
            raise ValueError(f"{wrapper.__name__}: {name} is {found}, but must be {wanted}") from None


def _name_of(kind: type) -> str:
    if kind is type(None):
        return "None"
    return f"{'an' if kind.__name__[0] in 'aeiouAEIOU' else 'a'} {kind.__name__}"


def with_scale(options: dict[str, Any], name: str, scale: Tensor | float | None) -> dict[str, Any]:
    """Adds a scale to an op's keywords. A schema has no union type, so a number goes by another name."""
    if scale is not None:
        options[name if isinstance(scale, Tensor) else f"{name}_factor"] = scale
    return options


def with_kv_scales(
    options: dict[str, Any], k_scale: Tensor | float | None, v_scale: Tensor | float | None
) -> dict[str, Any]:
    if k_scale is None and v_scale is None:
        return options
    return with_scale(with_scale(options, "k_scale", k_scale), "v_scale", v_scale)
