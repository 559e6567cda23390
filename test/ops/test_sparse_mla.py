"""Sparse MLA on each of the GPU's kernels, over plain and packed caches. The CPU runs the same cases."""

import math

import pytest
import torch
from calls import Call
from cases import MLA_DECODE, SPARSE_MLA
from cases.mla import WGMMA
from cases.sparse_mla import HOLES, packed_rows
from gpu_kernels import events_of, has_wgmma
from test_attention import check_bad_data, logs, spoil
from test_splits import check_twice, sanitized

import torch_fi_ops as fi
from torch_fi_ops.tuning.trials import Problem

OPTIONS = {"sinks": "fp32", "k_scale": "one", "v_scale": "scalar", "pe_dim": 64}
F16 = {"dtype": torch.float16}

both_kernels = pytest.mark.parametrize("heads", [16, 64], ids=["mla_mma", "mla_wgmma"])
both_caches = pytest.mark.parametrize("cache", ["as q", "packed"], ids=["bf16", "packed"])

BATCHES = {
    **{f"{n} heads": {"heads": n} for n in (1, 8, 20, 32, 40, 96, 128)},
    **{f"{kind} holes, {n} heads": {"heads": n, "holes": kind} for kind in HOLES for n in (16, 64)},
    **{f"k of {k}, {n} heads": {"heads": n, "k": k} for k in (0, 1, 64, 65, 257) for n in (16, 64)},
    **{f"one token, {n} heads": {"heads": n, "batch": 1, "k": 2048, "holes": "none"} for n in (16, 128)},
    **{f"a prefill, {n} heads": {"heads": n, "batch": 300, "k": 70, "holes": "last"} for n in (4, 40)},
    **{f"a step a token, {n} heads": {"heads": n, "batch": 700, "k": 9} for n in (2, 33)},
    **{f"few CTAs, {n} heads": {"heads": n, "batch": 45, "k": 600, "width": 3} for n in (4, 33)},
    **{f"fp16, {n} heads": {"heads": n, **F16} for n in (16, 32, 64)},
    "pages of 3": {"heads": 64, "page_size": 3, "slots_dtype": torch.int64},
    "every option, mla_mma": sanitized(heads=8, **OPTIONS),
    "every option, mla_wgmma": sanitized(heads=40, **OPTIONS),
}


def make(heads=16, width=0, **keywords):
    """Asks for the kernel that a long batch of as many heads would get."""
    defaults = {"batch": 4, "k": 500, "lse": True, "tactic": (WGMMA if heads > 32 else 0) + width}
    return SPARSE_MLA.make(heads=heads, **defaults | keywords)


@both_caches
@pytest.mark.parametrize("keywords", BATCHES.values(), ids=BATCHES)
def test_batch(keywords, cache, device):
    check_twice(Call(SPARSE_MLA, make(cache=cache, **keywords), device))


@both_kernels
@pytest.mark.parametrize(
    "keywords", [{"cache": "fp8"}, {"dim": 320, "value_dim": 256}, {"dim": 72, "value_dim": 40}], ids=str
)
def test_other_caches(heads, keywords, device):
    check_twice(Call(SPARSE_MLA, make(heads, **keywords), device))


@pytest.mark.cuda
@both_kernels
@both_caches
def test_each_kernel_is_reached_in_one_launch(heads, cache):
    name = "mla_wgmma_kernel" if has_wgmma() and heads > 32 else "mla_mma_kernel"
    call = Call(SPARSE_MLA, make(heads, cache=cache), "cuda").run()
    assert sum(name in event.name() for event in events_of([call])) == 1


@both_kernels
@both_caches
@pytest.mark.parametrize("layout", ["padded", "odd", {"slots": "spread"}], ids=str)
def test_strides(heads, cache, layout, device):
    Call(SPARSE_MLA, make(heads, cache=cache, pe_dim=64), device, layout=layout).run().check()


@both_kernels
def test_all_of_a_requests_slots_give_dense_attention(heads, device):
    dense = MLA_DECODE.make(heads=heads, lens=[200, 200], page_size=8)
    slots = (8 * dense["block_tables"][..., None] + torch.arange(8)).flatten(1)
    expected = Call(MLA_DECODE, dense, device)
    q, cache = expected.arguments["q"], expected.arguments["kv_cache"]
    expected.compare({"out": fi.sparse_mla(q, cache, slots.to(device), dense["scale"], tactic=WGMMA).cpu()})


@both_kernels
@both_caches
def test_known_answers(heads, cache, device):
    """With q = 0 and 7 * 2^s in slot s, a token gets the mean of the slots that it names."""
    rows = (7 * 2 ** torch.arange(4.0)).view(2, 2, 1).expand(2, 2, 576)
    values = make(heads, cache=cache, batch=3, k=4) | {
        "kv_cache": packed_rows(rows) if cache == "packed" else rows.bfloat16(),
        "slots": torch.tensor([[-1, 2, -1, 1], [-1] * 4, [3, 0, 0, 1]]),
    }
    results = Call(SPARSE_MLA, values | {"q": 0 * values["q"]}, device).run().check()
    assert results["out"][:, -1, -1].tolist() == [21, 0, 21]
    assert results["lse"][:, -1].tolist() == logs(2, 0, 4)


@both_kernels
@both_caches
def test_a_token_of_only_holes_ignores_its_q(heads, cache, device):
    values = make(heads, cache=cache, holes="none")
    values["slots"][1], values["q"][1] = -1, math.nan
    results = Call(SPARSE_MLA, values, device).run().check()
    assert not results["out"][1].any()
    assert (results["lse"][1] == -math.inf).all()


@both_kernels
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_each_group_of_a_packed_row_keeps_its_own_precision(heads, size, device):
    """One group of columns is far from the others, and so is one key that no head attends to."""
    values = make(heads, cache="packed", batch=1, k=300, holes="none", page_size=1)
    rows = torch.randn(300, 1, 576, generator=torch.Generator().manual_seed(0))
    rows[..., 128:256] *= size
    rows[7, :, :128] = -1e9
    values["q"][..., :128].abs_(), values["q"][..., 128:256].zero_()
    values |= {"kv_cache": packed_rows(rows), "slots": torch.arange(300)[None]}
    call = Call(SPARSE_MLA, values, device)
    out, exact = call.run().check()["out"].unflatten(-1, (4, 128)), call.exact["out"].unflatten(-1, (4, 128))
    assert ((out - exact).norm(dim=-1) < 0.01 * exact.norm(dim=-1)).all()


@pytest.mark.sanitize
@both_kernels
@both_caches
@pytest.mark.parametrize("slot", [-2, 448, 2**32 + 1, -(2**32) - 1, 2**32 - 1])
def test_bad_slot(heads, cache, slot, device):
    call = Call(SPARSE_MLA, make(heads, cache=cache, k=200, slots_dtype=torch.int64), device)
    spoil(call, "slots", (1, 130), slot)
    check_bad_data(call, "slots", nan=slice(1, 2))


@both_caches
def test_a_batch_invariant_token_has_the_same_bits_alone(cache, device):
    values = make(32, cache=cache, batch=9, k=1500, batch_invariant=True)
    together = Call(SPARSE_MLA, values, device).run().check()
    for i in range(4):
        alone = values | {name: values[name][i : i + 1] for name in ("q", "slots", "lse")}
        Call(SPARSE_MLA, alone, device).run().check_same_bits({k: x[i : i + 1] for k, x in together.items()})


@both_caches
def test_the_tuners_trials_have_the_calls_holes_and_shared_keys(cache, device):
    call = Call(SPARSE_MLA, make(cache=cache, k=100), device)
    slots = call.arguments["slots"]
    first, *_, last = Problem(SPARSE_MLA.default, (), call.arguments, None).trials(l2_bytes=1 << 20)
    assert not torch.equal(first.keywords["slots"], last.keywords["slots"])
    assert torch.equal(last.keywords["slots"] < 0, slots < 0)
    assert len(last.keywords["slots"].unique()) == len(slots.unique())
    assert last(tactic=1).isfinite().all()
