"""Every op under opcheck and torch.compile."""

import re
from unittest import mock

import pytest
import torch
from calls import Call
from cases import RMSNORM_QUANT, every_variant
from cases.case import FP8
from cases.norm import E5M2
from compiling import fresh_compiler  # noqa: F401 (a fixture)

import torch_fi_ops as fi

pytestmark = pytest.mark.compile


def compiled(function, **options):
    return torch.compile(lambda keywords: function(**keywords), fullgraph=True, **options)


@every_variant(variants=["bare", "full"], forms=["default", "out"])
def test_opcheck(case, variant, form, device):
    call = Call(case, case.values(variant), device, workspace=variant != "bare")
    overload, keywords = call.entry_point(form)
    positional = [arg.name for arg in overload._schema.arguments if not arg.kwarg_only]
    args = tuple(keywords.pop(name) for name in positional if name in keywords)
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    # The schema check cannot compare FP8 arguments. `Call.read` also sees a write to an input.
    if not any(isinstance(x, torch.Tensor) and x.dtype in (FP8, E5M2) for x in (*args, *keywords.values())):
        checks.append("test_schema")
    # That check would compare what the op does not write. The next test compiles it too.
    if case.unwritten and form == "default":
        checks.remove("test_aot_dispatch_dynamic")
    torch.library.opcheck(overload, args, keywords, test_utils=checks)


@every_variant(variants=["bare", "full"], forms=["wrapper", "wrapper-out"])
def test_one_graph_serves_every_batch_and_copies_nothing(case, variant, form, device):
    from torch._inductor.utils import run_and_get_code

    def call_of(batch):
        return Call(case, case.values(variant, batch=batch, seed=batch), device, workspace=variant != "bare")

    # Dynamo ties together the sizes that are equal at first, and specialises on 1: 11 is like no other.
    call = call_of(11)
    function, keywords = call.entry_point(form)
    step = compiled(function, dynamic=True)
    returned, (code,) = run_and_get_code(step, keywords)
    call.check(returned)
    for batch in (2, 5, 16):
        call = call_of(batch)
        call.check(step(call.entry_point(form)[1]))

    body = code[code.index("def partition_0" if "def partition_0" in code else "def call(") :]
    body = re.sub(
        r"#.*", "", body[: body.index("def get_args" if "def get_args" in body else "def benchmark")]
    )
    assert len(re.findall(r"torch\.ops\.fi\.[\w.]+\(", body)) == 1, body
    assert not re.search(r"_fused_|\.copy_\(|clone", body), body
    assert len(re.findall(r"empty_strided\w*\(", body)) <= len(case.results) * (form != "wrapper-out"), body


@pytest.mark.cuda
@every_variant(variants=["bare", "full"])
def test_reduce_overhead_skips_no_graph(case, variant):
    call = Call(case, case.values(variant), "cuda", workspace=variant != "bare")
    # A caller marks its own mutated tensors. The workspace has marked itself.
    for name in case.mutated:
        if name in call.buffers:
            torch._dynamo.mark_static_address(call.buffers[name].tensor)
    function, keywords = call.entry_point("wrapper")
    step = compiled(function, mode="reduce-overhead")

    graph = torch.cuda.CUDAGraph
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
        for seed in range(4):
            call.load(case.values(variant, seed=seed))
            torch.compiler.cudagraph_mark_step_begin()
            call.check(step(keywords))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0
    assert replay.call_count >= 2


def test_clones_survive_writes_in_place(device):
    def step(x, weight, cache, slots):
        old_x, old_cache = x.clone(), cache.clone()
        fi.rmsnorm(x, weight, out=x)
        fi.append_cache(x, cache, slots)
        return old_x, old_cache

    x = torch.full((2, 64), 2.0, dtype=torch.bfloat16, device=device)
    cache, slots = x.new_zeros(1, 2, 64), torch.arange(2, device=device)
    old_x, old_cache = torch.compile(step, fullgraph=True)(x, x.new_ones(64), cache, slots)
    assert [t.cpu().unique().tolist() for t in (old_x, x, old_cache, cache)] == [[2], [1], [0], [1]]


def test_clone_survives_an_add_norm_in_place(device):
    def step(x, weight):
        residual = x.clone()
        fi.add_rmsnorm(x, residual, weight, out=x, new_residual=residual)
        return residual

    x = torch.full((2, 64), 2.0, dtype=torch.bfloat16, device=device)
    residual = torch.compile(step, fullgraph=True)(x, x.new_ones(64))
    assert [t.cpu().unique().tolist() for t in (residual, x)] == [[4], [1]]


def test_scales_follow_the_group_size():
    call = Call(RMSNORM_QUANT, RMSNORM_QUANT.values("groups"), "cpu")
    call.check(compiled(fi.rmsnorm_quant, dynamic=True)(call.arguments))
