"""FlashMLA's and FlashInfer's sparse calls against plain attention."""

import math

import pytest
import torch
from cases.case import FP8
from sparse_calls import BATCH, Q_LEN, K, Selection

import torch_fi_ops as fi
from torch_fi_ops.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata
from torch_fi_ops.flashinfer.mla import trtllm_batch_decode_with_kv_cache_mla as flashinfer_mla

SOME = torch.zeros(2)


def check_decode(selection, arguments, out, lse):
    lengths = arguments.get("topk_length", torch.full((BATCH,), K)).repeat_interleave(Q_LEN).tolist()
    selection.check(out.flatten(0, 1), lse.mT.flatten(0, 1), lengths, arguments.get("attn_sink"), math.inf)


@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_flash_mla_decode(packed, extras, device):
    selection = Selection(device, packed=packed)
    arguments = selection.decode(sink=extras, lengths=extras)
    check_decode(selection, arguments, *flash_mla_with_kvcache(**arguments))


def test_flash_mla_decode_as_sglang_calls_it(device):
    selection = Selection(device, packed=True)
    arguments, lengths = selection.decode(), selection.ints([K] * BATCH)
    schedule, splits = get_mla_metadata(
        cache_seqlens=lengths, num_q_tokens_per_head_k=32, num_heads_k=1, is_fp8_kvcache=True, topk=K
    )
    arguments |= {"k_cache": arguments["k_cache"].view(FP8), "block_table": lengths.new_empty(BATCH, 0)}
    arguments |= {"cache_seqlens": lengths, "tile_scheduler_metadata": schedule, "num_splits": splits}
    check_decode(selection, arguments, *flash_mla_with_kvcache(**arguments, workspace=fi.Workspace(device)))


@pytest.mark.parametrize("extras", [False, True])
def test_flash_mla_prefill(extras, device):
    selection = Selection(device)
    arguments = selection.prefill(sink=extras, lengths=extras)
    # vLLM passes some heads of a wider buffer.
    given = torch.full((BATCH * Q_LEN, 20, 512), math.nan, dtype=torch.bfloat16, device=device)[:, :16]
    out, _, lse = flash_mla_sparse_fwd(**arguments, out=given if extras else None)
    lengths = arguments["topk_length"].tolist() if extras else [K] * len(out)
    selection.check(out, lse, lengths, arguments.get("attn_sink"), math.inf)
    assert (out is given) == extras


@pytest.mark.parametrize(
    "use", [lambda x: x.float(), lambda x: x[0], lambda x: x * 2, torch.exp, lambda x: SOME - x]
)
def test_max_logits_is_refused_where_it_is_used(use):
    max_logits = flash_mla_sparse_fwd(**Selection("cpu").prefill())[1]
    with pytest.raises(NotImplementedError, match="max_logits"):
        use(max_logits)


@pytest.mark.parametrize(
    ("packed", "name", "lengths", "counts"),
    [
        (False, "seq_lens", [70, 900, 1], [69, 70, K, K, 0, 1]),
        (False, "sparse_mla_top_k_lens", [5, 70, 9, K, 1, 64], [5, 70, 9, K, 1, 64]),
        (True, "seq_lens", [70, K, 1], [K] * 6),
        (True, "seq_lens", [[5, 70], [9, K], [0, 64]], [5, 70, 9, K, 0, 64]),
        (True, "seq_lens", None, [K] * 6),
    ],
)
def test_flashinfer(packed, name, lengths, counts, device):
    selection = Selection(device, packed=packed)
    options = {"backend": "sparse", "kv_scale_format": "pow2_fp32"} if packed else {}
    options[name] = lengths and selection.ints(lengths)
    out, lse = flashinfer_mla(**selection.flashinfer(**options, return_lse=True))
    selection.check(out.flatten(0, 1), lse * math.log(2), counts)


def test_flashinfer_with_different_numbers_of_queries(device):
    selection = Selection(device)
    options = {"query": selection.q.flatten(0, 1), "block_tables": selection.slots.flatten(0, 1)}
    options |= {"cum_seq_lens_q": selection.ints([0, 4, 4, 5]), "seq_lens": selection.ints([70, 0, 9])}
    out, lse = flashinfer_mla(**selection.flashinfer(**options, return_lse=True))
    selection.check(out, lse * math.log(2), [67, 68, 69, 70, 9, 0])


def test_flashinfer_with_fp8_queries_and_keys(device):
    selection = Selection(device)
    q, cache = selection.q.to(FP8), selection.cache.to(FP8)
    selection.q, selection.rows = q.bfloat16(), cache.bfloat16().flatten(0, 1)
    out, lse = flashinfer_mla(
        **selection.flashinfer(query=q, kv_cache=cache, bmm2_scale=4.0, return_lse=True)
    )
    selection.check(out.flatten(0, 1) / 4, lse * math.log(2))


@pytest.mark.cuda
def test_a_replay_obeys_new_indices():
    selection = Selection("cuda", packed=True)
    arguments, graph = selection.decode(sink=True, lengths=True), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = flash_mla_with_kvcache(**arguments)
    selection.slots.copy_(selection.slots.flip(0, 2))
    arguments["topk_length"].copy_(selection.ints([3, 0, 100]))
    graph.replay()
    check_decode(selection, arguments, *results)


STRIDED = torch.empty(Q_LEN, BATCH, 16, 512, dtype=torch.bfloat16).transpose(0, 1)
CALLS = {"decode": flash_mla_with_kvcache, "prefill": flash_mla_sparse_fwd, "flashinfer": flashinfer_mla}


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("decode", {"causal": True}, "causal is True"),
        ("decode", {"indices": torch.zeros(1, 1, K)}, "indices has shape"),
        ("decode", {"topk_length": SOME}, "topk_length has shape"),
        ("decode", {"attn_sink": SOME}, "attn_sink has shape"),
        ("decode", {"out": STRIDED}, "out has strides"),
        ("prefill", {"indices": SOME}, "indices has shape"),
        ("prefill", {"topk_length": SOME}, "topk_length has shape"),
        ("flashinfer", {"sparse_mla_top_k": 64}, "block_tables has shape"),
        ("flashinfer", {"sparse_mla_top_k_lens": SOME}, "sparse_mla_top_k_lens has shape"),
        (
            "flashinfer",
            {"sparse_mla_top_k_lens": SOME, "sparse_mla_top_k": 0},
            "sparse_mla_top_k_lens was given",
        ),
        ("flashinfer", {"seq_lens": SOME}, "seq_lens has shape"),
        ("flashinfer", {"kv_scale_format": "e8m0"}, "kv_scale_format is 'e8m0'"),
        ("flashinfer", {"out": STRIDED}, "out has strides"),
    ],
)
def test_bad_arguments(name, fault, message):
    with pytest.raises(ValueError, match=f"^{CALLS[name].__name__}: {message}"):
        CALLS[name](**getattr(Selection("cpu"), name)() | fault)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("decode", {"is_fp8_kvcache": True, "k_cache": torch.zeros(1, 64, 1, 584, dtype=torch.uint8)}),
        ("prefill", {"kv": torch.zeros(4, 2, 576)}),
        ("flashinfer", {"kv_cache": torch.zeros(1, 64, 352, dtype=torch.uint8)}),
    ],
)
def test_other_caches_are_refused_by_name(name, fault):
    with pytest.raises(NotImplementedError, match=rf"\b{next(iter(fault))}\b"):
        CALLS[name](**getattr(Selection("cpu"), name)() | fault)
