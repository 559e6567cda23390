"""A whole sparse layer needs no plan: it is one CUDA graph for any lengths, and one compiled graph."""

import pytest
import torch
from cases.case import FP8
from compiling import fresh_compiler  # noqa: F401

import torch_fi_ops as fi

REQUESTS, PAGES, PAGE_SIZE, TOKENS = 4, 80, 64, 12
# (each request's tokens, its length). Some are shorter than k, and the last steps are padded.
STEPS = [
    ([3, 3, 3, 3], [5000, 2049, 3, 700]),
    ([1, 9, 1, 1], [1, 5120, 2048, 4097]),
    ([1, 1, 0, 0], [3000, 65, 0, 0]),
    ([0, 0, 0, 0], [0, 0, 0, 0]),
]


def append(keys, latent, k_pe, new_slots, k_cache, kv_cache):
    fi.append_packed(keys, k_cache, new_slots, pow2_scales=True)
    write = fi.append_packed if kv_cache.dtype == torch.uint8 else fi.append_cache
    write(latent, kv_cache, new_slots, x_pe=k_pe)


def layer(step, k_cache, kv_cache, tables, workspace):
    append(step["keys"], step["latent"], step["k_pe"], step["new_slots"], k_cache, kv_cache)
    paged = k_cache, tables, step["seq_lens"], step["starts"], PAGES * PAGE_SIZE
    scores, lengths = fi.indexer_scores(step["index_q"], step["weights"], *paged)
    table = {"block_tables": tables, "page_size": PAGE_SIZE, "requests": step["requests"]}
    _, slots = fi.topk(scores, 2048, sorted=False, lengths=lengths, **table)
    return fi.sparse_mla(step["q"], kv_cache, slots, 0.07, q_pe=step["q_pe"], workspace=workspace), slots


def randn(*shape, device):
    return torch.randn(shape, device=device).bfloat16()


def make_state(packed, device):
    torch.manual_seed(0)
    pages, slots = REQUESTS * PAGES, torch.arange(REQUESTS * PAGES * PAGE_SIZE, device=device)
    k_cache = torch.empty(pages, PAGE_SIZE, 132, dtype=torch.uint8, device=device)
    kv_cache = (
        k_cache.new_empty(pages, PAGE_SIZE, 656) if packed else randn(pages, PAGE_SIZE, 576, device=device)
    )
    append(*(randn(len(slots), n, device=device) for n in (128, 512, 64)), slots, k_cache, kv_cache)
    return k_cache, kv_cache, torch.randperm(pages, device=device).int().view(REQUESTS, PAGES)


def make_step(counts, seq_lens, tables):
    device, padding = tables.device, [(0, -1)] * (TOKENS - sum(counts))
    places = [(r, n - i) for r, n in enumerate(seq_lens) for i in range(counts[r], 0, -1)] + padding
    requests, positions = torch.tensor(places, device=device).T
    slots = tables[requests, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    shapes = {"keys": [128], "latent": [512], "k_pe": [64], "q": [16, 512], "q_pe": [16, 64]}
    return {name: randn(TOKENS, *shape, device=device) for name, shape in shapes.items()} | {
        "index_q": randn(TOKENS, 64, 128, device=device).to(FP8),
        "weights": torch.randn(TOKENS, 64, device=device),
        "new_slots": slots.where(positions >= 0, -1),
        "requests": requests.int(),
        "seq_lens": torch.tensor(seq_lens, dtype=torch.int32, device=device),
        "starts": torch.tensor([0, *counts], device=device).cumsum(0).int(),
    }


def assert_steps_match_eager_calls(run, k_cache, kv_cache, tables):
    """`run` works on the given caches, and the eager calls on copies."""
    copies = k_cache.clone(), kv_cache.clone()
    for counts, seq_lens in STEPS:
        step = make_step(counts, seq_lens, tables)
        out, slots = run(step)
        expected_out, expected_slots = layer(step, *copies, tables, None)
        assert torch.equal(slots, expected_slots) and torch.equal(out, expected_out)
        assert torch.equal(k_cache, copies[0]) and torch.equal(kv_cache, copies[1])
        seen = [
            min(2048, n - i) for n, count in zip(seq_lens, counts, strict=True) for i in range(count)[::-1]
        ]
        assert (slots >= 0).sum(1).tolist() == seen + [0] * (TOKENS - len(seen))


@pytest.mark.cuda
@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
def test_a_replay_obeys_new_lengths(packed):
    state, workspace, graph = make_state(packed, "cuda"), fi.Workspace("cuda"), torch.cuda.CUDAGraph()
    captured = make_step([1] * REQUESTS, [1] * REQUESTS, state[2])
    with torch.cuda.graph(graph):
        results = layer(captured, *state, workspace)

    def replay(step):
        for name, tensor in step.items():
            captured[name].copy_(tensor)
        graph.replay()
        return results

    assert_steps_match_eager_calls(replay, *state)


@pytest.mark.compile
@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
def test_it_compiles_once_as_one_graph(packed, device):
    state, workspace = make_state(packed, device), fi.Workspace(device)
    compiled = torch.compile(layer, fullgraph=True)

    assert_steps_match_eager_calls(lambda step: compiled(step, *state, workspace), *state)
