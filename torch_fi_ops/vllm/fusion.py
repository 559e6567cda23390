"""The Inductor pass that puts our kernels into the graph that vLLM compiles for steps of up to 64 tokens.

vLLM compiles a model once for each range of token counts. We add that range, so larger steps keep all of
vLLM's kernels and fusions. In a small step, a Llama layer becomes

    add_rmsnorm_linear_rope_append_kv, attention, linear, add_rmsnorm_linear with its gate, linear
"""

import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn
from torch._inductor.pattern_matcher import stable_topological_sort
from vllm.compilation.passes.inductor_pass import InductorPass, get_pass_context
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

from . import allreduce, ops, rope
from .common import MAX_ROWS, compiled_modules
from .graph import aten, before_reshapes, calls, emit, emit_pair, item_of, replace, reshaped, value

# It runs before vLLM's own passes, whose patterns a mark would hide.
_SLOT = "post_grad_custom_pre_pass"


class SmallStepPass(InductorPass):
    def __init__(
        self, norm: bool, allreduce: bool, split_rope: bool, fuses_all_reduce: bool, users_pass: Any
    ) -> None:
        self.norm, self.allreduce, self.split_rope = norm, allreduce, split_rope
        self.fuses_all_reduce, self.users_pass = fuses_all_reduce, users_pass

    def uuid(self) -> str:
        """Keys vLLM's and Inductor's caches."""
        sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
        settings = vars(self) | {"users_pass": self.users_pass and self.users_pass.uuid()}
        return self.hash_dict(settings | {"sources": hashlib.sha256(sources).hexdigest()})

    def __call__(self, graph: fx.Graph) -> None:
        small = get_pass_context().compile_range.end <= MAX_ROWS
        for step in (_resolve_linear, _resolve_gate):
            step(graph, small)
            _tidy(graph)
        if small:
            if self.allreduce:
                _fuse_all_reduces(graph)
                _tidy(graph)
            if self.norm:
                self._fuse_norms(graph)
            rope.fuse(graph, self.split_rope)
            _tidy(graph)
            rope.fuse_with_products(graph)
            _tidy(graph)
        if self.users_pass:
            self.users_pass(graph)

    def _fuse_norms(self, graph: fx.Graph) -> None:
        for node in list(graph.nodes):
            if (found := _add_and_norm(node)) is None:
                continue
            normed, total, args = found
            sources = [before_reshapes(x) for x in args[:2]]
            if self.fuses_all_reduce and any(calls(x, torch.ops.vllm.all_reduce.default) for x in sources):
                continue
            if (product := _only_reader(normed)) is not None:
                out, new_residual = emit_pair(graph, ops.add_rmsnorm_linear, *args, *product.args[1:])
                replace(product, out)
            elif any(
                calls(x, ops.linear) for x in sources
            ):  # Inductor would merge its own ops with the norm.
                out, new_residual = emit_pair(graph, ops.add_rmsnorm, *args)
                replace(normed, out)
            else:
                continue
            if total is not None:
                replace(total, new_residual)


def _tidy(graph: fx.Graph) -> None:
    stable_topological_sort(graph)
    graph.eliminate_dead_code()


def _fuse_all_reduces(graph: fx.Graph) -> None:
    communicator = allreduce.current()
    for node in list(graph.nodes):
        if (found := _add_and_norm(node)) is None:
            continue
        normed, total, (a, b, *norm) = found
        if value(a).shape[-1] != communicator.hidden or value(a).dtype != communicator.dtype:
            continue
        for x, residual in ((a, b), (b, a)):
            reduced = before_reshapes(x, only_user=True)
            if calls(reduced, torch.ops.vllm.all_reduce.default) and _over_tp_group(reduced):
                partial = reshaped(reduced.args[0], value(x))
                out, new_residual = emit_pair(graph, ops.allreduce_add_rmsnorm, partial, residual, *norm)
                replace(normed, out)
                if total is not None:
                    replace(total, new_residual)
                break


def _over_tp_group(all_reduce: fx.Node) -> bool:
    return get_tp_group().unique_name in (*all_reduce.args[1:], *all_reduce.kwargs.values())


def _resolve_linear(graph: fx.Graph, small: bool) -> None:
    for mark in graph.find_nodes(op="call_function", target=ops.mark_linear):
        y, *args = mark.args
        mark.replace_all_uses_with(emit(graph, ops.linear, *args, 0) if small else y)


def _resolve_gate(graph: fx.Graph, small: bool) -> None:
    for mark in graph.find_nodes(op="call_function", target=ops.mark_gate):
        y, x, gate = mark.args
        product = before_reshapes(x)
        if calls(product, ops.linear) and product.args[-1] == 0 and _same_width(product, x):
            replace(mark, emit(graph, ops.linear, *product.args[:-1], gate))
        else:
            mark.replace_all_uses_with(y)


def _same_width(a: fx.Node, b: fx.Node) -> bool:
    return value(a).shape[-1] == value(b).shape[-1]


def _only_reader(normed: fx.Node) -> fx.Node | None:
    """The linear layer that has these rows as its input, if nothing else reads them."""
    node = normed
    while len(node.users) == 1:
        (user,) = node.users
        if calls(user, ops.linear):
            return user if user.args[0] is node and _same_width(node, normed) else None
        if before_reshapes(user) is not normed:
            break
        node = user
    return None


def _add_and_norm(node: Any) -> tuple[fx.Node, fx.Node | None, tuple[Any, ...]] | None:
    """If this is the norm of a sum: the norm, the sum if it is used, and the arguments of `add_rmsnorm`.

    vLLM's models have one op for both. Under its Transformers back end they are two.
    """
    if fused := item_of(node, 0, torch.ops.vllm_ir.fused_add_rms_norm.default):
        x, residual, weight, eps, *variance_size = fused.args
        total = next((user for user in fused.users if user.args[1] == 1), None)
    elif calls(node, torch.ops.vllm_ir.rms_norm.default) and calls(node.args[0], aten.add.Tensor):
        total, weight, eps, *variance_size = node.args
        x, residual = total.args[:2]
        if total.kwargs or not isinstance(residual, fx.Node):
            return None
    else:
        return None

    weight_bias = 0.0
    if calls(weight, aten.add.Tensor) and isinstance(
        weight.args[1], float
    ):  # Gemma's `weight.float() + 1.0`.
        weight, weight_bias = weight.args
        if calls(weight, torch.ops.prims.convert_element_type.default):
            weight = weight.args[0]
    if weight is None or any(variance_size):
        return None
    a, b, w = value(x), value(residual), value(weight)
    alike = str(a.shape) == str(b.shape) and a.dtype == b.dtype == w.dtype and w.shape == a.shape[-1:]
    if not alike or a.stride(-1) != 1 or b.stride(-1) != 1:
        return None
    return node, total, (x, residual, weight, eps, weight_bias)


def has_norms(config: VllmConfig, model: nn.Module) -> bool:
    modules = [module for compiled in compiled_modules(config, model) for module in compiled.modules()]
    return any(isinstance(module, RMSNorm | GemmaRMSNorm) for module in modules)


def install(config: VllmConfig, model: nn.Module, parts: list[str]) -> None:
    modules, compilation = compiled_modules(config, model), config.compilation_config
    if not modules or not {"linear", "rope", "allreduce"} & set(parts):
        return
    compilation.inductor_compile_config[_SLOT] = SmallStepPass(
        norm="norm" in parts,
        allreduce="allreduce" in parts,
        split_rope="rope" in parts and rope.halves_are_equal(model),
        fuses_all_reduce=compilation.pass_config.fuse_allreduce_rms,
        users_pass=compilation.inductor_compile_config.get(_SLOT),
    )
    if max(compilation.compile_ranges_endpoints) > MAX_ROWS:
        compilation.compile_ranges_endpoints = sorted({*compilation.compile_ranges_endpoints, MAX_ROWS})
    for module in modules:  # Each took its copy of the settings when it was built. None has compiled yet.
        TorchCompileWithNoGuardsWrapper.__init__(module, module._compile_prefix, module._is_encoder)
