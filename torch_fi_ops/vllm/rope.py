"""In small steps, one `rope_append_kv` replaces the norms of q and k, their rotation and the cache write."""

import inspect
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import _encode_layer_name

from . import ops
from .common import compiled_modules, extend
from .graph import aten, before_reshapes, calls, emit, emit_pair, item_of, replace, reshaped, value


class WritesInGraph:
    """Comes before vLLM's `Attention`, which cuts the graph between the rotation and the cache write."""

    def forward(self: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not torch.compiler.is_compiling() or key is None or value is None or args or kwargs:
            return super().forward(query, key, value, *args, **kwargs)  # type: ignore[misc]
        out = query.new_empty(query.shape[0], self.num_heads * self.head_size_v)
        query = query.view(-1, self.num_heads, self.head_size)
        key = key.view(-1, self.num_kv_heads, self.head_size)
        value = value.view(-1, self.num_kv_heads, self.head_size_v)
        name = _encode_layer_name(self.layer_name)
        written = ops.append_kv(query, key, value, name)
        # Our attention reads keys and values from the cache alone, so the rotated keys need no tensor.
        heads = out.view(-1, self.num_heads, self.head_size_v)
        torch.ops.vllm.unified_attention_with_output(query, written, written, heads, name)
        return heads.view(-1, self.num_heads * self.head_size_v)


def install(config: VllmConfig, model: nn.Module) -> bool:
    layers = [
        layer
        for module in compiled_modules(config, model)
        for layer in module.modules()
        if type(layer) is Attention
        and hasattr(layer.impl, "split_cache")
        and layer.kv_sharing_target_layer_name is None
        and max(layer.head_size, layer.head_size_v) <= 256
    ]
    for layer in layers:
        extend(layer, WritesInGraph)
    return bool(layers)


def halves_are_equal(model: nn.Module) -> bool:
    """Whether the model's transformers RoPE repeats each angle in both halves of a head, as Llama's does.

    The graph cannot tell, since its layers get the cosines and sines as inputs.
    """
    tables = [module for module in model.modules() if "inv_freq" in module._buffers]
    if len(tables) != 1 or list(inspect.signature(tables[0].forward).parameters) != ["x", "position_ids"]:
        return False
    if hasattr(tables[0], "mrope_section"):
        return False
    x = tables[0].get_buffer("inv_freq")
    angles = tables[0](x, torch.arange(2, device=x.device)[None])
    return isinstance(angles, tuple) and all(torch.equal(*part.chunk(2, -1)) for part in angles)


class Rotation(NamedTuple):
    q: fx.Node
    k: fx.Node
    table: tuple[Any, ...]  # `positions`, `cos_sin`, `sin` and `interleaved`.


def _vllms_rotation(q: fx.Node, k: fx.Node) -> Rotation | None:
    target = torch.ops.vllm_ir.rotary_embedding.default
    call = item_of(before_reshapes(q), 0, target)
    if call is None or call is not item_of(before_reshapes(k), 1, target):
        return None
    positions, q_in, k_in, head_size, cos_sin, neox = call.args
    if head_size != value(q).shape[-1] or value(positions).dim() != 1:
        return None
    return Rotation(q_in, k_in, (positions, cos_sin, None, not neox))


def _heads_first(node: Any) -> Any:
    return node.args[0] if calls(node, aten.permute.default) and list(node.args[1]) == [0, 2, 1, 3] else None


def _is_half(node: Any, x: fx.Node, upper: bool) -> bool:
    if not calls(node, aten.slice.Tensor) or len(node.args) != 4 or node.args[0] is not x:
        return False
    size = value(x).shape[-1]
    start, stop = (size // 2, size) if upper else (0, size // 2)
    return node.args[1] in (3, -1) and (node.args[2], min(node.args[3], size)) == (start, stop)


def _rotate_half(rotated: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node] | None:
    """x as `[1, T, H, D]`, cos and sin, if `rotated` is transformers' `x * cos + rotate_half(x) * sin`."""
    total = _heads_first(before_reshapes(rotated))
    if not calls(total, aten.add.Tensor) or total.kwargs:
        return None
    if not all(calls(term, aten.mul.Tensor) for term in total.args):
        return None
    (x, cos), (swapped, sin) = (term.args for term in total.args)
    if (
        not calls(swapped, aten.cat.default)
        or len(swapped.args[0]) != 2
        or swapped.args[1:] not in [(3,), (-1,)]
    ):
        return None
    negated, lower = swapped.args[0]
    if not (
        calls(negated, aten.neg.default) and _is_half(negated.args[0], x, True) and _is_half(lower, x, False)
    ):
        return None
    if not all(calls(t, aten.unsqueeze.default) and t.args[1] == 1 for t in (cos, sin)):
        return None
    if _heads_first(x) is None or value(x).shape[-1] != value(rotated).shape[-1]:
        return None
    return _heads_first(x), cos.args[0], sin.args[0]


def _transformers_rotation(q: fx.Node, k: fx.Node) -> Rotation | None:
    of_q, of_k = _rotate_half(q), _rotate_half(k)
    if of_q is None or of_k is None or of_q[1:] != of_k[1:]:
        return None
    size = value(q).shape[-1]
    if any(value(t).shape[::2] != (1, size) or value(t).dtype != value(q).dtype for t in of_q[1:]):
        return None
    rows = (emit(q.graph, aten.select.int, table, 0, 0) for table in of_q[1:])
    cos, sin = (emit(q.graph, aten.slice.Tensor, table, 1, 0, size // 2) for table in rows)
    return Rotation(of_q[0], of_k[0], (None, cos, sin, False))


def _before_norms(q: fx.Node, k: fx.Node, head_size: int) -> tuple[Any, ...]:
    """q, k, the weights and eps of a norm of each head as in Qwen3, or q and k with no weights."""
    norms = [before_reshapes(x) for x in (q, k)]
    if all(calls(norm, torch.ops.vllm_ir.rms_norm.default) and not any(norm.args[3:]) for norm in norms):
        inputs, weights, eps = zip(*(norm.args[:3] for norm in norms), strict=True)
        per_head = all(
            w is not None
            and value(w).shape == value(x).shape[-1:] == (head_size,)
            and value(w).dtype == value(x).dtype
            for x, w in zip(inputs, weights, strict=True)
        )
        if per_head and eps[0] == eps[1]:
            return *inputs, *weights, eps[0]
    return q, k, None, None, 0.0


def fuse(graph: fx.Graph, split_rope: bool) -> None:
    for write in graph.find_nodes(op="call_function", target=ops.append_kv):
        q, k, v, layer_name = write.args
        found = _vllms_rotation(q, k) or (_transformers_rotation(q, k) if split_rope else None)
        if found is None or not value(q).is_contiguous():
            continue
        q_in, k_in, *norms = _before_norms(found.q, found.k, value(q).shape[-1])
        heads = reshaped(q_in, value(q)), reshaped(k_in, value(k)), v
        rotated, written = emit_pair(graph, ops.rope_append_kv, *heads, layer_name, *found.table, *norms)
        write.replace_all_uses_with(written)
        q.replace_all_uses_with(rotated)


def _projection(heads: tuple[fx.Node, ...]) -> fx.Node | None:
    """The product whose result is exactly these q, k and v, if nothing else reads it."""
    parts = [before_reshapes(x, only_user=True) for x in heads]
    splits = {item_of(part, i, aten.split_with_sizes.default) for i, part in enumerate(parts)}
    split = splits.pop()
    if splits or split is None or len(split.users) != 3 or len(split.args[1]) != 3:
        return None
    if len(split.args) < 3 or split.args[2] not in (-1, value(split.args[0]).dim() - 1):
        return None
    result = before_reshapes(split.args[0], only_user=True)
    product = result if calls(result, ops.linear) else item_of(result, 0, ops.add_rmsnorm_linear)
    if product is None or product.args[-1] != 0 or value(heads[0]).shape[-1] != value(heads[2]).shape[-1]:
        return None
    width = sum(value(x).shape[1] * value(x).shape[2] for x in heads)
    return product if value(result).shape[-1] == width else None


def fuse_with_products(graph: fx.Graph) -> None:
    """Where heads have no norm and pair their halves, the QKV product rotates them and writes the cache."""
    for node in graph.find_nodes(op="call_function", target=ops.rope_append_kv):
        layer_name, positions, cos_sin, sin, interleaved, q_norm, k_norm, _ = node.args[3:]
        if interleaved or q_norm is not None or k_norm is not None:
            continue
        if (product := _projection(node.args[:3])) is None:
            continue
        args: tuple[Any, ...] = product.args
        x, *norm, weight, bias, scale, _ = args
        x = emit(graph, aten.reshape.default, x, [-1, value(x).shape[-1]])
        norm = [reshaped(norm[0], value(x)), *norm[1:]] if norm else [None, None, 0.0, 0.0]
        rope = layer_name, positions, cos_sin, sin
        fused = emit(
            graph,
            ops.linear_rope_append_kv,
            x,
            *value(node.args[0]).shape[1:],
            weight,
            bias,
            scale,
            *rope,
            *norm,
        )
        node.replace_all_uses_with(fused)
        for total in [user for user in product.users if item_of(user, 1, ops.add_rmsnorm_linear)]:
            replace(total, emit(graph, operator.getitem, fused, 2))
