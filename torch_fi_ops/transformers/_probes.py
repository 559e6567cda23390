"""Recognises norms, routers and decoder layers by what they compute.

A probe runs a module's own `forward` on a twin that has random CPU weights, or stand-ins for its children,
and looks for the settings with which our `forward` gives the same. The module itself is not touched, so it
may be on any device, and its weights cannot hide a difference by being 0 or 1.
"""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import _modules as ours

_MAX_EXPERTS, _MAX_CHOSEN, _MAX_GROUPS = 1024, 32, 32


class Kept(Exception):
    """Why a module keeps its own code."""


@contextmanager
def probing(otherwise: str) -> Iterator[None]:
    """Code that fails on a probe's inputs, in whatever way, is not what the probe looks for."""
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        try:
            yield
        except Kept:
            raise
        except Exception as error:
            raise Kept(otherwise) from error


def randn(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)


def close(actual: Tensor, expected: Tensor) -> bool:
    """Equal up to the order of fp32 sums."""
    return actual.shape == expected.shape and torch.allclose(actual, expected, rtol=2e-5, atol=2e-6)


def _twin(module: nn.Module, tensors: dict[str, Any]) -> Any:
    twin: Any = copy.copy(module)
    twin.__dict__ = (
        vars(module) | {"_parameters": dict.fromkeys(module._parameters), "_buffers": {}} | tensors
    )
    return twin


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])


def _arguments(module: nn.Module) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def linear(module: nn.Linear) -> dict[str, Any]:
    if (
        type(module).forward is not nn.Linear.forward
        or module._modules
        or type(module.weight) is not nn.Parameter
    ):
        raise Kept("it is not a plain nn.Linear")
    if module.in_features % 8:
        raise Kept(f"in_features is {module.in_features}, but must be a multiple of 8")
    return {}


def norm(module: nn.Module) -> dict[str, Any]:
    otherwise = "it is not a plain RMSNorm over the last dimension"
    shapes = {name: tensor.shape for name, tensor in _tensors(module).items()}
    if module._modules or set(shapes) - {"weight"} or len(_arguments(module)) != 1:
        raise Kept(otherwise)

    def matches(eps: str, weight_bias: float, size: int) -> bool:
        weight = randn(size, seed=1) if shapes else None
        twin = _twin(module, {} if weight is None else {"weight": weight})
        setattr(twin, eps, 0.25)
        x = randn(2, 3, 2, size) * torch.tensor([0.1, 100.0])[:, None] + 0.5
        expected = F.rms_norm(x, [size], None if weight is None else weight + weight_bias, 0.25)
        if not (close(twin.forward(x), expected) and close(twin.forward(x[0]), expected[0])):
            return False
        twin = _twin(module, {} if weight is None else {"weight": weight.bfloat16()})
        return twin.forward(x.bfloat16()).dtype == torch.bfloat16

    with probing(otherwise):
        # Without a weight the size is unknown. No grouped norm takes both of these as one group.
        sizes = shapes.get("weight", getattr(module, "normalized_shape", (24, 41)))
        floats = [name for name, value in vars(module).items() if isinstance(value, float)]
        for eps, weight_bias in product(floats, [0.0, 1.0] if shapes else [0.0]):
            if all(matches(eps, weight_bias, size) for size in sizes):
                return {"fi_eps": eps, "fi_weight_bias": weight_bias}
    raise Kept(otherwise)


def router(module: Any) -> dict[str, Any]:
    otherwise = "it is not a projection and a top-k of a score that we have"
    shapes = {name: tensor.shape for name, tensor in _tensors(module).items()}
    # DeepSeek V4's score function is a child. A twin calls its `forward`, so that no hook runs.
    children = {name: child.forward for name, child in module.named_children()}
    if set(children) - {"score_fn"} or any(map(_tensors, module.children())):
        raise Kept(otherwise)
    if len(shapes.get("weight", ())) != 2 or not hasattr(module, "top_k"):
        raise Kept(otherwise)
    experts, hidden = shapes["weight"]
    sizes = {"num_experts": experts, "top_k": module.top_k, "num_group": getattr(module, "num_group", 1) or 1}
    for (name, size), limit in zip(sizes.items(), (_MAX_EXPERTS, _MAX_CHOSEN, _MAX_GROUPS), strict=True):
        if size > limit:
            raise Kept(f"{name} is {size}, but the limit is {limit}")

    with probing(otherwise):
        tensors = {name: 0.1 * randn(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items(), 1)}
        tensors["weight"] *= 15 / hidden**0.5
        x, bias = randn(128, hidden), [0.1 * randn(experts, seed=9) for _ in _arguments(module)[1:]]
        twin = _twin(module, tensors | children)
        expected, logits = twin.forward(x, *bias), ours.project(twin, x, True)

        # Precision shows in bf16.
        half = _twin(module, {name: tensor.bfloat16() for name, tensor in tensors.items()} | children)
        rounded = half.forward(x.bfloat16(), *bias)
        for op, options in _routings(module):
            if names := _result_names(expected, logits, *ours.choose(twin, op, options, logits, *bias)):
                their_logits = rounded[names.index("logits")]
                fp32 = [tensor.dtype == torch.float32 for tensor in rounded]
                return {
                    "fi_op": op,
                    "fi_options": options,
                    "fi_projects_in_fp32": not torch.equal(their_logits, their_logits.bfloat16()),
                    "fi_results": tuple(zip(names, fp32, strict=True)),
                }
    raise Kept(otherwise)


def _routings(module: nn.Module) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each option comes from the attribute that transformers has for it, or else is a constant."""

    def either(*constants: dict[str, Any], **attributes: str) -> list[dict[str, Any]]:
        present = all(getattr(module, name, None) is not None for name in attributes.values())
        return [attributes, *constants] if present else [*constants]

    for op, renormalize, scale, groups, bias in product(
        ("topk_softmax", "topk_sigmoid", "topk_sqrt_softplus"),
        either({"renormalize": True}, {"renormalize": False}, renormalize="norm_topk_prob"),
        either(scale="router_scaling_factor") + either({}, scale="routed_scaling_factor"),
        either({}, groups="num_group", top_groups="topk_group"),
        either({}, bias="e_score_correction_bias"),
    ):
        yield op, renormalize | scale | groups | bias


def _result_names(theirs: tuple[Tensor, ...], logits: Tensor, weights: Tensor, ids: Tensor) -> list[str]:
    """Which of our results each of theirs is, or nothing. The order of a token's experts is free."""
    dense = ours.result("dense weights", logits, weights, ids)
    their_ids = next((tensor for tensor in theirs if tensor.dtype == torch.int64), None)
    known = {"logits": logits, "dense weights": dense}
    if their_ids is not None and their_ids.shape == ids.shape:
        if not torch.equal(their_ids.sort().values, ids.long().sort().values):
            return []
        known = {"logits": logits, "ids": their_ids, "weights": dense.gather(1, their_ids)}
    names = [name for x in theirs for name, y in known.items() if x.dtype == y.dtype and close(x, y)]
    return names if len(names) == len(theirs) and sorted(names) == sorted(known) else []


class _StandIn(nn.Module):
    """A child of a layer. It computes something that no other does, and logs its calls."""

    def __init__(self, name: str, seed: int, log: list[Any], in_tuple: bool) -> None:
        super().__init__()
        self.name, self.seed, self.log, self.in_tuple = name, seed, log, in_tuple

    def forward(self, hidden_states: Tensor, **options: Any) -> Any:
        self.log.append((self.name, options))
        y = hidden_states.flip(-1) * randn(*hidden_states.shape, seed=self.seed).to(hidden_states.dtype)
        return (y, None) if self.in_tuple else y


def layer(module: nn.Module, attention: str, dtype: torch.dtype) -> dict[str, Any]:
    otherwise = "it is not norm, attention and add, then RMSNorm, MLP and add"
    if _tensors(module):
        raise Kept(otherwise)
    for mlp_gives_tuple in False, True:
        try:
            with probing(otherwise):
                given, absent = (
                    _layer(module, attention, dtype, mlp_gives_tuple, v) for v in (object, type(None))
                )
                if given and given == absent:
                    return given
        except Kept:
            continue
    raise Kept(otherwise)


def _layer(
    module: nn.Module, attention: str, dtype: torch.dtype, mlp_gives_tuple: bool, argument: type
) -> dict[str, Any]:
    log: list[Any] = []
    twin = _twin(module, {})
    twin._modules = dict(module._modules)
    for seed, (name, child) in enumerate(module.named_children(), 1):
        if type(child) is not nn.Dropout:
            in_tuple = name == attention or (mlp_gives_tuple and bool(child._modules))
            twin._modules[name] = _StandIn(name, seed, log, in_tuple)

    # Large values would show a clamp. The dtype is the model's, on which a layer may branch.
    x = (randn(3, 2, 8) * torch.logspace(-2, 2.5, 8)).to(dtype)
    arguments = _arguments(module)[1:]
    options = {name: argument() for name in [*arguments, "any_other"]}
    expected, calls = twin.forward(x, **options), log.copy()
    steps: list[Any] = [name for name, _ in calls]
    if len(steps) == 4:
        steps = [*steps[:2], None, *steps[2:], None]
    if len(steps) != 6 or steps[1] != attention or not isinstance(module._modules[steps[3]], ours.Norm):
        return {}

    unused = tuple(name for name in arguments if name not in calls[1][1])
    settings = {"fi_steps": tuple(steps), "fi_arguments": tuple(arguments), "fi_unused": unused}
    log.clear()
    ours.switch(twin, ours.Layer, settings)
    actual = twin.forward(x, **options)
    same = log == calls and actual.dtype == expected.dtype and torch.equal(actual, expected)
    return settings if same and "hidden_states" in _arguments(getattr(module, attention)) else {}
