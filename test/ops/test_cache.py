"""Cache writes: rounding to FP8, RoPE, and slots and positions out of range."""

import math

import pytest
import torch
from calls import Call
from cases import APPEND_CACHE, APPEND_KV, APPEND_PACKED, ROPE_APPEND_KV
from cases.case import FP8, HALVES

import torch_fi_ops as fi


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("fp8", [False, True], ids=["same", "fp8"])
@pytest.mark.parametrize("scale", [None, "one"])
def test_every_16_bit_value(dtype, fp8, scale, device):
    values = APPEND_CACHE.make(batch=2, entry=(2**15,), page_size=1, dtype=dtype, fp8=fp8, scale=scale)
    values["x"] = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(2, -1)
    Call(APPEND_CACHE, values, device).run().check()


def test_fp8_stores_x_over_scale_saturated(device):
    x = torch.tensor([[3.0, -1.0, 1000.0, -math.inf]], dtype=torch.float16, device=device)
    cache = torch.empty(1, 1, 4, dtype=FP8, device=device)
    fi.append_cache(x, cache, torch.tensor([0], device=device), scale=torch.tensor([2.0], device=device))
    assert cache.cpu().float().flatten().tolist() == [1.5, -0.5, 448, -448]


@pytest.mark.sanitize
@pytest.mark.parametrize("fp8", [False, True], ids=["same", "fp8"])
def test_a_latent_and_its_rope_key_are_stored_side_by_side(fp8, device):
    """As an engine holds them: the RoPE key is the last columns of a wider projection."""
    latent, projection = (torch.randn(3, width, device=device).bfloat16() for width in (512, 2112))
    cache = torch.zeros(2, 4, 576, dtype=FP8 if fp8 else latent.dtype, device=device)
    fi.append_cache(
        latent, cache, torch.tensor([6, -1, 1], device=device), x_pe=projection[:, -64:], scale=0.5
    )
    expected = torch.zeros(8, 576, device=device)
    expected[[6, 1]] = 2 * torch.cat([latent, projection[:, -64:]], 1)[[0, 2]].float()
    assert torch.equal(cache.float().flatten(0, 1), expected.to(cache.dtype).float())


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "case", [APPEND_CACHE, APPEND_KV, APPEND_PACKED, ROPE_APPEND_KV], ids=lambda case: case.name
)
@pytest.mark.parametrize("slot", [48, 2**31 - 1, 2**32 + 1], ids=["just past", "far past", "wraps"])
def test_slot_past_the_cache(case, slot, device):
    """The CPU raises, and the GPU skips it. The cache has 48 slots."""
    values = case.values("bare", batch=3) | {"slots": torch.tensor([5, -1, 47])}
    call = Call(case, values, device)
    call.buffers["slots"].load(torch.tensor([5, slot, 47]))
    if device == "cpu":
        with pytest.raises(ValueError, match=rf"{case.name}.*slots"):
            call.run()
        call.check_nothing_written("with a bad slot")
    else:
        call.run().check()


@pytest.mark.parametrize(
    ("interleaved", "expected"),
    [(False, [-3, 2, 1, 4, 5, 6]), (True, [-2, 1, 3, 4, 5, 6])],
    ids=["halves", "interleaved"],
)
def test_rope_turns_the_first_pair_by_a_right_angle(interleaved, expected, device):
    x = torch.arange(1.0, 7.0).view(1, 1, 6).to(device)
    cache, zero = x.new_empty(1, 2, 1, 1, 6), torch.tensor([0], device=device)
    out = fi.rope_append_kv(x, x, x, cache, zero, zero, x.new_tensor([[0, 1, 1, 0]]), interleaved=interleaved)
    assert out.flatten().tolist() == expected
    assert cache.view(2, 6).tolist() == [expected, [1, 2, 3, 4, 5, 6]]


@pytest.mark.sanitize
@pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
@pytest.mark.parametrize(
    ("dim", "rotary_dim"),
    [
        (2, 2),
        (64, 0),
        (64, 16),
        (80, 20),
        (96, 96),
        (128, 64),
        (128, 128),
        (256, 250),
        (512, 512),
        (512, 128),
        (512, 20),
        (510, 500),
    ],
)
def test_rope_in_place_in_a_fused_projection(dim, rotary_dim, interleaved, device):
    options = {"interleaved": interleaved, "q_norm": "same", "k_norm": "same"}
    call = Call(ROPE_APPEND_KV, ROPE_APPEND_KV.make(dim=dim, rotary_dim=rotary_dim, **options), device)
    first = call.run().check()
    call.reset()
    parts = [call.arguments[name] for name in "qkv"]
    qkv = torch.cat(parts, 1)
    q, k, v = qkv.split([part.shape[1] for part in parts], 1)
    fi.rope_append_kv(**call.arguments | {"q": q, "k": k, "v": v}, out=q)
    call.check_same_bits(first, q, when="in place")
    assert torch.equal(k, parts[1]) and torch.equal(v, parts[2])


@pytest.mark.sanitize
def test_rope_with_any_one_tensor_misaligned(device):
    values = ROPE_APPEND_KV.values("full")
    for name in Call(ROPE_APPEND_KV, values, "cpu").buffers:
        Call(ROPE_APPEND_KV, values, device, layout={name: "odd"}).run().check()


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "keywords", [{"batch": 0, "spare_rows": 3}, {"q_heads": 0}, {"heads": 0}], ids=["slots", "q", "kv"]
)
def test_rope_with_one_part_empty(keywords, device):
    Call(ROPE_APPEND_KV, ROPE_APPEND_KV.make(**keywords), device).run().check()


@pytest.mark.sanitize
@pytest.mark.parametrize("position", [-1, 50, 2**32 + 1], ids=["negative", "just past", "wraps"])
def test_position_outside_the_table(position, device):
    """The CPU raises, and the GPU gives NaN in that token's q and key. The table has 50 rows."""
    values = ROPE_APPEND_KV.make(batch=3) | {"slots": torch.tensor([5, 6, 7])}
    call = Call(ROPE_APPEND_KV, values, device)
    expected = call.run().check()
    call.reset()
    call.buffers["positions"].load(values["positions"].index_fill(0, torch.tensor(1), position))
    if device == "cpu":
        with pytest.raises(ValueError, match=rf"rope_append_kv: positions\[1\] is {position}, .* 50 rows"):
            call.run()
        call.check_nothing_written("with a bad position")
    else:
        expected["out"][1] = expected["kv_cache"][0, 0, 6] = math.nan
        call.run().check_same_bits(expected, when="with a bad position")


def packed_groups(x, token_bytes, device, **options):
    """The values and scales that `append_packed` stores for one token's first group, `x`."""
    row = torch.zeros(1, 128 if token_bytes == 132 else 576)
    row[0, : len(x)] = torch.tensor(x)
    cache = torch.zeros(1, 1, token_bytes, dtype=torch.uint8, device=device)
    fi.append_packed(row.to(device), cache, torch.zeros(1, dtype=torch.int32, device=device), **options)
    stored = cache.cpu().flatten()
    return stored[: len(x)].view(FP8).tolist(), stored[min(row.shape[1], 512) :][:4].view(
        torch.float32
    ).item()


@pytest.mark.parametrize("token_bytes", [132, 656])
def test_packed_scale_is_the_largest_magnitude_over_448(token_bytes, device):
    assert packed_groups([3, -1344], token_bytes, device) == ([1, -448], 3)
    assert packed_groups([3, -1344], token_bytes, device, pow2_scales=True) == ([0.75, -320], 4)
    assert packed_groups([3, -896], token_bytes, device, pow2_scales=True) == ([1.5, -448], 2)


@pytest.mark.parametrize(("token_bytes", "floor"), [(132, 1e-4 / 448), (656, 1e-4)])
def test_packed_zeros_nan_and_inf(token_bytes, floor, device):
    assert packed_groups([0], token_bytes, device) == ([0], pytest.approx(floor, rel=1e-6, abs=0))
    (nan, other), scale = packed_groups([math.nan, 896], token_bytes, device)
    assert math.isnan(nan) and (other, scale) == (448, 2)
    (nan, other), scale = packed_groups([-math.inf, 896], token_bytes, device, pow2_scales=True)
    assert math.isnan(nan) and (other, scale) == (0, math.inf)
