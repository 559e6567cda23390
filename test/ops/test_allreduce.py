"""`Communicator` among four processes: over Gloo on the CPU, and over peer memory on one GPU.

A test hands a function to every rank. Processes take turns on a GPU, so each exchange there costs
milliseconds; test_allreduce_streams.py has the many rounds and the sweeps of the kernels.
"""

import ctypes
import os
import re
import time
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checkout import ROOT
from exchanges import ALIASES, FORMS, Exchange, assert_same_bits, probe, special_parts
from rank_processes import RANKS, own_pair, torchrun

import torch_fi_ops as fi
from torch_fi_ops.comm import rendezvous
from torch_fi_ops.tuning.clock import capture

BF16 = torch.bfloat16
BACKENDS = {"cpu": "gloo", "cuda": "peer_memory"}


on_gpu_only = pytest.mark.parametrize("ranks", [pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)


def communicator(device, max_tokens=128, hidden=192, dtype=BF16, group=None, **options):
    comm = fi.Communicator(max_tokens, hidden, dtype, device, group, **options)
    assert comm.backend == BACKENDS[device], comm.backend
    return comm


def run_and_check(comm, exchange, oneshot=None, **options):
    side = exchange.side(comm.rank, **options)
    returned = side.call(comm, oneshot)
    side.check(f"with oneshot={oneshot},")
    assert all(x is side.buffers[name].tensor for name, x in zip(exchange.expected, returned, strict=True))


def every_form(device, dtype):
    with communicator(device, dtype=dtype) as comm:
        assert (comm.rank, comm.world_size) == (dist.get_rank(), RANKS)
        for i, form in enumerate(FORMS):
            exchange = Exchange.draw(RANKS, (5, 192), dtype, form, device, seed=i)
            run_and_check(comm, exchange, i % 2 == 0, layout="mixed", aliases=list(ALIASES)[i % 3])
            side = exchange.side(comm.rank)
            side.check_returned(side.call(comm, allocate=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_every_form_is_the_sum_and_then_the_norm(ranks, dtype):
    ranks.run(every_form, dtype)


def shapes(device):
    with communicator(device, max_tokens=6) as comm:
        for shape in (0, 192), (192,), (2, 3, 192), (7, 192), (6, 192), (300, 192):
            for form in "sum", "row fp8":
                run_and_check(comm, Exchange.draw(RANKS, shape, BF16, form, device), aliases="in place")


def test_any_number_of_tokens_from_none_to_past_max_tokens(ranks):
    ranks.run(shapes)


def without_peer_memory(device):
    alone = dist.new_subgroups(1)[0]
    for max_tokens, hidden, group in (4, 50, None), (0, 64, None), (4, 64, alone):
        with fi.Communicator(max_tokens, hidden, BF16, device, group) as comm:
            assert comm.backend == "gloo", comm.backend
            run_and_check(comm, Exchange.draw(comm.world_size, (3, hidden), BF16, "norm", device))


def test_what_the_kernels_do_not_take_runs_on_the_group(ranks):
    ranks.run(without_peer_memory)


def special_values(device):
    exchange = Exchange(special_parts(2, BF16), "sum", device)
    with communicator(device, exchange.parts.shape[1], 256, group=own_pair()) as comm:
        for oneshot in True, False:
            run_and_check(comm, exchange, oneshot)


def test_data_that_looks_like_the_sentinel(ranks):
    ranks.run(special_values)


def changing_rounds(device):
    with communicator(device) as comm:
        for i, tokens in enumerate([128, 1, 1, 1, 128, 3] * 2):
            if comm.rank == 2:
                time.sleep(0.02)
            run_and_check(comm, Exchange.draw(RANKS, (tokens, 192), BF16, "norm", device, seed=i), i % 5 < 2)


def test_changing_sizes_and_algorithms_with_a_slow_rank(ranks):
    ranks.run(changing_rounds)


def few_tokens(device):
    with communicator(device, hidden=4096) as comm:
        for tokens in 1, 3:
            run_and_check(comm, probe(RANKS, tokens, 4096, device), oneshot=False)


def test_fewer_tokens_than_ranks(ranks):
    ranks.run(few_tokens)


def part_warps(device):
    pair = own_pair()
    for hidden in 64, 2880, 7168:
        with communicator(device, 3, hidden, group=pair) as comm:
            for oneshot in True, False:
                run_and_check(comm, probe(2, 3, hidden, device), oneshot)


def test_rows_that_do_not_fill_whole_warps(ranks):
    ranks.run(part_warps)


def pairs_take_turns(device):
    pair = own_pair()
    for turn in 0, 1:
        if dist.get_rank() // 2 == turn:
            with communicator(device, group=pair) as comm:
                assert (comm.rank, comm.world_size) == (dist.get_rank() % 2, 2)
                run_and_check(comm, probe(2, 3, 192, device))
        dist.barrier()  # The other pair is here all the while.
        if turn == 0 and device == "cuda":
            with pytest.warns(UserWarning, match="different numbers of communicators"):
                comm = fi.Communicator(4, 192, BF16, device)
            assert comm.backend == "gloo", comm.backend
            run_and_check(comm, probe(RANKS, 3, 192, device))


def test_a_subgroup_does_not_wait_for_outsiders(ranks):
    ranks.run(pairs_take_turns)


def two_at_once(device):
    with communicator(device) as whole, communicator(device, group=own_pair()) as pair:
        for comm in whole, pair, pair, whole:
            run_and_check(comm, probe(comm.world_size, 2, 192, device))


def test_two_communicators_do_not_disturb_each_other(ranks):
    ranks.run(two_at_once)


def set_up_error(device, changes, on_ranks, environment=None):
    arguments = {"max_tokens": 8, "hidden": 64, "dtype": BF16, "device": device}
    odd = dist.get_rank() in on_ranks
    with mock.patch.dict(os.environ, (odd and environment) or {}), pytest.raises(ValueError) as error:
        fi.Communicator(**arguments | (changes if odd else {}))
    return str(error.value)


@pytest.mark.parametrize(
    ("changes", "environment", "message"),
    [
        ({"max_tokens": 9}, None, "max_tokens is 8 on rank 0 and 9"),
        ({"hidden": -1}, None, "hidden is 64 on rank 0 and -1"),
        ({"dtype": torch.half}, None, "dtype is torch.bfloat16 on rank 0 and torch.float16"),
        ({"device": "meta"}, None, "device is {} on rank 0 and meta"),
        ({"timeout": 5}, None, "timeout is 60.0 on rank 0 and 5.0"),
        ({}, {"FI_RMSNORM_NUM_WARPS": "4"}, "FI_RMSNORM_NUM_WARPS is unset on rank 0 and 4"),
        ({"backend": "distributed"}, None, "backend is 'auto' on rank 0 and 'distributed'"),
        ({}, {"FI_ALLREDUCE_BACKEND": "distributed"}, "backend is 'auto' on rank 0 and 'distributed'"),
    ],
    ids=["max_tokens", "hidden", "dtype", "device", "timeout", "warps", "backend", "variable"],
)
def test_ranks_that_disagree_all_get_the_same_error(ranks, changes, environment, message):
    expected = f"Communicator: {message.format(ranks.device)} on rank 2, but must be the same on every rank"
    assert ranks.run(set_up_error, changes, [2], environment) == [expected] * RANKS


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("max_tokens", [-1, 2.0, None]),
        ("hidden", [0, 2**30 + 8, "64"]),
        ("dtype", [torch.float64, "bfloat16"]),
        ("timeout", [0, -1.0, float("nan"), float("inf"), None]),
        ("device", ["meta"]),
        ("backend", ["nccl", "", True]),
    ],
)
def test_a_bad_setting_is_refused(ranks, name, values):
    for value in values:
        for message in ranks.run(set_up_error, {name: value}, range(RANKS)):
            assert message.startswith(f"Communicator: {name} is {value!r}, but must be ")


def outsider(device):
    group = dist.new_group([0, 1])
    if dist.get_rank() >= 2:
        with pytest.raises(ValueError, match="must be a process group that has this rank"):
            fi.Communicator(8, 64, BF16, device, group)


def test_a_rank_outside_the_group_is_refused(ranks):
    ranks.run(outsider)


def test_it_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        fi.Communicator(8, 64, BF16, "cpu")


def bad_calls(device):
    with communicator(device) as comm:
        for form in "sum", "norm", "group fp8":
            side = Exchange.draw(RANKS, (3, 192), BF16, form, device).side(comm.rank)
            good = side.keywords()
            faults = [("oneshot", 1), ("x", good["x"][0, 0]), ("x", good["x"].float())]
            for name in side.buffers:
                faults += [
                    (name, good[name][..., 1:]),
                    (name, good[name].new_empty(good[name].shape).double()),
                ]
                if name in side.exchange.expected:
                    faults.append((name, good[name][:1].expand_as(good[name])))
                if device == "cuda":
                    faults.append((name, good[name].cpu()))
            for name, value in faults:
                with pytest.raises(ValueError, match=rf"\b{name}\b"):
                    side.method(comm)(**good | {name: value})
            assert all(buffer.is_unchanged() for buffer in side.buffers.values()), form
        run_and_check(comm, probe(RANKS, 3, 192, device))


def test_a_bad_call_writes_nothing_and_leaves_the_ranks_in_step(ranks):
    ranks.run(bad_calls)


def gradients(device):
    with communicator(device) as comm:
        for form in "sum", "norm":
            side = Exchange.draw(RANKS, (3, 192), BF16, form, device).side(comm.rank)
            for name in side.inputs:
                side.buffers[name].tensor.requires_grad_()
            assert not any(x.requires_grad for x in side.call(comm, allocate=True)), form
    with torch.inference_mode(), communicator(device) as comm:
        run_and_check(comm, probe(RANKS, 3, 192, device))


def test_results_never_require_grad(ranks):
    ranks.run(gradients)


def absent_from_set_up(device):
    pair = own_pair()
    if pair.rank() == 0:
        with (
            mock.patch.object(rendezvous, "LEAST_SECONDS", 0),
            pytest.raises(RuntimeError, match=r"ranks \[1\] did not join the set-up within 0.3 s"),
        ):
            fi.Communicator(8, 64, BF16, device, pair, timeout=0.3)


def test_a_rank_that_skips_the_set_up_is_named(ranks):
    ranks.run(absent_from_set_up)


def absent_from_call(device):
    with communicator(device, group=own_pair(), timeout=0.3) as comm:
        x = torch.ones(3, 192, dtype=BF16, device=device)
        if comm.rank == 0 and device == "cpu":
            with pytest.raises(RuntimeError, match=r"(?i)timed out"):
                comm.allreduce(x)
            for later in comm.check, partial(comm.allreduce, x), partial(comm.allreduce, x[:0]):
                with pytest.raises(RuntimeError, match=r"(?i)an earlier all-reduce failed.*timed out"):
                    later()
        elif comm.rank == 0:
            assert comm.allreduce(x).isnan().all()
            for later in comm.check, partial(comm.allreduce, x), partial(comm.allreduce, x.repeat(50, 1)):
                with pytest.raises(RuntimeError, match=r"rank 0 timed out after waiting 0\.3 s"):
                    later()
        dist.barrier()


def test_a_rank_that_skips_a_call_ends_in_an_error(ranks):
    ranks.run(absent_from_call)


def is_mapped(address):
    base, size = ctypes.c_uint64(), ctypes.c_size_t()
    find = ctypes.CDLL("libcuda.so.1").cuMemGetAddressRange_v2
    return find(ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(address)) == 0


def closing(device):
    with communicator(device) as comm:
        run_and_check(comm, probe(RANKS, 3, 192, device))
        addresses = comm._context.addresses if device == "cuda" else []
        assert all(map(is_mapped, addresses)), "an open buffer is not mapped"
    assert not any(map(is_mapped, addresses)), "a closed buffer is still mapped"
    comm.close()
    for later in comm.check, partial(comm.allreduce, torch.ones(3, 192, dtype=BF16, device=device)):
        with pytest.raises(RuntimeError, match="the communicator is closed"):
            later()


def test_closing_frees_the_buffers_and_ends_all_calls(ranks):
    ranks.run(closing)


def replays(device):
    with communicator(device) as comm:
        side = Exchange.draw(RANKS, (5, 192), BF16, "norm", device).side(comm.rank)
        torch.cuda.synchronize()
        graph = capture([partial(side.call, comm)])
        for seed in 1, 2, 3:
            side.exchange = Exchange.draw(RANKS, (5, 192), BF16, "norm", device, seed=seed)
            side.buffers["x"].load(side.exchange.parts[comm.rank])
            graph.replay()
            side.check(f"in replay {seed},")
        run_and_check(comm, probe(RANKS, 3, 192, device))


@on_gpu_only
def test_the_first_call_may_be_captured(ranks):
    ranks.run(replays)


def three_calls(comm, x, other, weight):
    """The first result is unused, and the second is used last. The third call overwrites x and its copy."""
    comm.allreduce(other + 1)
    q, scales, _ = comm.allreduce_add_rmsnorm_quant(other, other, weight, group_size=64, oneshot=False)
    copy = x.clone()
    comm.allreduce_add_rmsnorm(x, copy, weight, out=x, new_residual=copy)
    return copy, q, scales


def compiled_beside_eager(device):
    with communicator(device, group=own_pair(), timeout=600 if device == "cpu" else 60) as comm:
        # A call that was dropped or moved would meet a different one of the eager rank's.
        compiled = torch.compile(three_calls, fullgraph=True, dynamic=True)
        function = compiled if dist.get_rank() == 0 else three_calls
        weight = torch.ones(192, dtype=BF16, device=device)
        for tokens in 5, 9:
            x, other = (weight.new_full((tokens, 192), value) for value in (2, -3))
            with torch._dynamo.config.patch(error_on_recompile=True):
                results = function(comm, x, other, weight)
            q, scales, _ = fi.add_rmsnorm_quant(other * 2, other, weight, group_size=64)
            expected = torch.ones_like(x), torch.full_like(x, 6), q, scales
            for i, pair in enumerate(zip((x, *results), expected, strict=True)):
                assert_same_bits(*pair, f"with {tokens} tokens, result {i}")


@pytest.mark.compile
def test_compiled_calls_are_neither_dropped_nor_reordered(ranks):
    ranks.run(compiled_beside_eager)


def test_the_manual_s_example_runs(tmp_path):
    page = (ROOT / "docs/allreduce.md").read_text()
    (code,) = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    (tmp_path / "script.py").write_text(code + "os.write(1, b'%d,' % residual.max().item())")
    assert torchrun(2, tmp_path / "script.py") == "3,3,"
