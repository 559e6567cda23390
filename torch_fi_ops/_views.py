"""Makes a compiled write into a view land where an eager one does, or refuses it while tracing.

torch.compile passes an op that mutates a view the view's base, and cuts the view out of it again. Several
steps of that lose track of the storage offset.
"""

from functools import cache
from itertools import combinations
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor


def functionalize(mode: Any, op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An op's rule for functionalization, the one stage at which a view's base is a value of the graph."""
    from torch._higher_order_ops.auto_functionalize import get_base, is_alias, try_use_slice
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    for name, view in _written(op._schema, args, kwargs).items():
        base = get_base(view)
        if base is None or not guard_or_false(base.storage_offset() != 0) or is_alias(base, view):
            continue
        # The base's own offset is counted twice: in a slice, and before torch 2.13 in any other view too.
        if torch.__version__ < "2.13" or try_use_slice(base, view) is not None:
            raise ValueError(
                f"{op._opname}: {name} is a view of a tensor that does not start its storage, which "
                f"torch.compile would write in the wrong place; pass {name} itself into the compiled "
                "function, or cut it there from the whole allocation"
            )
    return mode.__torch_dispatch__(op, types, args, kwargs)


def check_traced_writes(schema: torch.FunctionSchema, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """What an op's fake does about the tensors that the op writes."""
    written = {name: x for name, x in _written(schema, args, kwargs).items() if isinstance(x, FakeTensor)}
    if any(isinstance(x.storage_offset(), torch.SymInt) for x in written.values()):
        _lower_storage_offsets()
    inputs = [name for name, x in written.items() if _is_graph_input(x)]
    for a, b in combinations(inputs, 2):
        # The graph would cut both from their storage at its first call's offsets, in every later call.
        if _interleave(written[a], written[b]):
            raise ValueError(
                f"{schema.name.removeprefix('fi::')}: {a} and {b} are inputs of the compiled function that "
                "interleave in one storage, which torch.compile would write in the wrong place; pass in the "
                "tensor that they are views of, and cut them there"
            )
        # Inductor copies the second of them, and before torch 2.13 it counts that one's offset twice.
        if torch.__version__ < "2.13" and _is_offset_in_storage_of(written[b], written[a]):
            raise ValueError(
                f"{schema.name.removeprefix('fi::')}: {a} and {b} are inputs of the compiled function that "
                f"share a storage, and torch.compile before 2.13 would read {b} from the wrong place; pass "
                "in the tensor that they are views of, and cut them there"
            )


def _written(
    schema: torch.FunctionSchema, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Tensor]:
    given = {argument.name: x for argument, x in zip(schema.arguments, args, strict=False)} | kwargs
    return {a.name: given[a.name] for a in schema.arguments if a.is_write and given.get(a.name) is not None}


def _is_graph_input(x: FakeTensor) -> bool:
    return any(tracked.fake is x for tracked in getattr(x.fake_mode.shape_env, "tracked_fakes", None) or ())


def _is_offset_in_storage_of(x: Tensor, other: Tensor) -> bool:
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return x.untyped_storage() is other.untyped_storage() and guard_or_false(x.storage_offset() != 0)


def _interleave(a: Tensor, b: Tensor) -> bool:
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    def starts_before_the_end(x: Tensor, other: Tensor) -> bool:
        last = other.storage_offset() + sum(
            (n - 1) * step for n, step in zip(other.shape, other.stride(), strict=True)
        )
        return guard_or_false(x.storage_offset() * x.itemsize <= last * other.itemsize)

    return (
        a.untyped_storage() is b.untyped_storage()
        and starts_before_the_end(a, b)
        and starts_before_the_end(b, a)
    )


@cache
def _lower_storage_offsets() -> None:
    # Inductor lowers `sym_size` and `sym_stride` like this, but not `sym_storage_offset`, which then gives 0:
    # with dynamic shapes, a write to `pool[1]` would land in `pool[0]`. Importing Inductor takes seconds.
    from torch._inductor.lowering import register_lowering
    from torch._inductor.virtualized import V

    @register_lowering(torch.ops.aten.sym_storage_offset.default, type_promotion_kind=None)
    def traced_offset(x: Any) -> Any:
        offset = V.graph.current_node.meta["val"]
        return offset.node.expr if isinstance(offset, torch.SymInt) else offset
