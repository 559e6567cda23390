"""The all-reduce kernels, with ranks as streams of one GPU, which really run at the same time.

Every wait in a kernel has a time-out, so a fault here is a failure and never a hang.
"""

import ctypes
import itertools
import random
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from buffers import LAYOUTS, POISON
from exchanges import ALIASES, FORMS, Exchange, assert_same_bits, forms_for, probe, special_parts
from gpu_kernels import late_copy

import torch_fi_ops as fi
from benchmarks.stream_ranks import StreamRanks
from torch_fi_ops.comm.context import SENTINEL, Shape

pytestmark = pytest.mark.cuda

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
every_algorithm = pytest.mark.parametrize("oneshot", [True, False], ids=["one-shot", "two-shot"])


@contextmanager
def streams(count, max_tokens, hidden, dtype=BF16, multiprocessors=1, timeout=3):
    """By default the grids are so small that a block has several rows to take."""
    shape = Shape(count, max_tokens, hidden, dtype)
    with StreamRanks(shape, multiprocessors=multiprocessors, timeout=timeout) as ranks:
        yield ranks
        guards = [guard for x in ranks.buffers for guard in (x[: ranks.GUARD], x[-ranks.GUARD :])]
        assert (torch.cat(guards) == SENTINEL).all(), "bytes around a rank's buffer were written"


def run_and_check(ranks, exchange, algorithms=(True, False), layouts=("dense",), aliases="apart"):
    sides = [exchange.side(comm.rank, layouts[comm.rank % len(layouts)], aliases) for comm in ranks.comms]
    for oneshot in algorithms:

        def step(comm, oneshot=oneshot):
            sides[comm.rank].call(comm, oneshot)

        ranks.rehearse(step)
        for side in sides:
            side.reset()
        ranks.run(step)
        for side in sides:
            side.check(f"with oneshot={oneshot},")
        ranks.check()


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("hidden", [192, 7680])
def test_every_form_is_the_sum_and_then_the_norm(hidden, dtype):
    with streams(3, 9, hidden, dtype) as ranks:
        for form, aliases in zip(FORMS, itertools.cycle(ALIASES)):
            run_and_check(ranks, Exchange.draw(3, (9, hidden), dtype, form, "cuda"), aliases=aliases)


@pytest.mark.parametrize("count", range(2, 9))
def test_every_number_of_ranks(count):
    for hidden, dtype in (1024, BF16), (5120, F16), (264, F32):
        with streams(count, 5, hidden, dtype) as ranks:
            run_and_check(ranks, Exchange.draw(count, (5, hidden), dtype, "norm", "cuda"))


@pytest.mark.parametrize("hidden", [8, 24, 72, 512, 520, 2880, 4096, 4104, 16384, 16392, 32768])
def test_hidden_sizes(hidden):
    tokens = 1100 if hidden < 100 else 35 if hidden < 1000 else 5
    with streams(3, tokens, hidden) as ranks:
        for form in "sum", "gemma", forms_for(hidden)[-1]:
            run_and_check(ranks, Exchange.draw(3, (tokens, hidden), BF16, form, "cuda"), aliases="in place")


@pytest.mark.sanitize
@every_algorithm
@pytest.mark.parametrize(
    ("count", "tokens", "hidden", "dtype"),
    [(2, 70, 192, BF16), (3, 9, 2880, F16), (8, 5, 7680, BF16), (4, 3, 16392, BF16), (5, 5, 264, F32)],
    ids=str,
)
def test_the_last_rank_to_start_waits_for_nothing(count, tokens, hidden, dtype, oneshot):
    """A sanitizer may run one kernel at a time, so here all that the others would send has already come.

    It is all ones. So is the sum, which in two-shot the rank is sent as well.
    """
    with streams(count, tokens, hidden, dtype) as ranks:
        for form, comm in zip(forms_for(hidden), itertools.cycle(ranks.comms)):
            ranks.buffers[comm.rank][ranks.GUARD : -ranks.GUARD].view(dtype).fill_(1)
            parts = torch.ones(count, tokens, hidden, dtype=dtype)
            parts[comm.rank] = 2 - count
            side = Exchange(parts, form, "cuda").side(comm.rank)
            side.call(comm, oneshot)
            side.check()
        ranks.check()


@pytest.mark.parametrize("aliases", ALIASES)
def test_ranks_may_differ_in_strides_and_alignment(aliases):
    with streams(4, 12, 2880) as ranks:
        for form in "sum", "norm", "group fp8":
            exchange = Exchange.draw(4, (12, 2880), BF16, form, "cuda")
            run_and_check(ranks, exchange, layouts=LAYOUTS, aliases=aliases)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_the_sum_is_in_fp32_and_in_rank_order(dtype):
    # fp32 loses a small term beside 2^24 and bf16 beside 2^8, so any other order or precision shows.
    values = torch.tensor([2.0**24, -(2.0**24), 2.0**8, 1, 3])
    parts = values[torch.randint(5, (8, 3, 1024), generator=torch.Generator().manual_seed(0))].to(dtype)
    with streams(8, 3, 1024, dtype) as ranks:
        run_and_check(ranks, Exchange(parts, "sum", "cuda"))


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
def test_data_that_looks_like_the_sentinel(dtype):
    parts = special_parts(3, dtype)
    with streams(3, parts.shape[1], 256, dtype, multiprocessors=8) as ranks:
        run_and_check(ranks, Exchange(parts, "sum", "cuda"))


@pytest.mark.parametrize("tokens", [1, 3])
def test_fewer_tokens_than_ranks(tokens):
    with streams(4, 128, 4096, multiprocessors=8) as ranks:
        run_and_check(ranks, probe(4, tokens, 4096, "cuda"))


@pytest.mark.parametrize("hidden", [64, 2880, 7168])
def test_rows_that_do_not_fill_whole_warps(hidden):
    with streams(2, 7, hidden) as ranks:
        run_and_check(ranks, probe(2, 7, hidden, "cuda"))


def test_no_tokens_launch_nothing():
    with streams(2, 4, 192) as ranks:
        for form in FORMS:
            side = Exchange.draw(2, (0, 192), BF16, form, "cuda").side(0)
            side.check_returned(side.call(ranks.comms[0], allocate=True))
            assert not ranks.comms[0]._state.any(), f"{form} launched a kernel, since each changes the state"
        run_and_check(ranks, probe(2, 4, 192, "cuda"), algorithms=[True])
        assert ranks.comms[0]._state.any()


def run_probe_on_the_gpu(ranks, tokens, oneshot):
    """Like `probe`, in place, with values that differ from row to row."""
    count, hidden = len(ranks.comms), ranks.comms[0].hidden
    signs = torch.randint(2, (tokens, 1), device="cuda").mul(2).sub(1).to(BF16)
    xs, residuals = ([signs.new_empty(tokens, hidden) for _ in range(count)] for _ in range(2))
    weight, rows = signs.new_ones(hidden), signs.new_ones(count, hidden)

    def step(comm):
        x, residual = xs[comm.rank], residuals[comm.rank]
        comm.allreduce_add_rmsnorm(x, residual, weight, oneshot=oneshot, out=x, new_residual=residual)

    def small_step(comm):
        comm.allreduce(rows[comm.rank], out=rows[comm.rank])

    ranks.rehearse(small_step, step)
    for rank in range(count):
        xs[rank].copy_(signs * (rank + 1))
        residuals[rank].copy_(signs)
    # A small call moves the large one to the second Lamport buffer, whose offsets are the larger.
    ranks.run(small_step, step)
    ranks.check()
    for rank in range(count):
        for result, value in (xs[rank], 1), (residuals[rank], 1 + count * (count + 1) // 2):
            extremes = torch.stack(result.aminmax(dim=1), dim=1)
            assert_same_bits(extremes, (signs * value).expand(-1, 2), f"rank {rank}, oneshot={oneshot}:")


def test_a_message_past_2_gib():
    with streams(2, 262145, 4096, multiprocessors=48, timeout=10) as ranks:
        for tokens, oneshot in itertools.product([128, 262145], [True, False]):
            run_probe_on_the_gpu(ranks, tokens, oneshot)
    torch.cuda.empty_cache()


def test_a_one_shot_message_that_does_not_fit_goes_two_shot():
    # One-shot would need 56 MiB, which is more than both Lamport buffers together.
    with streams(8, 1024, 4096, multiprocessors=8) as ranks:
        run_probe_on_the_gpu(ranks, 1024, oneshot=True)


def test_grids_that_fill_the_gpu():
    with streams(4, 1024, 4096, multiprocessors=None) as ranks:
        for oneshot in False, None:
            run_probe_on_the_gpu(ranks, 1024, oneshot)


class Rounds:
    """Calls that follow each other with nothing between them. Each has its own rows of long tensors."""

    COUNT, HIDDEN = 125, 1024  # An odd count, so that a call uses the other Lamport buffer in the next lap.

    def __init__(self, ranks):
        rng = random.Random(0)
        sizes = list(itertools.islice(itertools.cycle([128, 1, 1, 1, 128, 3]), self.COUNT))
        self.ends = list(itertools.accumulate(sizes))
        self.parts = torch.zeros(ranks, self.ends[-1], self.HIDDEN, dtype=BF16, device="cuda")
        self.sums, self.norms = torch.empty_like(self.parts), torch.empty_like(self.parts)
        self.residual, self.weight = torch.zeros_like(self.parts[0]), self.parts.new_ones(self.HIDDEN)
        self.plans = [(rng.choice([True, False, None]), rng.random() < 0.7) for _ in sizes]
        fused = torch.tensor([fused for _, fused in self.plans]).repeat_interleave(torch.tensor(sizes))
        self.fused = fused[:, None].cuda()
        self.steps = []
        for end, size, plan in zip(self.ends, sizes, self.plans, strict=True):
            rows = slice(end - size, end)
            tensors = [x[:, rows].unbind() for x in (self.parts, self.sums, self.norms)]
            delay = rng.choice([0, 0, 0, 2_000, 20_000, 100_000]) if self.steps else 4_000_000
            self.steps.append(partial(self.step, *tensors, self.residual[rows], *plan, delay))

    def step(self, parts, sums, norms, residual, oneshot, fused, delay, comm):
        rank = comm.rank
        if rank == 1 and delay:
            torch.cuda._sleep(delay)
        if fused:
            results = {"out": norms[rank], "new_residual": sums[rank]}
            comm.allreduce_add_rmsnorm(parts[rank], residual, self.weight, oneshot=oneshot, **results)
        else:
            comm.allreduce(parts[rank], oneshot=oneshot, out=sums[rank])

    def redraw(self):
        self.parts.random_(-30, 30)
        self.sums.fill_(torch.nan)
        self.norms.fill_(torch.nan)

    def check(self, lap):
        total = self.parts.sum(0)
        norm = fi.add_rmsnorm(total, self.residual, self.weight)[0]
        wrong = ((self.sums != total) | ((self.norms != norm) & self.fused)).any(-1)
        if wrong.any():
            row, rank = wrong.T.nonzero()[0].tolist()
            call = sum(end <= row for end in self.ends)
            sums = self.sums[rank, row]
            pytest.fail(
                f"lap {lap}: {wrong.sum(1).tolist()} rows are wrong, first row {row} of rank {rank}, in call "
                f"{call} with (oneshot, fused) {self.plans[call]}; it has "
                f"{sums.isnan().sum()} NaNs in {(sums != total[row]).sum()} wrong sums"
            )


@pytest.mark.parametrize(
    ("count", "mode", "calls"),
    [
        *itertools.product([2, 4, 8], ["eager", "replayed"], [10_000]),
        pytest.param(3, "replayed", 100_000, marks=pytest.mark.stress),
    ],
)
def test_many_rounds_of_changing_sizes_and_values_with_a_slow_rank(count, mode, calls):
    rounds = Rounds(count)
    with streams(count, 128, Rounds.HIDDEN, multiprocessors=4) as ranks:
        ranks.rehearse(*rounds.steps)
        steps = rounds.steps if mode == "eager" else [ranks.capture(rounds.steps)]
        for lap in range(calls // Rounds.COUNT):
            rounds.redraw()
            ranks.run(*steps)
            rounds.check(lap)
        ranks.check()
        assert all((buffer == SENTINEL).all() for buffer in ranks.buffers), (
            "a Lamport buffer was not left empty"
        )


@every_algorithm
def test_nothing_is_read_or_written_before_the_producer_ends(oneshot):
    """Each of rank 0's tensors in turn is wrong until a producer that signalled early restores it."""
    with streams(2, 5, 192) as ranks:
        exchange = Exchange.draw(2, (5, 192), BF16, "static fp8", "cuda")
        sides = [exchange.side(rank) for rank in range(2)]

        def step(target, right, comm):
            if comm.rank == 0:
                late_copy(target, right)
            sides[comm.rank].call(comm, oneshot)

        targets = {name: buffer.bytes for name, buffer in sides[0].buffers.items()}
        ranks.rehearse(partial(step, targets["x"], targets["x"].clone()))
        for name, target in (targets | {"state": ranks.comms[0]._state}).items():
            for side in sides:
                side.reset()
            right = target.clone()
            target.view(torch.uint8).fill_(POISON)
            ranks.run(partial(step, target, right))
            for side in sides:
                side.check(f"with {name} produced late,")


@pytest.mark.parametrize("form", ["sum", "norm", "group fp8"])
def test_a_call_is_one_launch_and_allocates_nothing(form):
    with streams(2, 5, 192) as ranks:
        side = Exchange.draw(2, (5, 192), BF16, form, "cuda").side(0)
        graph = torch.cuda.CUDAGraph(keep_graph=True)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            try:
                before = torch.cuda.memory_stats()["allocation.all.allocated"]
                side.call(ranks.comms[0])
                allocations = torch.cuda.memory_stats()["allocation.all.allocated"] - before
            finally:
                graph.capture_end()
        nodes = ctypes.c_size_t()
        count_nodes = ctypes.CDLL("libcuda.so.1").cuGraphGetNodes
        status = count_nodes(ctypes.c_void_p(graph.raw_cuda_graph()), None, ctypes.byref(nodes))
        assert (status, nodes.value, allocations) == (0, 1, 0)


@every_algorithm
@pytest.mark.parametrize("form", ["sum", "norm", "row fp8"])
def test_a_missing_rank_gives_nan_and_then_errors(form, oneshot):
    with streams(3, 40, 1024, timeout=0.05) as ranks:
        exchange = Exchange.draw(3, (40, 1024), BF16, form, "cuda")
        sides = [exchange.side(rank, aliases="in place") for rank in range(3)]

        def step(comm):
            if comm.rank != 1:
                sides[comm.rank].call(comm, oneshot)

        ranks.rehearse(step)
        replay = ranks.capture([lambda comm: sides[comm.rank].call(comm, oneshot)])
        # A replay makes no check on the host, so the second run shows that the kernels remember too.
        for steps in step, replay:
            for side in sides:
                side.reset()
            ranks.run(steps)
            for side, name in itertools.product(sides[::2], exchange.expected.keys() - {"scales"}):
                assert side.buffers[name].read()[0].float().isnan().all(), f"{side.label} {name}"
        for comm in ranks.comms[::2]:
            for later in comm.check, partial(sides[comm.rank].call, comm):
                with pytest.raises(RuntimeError, match=rf"rank {comm.rank} timed out after waiting 0\.05 s"):
                    later()
