"""The serving loop in examples/, and attention on activations recorded from a real model.

A host with no network reads the activations from a file written elsewhere:

    PYTHONPATH=test/support python test/integrations/test_example.py .recorded/smollm2.pt
    FI_RECORDED_QKV=.recorded/smollm2.pt pytest test/integrations/test_example.py -m cuda
"""

import json
import math
import os
import re
import subprocess
import sys
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from checkout import ROOT
from torch._inductor.utils import run_and_get_code

import torch_fi_ops as fi
from torch_fi_ops import reference

EXAMPLES = ROOT / "examples"
sys.path.insert(0, str(EXAMPLES))

import checkpoint  # noqa: E402
import generate  # noqa: E402
import llama  # noqa: E402
from generate import Engine, Request  # noqa: E402

CPU = torch.device("cpu")
TINY = checkpoint.PRESETS["tiny"]
CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


def without_workspace(function):
    return lambda *args, workspace=None, **options: function(*args, **options)


_OPS = "linear", "add_rmsnorm_linear", "add_rmsnorm_linear_rope_append_kv", "paged_decode", "paged_prefill"
REFERENCE_OPS = SimpleNamespace(**{name: without_workspace(getattr(reference, name)) for name in _OPS})


def assert_as_accurate(actual, plain, exact):
    """`actual` is at most twice as far from `exact` as the reference is at the same precision."""
    error, allowed = ((x.cpu().double() - exact.cpu()).abs().max().item() for x in (actual, plain))
    assert error <= 2 * allowed


class LoggingEngine(Engine):
    """Keeps each step's batch and logits. Its cache starts as NaN, so that a stray read shows."""

    def __init__(self, model, *, compiled=False, **options):
        self.batches, self.logits = [], []
        super().__init__(model, **options)
        for pool in self.cache:
            pool.fill_(math.nan)
        # After the fill, so that a write from the warm-up steps shows too.
        self.decode_steps = self.compile() if compiled else {}

    def forward(self, batch):
        logits = super().forward(batch)
        self.batches.append(batch)
        self.logits.append(logits.clone())
        return logits

    def serve(self, requests):
        for request in requests:
            self.submit(request)
        return list(self.run())

    def replay_on_reference(self, dtype):
        """Returns the logits and the cache that the same batches give on the eager reference."""
        weights = {name: weight.to(CPU, dtype) for name, weight in self.model.state_dict().items()}
        model = llama.Llama(self.model.config).load(weights)
        cache = [pool.fill_(math.nan) for pool in model.new_cache(len(self.cache[0]), self.page_size)]
        with mock.patch.object(llama, "fi", REFERENCE_OPS):
            return [model(batch, cache, None) for batch in self.batches], cache


def random_requests(*lengths):
    """One request for each (prompt tokens, new tokens)."""
    generator = torch.Generator().manual_seed(0)
    prompts = [torch.randint(TINY.vocab, (prompt,), generator=generator).tolist() for prompt, _ in lengths]
    return [Request(prompt, new) for prompt, (_, new) in zip(prompts, lengths, strict=True)]


def mixed_requests():
    """At `max_batch=5`, these reuse freed pages and decode with 5, 4, 3, 2 and 1 of them running."""
    return random_requests((600, 14), (1, 3), (16, 5), (15, 12), (33, 2), (7, 8), (70, 5), (2, 4))


def assert_matches_reference(engine):
    plain_logits, plain_cache = engine.replay_on_reference(engine.model.norm.dtype)
    exact_logits, exact_cache = engine.replay_on_reference(torch.float64)
    assert_as_accurate(*map(torch.cat, (engine.logits, plain_logits, exact_logits)))

    caches = [torch.stack(cache).cpu() for cache in (engine.cache, plain_cache, exact_cache)]
    written = ~caches[-1].isnan()
    assert torch.equal(~caches[0].isnan(), written)
    assert_as_accurate(*(cache[written] for cache in caches))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_eager_steps_match_the_reference(dtype):
    engine = LoggingEngine(checkpoint.random_model(TINY, CPU, dtype), max_batch=5, pages=52)
    engine.serve(mixed_requests())
    assert_matches_reference(engine)


@pytest.mark.compile
def test_compiled_steps_match_the_reference(device):
    torch.compiler.reset()
    model = checkpoint.random_model(TINY, torch.device(device), torch.bfloat16)
    with torch._dynamo.config.patch(error_on_recompile=True):
        engine, (code,) = run_and_get_code(lambda: LoggingEngine(model, max_batch=5, pages=52, compiled=True))
        engine.serve(mixed_requests())

    assert_matches_reference(engine)
    decodes = [batch.seq_lens for batch in engine.batches if batch.cu_seqlens_q is None]
    live_of_rows = {(int(lengths.count_nonzero()), len(lengths)) for lengths in decodes}
    assert live_of_rows == {(5, 8), (4, 4), (3, 4), (2, 2), (1, 2)}
    assert {step.graph is not None for step in engine.decode_steps.values()} == {device == "cuda"}

    # A copy of the cache or the workspace would be a buffer whose size does not follow the batch's.
    shapes = re.findall(r"= empty_strided_\w+\(\((.*?)\)", code)
    assert shapes
    assert [shape for shape in shapes if not re.search(r"s\d+", shape)] == []


def test_requests_wait_for_pages_and_return_them():
    model = checkpoint.random_model(TINY, CPU, torch.float32)
    lengths = (9, 7), (20, 12), (3, 2), (5, 9)
    tight = LoggingEngine(model, max_batch=4, pages=8, page_size=4)
    roomy = LoggingEngine(model, max_batch=4, pages=8)
    queued, together = random_requests(*lengths), random_requests(*lengths)
    tight.serve(queued)
    roomy.serve(together)

    assert [len(batch.seq_lens) for batch in tight.batches if batch.cu_seqlens_q is not None] == [1, 1, 2]
    assert [r.output for r in queued] == [r.output for r in together]
    assert [len(r.output) for r in queued] == [7, 12, 2, 9]
    assert sorted(tight.free_pages) == list(range(8))
    assert tight.step() == []


@pytest.mark.parametrize("lengths", [(0, 4), (4, 0), (30, 3)])
def test_a_request_that_cannot_run_is_refused(lengths):
    engine = Engine(checkpoint.random_model(TINY, CPU, torch.float32), max_batch=2, pages=2)
    with pytest.raises(ValueError, match="at most 32 tokens"):
        engine.submit(*random_requests(lengths))


def test_the_script_runs_a_preset_without_hugging_face_packages(tmp_path):
    for package in "transformers", "huggingface_hub", "safetensors":
        (tmp_path / f"{package}.py").write_text("raise ImportError")
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), str(Path(fi.__file__).parents[1])])}
    options = ["--model=tiny", "--device=cpu", "--prompt=Hi", "--prompt=Hello", "--max-new-tokens=3"]
    printed = subprocess.check_output(
        [sys.executable, EXAMPLES / "generate.py", *options], env=env, text=True
    )
    reply = r"\[\d+, \d+, \d+\]\n\n"
    assert re.fullmatch(rf"> Hi\n{reply}> Hello\n{reply}6 tokens in .* tokens/s \(cpu, float32\)\n", printed)


def test_smollm2_text_equals_transformers():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    loaded = checkpoint.load(checkpoint.DEFAULT_MODEL, CPU, torch.float32)
    requests = [
        Request(loaded.encode(text), budget, loaded.stop_tokens)
        for text, budget in zip(generate.PROMPTS, [24, 20, 7, 16, 12, 18], strict=True)
    ]
    engine = LoggingEngine(loaded.model, max_batch=3, pages=16)
    assert engine.serve(requests) != requests  # They overtake each other.
    assert requests[0].output[-1] in loaded.stop_tokens

    theirs = AutoModelForCausalLM.from_pretrained(checkpoint.DEFAULT_MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint.DEFAULT_MODEL)
    for text, request in zip(generate.PROMPTS, requests, strict=True):
        chat = [{"role": "user", "content": text}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = theirs.generate(**inputs, max_new_tokens=request.max_new_tokens, do_sample=False)[0]
        assert request.prompt + request.output == tokens.tolist()
    assert "Paris" in loaded.decode(requests[0].output)


def save_folder(folder, model_type="llama", shard_size="1GB", **settings):
    """Saves a small random checkpoint whose words are "0" to "99", and returns its model."""
    import tokenizers
    import transformers

    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=100,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=256,
        initializer_range=0.125,
        eos_token_id=None,
        **settings,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.uniform_(0.5, 1.5)
    model.save_pretrained(folder, max_shard_size=shard_size)

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(100)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return model


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"shard_size": "50KB"}, id="sharded"),
        pytest.param({"tie_word_embeddings": True}, id="tied"),
        pytest.param({"rope_parameters": LLAMA3_ROPE, "head_dim": 32}, id="llama3"),
        pytest.param({"model_type": "mistral", "sliding_window": 8}, id="window"),
    ],
)
def test_a_local_folder_matches_transformers(tmp_path, settings):
    theirs = save_folder(tmp_path, **settings)
    loaded = checkpoint.load(str(tmp_path), CPU, torch.float32)
    request = Request(loaded.encode(" ".join(map(str, range(40)))), 6)
    assert request.prompt == list(range(40))

    engine = LoggingEngine(loaded.model, max_batch=1, pages=3)
    engine.serve([request])
    expected = theirs(torch.tensor([request.prompt + request.output[:-1]])).logits[0, -6:]
    torch.testing.assert_close(torch.cat(engine.logits), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "qwen2"}, "model_type='qwen2'"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"mlp_bias": True}, "mlp_bias=True"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config="),
        ({"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_type='linear'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2.input_layernorm.weight"),
    ],
)
def test_an_unsupported_folder_is_refused(tmp_path, change, message):
    save_folder(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        checkpoint.load(str(tmp_path), CPU, torch.float32)


RECORDED_TOKENS = 672  # Under 4 MB in all.
RECORDED_LAYERS = 0, 15, 29


def record(folder):
    """Returns (q, k, v) after RoPE, as bf16 `[tokens, heads, D]`, from three layers reading English."""
    from pydoc_data.topics import topics

    loaded = checkpoint.pretrained(folder, CPU, torch.float32)
    prompt = loaded.encode(topics["execmodel"] + topics["types"][:8000])[:RECORDED_TOKENS]
    # With a single page, a layer's cache is the prompt's keys and values in order.
    engine = Engine(loaded.model, max_batch=1, pages=1, page_size=RECORDED_TOKENS + 1)
    engine.submit(Request(prompt, 1))
    with mock.patch.object(fi, "paged_prefill", wraps=fi.paged_prefill) as attention:
        engine.step()
    calls = [attention.call_args_list[layer].args[:3] for layer in RECORDED_LAYERS]
    return [(q.bfloat16(), k[0, :-1].bfloat16(), v[0, :-1].bfloat16()) for q, k, v in calls]


@pytest.fixture(scope="module", params=["cpu", CUDA])
def recorded(request):
    """Each recorded layer's q, K cache, V cache and block table, with pages in a random order."""
    device = request.param
    if path := os.environ.get("FI_RECORDED_QKV"):
        layers = torch.load(path)
    else:
        from huggingface_hub.errors import LocalEntryNotFoundError

        try:
            # GPU hosts often have no network, and a download there would wait for its time-outs.
            folder = checkpoint.download(checkpoint.DEFAULT_MODEL, local_files_only=device == "cuda")
        except LocalEntryNotFoundError:
            if device == "cpu":
                raise
            pytest.skip("needs FI_RECORDED_QKV, or SmolLM2 in the Hugging Face cache (`make demo`)")
        layers = record(folder)

    order = torch.randperm(RECORDED_TOKENS // 16, generator=torch.Generator().manual_seed(0))
    table = order.argsort().int()
    paged = [
        (q, k.unflatten(0, (-1, 16))[order], v.unflatten(0, (-1, 16))[order], table) for q, k, v in layers
    ]
    return [[tensor.to(device) for tensor in layer] for layer in paged]


def assert_within_rounding(op, q, k_cache, v_cache, *rest):
    """Allows for rounding the softmax weights, their sum and the result to q's dtype, and no more."""
    actual = getattr(fi, op)(q, k_cache, v_cache, *rest, workspace=fi.Workspace(q.device))
    exact, magnitude = (
        getattr(reference, op)(q.double(), k_cache.double(), values.double(), *rest)
        for values in (v_cache, v_cache.abs())
    )
    bound = torch.finfo(q.dtype).eps / 2 * (magnitude + 2 * exact.abs())
    excess = (actual - exact).abs() - bound
    assert excess.max().item() <= 0


@pytest.mark.parametrize("lengths", [[RECORDED_TOKENS], [1, RECORDED_TOKENS, 17, 513, 256, 130]], ids=len)
def test_decode_on_recorded_activations(recorded, lengths):
    for q, k_cache, v_cache, table in recorded:
        seq_lens = table.new_tensor(lengths)
        tables = table.repeat(len(lengths), 1)
        assert_within_rounding("paged_decode", q[seq_lens - 1], k_cache, v_cache, tables, seq_lens)


def test_prefill_on_recorded_activations(recorded):
    # The whole prompt, a chunk from its middle, and a few tokens that follow a long prefix.
    spans = [(0, RECORDED_TOKENS), (300, 501), (650, 653)]
    for q, k_cache, v_cache, table in recorded:
        queries = torch.cat([q[start:end] for start, end in spans])
        seq_lens = table.new_tensor([end for _, end in spans])
        cu_seqlens_q = table.new_tensor([0, *accumulate(end - start for start, end in spans)])
        tables = table.repeat(len(spans), 1)
        assert_within_rounding(
            "paged_prefill", queries, k_cache, v_cache, tables, seq_lens, cu_seqlens_q, RECORDED_TOKENS
        )


if __name__ == "__main__":
    destination = Path(sys.argv[1])
    destination.parent.mkdir(parents=True, exist_ok=True)
    torch.save(record(checkpoint.download(checkpoint.DEFAULT_MODEL)), destination)
