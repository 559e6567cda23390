"""MoE routing and exact top-k."""

from typing import Any

import torch
from torch import Tensor

from ._arguments import TYPE_ERRORS, check_types
from ._library import define

_ROUTE = (
    "Tensor logits, SymInt k, *, bool renormalize=True, float scale=1.0, Tensor? bias=None, "
    "SymInt groups=1, SymInt top_groups=1, Tensor? padding=None"
)
_SELECT = (
    "Tensor x, SymInt k, *, bool sorted=True, Tensor? lengths=None, Tensor? block_tables=None, "
    "SymInt page_size=1, Tensor? requests=None, Tensor? starts=None, bool with_values=True"
)


def _fake_route(logits: Tensor, k: int, **options: Any) -> tuple[Tensor, Tensor]:
    shape = (*logits.shape[:-1], k)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


def _fake_topk(x: Tensor, k: int, with_values: bool = True, **options: Any) -> tuple[Tensor, Tensor]:
    rows = x.shape[:-1]
    return x.new_empty((*rows, k if with_values else 0)), x.new_empty((*rows, k), dtype=torch.int32)


for _name in ("topk_softmax", "topk_sigmoid", "topk_sqrt_softplus"):
    define(f"{_name}({_ROUTE}) -> (Tensor, Tensor)", _fake_route)
    define(f"{_name}.out({_ROUTE}, Tensor(a!) weights, Tensor(b!) ids) -> ()")
define(f"topk({_SELECT}) -> (Tensor, Tensor)", _fake_topk)
define(f"topk.out({_SELECT}, Tensor(a!) values, Tensor(b!) ids) -> ()")


def _half_given(op: str, name: str) -> ValueError:
    return ValueError(f"{op}: one of {name} and ids was given, but it needs both or neither")


def _route(
    name: str, logits: Tensor, k: int, weights: Tensor | None, ids: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor]:
    op = getattr(torch.ops.fi, name)
    if weights is None and ids is None:
        return op.default(logits, k, **options)
    if weights is None or ids is None:
        raise _half_given(name, "weights")
    op.out(logits, k, **options, weights=weights, ids=ids)
    return weights, ids


def topk_softmax(
    logits: Tensor,
    k: int,
    *,
    renormalize: bool = True,
    scale: float = 1.0,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    padding: Tensor | None = None,
    weights: Tensor | None = None,
    ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Routes each token to its `k` best experts, scored by a softmax over all experts.

    Args:
        logits: `[..., experts]`, with at most 1024 experts. NaN counts as -inf.
        k: From 1 to 32.
        renormalize: Whether to divide the chosen scores by their sum.
        scale: Multiplies the weights.
        bias: `[experts]`, added to the scores for selection only. Without it, logits are compared.
        groups: How many equal runs the experts form, at most 32. A group counts by the sum of its two
            best biased scores, or by its best expert if it has only one or there is no bias.
        top_groups: How many of the best groups compete.
        padding: bool `[...]`. A row where it is true gets weights of 0 and ids of -1.
        weights: Holds the first result if given, together with `ids`.
        ids: Holds the second.

    Returns:
        fp32 weights and int32 ids, both `[..., k]`, best first. Ties go to the lower id.
    """
    try:
        return _route(
            "topk_softmax",
            logits,
            k,
            weights,
            ids,
            renormalize=renormalize,
            scale=scale,
            bias=bias,
            groups=groups,
            top_groups=top_groups,
            padding=padding,
        )
    except TYPE_ERRORS:
        check_types(topk_softmax, locals())
        raise


def topk_sigmoid(
    logits: Tensor,
    k: int,
    *,
    renormalize: bool = True,
    scale: float = 1.0,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    padding: Tensor | None = None,
    weights: Tensor | None = None,
    ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`topk_softmax` with each expert scored by the sigmoid of its logit. Scores that sum to 0 stay 0."""
    try:
        return _route(
            "topk_sigmoid",
            logits,
            k,
            weights,
            ids,
            renormalize=renormalize,
            scale=scale,
            bias=bias,
            groups=groups,
            top_groups=top_groups,
            padding=padding,
        )
    except TYPE_ERRORS:
        check_types(topk_sigmoid, locals())
        raise


def topk_sqrt_softplus(
    logits: Tensor,
    k: int,
    *,
    renormalize: bool = True,
    scale: float = 1.0,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    padding: Tensor | None = None,
    weights: Tensor | None = None,
    ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`topk_softmax` with each expert scored by `sqrt(softplus(logit))`. Scores that sum to 0 stay 0."""
    try:
        return _route(
            "topk_sqrt_softplus",
            logits,
            k,
            weights,
            ids,
            renormalize=renormalize,
            scale=scale,
            bias=bias,
            groups=groups,
            top_groups=top_groups,
            padding=padding,
        )
    except TYPE_ERRORS:
        check_types(topk_sqrt_softplus, locals())
        raise


def topk(
    x: Tensor,
    k: int,
    *,
    sorted: bool = True,
    lengths: Tensor | None = None,
    block_tables: Tensor | None = None,
    page_size: int = 1,
    requests: Tensor | None = None,
    starts: Tensor | None = None,
    with_values: bool = True,
    values: Tensor | None = None,
    ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The `k` largest values of each row, exactly. NaN is the largest, and ties go to the lower id.

    Args:
        x: `[..., columns]`, with at most 2^20 columns.
        k: At most 4096. A shorter row is padded at the end with values of -inf and ids of -1.
        sorted: Whether results come best first, or in the order of their ids.
        lengths: `[...]`, each from 0 to `columns`: how much of each row counts.
        block_tables: `[requests, max_pages]`. With it, an id `i` comes back as the slot
            `block_tables[request, i // page_size] * page_size + i % page_size`, and -1 stays.
        page_size: The tokens in a page.
        requests: `[...]`, each row's request. By default it is the row's own number.
        starts: `[...]`, the column at which each row begins. Lengths and ids count from there.
        with_values: If false, the values are `[..., 0]`, and `ids` may be given without them.
        values: Holds the first result if given, together with `ids`.
        ids: Holds the second.

    Returns:
        Values in x's dtype and int32 ids, both `[..., k]`.
    """
    options: dict[str, Any] = {
        "sorted": sorted,
        "lengths": lengths,
        "block_tables": block_tables,
        "page_size": page_size,
        "requests": requests,
        "starts": starts,
        "with_values": with_values,
    }
    try:
        if values is None and ids is None:
            return torch.ops.fi.topk.default(x, k, **options)
        if values is None and not with_values:
            values = x.new_empty((*x.shape[:-1], 0))
        if values is None or ids is None:
            raise _half_given("topk", "values")
        torch.ops.fi.topk.out(x, k, **options, values=values, ids=ids)
        return values, ids
    except TYPE_ERRORS:
        check_types(topk, locals())
        raise
