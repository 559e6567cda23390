"""Cases of RMSNorm."""

import math

import torch
from hypothesis import strategies as st

from .case import FLOATS, Case, retyped


def make_rmsnorm(
    *,
    batch=3,
    inner=(),
    hidden=320,
    dtype=torch.bfloat16,
    fp32_weight=False,
    magnitude=1.0,
    seed=0,
    **scalars,
):
    """x is `[batch, *inner, hidden]`, or one row if `batch` is None."""
    generator = torch.Generator().manual_seed(seed)
    shape = (hidden,) if batch is None else (batch, *inner, hidden)
    return {
        "x": (magnitude * torch.randn(shape, generator=generator)).to(dtype),
        "weight": torch.randn(hidden, generator=generator).to(torch.float32 if fp32_weight else dtype),
        **scalars,
    }


def _strategy(device):
    return st.fixed_dictionaries(
        {
            "batch": st.integers(0, 9) | st.none(),
            "inner": st.lists(st.integers(1, 3), max_size=3),
            "hidden": st.sampled_from([64, 128, 576, 2880, 4096, 7168, 16384, 40001]) | st.integers(1, 1100),
            "dtype": st.sampled_from(FLOATS),
            "fp32_weight": st.booleans(),
            # Squares that eps outweighs, and squares that overflow fp16.
            "magnitude": st.sampled_from([1.0, 1e-3, 1e3]),
            "eps": st.sampled_from([1e-6, 1e-5, 0.5]),
            "weight_bias": st.sampled_from([0.0, 1.0, -0.25]),
        }
    )


def _bad(a):
    return {
        "x a scalar": {"x": a.x[0, 0, 0], "out": a.out[0, 0, 0]},
        "weight too short": a.weight[1:],
        "weight of another 16-bit type": retyped(a.weight, torch.float16),
        "eps negative": -1e-6,
        "eps NaN": math.nan,
        "out with too few rows": a.out[1:],
        "out one row into x": {"x": a.x[:-1], "out": a.x[1:]},
        "out in fp32": retyped(a.out, torch.float32),
    }


RMSNORM = Case(
    "rmsnorm",
    make_rmsnorm,
    _strategy,
    variants={"bare": {}, "full": {"inner": (4,), "fp32_weight": True, "eps": 0.1, "weight_bias": 1.0}},
    bad=_bad,
)
