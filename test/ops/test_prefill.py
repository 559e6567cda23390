"""Paged and ragged prefill on every path of the GPU's kernel. The CPU runs the same cases.

That kernel is persistent. It works on tiles of 128 query rows, with a group's heads packed, by 128 keys,
and may split one tile's keys across blocks. With heads of 64, tiles have 192 rows where that pads no more.
"""

import math

import pytest
import torch
from calls import Call, shared_workspace
from cases import PAGED_PREFILL, RAGGED_PREFILL
from cases.case import FP8
from cases.mla import WGMMA
from test_attention import check_bad_data, logs, spoil
from test_splits import WIDE_HEADS, check_twice, random_lens, sanitized, split_call

import torch_fi_ops as fi

both_ops = pytest.mark.parametrize("case", [PAGED_PREFILL, RAGGED_PREFILL], ids=["paged", "ragged"])

OPTIONS = {"sinks": "fp32", "softcap": 5.0, "k_scale": "per head", "v_scale": "per head"}
BF16 = {"dtype": torch.bfloat16}
# A prompt of several tiles, and a chunk whose prefix ends in the middle of a tile of keys.
PROMPTS = {"q_lens": [150, 37], "lens": [150, 420], "dim": 128}
MIXED = {"q_lens": [1, 70, 0, 1, 33, 5, 9], "lens": [1100, 70, 50, 1, 300, 0, 4], "padding": (2, 40)}
SHORT_OVER_LONG = {"q_lens": [9], "lens": [6000], "kv_heads": 1}
SIZES = [(64, 64), (128, 128), (256, 256), (192, 128)]

BATCHES = {
    **{
        f"heads of {dim} and {value_dim}": {"dim": dim, "value_dim": value_dim}
        for dim, value_dim in [*SIZES, (80, 80), (8, 8), (64, 256), (248, 40), *WIDE_HEADS]
    },
    **{f"bf16, heads of {dim}": {"dim": dim, "value_dim": value_dim, **BF16} for dim, value_dim in SIZES},
    **{
        f"FP8, heads of {dim}": {"dim": dim, "value_dim": value_dim, "fp8": True, "v_scale": "one"}
        for dim, value_dim in [*SIZES, (72, 72), (512, 512), (264, 264)]
    },
    "bf16, heads of 512": {"dim": 512, **BF16},
    "heads of 512, every option": {**MIXED, **OPTIONS, "dim": 512, "window_left": 700},
    "short over long, heads of 512": {**SHORT_OVER_LONG, "lens": [3000], "dim": 512},
    "FP8 under bf16": {"fp8": True, "k_scale": "per head", **BF16},
    "FP8 under bf16, in splits": {"fp8": True, **SHORT_OVER_LONG, **OPTIONS, **BF16},
    "FP8 under bf16, negative scale": {"fp8": True, "scale": -0.1, **BF16},
    **{f"group {n}": {"group": n, "kv_heads": 3 if n < 4 else 1} for n in (1, 3, 8, 16)},
    "group wider than a tile": {"group": 130, "kv_heads": 1, "q_lens": [3, 1], "dim": 64},
    "edges of tiles": {"group": 1, "q_lens": [127, 128, 129, 128, 64], "lens": [127, 128, 129, 256, 257]},
    "more tiles than blocks": {"q_lens": [600], "lens": [600], "kv_heads": 8, "dim": 64},
    "tiles of 192 rows, and their edges": {
        "group": 1,
        "q_lens": [191, 192, 193, 65],
        "lens": [191, 300, 700, 65],
        "dim": 64,
    },
    "tiles of 192 rows, in splits": sanitized(q_lens=[48, 47], lens=[5000, 60], kv_heads=1, dim=64, **BF16),
    "tiles of 192 rows, among decodes": {
        "q_lens": [1, 560, 0, 1],
        "lens": [900, 560, 9, 1],
        "dim": 64,
        "window_left": 400,
    },
    "not causal": {"causal": False},
    "not causal, more queries than keys": {"causal": False, "lens": [5, 0]},
    "more queries than keys": {"lens": [20, 36]},
    **{f"window {n}": {"window_left": n} for n in (0, 127, 200)},
    "window, not causal": {"window_left": 40, "causal": False},
    **{f"right window {n}": {"causal": False, "window_right": n} for n in (0, 1, 127, 128)},
    "both windows": {
        "causal": False,
        "window_left": 64,
        "window_right": 64,
        "q_lens": [600],
        "lens": [600],
        "group": 1,
    },
    "right window, more queries than keys": {"causal": False, "window_right": 30, "lens": [20, 5]},
    "right window, split": {**SHORT_OVER_LONG, "causal": False, "window_right": 3},
    "window far from the start": {"window_left": 300, "lens": [3000, 1000], "dim": 64},
    "sinks": {"sinks": "as q", "dim": 64},
    "soft cap": {"softcap": 2.0, "dim": 256},
    "negative scale": {"scale": -0.1},
    "negative scale and a soft cap": {"scale": -0.1, "softcap": 2.0},
    "scale 0": {"scale": 0.0},
    "mixed": MIXED,
    "mixed, under a large max_q_len": {**MIXED, "slack": 100_000, "group": 3, "causal": False},
    "no keys at all": {"lens": [0, 0], "sinks": "fp32"},
    "short over long": SHORT_OVER_LONG,
    "short over long, with options": {**SHORT_OVER_LONG, **OPTIONS, "window_left": 4000, "dim": 64},
    "short over long, wide heads": {**SHORT_OVER_LONG, "lens": [3000], "dim": 256, **BF16},
    "two tiles over long": {**SHORT_OVER_LONG, "q_lens": [50], "lens": [3000], "dim": 192, "value_dim": 128},
    "300 requests": {"q_lens": random_lens(300, 5), "lens": random_lens(300, 40)[::-1], "dim": 64},
    "every option": sanitized(**MIXED, **OPTIONS, window_left=700),
    "every option, FP8": sanitized(**MIXED, **OPTIONS, fp8=True, dim=64),
}

PAGINGS = {
    **{f"pages of {n}": {"page_size": n} for n in (1, 8, 24, 64, 100, 256)},
    **{
        f"pages of {n}, a window and splits": {"page_size": n, **MIXED, "window_left": 777}
        for n in (8, 24, 256)
    },
    **{
        f"pages of {n}, heads of {dim}": {"page_size": n, "dim": dim}
        for n, dim in [(64, 256), (64, 512), (3, 512)]
    },
    **{
        f"pages of {n}, FP8, heads of {dim}": {
            "page_size": n,
            "fp8": True,
            "dim": dim,
            "value_dim": value_dim,
        }
        for n, dim, value_dim in [
            (3, 128, 128),
            (1, 64, 48),
            (3, 192, 128),
            (5, 256, 256),
            (256, 144, 80),
            (5, 512, 512),
        ]
    },
    "wide int64 table": {"spare_columns": 8192, "table_dtype": torch.int64},
    **{f"kv_starts, seed {n}": {**MIXED, "kv_starts": torch.int32, "seed": n} for n in (1, 2)},
    "kv_starts, not causal": {
        "q_lens": [40] * 6,
        "lens": [300] * 6,
        "kv_starts": torch.int64,
        "causal": False,
    },
}


def prefill_call(case, device, keywords, **call_keywords):
    """The tactic keeps short queries on the prefill kernel."""
    unowned_keys = {"k_padding": (3, 5)} if case is RAGGED_PREFILL else {}
    return split_call(case, device, PROMPTS | {"tactic": WGMMA} | unowned_keys | keywords, **call_keywords)


@both_ops
@pytest.mark.parametrize("keywords", BATCHES.values(), ids=BATCHES)
def test_batch(case, keywords, device):
    check_twice(prefill_call(case, device, keywords))


@pytest.mark.parametrize("keywords", PAGINGS.values(), ids=PAGINGS)
def test_paging(keywords, device):
    check_twice(prefill_call(PAGED_PREFILL, device, keywords))


@both_ops
@pytest.mark.parametrize("layout", ["padded", "odd", {"q": "odd"}, {"out": "odd", "lse": "odd"}], ids=str)
def test_strides(case, layout, device):
    prefill_call(case, device, {}, layout=layout).run().check()


def test_ragged_slices_of_a_fused_qkv(device):
    values = RAGGED_PREFILL.make(q_lens=[150, 37], lens=[150, 37], dim=128)
    call = Call(RAGGED_PREFILL, values, device)
    first = call.run().check()
    slices = torch.cat([values[name] for name in "qkv"], 1).to(device).split([8, 2, 2], 1)
    out = fi.ragged_prefill(
        *slices, *(call.arguments[n] for n in ("cu_seqlens_q", "cu_seqlens_k", "max_q_len"))
    )
    call.check_same_bits(first, out, when="on slices")


@both_ops
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
def test_keys_that_no_query_sees_change_no_bit(case, fp8, device):
    """They lie before a window, past a length, and in a request with no queries."""
    dirty = case.make(q_lens=[50, 0, 37], lens=[333, 40, 37], window_left=100, fp8=fp8, lse=True)
    names = ("k", "v") if case is RAGGED_PREFILL else ("k_cache", "v_cache")
    clean = {name: dirty[name].float().nan_to_num(400).to(dirty[name].dtype) for name in names}
    first = Call(case, dirty | clean, device).run().check()
    Call(case, dirty, device).run().check_same_bits(first, when="with NaN in what no query sees")


def test_nan_in_one_ragged_request_stays_there(device):
    call = prefill_call(
        RAGGED_PREFILL, device, {"q_lens": [40, 9, 40], "lens": [140, 9, 40], "k_padding": (0, 0)}
    )
    first = call.run().check()["out"]
    for name in "kv":
        spoil(call, name, slice(140, 149), math.nan)
    out = call.run().read()["out"]
    assert torch.equal(out[:40], first[:40]) and torch.equal(out[49:], first[49:])


@pytest.mark.parametrize("slope", [0.004, 0.2, -0.2], ids=["creeping", "soaring", "falling"])
def test_scores_that_keep_moving(slope, device):
    """Scores follow the position, so every tile of keys changes the maximum, or none does."""
    values = RAGGED_PREFILL.make(q_lens=[70], lens=[2048], dtype=torch.float16, scale=0.125, lse=True)
    values["k"][..., 0] = torch.arange(2048.0)[:, None]
    values["q"][..., 0] = torch.linspace(0, slope / values["scale"], 8)
    Call(RAGGED_PREFILL, values, device).run().check()


def means(device, q_lens, lens, *, cache_dtype=torch.float16, **options):
    """With q = 0 and V[t] = t: each query's mean of the tokens it sees, and its `lse`."""
    values = RAGGED_PREFILL.make(q_lens=q_lens, lens=lens, dtype=torch.float16, lse=True)
    tokens = torch.cat([torch.arange(float(length)) for length in lens])[:, None, None].expand_as(values["k"])
    values |= {"q": 0 * values["q"], "k": tokens.to(cache_dtype), "v": tokens.to(cache_dtype)}
    results = Call(RAGGED_PREFILL, values | options, device).run().check()
    return results["out"][:, -1, -1].tolist(), results["lse"][:, -1].tolist()


def test_ragged_known_answers(device):
    assert means(device, [1] * 4, [17, 1, 0, 0]) == ([8, 0, 0, 0], logs(17, 1, 0, 0))
    assert means(device, [4], [2]) == ([0, 0, 0, 0.5], logs(0, 0, 1, 2))
    assert means(device, [1], [1]) == ([0], logs(1))
    assert means(device, [1], [3], sinks=torch.zeros(8)) == ([0.75], logs(4))
    assert means(device, [1], [3], cache_dtype=FP8, v_scale=torch.tensor([2.0]))[0] == [2]


def test_ragged_keys_with_no_rows(device):
    prefill_call(RAGGED_PREFILL, device, {"lens": [0, 0], "k_padding": (0, 0)}).run().check()


# The last request is the bad one. It has two tiles of rows for each KV head.
BAD_DATA = {
    "page -1": (PAGED_PREFILL, "block_tables", (1, 0), -1),
    "page past the cache": (PAGED_PREFILL, "block_tables", (1, 13), 1000),
    "length past the table": (PAGED_PREFILL, "seq_lens", 1, 2**31 - 1),
    "keys that fall": (RAGGED_PREFILL, "cu_seqlens_k", 2, 100),
    "keys just past k": (RAGGED_PREFILL, "cu_seqlens_k", 2, 3 + 150 + 420 + 5 + 1),
    "keys that wrap to valid ones": (RAGGED_PREFILL, "cu_seqlens_k", 2, 2**32 + 400),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("fault", BAD_DATA)
def test_bad_keys(fault, device):
    case, name, index, value = BAD_DATA[fault]
    call = prefill_call(case, device, {"lens_dtype": torch.int64})
    spoil(call, name, index, value)
    check_bad_data(call, name, nan=slice(150, 187))


@pytest.mark.parametrize("page", [0, 2999, 5999])
def test_a_bad_page_spoils_every_split(page, device):
    """The splits of a tile share out the check of the table."""
    call = prefill_call(
        PAGED_PREFILL, device, {**SHORT_OVER_LONG, "q_lens": [9, 9], "lens": [6000, 50], "page_size": 1}
    )
    spoil(call, "block_tables", (0, page), -1)
    check_bad_data(call, "block_tables", nan=slice(0, 9))


def test_ragged_keys_before_k(device):
    call = prefill_call(RAGGED_PREFILL, device, {})
    spoil(call, "cu_seqlens_k", 0, -1)
    check_bad_data(call, "cu_seqlens_k", nan=slice(0, 150))


@both_ops
def test_bad_queries(case, device):
    call = prefill_call(case, device, {})
    call.arguments["max_q_len"] = 37
    check_bad_data(call, "max_q_len", nan=slice(0, 150))

    call = prefill_call(case, device, {})
    spoil(call, "cu_seqlens_q", 2, 2**31 - 1)
    check_bad_data(call, "cu_seqlens_q", unspecified=slice(150, 187))


@pytest.mark.cuda
@pytest.mark.parametrize("paged", [True, False], ids=["paged", "ragged"])
def test_128k_tokens_take_no_extra_memory(paged):
    tokens, workspace = 2**17, shared_workspace("cuda")
    q = torch.zeros(tokens, 1, 64, dtype=torch.float16, device="cuda")
    v, out, lse = (
        torch.full_like(q, 3),
        torch.full_like(q, math.nan),
        q.new_empty(tokens, 1, dtype=torch.float32),
    )
    bounds = torch.tensor([0, tokens], device="cuda")
    op, arguments = fi.ragged_prefill, (q, v, bounds, bounds)
    if paged:
        table = torch.arange(tokens // 16, device="cuda")[None]
        op, arguments = (
            fi.paged_prefill,
            (q.view(-1, 16, 1, 64), v.view(-1, 16, 1, 64), table, bounds[1:], bounds),
        )

    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    op(q, *arguments, tokens, out=out, lse=lse, workspace=workspace)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    assert [bound.item() for bound in out.aminmax()] == [3, 3]
    torch.testing.assert_close(lse.cpu().flatten(), torch.arange(1.0, tokens + 1).log(), rtol=0, atol=1e-4)
