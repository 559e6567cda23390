"""What a CPU can check of the peer-memory path: its protocol, its sizes, its checks and how it compiles."""

import re
import weakref

import pytest
import torch
from exchanges import Exchange
from torch._dynamo.backends.common import aot_autograd
from trials import run_check

import torch_fi_ops as fi
from torch_fi_ops.comm import ops, peers
from torch_fi_ops.comm.context import PeerContext, Shape

CPU, BF16 = torch.device("cpu"), torch.bfloat16
MIB = 2**20


def test_the_protocol_delivers_every_packet_once_in_any_order_of_blocks(tmp_path):
    assert run_check("allreduce_check.cpp", tmp_path) == (0, "")


@pytest.mark.parametrize(
    ("ranks", "max_tokens", "mebibytes"),
    [
        (2, 256, 8),
        (4, 256, 14),
        (8, 256, 30),
        (2, 8192, 194),
        (4, 8192, 226),
        (8, 8192, 242),
        (2, 262145, 6146),
    ],
)
def test_buffer_sizes_are_as_documented(ranks, max_tokens, mebibytes):
    assert round(Shape(ranks, max_tokens, 4096, BF16).buffer_bytes(132) / MIB) == mebibytes


@pytest.mark.parametrize(
    ("name", "value"), [("ranks", 1), ("ranks", 9), ("hidden", 12), ("max_tokens", -1), ("max_tokens", 2**62)]
)
def test_a_shape_that_the_kernels_cannot_take_has_no_size(name, value):
    with pytest.raises(ValueError, match=f"{name} is {value}|{value} {name}"):
        Shape(2, 8, 64, BF16)._replace(**{name: value}).buffer_bytes(132)


def with_context(memory=None):
    """A communicator whose calls reach the ops. On a CPU they make every check, and then refuse."""
    shape, comm = Shape(2, 16, 192, BF16), object.__new__(fi.Communicator)
    context = PeerContext(shape, 1, CPU, [0, 0], memory, multiprocessors=1, shares_gpu=False, timeout=2.5)
    comm._start(shape, 1, ops.new_state(CPU), 2.5, context, "", "")
    return comm


@pytest.mark.parametrize("form", ["sum", "gemma", "static fp8", "row fp8", "group fp8"])
def test_the_ops_name_a_bad_argument(form):
    side = Exchange.draw(2, (3, 192), BF16, form, "cpu").side(0)
    method, good = side.method(with_context()), side.keywords()
    for keywords in good, side.keywords(allocate=True):
        with pytest.raises(ValueError, match=f"{method.__name__}: x is not on the communicator's GPU"):
            method(**keywords, oneshot=False)
    for name, buffer in side.buffers.items():
        tensor = buffer.tensor
        faults = [
            tensor.new_empty(tensor.shape, dtype=torch.float64),
            tensor.new_empty(*tensor.shape[:-1], 5),
        ]
        if tensor.shape[-1] > 1 and name != "weight":
            faults.append(tensor.new_empty(*tensor.shape, 2)[..., 0])
        if name in side.exchange.expected:
            faults.append(tensor[:1].expand_as(tensor))
        for fault in faults:
            with pytest.raises(ValueError, match=rf"{method.__name__}: {name} (?!is not on)"):
                method(**good | {name: fault})
    assert all(buffer.is_unchanged() for buffer in side.buffers.values())


@pytest.mark.parametrize(
    "x", [torch.ones(17, 192, dtype=BF16), torch.ones(1, 64, dtype=BF16), torch.ones(1, 192)]
)
def test_a_raw_op_refuses_what_the_buffers_were_not_made_for(x):
    comm = with_context()
    with pytest.raises(ValueError, match=r"must have at most 16 rows of 192 in .*bfloat16"):
        torch.ops.fi._allreduce(x, comm._state, comm._context.handle, None, x)


def test_the_error_flag_fails_every_later_call():
    comm = with_context()
    comm.check()
    comm._context._error_flag.fill_(1)
    for tokens in 0, 3, 17:
        with pytest.raises(RuntimeError, match=r"rank 1 timed out after waiting 2\.5 s"):
            comm.allreduce(torch.ones(tokens, 192, dtype=BF16))
    with pytest.raises(RuntimeError, match="timed out"):
        comm.check()


@pytest.mark.parametrize("how", ["closed", "collected"])
def test_the_memory_goes_with_the_context(how):
    memory = torch.empty(1)
    comm, alive = with_context(memory), weakref.ref(memory)
    state, handle, x = comm._state, comm._context.handle, torch.ones(1, 192, dtype=BF16)
    del memory
    assert alive() is not None
    if how == "closed":
        comm.close()
    else:
        del comm
    assert alive() is None
    # As a compiled graph would call it.
    with pytest.raises(RuntimeError, match="the communicator is closed"):
        torch.ops.fi._allreduce(x, state, handle, None, x)


@pytest.mark.compile
def test_a_compiled_graph_chains_every_call_through_the_state():
    def calls(comm, x, weight):
        comm.allreduce_add_rmsnorm_quant(x, x, weight, group_size=64)
        comm.allreduce_add_rmsnorm(x, x, weight, oneshot=True)
        return comm.allreduce(x)

    graphs = []

    def keep(graph, inputs):
        graphs.append(graph.graph)
        return graph

    compiled = torch.compile(calls, backend=aot_autograd(fw_compiler=keep), fullgraph=True, dynamic=True)
    with pytest.raises(ValueError, match="not on the communicator's GPU"):
        compiled(with_context(), torch.ones(3, 192, dtype=BF16), torch.ones(192))

    def calls_before(node):
        return {
            call
            for source in node.all_input_nodes
            for call in (source, *calls_before(source))
            if call in ours
        }

    ours = [node for node in graphs[0].nodes if node.args and re.match(r"fi\._", str(node.args[0]))]
    names = "_allreduce_add_rmsnorm_quant", "_allreduce_add_rmsnorm", "_allreduce"
    assert [node.args[0] for node in ours] == [getattr(torch.ops.fi, name).default for name in names]
    assert [calls_before(node) for node in ours] == [set(ours[:i]) for i in range(3)]


def infos(**changes):
    """Two ranks that can map each other's memory, but for the changes to the second."""
    first = peers.RankInfo("host", "gpu0", 0, ["gpu0", "gpu1"], 132, False, 0)
    return [first, first._replace(**{"gpu": "gpu1", "device_index": 1} | changes)]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"host": "other"}, "ranks 0 and 1 are on different machines"),
        ({"reachable": ["gpu1"]}, "rank 1 does not see the GPU of rank 0, or has no peer access"),
        ({"gpu": "gpu2", "reachable": ["gpu0", "gpu2"]}, "rank 0 does not see the GPU of rank 1"),
        ({"mappings_made": 1}, "different numbers of communicators (0 to 1)"),
    ],
)
def test_peer_memory_needs_one_machine_access_both_ways_and_one_history(changes, reason):
    assert peers.obstacle(infos()) is None
    assert reason in peers.obstacle(infos(**changes))


def test_ranks_share_a_gpu_only_if_all_allow_it():
    shared = infos(gpu="gpu0", device_index=0, may_overlap=True)
    assert peers.obstacle(shared) == "ranks 0 and 1 both use cuda:0"
    assert peers.obstacle([info._replace(may_overlap=True) for info in shared]) is None
