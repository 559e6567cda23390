"""What is particular to the linear layers: their tilings, extremes, and the paths for many rows."""

import math

import pytest
import torch
from accuracy import difference
from buffers import LAYOUTS
from calls import Call, on_device, shared_workspace
from cases import ADD_RMSNORM_LINEAR, LINEAR
from cases.case import FP8, HALVES
from gpu_kernels import hogged_gpu, late_copy

import torch_fi_ops as fi

both_ops = pytest.mark.parametrize("case", [LINEAR, ADD_RMSNORM_LINEAR], ids=lambda case: case.name)
both_weights = pytest.mark.parametrize("scales", [None, "block"], ids=["16-bit", "fp8"])
both_halves = pytest.mark.parametrize("dtype", HALVES, ids=str)


# On an H100 these have a cluster per tile, one short tile per block, and several tiles per block.
@pytest.mark.sanitize
@pytest.mark.parametrize(("n", "k"), [(136, 4112), (4100, 272), (17000, 272)])
@both_weights
@both_ops
def test_every_row_count_in_every_kind_of_tiling(case, scales, n, k, device):
    for i, rows in enumerate([1, 3, 8, 9, 16, 17, 32, 33, 64] if device == "cuda" else [1, 9]):
        options = {"dtype": HALVES[i % 2], "gate": i % 3, "bias": "same", "frozen": i % 4 < 2}
        Call(case, case.make(batch=rows, n=n, k=k, scales=scales, **options), device).run().check()


@pytest.mark.parametrize("k", [28672, 53248])
@pytest.mark.parametrize("rows", [1, 64])
@both_weights
@both_ops
def test_x_larger_than_shared_memory(case, scales, rows, k, device):
    Call(case, case.make(batch=rows, n=40, k=k, scales=scales), device).run().check()


@pytest.mark.parametrize("rows", [65, 257])
@both_weights
@both_ops
def test_more_rows_than_the_kernels_take(case, scales, rows, device):
    for i, layout in enumerate(LAYOUTS * 3):
        options = {"gate": i % 3, "bias": [None, "same", "fp32"][i // 4], "inner": (2,) * (i % 5 == 1)}
        values = case.make(batch=rows, n=[80, 86][i % 2], k=144, scales=scales, **options)
        Call(case, values, device, layout=layout, seed=i).run().check()


@pytest.mark.parametrize("layout", ["padded", {"out": "padded"}], ids=str)
@both_ops
def test_many_rows_into_an_out_whose_rows_are_not_evenly_spaced(case, layout, device):
    values = case.make(batch=10, inner=(3, 3), n=24, k=128, bias=None, gate=0)
    Call(case, values, device, layout=layout).run().check()


@both_ops
def test_many_rows_of_parameters_that_require_grad(case, device):
    call = Call(case, case.make(batch=70, bias="same"), device)
    for name in ("x", "weight", "bias"):
        call.arguments[name].requires_grad_()
    with torch.autocast(device, torch.float16):
        call.run().check()


@pytest.mark.parametrize("dtype", [torch.float16, FP8], ids=str)
def test_weight_past_32_bit_offsets(dtype, device):
    """Three rows, at 0, 2^31 and 2^32 elements."""
    weight = torch.empty(2**32 + 128, dtype=dtype, device=device).as_strided((3, 128), (2**31, 1))
    weight.copy_(torch.tensor([[1.0], [2.0], [6.0]]).expand(3, 128).to(device, dtype))
    for x in (torch.ones(size, dtype=torch.float16, device=device)[-128:] for size in (128, 129)):
        assert fi.linear(x, weight).tolist() == [128, 256, 768]
    del weight
    torch.cuda.empty_cache()


@pytest.mark.parametrize("rows", [2, 20, 300])
@both_halves
def test_every_fp8_code_is_widened_exactly(dtype, rows, device):
    codes = torch.arange(256, dtype=torch.uint8)
    weight = torch.zeros(256, 128, dtype=torch.uint8)
    weight[codes.long(), codes.long() % 128] = codes
    out = fi.linear(torch.ones(rows, 128, dtype=dtype, device=device), weight.view(FP8).to(device))
    torch.testing.assert_close(
        out.cpu(), codes.view(FP8).to(dtype).expand(rows, -1), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("rows", [3, 13, 30, 70])
@both_halves
def test_new_residual_has_the_bits_of_add_rmsnorm(dtype, rows, device):
    a = on_device(device, ADD_RMSNORM_LINEAR.make(batch=rows, n=1000, k=2056, dtype=dtype))
    expected = fi.add_rmsnorm(a["x"], a["residual"], a["norm_weight"])[1]
    for workspace in (None, shared_workspace(device)):
        assert difference(fi.add_rmsnorm_linear(**a, workspace=workspace)[1].cpu(), expected.cpu()) is None


@pytest.mark.sanitize
@pytest.mark.parametrize(("n", "k"), [(8, 64), (40, 8200), (300, 2056)])
@pytest.mark.parametrize("fp32_norm_weight", [False, True])
def test_norm_shared_among_few_blocks_or_of_long_rows(fp32_norm_weight, n, k, device):
    options = {"n": n, "k": k, "fp32_norm_weight": fp32_norm_weight, "weight_bias": 1.0}
    for rows, dtype in zip([5, 17, 63, 64], [torch.float16, torch.bfloat16] * 2, strict=True):
        Call(
            ADD_RMSNORM_LINEAR, ADD_RMSNORM_LINEAR.make(batch=rows, dtype=dtype, **options), device
        ).run().check()


@pytest.mark.cuda
@pytest.mark.parametrize("free_sms", [1, 7])
def test_norm_does_not_wait_for_blocks_that_cannot_start(free_sms):
    call = Call(ADD_RMSNORM_LINEAR, ADD_RMSNORM_LINEAR.make(batch=64, n=17000, k=272), "cuda")
    first = call.run().check()
    graph = torch.cuda.CUDAGraph()  # Allocating the temporary could wait for the GPU.
    with torch.cuda.graph(graph):
        call.run()
    graph.replay()
    call.reset()
    with hogged_gpu(free_sms) as still_hogged:
        graph.replay()
        torch.cuda.current_stream().synchronize()
        assert still_hogged()
    call.check_same_bits(first, when="on a GPU that is mostly taken")


@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize(("magnitude", "gain"), [(8e3, 100.0), (1e-4, 1e-2)])
def test_fp16_norm_whose_unnormalised_product_is_out_of_range(magnitude, gain, rows, device):
    values = ADD_RMSNORM_LINEAR.make(batch=rows, dtype=torch.float16, magnitude=magnitude, eps=1e-12)
    values["norm_weight"] *= gain
    Call(ADD_RMSNORM_LINEAR, values, device).run().check()


@pytest.mark.parametrize("rows", [4, 16, 64])
@both_weights
@both_ops
def test_nan_stays_in_its_row_and_column(case, scales, rows, device):
    values = case.make(batch=rows, n=200, k=1040, scales=scales)
    expected = Call(case, values, device).run().check()["out"]
    values["x"][1, 1039] = values["weight"][77, 0] = expected[1] = expected[:, 77] = math.nan
    assert difference(Call(case, values, device).run().read()["out"], expected) is None


@pytest.mark.parametrize("gate", ["silu", "gelu_tanh"])
def test_gates_of_large_values(gate, device):
    x = torch.zeros(1, 8, dtype=torch.bfloat16, device=device)
    bias = torch.tensor([-1e30, -200, 0, 200, 2.0**100] + [2] * 5, device=device)
    assert fi.linear(x, x.new_zeros(10, 8), bias, gate=gate).tolist() == [[0, 0, 0, 400, 2.0**101]]


def test_unknown_gate_is_refused():
    with pytest.raises(ValueError, match="linear: gate is 'relu', but must be None, 'silu' or 'gelu_tanh'"):
        fi.linear(torch.ones(8), torch.ones(2, 8), gate="relu")


@pytest.mark.parametrize("rows", [2, 70])
@pytest.mark.parametrize(("n", "k"), [(0, 64), (24, 0), (24, 8)])
@both_ops
def test_smallest_weights(case, n, k, rows, device):
    Call(case, case.make(batch=rows, n=n, k=k, bias="fp32"), device).run().check()


def test_one_column(device):
    x = torch.arange(16, dtype=torch.bfloat16, device=device).view(2, 8)
    assert fi.linear(x, x.new_ones(1, 8)).tolist() == [[28], [92]]


@both_ops
def test_broadcast_rows(case, device):
    a = on_device(device, case.make(batch=5))
    a |= {name: a[name][:1].expand_as(a[name]) for name in ("x", "weight")}
    dense = a | {name: a[name].contiguous() for name in ("x", "weight")}
    torch.testing.assert_close(case.default(**a), case.default(**dense), rtol=0, atol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("rows", [3, 40])
@both_ops
def test_frozen_covers_the_weight_alone(case, rows):
    call = Call(case, case.values("full", batch=rows, frozen=True), "cuda")
    first = call.run().check()
    for name in call.buffers.keys() - {"weight"}:
        call.reset()
        target = call.buffers[name].bytes
        right = target.clone()
        late_copy(target.fill_(0xFF), right)
        call.run().check_same_bits(first, when=f"with {name} produced late")


@pytest.mark.cuda
@pytest.mark.parametrize("rows", [1, 16, 64])
def test_overlapping_launches_give_the_bits_of_separate_ones(rows):
    a = on_device("cuda", ADD_RMSNORM_LINEAR.make(batch=rows, n=4096, k=2048))
    down, options = a["weight"][:2048], {"frozen": True, "workspace": shared_workspace("cuda")}

    def layers(between):
        x, residual = a["x"], a["residual"]
        for _ in range(50):
            x, residual = fi.add_rmsnorm_linear(
                x, residual, a["norm_weight"], a["weight"], gate="silu", **options
            )
            between()
            x = fi.linear(x, down, **options)
            between()
        return x

    expected, graph = layers(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layers(lambda: None)
    graph.replay()
    assert expected.isfinite().all() and torch.equal(out, expected)
