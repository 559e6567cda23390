"""topk: short and long rows of every pattern, lengths, ties, and calls that overlap in time."""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from calls import Call
from cases import TOPK
from cases.case import FLOATS
from cases.topk import PATTERNS

import torch_fi_ops as fi
from torch_fi_ops import reference

every_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)

# (rows, columns, k). A GPU gives a warp to each row of the first list. The second takes it through every
# size of chunk, block and cluster.
SHORT = [(9, 1, 1), (9, 5, 32), (300, 64, 8), (9, 65, 32), (9, 256, 3), (9, 500, 17), (9, 1024, 32)]
LONG = [(9, 1, 33), (9, 33, 33), (9, 1025, 1), (300, 2049, 50), (9, 4096, 4096), (9, 5000, 4000)]
LONG += [(9, 9000, 128), (9, 32768, 2048), (34, 20001, 7), (17, 40001, 50), (3, 131072, 50)]
LONG += [(3, 151936, 1024), (1, 2**20, 1), (1, 2**20, 4096)]


class QuickCall(Call):
    """Sorting is slow, so a GPU is held to the CPU kernel, which the same test holds to the reference."""

    def __init__(self, values, device, **keywords):
        self.expected = reference.topk if device == "cpu" else fi.topk
        super().__init__(TOPK, values, device, **keywords)

    def _reference(self, values):
        return dict(zip(TOPK.results, self.expected(**values), strict=True))


def check_shape(rows, columns, k, dtype, device):
    for seed, (lengths, layout) in enumerate([(None, "dense"), (torch.int32, "odd")]):
        patterns = list(PATTERNS)[seed:]
        values = TOPK.make(
            batch=rows, columns=columns, k=k, dtype=dtype, patterns=patterns, lengths=lengths, seed=seed
        )
        if lengths and rows < 9:
            values["lengths"][0] = columns - 1
        for best_first in (True, False) if rows * columns < 2**18 else (bool(seed),):
            QuickCall(values | {"sorted": best_first}, device, layout=layout).run().check()


@pytest.mark.sanitize
@every_dtype
@pytest.mark.parametrize(("rows", "columns", "k"), SHORT)
def test_short_rows(rows, columns, k, dtype, device):
    check_shape(rows, columns, k, dtype, device)


@every_dtype
@pytest.mark.parametrize(("rows", "columns", "k"), LONG)
def test_long_rows(rows, columns, k, dtype, device):
    check_shape(rows, columns, k, dtype, device)


# Rows whose k-th value a histogram over a sample's range does not find, so that a GPU counts several times.
UNEVEN = {
    "heavy tails": lambda noise: (8 * noise).exp(),
    "a few values": torch.round,
    "mostly 0": lambda noise: (noise - 2).relu(),
    "subnormal": lambda noise: noise * 1e-41,
    "overflowing": lambda noise: noise * 2e38,
    "NaN and inf": lambda noise: noise.masked_fill(noise > 0, math.inf).masked_fill(noise > 2.5, math.nan),
    "a finite mask": lambda noise: noise.masked_fill(noise < 0, -3e38),
    "neighbours under outliers": lambda noise: torch.where(noise < 2.8, 1 + noise * 1e-7, 1e30),
}


# On an H100: a block to a row, blocks that each take the whole row, clusters of 4 and 8, and rows of more
# tiles than a block has warps, or than its shared memory holds.
@pytest.mark.parametrize(
    ("copies", "columns", "k"),
    [
        (70, 2300, 2048),
        pytest.param(1, 8000, 2048, marks=pytest.mark.sanitize),
        pytest.param(1, 12000, 512, marks=pytest.mark.sanitize),
        (1, 70001, 4096),
        (17, 20000, 2048),
        (17, 70001, 2048),
    ],
)
def test_unsorted_rows_with_uneven_values(copies, columns, k, device):
    noise = torch.randn(columns, generator=torch.Generator().manual_seed(0))
    x = torch.stack([pattern(noise) for pattern in UNEVEN.values()]).repeat(
        1 if device == "cpu" else copies, 1
    )
    QuickCall({"x": x, "k": k, "sorted": False}, device, layout="odd").run().check()


@pytest.mark.parametrize("with_values", [True, False])
@pytest.mark.parametrize("rows", [1, 10])
def test_short_rows_in_a_wide_buffer(rows, with_values, device):
    """The launch is sized for the width. The lengths decide how many of its blocks and warps take part."""
    values = TOPK.make(batch=rows, columns=163840, k=2048, block_tables=torch.int32, page_size=64)
    values |= {"sorted": False, "with_values": with_values}
    for lengths in torch.tensor([0, 1, 2048, 2049, 3000, 8192, 8193, 17000, 70000, 163840]).split(rows):
        QuickCall(values | {"lengths": lengths}, device).run().check()


@every_dtype
def test_every_pattern_in_a_vocabulary(dtype, device):
    values = TOPK.make(batch=len(PATTERNS), columns=131072, k=50, dtype=dtype, patterns=list(PATTERNS))
    QuickCall(values, device, layout="odd").run().check()


@pytest.mark.sanitize
@every_dtype
@pytest.mark.parametrize(("columns", "k"), [(61, 8), (1201, 40), (2049, 1023)])
def test_every_start_and_the_lengths_around_k(columns, k, dtype, device):
    """Dense rows of an odd size start at each place in a vector of 16 bytes."""
    values = TOPK.make(batch=8 * 9, columns=columns, k=k, dtype=dtype, sorted=k < 100)
    lengths = torch.tensor([0, 1, 2, k - 1, k, k + 1, k + 9, columns - 1, columns]).repeat(8)
    values["x"].masked_fill_(torch.arange(columns) >= lengths[:, None], math.nan)
    Call(TOPK, values | {"lengths": lengths}, device).run().check()


@pytest.mark.parametrize("pattern", PATTERNS)
def test_values_are_those_of_torch_topk(pattern):
    x = TOPK.make(patterns=[pattern])["x"]
    torch.testing.assert_close(fi.topk(x, 40)[0], x.topk(40).values, rtol=0, atol=0, equal_nan=True)


def test_a_short_row_is_padded_after_its_own_minus_infinity(device):
    x = torch.tensor([-math.inf, 1, 2], device=device)
    assert [t.tolist() for t in fi.topk(x, 4)] == [[2, 1, -math.inf, -math.inf], [2, 1, 0, -1]]
    assert fi.topk(x, 4, sorted=False)[1].tolist() == [0, 1, 2, -1]


@pytest.mark.sanitize
@pytest.mark.parametrize("k", [8, 40])
@pytest.mark.parametrize("length", [-1, 101, 2**32 + 5])
def test_bad_length(length, k, device):
    values = TOPK.make(columns=100, k=k) | {"lengths": torch.tensor([100, 0, 50])}
    call = Call(TOPK, values, device)
    call.buffers["lengths"].load(torch.tensor([100, length, 50]))
    if device == "cpu":
        with pytest.raises(ValueError, match=rf"topk: lengths\[1\] is {length}, .* 100 columns"):
            call.run()
        call.check_nothing_written("with a bad length")
    else:
        call.plain["values"][1] = math.nan
        call.run().check()


def test_ids_count_from_a_row_s_start_and_need_no_values(device):
    x = torch.tensor([[9.0, 1, 3, 2], [9, 9, 9, 4]], device=device)
    ids = torch.empty(2, 2, dtype=torch.int32, device=device)
    values, _ = fi.topk(x, 2, starts=torch.tensor([1, 3], device=device), with_values=False, ids=ids)
    assert (values.shape, ids.tolist()) == ((2, 0), [[1, 2], [0, -1]])


def test_ids_come_back_as_slots(device):
    x = torch.tensor([[5.0, 0, 0, 7, 6], [1, 2, 9, 9, 9], [9, 9, 9, 9, 9]], device=device)
    tables, lengths, requests = (
        torch.tensor(t, device=device) for t in ([[4, -1, -1], [8, 3, 1]], [5, 2, 0], [1, 0, -1])
    )
    _, slots = fi.topk(x, 3, lengths=lengths, block_tables=tables, page_size=2, requests=requests)
    assert slots.tolist() == [[7, 2, 16], [9, 8, -1], [-1, -1, -1]]


@pytest.mark.sanitize
@pytest.mark.parametrize(("columns", "k"), [(100, 8), (100, 40), (2052, 2048), (9000, 2048)])
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("starts", -1, r"starts\[1\] is -1, but must be from 0"),
        ("starts", 5, r"lengths\[1\] is .* after that row's start"),
        ("requests", -1, r"requests\[1\] is -1, but block_tables has 3 rows"),
        ("requests", 2**32, r"requests\[1\] is 4294967296"),
        ("block_tables", -1, r"block_tables\[1, 0\] is -1, but must be from 0 to 536870911"),
        ("block_tables", 2**29, r"block_tables\[1, 0\] is 536870912"),
        ("lengths", None, r"row 1 has \d+ values, but block_tables has pages for"),
    ],
)
def test_bad_starts_and_paging(name, value, message, columns, k, device):
    values = TOPK.make(columns=columns, k=k, block_tables=torch.int64, page_size=4, sorted=k < 100)
    values["block_tables"] = values["block_tables"][:, :-1].clone()
    values |= {
        "lengths": torch.full((3,), columns - 4),
        "requests": torch.arange(3),
        "starts": torch.arange(3),
    }
    call = Call(TOPK, values, device)
    call.buffers[name].load(values[name].index_fill(0, torch.tensor(1), value or columns - 3))
    if device == "cpu":
        with pytest.raises(ValueError, match=message):
            call.run()
        call.check_nothing_written("with bad data")
    else:
        call.plain["values"][1], call.plain["ids"][1] = math.nan, -1
        call.run().check()


def test_leading_dimensions(device):
    x, k, lengths = TOPK.make(batch=6, lengths=torch.int64).values()
    x, lengths = x.view(2, 1, 3, -1), lengths.view(2, 1, 3)
    results = fi.topk(x.to(device), k, lengths=lengths.to(device))
    assert all(map(torch.equal, (t.cpu() for t in results), reference.topk(x, k, lengths=lengths)))


@pytest.mark.parametrize("k", [2, 33])
def test_70000_rows(k, device):
    x = torch.randn(70_000, 8, generator=torch.Generator().manual_seed(0)).half()
    QuickCall({"x": x, "k": k}, device).run().check()


@pytest.mark.parametrize("columns", [64, 2000])
def test_rows_2_to_the_32_elements_apart(columns, device):
    x = torch.empty(2**32 + columns, dtype=torch.float16, device=device).as_strided((2, columns), (2**32, 1))
    for row, best in zip(x, (3, 5), strict=True):
        row.fill_(0)[best] = 1
    assert fi.topk(x, 1)[1].tolist() == [[3], [5]]
    assert fi.topk_softmax(x[:, :64], 1)[1].tolist() == [[3], [5]]
    del x, row
    torch.cuda.empty_cache()


@pytest.mark.parametrize("best_first", [True, False])
def test_ties_go_to_the_lowest_ids_on_every_run(best_first, device):
    x = torch.zeros(4, 131072, device=device)
    ids = torch.stack([fi.topk(x, 50, sorted=best_first)[1] for _ in range(100)])
    assert (ids.cpu() == torch.arange(50)).all()


def test_threads_and_streams_share_nothing(device):
    columns, rounds = 131072, 1000

    def run(x):
        with torch.cuda.stream(torch.cuda.Stream()) if x.is_cuda else nullcontext():
            if x.is_cuda:
                torch.cuda._sleep(40_000_000)  # Cycles. Calls queue up behind it, and then run side by side.
            return torch.stack([fi.topk(x, 50)[1] for _ in range(rounds)]).cpu()

    rising = torch.arange(float(columns))[None]
    with ThreadPoolExecutor(2) as pool:
        last, first = pool.map(run, [rising.to(device), (-rising).to(device)])
    assert (last == columns - 1 - torch.arange(50)).all()
    assert (first == torch.arange(50)).all()
