"""Cases of the linear layers."""

import math
from functools import partial

import torch
from hypothesis import strategies as st

from .case import FLOATS, FP8, HALVES, Case, given_only, resized, retyped


def make_linear(
    normalizes,
    *,
    batch=3,
    inner=(),
    n=88,
    k=320,
    dtype=torch.bfloat16,
    scales=None,
    bias=None,
    fp32_norm_weight=False,
    magnitude=1.0,
    seed=0,
    **scalars,
):
    """x is `[batch, *inner, k]`, or one row if `batch` is None. With `scales`, the weight is FP8."""
    generator = torch.Generator().manual_seed(seed)
    randn = partial(torch.randn, generator=generator)
    shape = (k,) if batch is None else (batch, *inner, k)
    x, residual = ((magnitude * randn(shape)).to(dtype) for _ in range(2))
    # Results are near 1, where the gates bend.
    weight, unit = randn(n, k), 1 / math.sqrt(max(k, 1))
    blocks = math.ceil(n / 128), math.ceil(k / 128)
    scale_shape = {"tensor": (1,), "channel": (n,), "block": blocks}.get(scales)
    scale = scale_shape and (torch.rand(scale_shape, generator=generator) + 0.25) * unit / 64
    return given_only(
        x=x,
        residual=residual if normalizes else None,
        norm_weight=randn(k).to(torch.float32 if fp32_norm_weight else dtype) if normalizes else None,
        weight=(weight * (64 if scale_shape else unit)).to(FP8 if scales else dtype),
        bias=bias and randn(n).to(torch.float32 if bias == "fp32" else dtype),
        weight_scale=scale,
        **scalars,
    )


NORM_KEYWORDS = {
    "fp32_norm_weight": st.booleans(),
    # Squares that eps outweighs, and squares that overflow fp16.
    "magnitude": st.sampled_from([1.0, 1e-3, 1e3]),
    "eps": st.sampled_from([1e-6, 1e-5, 0.5]),
    "weight_bias": st.sampled_from([0.0, 1.0, -0.25]),
}


@st.composite
def _keywords(draw, normalizes, device):
    gate = draw(st.integers(0, 2))
    scales = draw(st.none() | st.sampled_from(["unscaled", "tensor", "channel", "block"]))
    multiple = 16 if scales else 8
    # A result of a few columns can be small by chance, and a row's tolerance follows its largest element.
    columns = st.integers(24, 300) | st.sampled_from([1030] if device == "cpu" else [1030, 9001])
    common = {
        "batch": st.integers(0, 9) | st.integers(10, 70) | st.none(),
        "inner": st.just([]) | st.lists(st.integers(1, 3), max_size=2),
        "n": columns.map(lambda count: count * (2 if gate else 1)),
        "k": st.sampled_from([128, 576, 1024]) | st.integers(1, 60).map(lambda count: count * multiple),
        "dtype": st.sampled_from(FLOATS if device == "cpu" else HALVES),
        "bias": st.sampled_from([None, "same", "fp32"]),
        "frozen": st.booleans(),
    }
    return draw(st.fixed_dictionaries(common | (NORM_KEYWORDS if normalizes else {}))) | {
        "gate": gate,
        "scales": scales,
    }


def _bad(a):
    def with_k(k):
        names = [
            name for name in ("x", "residual", "norm_weight", "weight", "new_residual") if hasattr(a, name)
        ]
        return {name: resized(getattr(a, name), -1, k) for name in names}

    faults = {
        "x a scalar": a.x[0, 0, 0],
        "weight with another K": a.weight[:, 16:],
        "weight in e5m2": retyped(a.weight, torch.float8_e5m2),
        "weight of another 16-bit type": retyped(a.weight, torch.float16),
        "weight transposed": a.weight.new_empty(a.weight.shape[::-1]).T,
        "weight in FP8 with a K of 312": with_k(312),
        "weight with a K of 316": with_k(316)
        | {"weight": a.x.new_empty(len(a.weight), 316), "weight_scale": None},
        "weight with odd rows under a gate": a.weight[1:],
        "bias too short": a.bias[1:],
        "bias of another 16-bit type": retyped(a.bias, torch.float16),
        "gate unknown": 3,
        "weight_scale for 16-bit weights": {"weight": retyped(a.weight, a.x.dtype)},
        "weight_scale as a column": a.weight_scale.new_empty(len(a.weight), 1),
        "weight_scale with too few blocks": a.weight_scale[:, 1:],
        "out with too few rows": a.out[1:],
        "out as wide as without a gate": resized(a.out, -1, len(a.weight)),
        "out in fp32": retyped(a.out, torch.float32),
        "out on top of x": a.x[..., : a.out.shape[-1]],
    }
    if hasattr(a, "residual"):
        faults |= {
            "residual with too few rows": a.residual[1:],
            "residual in fp32": retyped(a.residual, torch.float32),
            "norm_weight too short": a.norm_weight[1:],
            "eps negative": -1e-6,
            "weight_bias infinite": math.inf,
            "new_residual with too few rows": a.new_residual[1:],
            "new_residual on top of residual": a.residual,
            "new_residual on top of x": a.x,
            "new_residual on top of out": {"out": a.new_residual[..., : a.out.shape[-1]]},
        }
    return faults


def _case(name, **full):
    normalizes = name != "linear"
    # "full" is not frozen, since the tests of launches produce each of its tensors late.
    full |= {"inner": (1,), "n": 264, "scales": "block", "bias": "fp32", "gate": 1, "frozen": False}
    # Variants allocate nothing, and a norm in fp16 has a temporary.
    dtype = torch.bfloat16 if normalizes else torch.float16
    variants = {
        "bare": {},
        "full": full,
        "frozen": {"n": 200, "k": 2056, "dtype": dtype, "bias": "same", "gate": 2, "frozen": True},
    }
    return Case(name, partial(make_linear, normalizes), partial(_keywords, normalizes), variants, _bad)


LINEAR = _case("linear")
ADD_RMSNORM_LINEAR = _case("add_rmsnorm_linear", fp32_norm_weight=True, eps=0.1, weight_bias=1.0)
