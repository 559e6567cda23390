"""The FlashMLA adapter against plain attention."""

import math
from unittest import mock

import pytest
import torch
from cases.case import FP8
from checkout import ROOT
from flash_attn_calls import FLASH_MLA_CALLS, LATENT, Requests

import torch_fi_ops as fi
from torch_fi_ops.flash_mla import FlashMLASchedMeta, flash_mla_with_kvcache, get_mla_metadata

SOME = torch.zeros(2)


def prepare(name, device, **more):
    shape, options = FLASH_MLA_CALLS[name]
    requests = Requests(device, **(LATENT | shape | more))
    return requests, requests.flash_mla(**options)


@pytest.mark.parametrize("name", FLASH_MLA_CALLS)
def test_results(name, device):
    requests, arguments = prepare(name, device)
    requests.check(arguments, *flash_mla_with_kvcache(**arguments), empty_lse=math.inf)
    given = torch.full_like(arguments["q"][..., :512], math.nan)
    out, lse = flash_mla_with_kvcache(**arguments, out=given, workspace=fi.Workspace(device))
    assert out is given
    requests.check(arguments, out, lse, empty_lse=math.inf)


def test_fp8_with_descales(device):
    requests, arguments = prepare("causal", device, dtype=FP8)
    q_scale, k_scale = torch.tensor([[0.7], [0.4]], device=device)
    results = flash_mla_with_kvcache(**arguments, is_fp8_kvcache=True, descale_q=q_scale, descale_k=k_scale)
    scales = {"q_descale": q_scale, "k_descale": k_scale, "v_descale": k_scale}
    arguments |= {name: scale.expand(4, 1) for name, scale in scales.items()}
    requests.check(arguments, *results, empty_lse=math.inf)


def test_metadata_in_both_forms():
    requests, arguments = prepare("one token", "cpu")
    assert get_mla_metadata() == (FlashMLASchedMeta(), None)
    schedule, splits = get_mla_metadata(arguments["cache_seqlens"], 16, 1, is_fp8_kvcache=False)
    # SGLang keeps both in a graph's buffers.
    arguments["tile_scheduler_metadata"] = torch.ones(132, 8, dtype=torch.int32)[: len(schedule)].copy_(
        schedule
    )
    arguments["num_splits"] = torch.ones(9, dtype=torch.int32)[:5].copy_(splits)
    requests.check(arguments, flash_mla_with_kvcache(**arguments)[0])


def test_both_ways_to_ask_for_batch_invariance():
    _, arguments = prepare("one token", "cpu")
    by_hand = get_mla_metadata(arguments["cache_seqlens"], 16, 1)[0]
    by_hand.tile_scheduler_metadata = torch.zeros(1, 8, dtype=torch.int32)
    with mock.patch.object(fi, "mla_decode", wraps=fi.mla_decode) as spy:
        for options in ({}, {"enable_batch_invariant": True}, {"tile_scheduler_metadata": by_hand}):
            flash_mla_with_kvcache(**(arguments | options))
    assert [call.kwargs["batch_invariant"] for call in spy.call_args_list] == [False, True, True]


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["causal", "not causal"])
def test_a_replay_obeys_new_lengths(name):
    requests, arguments = prepare(name, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        arguments["tile_scheduler_metadata"], splits = get_mla_metadata(arguments["cache_seqlens"], 64, 1)
        results = flash_mla_with_kvcache(**arguments, num_splits=splits)
    requests.lengths = (0, 211, 80, 33)
    arguments["cache_seqlens"].copy_(requests.ints(requests.lengths))
    graph.replay()
    requests.check(arguments, *results, empty_lse=math.inf)


@pytest.mark.compile
def test_traces_as_one_graph():
    requests, arguments = prepare("causal", "cpu")
    torch.compiler.reset()
    results = torch.compile(flash_mla_with_kvcache, fullgraph=True, backend="aot_eager")(**arguments)
    requests.check(arguments, *results, empty_lse=math.inf)


def test_what_cannot_be_honoured_is_refused_by_name():
    _, arguments = prepare("one token", "cpu")
    page, cache = (ROOT / "docs" / "flash_attn.md").read_text(), arguments["k_cache"]
    extra = ["extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"]
    faults = [{name: SOME} for name in [*extra, "descale_q", "descale_k"]]
    faults += [{"k_cache": cache.expand(-1, -1, 2, -1)}, {"k_cache": cache.to(torch.float8_e5m2)}]
    faults += [{"is_fp8_kvcache": True, "k_cache": torch.zeros(1, 64, 1, 656, dtype=torch.uint8)}]
    for fault in faults:
        name = next(iter(fault))
        assert f"`{name}`" in page
        with pytest.raises(NotImplementedError, match=rf"^flash_mla_with_kvcache: .*\b{name}\b"):
            flash_mla_with_kvcache(**(arguments | fault))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"q": SOME}, "q has shape"),
        ({"k_cache": SOME}, "k_cache has shape"),
        ({"block_table": None}, "block_table or cache_seqlens is None"),
        ({"attn_sink": SOME}, "attn_sink or topk_length was given"),
        ({"out": SOME}, "out has shape"),
    ],
)
def test_bad_arguments(fault, message):
    with pytest.raises(ValueError, match=f"^flash_mla_with_kvcache: {message}"):
        flash_mla_with_kvcache(**(prepare("one token", "cpu")[1] | fault))
