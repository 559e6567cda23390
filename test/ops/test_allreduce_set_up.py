"""The choice between peer memory and the process group, among four processes, with a fault on one of them.

On a GPU the memory and the kernels are real. On the CPU the group's all-reduce stands in for them, and the
steps, the agreement, the trial's comparison and the fallback are real.
"""

import os
import warnings
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from exchanges import probe
from rank_processes import RANKS
from test_allreduce import BF16, run_and_check

import torch_fi_ops as fi
from torch_fi_ops.comm import peers, trial

FAULTY_RANK = 2


def sum_by_group(x, state, context, oneshot):
    total = x.float()
    dist.all_reduce(total)
    return total.to(x.dtype)


@contextmanager
def peer_memory(device):
    info = peers.RankInfo("host", "gpu", dist.get_rank(), ["gpu"], 132, False, 0)
    with ExitStack() as stack:
        if device == "cpu":
            stand_ins = {
                "_unmet_need": lambda *_: None,
                "_rank_info": lambda _: info,
                "_allocate": lambda size, _: torch.empty(size, dtype=torch.uint8),
                "_map": lambda *_: ([0] * RANKS, None),
            }
            stack.enter_context(mock.patch.multiple(peers, **stand_ins))
            stack.enter_context(mock.patch.object(trial, "_allreduce", sum_by_group))
        yield


def after(module, name, change):
    """Passes what a function returns, and its arguments, through `change` on the faulty rank."""
    function = getattr(module, name)
    if dist.get_rank() != FAULTY_RANK:
        return ExitStack()
    return mock.patch.object(module, name, lambda *arguments: change(function(*arguments), *arguments))


def refuse(*_):
    raise RuntimeError("refused\nException raised from a frame")


def no_access(device):
    return after(peers, "_rank_info", lambda info, _: info._replace(reachable=[]))


def no_memory(device):
    return after(peers, "_allocate", refuse)


def no_mapping(device):
    return after(peers, "_map", refuse)


@contextmanager
def lost_stores(device):
    def misdirect(mapped, buffer, _):
        addresses, elsewhere = list(mapped[0]), torch.empty_like(buffer)
        addresses[0] = elsewhere.data_ptr()
        return addresses, (mapped, elsewhere)

    def time_out(total, x, state, context, oneshot):
        context._error_flag.fill_(1)
        return total

    # Over the group, the other ranks could not time out by themselves.
    starved = mock.patch.object(trial, "_allreduce", lambda *call: time_out(sum_by_group(*call), *call))
    fault = after(peers, "_map", misdirect) if device == "cuda" else starved
    with fault, mock.patch.object(trial, "SECONDS", 1.0):
        yield


def wrong_sum(device):
    calls = iter(range(4))

    def spoil_the_last(total, *_):
        total[-1, -1] += next(calls) == 3
        return total

    return after(trial, "_allreduce", spoil_the_last)


def with_fault(device, fault):
    """Returns the warning and the error. A trial that waited as long as a call may would count as hung."""
    with peer_memory(device):
        with fault(device), pytest.warns(UserWarning, match="Communicator") as caught:
            comm = fi.Communicator(8, 192, BF16, device, timeout=1000)
        with fault(device), pytest.raises(RuntimeError) as error:
            fi.Communicator(8, 192, BF16, device, timeout=1000, backend="peer_memory")
        with fi.Communicator(8, 192, BF16, device) as healthy:
            assert healthy.backend == "peer_memory"
    assert comm.backend == "gloo"
    run_and_check(comm, probe(RANKS, 3, 192, device))
    (warning,) = (warning for warning in caught if "Communicator" in str(warning.message))
    assert warning.filename == __file__
    return str(warning.message), str(error.value)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (no_access, "rank 2 does not see the GPU of rank 0, or has no peer access to it"),
        (no_memory, " bytes: refused"),
        (no_mapping, "rank 2 could not map its peers' buffers: refused"),
        (lost_stores, "rank 0 failed a trial all-reduce: its peers' data did not arrive within 1 s"),
        (wrong_sum, "rank 2 failed a trial all-reduce: 1 of its 1536 sums were wrong"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_one_rank_s_fault_moves_all_to_the_group_or_is_an_error_on_all(ranks, fault, reason):
    ((warning, error),) = set(ranks.run(with_fault, fault))
    assert error.startswith("Communicator: peer memory cannot be used: rank ") and error.endswith(reason)
    assert warning.startswith(f"{error}. Calls will use torch.distributed")


def chosen(device, argument, variable):
    with (
        peer_memory(device),
        mock.patch.dict(os.environ, {"FI_ALLREDUCE_BACKEND": variable}),
        mock.patch.object(peers, "_allocate", wraps=peers._allocate) as allocate,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", "Communicator")
        with fi.Communicator(8, 192, BF16, device, backend=argument) as comm:
            if device == "cuda" or comm.backend == "gloo":
                run_and_check(comm, probe(RANKS, 3, 192, device))
            return comm.backend, allocate.called


@pytest.mark.parametrize(
    ("argument", "variable", "expected"),
    [
        (None, "", "peer_memory"),
        (None, "distributed", "gloo"),
        ("distributed", "peer_memory", "gloo"),
        ("peer_memory", "distributed", "peer_memory"),
        ("auto", "distributed", "peer_memory"),
    ],
)
def test_the_argument_chooses_and_then_the_variable(ranks, argument, variable, expected):
    assert ranks.run(chosen, argument, variable) == [(expected, expected == "peer_memory")] * RANKS


def refusals(device):
    alone = dist.new_subgroups(1)[0]
    for arguments, need in (
        ((8, 64, BF16, device, alone), "2 to 8 ranks, but the group has 1"),
        ((8, 50, BF16, device), "hidden to be a multiple of 8, but it is 50"),
        ((0, 64, BF16, device), "max_tokens to be 1 or more"),
        ((8, 64, BF16, "cpu"), "GPUs, but device is cpu"),
    ):
        with pytest.raises(ValueError, match=f"backend is 'peer_memory', which needs {need}"):
            fi.Communicator(*arguments, backend="peer_memory")
    with (
        mock.patch.dict(os.environ, {"FI_ALLREDUCE_BACKEND": "nccl"}),
        pytest.raises(ValueError, match="FI_ALLREDUCE_BACKEND is 'nccl', but must be 'auto', "),
    ):
        fi.Communicator(8, 64, BF16, device)


def test_a_choice_that_cannot_be_honoured_is_refused(ranks):
    ranks.run(refusals)
