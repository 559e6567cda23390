"""Cache writes: rounding to FP8, and slots outside the cache."""

import math

import pytest
import torch
from calls import Call
from cases import APPEND_CACHE, APPEND_KV
from cases.case import FP8, HALVES

import torch_fi_ops as fi


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("fp8", [False, True], ids=["same", "fp8"])
@pytest.mark.parametrize("scale", [None, "one"])
def test_every_16_bit_value(dtype, fp8, scale, device):
    values = APPEND_CACHE.make(batch=2, entry=(2**15,), page_size=1, dtype=dtype, fp8=fp8, scale=scale)
    values["x"] = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(2, -1)
    Call(APPEND_CACHE, values, device).run().check()


def test_fp8_stores_x_over_scale_saturated(device):
    x = torch.tensor([[3.0, -1.0, 1000.0, -math.inf]], dtype=torch.float16, device=device)
    cache = torch.empty(1, 1, 4, dtype=FP8, device=device)
    fi.append_cache(x, cache, torch.tensor([0], device=device), scale=torch.tensor([2.0], device=device))
    assert cache.cpu().float().flatten().tolist() == [1.5, -0.5, 448, -448]


@pytest.mark.sanitize
@pytest.mark.parametrize("case", [APPEND_CACHE, APPEND_KV], ids=lambda case: case.name)
@pytest.mark.parametrize("slot", [48, 2**31 - 1, 2**32 + 1], ids=["just past", "far past", "wraps"])
def test_slot_past_the_cache(case, slot, device):
    """The CPU raises, and the GPU skips it. The cache has 48 slots."""
    values = case.values("bare", batch=3) | {"slots": torch.tensor([5, -1, 47])}
    call = Call(case, values, device)
    call.buffers["slots"].load(torch.tensor([5, slot, 47]))
    if device == "cpu":
        with pytest.raises(ValueError, match=rf"{case.name}.*slots"):
            call.run()
        call.check_nothing_written("with a bad slot")
    else:
        call.run().check()
