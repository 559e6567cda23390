"""Models that vLLM serves on our kernels give transformers' results."""

import functools

import pytest
import torch
import transformers
from engines import (
    assert_same_logprobs,
    checkpoint,
    counted_ops,
    engine,
    on_cpu,
    random_prompts,
    reference_logprobs,
    served_logprobs,
)
from vllm import SamplingParams

pytestmark = on_cpu

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEEPSEEK = {
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 64,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
}
GEMMA = {"head_dim": 32, "sliding_window": 20, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8}
GPT_OSS = {"head_dim": 64, "sliding_window": 20, "num_local_experts": 4, "num_experts_per_tok": 2}


def test_smollm_with_chunked_prefill_a_prefix_hit_and_speculation():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    story = "The quick brown fox jumps over the lazy dog, and then it runs far into the forest. " * 3
    texts = [story + "The quick", "The capital of France is", story + "After that"]
    settings = SamplingParams(temperature=0, max_tokens=8)
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3, "prompt_lookup_min": 2}

    with engine(SMOLLM, skip_tokenizer_init=False, speculative_config=ngram, disable_log_stats=False) as llm:
        results = llm.generate(texts[:2], settings) + llm.generate(texts[2:], settings)
        metrics = {metric.name: metric for metric in llm.get_metrics()}

    for text, result in zip(texts, results, strict=True):
        prompt = tokenizer(text, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=8, do_sample=False)[0, prompt.input_ids.shape[1] :]
        assert result.outputs[0].text == tokenizer.decode(tokens, skip_special_tokens=True)
    assert len(results[0].prompt_token_ids) > 48  # More than a step takes.
    assert results[2].num_cached_tokens >= 32
    assert metrics["vllm:spec_decode_num_accepted_tokens"].value > 0


def test_deepseek_v3(tmp_path):
    model = checkpoint(tmp_path, "deepseek_v3", **DEEPSEEK)
    with engine(tmp_path, max_num_batched_tokens=150) as llm, counted_ops() as ops:
        # Chunks of over 128 tokens are expanded, the second one with a context. The rest are absorbed.
        assert_same_logprobs(llm, model, random_prompts(330, 9, 30))
    assert ops["mla_decode"] and ops["append_cache"] and ops["topk_sigmoid"]
    assert ops["ragged_prefill"] == 2 * (1 + 2)


def test_gemma_2(tmp_path):
    """Compiled, so that its norms' bias and its GELU go through our linear layers."""
    model = checkpoint(tmp_path, "gemma2", **GEMMA)
    with engine(tmp_path, enforce_eager=False) as llm, counted_ops() as ops:
        assert_same_logprobs(llm, model, random_prompts(70, 5, 21))
    assert ops["add_rmsnorm_linear"] == 2 * ops["add_rmsnorm_linear_rope_append_kv"] > 0


def test_gpt_oss(tmp_path):
    model = checkpoint(tmp_path, "gpt_oss", **GPT_OSS)
    with engine(tmp_path) as llm:
        assert_same_logprobs(llm, model, random_prompts(70, 5, 21))


def test_a_hybrid_models_attention_layers(tmp_path):
    sizes = {"conv_dim": 128, "block_dim": 128, "block_auto_adjust_ff_dim": False, "num_hidden_layers": 3}
    model = checkpoint(tmp_path, "lfm2", layer_types=["conv", "full_attention", "conv"], **sizes)
    with engine(tmp_path, enable_prefix_caching=False) as llm:
        assert_same_logprobs(llm, model, random_prompts(70, 5))


class Fp8Cache(transformers.DynamicCache):
    SCALE = 0.3

    def update(self, keys, values, *args, **kwargs):
        rounded = ((x / self.SCALE).to(torch.float8_e4m3fn).to(x.dtype) * self.SCALE for x in (keys, values))
        return super().update(*rounded, *args, **kwargs)


@pytest.mark.parametrize(
    ("model_type", "sizes", "attention"),
    [
        ("qwen3", {"head_dim": 32}, {"append_kv", "paged_prefill"}),
        ("deepseek_v3", DEEPSEEK | {"first_k_dense_replace": 2}, {"append_cache", "mla_decode"}),
    ],
    ids=["dense", "mla"],
)
def test_an_fp8_cache_under_batch_invariance(model_type, sizes, attention, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    model = checkpoint(tmp_path, model_type, **sizes)
    prompts = random_prompts(50, 5)
    plain = reference_logprobs(model, prompts, 3)
    model.register_forward_pre_hook(
        lambda _, args, __: (args, {"past_key_values": Fp8Cache()}), with_kwargs=True
    )
    rounded = reference_logprobs(model, prompts, 3)
    with engine(tmp_path, kv_cache_dtype="fp8") as llm, counted_ops() as ops:
        for layer in llm.llm_engine.vllm_config.compilation_config.static_forward_context.values():
            layer._k_scale.fill_(Fp8Cache.SCALE)
            layer._v_scale.fill_(Fp8Cache.SCALE)
        served = served_logprobs(llm, prompts, 3)
    # A value at the edge between two FP8 numbers may round either way, so the measure is all of the rounding.
    assert (served - rounded).norm() < 0.05 * (plain - rounded).norm()
    assert ops.keys() == attention | {"sample"}  # No choice of op hangs on the batch.


def test_non_causal_attention_with_a_window_and_heads_of_512(tmp_path):
    """Block drafters such as DFlash attend like this. Here the model's own layers are made to."""
    sizes = {"head_dim": 512, "use_sliding_window": True, "sliding_window": 6, "max_window_layers": 0}
    model, (prompt,) = checkpoint(tmp_path, "qwen3", **sizes), random_prompts(20)
    with engine(tmp_path, enable_prefix_caching=False) as llm, pytest.MonkeyPatch.context() as patch:
        from vllm.v1.worker.gpu.model_states import (
            default,
        )  # After the CPU worker has replaced CUDA's streams.

        patch.setattr(
            default, "build_attn_metadata", functools.partial(default.build_attn_metadata, causal=False)
        )
        served = served_logprobs(llm, [prompt], 1)
    hidden = (torch.arange(20)[:, None] - torch.arange(20)).abs() >= 6
    mask = torch.zeros(1, 1, 20, 20).masked_fill(hidden, -torch.inf)
    logits = model(torch.tensor([prompt]), attention_mask={"sliding_attention": mask}).logits
    torch.testing.assert_close(served, logits[:, -1:].log_softmax(-1), atol=1e-4, rtol=0)
