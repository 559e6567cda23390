"""The routing peers: each of vLLM's kernels that can take the case."""

from functools import partial
from typing import Any

import torch

from benchmarks.case import Contestant
from benchmarks.peers import load_vllm_library
from benchmarks.routing import Routing

SIGMOID = 1


def _ops() -> Any:
    load_vllm_library("_moe_C_stable_libtorch")
    return torch.ops._moe_C


def vllm(case: Routing) -> Contestant:
    """The kernels for routers without groups."""
    if case.options.get("groups", 1) > 1:
        raise ValueError("it has no groups")
    bias, scale = case.options.get("bias"), case.options.get("scale")
    name, rest = {
        "topk_softmax": ("topk_softmax", (None, None)),
        "topk_sigmoid": ("topk_sigmoid", (bias, scale, None)),
        "topk_sqrt_softplus": ("topk_softplus_sqrt", (scale, bias, None, None, None, None, 0)),
    }[case.op]
    op, source_rows = getattr(_ops(), name).default, torch.empty_like(case.sets[0].ids)
    launches = [partial(op, s.weights, s.ids, source_rows, s.logits, True, *rest) for s in case.sets]
    return Contestant(launches, case.check)


def vllm_grouped(case: Routing) -> Contestant:
    """It allocates its results. vLLM runs it for one group too."""
    if case.op != "topk_sigmoid":
        raise ValueError("it is for a sigmoid with a bias")
    options, op = case.options, _ops().grouped_topk.default
    rest = (
        options["groups"],
        options["top_groups"],
        case.k,
        True,
        options["scale"],
        options["bias"],
        SIGMOID,
    )
    return Contestant([partial(op, s.logits, *rest) for s in case.sets], case.check)


def vllm_triton(case: Routing) -> Contestant:
    """DeepSeek V4's own kernel. It needs vLLM itself to be importable, and allocates its results."""
    if (case.op, case.k) != ("topk_sqrt_softplus", 6):
        raise ValueError("it is for DeepSeek V4")
    from vllm.model_executor.layers.fused_moe.router.dsv4_topk import dsv4_topk

    rest = (case.options["bias"], torch.int32, case.options["scale"])
    return Contestant([partial(dsv4_topk, s.logits, *rest) for s in case.sets], case.check)


PEERS = {"vllm": vllm, "vllm_grouped": vllm_grouped, "vllm_triton": vllm_triton}
