"""Cases of writes into a paged cache."""

import math

import torch
from hypothesis import strategies as st

from .case import FLOATS, FP8, INDEX_DTYPES, SCALE_KINDS, Case, given_only, make_scale, resized, retyped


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
    page_size=16,
    dtype=torch.bfloat16,
    fp8=False,
    slots_dtype=torch.int64,
    scale=None,
    seed=0,
):
    generator = torch.Generator().manual_seed(seed)
    pages, slots = _slots(batch, page_size, slots_dtype, generator)
    return given_only(
        x=_rows((batch + spare_rows, *entry), dtype, generator),
        cache=_cache((pages, page_size, *entry), dtype, fp8, generator),
        slots=slots,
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
    )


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
_APPEND_CACHE = {"entry": st.tuples(_HEADS, _WIDTHS) | st.tuples(_WIDTHS), "scale": SCALE_KINDS}
_APPEND_KV = {
    "heads": _HEADS,
    "dim": _WIDTHS,
    "value_dim": st.none() | _WIDTHS,
    "k_scale": SCALE_KINDS,
    "v_scale": SCALE_KINDS,
}


def _bad_append_cache(a):
    return {
        "cache with fewer heads": a.cache[:, :, 1:],
        "cache with narrower heads": a.cache[..., 8:],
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
        "v_scale empty": a.v_scale[:0],
    }


APPEND_CACHE = Case(
    "append_cache",
    make_append_cache,
    lambda device: st.fixed_dictionaries(_COMMON | _APPEND_CACHE),
    variants={
        "bare": {},
        "full": {"scale": "per head", "spare_rows": 2},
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
        "fp8": {"fp8": True, "k_scale": "one", "v_scale": "per head"},
    },
    bad=_bad_append_kv,
    bitwise=True,
)
