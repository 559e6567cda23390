"""vLLM's GPU model of DeepSeek V3.2 and GLM-5 on our sparse MLA. Its own Triton kernel writes the caches."""

import pytest
from engines import (
    add_mtp_layer,
    assert_same_logprobs,
    checkpoint,
    counted_ops,
    counted_ops_of_ranks,
    engine,
    on_cpu,
    random_prompts,
    reference_logprobs,
    served_logprobs,
)
from sparse_models import SPARSE_SIZES, round_like_an_engine
from vllm import envs

from torch_fi_ops.vllm import indexer

pytestmark = on_cpu

MOE = {"first_k_dense_replace": 1, "n_routed_experts": 8, "n_group": 4, "topk_group": 2}
MOE |= {"num_experts_per_tok": 3, "moe_intermediate_size": 32}
_GPU_MODELS = "vllm.models.deepseek_v32.nvidia"
OPTIONS = {
    "block_size": 64,
    "disable_log_stats": False,
    "model_class_overrides": {
        "DeepseekV32ForCausalLM": f"{_GPU_MODELS}.model:DeepseekV32ForCausalLM",
        "GlmMoeDsaForCausalLM": f"{_GPU_MODELS}.model:DeepseekV32ForCausalLM",
        "DeepseekV32MTPModel": f"{_GPU_MODELS}.mtp:DeepseekV32MTP",
    },
}


def metric(llm, name):
    return next(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:{name}")


class TestDeepSeek:
    """The top-k is 24, a step has up to 48 tokens, and queries of over 8 count as prefills."""

    @pytest.fixture(scope="class")
    def served(self, tmp_path_factory):
        folder = tmp_path_factory.mktemp("deepseek")
        model = round_like_an_engine(checkpoint(folder, "deepseek_v32", **SPARSE_SIZES | MOE))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("torch_fi_ops.vllm.mla.MlaBuilder.reorder_batch_threshold", 8)
            with engine(folder, **OPTIONS) as llm:
                yield llm, model

    def test_chunks_beside_decodes_and_then_a_prefix_hit(self, served):
        short, long = random_prompts(5, 70)
        with counted_ops() as ops:
            assert_same_logprobs(*served, [short, long])
        assert ops["indexer_scores"] == ops["topk"] == ops["sparse_mla"] == 2 * 4
        assert_same_logprobs(*served, [long[:66] + short], steps=2)
        assert metric(served[0], "prefix_cache_hits") == 64

    def test_a_prompt_within_the_top_k_is_expanded(self, served, monkeypatch):
        layers = served[0].llm_engine.vllm_config.compilation_config.static_forward_context
        for name, layer in layers.items():
            if name.endswith(".attn"):  # As on a GPU.
                monkeypatch.setattr(layer, "_dense_mha_metadata_layer_name", name)
        with counted_ops() as ops:
            assert_same_logprobs(*served, random_prompts(24, seed=1), steps=1)
        assert ops["ragged_prefill"] == 2 and not {"indexer_scores", "sparse_mla"} & ops.keys()
        assert_same_logprobs(*served, random_prompts(3, 23, seed=2))

    def test_the_scores_keep_to_their_budget(self, served, monkeypatch):
        monkeypatch.setitem(vars(envs), "VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", 1)
        assert indexer._rows_at_once(max_len=2**15) == 8
        monkeypatch.setattr(indexer, "_rows_at_once", lambda max_len: 7)
        with counted_ops() as ops:
            assert_same_logprobs(*served, random_prompts(2, 9, 37, seed=3), steps=1)
        assert (ops["indexer_scores"], ops["sparse_mla"]) == (2 * 7, 2)


def test_glm_with_shared_top_k_a_packed_cache_and_mtp(tmp_path):
    sizes = {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]} | MOE
    model = checkpoint(tmp_path, "glm_moe_dsa", **SPARSE_SIZES | sizes, index_share_for_mtp_iteration=True)
    add_mtp_layer(tmp_path, model)
    prompts, mtp = random_prompts(4, 50), {"method": "mtp", "num_speculative_tokens": 2}
    plain = reference_logprobs(round_like_an_engine(model), prompts, 6)
    rounded = reference_logprobs(round_like_an_engine(model, packed=True), prompts, 6)
    with engine(tmp_path, kv_cache_dtype="fp8", speculative_config=mtp, **OPTIONS) as llm:
        served = served_logprobs(llm, prompts, 6)
        assert metric(llm, "spec_decode_num_accepted_tokens") >= 4
    # A value at the edge between two FP8 numbers may round either way, so the measure is all of the rounding.
    assert (served - rounded).norm(dim=-1).median() < 0.05 * (plain - rounded).norm(dim=-1).median()


def test_two_ranks_share_a_prefills_tokens(tmp_path):
    model = round_like_an_engine(checkpoint(tmp_path, "deepseek_v32", **SPARSE_SIZES))
    options = {"tensor_parallel_size": 2, "attention_config": {"sparse_mla_shard_q_min_tokens": 16}}
    with engine(tmp_path, **OPTIONS | options) as llm, counted_ops_of_ranks(llm) as ranks:
        assert_same_logprobs(llm, model, random_prompts(1, 30, 50), steps=2)
    # The two steps with prefills have a call for their decodes and one for the rank's share.
    assert [ops["sparse_mla"] for ops in ranks] == [2 * (2 + 2 + 1)] * 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"attention_config": {"indexer_logits_dtype": "bfloat16"}}, "indexer scores in bfloat16"),
        ({"dtype": "float16", "kv_cache_dtype": "fp8_ds_mla"}, "fp8_ds_mla for a model in float16"),
        # vLLM's model for other platforms stands for those with an indexer of their own.
        (
            {
                "model_class_overrides": {
                    "DeepseekV32ForCausalLM": "vllm.model_executor.models.deepseek_v2:DeepseekV3ForCausalLM"
                }
            },
            "the sparse MLA of",
        ),
    ],
)
def test_refusals(options, cause, tmp_path):
    checkpoint(tmp_path, "deepseek_v32", **SPARSE_SIZES)
    with pytest.raises(ValueError, match=cause), engine(tmp_path, **OPTIONS | options):
        pass
