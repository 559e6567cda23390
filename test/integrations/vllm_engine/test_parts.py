"""The parts besides attention, under vLLM's compiler: linear layers, norms, RoPE and the sampler."""

import json

import pytest
import torch
from engines import (
    assert_same_logprobs,
    checkpoint,
    counted_ops,
    counted_ops_of_ranks,
    engine,
    on_cpu,
    random_prompts,
    reference_logprobs,
    save_in_fp8,
    served_logprobs,
)
from safetensors.torch import save_file
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

pytestmark = on_cpu

COMPILED = {"enforce_eager": False, "max_num_batched_tokens": 96}


def generate(llm, prompts, settings):
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], settings, use_tqdm=False)
    return [list(result.outputs[0].token_ids) for result in results]


def ops_of_one_step(llm, length):
    with counted_ops() as ops:
        generate(llm, random_prompts(length, seed=length), SamplingParams(max_tokens=1))
    return ops


class TestCompiledLlama:
    """vLLM runs Llama through its Transformers back end."""

    @pytest.fixture(scope="class")
    def served(self, tmp_path_factory):
        folder = tmp_path_factory.mktemp("llama")
        model = checkpoint(folder, "llama")
        with engine(folder, **COMPILED) as llm:
            yield llm, model

    def test_small_and_large_steps(self, served):
        assert_same_logprobs(*served, random_prompts(150, 5, 21))

    def test_a_small_step_has_five_launches_a_layer(self, served):
        # The first norm has no residual, and the last feeds the LM head outside the compiled graph.
        per_layer = {"paged_prefill": 2, "add_rmsnorm_linear": 2, "linear": 5}
        per_layer |= {"linear_rope_append_kv": 1, "add_rmsnorm_linear_rope_append_kv": 1}
        assert ops_of_one_step(served[0], 64) == per_layer | {"add_rmsnorm": 1, "sample": 1}

    def test_a_large_step_keeps_vllms_layers(self, served):
        assert ops_of_one_step(served[0], 65) == {
            "append_kv": 2,
            "paged_prefill": 2,
            "linear": 1,
            "sample": 1,
        }

    def test_a_seeded_request_ignores_its_batch(self, served):
        llm, (prompt, other) = served[0], random_prompts(6, 9, seed=2)
        seeded = SamplingParams(seed=7, temperature=1.5, top_p=0.9, max_tokens=6, ignore_eos=True)
        penalised = SamplingParams(repetition_penalty=2, max_tokens=6)
        (alone,) = generate(llm, [prompt], seeded)
        assert generate(llm, [other, prompt], [penalised, seeded])[1] == alone
        seeded.seed = 8
        assert generate(llm, [prompt], seeded)[0] != alone

    def test_each_request_has_its_own_filter(self, served):
        (llm, model), prompts = served, random_prompts(4, seed=3)
        probs, order = reference_logprobs(model, prompts, 1)[0, 0].exp().sort(descending=True)
        filters = {
            1: {"temperature": 0},
            2: {"top_k": 2},
            3: {"top_p": float(probs[:3].sum() - probs[2] / 2)},
            4: {"min_p": float((probs[3] + probs[4]) / 2 / probs[0])},
        }
        draws = 24
        settings = [SamplingParams(seed=s, max_tokens=1, **f) for s in range(draws) for f in filters.values()]
        tokens = torch.tensor(generate(llm, prompts * len(settings), settings)).view(draws, len(filters))
        for kept, drawn in zip(filters, tokens.T, strict=True):
            assert set(drawn.tolist()) == set(order[:kept].tolist())

    def test_penalties_stay_vllms(self, served):
        (llm, model), prompts = served, random_prompts(100, seed=4)
        options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
        plain, penalised = (
            model.generate(torch.tensor(prompts), repetition_penalty=p, **options)[:, -6:].tolist()
            for p in (1.0, 3.0)
        )
        settings = SamplingParams(temperature=0, repetition_penalty=3, max_tokens=6, ignore_eos=True)
        assert generate(llm, prompts, settings) == penalised != plain

    def test_weights_updated_in_place(self, served, tmp_path):
        llm, model = served
        updated = checkpoint(tmp_path, "llama", seed=1)
        for source in (updated, model):
            llm.apply_model(lambda target, source=source: target.load_weights(source.state_dict().items()))
            llm.reset_prefix_cache()
            assert_same_logprobs(llm, source, random_prompts(7, seed=5), steps=2)


def test_compiled_qwen3_with_fp8_weights(tmp_path):
    """A model of vLLM's own, whose norms of q and k join the rotation."""
    model = checkpoint(tmp_path, "qwen3", head_dim=32)
    save_in_fp8(tmp_path, model)
    prompts = random_prompts(30, 5)
    with engine(tmp_path, dtype="float16", **COMPILED) as llm:
        served, ops = served_logprobs(llm, prompts, 3), ops_of_one_step(llm, 10)
    # A small step leaves activations unquantised, so it is as close as the dequantised model in fp16.
    exact = reference_logprobs(model, prompts, 3)
    assert (served - exact).norm() <= 2 * (reference_logprobs(model.half(), prompts, 3) - exact).norm()
    assert (ops["rope_append_kv"], ops["add_rmsnorm_linear"], ops["linear"]) == (2, 3, 6)


def test_the_all_reduce_joins_the_norms_if_asked(tmp_path):
    model = checkpoint(tmp_path, "qwen3", head_dim=32)
    options = {"tensor_parallel_size": 2, "enforce_eager": False}
    with engine(tmp_path, {"allreduce": True}, **options) as llm, counted_ops_of_ranks(llm) as ranks:
        assert_same_logprobs(llm, model, random_prompts(30), steps=2)
    # Between CPUs, a communicator's fused call is a sum by torch.distributed and then the norm.
    assert [ops["_allreduce_distributed"] for ops in ranks] == [2 * 4] * 2


def test_lora(tmp_path):
    model = checkpoint(tmp_path / "base", "qwen3", head_dim=32)
    prompts, adapter = random_prompts(20, 5), {}
    plain = reference_logprobs(model, prompts, 2)
    for name, layer in model.model.named_modules(prefix="model"):
        if isinstance(layer, torch.nn.Linear):
            a, b = 0.1 * torch.randn(8, layer.in_features), 0.1 * torch.randn(layer.out_features, 8)
            adapter |= {
                f"base_model.model.{name}.lora_{x}.weight": w for x, w in zip("AB", (a, b), strict=True)
            }
            layer.weight.data += b @ a
    save_file(adapter, tmp_path / "adapter_model.safetensors")
    targets = sorted({name.split(".")[-3] for name in adapter})
    (tmp_path / "adapter_config.json").write_text(
        json.dumps({"r": 8, "lora_alpha": 8, "target_modules": targets})
    )

    with engine(tmp_path / "base", enable_lora=True, max_lora_rank=8) as llm, counted_ops() as ops:
        assert_same_logprobs(llm, model, prompts, steps=2, lora_request=LoRARequest("a", 1, str(tmp_path)))
        torch.testing.assert_close(served_logprobs(llm, prompts, 2), plain, atol=1e-4, rtol=0)
    assert ops["linear"] == 4 * (2 * 4 + 1)
