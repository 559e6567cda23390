"""FlashInfer's top-k."""

from enum import IntEnum
from functools import partial

import torch
from torch import Tensor

import torch_fi_ops as fi

from .._adapter_arguments import check_choice, check_dims, check_result

__all__ = ["TopKTieBreak", "top_k", "top_k_page_table_transform", "top_k_ragged_transform"]


class TopKTieBreak(IntEnum):
    """Which of several equal values wins: any, the one with the lower index, or the one with the higher."""

    NONE = 0
    SMALL = 1
    LARGE = 2


def top_k(
    input: Tensor,
    k: int,
    sorted: bool = False,
    deterministic: bool = False,
    tie_break: int = TopKTieBreak.NONE,
    dsa_graph_safe: bool = False,
) -> tuple[Tensor, Tensor]:
    """The `k` largest values of each row and their int64 indices. Always deterministic and capturable."""
    check_choice("top_k", "tie_break", tie_break, (0, 1, 2))
    if input.dim() == 0 or k > input.shape[-1]:
        raise ValueError(f"top_k: input has shape {list(input.shape)}, but needs at least k = {k} columns")
    if tie_break != TopKTieBreak.LARGE:
        values, ids = fi.topk(input, k, sorted=sorted)
        return values, ids.long()
    # The tie break decides only which are chosen. Equal values among those stay in the order of their ids.
    values, ids = fi.topk(input.flip(-1), k, sorted=False)
    values, ids = values.flip(-1), input.shape[-1] - 1 - ids.flip(-1).long()
    if not sorted:
        return values, ids
    values, order = fi.topk(values, k)
    return values, ids.gather(-1, order.long())


_select_ids = partial(fi.topk, sorted=False, with_values=False)


def _check_rows(op: str, input: Tensor, tie_break: int, **per_row: Tensor | None) -> None:
    check_choice(op, "tie_break", tie_break, (0, 1, 2))
    check_dims(op, "input", input, 2, "[rows, max_len]")
    for name, tensor in per_row.items():
        if tensor is not None:
            check_choice(op, f"the dtype of {name}", tensor.dtype, (torch.int32, torch.int64))
            check_result(op, name, tensor, input.shape[:1], input.device)


def _window_ids(input: Tensor, k: int, lengths: Tensor, starts: Tensor | None, tie_break: int) -> Tensor:
    """Rising ids that count from each row's start, then -1."""
    if tie_break != TopKTieBreak.LARGE:
        return _select_ids(input, k, lengths=lengths, starts=starts)[1]
    ends = lengths if starts is None else starts + lengths
    _, from_end = _select_ids(input.flip(-1), k, lengths=lengths, starts=input.shape[1] - ends)
    places = (from_end >= 0).sum(1, keepdim=True) - 1 - torch.arange(k, device=input.device)
    return (lengths[:, None] - 1 - from_end.gather(1, places.clamp_min(0))).masked_fill(places < 0, -1).int()


def top_k_page_table_transform(
    input: Tensor,
    src_page_table: Tensor,
    lengths: Tensor,
    k: int,
    row_to_batch: Tensor | None = None,
    deterministic: bool = False,
    tie_break: int = TopKTieBreak.NONE,
    dsa_graph_safe: bool = False,
    row_starts: Tensor | None = None,
    page_table_row_starts: Tensor | None = None,
    *,
    page_size: int = 1,
    out: Tensor | None = None,
    out_raw_indices: Tensor | None = None,
) -> Tensor:
    """The int32 slots of each row's `k` largest values, padded with -1."""
    op = "top_k_page_table_transform"
    optional = {"row_to_batch": row_to_batch, "row_starts": row_starts}
    _check_rows(
        op, input, tie_break, lengths=lengths, **optional, page_table_row_starts=page_table_row_starts
    )
    check_dims(op, "src_page_table", src_page_table, 2, "[batch, max_pages]")
    if page_size < 1:
        raise ValueError(f"{op}: page_size is {page_size}, but must be at least 1")
    if page_table_row_starts is None:
        if page_size > 1 and row_starts is not None:
            raise ValueError(f"{op}: page_table_row_starts is required with page_size > 1 and row_starts")
        page_table_row_starts = row_starts
    for name, result in (("out", out), ("out_raw_indices", out_raw_indices)):
        if result is not None:
            check_choice(op, f"the dtype of {name}", result.dtype, (torch.int32,))
            check_result(op, name, result, (len(input), k), input.device)

    if page_table_row_starts is None and out_raw_indices is None and tie_break != TopKTieBreak.LARGE:
        return _select_ids(
            input,
            k,
            lengths=lengths,
            block_tables=src_page_table,
            page_size=page_size,
            requests=row_to_batch,
            ids=out,
        )[1]

    ids = _window_ids(input, k, lengths, row_starts, tie_break)
    requests = torch.arange(len(input), device=input.device) if row_to_batch is None else row_to_batch
    entries = ids // page_size + (0 if page_table_row_starts is None else page_table_row_starts[:, None])
    # Padding reads the table's first entry, whatever its row's request and start are.
    padding = ids < 0
    pages = src_page_table[requests[:, None].masked_fill(padding, 0), entries.masked_fill(padding, 0)]
    slots = (pages * page_size + ids % page_size).masked_fill(padding, -1).int()
    if out_raw_indices is not None:
        out_raw_indices.copy_(ids)
    return slots if out is None else out.copy_(slots)


def top_k_ragged_transform(
    input: Tensor,
    offsets: Tensor,
    lengths: Tensor,
    k: int,
    deterministic: bool = False,
    tie_break: int = TopKTieBreak.NONE,
    dsa_graph_safe: bool = False,
    row_starts: Tensor | None = None,
) -> Tensor:
    """The int32 indices of each row's `k` largest values plus its offset, padded with -1."""
    _check_rows(
        "top_k_ragged_transform", input, tie_break, offsets=offsets, lengths=lengths, row_starts=row_starts
    )
    ids = _window_ids(input, k, lengths, row_starts, tie_break)
    return ids.addcmul_(ids >= 0, offsets[:, None])
