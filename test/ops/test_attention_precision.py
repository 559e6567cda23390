"""Attention on values that strain its number formats, on each of the GPU's kernels and on the CPU."""

import math
from itertools import pairwise

import pytest
import torch
from accuracy import inaccuracy
from calls import Call
from cases import MLA_DECODE, PAGED_DECODE, PAGED_PREFILL
from cases.mla import WGMMA

import torch_fi_ops as fi

# Each has 64 query rows in all, over one KV head.
KERNELS = {
    "decode": (PAGED_DECODE, {"kv_heads": 1, "group": 16, "q_len": 4, "dim": 128, "tactic": 8}),
    "decode_wgmma": (PAGED_DECODE, {"kv_heads": 1, "group": 16, "q_len": 4, "dim": 128}),
    "prefill": (PAGED_PREFILL, {"kv_heads": 1, "group": 16, "q_lens": [4], "dim": 128, "tactic": WGMMA}),
    "mla_mma": (MLA_DECODE, {"heads": 16, "q_len": 4}),
    "mla_wgmma": (MLA_DECODE, {"heads": 16, "q_len": 4, "tactic": WGMMA}),
}

every_kernel = pytest.mark.parametrize("kernel", KERNELS)
split_or_not = pytest.mark.parametrize("length", [100, 3000], ids=["short", "split"])


def one_request(kernel, length, **keywords):
    """The case and its values, with views of the request's K and V as `[length, D]`."""
    case, shape = KERNELS[kernel]
    page_size = math.ceil(length / 64) * 64
    defaults = {"lens": [length], "page_size": page_size, "dtype": torch.float16, "lse": True}
    values = case.make(**shape | defaults | keywords)
    page = values["block_tables"][0, 0]
    k, v = (
        values.get(name, values.get("kv_cache"))[page, :length].flatten(1) for name in ("k_cache", "v_cache")
    )
    return case, values, k, v


@every_kernel
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize("leftover", [math.nan, math.inf])
def test_a_padding_row_ignores_its_q(kernel, fp8, leftover, device):
    case, shape = KERNELS[kernel]
    packing = {"q_lens": [4, 4]} if case is PAGED_PREFILL else {}
    values = case.make(**shape | packing, lens=[17, 0], fp8=fp8, lse=True)
    values["q"].view(2, -1)[1] = leftover
    results = Call(case, values, device).run().check()
    assert not results["out"].view(2, -1)[1].any()
    assert (results["lse"].view(2, -1)[1] == -math.inf).all()


@every_kernel
@pytest.mark.parametrize("tactic_width", [0, 3], ids=["many splits", "few splits"])
@pytest.mark.parametrize("rise", [100, 8, 4], ids=lambda nats: f"{nats} nats")
@pytest.mark.parametrize("other", [math.nan, math.inf, 0.0, -1.0])
def test_a_late_maximum_gives_the_same_bits_whatever_the_other_rows(
    kernel, tactic_width, rise, other, device
):
    """Rows 8 to 15 of every 16 share their threads with rows 0 to 7."""
    case, values, k, _ = one_request(kernel, 20_000, scale=0.0625)
    values["tactic"] = values.get("tactic", 0) + tactic_width
    rows = values["q"].view(4, 2, 8, -1)
    k[:, -1] = 0
    k[300::997, -1] = 16
    rows[:, 0, :, -1], rows[:, 1, :, -1] = rise, 100
    first = Call(case, values, device).run().check()
    rows[:, 1] *= other
    second = Call(case, values, device).run().read()
    for name, result in first.items():
        assert torch.equal(second[name].view(4, 2, -1)[:, 0], result.view(4, 2, -1)[:, 0]), name


@every_kernel
@pytest.mark.parametrize("batch_invariant", [False, True], ids=["plain", "invariant"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def test_each_column_keeps_its_precision_beside_an_outlier_channel(kernel, batch_invariant, dtype, device):
    case, values, _, v = one_request(kernel, 6000, dtype=dtype, batch_invariant=batch_invariant)
    outliers = [3, 40, 97]
    v[:, outliers] += 64
    values["q"][..., outliers] = 0
    call = Call(case, values, device)
    results = (call.run().check(), call.plain, call.exact)
    assert inaccuracy(*(x["out"].flatten(0, -2).T for x in results)) is None


@every_kernel
@split_or_not
@pytest.mark.parametrize("size", [1e6, 1e8, 1e12, 1e20])
def test_huge_scores_pick_the_best_key(kernel, length, size, device):
    case, values, k, v = one_request(kernel, length, scale=size)
    best = length // 2
    values["q"][..., :-1] = 0
    values["q"][..., -1] = torch.linspace(1, 2, 16)
    k[:, -1], k[best, -1] = k[:, -1].clamp(-3, 3), 3.3
    out = Call(case, values, device).run().read()["out"]
    torch.testing.assert_close(out, v[best, : out.shape[-1]].expand_as(out), rtol=2**-9, atol=0)


@pytest.mark.parametrize("kernel", ["decode", "prefill"])
@pytest.mark.parametrize("softcap", [300.0, 1e5, 1e12])
def test_a_soft_cap_far_above_the_scores(kernel, softcap, device):
    case, values, *_ = one_request(kernel, 300, softcap=softcap)
    Call(case, values, device).run().check()


@every_kernel
@split_or_not
@pytest.mark.parametrize("exponent", [-105, 100])
def test_values_near_the_ends_of_bf16s_range(kernel, length, exponent, device):
    case, values, _, v = one_request(kernel, length, dtype=torch.bfloat16)
    v[:, :512] *= 2.0**exponent
    if case is MLA_DECODE:  # These columns are keys too.
        values["q"][..., :512] = 0
    Call(case, values, device).run().check()


@pytest.mark.parametrize("kernel", ["decode", "prefill", "mla_mma"])
@split_or_not
def test_keys_16_nats_below_a_sink_token_count_over_an_fp8_cache(kernel, length, device):
    """Probs are then rounded to fp16, though bf16 would have the range for them. The sink's own V is 0."""
    case, values, k, v = one_request(kernel, length, dtype=torch.bfloat16, fp8=True, scale=2**-6)
    v[0], k[:, -1] = 0, 0
    k[0, -1], values["q"][..., -1] = 32, 32
    Call(case, values, device).run().check()


@pytest.mark.cuda
@pytest.mark.parametrize("window_left", [-1, 300])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def test_an_invariant_prefill_gives_a_token_the_same_bits_in_any_chunk(window_left, dtype):
    values = PAGED_PREFILL.make(q_lens=[1500], lens=[1500], dim=128, dtype=dtype, scale=0.5)
    q, *cache = (values[name].cuda() for name in ("q", "k_cache", "v_cache", "block_tables"))

    def attend(start, end):
        lens, bounds = torch.tensor([end], device="cuda"), torch.tensor([0, end - start], device="cuda")
        options = {"scale": 0.5, "window_left": window_left, "batch_invariant": True}
        return fi.paged_prefill(q[start:end], *cache, lens, bounds, end - start, **options)

    chunks = torch.cat([attend(*span) for span in pairwise([0, 333, 1001, 1002, 1499, 1500])])
    assert torch.equal(chunks, attend(0, 1500))


def test_a_wide_fp32_score_is_rounded_once():
    """With one key, lse is the score."""
    generator = torch.Generator().manual_seed(0)
    q, k = torch.randn(1, 64, 512, generator=generator), torch.randn(1, 1, 1, 512, generator=generator)
    first = torch.zeros(1, 1, dtype=torch.int32)
    _, lse = fi.paged_decode(q, k, k, first, first[0] + 1, scale=1.0, return_lse=True)
    assert torch.equal(lse, (q.double() @ k.flatten().double()).float())
