"""On a GPU, vLLM serves DeepSeek V3.2 and GLM-5 as close to fp32 as transformers gets in bf16."""

import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from engines import (
    add_mtp_layer,
    checkpoint,
    random_prompts,
    reference_logprobs,
    served_logprobs,
    start_engine,
)
from sparse_models import attend_to_everything, in_bfloat16, round_like_an_engine
from test_gpu import ENGINES, MODELS, OPTIONS, STEPS

pytestmark = pytest.mark.cuda

SIZES = MODELS["deepseek_v3"] | {"index_topk": 256}
GLM = SIZES | {"indexer_types": ["full", "shared", "full"], "index_share_for_mtp_iteration": True}
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
# {name: (the model, its sizes, the engine's options)}. All but the first have full and piecewise graphs.
RUNS = {
    "eager": ("deepseek_v32", SIZES, {"enforce_eager": True}),
    "bf16": ("deepseek_v32", SIZES, {}),
    "packed": ("deepseek_v32", SIZES, {"kv_cache_dtype": "fp8_ds_mla"}),
    "packed-mtp": ("deepseek_v32", SIZES, {"kv_cache_dtype": "fp8"} | MTP),
    "glm-mtp": ("glm_moe_dsa", GLM, MTP),
    "warmed-up": ("deepseek_v32", SIZES, {"kernel_config": {"enable_jit_warmup": True}}),
}
# Chunks beside decodes; prompts within the top-k, which are expanded, some after a context; prefix hits.
BATCHES = [random_prompts(1500, 3, 40, 700, 17, 260, 129), random_prompts(150, 200, 250, seed=1)]
BATCHES[1].append(BATCHES[0][0][:64] + BATCHES[1][0])
BATCHES.append(BATCHES[0])


def serve(folder, options):
    os.environ["VLLM_SPARSE_INDEXER_MAX_LOGITS_MB"] = "1"  # A step's 512 tokens are scored in up to 3 parts.
    llm = start_engine(folder, disable_log_stats=False, **OPTIONS | options)
    ENGINES.append(llm)
    logprobs = torch.cat([served_logprobs(llm, prompts, STEPS) for prompts in BATCHES])
    return logprobs, {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each engine has a pool of its own, which it alone breaks if it dies."""
    with contextlib.ExitStack() as pools:
        started = {}
        for name, (model_type, sizes, options) in RUNS.items():
            folder = tmp_path_factory.mktemp(name)
            model = checkpoint(folder, model_type, **sizes)
            if "speculative_config" in options:
                add_mtp_layer(folder, model)
            pool = pools.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            started[name] = model, pool.submit(serve, folder, options)
        yield started


@pytest.mark.parametrize("name", RUNS)
def test_logprobs_agree_with_transformers(runs, name):
    model, options = runs[name][0].cuda(), RUNS[name][2]
    prompts = [prompt for batch in BATCHES for prompt in batch]

    def theirs(model):
        return reference_logprobs(round_like_an_engine(model, "kv_cache_dtype" in options), prompts, STEPS)

    exact, rounded, dense = theirs(model), theirs(in_bfloat16(model)), theirs(attend_to_everything(model))
    served, metrics = runs[name][1].result()
    # The root mean square over the vocabulary, for each request and step.
    ours, error, sparsity = ((x - exact).square().mean(-1).sqrt() for x in (served, rounded, dense))
    # Past the top-k, rounding swaps a few keys at its edge, which would hide any error in the other requests.
    long = torch.tensor([len(prompt) + STEPS > SIZES["index_topk"] for prompt in prompts])
    for label, x in {"ours": ours, "transformers in bf16": error, "dense attention": sparsity}.items():
        print(f"{name} {label}: mean {x[~long].mean():.4f} within the top-k, {x[long].mean():.4f} past it")
        print(f"  by request {x.mean(1).tolist()}, max {x[~long].max():.4f} and {x[long].max():.4f}")
    for requests in (~long, long):
        assert ours[requests].mean() <= 1.25 * error[requests].mean()
        assert ours[requests].max() <= 2 * error[requests].max()
    assert 1.25 * error[long].mean() < sparsity[long].mean() / 2
    assert metrics["vllm:prefix_cache_hits"] > 2000
    if "speculative_config" in options:
        assert metrics["vllm:spec_decode_num_accepted_tokens"] > len(prompts) * STEPS / 3
