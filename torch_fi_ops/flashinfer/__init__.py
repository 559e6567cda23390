"""FlashInfer 0.7.8's names and signatures over our ops: `from torch_fi_ops import flashinfer`.

An argument that our ops cannot honour raises `NotImplementedError`, which names it.
"""

from . import comm, decode, dsv3_ops, fused_moe, mla, norm, prefill, topk, utils
from .fused_moe import fused_topk_deepseek, fused_topk_raw_logits
from .norm import (
    fused_add_rmsnorm,
    fused_add_rmsnorm_quant,
    gemma_fused_add_rmsnorm,
    gemma_rmsnorm,
    rmsnorm,
    rmsnorm_quant,
)
from .topk import TopKTieBreak, top_k

__all__ = [
    "TopKTieBreak",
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
    "mla",
    "norm",
    "prefill",
    "rmsnorm",
    "rmsnorm_quant",
    "top_k",
    "topk",
    "utils",
]
