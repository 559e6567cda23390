"""The table of ops. Every test that takes `case` runs once for each entry.

A new op needs a `Case` in its family's module, a line in `CASES`, and an empty pin in test/contract/pins/,
which `EXPECTTEST_ACCEPT=1 pytest test/contract/test_pins.py` fills in.
"""

import pytest

from .attention import PAGED_DECODE, PAGED_PREFILL, RAGGED_PREFILL
from .cache import APPEND_CACHE, APPEND_KV, APPEND_PACKED, ROPE_APPEND_KV
from .indexer import INDEXER_SCORES
from .linear import ADD_RMSNORM_LINEAR, LINEAR
from .linear_rope import ADD_RMSNORM_LINEAR_ROPE_APPEND_KV, LINEAR_ROPE_APPEND_KV
from .merge import MERGE_STATES
from .mla import MLA_DECODE
from .norm import ADD_RMSNORM, ADD_RMSNORM_QUANT, RMSNORM, RMSNORM_QUANT
from .sampling import SAMPLE, VERIFY_DRAFT
from .sparse_mla import SPARSE_MLA
from .topk import TOPK, TOPK_SIGMOID, TOPK_SOFTMAX, TOPK_SQRT_SOFTPLUS

CASES = [
    PAGED_DECODE,
    PAGED_PREFILL,
    RAGGED_PREFILL,
    MLA_DECODE,
    SPARSE_MLA,
    MERGE_STATES,
    APPEND_CACHE,
    APPEND_KV,
    APPEND_PACKED,
    ROPE_APPEND_KV,
    INDEXER_SCORES,
    RMSNORM,
    ADD_RMSNORM,
    RMSNORM_QUANT,
    ADD_RMSNORM_QUANT,
    LINEAR,
    ADD_RMSNORM_LINEAR,
    LINEAR_ROPE_APPEND_KV,
    ADD_RMSNORM_LINEAR_ROPE_APPEND_KV,
    TOPK_SOFTMAX,
    TOPK_SIGMOID,
    TOPK_SQRT_SOFTPLUS,
    TOPK,
    SAMPLE,
    VERIFY_DRAFT,
]

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def every_variant(*, variants=None, forms=None):
    """Runs a test for each `case` and `variant`, and for each `form` that the op has if some are given."""
    rows = [
        (case, variant, *form)
        for case in CASES
        for variant in variants or case.variants
        for form in ([[f] for f in forms if case.results or not f.endswith("out")] if forms else [[]])
    ]
    ids = ["-".join([case.name, *rest]) for case, *rest in rows]
    return pytest.mark.parametrize(["case", "variant", *["form"] * bool(forms)], rows, ids=ids)
