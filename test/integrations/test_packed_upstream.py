"""The packed caches against vLLM's kernels, installed or under $FI_PEER_DIR, bit for bit and both ways."""

import math

import pytest
import torch
from accuracy import difference
from cases.case import FP8

import torch_fi_ops as fi
from benchmarks.peers import load_vllm_library
from torch_fi_ops.reference.indexer import unpack_keys

# Skipped while collecting, so that FI_REQUIRE_GPU=1 does not ask for this library too.
if not torch.cuda.is_available():
    pytest.skip("vLLM's kernels need a GPU", allow_module_level=True)
try:
    load_vllm_library("_C_stable_libtorch")
except FileNotFoundError as error:
    pytest.skip(str(error), allow_module_level=True)

pytestmark = pytest.mark.cuda
vllm = torch.ops._C_cache_ops
PAGES, PAGE_SIZE = 40, 64
TOKENS = PAGES * PAGE_SIZE
padded_or_not = pytest.mark.parametrize("padding", [0, 192])


def rows(width):
    """Of every magnitude. The first are zeros, have a NaN or an infinity, or an amax of just 448."""
    generator = torch.Generator().manual_seed(0)
    exponents = torch.randint(-30, 12, (TOKENS, 1), generator=generator)
    x = torch.randn(TOKENS, width, generator=generator) * 2.0**exponents
    x[0], x[4] = 0, 448
    x[1, 3], x[2, 3], x[3, 3] = math.nan, math.inf, -math.inf
    return x.bfloat16().cuda()


def slots_with_holes():
    slots = torch.randperm(TOKENS, generator=torch.Generator().manual_seed(0))
    slots[9::10] = -1
    return slots.cuda()


def new_cache(token_bytes, padding):
    pages = torch.full((PAGES, PAGE_SIZE * token_bytes + padding), 0x11, dtype=torch.uint8, device="cuda")
    return pages[:, : PAGE_SIZE * token_bytes].unflatten(1, (PAGE_SIZE, token_bytes))


def write_keys_as_vllm(keys, cache, slots, pow2):
    vllm.indexer_k_quant_and_cache(keys, cache, slots, 128, "ue8m0" if pow2 else "fp32")


def int32(x):
    return torch.tensor(x, dtype=torch.int32, device="cuda")


@padded_or_not
@pytest.mark.parametrize("pow2", [False, True])
def test_keys_are_written_as_vllm_writes_them(pow2, padding):
    keys, slots = rows(128), slots_with_holes()
    ours, theirs = (new_cache(132, padding) for _ in "ab")
    fi.append_packed(keys, ours, slots, pow2_scales=pow2)
    write_keys_as_vllm(keys, theirs, slots, pow2)
    for actual, expected in zip(unpack_keys(ours.cpu()), unpack_keys(theirs.cpu()), strict=True):
        assert difference(actual, expected) is None
    assert torch.equal(ours, theirs)


@padded_or_not
def test_latents_are_written_as_vllm_writes_them(padding):
    (x, x_pe), slots = rows(576).split([512, 64], 1), slots_with_holes()
    ours, theirs = (new_cache(656, padding) for _ in "ab")
    fi.append_packed(x, ours, slots, x_pe=x_pe, pow2_scales=True)
    vllm.concat_and_cache_mla(x, x_pe, theirs, slots, "fp8_ds_mla", torch.ones(1, device="cuda"), False)
    assert difference(*(cache.cpu()[..., 512:528].view(torch.float32) for cache in (ours, theirs))) is None
    assert torch.equal(ours, theirs)


@padded_or_not
def test_vllm_gathers_our_keys(padding):
    keys, cache = rows(128)[4:], new_cache(132, padding)
    fi.append_packed(keys, cache, torch.arange(len(keys), device="cuda"))
    values, scales = torch.empty_like(keys, dtype=FP8), cache.new_empty(len(keys), 4)
    vllm.cp_gather_indexer_k_quant_cache(cache, values, scales, int32([range(PAGES)]), int32([0, len(keys)]))
    for actual, expected in zip((values, scales.view(torch.float32)[:, 0]), unpack_keys(cache), strict=True):
        assert difference(actual, expected[: len(keys)]) is None


@padded_or_not
def test_vllm_widens_our_latents(padding):
    x, cache = rows(576), new_cache(656, padding)
    fi.append_packed(x, cache, torch.arange(TOKENS, device="cuda"))
    widened = torch.empty_like(x)
    vllm.cp_gather_and_upconvert_fp8_kv_cache(
        cache, widened, int32([range(PAGES)]), int32([0]), 1, None, None, None, None
    )
    values, scales, _ = cache.flatten(0, 1).split([512, 16, 128], 1)
    latents = values.view(FP8).float() * scales.view(torch.float32).repeat_interleave(128, 1)
    assert difference(widened, torch.cat([latents.bfloat16(), x[:, 512:]], 1)) is None


@padded_or_not
def test_we_score_the_keys_that_vllm_wrote(padding):
    """Token t's q picks element t of a key, with both signs, so its scores are that column's magnitudes."""
    keys, cache = rows(128)[4:], new_cache(132, padding)
    write_keys_as_vllm(keys, cache, torch.arange(len(keys), device="cuda"), pow2=True)
    unit = torch.eye(128, device="cuda")
    q, weights = torch.stack([unit, -unit], 1).to(FP8), unit.new_ones(128, 2)
    requests = (int32([range(PAGES)] * 128), int32([len(keys)] * 128), int32(range(129)))
    scores, _ = fi.indexer_scores(q, weights, cache, *requests, len(keys))
    values, scales = (x[: len(keys)] for x in unpack_keys(cache))
    assert torch.equal(scores.T, values.float().abs() * scales[:, None])
