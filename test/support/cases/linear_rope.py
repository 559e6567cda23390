"""Cases of the QKV product with RoPE and the cache write."""

import math
from functools import partial

import torch
from hypothesis import strategies as st

from .cache import make_rope_append_kv
from .case import FLOATS, HALVES, INDEX_DTYPES, SCALE_FACTORS, SCALE_KINDS, Case, resized, retyped
from .linear import NORM_KEYWORDS, make_linear

_OF_LINEAR = {"k", "scales", "bias", "frozen", *NORM_KEYWORDS}


def make_linear_rope(
    normalizes,
    *,
    batch=7,
    spare_rows=0,
    q_heads=2,
    heads=2,
    dim=64,
    v_apart=False,
    dtype=torch.bfloat16,
    seed=0,
    **others,
):
    """Other keywords are those of `make_linear` and `make_rope_append_kv`."""
    of_linear = {name: others.pop(name) for name in _OF_LINEAR & others.keys()}
    n, shared = (q_heads + 2 * heads) * dim, {"dtype": dtype, "seed": seed}
    product = make_linear(normalizes, batch=batch + spare_rows, n=n, **shared, **of_linear)
    rope = make_rope_append_kv(
        batch=batch,
        spare_rows=spare_rows,
        heads=heads,
        dim=dim,
        value_dim=dim if v_apart else None,
        **shared,
        **others,
    )
    return product | {name: x for name, x in rope.items() if name not in ("q", "k", "v")}


@st.composite
def _keywords(draw, normalizes, device):
    """An FP8 cache has tests of its own: a product's last bits move too many of its values by a step."""
    common = {
        "batch": st.integers(0, 9) | st.integers(10, 70),
        "spare_rows": st.sampled_from([0, 0, 3]),
        "q_heads": st.integers(1, 9),
        "heads": st.integers(1, 3),
        "dim": st.sampled_from([64, 128, 64, 128, 256, 96, 34]),
        "k": st.sampled_from([128, 576, 1024]) | st.integers(1, 40).map(lambda count: 16 * count),
        "dtype": st.sampled_from(FLOATS if device == "cpu" else HALVES),
        "scales": st.none() | st.sampled_from(["tensor", "channel", "block"]),
        "bias": st.sampled_from([None, "same", "fp32"]),
        "frozen": st.booleans(),
        "page_size": st.sampled_from([16, 1, 3, 64]),
        "v_apart": st.booleans(),
        "slots_dtype": INDEX_DTYPES,
        "positions_dtype": INDEX_DTYPES | st.none(),
        "fp32_cos_sin": st.booleans(),
        "sin_apart": st.booleans(),
        "k_scale": SCALE_KINDS,
        "v_scale": SCALE_KINDS,
        "k_scale_factor": SCALE_FACTORS,
        "v_scale_factor": SCALE_FACTORS,
    }
    keywords = draw(st.fixed_dictionaries(common | (NORM_KEYWORDS if normalizes else {})))
    return keywords | {"rotary_dim": draw(st.sampled_from([None, None, None, 16]))}


def _bad(a):
    faults = {
        "x with more dimensions": a.x[None],
        "weight with another K": a.weight[:, 16:],
        "weight with part of a head": {"weight": a.weight[8:], "bias": None},
        "weight with no rows for q": {"weight": a.weight[128:], "bias": None, "weight_scale": None},
        "bias too short": a.bias[1:],
        "kv_cache with an odd head size": a.kv_cache[..., 1:],
        "kv_cache of K alone with no v_cache": {"v_cache": None},
        "kv_cache of another 16-bit type": retyped(a.kv_cache, torch.float16),
        "v_cache with narrower heads": a.v_cache[..., 8:],
        "v_cache on top of kv_cache": a.kv_cache,
        "slots for more rows than there are": resized(a.slots, 0, len(a.x) + 1),
        "positions too short": a.positions[1:],
        "cos_sin wider than a head": {"cos_sin": resized(a.cos_sin, 1, 66), "sin": None},
        "sin with fewer rows": a.sin[1:],
        "k_scale of three elements": resized(a.k_scale, 0, 3),
        "v_scale_factor infinite": math.inf,
        "out with too few heads": a.out[:, 1:],
        "out in fp32": retyped(a.out, torch.float32),
        "out on top of x": a.x[:, :128].unflatten(1, (2, 64)),
    }
    if hasattr(a, "residual"):
        faults |= {
            "residual with too few rows": a.residual[1:],
            "eps negative": -1e-6,
            "new_residual on top of residual": a.residual,
        }
    return faults


def _case(name, **full):
    normalizes = name.startswith("add_rmsnorm")
    full |= {"scales": "block", "bias": "fp32", "frozen": False, "spare_rows": 2, "v_apart": True}
    full |= {"fp32_cos_sin": True, "sin_apart": True, "k_scale": "per head", "v_scale": "one"}
    numbers = {"k_scale_factor": 0.3, "v_scale_factor": 7.0, "positions_dtype": None, "frozen": True}
    variants = {"bare": {}, "full": full, "numbers": numbers}
    return Case(name, partial(make_linear_rope, normalizes), partial(_keywords, normalizes), variants, _bad)


LINEAR_ROPE_APPEND_KV = _case("linear_rope_append_kv")
ADD_RMSNORM_LINEAR_ROPE_APPEND_KV = _case(
    "add_rmsnorm_linear_rope_append_kv", fp32_norm_weight=True, eps=0.1, weight_bias=1.0
)
