"""Drafts and short chunks, from 17 query rows per KV head on. The CPU runs the same cases.

On Hopper they reach `decode_wgmma`: tiles of 64 rows, in steps of 128, 64 or 32 keys by the head size.
"""

import pytest
import torch
from calls import Call
from cases import PAGED_DECODE, PAGED_PREFILL, RAGGED_PREFILL
from test_attention import check_bad_data, spoil
from test_splits import SKEWED, check_twice, random_lens, sanitized, split_call

DRAFT = {"lens": SKEWED, "q_len": 5, "group": 8, "dim": 128}
OPTIONS = {"sinks": "fp32", "k_scale": "per head", "v_scale": "per head", "kv_starts": torch.int32}
CACHES = {
    "fp16": {},
    "bf16": {"dtype": torch.bfloat16},
    "FP8": {"fp8": True},
    "FP8 under bf16": {"fp8": True, "dtype": torch.bfloat16},
}
FULL_GRID, QUARTER_GRID, MORE_STAGES = 1, 3, 4

DRAFTS = {
    # On a quarter of the grid, a CTA has several segments and its stages wrap.
    **{
        f"{name}, heads of {dim}": {**cache, "dim": dim, "tactic": QUARTER_GRID}
        for name, cache in CACHES.items()
        for dim in (64, 128, 256)
    },
    **{f"{rows} rows": {"q_len": 1, "group": rows} for rows in (17, 63, 64, 65, 130)},
    **{
        f"heads of {k} and {v}": {"dim": k, "value_dim": v}
        for k, v in [(8, 8), (96, 96), (192, 128), (64, 256)]
    },
    **{f"pages of {n}": {"page_size": n} for n in (1, 3, 256)},
    **{f"window {n}": {"window_left": n} for n in (0, 64, 1000)},
    "FP8 rows that are not aligned": {"fp8": True, "dim": 72},
    "FP8, pages of 1": {"fp8": True, "page_size": 1, "table_dtype": torch.int64},
    "long": {"lens": [20_000], "kv_heads": 1, "tactic": FULL_GRID},
    "long, in more stages": {"lens": [20_000], "kv_heads": 1, "tactic": QUARTER_GRID + MORE_STAGES},
    "teams": {"lens": [1500, 90], "q_len": 23, "kv_heads": 3},
    "300 requests": {"lens": random_lens(300, 70), "kv_heads": 1, "q_len": 3, "dim": 64},
    "all empty": {"lens": [0] * 5, "sinks": "fp32"},
    "negative scale": {"scale": -0.1},
    "negative scale, FP8 under bf16": {"scale": -0.1, **CACHES["FP8 under bf16"]},
    "scale 0": {"scale": 0.0},
    "every option": sanitized(**OPTIONS, window_left=900, tactic=QUARTER_GRID),
    "every option, FP8": sanitized(**OPTIONS, fp8=True, tactic=QUARTER_GRID),
    # The other tactics keep their kernels.
    **{f"tactic {n}": {"tactic": n} for n in (8, 16, 24, 32)},
}

CHUNKS = {
    "mixed": {"q_lens": [1, 16, 0, 1, 9], "lens": [1100, 16, 50, 1, 300], "padding": (2, 40)},
    # The decode tokens leave CTAs of a team without a tile.
    "mixed, in teams": {"q_lens": [60, 1, 50], "lens": [900, 700, 20], "kv_heads": 1},
    "not causal": {"q_lens": [12, 3], "lens": [2000, 2], "causal": False},
    "right window": {"q_lens": [12, 3], "lens": [2000, 70], "causal": False, "window_right": 2},
}


@pytest.mark.parametrize("keywords", DRAFTS.values(), ids=DRAFTS)
def test_draft(keywords, device):
    check_twice(split_call(PAGED_DECODE, device, DRAFT | keywords))


@pytest.mark.parametrize("case", [PAGED_PREFILL, RAGGED_PREFILL], ids=["paged", "ragged"])
@pytest.mark.parametrize("keywords", CHUNKS.values(), ids=CHUNKS)
def test_chunks(case, keywords, device):
    check_twice(split_call(case, device, {"dim": 128} | keywords))


@pytest.mark.parametrize("layout", ["padded", {"q": "odd"}, {"k_cache": "odd"}, {"out": "odd"}], ids=str)
def test_strides(layout, device):
    split_call(PAGED_DECODE, device, DRAFT, layout=layout).run().check()


@pytest.mark.parametrize("slope", [0.004, 0.2, -0.2], ids=["creeping", "soaring", "falling"])
def test_scores_that_keep_moving(slope, device):
    """Scores follow the position, so steps that skip the maximum must be redone, or none must."""
    keywords = {
        "q_lens": [10],
        "lens": [2048],
        "dtype": torch.float16,
        "scale": 0.125,
        "tactic": QUARTER_GRID,
    }
    values = RAGGED_PREFILL.make(**keywords, lse=True)
    values["k"][..., 0] = torch.arange(2048.0)[:, None]
    values["q"][..., 0] = torch.linspace(0, slope / values["scale"], 8)
    Call(RAGGED_PREFILL, values, device).run().check()


@pytest.mark.parametrize("fp8", [False, True], ids=["fp16", "fp8"])
@pytest.mark.parametrize(
    ("name", "index", "value"),
    [("block_tables", (2, 100), -1), ("seq_lens", 2, 2**31 - 1)],
    ids=["page", "length"],
)
def test_bad_data_spoils_only_its_request(name, index, value, fp8, device):
    call = split_call(PAGED_DECODE, device, DRAFT | {"fp8": fp8, "page_size": 16})
    spoil(call, name, index, value)
    check_bad_data(call, name, nan=slice(2, 3))
