"""Tiny checkpoints with random weights, an engine in this process, and transformers' logprobs."""

import contextlib
import json
import random
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from vllm import LLM, SamplingParams
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
from vllm.model_executor.models import registry

# vLLM would import itself again in a new process to look at each model's class.
registry._run_in_subprocess = lambda function: function()

VOCAB = 256
DEEPSEEK_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # Its checkpoints say so.
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
CPU_OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
    "kv_cache_memory_bytes": 2**26,
    "block_size": 16,
    "max_model_len": 512,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 48,
}

on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs vLLM on its CPU platform")


def checkpoint(folder, model_type, seed=0, **settings):
    """Saves a model whose layers keep their input's scale, so that every layer shows in the logits."""
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    if model_type in ("deepseek_v3", "deepseek_v32", "glm_moe_dsa"):
        config.update(DEEPSEEK_ROUTER)
    if model_type == "glm_moe_dsa":
        config.indexer_rope_interleave = True  # Its checkpoints say so, and transformers assumes it.
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    torch.manual_seed(seed)
    for name, weight in model.state_dict().items():
        if "norm" in name:
            weight.add_(0.2 * torch.randn_like(weight))
        else:
            weight.normal_(std=weight.shape[-1] ** -0.5 if weight.dim() > 1 else 0.5)
        weight.copy_(weight.bfloat16())  # An engine in bf16 has the same weights.
    model.save_pretrained(folder)
    return model


def save_in_fp8(folder, model, block=None):
    """Quantises the saved projections, with a scale for each tensor or block. `model` is rounded alike."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors[name]
        if block:
            scale = 2.0 ** -torch.randint(7, 10, [size // block for size in weight.shape])
            tensors[f"{name}_scale_inv"] = scale
            scale = scale.repeat_interleave(block, 0).repeat_interleave(block, 1)
        else:  # vLLM would requantise q, k and v if their scales differed.
            scale = tensors[f"{name}_scale"] = torch.tensor(2.0**-8)
        tensors[name] = (weight / scale).to(torch.float8_e4m3fn)
        model.get_parameter(name).data.copy_(tensors[name].float() * scale)
    save_file(tensors, folder / "model.safetensors")
    scheme = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": block and [block] * 2,
    }
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))


def add_mtp_layer(folder, model):
    """Adds a copy of the last layer as a draft model, which mostly proposes its own input token."""
    tensors, config = (
        load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    model.lm_head.weight.data.copy_(model.model.embed_tokens.weight)
    tensors["lm_head.weight"] = model.lm_head.weight.data.clone()
    layers, hidden = config["num_hidden_layers"], config["hidden_size"]
    last = f"model.layers.{layers - 1}."
    draft = {name.removeprefix(last): x.clone() for name, x in tensors.items() if name.startswith(last)}
    draft |= {f"{name}.weight": torch.ones(hidden) for name in ("enorm", "hnorm", "shared_head.norm")}
    draft["eh_proj.weight"] = 4 * torch.eye(hidden, 2 * hidden)
    tensors |= {f"model.layers.{layers}.{name}": x for name, x in draft.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))


def start_engine(model, parts=None, **options):
    defaults = {
        "attention_backend": "CUSTOM",
        "additional_config": {"torch_fi_ops": parts or {}},
        "skip_tokenizer_init": True,
        "max_logprobs": VOCAB,
        "kv_cache_memory_bytes": 2**28,
        "gpu_memory_utilization": 0.01,  # Only a check at start-up, since the cache's size is given.
    }
    if not torch.cuda.is_available():
        defaults |= CPU_OPTIONS
    return LLM(str(model), **defaults | options)


@contextlib.contextmanager
def engine(*args, **options):
    """An engine that leaves this process ready for the next."""
    with contextlib.ExitStack() as stack:
        stack.callback(destroy_distributed_environment)
        stack.callback(destroy_model_parallel)
        stack.callback(torch._dynamo.reset)
        llm = start_engine(*args, **options)
        stack.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


def random_prompts(*lengths, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(3, VOCAB), k=length) for length in lengths]


def forced_token(prompt):
    return prompt[0]


def served_logprobs(llm, prompts, steps, **options):
    """`[requests, steps, vocab]`. A request must repeat one token, so all engines see the same text."""
    settings = [
        SamplingParams(
            temperature=0, max_tokens=steps, logprobs=VOCAB, allowed_token_ids=[forced_token(prompt)]
        )
        for prompt in prompts
    ]
    results = llm.generate([{"prompt_token_ids": p} for p in prompts], settings, use_tqdm=False, **options)
    return torch.tensor(
        [[[row[token].logprob for token in range(VOCAB)] for row in r.outputs[0].logprobs] for r in results]
    )


@torch.no_grad()
def reference_logprobs(model, prompts, steps):
    texts = (torch.tensor([p + [forced_token(p)] * (steps - 1)], device=model.device) for p in prompts)
    return torch.stack([model(text).logits[0, -steps:].float().log_softmax(-1).cpu() for text in texts])


def assert_same_logprobs(llm, model, prompts, steps=3, **options):
    # Both sides are in fp32. A key too many or too few moves a logprob by 1e-2 or more.
    expected = reference_logprobs(model, prompts, steps)
    torch.testing.assert_close(served_logprobs(llm, prompts, steps, **options), expected, atol=1e-4, rtol=0)


@contextlib.contextmanager
def counted_ops():
    """Yields a dict that afterwards holds the number of calls of each of our ops."""
    counts = {}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        yield counts
    ours = (event for event in trace.key_averages() if re.match("fi::(_allreduce|[a-z])", event.key))
    counts |= {event.key.removeprefix("fi::"): event.count for event in ours}


@contextlib.contextmanager
def counted_ops_of_ranks(llm):
    """Yields a list that afterwards holds `counted_ops`' dict for each worker process."""
    counts = []
    llm.collective_rpc("start_counting")
    yield counts
    counts += llm.collective_rpc("stop_counting")
