"""Cases of writes into a paged cache."""

import math

import torch
from hypothesis import strategies as st

from .case import (
    FLOATS,
    FP8,
    INDEX_DTYPES,
    SCALE_FACTORS,
    SCALE_KINDS,
    Case,
    given_only,
    make_scale,
    resized,
    retyped,
)


def _rows(shape, dtype, generator):
    """Magnitudes from below FP8's smallest to above its largest."""
    exponents = torch.randint(-12, 11, shape, generator=generator)
    return (torch.randn(shape, generator=generator) * 2.0**exponents).to(dtype)


def _cache(shape, dtype, fp8, generator):
    return torch.randn(shape, generator=generator).to(FP8 if fp8 else dtype)


def _slots(tokens, page_size, dtype, generator):
    """The number of pages, and distinct slots in them. Every third token is skipped."""
    pages = math.ceil(tokens / page_size) + 2
    slots = torch.randperm(pages * page_size, generator=generator)[:tokens]
    slots[2::6], slots[5::6] = -1, torch.iinfo(dtype).min
    return pages, slots.to(dtype)


def make_append_cache(
    *,
    batch=7,
    spare_rows=0,
    entry=(2, 64),
    pe_dim=None,
    page_size=16,
    dtype=torch.bfloat16,
    fp8=False,
    slots_dtype=torch.int64,
    scale=None,
    scale_factor=None,
    seed=0,
):
    """`entry` is the shape of a row of x, and `pe_dim` adds to its last size in the cache."""
    generator = torch.Generator().manual_seed(seed)
    pages, slots = _slots(batch, page_size, slots_dtype, generator)
    return given_only(
        x=_rows((batch + spare_rows, *entry), dtype, generator),
        cache=_cache(
            (pages, page_size, *entry[:-1], *[n + (pe_dim or 0) for n in entry[-1:]]), dtype, fp8, generator
        ),
        slots=slots,
        x_pe=None if pe_dim is None else _rows((batch + spare_rows, *entry[:-1], pe_dim), dtype, generator),
        scale_factor=scale_factor,
        scale=make_scale(scale, entry[0] if len(entry) == 2 else 1, generator),
    )


def make_append_kv(
    *,
    batch=7,
    spare_rows=0,
    heads=2,
    dim=64,
    value_dim=None,
    page_size=16,
    dtype=torch.bfloat16,
    fp8=False,
    slots_dtype=torch.int64,
    k_scale=None,
    v_scale=None,
    seed=0,
    **factors,
):
    """With a `value_dim`, V has a pool of its own."""
    generator = torch.Generator().manual_seed(seed)
    pages, slots = _slots(batch, page_size, slots_dtype, generator)
    pool = (pages, page_size, heads) if value_dim else (pages, 2, page_size, heads)
    return given_only(
        k=_rows((batch + spare_rows, heads, dim), dtype, generator),
        v=_rows((batch + spare_rows, heads, value_dim or dim), dtype, generator),
        kv_cache=_cache((*pool, dim), dtype, fp8, generator),
        slots=slots,
        v_cache=_cache((*pool, value_dim), dtype, fp8, generator) if value_dim else None,
        k_scale=make_scale(k_scale, heads, generator),
        v_scale=make_scale(v_scale, heads, generator),
        **factors,
    )


def make_append_packed(
    *,
    batch=7,
    spare_rows=0,
    widths=(128,),
    page_size=16,
    dtype=torch.bfloat16,
    slots_dtype=torch.int64,
    pow2_scales=None,
    seed=0,
):
    """`widths` are those of x and x_pe. Some rows are small enough for the floor on the scale."""
    generator = torch.Generator().manual_seed(seed)
    pages, slots = _slots(batch, page_size, slots_dtype, generator)
    rows = _rows((batch + spare_rows, sum(widths)), dtype, generator)
    rows[3::7] *= 2.0**-24
    shape = (pages, page_size, 132 if widths == (128,) else 656)
    return given_only(
        x=rows[:, : widths[0]],
        cache=torch.randint(256, shape, dtype=torch.uint8, generator=generator),
        slots=slots,
        x_pe=rows[:, widths[0] :] if len(widths) > 1 else None,
        pow2_scales=pow2_scales,
    )


def make_rope_append_kv(
    *,
    q_heads=6,
    rotary_dim=None,
    fp32_cos_sin=False,
    sin_apart=False,
    positions_dtype=torch.int64,
    q_norm=None,
    k_norm=None,
    interleaved=None,
    eps=None,
    seed=0,
    **keywords,
):
    """`q_norm` and `k_norm` are None, "same" or "fp32". A `positions_dtype` of None gives no positions.

    Other keywords are those of `make_append_kv`.
    """
    values = make_append_kv(**keywords, seed=seed)
    generator = torch.Generator().manual_seed(seed + 1000)
    (tokens, _, dim), dtype = values["k"].shape, values["k"].dtype
    angles = (
        2
        * math.pi
        * torch.rand(max(50, tokens), (dim if rotary_dim is None else rotary_dim) // 2, generator=generator)
    )

    def weight(kind):
        return kind and torch.randn(dim, generator=generator).to(torch.float32 if kind == "fp32" else dtype)

    cos, sin = (x.to(torch.float32 if fp32_cos_sin else dtype) for x in (angles.cos(), angles.sin()))
    values = given_only(
        q=torch.randn(tokens, q_heads, dim, generator=generator).to(dtype),
        # Of one magnitude, so that no element hides the error in its partner.
        **values | {"k": torch.randn(values["k"].shape, generator=generator).to(dtype)},
        positions=torch.randint(len(angles), (tokens,), generator=generator).to(
            positions_dtype or torch.int64
        ),
        cos_sin=cos if sin_apart else torch.cat([cos, sin], 1),
        sin=sin if sin_apart else None,
        interleaved=interleaved,
        q_norm=weight(q_norm),
        k_norm=weight(k_norm),
        eps=eps,
    )
    return values if positions_dtype else values | {"positions": None}


_WIDTHS = st.sampled_from([64, 128, 576]) | st.integers(1, 130)
_HEADS = st.integers(1, 8)
_COMMON = {
    "batch": st.integers(0, 40),
    "spare_rows": st.sampled_from([0, 0, 3]),
    "page_size": st.sampled_from([16, 1, 3, 64]),
    "dtype": st.sampled_from(FLOATS),
    "fp8": st.booleans(),
    "slots_dtype": INDEX_DTYPES,
}
_APPEND_CACHE = {
    "entry": st.tuples(_HEADS, _WIDTHS) | st.tuples(_WIDTHS),
    "pe_dim": st.none() | st.sampled_from([64, 0, 8, 5]),
    "scale": SCALE_KINDS,
    "scale_factor": SCALE_FACTORS,
}
_APPEND_KV = {
    "heads": _HEADS,
    "dim": _WIDTHS,
    "value_dim": st.none() | _WIDTHS,
    "k_scale": SCALE_KINDS,
    "v_scale": SCALE_KINDS,
    "k_scale_factor": SCALE_FACTORS,
    "v_scale_factor": SCALE_FACTORS,
}
_APPEND_PACKED = {name: x for name, x in _COMMON.items() if name != "fp8"} | {
    "widths": st.sampled_from([(128,), (576,), (512, 64)]),
    "pow2_scales": st.booleans(),
}

_EVEN_WIDTHS = st.sampled_from([64, 96, 128, 256, 512]) | st.integers(1, 65).map(lambda pairs: 2 * pairs)
_NORM_KINDS = st.sampled_from([None, "same", "fp32"])
_ROPE = {
    "q_heads": st.integers(1, 9),
    "dim": _EVEN_WIDTHS,
    "value_dim": st.none() | _EVEN_WIDTHS,
    "fp32_cos_sin": st.booleans(),
    "sin_apart": st.booleans(),
    "positions_dtype": INDEX_DTYPES | st.none(),
    "q_norm": _NORM_KINDS,
    "k_norm": _NORM_KINDS,
    "interleaved": st.booleans(),
    "eps": st.sampled_from([1e-6, 0.5]),
}


@st.composite
def _rope_keywords(draw):
    keywords = draw(st.fixed_dictionaries(_COMMON | _APPEND_KV | _ROPE))
    pairs = keywords["dim"] // 2
    return keywords | {"rotary_dim": 2 * draw(st.sampled_from([pairs, pairs // 2]) | st.integers(0, pairs))}


def _bad_append_cache(a):
    return {
        "cache with fewer heads": a.cache[:, :, 1:],
        "cache with narrower heads": a.cache[..., 8:],
        "cache as wide as x alone": a.cache[..., : a.x.shape[-1]],
        "x_pe with fewer rows": a.x_pe[1:],
        "x_pe of another 16-bit type": retyped(a.x_pe, torch.float16),
        "x a vector beside x_pe": a.x[:, 0, 0],
        "scale_factor 0": 0.0,
        "cache of another 16-bit type": retyped(a.cache, torch.float16),
        "cache in e5m2": retyped(a.cache, torch.float8_e5m2),
        "slots for more rows than there are": resized(a.slots, 0, len(a.x) + 1),
        "scale of three elements": resized(a.scale, 0, 3),
    }


def _bad_append_kv(a):
    def joint(halves, dim):
        return {"kv_cache": a.kv_cache.new_empty(3, halves, 16, 2, dim), "v_cache": None}

    return {
        "k with more dimensions": a.k[None],
        "v with fewer rows": a.v[1:],
        "v with fewer heads": a.v[:, 1:],
        "v of another 16-bit type": retyped(a.v, torch.float16),
        "kv_cache with narrower heads": a.kv_cache[..., 8:],
        "kv_cache of K alone with no v_cache": {"v_cache": None, "v": a.k},
        "kv_cache in three parts": joint(3, 64) | {"v": a.k},
        "v narrower than the pool it shares with k": joint(2, 64),
        "v_cache on top of kv_cache": a.kv_cache[..., : a.v.shape[-1]],
        "v_cache alone in FP8": retyped(a.v_cache, FP8),
        "v_cache with fewer pages": a.v_cache[1:],
        "v_cache with smaller pages": a.v_cache[:, 1:],
        "v_cache with narrower heads": a.v_cache[..., 8:],
        "slots for more rows than there are": resized(a.slots, 0, len(a.k) + 1),
        "k_scale of three elements": resized(a.k_scale, 0, 3),
        "k_scale_factor infinite": math.inf,
        "v_scale empty": a.v_scale[:0],
    }


def _bad_append_packed(a):
    keys = {"x": a.x[:, :128], "x_pe": None}
    return {
        "x with heads": a.x[:, None],
        "x with the RoPE key beside x_pe": resized(a.x, 1, 576),
        "x without a RoPE key": {"x_pe": None},
        "x too wide for an indexer's cache": {"cache": resized(a.cache, 2, 132), "x_pe": None},
        "x_pe for an indexer's cache": {"cache": resized(a.cache, 2, 132), "x": a.x[:, :128]},
        "x_pe narrower": a.x_pe[:, 8:],
        "x_pe of another 16-bit type": retyped(a.x_pe, torch.float16),
        "cache of 576 bytes a token": a.cache[..., :576],
        "cache in FP8": a.cache.view(FP8),
        "cache misaligned": resized(a.cache, 2, 658)[..., :656],
        "cache with gaps in an indexer's page": keys | {"cache": a.cache[..., :132]},
        "slots for more rows than there are": resized(a.slots, 0, len(a.x) + 1),
    }


def _bad_rope_append_kv(a):
    return _bad_append_kv(a) | {
        "q with more dimensions": a.q[None],
        "q with an odd head size": a.q[..., 1:],
        "q with a head size of 514": resized(a.q, 2, 514),
        "k with fewer rows than q": a.k[1:],
        "k with narrower heads than q": a.k[..., 8:],
        "k of another 16-bit type": retyped(a.k, torch.float16),
        "v with an odd head size": {"v": a.v[..., 1:], "v_cache": a.v_cache[..., 1:]},
        "positions too short": a.positions[1:],
        "cos_sin of an odd width": {"cos_sin": a.cos_sin[:, 1:], "sin": None},
        "cos_sin wider than a head": {"cos_sin": resized(a.cos_sin, 1, 66), "sin": None},
        "cos_sin wider than half a head": dict.fromkeys(["cos_sin", "sin"], resized(a.sin, 1, 33)),
        "cos_sin too short for no positions": {"cos_sin": a.cos_sin[:3], "sin": a.sin[:3], "positions": None},
        "sin with fewer rows": a.sin[1:],
        "sin alone in q's dtype": retyped(a.sin, a.q.dtype),
        "cos_sin of another 16-bit type": retyped(a.cos_sin, torch.float16),
        "q_norm too short": a.q_norm[1:],
        "k_norm of another 16-bit type": retyped(a.k_norm, torch.float16),
        "eps negative": -1e-6,
        "out with too few heads": a.out[:, 1:],
        "out in fp32": retyped(a.out, torch.float32),
        "out on top of k": {"k": a.out[:, :2]},
    }


APPEND_CACHE = Case(
    "append_cache",
    make_append_cache,
    lambda device: st.fixed_dictionaries(_COMMON | _APPEND_CACHE),
    variants={
        "bare": {},
        "full": {"scale": "per head", "spare_rows": 2, "pe_dim": 16},
        "numbers": {"fp8": True, "scale_factor": 0.3, "entry": (512,), "pe_dim": 64},
        "fp8": {"fp8": True, "scale": "one", "entry": (576,)},
    },
    bad=_bad_append_cache,
    bitwise=True,
)

APPEND_KV = Case(
    "append_kv",
    make_append_kv,
    lambda device: st.fixed_dictionaries(_COMMON | _APPEND_KV),
    variants={
        "bare": {},
        "full": {"value_dim": 48, "k_scale": "per head", "v_scale": "one", "spare_rows": 2},
        "numbers": {"k_scale_factor": 0.3, "v_scale_factor": 7.0},
        "fp8": {"fp8": True, "k_scale": "one", "v_scale": "per head"},
    },
    bad=_bad_append_kv,
    bitwise=True,
)

APPEND_PACKED = Case(
    "append_packed",
    make_append_packed,
    lambda device: st.fixed_dictionaries(_APPEND_PACKED),
    variants={"bare": {}, "full": {"widths": (512, 64), "pow2_scales": True, "spare_rows": 2}},
    bad=_bad_append_packed,
    bitwise=True,
    packed=("cache",),
)

ROPE_APPEND_KV = Case(
    "rope_append_kv",
    make_rope_append_kv,
    lambda device: _rope_keywords(),
    variants={
        "bare": {},
        "full": APPEND_KV.variants["full"]
        | {"rotary_dim": 32, "fp32_cos_sin": True, "sin_apart": True, "interleaved": True}
        | {"q_norm": "same", "k_norm": "fp32", "eps": 0.1},
        "numbers": APPEND_KV.variants["numbers"] | {"fp8": True, "positions_dtype": None},
        "fp8": APPEND_KV.variants["fp8"] | {"dim": 128, "q_norm": "same", "k_norm": "same"},
    },
    bad=_bad_rope_append_kv,
)
