"""The FlashInfer adapters for attention, against plain attention in FlashInfer's terms."""

import math
from unittest import mock

import pytest
import torch
from cases.case import FP8
from flashinfer_batch import Batch

import torch_fi_ops as fi
from torch_fi_ops import flashinfer

decode = flashinfer.decode.trtllm_batch_decode_with_kv_cache
context = flashinfer.prefill.trtllm_batch_context_with_kv_cache
ragged = flashinfer.prefill.trtllm_ragged_attention_deepseek
mla = flashinfer.mla.trtllm_batch_decode_with_kv_cache_mla
counter_bytes = flashinfer.utils.get_trtllm_gen_multi_ctas_kv_counter_bytes

PROMPTS = (40, 1, 16)
LATENT = {"heads": (16, 1), "head_size": 576, "value_size": 512, "latent": True}
ENTRY_POINTS = {
    "decode": (decode, {}),
    "context": (context, {"q_lens": PROMPTS}),
    "ragged": (ragged, {"q_lens": PROMPTS, "heads": (2, 2), "head_size": 192, "value_size": 128}),
    "mla": (mla, LATENT | {"q_lens": (2, 2, 2)}),
}
every_entry_point = pytest.mark.parametrize("name", ENTRY_POINTS)
those_with_counters = pytest.mark.parametrize("name", ["decode", "context", "mla"])


def prepare(name, device, **shape):
    """The entry point, a batch, and the function that gives the arguments."""
    function, usual = ENTRY_POINTS[name]
    batch = Batch(device, **(usual | shape))
    return function, batch, getattr(batch, name)


@every_entry_point
@pytest.mark.parametrize("as_tensors", [False, True])
def test_scales_sinks_and_lse_in_base_two(name, as_tensors, device):
    function, batch, arguments = prepare(name, device)
    scales = {"bmm1_scale": 0.03, "bmm2_scale": 0.7}
    options = {key: torch.tensor(x, device=device) if as_tensors else x for key, x in scales.items()}
    options["attention_sinks" if name == "ragged" else "sinks"] = batch.sinks
    out, lse = function(**arguments(**options, return_lse=True))
    assert out.dtype == torch.bfloat16 and lse.shape == batch.q.shape[:-1]
    batch.check(out, lse, sinks=batch.sinks, **scales)


@every_entry_point
def test_given_results_are_filled(name, device):
    function, batch, arguments = prepare(name, device)
    rows = arguments()["query"].shape[:-1]
    out = torch.full((*rows, batch.value_size), math.nan, dtype=torch.bfloat16, device=device)
    lse = torch.full(rows, math.nan, device=device)
    assert function(**arguments(out=out, lse=lse)) is out
    batch.check(out, lse)


@every_entry_point
@pytest.mark.parametrize(
    ("q_dtype", "kv_dtype", "out_dtype"),
    [
        (FP8, FP8, torch.bfloat16),
        (FP8, FP8, torch.float16),
        (FP8, torch.bfloat16, torch.float16),
    ],
    ids=str,
)
def test_dtypes(name, q_dtype, kv_dtype, out_dtype, device):
    function, batch, arguments = prepare(name, device, q_dtype=q_dtype, kv_dtype=kv_dtype)
    options = {"out_dtype": out_dtype}
    if name in ("ragged", "mla"):
        shape = (*arguments()["query"].shape[:-1], batch.value_size)
        out = torch.empty(shape, dtype=out_dtype, device=device)
        options = {} if out_dtype == torch.bfloat16 else {"out": out}
    out = function(**arguments(**options))
    assert out.dtype == out_dtype
    batch.check(out)


@every_entry_point
def test_fp32_results_of_half_queries_come_with_a_warning(name, device):
    function, batch, arguments = prepare(name, device, q_dtype=torch.float16, kv_dtype=FP8)
    out = torch.empty(*arguments()["query"].shape[:-1], batch.value_size, device=device)
    with pytest.warns(
        UserWarning, match=r"out_dtype asks for torch\.float32, .* precision of torch\.float16"
    ):
        function(**arguments(out=out))
    batch.check(out)


@every_entry_point
def test_the_backend_as_flashinfers_tests_name_it(name):
    function, batch, arguments = prepare(name, "cpu")
    batch.check(*function(**arguments(backend="trtllm-native", return_lse=True)))


@pytest.mark.parametrize("name", ["decode", "context"])
@pytest.mark.parametrize("kv_layout", ["HND", "NHD"])
@pytest.mark.parametrize("stacked", [False, True])
def test_cache_layouts_with_a_window(name, kv_layout, stacked, device):
    function, batch, arguments = prepare(name, device)
    out = function(**arguments(kv_cache=batch.cache(kv_layout, stacked), kv_layout=kv_layout, window_left=20))
    batch.check(out, window_left=20)


def test_a_stack_of_one_is_both_keys_and_values(device):
    batch = Batch(device, latent=True)
    batch.check(decode(**batch.decode(kv_cache=batch.cache()[:, :1])))


def test_the_default_scale_is_one():
    batch = Batch("cpu", head_size=16)
    arguments = batch.decode()
    del arguments["bmm1_scale"]
    batch.check(decode(**arguments), bmm1_scale=1.0)


def test_an_output_scale_of_zero():
    assert not decode(**Batch("cpu").decode(bmm2_scale=0.0)).any()


def test_a_scale_in_log2_form_wins(device):
    batch = Batch(device)
    log2_form = torch.tensor([0.05 * math.log2(math.e)], device=device)
    batch.check(decode(**batch.decode(bmm1_scale_log2=log2_form)), bmm1_scale=0.05)


@pytest.mark.parametrize("masked", [False, True])
def test_speculative_decode(masked, device):
    batch = Batch(device, q_lens=(4, 4, 4))
    mask = batch.draft_mask() if masked else None
    out, lse = decode(**batch.decode(q_len_per_req=4, mask=mask, return_lse=True, sinks=[batch.sinks]))
    assert out.shape == batch.q.shape
    batch.check(out, lse, sinks=batch.sinks)


def test_decode_with_different_numbers_of_queries(device):
    batch = Batch(device, q_lens=(3, 1, 2))
    packing = {"q_len_per_req": None, "max_q_len": 3, "cum_seq_lens_q": batch.offsets(batch.q_lens)}
    batch.check(*decode(**batch.decode(**packing, return_lse=True)))


@pytest.mark.parametrize("name", ["decode", "context", "mla"])
def test_tables_may_be_longer_than_the_batch_and_lengths_unsigned(name, device):
    function, batch, arguments = prepare(name, device)
    longer = {key: torch.cat([arguments()[key]] * 2) for key in ("block_tables", "seq_lens")}
    longer["seq_lens"] = longer["seq_lens"].view(torch.uint32)
    batch.check(function(**arguments(**longer)))


def test_prefill_masks(device):
    batch = Batch(device, q_lens=PROMPTS)
    batch.check(context(**batch.context(causal=False)), causal=False)
    batch.check(context(**batch.context(causal=False, window_left=9, window_right=0)), window_left=9)
    both_sides = {"causal": False, "window_left": 9, "window_right": 3}
    batch.check(context(**batch.context(**both_sides)), **both_sides)
    batch.check(ragged(**batch.ragged(is_causal=False)), causal=False)
    batch.check(ragged(**batch.ragged(window_left=9)), window_left=9)


def test_a_ragged_request_with_no_key_is_neutral(device):
    batch = Batch(device, q_lens=(3, 2), lengths=(20, 0))
    out, lse = ragged(**batch.ragged(is_causal=False, return_lse=True))
    assert not out[3:].any() and (lse[3:] == -math.inf).all() and lse[:3].isfinite().all()


@pytest.mark.parametrize(
    ("options", "shape", "base"),
    [
        ({"return_lse_base": "basee"}, (6, 16), math.e),
        ({"backend": "cute-dsl"}, (3, 2, 16), math.e),
        ({"backend": "cute-dsl", "return_lse_base": "base2"}, (3, 2, 16), 2),
    ],
)
def test_mla_lse_follows_the_backend(options, shape, base):
    _, batch, arguments = prepare("mla", "cpu")
    out, lse = mla(**arguments(**options, return_lse=True, kv_cache=batch.k.transpose(1, 2)))
    assert out.shape == (3, 2, 16, 512) and lse.shape == shape
    batch.check(out, lse, base)


@pytest.mark.parametrize(("max_q_len", "backend", "base"), [(None, "auto", math.e), (3, "trtllm-gen", 2)])
def test_mla_with_different_numbers_of_queries(max_q_len, backend, base, device):
    _, batch, arguments = prepare("mla", device, q_lens=(3, 1, 2))
    packing = {"cum_seq_lens_q": batch.offsets(batch.q_lens), "max_q_len": max_q_len}
    batch.check(*mla(**arguments(**packing, backend=backend, return_lse=True)), base)


def test_the_counter_size_serves_both_libraries(device):
    assert counter_bytes(1, 1, 132) >= max(136 * 4, fi.Workspace(device).counters.nbytes)
    assert counter_bytes(2**20 + 1, 127, 132) == ((2**20 + 1) * 127 + 1) * 4


@those_with_counters
@pytest.mark.parametrize("size", ["helper's", "too small"])
def test_counters_are_left_at_zero(name, size, device):
    function, batch, arguments = prepare(name, device)
    # FlashInfer's size for this batch, on a GPU with few SMs.
    count = counter_bytes(3, 16, 132) if size == "helper's" else 3 * 16 * 4
    counters = torch.zeros(count, dtype=torch.uint8, device=device)
    keywords = arguments(multi_ctas_kv_counter_buffer=counters)
    first = function(**keywords)
    batch.check(first)
    assert torch.equal(function(**keywords), first)
    assert not counters.any() and not keywords["workspace_buffer"].any()


@those_with_counters
def test_counters_that_are_large_enough_reach_the_op(name):
    function, _, arguments = prepare(name, "cpu")
    counters = torch.zeros(fi.Workspace("cpu").counters.nbytes // 4)
    op = getattr(
        torch.ops.fi, {"decode": "paged_decode", "context": "paged_prefill", "mla": "mla_decode"}[name]
    )
    with mock.patch.object(op, "out", wraps=op.out) as spy:
        function(**arguments(multi_ctas_kv_counter_buffer=counters))
    assert spy.call_args.kwargs["counters"].data_ptr() == counters.data_ptr()


@pytest.mark.cuda
@those_with_counters
def test_a_replay_obeys_new_lengths_and_scales(name):
    function, batch, arguments = prepare(name, "cuda")
    counters = torch.zeros(counter_bytes(3, 16, 132), dtype=torch.uint8, device="cuda")
    scale = torch.ones(1, device="cuda")
    keywords = arguments(bmm1_scale=scale, bmm2_scale=0.7, multi_ctas_kv_counter_buffer=counters)
    function(**keywords, return_lse=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function(**keywords, return_lse=True)
    batch.lengths = (211, 80, 33)
    keywords["seq_lens"].copy_(torch.tensor(batch.lengths))
    scale.fill_(0.03)
    graph.replay()
    batch.check(*results, bmm1_scale=0.03, bmm2_scale=0.7)


@pytest.mark.compile
@every_entry_point
def test_traces_as_one_graph(name):
    function, batch, arguments = prepare(name, "cpu", **({"q_lens": (2, 2, 2)} if name == "decode" else {}))
    keywords = arguments(bmm2_scale=0.7, return_lse=True)
    if name == "decode":
        keywords["q_len_per_req"] = 2
    if name != "ragged":
        keywords["multi_ctas_kv_counter_buffer"] = torch.zeros(1024, dtype=torch.uint8)
    torch.compiler.reset()
    with mock.patch.dict(flashinfer._attention._workspace_bytes, clear=True):
        results = torch.compile(function, fullgraph=True, backend="aot_eager")(**keywords)
    batch.check(*results, bmm2_scale=0.7)


SOME = torch.zeros(1)
SKIP_SOFTMAX = {"skip_softmax_threshold_scale_factor": 100.0}
PAGED = SKIP_SOFTMAX | {"uses_shared_paged_kv_idx": False}
FP4 = {
    "out_dtype": "nvfp4",
    "out": object(),
    "o_sf_scale": 1.0,
    "o_sf_vec_size": 16,
    "kv_cache_sf": (SOME, SOME),
}
CONTEXT_PARALLEL = {"cp_world": 2, "cp_rank": 1, "causal_seqlens_kv_global": SOME}
VARIANTS = {"use_fp16_softmax": True, "uses_spcompress": True}
UNSUPPORTED = {
    "decode": PAGED
    | FP4
    | CONTEXT_PARALLEL
    | dict.fromkeys(["request_order", "request_order_plan"], SOME)
    | {"o_scale": 2.0, "enable_block_sparse_attention": True, "sparse_top_k": 4},
    "context": PAGED
    | FP4
    | VARIANTS
    | {"variable_window_token_starts": SOME, "variable_window_token_ends": SOME},
    "ragged": SKIP_SOFTMAX
    | VARIANTS
    | {"sage_attn_sfs": (SOME, None, None, None), "num_elts_per_sage_attn_blk": (1, 0, 0, 0)},
    "mla": PAGED
    | CONTEXT_PARALLEL
    | dict.fromkeys(["enable_dcp", "use_fp16_softmax", "batch_invariant"], True)
    | {"backend": "cudnn"},
}


@every_entry_point
def test_what_cannot_be_honoured_is_refused_by_name(name):
    function, _, arguments = prepare(name, "cpu")
    good = arguments()
    faults = [*UNSUPPORTED[name].items(), ("out", torch.empty(1, dtype=FP8))]
    keys = "key" if name == "ragged" else "kv_cache"
    faults += [(keys, torch.empty_like(good[keys], dtype=x)) for x in (torch.uint8, torch.float8_e5m2)]
    for argument, value in faults:
        with pytest.raises(NotImplementedError, match=rf"^{function.__name__}: .*\b{argument}\b"):
            function(**(good | {argument: value}))


@pytest.mark.parametrize("name", ["decode", "context"])
def test_fp8_queries_need_another_result_dtype(name):
    function, _, arguments = prepare(name, "cpu", q_dtype=FP8, kv_dtype=FP8)
    with pytest.raises(NotImplementedError, match=r"out_dtype asks for torch\.float8_e4m3fn"):
        function(**arguments())


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("decode", {"kv_layout": "DHN"}, "kv_layout is 'DHN'"),
        ("decode", {"backend": "fa9"}, "backend is 'fa9'"),
        ("decode", {"kv_cache": torch.empty(2, 3, 2, 16, 128)}, "kv_cache has shape "),
        ("decode", {"kv_cache": (SOME,)}, "kv_cache has shapes "),
        ("decode", {"query": torch.empty(3, 1, 8, 128)}, "query has shape "),
        ("decode", {"q_len_per_req": 2}, "q_len_per_req is 2"),
        ("decode", {"q_len_per_req": None}, "q_len_per_req is None"),
        ("decode", {"max_q_len": 1}, "needs both or neither"),
        ("decode", {"sinks": [SOME, SOME]}, "sinks is a list of 2"),
        ("decode", {"out": torch.empty(1, 8, 128, dtype=torch.float16)}, "out has shape "),
        ("decode", {"out": SOME, "out_dtype": torch.float16}, "out_dtype asks for"),
        ("decode", {"multi_ctas_kv_counter_buffer": torch.zeros(8)[::2]}, "must be contiguous"),
        ("decode", {"bmm1_scale": torch.ones(2)}, "bmm1_scale is torch.float32 with shape "),
        ("decode", {"bmm1_scale_log2": SOME.double()}, "bmm1_scale_log2 is torch.float64"),
        ("context", {"bmm2_scale": SOME.to("meta")}, "bmm2_scale is .* on meta"),
        ("context", {"batch_size": 4}, "the batch needs 4 rows"),
        ("context", {"window_right": 3}, "window_right is 3"),
        ("context", {"lse": SOME}, "lse has shape "),
        ("ragged", {"batch_size": 4}, "the batch needs 5 rows"),
        ("mla", {"qk_rope_head_dim": 32}, "query has shape "),
        ("mla", {"seq_lens": None}, "seq_lens is None"),
        ("mla", {"return_lse_base": "base10"}, "return_lse_base is 'base10'"),
    ],
)
def test_bad_arguments_write_nothing(name, fault, message):
    function, batch, arguments = prepare(name, "cpu")
    lse = torch.zeros(batch.q.shape[:-1])
    with pytest.raises(ValueError, match=rf"^{function.__name__}: .*{message}"):
        function(**(arguments(lse=lse) | fault))
    assert not lse.any()
