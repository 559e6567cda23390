"""Cases of sparse MLA."""

import math

import torch
from buffers import bits, poisoned
from hypothesis import strategies as st

from .attention import NUMBERS
from .case import (
    FLOATS,
    FP8,
    HALVES,
    INDEX_DTYPES,
    SCALE_FACTORS,
    Case,
    given_only,
    make_scale,
    resized,
    retyped,
)
from .mla import WGMMA

HOLES = ("none", "scattered", "last", "first", "runs")


def packed_rows(rows):
    """`[..., 576]` as the 656 bytes of a packed cache."""
    groups = rows[..., :512].float().unflatten(-1, (4, 128))
    scales = groups.abs().amax(-1, keepdim=True) / 448
    parts = (groups / scales).to(FP8).flatten(-2), scales[..., 0], rows[..., 512:].bfloat16()
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1)


def _holes(kind, tokens, k, generator):
    """Tokens have different shares of them, from none to nothing else."""
    first = torch.randint(4, (), generator=generator)
    share = torch.tensor([0.3, 0, 0.7, 1])[(first + torch.arange(tokens)) % 4, None]
    order = {
        "none": torch.ones(k),
        "scattered": torch.rand(tokens, k, generator=generator),
        "last": 1 - (torch.arange(k) + 1) / max(k, 1),
        "first": torch.arange(k) / max(k, 1),
        "runs": torch.rand(tokens, k // 70 + 1, generator=generator).repeat_interleave(70, 1)[:, :k],
    }[kind]
    return order < share


def make_sparse(
    *,
    batch=3,
    heads=16,
    k=150,
    dim=576,
    pe_dim=None,
    page_size=64,
    pool=400,
    holes="scattered",
    cache="as q",
    dtype=torch.bfloat16,
    slots_dtype=torch.int32,
    sinks=None,
    k_scale=None,
    v_scale=None,
    lse=False,
    scale=0.07,
    seed=0,
    **scalars,
):
    """The cache has at least `pool` slots, and those that no token names hold NaN."""
    generator = torch.Generator().manual_seed(seed)
    pages = math.ceil(pool / page_size)
    slots = torch.randint(pages * page_size, (batch, k), generator=generator)
    slots[_holes(holes, batch, k, generator)] = -1
    named = slots[slots >= 0].unique()
    rows = torch.randn(len(named), dim, generator=generator)
    if cache == "packed":
        sizes = 2 ** (3 * torch.rand(len(named), 9, 1, generator=generator) - 2)
        rows = packed_rows((rows.view(-1, 9, 64) * sizes).flatten(1))
    else:
        rows = rows.to(FP8 if cache == "fp8" else dtype)
    kv_cache = poisoned((pages, page_size, rows.shape[1]), rows.dtype)
    bits(kv_cache).flatten(0, 1)[named] = bits(rows)

    q = torch.randn(batch, heads, dim, generator=generator).to(dtype)
    sinks_dtype = torch.float32 if sinks == "fp32" else dtype
    return given_only(
        q=q[..., : dim - (pe_dim or 0)].contiguous(),
        kv_cache=kv_cache,
        slots=slots.to(slots_dtype),
        scale=scale,
        q_pe=None if pe_dim is None else q[..., dim - pe_dim :].contiguous(),
        sinks=(2 + 2 * torch.randn(heads, generator=generator)).to(sinks_dtype) if sinks else None,
        k_scale=make_scale(k_scale, 1, generator),
        v_scale=make_scale(v_scale, 1, generator),
        lse=poisoned((batch, heads), torch.float32) if lse else None,
        **scalars,
    )


@st.composite
def _strategy(draw, device):
    cache = draw(st.sampled_from(["packed", "as q", "fp8"]))
    dims = st.sampled_from([576, 576, 320]) | st.integers(1, 72).map(lambda n: 8 * n)
    dim = 576 if cache == "packed" else draw(dims)
    any_value_dim = st.integers(1, min(dim, 512) // 8).map(lambda n: 8 * n)
    scales = st.sampled_from([None, "scalar", "one"])
    strategies = {
        "batch": st.integers(1, 5),
        "heads": st.sampled_from([16, 1, 3, 8, 20, 32, 40, 64, 128]),
        "k": st.sampled_from([64, 0, 1, 31, 32, 33, 65, 128, 512]) | st.integers(0, 600),
        "value_dim": st.just({576: 512, 320: 256}[dim]) if dim in (576, 320) else any_value_dim,
        "pe_dim": st.none() | st.just(64 * (dim > 64)) | st.integers(0, dim // 8 - 1).map(lambda n: 8 * n),
        "page_size": st.sampled_from([64, 1, 3, 16, 100]),
        "holes": st.sampled_from(HOLES),
        "dtype": st.sampled_from(FLOATS if device == "cpu" else HALVES),
        "slots_dtype": INDEX_DTYPES,
        "sinks": st.sampled_from([None, "fp32", "as q"]),
        "k_scale": scales,
        "v_scale": scales,
        "k_scale_factor": SCALE_FACTORS,
        "v_scale_factor": SCALE_FACTORS,
        "lse": st.booleans(),
        "batch_invariant": st.sampled_from([False, False, False, True]),
        "tactic": st.sampled_from([WGMMA, 0]),
        "scale": st.sampled_from([0.07, 0.02, -0.05, 0.0]),
    }
    return draw(st.fixed_dictionaries(strategies)) | {"dim": dim, "cache": cache}


def _bad(a):
    plain = a.q.new_empty(7, 64, 576)
    return {
        "q of four dimensions": {"q": a.q[:, None], "q_pe": a.q_pe[:, None]},
        "q with 129 heads": {"q": resized(a.q, 1, 129), "q_pe": resized(a.q_pe, 1, 129)},
        "q too narrow for a packed cache": resized(a.q, -1, 256),
        "q_pe with fewer heads": a.q_pe[:, 1:],
        "kv_cache packed for the indexer": resized(a.kv_cache, -1, 132),
        "kv_cache of plain bytes": resized(a.kv_cache, -1, 576),
        "kv_cache packed with a last stride of 2": a.kv_cache.new_empty(7, 64, 656, 2)[..., 0],
        "kv_cache of another head size": resized(plain, -1, 320),
        "kv_cache of another 16-bit type": retyped(plain, torch.float16),
        "kv_cache with empty pages": resized(a.kv_cache, 1, 0),
        "kv_cache with 2^31 slots": a.kv_cache[:1].expand(2**25, -1, -1),
        "slots for fewer tokens": a.slots[1:],
        "slots of one dimension": a.slots[:, 0],
        "value_dim 256 with a packed cache": 256,
        "value_dim 12": {"kv_cache": plain, "value_dim": 12},
        "scale infinite": math.inf,
        "sinks too few": a.sinks[1:],
        "k_scale for each head": a.sinks,
        "lse with too few heads": a.lse[..., 1:],
        "out on top of q": a.q,
    }


_SCALES = {"k_scale": "one", "v_scale": "scalar"}
_FULL = {"cache": "packed", "heads": 8, "value_dim": 512, "pe_dim": 64, "sinks": "fp32", "lse": True}

SPARSE_MLA = Case(
    "sparse_mla",
    make_sparse,
    _strategy,
    variants={
        "bare": {},
        "full": _FULL | _SCALES | {"batch_invariant": False, "tactic": 0},
        "fp8": _SCALES | {"cache": "fp8", "dtype": torch.float16},
        "numbers": NUMBERS | {"pe_dim": 64},
        "many heads": {"heads": 128, "holes": "runs", "k": 300, "tactic": WGMMA},
        "many heads packed": {"cache": "packed", "heads": 64, "holes": "runs", "k": 300, "tactic": WGMMA},
    },
    bad=_bad,
)
