"""FlashInfer's second path to DeepSeek V3's router."""

from .fused_moe import fused_topk_deepseek

__all__ = ["fused_topk_deepseek"]
