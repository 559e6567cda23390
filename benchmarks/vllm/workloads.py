"""The models and the rows."""

import random
from dataclasses import dataclass
from typing import Any

_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "head_dim": 128,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
}
_LLAMA_8B = _LLAMA | {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
# One rank's heads, MLP columns and vocabulary, with no all-reduce.
_LLAMA_70B_SHARE = _LLAMA | {
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672 // 8,
    "num_attention_heads": 64 // 8,
    "num_key_value_heads": 8 // 8,
    "vocab_size": 128256 // 8,
}
_FP8 = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}

MODELS: dict[str, dict[str, Any]] = {
    "llama-8b": _LLAMA_8B,
    "llama-70b-tp8": _LLAMA_70B_SHARE,
    "deepseek-v2-lite": {
        "architectures": ["DeepseekV2ForCausalLM"],
        "model_type": "deepseek_v2",
        "num_hidden_layers": 27,
        "hidden_size": 2048,
        "intermediate_size": 10944,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": None,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "n_group": 1,
        "topk_group": 1,
        "topk_method": "greedy",
        "norm_topk_prob": False,
        "vocab_size": 102400,
    },
    # One rank's share, in the checkpoint's FP8. The 61 layers of the whole would not fit.
    "deepseek-v3.2-tp8": {
        "architectures": ["DeepseekV32ForCausalLM"],
        "model_type": "deepseek_v32",
        "num_hidden_layers": 20,
        "hidden_size": 7168,
        "intermediate_size": 18432 // 8,
        "num_attention_heads": 128 // 8,
        "num_key_value_heads": 128 // 8,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 2048,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 2048 // 8,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "vocab_size": 129280 // 8,
        "quantization_config": _FP8["quantization_config"] | {"weight_block_size": [128, 128]},
    },
    "llama-8b-fp8": _LLAMA_8B | _FP8,
    "llama-70b-tp8-fp8": _LLAMA_70B_SHARE | _FP8,
}


@dataclass(frozen=True)
class Row:
    """`decode` times steps, `first-token` a prompt, and `mixed` a load from first arrival to last token."""

    kind: str
    lengths: tuple[int, ...]
    top_p: float | None = None


def _mixed_lengths() -> tuple[int, ...]:
    rng = random.Random(0)
    return tuple(min(4096, int(rng.lognormvariate(6.3, 1.0))) for _ in range(32))


ROWS = {
    "decode-1x4k": Row("decode", (4096,)),
    "decode-32x2k": Row("decode", (2048,) * 32),
    "top-p-32x2k": Row("decode", (2048,) * 32, top_p=0.9),
    "decode-skewed-64": Row("decode", (16384,) + (4096,) * 3 + (2000,) * 12 + (300,) * 48),
    "first-token-8k": Row("first-token", (8192,)),
    "mixed": Row("mixed", _mixed_lengths()),
}

WARM_STEPS, TIMED_STEPS = 3, 12  # In each round of a decode row.
STEPS_BETWEEN_ARRIVALS, MIXED_OUTPUTS = 2, (16, 24, 32, 40)
STEP_TOKENS = 8192  # `vllm serve`'s budget on an H100.


def decode_tokens(rounds: int) -> int:
    """Room for the steps of the other requests' prefills, the rounds, and a profile."""
    return 16 + (rounds + 1) * (WARM_STEPS + TIMED_STEPS)


def cache_bytes(config: dict[str, Any], rows: list[Row], rounds: int) -> int:
    """Enough for the largest row in pages of up to 64 tokens, so that no request is preempted."""
    extra = max(decode_tokens(rounds), *MIXED_OUTPUTS) + 64
    tokens = max(sum(row.lengths) + extra * len(row.lengths) for row in rows) + STEP_TOKENS // 8
    if "kv_lora_rank" in config:
        width = config["kv_lora_rank"] + config["qk_rope_head_dim"]
        width += 132 // 2 * ("index_topk" in config)  # The bytes of an indexer's key.
    else:
        width = 2 * config["num_key_value_heads"] * config["head_dim"]
    return tokens * config["num_hidden_layers"] * width * 2
