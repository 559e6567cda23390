"""MoE routing and exact top-k."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def _ranked(x: Tensor) -> Tensor:
    """Indices from the largest value to the least. Ties go to the lower index."""
    return x.argsort(dim=-1, descending=True, stable=True)


def _nan_lowest(x: Tensor) -> Tensor:
    return x.masked_fill(x.isnan(), -math.inf)


def _in_best_groups(values: Tensor, groups: int, top_groups: int, summed: int) -> Tensor:
    """The ids of the experts that compete, rising. A group counts by the sum of its `summed` best values."""
    size = values.shape[-1] // groups
    merits = values.unflatten(-1, (groups, size)).topk(min(summed, size)).values.sum(-1)
    best = _ranked(_nan_lowest(merits))[..., :top_groups].sort().values
    return (best[..., None] * size + torch.arange(size, device=values.device)).flatten(-2)


def _softmax(logits: Tensor) -> Tensor:
    return logits.softmax(-1)


def _sqrt_softplus(logits: Tensor) -> Tensor:
    return F.softplus(logits).sqrt()


def _route(
    score: Callable[[Tensor], Tensor],
    logits: Tensor,
    k: int,
    renormalize: bool,
    scale: float,
    bias: Tensor | None,
    groups: int,
    top_groups: int,
    padding: Tensor | None,
) -> tuple[Tensor, Tensor]:
    logits = _nan_lowest(logits.to(torch.promote_types(logits.dtype, torch.float32)))
    finite = logits.nan_to_num()
    scores = score(finite)
    values = logits if bias is None else _nan_lowest(scores + bias)
    if top_groups < groups:
        competing = _in_best_groups(values, groups, top_groups, summed=1 if bias is None else 2)
        ids = competing.gather(-1, _ranked(values.gather(-1, competing))[..., :k])
    else:
        ids = _ranked(values)[..., :k]

    weights = scores.gather(-1, ids)
    if renormalize and score is not _softmax:
        weights = (weights / weights.sum(-1, keepdim=True)).nan_to_num(0.0)
    elif renormalize:
        weights = finite.gather(-1, ids).softmax(-1)  # The same quotient, even where the scores underflow.
    weights = weights * scale
    if padding is not None:
        weights, ids = weights.masked_fill(padding[..., None], 0), ids.masked_fill(padding[..., None], -1)
    return weights, ids.int()


@torch.no_grad()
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
) -> tuple[Tensor, Tensor]:
    """The weights and ids of each token's `k` best experts, scored by a softmax over all experts."""
    return _route(_softmax, logits, k, renormalize, scale, bias, groups, top_groups, padding)


@torch.no_grad()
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
) -> tuple[Tensor, Tensor]:
    """The weights and ids of each token's `k` best experts, each scored by its own sigmoid."""
    return _route(torch.sigmoid, logits, k, renormalize, scale, bias, groups, top_groups, padding)


@torch.no_grad()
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
) -> tuple[Tensor, Tensor]:
    """The weights and ids of each token's `k` best experts, each scored by `sqrt(softplus(logit))`."""
    return _route(_sqrt_softplus, logits, k, renormalize, scale, bias, groups, top_groups, padding)


def _slots(ids: Tensor, block_tables: Tensor, page_size: int, requests: Tensor | None) -> Tensor:
    if requests is None:
        requests = torch.arange(ids.shape[:-1].numel(), device=ids.device).view(ids.shape[:-1])
    held = ids >= 0
    pages = block_tables[requests[..., None].expand_as(ids)[held], ids[held] // page_size]
    return ids.masked_scatter(held, pages.long() * page_size + ids[held] % page_size)


@torch.no_grad()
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
) -> tuple[Tensor, Tensor]:
    """The `k` largest of each row's first `lengths` values and their ids or slots, then -inf and -1."""
    columns = x.shape[-1]
    if starts is not None:
        x = x.gather(-1, (torch.arange(columns, device=x.device) + starts[..., None]).clamp_max(columns - 1))
        lengths = columns - starts if lengths is None else lengths
    ends = columns if lengths is None else lengths[..., None]
    # What lies past the end becomes -inf, and its ids lose every tie with the row's own values.
    x = F.pad(x, (0, max(k - columns, 0)))
    x = x.masked_fill(torch.arange(x.shape[-1], device=x.device) >= ends, -math.inf)
    ids = _ranked(x)[..., :k]
    if not sorted:
        ids = ids.sort().values
    values, ids = x.gather(-1, ids if with_values else ids[..., :0]), ids.masked_fill(ids >= ends, -1)
    return values, (ids if block_tables is None else _slots(ids, block_tables, page_size, requests)).int()
