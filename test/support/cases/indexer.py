"""The case of sparse MLA's indexer."""

import math

import torch
from buffers import poisoned
from hypothesis import strategies as st

from torch_fi_ops import reference

from .case import FP8, HALVES, INDEX_DTYPES, Case, resized, retyped


def make_indexer_scores(
    *,
    batch=3,
    q_len=1,
    spare_rows=0,
    heads=64,
    max_len=150,
    page_size=64,
    dtype=torch.bfloat16,
    index_dtype=torch.int32,
    lengths=None,
    q_lens=None,
    seed=0,
):
    """Requests have `q_len` tokens on average. What no token sees in the cache or table is poison."""
    generator = torch.Generator().manual_seed(seed)
    if lengths is None:
        lengths = torch.randint(max_len + 1, (batch,), generator=generator).tolist()
        lengths[:1] = [max_len][:batch]
    batch = len(lengths)
    if q_lens is None:
        cuts = torch.randint(batch * q_len + 1, (max(batch - 1, 0),), generator=generator).sort().values
        q_lens = torch.tensor([0, *cuts, batch * q_len]).diff()[:batch].tolist() if q_len > 1 else [1] * batch
    tokens, width = sum(q_lens) + spare_rows, math.ceil(max_len / page_size)

    pages = torch.randperm(batch * width + 2, generator=generator)
    table = pages[2:].view(batch, width)
    places = torch.arange(width * page_size).expand(batch, -1)
    seen = places < torch.tensor(lengths, dtype=torch.int64)[:, None]
    slots = (table.gather(1, places // page_size) * page_size + places % page_size)[seen]
    sizes = 2.0 ** torch.randint(-1, 2, (len(slots), 1), generator=generator)
    k_cache = poisoned((len(pages), page_size, 132), torch.uint8)
    reference.append_packed(torch.randn(len(slots), 128, generator=generator) * sizes, k_cache, slots)
    q, weights = (torch.randn(tokens, heads, *last, generator=generator) for last in ([128], []))
    if dtype == FP8:
        # A row's bound comes from the reference's errors in it, and among a few keys all may be small by
        # luck. Hopper's FP8 sums are not exact, so such rows get sums of one product, and no cancellation.
        seen_by = [keys - i for keys, n in zip(lengths, q_lens, strict=True) for i in reversed(range(n))]
        short = torch.tensor(seen_by + [0] * spare_rows) < 8
        q[short] *= torch.eye(128)[:heads]
        weights[short] = weights[short].abs()
    return {
        "q": q.to(dtype),
        "weights": weights,
        "k_cache": k_cache,
        "block_tables": table.masked_fill(~seen[:, ::page_size], -1).to(index_dtype),
        "seq_lens": torch.tensor(lengths, dtype=index_dtype),
        "cu_seqlens_q": torch.tensor([0, *q_lens]).cumsum(0).to(index_dtype),
        "max_len": max_len,
    }


_KEYWORDS = {
    "batch": st.integers(0, 6),
    "q_len": st.sampled_from([1, 1, 2, 5, 20]),
    "spare_rows": st.sampled_from([0, 0, 3]),
    "heads": st.sampled_from([64, 32, 128]) | st.integers(1, 80),
    "max_len": st.sampled_from([0, 1, 64, 256]) | st.integers(2, 700),
    "page_size": st.sampled_from([64, 1, 3, 16, 48, 256]),
    "dtype": st.sampled_from([FP8, *HALVES]),
    "index_dtype": INDEX_DTYPES,
}


def _bad(a):
    pages, page_size, _ = a.k_cache.shape
    return {
        "q with fewer dimensions": a.q[:, 0],
        "q with heads of 64": a.q[..., 64:],
        "q with 129 heads": resized(a.q, 1, 129),
        "q with no heads": a.q[:, :0],
        "q in e5m2": retyped(a.q, torch.float8_e5m2),
        "weights with fewer heads": a.weights[:, 1:],
        "weights in bf16": retyped(a.weights, torch.bfloat16),
        "k_cache without scales": resized(a.k_cache, 2, 128),
        "k_cache with empty pages": a.k_cache[:, :0],
        "k_cache with gaps in a page": resized(a.k_cache, 2, 136)[..., :132],
        "k_cache misaligned": a.k_cache.new_empty(a.k_cache.numel() + 2)[2:].view(pages, page_size, 132),
        "seq_lens too short": a.seq_lens[1:],
        "cu_seqlens_q too short": a.cu_seqlens_q[1:],
        "max_len negative": -1,
        "scores narrower than max_len": a.scores[:, 1:],
        "scores in bf16": retyped(a.scores, torch.bfloat16),
        "lengths in int64": retyped(a.lengths, torch.int64),
        "lengths too short": a.lengths[1:],
    }


def _unwritten(results):
    scores, lengths = results["scores"], results["lengths"]
    return {"scores": torch.arange(scores.shape[1], device=scores.device) >= lengths[:, None]}


INDEXER_SCORES = Case(
    "indexer_scores",
    make_indexer_scores,
    lambda device: st.fixed_dictionaries(_KEYWORDS),
    variants={
        "bare": {},
        "full": {"q_len": 3, "spare_rows": 2, "heads": 24, "page_size": 16, "dtype": torch.float16},
        "fp8": {"q_len": 6, "dtype": FP8},
        "pages of 1": {"dtype": FP8, "heads": 32, "page_size": 1, "index_dtype": torch.int64},
    },
    bad=_bad,
    packed=("k_cache",),
    unwritten=_unwritten,
)
