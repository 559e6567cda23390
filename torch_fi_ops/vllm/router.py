"""MoE routers: the scores, the groups, the choice of experts and their weights in one launch."""

from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter

import torch_fi_ops as fi

from .common import extend

_OPS = {"softmax": fi.topk_softmax, "sigmoid": fi.topk_sigmoid, "sqrtsoftplus": fi.topk_sqrt_softplus}


class Routes:
    """Comes before one of vLLM's routers, which goes on to record and cast the ids."""

    def _compute_routing(
        self: Any, hidden_states: Tensor, router_logits: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        return _OPS[self.scoring_func](
            router_logits,
            self.top_k,
            renormalize=self.renormalize,
            scale=getattr(self, "routed_scaling_factor", 1.0),
            bias=getattr(self, "e_score_correction_bias", None),
            groups=getattr(self, "num_expert_group", 1),
            top_groups=getattr(self, "topk_group", 1),
            padding=get_moe_padding_mask(len(router_logits)),
        )


def _fits(router: Any) -> bool:
    if type(router) not in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter):
        return False
    extras = [getattr(router, name, None) for name in ("_hash_indices_table", "bias_vl")]
    experts, groups = router.global_num_experts, getattr(router, "num_expert_group", 1)
    return (
        router.scoring_func in _OPS
        and all(extra is None for extra in extras)
        and not getattr(router, "num_fused_shared_experts", 0)
        and router.eplb_state is None  # Its count of experts includes the redundant ones.
        and experts <= 1024
        and router.top_k <= 32
        and groups <= 32
        and groups < experts
        and experts % groups == 0
    )


def install(config: VllmConfig, model: nn.Module) -> bool:
    routers = [module.router for module in model.modules() if _fits(getattr(module, "router", None))]
    for router in routers:
        extend(router, Routes)
    return bool(routers)
