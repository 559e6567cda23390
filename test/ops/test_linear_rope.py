"""What is particular to the QKV product with RoPE: its tilings, an FP8 cache, and bad data."""

import pytest
import torch
from accuracy import difference
from calls import Call, on_device
from cases import ADD_RMSNORM_LINEAR_ROPE_APPEND_KV, LINEAR_ROPE_APPEND_KV
from cases.case import HALVES

import torch_fi_ops as fi

both_ops = pytest.mark.parametrize(
    "case", [LINEAR_ROPE_APPEND_KV, ADD_RMSNORM_LINEAR_ROPE_APPEND_KV], ids=lambda case: case.name
)


# On an H100 these have a cluster per tile, a block per tile with and without turns, and several per block.
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("q_heads", "dim", "k"), [(2, 128, 4112), (90, 64, 272), (76, 128, 144), (68, 256, 144)]
)
@both_ops
def test_every_row_count_in_every_kind_of_tiling(case, q_heads, dim, k, device):
    for i, rows in enumerate([1, 8, 9, 17, 32, 33, 64] if device == "cuda" else [9]):
        options = {
            "dtype": HALVES[i % 2],
            "scales": [None, "channel", "block"][(i + q_heads) % 3],
            "bias": "same",
        }
        values = case.make(batch=rows, q_heads=q_heads, dim=dim, k=k, fp32_cos_sin=i % 4 < 2, **options)
        Call(case, values, device).run().check()


@pytest.mark.parametrize("options", [{"batch": 65}, {"dim": 96}, {"rotary_dim": 32}, {"batch": 40}], ids=str)
@pytest.mark.parametrize("workspace", [False, True])
@both_ops
def test_calls_that_take_several_launches(case, workspace, options, device):
    Call(case, case.values("full", **options), device, workspace=workspace).run().check()


@pytest.mark.parametrize("rows", [5, 64])
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_exact_products_give_the_bits_of_the_two_ops(dtype, fp8, rows, device):
    """Small integers, and angles in sixteenths, leave no rounding but the last. Some values saturate FP8."""
    scales = {"k_scale": "per head", "v_scale": "one", "v_scale_factor": 0.05}
    values = LINEAR_ROPE_APPEND_KV.make(batch=rows, dim=128, k=64, dtype=dtype, fp8=fp8, **scales)
    values["x"], values["weight"] = values["x"].round(), (8 * values["weight"]).round()
    values["cos_sin"] = (16 * values["cos_sin"]).round() / 16
    a = on_device(device, values)
    x, weight, apart = a.pop("x"), a.pop("weight"), a | {"kv_cache": a["kv_cache"].clone()}
    q = torch.ops.fi.linear_rope_append_kv(x, weight, **a)
    expected = torch.ops.fi.rope_append_kv(*fi.linear(x, weight).view(rows, 6, 128).split(2, 1), **apart)
    assert torch.equal(q, expected)
    assert torch.equal(a["kv_cache"].float(), apart["kv_cache"].float())


@both_ops
def test_bad_positions_and_slots_spoil_only_their_tokens(case, device):
    values = case.make(batch=5)
    call = Call(case, values, device)
    expected = call.run().check()
    pages, page_size = len(values["kv_cache"]), values["kv_cache"].shape[2]
    (first_page, first), (second_page, second) = (
        divmod(int(slot), page_size) for slot in values["slots"][:2]
    )
    values["positions"][0], values["slots"][1] = len(values["cos_sin"]), pages * page_size
    for name in ("positions", "slots"):
        call.buffers[name].load(values[name])
    call.reset()
    if device == "cpu":
        with pytest.raises(ValueError, match=r"slots\[1\] is"):
            call.run()
        return call.check_nothing_written("with a bad slot")
    expected["out"][0] = expected["kv_cache"][first_page, 0, first] = torch.nan
    expected["kv_cache"][second_page, :, second] = values["kv_cache"][second_page, :, second]
    for name, actual in call.run().read().items():
        assert difference(actual, expected[name]) is None, name


def test_new_residual_may_not_be_the_angles(device):
    a = on_device(device, ADD_RMSNORM_LINEAR_ROPE_APPEND_KV.make(batch=50, k=64))
    with pytest.raises(ValueError, match="new_residual overlaps cos_sin"):
        fi.add_rmsnorm_linear_rope_append_kv(**a, new_residual=a["cos_sin"])
