"""indexer_scores: its arithmetic, its schedule at the sizes of a server, and bad data."""

import math

import pytest
import torch
from calls import Call, on_device
from cases import INDEXER_SCORES
from cases.case import FP8, HALVES

import torch_fi_ops as fi

every_dtype = pytest.mark.parametrize("dtype", [FP8, *HALVES], ids=str)


def checked(device, **keywords):
    return Call(INDEXER_SCORES, INDEXER_SCORES.make(**keywords), device).run().check()


@every_dtype
def test_a_score_weighs_the_positive_products(dtype, device):
    keys = torch.zeros(3, 128, device=device)
    keys[0, 5], keys[1, 5], keys[2, 127] = 7, -14, 3.5
    cache = torch.zeros(2, 2, 132, dtype=torch.uint8, device=device)
    fi.append_packed(keys, cache, torch.tensor([2, 3, 0], device=device))
    q = torch.zeros(2, 2, 128)
    q[:, 0, 5], q[:, 1, 5], q[:, 1, 127] = 2, -1, 4
    indices = [torch.tensor(x, device=device) for x in ([[1, 0]], [3], [0, 2])]
    weights = torch.tensor([[1, 10], [0.5, -1]], device=device)
    scores = torch.full((2, 4), 99.0, device=device)
    _, lengths = fi.indexer_scores(q.to(dtype).to(device), weights, cache, *indices, 4, scores=scores)
    assert lengths.tolist() == [2, 3]
    assert scores.tolist() == [[14, 140, 99, 99], [7, -14, -14, 99]]


BATCHES = {
    "skewed": {"lengths": [70, 0, 30_000, 1, 4097, 16], "q_lens": [1] * 6, "max_len": 30_000},
    "mixed": {"lengths": [9000, 333, 2500, 40, 700], "q_lens": [1, 333, 0, 3, 37], "max_len": 9000},
    "more tokens than keys": {"lengths": [20, 0, 3], "q_lens": [50, 4, 4], "max_len": 20},
    "many requests": {"batch": 700, "q_len": 2, "max_len": 90, "page_size": 16},
    "empty passes": {"lengths": [300] + [0] * 600 + [500], "q_lens": [1] * 602, "max_len": 500},
}


@every_dtype
@pytest.mark.parametrize("name", BATCHES)
def test_batches(name, dtype, device):
    checked(device, **BATCHES[name], dtype=dtype, spare_rows=2)


@pytest.mark.sanitize
@every_dtype
@pytest.mark.parametrize("heads", [1, 32, 33, 64, 65, 128])
def test_every_count_of_tokens_in_a_unit(heads, dtype, device):
    q_lens = list(range(18))
    checked(device, lengths=[200 - n for n in q_lens], q_lens=q_lens, max_len=200, heads=heads, dtype=dtype)


@every_dtype
def test_sums_are_closer_than_fp16_products(dtype, device):
    """Hopper's FP8 sums come to 1.4e-4, and all others to 1e-7."""
    call = Call(INDEXER_SCORES, INDEXER_SCORES.make(max_len=2000, dtype=dtype), device)
    scores, exact = call.run().check()["scores"].nan_to_num(), call.exact["scores"].nan_to_num()
    assert (scores - exact).norm() / exact.norm() < (2e-4 if (dtype, device) == (FP8, "cuda") else 1e-6)


def test_a_wide_table_and_max_len_change_no_bit(device):
    values = on_device(device, INDEXER_SCORES.values("fp8"))
    scores, lengths = fi.indexer_scores(**values)
    table = torch.nn.functional.pad(values["block_tables"], (0, 2600), value=-1)
    wide, same_lengths = fi.indexer_scores(**values | {"block_tables": table, "max_len": 163_840})
    seen = torch.arange(scores.shape[1], device=device) < lengths[:, None]
    assert torch.equal(lengths, same_lengths) and torch.equal(wide[:, : scores.shape[1]][seen], scores[seen])


def test_a_nan_key_has_a_nan_score(device):
    values = INDEXER_SCORES.values("fp8", q_len=1)
    values["k_cache"][values["block_tables"][0, 0]].view(-1)[3 * 128 + 77] = 0x7F
    scores = Call(INDEXER_SCORES, values, device).run().check()["scores"]
    assert scores[0].isnan().nonzero().tolist() == [[3]]


def with_bad_data(device, name, index, value, message):
    """On a GPU, the results with and without it. The CPU must raise."""
    values = INDEXER_SCORES.make(lengths=[150, 140, 130], q_lens=[2, 3, 2], index_dtype=torch.int64)
    call = Call(INDEXER_SCORES, values, device)
    clean = call.run().check()
    call.reset()
    values[name][index] = value
    call.buffers[name].load(values[name])
    if device == "cuda":
        return call.run().read(), clean
    with pytest.raises(ValueError, match=message):
        call.run()
    call.check_nothing_written("with bad data")
    return None


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.sanitize
@pytest.mark.parametrize("page", [-1, 11, 2**32 + 1])
def test_keys_in_a_page_that_the_cache_lacks_are_nan(page, device):
    if results := with_bad_data(device, "block_tables", (1, 1), page, r"block_tables\[1, 1\] is"):
        actual, expected = results
        expected["scores"][2:5, 64:128] = math.nan
        assert_same(actual, expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("length", [-1, 151, 2**32 + 5])
def test_tokens_of_a_request_with_a_bad_length_get_minus_1(length, device):
    if results := with_bad_data(device, "seq_lens", 1, length, r"seq_lens\[1\] is"):
        actual, expected = results
        expected["scores"][2:5], expected["lengths"][2:5] = math.nan, -1
        assert_same(actual, expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("offset", [-3, 8, 2**32 + 2])
def test_requests_with_bad_offsets_have_no_tokens(offset, device):
    if results := with_bad_data(device, "cu_seqlens_q", 1, offset, "cu_seqlens_q goes from 0"):
        actual, expected = results
        expected["scores"][:5], expected["lengths"][:5] = math.nan, 0
        assert_same(actual, expected)


def test_pages_and_scores_past_32_bit_offsets(device):
    pages = [0, 2**31 // 132 + 1, 2**32 // 132 + 1]
    cache = torch.empty(pages[-1] + 1, 1, 132, dtype=torch.uint8, device=device)
    slots = torch.tensor(pages, dtype=torch.int32, device=device)
    keys = torch.tensor([[1.0], [2.0], [4.0]], device=device).repeat(1, 128)
    fi.append_packed(keys, cache, slots, pow2_scales=True)
    q = torch.ones(3, 1, 128, dtype=torch.float16, device=device)
    requests = (slots[None], slots.new_tensor([3]), slots.new_tensor([0, 3]))
    scores, _ = fi.indexer_scores(q, keys.new_ones(3, 1), cache, *requests, 2**29)
    assert scores[2, :3].tolist() == [128, 256, 512]
    del cache, scores
    torch.cuda.empty_cache()
