"""The references against PyTorch's own ops, and the checks against results known to be wrong."""

import math

import pytest
import torch
import torch.nn.functional as F
from calls import Call
from cases import PAGED_DECODE, PAGED_PREFILL, RMSNORM

from torch_fi_ops import reference


@pytest.mark.parametrize("causal", [True, False])
def test_attention_is_scaled_dot_product_attention(causal):
    values = PAGED_PREFILL.make(q_lens=[5], lens=[48], dtype=torch.float64, causal=causal)
    k, v = (values[name][values["block_tables"][0]].flatten(0, 1) for name in ("k_cache", "v_cache"))
    mask = torch.ones(5, 48, dtype=torch.bool).tril(48 - 5 if causal else 48)
    heads_first = (x.transpose(0, 1) for x in (values["q"], k, v))
    expected = F.scaled_dot_product_attention(*heads_first, attn_mask=mask, enable_gqa=True)
    torch.testing.assert_close(reference.paged_prefill(**values), expected.transpose(0, 1))


def test_rmsnorm_is_rms_norm():
    x, weight = RMSNORM.make(dtype=torch.float64).values()
    expected = F.rms_norm(x, weight.shape, weight + 1, 0.1)
    torch.testing.assert_close(reference.rmsnorm(x, weight, 0.1, weight_bias=1.0), expected)


def test_check_notices_one_key_missing_from_a_long_request():
    values = PAGED_DECODE.make(lens=[2, 8000], dtype=torch.float16)
    call = Call(PAGED_DECODE, values, "cpu")
    call.check(reference.paged_decode(**values))
    with pytest.raises(AssertionError, match=r"out is wrong .* leading indices \[1\]"):
        call.check(reference.paged_decode(**values, kv_starts=torch.tensor([0, 1])))


def test_check_notices_an_unwritten_output_and_a_stray_write():
    call = Call(RMSNORM, RMSNORM.make(), "cpu", layout="odd")
    with pytest.raises(AssertionError, match="out is wrong in 3 of 3 rows"):
        call.check()
    out = call.run().outs["out"]
    out.as_strided((), (), out.storage_offset() - 1).fill_(math.pi)
    with pytest.raises(AssertionError, match="out was written out of bounds"):
        call.check()
