"""Cases of routing and top-k."""

import math
from functools import partial

import torch
from hypothesis import strategies as st

from .case import FLOATS, INDEX_DTYPES, Case, given_only, resized, retyped

EXPERT_COUNTS = [1, 8, 60, 128, 160, 256, 384, 512, 1000, 1024]

# A GPU's scores are within about 1e-6, and a group adds two of them.
NEAR_TIE = 5e-6


SCORES = {
    "topk_softmax": lambda logits: logits.softmax(-1),
    "topk_sigmoid": torch.sigmoid,
    "topk_sqrt_softplus": lambda logits: logits.exp().log1p().sqrt(),
}


def _near_ties(name, logits, bias, k, groups, top_groups):
    """The rows in which the rounding of the scores could decide the ids or their order."""

    def crowded(values, count):
        best = values.topk(min(count + 1, values.shape[-1])).values
        return (best[:, :-1] - best[:, 1:] < NEAR_TIE).any(-1)

    values = SCORES[name](logits.double()) + bias
    grouped = values.unflatten(-1, (groups, -1))
    merits = grouped.topk(min(2, grouped.shape[-1])).values.sum(-1)
    best = merits.topk(top_groups).indices
    competing = grouped.take_along_dim(best[..., None], 1).flatten(1)
    return crowded(merits, top_groups) | crowded(competing, k)


def make_routing(
    name,
    *,
    batch=3,
    experts=96,
    k=6,
    dtype=torch.bfloat16,
    bias=None,
    ties=False,
    padding=False,
    seed=0,
    **scalars,
):
    """`bias` is a dtype. With one, rows that hold a near tie are drawn again, so ids must always match."""
    generator = torch.Generator().manual_seed(seed)

    def draw(rows):
        return torch.randn(rows, experts, generator=generator).to(dtype)

    logits = draw(batch)
    if bias is None:
        logits = (2 * logits).round() if ties else 3 * logits
    else:
        bias = (0.1 * torch.randn(experts, generator=generator)).to(bias)
        grouping = scalars.get("groups", 1), scalars.get("top_groups", 1)
        while (unsettled := _near_ties(name, logits, bias, k, *grouping)).any():
            logits[unsettled] = draw(int(unsettled.sum()))
    padding = torch.rand(batch, generator=generator) < 0.3 if padding else None
    if padding is not None:
        padding[:1], padding[1:2] = False, True
    return given_only(logits=logits, k=k, bias=bias, padding=padding, **scalars)


@st.composite
def _routing_keywords(draw):
    experts = draw(st.sampled_from(EXPERT_COUNTS) | st.integers(1, 1024))
    groups = draw(st.sampled_from([count for count in range(1, 33) if experts % count == 0]))
    top_groups = draw(st.integers(1, groups))
    return {
        "batch": draw(st.integers(0, 9)),
        "experts": experts,
        "k": draw(st.integers(1, min(32, experts // groups * top_groups))),
        "groups": groups,
        "top_groups": top_groups,
        "dtype": draw(st.sampled_from(FLOATS)),
        "bias": draw(st.none() | st.sampled_from(FLOATS)),
        "ties": draw(st.booleans()),
        "padding": draw(st.booleans()),
        "renormalize": draw(st.booleans()),
        "scale": draw(st.sampled_from([1.0, 2.5, -0.3])),
    }


def _unmergeable(tensor):
    return tensor.new_empty(2, len(tensor) + 1, *tensor.shape[1:])[:, 1:]


def _bad_routing(a):
    return {
        "logits a scalar": a.logits[0, 0],
        "logits with no experts": resized(a.logits, 1, 0),
        "logits with too many experts": resized(a.logits, 1, 1025),
        "logits whose rows do not merge": _unmergeable(a.logits),
        "k zero": 0,
        "k past the limit": 33,
        "k past the experts": {"logits": a.logits[:, :4], "bias": a.bias[:4], "groups": 1, "top_groups": 1},
        "k past the top groups": {"groups": 24, "top_groups": 1},
        "groups zero": 0,
        "groups past the limit": 48,
        "groups unequal": 7,
        "top_groups zero": 0,
        "top_groups past the groups": 9,
        "scale infinite": math.inf,
        "bias too short": a.bias[1:],
        "padding too short": a.padding[1:],
        "weights too narrow": a.weights[:, 1:],
        "weights in bf16": retyped(a.weights, torch.bfloat16),
        "ids in int64": retyped(a.ids, torch.int64),
        "ids on top of weights": a.weights.view(torch.int32),
    }


def _routing_case(name, renormalize):
    full = {"renormalize": renormalize, "scale": 2.5, "bias": torch.float32, "groups": 8, "top_groups": 3}
    return Case(
        name,
        partial(make_routing, name),
        lambda device: _routing_keywords(),
        variants={"bare": {}, "full": full | {"padding": True}},
        bad=_bad_routing,
    )


TOPK_SOFTMAX = _routing_case("topk_softmax", renormalize=False)
TOPK_SIGMOID = _routing_case("topk_sigmoid", renormalize=True)
TOPK_SQRT_SOFTPLUS = _routing_case("topk_sqrt_softplus", renormalize=True)


def _nearly_equal(noise):
    return 1 + (2 * noise).round() * torch.finfo(noise.dtype).eps


def _special(noise):
    values = [0.0, -0.0, math.nan, -math.nan, math.inf, -math.inf, torch.finfo(noise.dtype).tiny / 2, -1.0]
    return noise.new_tensor(values)[(noise * 100).long() % len(values)]


# Normal noise -> a row.
PATTERNS = {
    "random": lambda noise: noise,
    "nearly equal": _nearly_equal,
    "mostly -inf": lambda noise: noise.masked_fill(noise < 3, -math.inf),
    "constant": lambda noise: torch.full_like(noise, -1.5),
    "rising": lambda noise: torch.linspace(-4, 4, len(noise)),
    "falling": lambda noise: torch.linspace(4, -4, len(noise)),
    "signed zeros": lambda noise: noise * 0,
    "a few NaNs": lambda noise: noise.masked_fill(noise < -3, -math.nan),
    "special": _special,
}


def make_topk(
    *,
    batch=3,
    columns=1500,
    k=40,
    dtype=torch.float32,
    patterns=("random",),
    lengths=None,
    block_tables=None,
    page_size=16,
    requests=None,
    starts=None,
    seed=0,
    **scalars,
):
    """Rows take the `patterns` in turn. The index tensors are given as dtypes. +inf lies around each row."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(batch, columns, generator=generator).to(dtype)
    for i, row in enumerate(x):
        row.copy_(PATTERNS[patterns[i % len(patterns)]](row))
    if lengths is not None:
        edges = torch.tensor([0, 1, k - 1, k, k + 1, columns]).clamp(0, columns)
        drawn = torch.randint(columns + 1, (batch,), generator=generator)
        kinds = torch.randint(2 * len(edges), (batch,), generator=generator)
        lengths = torch.where(kinds < len(edges), edges[kinds % len(edges)], drawn).to(lengths)
        x.masked_fill_(torch.arange(columns) >= lengths[:, None], math.inf)
    if starts is not None:
        room = columns - (0 if lengths is None else lengths)
        scalars["starts"] = (torch.rand(batch, generator=generator) * room).to(starts)
        for row, start in zip(x, scalars["starts"].tolist(), strict=True):
            row.copy_(row.roll(start))[:start] = math.inf
    if block_tables is not None:
        shape = batch if requests is None else 2, -(-columns // page_size)
        pages = torch.randperm(3 * math.prod(shape), generator=generator)[: math.prod(shape)]
        scalars |= {"block_tables": pages.view(shape).to(block_tables), "page_size": page_size}
        if requests is not None:
            scalars["requests"] = torch.randint(2, (batch,), generator=generator).to(requests)
    return given_only(x=x, k=k, lengths=lengths, **scalars)


def _topk_strategy(device):
    return st.fixed_dictionaries(
        {
            "batch": st.integers(0, 5),
            "columns": st.integers(0, 1100) | st.integers(1000, 20000),
            "k": st.integers(0, 40) | st.integers(1, 4096),
            "dtype": st.sampled_from(FLOATS),
            "patterns": st.lists(st.sampled_from(list(PATTERNS)), min_size=1, max_size=5),
            "lengths": st.none() | INDEX_DTYPES,
            "block_tables": st.none() | INDEX_DTYPES,
            "page_size": st.sampled_from([1, 7, 64]),
            "requests": st.none() | INDEX_DTYPES,
            "starts": st.none() | INDEX_DTYPES,
            "with_values": st.sampled_from([True, True, False]),
            "sorted": st.booleans(),
        }
    )


def _bad_topk(a):
    return {
        "x a scalar": a.x[0, 0],
        "x with too many columns": resized(a.x, 1, 2**20 + 1),
        "x whose rows do not merge": _unmergeable(a.x),
        "k negative": -1,
        "k past the limit": 4097,
        "lengths too short": a.lengths[1:],
        "block_tables with too few rows": {"requests": None},
        "page_size zero": 0,
        "page_size without a table": {"block_tables": None, "requests": None},
        "requests without a table": {"block_tables": None, "page_size": 1},
        "requests too short": a.requests[1:],
        "starts too short": a.starts[1:],
        "values not wanted": {"with_values": False},
        "values too narrow": a.values[:, 1:],
        "values in fp32": retyped(a.values, torch.float32),
        "values on top of x": a.x[:, : a.k],
        "ids in int64": retyped(a.ids, torch.int64),
        "ids with too few rows": a.ids[1:],
    }


TOPK = Case(
    "topk",
    make_topk,
    _topk_strategy,
    variants={
        "bare": {"columns": 200, "k": 7},
        "full": {"dtype": torch.bfloat16, "sorted": False, "with_values": True}
        | dict.fromkeys(["lengths", "block_tables", "requests", "starts"], torch.int32),
    },
    bad=_bad_topk,
    bitwise=True,
)
