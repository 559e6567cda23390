"""Compiled writes into views of a graph's inputs, and exported models."""

import pytest
import torch
from accuracy import difference
from calls import Call
from cases import CASES, PAGED_DECODE, PAGED_PREFILL, RMSNORM_QUANT, every_case
from compiling import fresh_compiler  # noqa: F401 (a fixture)

import torch_fi_ops as fi

pytestmark = pytest.mark.compile


@every_case
def test_a_write_into_one_layer_of_a_pool_lands_there(case, device):
    call = Call(case, case.values("full", batch=11), device)
    expected = call.run().check()
    call.reset()
    function, keywords = call.entry_point("wrapper-out")
    pools = {name: torch.stack([keywords.pop(name)] * 3) for name in expected}
    before = {name: pool[0].cpu().clone() for name, pool in pools.items()}

    def step(keywords, pools):
        function(**keywords, **{name: pool[1] for name, pool in pools.items()})

    torch.compile(step, fullgraph=True, dynamic=True)(keywords, pools)
    for name, pool in pools.items():
        for layer, right in zip(pool.cpu(), [before[name], expected[name], before[name]], strict=True):
            call.fail_on(name, difference(layer, right))


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("start", [0, 2], ids=["whole", "offset"])
@pytest.mark.parametrize("cut", ["layer", "layers"])
def test_a_write_into_a_view_of_a_view_is_right_or_refused(cut, start, dynamic, device):
    def step(x, pool):
        out = pool[1] if cut == "layer" else pool[1:3]
        fi.rmsnorm(x.expand(out.shape), None, out=out)

    x = torch.randn(5, 8, device=device)
    expected, actual = torch.zeros(9, 5, 8, device=device), torch.zeros(9, 5, 8, device=device)
    step(x, expected[start:])
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic)
    if start and (cut == "layers" or torch.__version__ < "2.13"):
        with pytest.raises(Exception, match=r"rmsnorm: out is a view of .* pass out itself"):
            compiled(x, actual[start:])
    else:
        compiled(x, actual[start:])
        assert torch.equal(actual, expected)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_k_and_v_of_one_pool_are_right_or_refused(dynamic, device):
    def append(k_cache, v_cache):
        fi.append_kv(k, v, k_cache, slots, v_cache=v_cache)

    def compiled(function):
        return torch.compile(function, fullgraph=True, dynamic=dynamic)

    k, v = (torch.randn(3, 2, 8, device=device) for _ in "kv")
    slots = torch.tensor([1, 7, 9], device=device)
    expected, actual = (torch.zeros(3, 3, 3, 4, 2, 8, device=device) for _ in range(2))
    with pytest.raises(Exception, match=r"append_kv: kv_cache and v_cache are inputs .* that interleave"):
        compiled(append)(actual[0, :, 0], actual[0, :, 1])

    def cut_and_append(pool):
        append(pool[1, :, 0], pool[1, :, 1])

    torch.compiler.reset()
    for run, pool in (compiled, actual), (lambda function: function, expected):
        run(cut_and_append)(pool)
        if run is compiled and torch.__version__ < "2.13":
            with pytest.raises(Exception, match=r"kv_cache and v_cache are inputs .* share a storage"):
                run(append)(pool[2, 1], pool[2, 2])
            append(pool[2, 1], pool[2, 2])
        else:
            run(append)(pool[2, 1], pool[2, 2])
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_max_q_len_may_be_a_tensor(dynamic, device):
    call = Call(PAGED_PREFILL, PAGED_PREFILL.values("bare"), device)
    function, keywords = call.entry_point("wrapper")
    step, bound = torch.compile(function, fullgraph=True, dynamic=dynamic), keywords["max_q_len"]
    for slack in (0, 100):
        call.check(step(**keywords | {"max_q_len": torch.tensor(bound + slack)}))


@pytest.mark.parametrize("case", [PAGED_DECODE, RMSNORM_QUANT], ids=lambda case: case.name)
def test_numbers_as_scales(case, device):
    call = Call(case, case.values("numbers"), device)
    function, keywords = call.entry_point("wrapper")
    call.check(torch.compile(function, fullgraph=True, dynamic=True)(**keywords))


class Layer(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.function, keywords = call.entry_point("wrapper")
        self.workspace = keywords.pop("workspace")
        self.options = {name: x for name, x in keywords.items() if not isinstance(x, torch.Tensor)}

    def forward(self, tensors):
        return self.function(**tensors, **self.options, workspace=self.workspace)


def exported(case, device, strict=False):
    call = Call(case, case.values("bare"), device, workspace=fi.Workspace(device))
    tensors = {name: x.tensor for name, x in call.buffers.items() if name not in case.results}
    return call, tensors, torch.export.export(Layer(call), (tensors,), strict=strict)


@pytest.mark.parametrize("strict", [False, True], ids=["non-strict", "strict"])
@pytest.mark.parametrize("case", [case for case in CASES if case.takes_workspace], ids=lambda case: case.name)
def test_a_module_that_holds_a_workspace_exports(case, strict, device):
    call, tensors, program = exported(case, device, strict)
    program = program.run_decompositions()
    assert list(program.graph_signature.buffers_to_mutate.values()) == ["workspace._counters"]
    call.check(program.module()(tensors))


def test_aot_inductor_runs_such_a_module(tmp_path):
    call, tensors, program = exported(PAGED_DECODE, "cpu")
    package = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "layer.pt2"))
    call.check(torch._inductor.aoti_load_package(package)(tensors))
