"""The adapters against FA3 and FlashMLA themselves: vLLM's libraries, installed or under $FI_PEER_DIR."""

import math

import pytest
import torch
from cases.case import FP8
from flash_attn_calls import CALLS, FLASH_MLA_CALLS, LATENT, Requests, prepare
from sparse_calls import Selection

from benchmarks.peers import load_vllm_library
from torch_fi_ops import flash_attn, flash_mla

# Skipped while collecting, so that FI_REQUIRE_GPU=1 does not ask for these libraries too.
if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
    pytest.skip("FA3 and FlashMLA need compute capability 9.0", allow_module_level=True)
try:
    load_vllm_library("_vllm_fa3_C")
    load_vllm_library("_flashmla_C")
except FileNotFoundError as error:
    pytest.skip(str(error), allow_module_level=True)

pytestmark = pytest.mark.cuda

# The names in FA3's op of the arguments that its Python wrappers rename.
IN_THE_OP = {
    "k_cache": "k",
    "v_cache": "v",
    "qv": "q_v",
    "cache_seqlens": "seqused_k",
    "cache_batch_idx": "kv_batch_idx",
    "cache_leftpad": "leftpad_k",
    "block_table": "page_table",
    "causal": "is_causal",
    "sinks": "s_aux",
}


def real_fa3(arguments):
    """What FA3's wrappers do. vLLM ships only one of the three, and its build cannot append to a cache."""
    op, given = torch.ops._vllm_fa3_C.fwd.default, dict(arguments)
    q = given["q"]
    given.pop("fa_version", None)
    given["window_size_left"], given["window_size_right"] = given.pop("window_size", (-1, -1))
    given.setdefault("softmax_scale", (q.shape[-1] + (given["qv"].shape[-1] if "qv" in given else 0)) ** -0.5)
    if "k" in given and "cu_seqlens_q" not in given:  # vLLM's build has only the kernels that read lengths.
        given["cache_seqlens"] = given["k"].shape[1]
    if isinstance(given.get("cache_seqlens"), int):
        given["cache_seqlens"] = torch.full((len(q),), given["cache_seqlens"], dtype=torch.int32).cuda()
    keywords = dict.fromkeys(argument.name for argument in op._schema.arguments)
    keywords |= {"is_causal": False, "softcap": 0.0, "is_rotary_interleaved": True, "num_splits": 0}
    keywords |= {"sm_margin": 0, "cp_world_size": 1, "cp_rank": 0}
    return op(**(keywords | {IN_THE_OP.get(name, name): value for name, value in given.items()}))[:2]


def assert_agree(ours, theirs, dtype):
    """Each side rounds its softmax weights and its result. With FP8 inputs, FA3 rounds the weights to FP8."""
    for actual, expected in zip(ours, theirs, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    (out, lse), (their_out, their_lse) = ours, theirs
    share = 2 * torch.finfo(FP8).eps if dtype == FP8 else 3 * torch.finfo(dtype).eps
    error = (out.float() - their_out.float()).abs().amax(-1)
    assert (error <= share * their_out.float().abs().amax(-1)).all()
    assert lse.is_contiguous() == their_lse.is_contiguous()
    # Infinities, which mark rows with no key, must be equal.
    torch.testing.assert_close(lse, their_lse, rtol=0, atol=2 * torch.finfo(out.dtype).eps)


@pytest.mark.parametrize("name", CALLS)
def test_fa3(name):
    function, requests, arguments = prepare(name, "cuda")
    ours = getattr(flash_attn, function)(**arguments, return_softmax_lse=True)
    out, lse = real_fa3(arguments)
    if "sinks" in arguments or "s_aux" in arguments:
        # FA3 counts the sink in a row that sees no key, except where it skips that row's whole tile.
        lse = torch.where(lse == -math.inf, requests.sinks.float()[:, None], lse)
    assert_agree(ours, (out, lse), requests.dtype)


@pytest.mark.parametrize("name", FLASH_MLA_CALLS)
def test_flash_mla(name):
    shape, options = FLASH_MLA_CALLS[name]
    requests = Requests("cuda", **(LATENT | shape))
    a = requests.flash_mla(**options)
    shared = (a["q"], a["k_cache"], 512, a["cache_seqlens"], a["block_table"])
    scale, causal = a.get("softmax_scale", 576**-0.5), a.get("causal", False)
    theirs = torch.ops._flashmla_C.dense_decode_fwd(*shared, scale, causal, None, None, None)[:2]
    assert_agree(flash_mla.flash_mla_with_kvcache(**a), theirs, requests.dtype)


@pytest.mark.parametrize("sink", [False, True])
@pytest.mark.parametrize("heads", [64, 128])
def test_flash_mla_sparse_decode(heads, sink):
    """FlashMLA's kernel for Hopper refuses `topk_length` with this cache."""
    a = Selection("cuda", heads=heads, packed=True).decode(sink=sink)
    shared = (a["q"], a["k_cache"], a["indices"], None, a.get("attn_sink"), *[None] * 5)
    theirs = torch.ops._flashmla_C.sparse_decode_fwd(*shared, 512, a["softmax_scale"], None, False)[:2]
    assert_agree(flash_mla.flash_mla_with_kvcache(**a), theirs, torch.bfloat16)


@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize("heads", [16, 64, 128])
def test_flash_mla_sparse_prefill(heads, extras):
    a = Selection("cuda", heads=heads).prefill(sink=extras, lengths=extras)
    shared = (a["q"], a["kv"], a["indices"], a["sm_scale"], 512, a.get("attn_sink"), a.get("topk_length"))
    theirs = torch.ops._flashmla_C.sparse_prefill_fwd(*shared, None)
    assert_agree(flash_mla.flash_mla_sparse_fwd(**a)[::2], theirs[::2], torch.bfloat16)
