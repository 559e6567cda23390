"""FlashInfer's top-k transforms, against a loop over the rows."""

import pytest
import torch

from torch_fi_ops import flashinfer
from torch_fi_ops.flashinfer import TopKTieBreak

K, COLUMNS = 300, 2000
every_tie_break = pytest.mark.parametrize("tie_break", TopKTieBreak, ids=lambda x: x.name)


def ints(values, device):
    return torch.as_tensor(values, dtype=torch.int32, device=device)


def make_rows(device, windows, ties=True):
    x = torch.randn(6, COLUMNS, generator=torch.Generator().manual_seed(0))
    starts = ints([7, 0, 33, 1, 500, 0], device) if windows else None
    return ((4 * x).round() if ties else x).to(device), ints([0, 5, K, K + 1, 1500, COLUMNS], device), starts


def make_table(requests, device):
    return ints(torch.randperm(requests * COLUMNS, generator=torch.Generator().manual_seed(1)), device).view(
        requests, -1
    )


def expected_ids(x, lengths, starts, tie_break):
    sign, rows = -1 if tie_break == TopKTieBreak.LARGE else 1, []
    for row, length, start in zip(x.tolist(), lengths.tolist(), or_zeros(starts), strict=True):
        ranked = sorted((-row[start + i], sign * i, i) for i in range(length))
        rows.append(sorted(i for _, _, i in ranked[:K]))
    return rows


def or_zeros(per_row):
    return [0] * 6 if per_row is None else per_row.tolist()


def padded(rows):
    return [row + [-1] * (K - len(row)) for row in rows]


@every_tie_break
@pytest.mark.parametrize("windows", [False, True])
def test_ragged_transform(windows, tie_break, device):
    x, lengths, starts = make_rows(device, windows)
    offsets = [0, 10, 2**30, 3, 40, 50]
    out = flashinfer.top_k_ragged_transform(
        x, ints(offsets, device), lengths, K, tie_break=tie_break, row_starts=starts
    )
    rows = zip(expected_ids(x, lengths, starts, tie_break), offsets, strict=True)
    assert (out.dtype, out.tolist()) == (
        torch.int32,
        padded([[i + offset for i in row] for row, offset in rows]),
    )


@every_tie_break
@pytest.mark.parametrize("variant", ["plain", "pages", "raw indices", "one start", "two starts"])
def test_page_table_transform(variant, tie_break, device):
    x, lengths, starts = make_rows(device, variant.endswith(("start", "starts")))
    size = 1 if variant in ("plain", "one start") else 16
    requests = None if variant == "plain" else ints([1, 0, 0, 1, 1, 0], device)
    table = make_table(6 if requests is None else 2, device)
    table_starts = ints([0, 9, 4, 2, 100, 3], device) if variant == "two starts" else None
    out, raw = torch.full((2, 6, K), -2, dtype=torch.int32, device=device)
    options = {"row_starts": starts, "page_table_row_starts": table_starts, "page_size": size}
    options |= {"pages": {"out": out}, "raw indices": {"out": out, "out_raw_indices": raw}}.get(variant, {})
    result = flashinfer.top_k_page_table_transform(
        x, table, lengths, K, requests, False, tie_break, **options
    )

    ids = expected_ids(x, lengths, starts, tie_break)
    pages = (table if requests is None else table[requests]).tolist()
    rows = zip(ids, pages, or_zeros(starts if table_starts is None else table_starts), strict=True)
    slots = [[own[first + i // size] * size + i % size for i in row] for row, own, first in rows]
    assert (result.dtype, result.tolist()) == (torch.int32, padded(slots))
    assert result is options.get("out", result)
    assert variant != "raw indices" or raw.tolist() == padded(ids)


def test_k_may_exceed_the_columns(device):
    x, lengths = torch.zeros(1, 2, device=device), ints([2], device)
    assert flashinfer.top_k_ragged_transform(x, lengths, lengths, 3).tolist() == [[2, 3, -1]]
    assert flashinfer.top_k_page_table_transform(x, ints([[8, 5]], device), lengths, 3).tolist() == [
        [8, 5, -1]
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tie_break": 3}, "tie_break is 3"),
        ({"page_size": 0}, "page_size is 0"),
        ({"page_size": 4, "row_starts": ints([0] * 6, "cpu")}, "page_table_row_starts is required"),
        ({"row_to_batch": ints([0], "cpu")}, "row_to_batch has shape"),
        ({"page_table_row_starts": torch.zeros(6)}, "the dtype of page_table_row_starts"),
        ({"out_raw_indices": ints([[0] * K], "cpu")}, "out_raw_indices has shape"),
        ({"out": torch.zeros(6, K, dtype=torch.int64)}, "the dtype of out"),
    ],
)
def test_bad_arguments(options, message):
    x, lengths, _ = make_rows("cpu", False)
    with pytest.raises(ValueError, match=f"top_k_page_table_transform: {message}"):
        flashinfer.top_k_page_table_transform(x, make_table(6, "cpu"), lengths, K, **options)
