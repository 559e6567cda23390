"""The adapters against FlashInfer 0.7.8 itself, where it is installed and has a kernel for the GPU."""

import importlib

import pytest
import torch
from accuracy import fp8_inaccuracy
from cases.case import FP8
from flashinfer_batch import Batch
from test_flashinfer_sampling import SAMPLERS, assert_samples, assert_verifies_chains
from test_flashinfer_signatures import CONSTANTS, ENTRY_POINTS, describe, numbers
from test_flashinfer_topk import K, make_rows, make_table

from torch_fi_ops import flashinfer as ours

# Skipped while collecting, so that FI_REQUIRE_GPU=1 does not ask for FlashInfer too.
theirs = pytest.importorskip("flashinfer")
if theirs.__version__ != "0.7.8":
    pytest.skip("the adapters follow FlashInfer 0.7.8", allow_module_level=True)

BF16_EPS = torch.finfo(torch.bfloat16).eps
GPT_OSS = {"heads": (16, 2), "head_size": 64}


def their(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"flashinfer.{module}"), name)


def randn(*shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to("cuda", dtype)


def assert_rows_close(actual, expected, share):
    """Each row may differ by `share` of its largest magnitude."""
    assert actual.shape == expected.shape and actual.dtype == expected.dtype
    actual, expected = actual.float(), expected.float()
    assert ((actual - expected).abs().amax(-1) / expected.abs().amax(-1)).max().item() <= share


@pytest.mark.parametrize("path", [path for path in ENTRY_POINTS if "raw_logits" not in path])
def test_signatures(path):
    assert describe(ENTRY_POINTS[path]) == describe(their(path))


@pytest.mark.parametrize("path", CONSTANTS)
def test_constants(path):
    assert numbers(CONSTANTS[path]) == numbers(their(path))


@pytest.mark.cuda
@pytest.mark.parametrize("variant", ["plain", "NHD pair", "sinks", "window", "speculative", "FP8"])
def test_decode_against_xqa(variant):
    shapes = {
        "sinks": GPT_OSS,
        "window": GPT_OSS,
        "speculative": {"q_lens": (4,) * 3},
        "FP8": {"kv_dtype": FP8},
    }
    batch = Batch("cuda", **shapes.get(variant, {}))
    options = {
        "NHD pair": {"kv_layout": "NHD", "kv_cache": batch.cache("NHD", stacked=False)},
        "sinks": {"sinks": batch.sinks},
        "window": {"window_left": 20},
        "speculative": batch.drafts(),
        "FP8": {"bmm2_scale": 0.5},
    }.get(variant, {})
    workspace = torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")
    arguments = batch.decode(**options, workspace_buffer=workspace, backend="xqa")
    actual = ours.decode.trtllm_batch_decode_with_kv_cache(**arguments)
    expected = theirs.decode.trtllm_batch_decode_with_kv_cache(**arguments)
    # Each side rounds its softmax weights and its result. With an FP8 cache, XQA rounds the queries and
    # the weights to FP8.
    assert_rows_close(actual, expected, 2 * torch.finfo(FP8).eps if variant == "FP8" else 3 * BF16_EPS)


@pytest.mark.cuda
@pytest.mark.parametrize("q_lens", [(1, 1, 1), (4, 4, 4), (4, 1, 2)], ids=["single", "uniform", "ragged"])
@pytest.mark.parametrize("kv_layout", ["NHD", "HND"])
def test_xqa(kv_layout, q_lens):
    batch = Batch("cuda", q_lens=q_lens, **GPT_OSS)
    options = {"kv_cache": batch.cache(kv_layout, stacked=kv_layout == "NHD"), "kv_layout": kv_layout}
    options |= {"workspace_buffer": torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")}
    options |= {"window_left": 20, "sinks": batch.sinks} | (batch.drafts() if max(q_lens) > 1 else {})
    actual, expected = (
        x.decode.xqa_batch_decode_with_kv_cache(**batch.xqa(**options)) for x in (ours, theirs)
    )
    assert_rows_close(actual, expected, 3 * BF16_EPS)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["rmsnorm", "gemma_rmsnorm", "fused_add_rmsnorm", "gemma_fused_add_rmsnorm"])
def test_norms(name):
    def run(library):
        rows = [randn(5, 4096), randn(5, 4096, seed=1)][: 2 if "add" in name else 1]
        out = getattr(library, name)(*rows, randn(4096, seed=2), 0.1)
        return rows if out is None else [*rows, out]

    torch.testing.assert_close(run(ours), run(theirs))


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["rmsnorm_quant", "fused_add_rmsnorm_quant"])
def test_quantized_norms(name):
    def run(library):
        rows = [randn(5, 4096), randn(5, 4096, seed=1)][: 2 if "add" in name else 1]
        out = torch.empty(5, 4096, dtype=FP8, device="cuda")
        getattr(library, name)(out, *rows, randn(4096, seed=2), torch.tensor([0.3], device="cuda"), 0.1)
        return out.cpu(), rows

    (actual, our_rows), (expected, their_rows) = run(ours), run(theirs)
    assert fp8_inaccuracy(actual, expected) is None
    torch.testing.assert_close(our_rows, their_rows)


@pytest.mark.cuda
@pytest.mark.parametrize("sorted", [False, True])
def test_top_k(sorted):
    x = randn(4, 32000, dtype=torch.float32)

    def run(library):
        values, ids = library.top_k(x, 50, sorted)
        if sorted:
            return values, ids
        ids, order = ids.sort()
        return values.gather(1, order), ids

    torch.testing.assert_close(run(ours), run(theirs), rtol=0, atol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("tie_break", [0, 1, 2])
@pytest.mark.parametrize("windows", [False, True])
def test_top_k_transforms(windows, tie_break):
    x, lengths, starts = make_rows("cuda", windows, ties=tie_break > 0)
    table, requests = make_table(2, "cuda"), lengths % 2
    shared = {"tie_break": tie_break, "row_starts": starts}
    paged = {"page_size": 16, "page_table_row_starts": lengths % 7 if windows else None}

    def run(library):
        results = [
            library.top_k_ragged_transform(x, 3 * lengths, lengths, K, **shared),
            library.top_k_page_table_transform(x, table, lengths, K, requests, **shared),
            library.top_k_page_table_transform(x, table, lengths, K, requests, **shared, **paged),
        ]
        return torch.stack(results).sort().values

    assert torch.equal(run(ours), run(theirs))


@pytest.mark.cuda
@pytest.mark.parametrize(("name", "options", "probs"), SAMPLERS, ids=[f"{n}{o}" for n, o, _ in SAMPLERS])
def test_their_samplers_have_the_distributions_of_ours(name, options, probs):
    assert_samples(theirs, name, options, probs, "cuda")


@pytest.mark.cuda
def test_their_chain_sampler_counts_as_ours_does():
    assert_verifies_chains(theirs, "cuda")
