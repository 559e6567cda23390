"""MLA decode on each of the GPU's kernels, and as part of a DeepSeek-V3 layer.

mla_mma takes up to 32 query rows a request, FP8, odd alignment and unusual sizes. mla_wgmma takes more
rows, by TMA or, from pages that are no multiple of 8, row by row. The CPU runs the same cases.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from accuracy import inaccuracy
from calls import Call
from cases import MLA_DECODE
from cases.case import FP8
from cases.mla import WGMMA
from gpu_kernels import events_of, has_wgmma
from test_attention import check_bad_data, check_expanded, logs, spoil
from test_splits import check_twice, random_lens, sanitized, split_call

import torch_fi_ops as fi

OPTIONS = {"sinks": "fp32", "k_scale": "one", "v_scale": "scalar"}
SMALL = {"dim": 320, "value_dim": 256}
BF16 = {"dtype": torch.bfloat16}
SKEWED = [3, 0, 900, 1, 130]
RAGGED = {"q_lens": [2, 1, 4, 0, 3], "lens": [1, 0, 700, 50, 130], "padding": (1, 2)}

both_kernels = pytest.mark.parametrize("heads", [16, 64], ids=["mla_mma", "mla_wgmma"])

BATCHES = {
    **{f"{n} heads": {"heads": n} for n in (1, 8, 16, 20, 32, 40, 64, 96, 128)},
    **{f"{n} heads in bf16": {"heads": n, **BF16} for n in (8, 16, 32, 64, 128)},
    **{
        f"q_len {q_len}, {n} heads": {"heads": n, "q_len": q_len, "lens": [2, 0, 400, 64 + q_len // 2]}
        for q_len, n in [
            (1, 64),
            (2, 16),
            (2, 20),
            (2, 128),
            (3, 1),
            (3, 16),
            (3, 40),
            (4, 8),
            (4, 32),
            (4, 96),
            (5, 64),
            (7, 60),
        ]
    },
    **{f"ragged, {n} heads": {"heads": n, **RAGGED} for n in (1, 8, 20, 128)},
    "ragged under a large max_q_len": {**RAGGED, "slack": 1000},
    **{f"pages of {size}, 16 heads": {"page_size": size} for size in (1, 3, 16, 256)},
    **{f"pages of {size}, 64 heads": {"page_size": size, "heads": 64} for size in (1, 8, 12, 16, 24, 256)},
    **{f"320 columns, {n} heads": {"heads": n, **SMALL} for n in (8, 32, 40, 128)},
    "ragged on pages of 1": {"heads": 40, "page_size": 1, **RAGGED},
    "300 short on pages of 3": {"heads": 40, "lens": random_lens(300, 150), "page_size": 3, **BF16},
    "320 columns on pages of 1": {"heads": 64, "page_size": 1, **SMALL},
    "320 columns in bf16": {"heads": 64, "page_size": 16, **SMALL, **BF16},
    **{
        f"{dim} and {value_dim} columns, {n} heads": {"heads": n, "dim": dim, "value_dim": value_dim}
        for dim, value_dim, n in [(8, 8, 16), (200, 72, 64), (320, 320, 40), (512, 512, 16), (576, 256, 64)]
    },
    **{f"FP8, {n} heads": {"heads": n, "fp8": True, **OPTIONS} for n in (8, 32, 128)},
    "FP8, 320 columns in bf16": {"fp8": True, **SMALL, **BF16},
    "FP8, 72 columns": {"fp8": True, "dim": 72, "value_dim": 40, "page_size": 3},
    **{f"one long request, {n} heads": {"heads": n, "lens": [8192 + 5]} for n in (16, 128)},
    "long enough for every block": {"heads": 1, "lens": [70_000], "dim": 72, "value_dim": 40},
    **{
        f"long between short, {n} heads": {"heads": n, "lens": [9] * 20 + [3000] + [70] * 9} for n in (16, 64)
    },
    **{f"300 short, {n} heads": {"heads": n, "lens": random_lens(300, 20), "page_size": 8} for n in (4, 40)},
    **{f"lengths 0 and 1, {n} heads": {"heads": n, "lens": [0, 1, 1, 0]} for n in (16, 128)},
    **{f"all empty, {n} heads": {"heads": n, "lens": [0] * 5, "sinks": "as q"} for n in (16, 64)},
    **{f"wide table, {n} heads": {"heads": n, "spare_columns": 2048} for n in (16, 64)},
    **{f"negative scale, {n} heads": {"heads": n, "scale": -0.07} for n in (16, 64)},
    "every option, mla_mma": sanitized(heads=8, **RAGGED, **OPTIONS),
    "every option, mla_wgmma": sanitized(heads=40, page_size=16, **RAGGED, **OPTIONS),
    "every option, FP8": sanitized(q_len=2, fp8=True, **OPTIONS),
}


def with_tactic(keywords):
    """Asks for the kernel that a long batch of as many rows would get."""
    rows = keywords.get("heads", 16) * max(keywords.get("q_lens", [keywords.get("q_len", 1)]))
    return keywords | {"tactic": WGMMA if rows > 32 else 0}


def make(**keywords):
    return MLA_DECODE.make(**with_tactic(keywords))


def mla_call(device, keywords, **call_keywords):
    keywords = with_tactic({"lens": SKEWED, "page_size": 64} | keywords)
    return split_call(MLA_DECODE, device, keywords, **call_keywords)


@pytest.mark.parametrize("keywords", BATCHES.values(), ids=BATCHES)
def test_batch(keywords, device):
    call = mla_call(device, keywords)
    check_twice(call)
    if call.arguments.pop("tactic") == WGMMA and device == "cuda":
        call.reset()
        check_twice(call)


@pytest.mark.cuda
@both_kernels
def test_each_kernel_is_reached(heads):
    name = "mla_wgmma_kernel" if has_wgmma() and heads > 32 else "mla_mma_kernel"
    assert any(name in event.name() for event in events_of([mla_call("cuda", {"heads": heads}).run()]))


@both_kernels
@pytest.mark.parametrize("axis", [0, 1], ids=["pages", "slots"])
def test_a_cache_with_a_stride_of_zero(heads, axis, device):
    check_expanded(MLA_DECODE, make(heads=heads, lens=[300, 70]), ["kv_cache"], axis, device)


@both_kernels
@pytest.mark.parametrize("layout", ["padded", "odd", {"q": "odd"}, {"out": "odd", "lse": "odd"}], ids=str)
def test_strides(heads, layout, device):
    mla_call(device, {"heads": heads, "q_len": 2, "lens": [300, 5]}, layout=layout).run().check()


@both_kernels
@pytest.mark.parametrize("layout", ["dense", "padded", {"q_pe": "odd"}, {"q": "odd"}], ids=str)
@pytest.mark.parametrize(
    "keywords",
    [{"pe_dim": 64}, {"pe_dim": 136, **RAGGED}, {"pe_dim": 64, "fp8": True}],
    ids=["engine", "ragged", "fp8"],
)
def test_q_pe_gives_the_bits_of_a_whole_q(heads, layout, keywords, device):
    keywords = keywords | {"heads": heads}
    whole = mla_call(device, keywords | {"pe_dim": None}).run().check()
    call = mla_call(device, keywords, layout=layout).run()
    if isinstance(layout, str) and keywords["pe_dim"] == 64:  # Any other may take another kernel.
        call.check_same_bits(whole, when="with q_pe")
    call.check()


@both_kernels
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
def test_unseen_slots_and_table_entries_change_no_bit(heads, fp8, device):
    dirty = make(heads=heads, lens=[17, 1, 0, 321], page_size=64, spare_columns=2, fp8=fp8, lse=True)
    cache, table = dirty["kv_cache"], dirty["block_tables"]
    clean = {
        "kv_cache": cache.float().nan_to_num(400).to(cache.dtype),
        "block_tables": table.clamp(0, len(cache) - 1),
    }
    first = Call(MLA_DECODE, dirty | clean, device).run().check()
    Call(MLA_DECODE, dirty, device).run().check_same_bits(first, when="with NaN past the lengths")


@both_kernels
@pytest.mark.parametrize("slope", [0.004, 0.2, -0.2], ids=["creeping", "soaring", "falling"])
def test_scores_that_keep_moving(heads, slope, device):
    """Scores follow the position, so every tile of keys changes the maximum, or none does."""
    values = make(heads=heads, lens=[2048, 192], page_size=64, dtype=torch.float16, lse=True)
    for pages, length in zip(values["block_tables"], values["seq_lens"].tolist(), strict=True):
        values["kv_cache"][pages[: length // 64], :, -1] = torch.arange(length).view(-1, 64).half()
    values["q"][..., -1] = torch.linspace(0, slope / values["scale"], heads)
    Call(MLA_DECODE, values, device).run().check()


def means(device, heads, lens, *, q_len=1, cache_dtype=torch.float16, **options):
    """With q = 0 and t in token t's row: each query's mean of the tokens it sees, and its `lse`."""
    values = make(heads=heads, lens=lens, q_len=q_len, page_size=32, dtype=torch.float16, lse=True)
    cache = 0 * values["kv_cache"] + torch.arange(32.0).half()[:, None]
    values |= {"q": 0 * values["q"], "kv_cache": cache.to(cache_dtype)}
    results = Call(MLA_DECODE, values | options, device).run().check()
    return results["out"][..., -1, -1].flatten().tolist(), results["lse"][..., -1].flatten().tolist()


@both_kernels
def test_known_answers(heads, device):
    assert means(device, heads, [17, 1, 0, 0]) == ([8, 0, 0, 0], logs(17, 1, 0, 0))
    assert means(device, heads // 2, [2], q_len=4) == ([0, 0, 0, 0.5], logs(0, 0, 1, 2))
    assert means(device, heads, [3], sinks=torch.zeros(heads)) == ([0.75], logs(4))
    for cache_dtype in (torch.float16, FP8):
        assert means(device, heads, [3], cache_dtype=cache_dtype, v_scale=torch.tensor([2.0]))[0] == [2]


BAD_DATA = {
    "page -1": ("block_tables", (1, 0), -1),
    "page past the cache": ("block_tables", (1, 5), 1000),
    "last page wraps to a valid one": ("block_tables", (1, -1), 2**32 + 1),
    "length past the table": ("seq_lens", 1, 11 * 64 + 1),
    "negative length": ("seq_lens", 1, -1),
}


@pytest.mark.sanitize
@both_kernels
@pytest.mark.parametrize("fault", BAD_DATA.values(), ids=BAD_DATA)
@pytest.mark.parametrize("page_size", [64, 44])
def test_bad_page_or_length(heads, fault, page_size, device):
    wide = {"table_dtype": torch.int64, "lens_dtype": torch.int64, "page_size": page_size}
    call = mla_call(device, {"heads": heads, "lens": [40, 700, 130], **wide})
    spoil(call, *fault)
    check_bad_data(call, fault[0], nan=slice(1, 2))


@both_kernels
def test_bad_ragged_queries(heads, device):
    keywords = {"heads": heads, "q_lens": [2, 5, 1], "lens": [40, 300, 130]}
    call = mla_call(device, keywords)
    call.arguments["max_q_len"] = 2
    check_bad_data(call, "max_q_len", nan=slice(2, 7))

    call = mla_call(device, keywords)
    spoil(call, "cu_seqlens_q", 3, 2**31 - 1)
    check_bad_data(call, "cu_seqlens_q", unspecified=slice(7, 8))


def rotate(x, positions):
    angles = positions[:, None] * 10000 ** -torch.linspace(0, 1, x.shape[-1] // 2, dtype=x.dtype)
    turns = torch.polar(torch.ones_like(angles), angles)[:, None]
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous()) * turns).flatten(
        -2
    )


@both_kernels
def test_absorbed_deepseek_v3_layer_equals_the_expanded_one(heads, device):
    tokens, q_len, hidden, q_rank, rank, plain, rope, page_size = 150, 2, 256, 192, 512, 128, 64, 64
    scale = (plain + rope) ** -0.5
    generator = torch.Generator().manual_seed(0)

    def weight(*shape):
        return torch.randn(*shape, generator=generator, dtype=torch.float64) / math.sqrt(shape[-1])

    x, positions = weight(tokens, hidden) * math.sqrt(hidden), torch.arange(tokens)
    k_up, v_up = weight(2, heads, plain, rank)
    q_latent = F.rms_norm(x[-q_len:] @ weight(q_rank, hidden).T, [q_rank])
    q_plain, q_rope = torch.einsum("tr,hdr->thd", q_latent, weight(heads, plain + rope, q_rank)).split(
        plain, -1
    )
    q_rope = rotate(q_rope, positions[-q_len:])
    latent = F.rms_norm(x @ weight(rank, hidden).T, [rank])
    k_rope = rotate((x @ weight(rope, hidden).T)[:, None], positions)

    def expanded(dtype):
        """Every head gets keys and values of its own."""
        k_plain, v = (torch.einsum("tr,hdr->thd", latent.to(dtype).double(), up) for up in (k_up, v_up))
        q, k = torch.cat([q_plain, q_rope], -1), torch.cat([k_plain, k_rope.expand(-1, heads, -1)], -1)
        q, k, v = (t.to(dtype).double().transpose(0, 1) for t in (q, k, v))
        visible = positions <= positions[-q_len:, None]
        return F.scaled_dot_product_attention(q, k, v, visible, scale=scale).transpose(0, 1).to(dtype)

    # Absorbed: K's up-projection moves into q, and V's comes after the attention.
    table = torch.tensor([[2, 0, 3]])
    slots = table[0, positions // page_size] * page_size + positions % page_size
    cache = torch.full((4, page_size, rank + rope), math.nan, dtype=torch.float16, device=device)
    fi.append_cache(torch.cat([latent, k_rope[:, 0]], -1).half().to(device), cache, slots.to(device))
    q = torch.cat([torch.einsum("thd,hdr->thr", q_plain, k_up), q_rope], -1).half().to(device)
    out = fi.mla_decode(q[None], cache, table.to(device), torch.tensor([tokens], device=device), scale)
    absorbed = torch.einsum("thr,hdr->thd", out[0].cpu().double(), v_up).half()

    assert inaccuracy(absorbed, expanded(torch.float16), expanded(torch.float64)) is None
