"""FlashInfer 0.7.8's names and signatures over our ops: `from torch_fi_ops import flashinfer`.

An argument that our ops cannot honour raises `NotImplementedError`, which names it.
"""

from . import comm, decode, dsv3_ops, fused_moe, mla, norm, prefill, sampling, topk, utils
from .fused_moe import fused_topk_deepseek, fused_topk_raw_logits
from .norm import (
    fused_add_rmsnorm,
    fused_add_rmsnorm_quant,
    gemma_fused_add_rmsnorm,
    gemma_rmsnorm,
    rmsnorm,
    rmsnorm_quant,
)
from .sampling import (
    chain_speculative_sampling,
    min_p_sampling_from_probs,
    sampling_from_logits,
    sampling_from_probs,
    top_k_sampling_from_probs,
    top_k_top_p_sampling_from_logits,
    top_k_top_p_sampling_from_probs,
    top_p_sampling_from_probs,
)
from .topk import TopKTieBreak, top_k, top_k_page_table_transform, top_k_ragged_transform

__all__ = [
    "TopKTieBreak",
    "chain_speculative_sampling",
    "comm",
    "decode",
    "dsv3_ops",
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_quant",
    "fused_moe",
    "fused_topk_deepseek",
    "fused_topk_raw_logits",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "min_p_sampling_from_probs",
    "mla",
    "norm",
    "prefill",
    "rmsnorm",
    "rmsnorm_quant",
    "sampling",
    "sampling_from_logits",
    "sampling_from_probs",
    "top_k",
    "top_k_page_table_transform",
    "top_k_ragged_transform",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_sampling_from_probs",
    "topk",
    "utils",
]
