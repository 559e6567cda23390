"""RMSNorm: in place, special rows, and bits that ignore the batch."""

import math

import pytest
import torch
from buffers import bits
from calls import Call
from cases import RMSNORM
from cases.case import FLOATS

import torch_fi_ops as fi

HIDDEN_SIZES = [1, 64, 100, 2880, 7168, 40000]


@pytest.mark.sanitize
@pytest.mark.parametrize("hidden", HIDDEN_SIZES)
def test_out_may_be_x(hidden, device):
    call = Call(RMSNORM, RMSNORM.make(hidden=hidden), device)
    first = call.run().check()
    x = call.arguments["x"]
    fi.rmsnorm(x, call.arguments["weight"], out=x)
    assert torch.equal(bits(x.cpu()), bits(first["out"]))


@pytest.mark.parametrize("hidden", HIDDEN_SIZES)
def test_constant_rows_give_exactly_one(hidden, device):
    x = torch.full((3, hidden), 4.0, dtype=torch.bfloat16, device=device)
    assert fi.rmsnorm(x, x.new_ones(hidden)).cpu().unique().tolist() == [1]


@pytest.mark.parametrize("hidden", [64, 100, 2880, 8192])
def test_a_rows_bits_do_not_depend_on_the_batch(hidden, device):
    # fp32 shows a changed order of summation, which rounding to 16 bits would mostly hide.
    for dtype in (torch.float32, torch.float16):
        x, weight = (t.to(device) for t in RMSNORM.make(batch=600, hidden=hidden, dtype=dtype).values())
        whole = fi.rmsnorm(x, weight).cpu()
        for rows in (slice(0, 1), slice(3, 10), slice(100, 233), slice(599, 600)):
            assert torch.equal(fi.rmsnorm(x[rows], weight).cpu(), whole[rows]), (dtype, rows)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_special_rows_leave_their_neighbours_alone(dtype, device):
    values = RMSNORM.make(batch=6, hidden=64, dtype=dtype)
    values["x"][1], values["x"][3, 5], values["x"][4, 9] = 0, math.nan, math.inf
    Call(RMSNORM, values, device).run().check()


def test_rows_of_no_elements(device):
    Call(RMSNORM, RMSNORM.make(hidden=0), device).run().check()
