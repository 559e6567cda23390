"""`patch`: checks a model, switches its modules and reports on them."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface

from ._attention import NAME, Workspaces, attention
from ._families import ATTENTION_OF_DECODER, MODEL_TYPES, REPLACEMENTS
from ._mask import make_mask
from ._modules import Layer, Norm, Router, is_overridden

AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, make_mask)

_MAX_HEAD_SIZE = 256
_MAX_EXPERTS, _MAX_CHOSEN, _MAX_GROUPS = 1024, 32, 32


@dataclass
class Report:
    """What `patch` switched, by the names that `model.named_modules()` gives. Print it for a summary.

    Attributes:
        attention: The attention modules, which now call `paged_decode`.
        norms: The RMSNorms.
        routers: The MoE routers.
        layers: The decoder layers, whose residual add after attention is fused with the next norm.
        kept: The norms, routers and layers that still run their own code, each with the reason.
    """

    attention: list[str] = field(default_factory=list)
    norms: list[str] = field(default_factory=list)
    routers: list[str] = field(default_factory=list)
    layers: list[str] = field(default_factory=list)
    kept: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        kinds = "attention", "norms", "routers", "layers"
        counts = ", ".join(f"{kind} {len(getattr(self, kind))}" for kind in kinds)
        kept = [f"kept {name}: {reason}" for name, reason in self.kept.items()]
        return "\n".join([f"switched to torch_fi_ops: {counts}", *kept])


def patch(model: nn.Module) -> Report:
    """Switches a model's attention, RMSNorms and MoE routers to torch_fi_ops, in place and for inference.

    Parameters and their names stay as they are. A second call changes nothing and gives the same report.

    Args:
        model: A Llama, Qwen2, Qwen3, Qwen3-MoE, Mixtral, Gemma 2, Gemma 3, GPT-OSS or DeepSeek-V3 model in
            eval mode. It is fp16 or bf16, or on the CPU also fp32.

    Raises:
        ValueError: If the model cannot be switched. It is then unchanged.
    """
    prefix, decoder = _find_decoder(model)
    _check_decoder(decoder)
    decoder.set_attn_implementation(NAME)
    if decoder.config._attn_implementation != NAME:
        raise ValueError(f"patch: transformers refused to change the attention of {type(decoder).__name__}")

    report = Report()
    workspaces: Any = getattr(decoder.layers[0].self_attn, "fi_workspaces", None) or Workspaces()
    for name, module in decoder.named_modules(prefix=prefix):
        if type(module) is ATTENTION_OF_DECODER[type(decoder)]:
            module.fi_workspaces = workspaces
            if (device := next(module.parameters()).device).type != "meta":
                workspaces.on(device)
            report.attention.append(name)
        elif isinstance(module, tuple(REPLACEMENTS)) or "RMSNorm" in type(module).__name__:
            if reason := _reason_to_keep(module, model.get_submodule(name.rpartition(".")[0])):
                report.kept[name] = reason
                continue
            module.__class__ = REPLACEMENTS.get(type(module), type(module))
            for kind, names in (Norm, report.norms), (Router, report.routers), (Layer, report.layers):
                if isinstance(module, kind):
                    names.append(name)
    return report


def _find_decoder(model: nn.Module) -> tuple[str, Any]:
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    if model_type not in MODEL_TYPES:
        raise ValueError(
            f"patch: {type(model).__name__} has model_type {model_type!r}, "
            f"but needs one of {', '.join(MODEL_TYPES)}"
        )
    decoders = [(name, m) for name, m in model.named_modules() if type(m) in ATTENTION_OF_DECODER]
    if len(decoders) != 1:
        raise ValueError(
            f"patch: {type(model).__name__} holds {len(decoders)} of transformers' own {model_type} "
            "decoders, but needs one. Subclasses and remote code are not supported."
        )
    return decoders[0]


def _check_decoder(decoder: Any) -> None:
    if decoder.training:
        raise ValueError("patch: the model is in training mode, but the ops are inference only: call eval()")
    device, dtype = decoder.device, decoder.dtype
    dtypes = [torch.float16, torch.bfloat16] + [torch.float32] * (device.type != "cuda")
    if device.type not in ("cpu", "cuda", "meta") or dtype not in dtypes:
        raise ValueError(
            f"patch: the model is {dtype} on {device}, but attention needs float16 or bfloat16 on a CUDA "
            "device, or those or float32 on the CPU"
        )
    expected = ATTENTION_OF_DECODER[type(decoder)]
    for index, layer in enumerate(decoder.layers):
        module: Any = getattr(layer, "self_attn", None)
        if type(module) is not expected:
            found = f"{type(module).__module__}.{type(module).__name__}"
            raise ValueError(f"patch: layer {index} attends with {found}, but needs {expected.__name__}")
        _check_attention(module)


def _check_attention(module: Any) -> None:
    if not module.is_causal or not getattr(module.config, "is_causal", True):
        raise ValueError("patch: the model's attention is bidirectional, but must be causal")
    for name in "head_dim", "qk_head_dim", "v_head_dim":
        if (size := getattr(module, name, 8)) % 8 or size > _MAX_HEAD_SIZE:
            raise ValueError(f"patch: {name} is {size}, but must be a multiple of 8 up to {_MAX_HEAD_SIZE}")


def _reason_to_keep(module: Any, parent: nn.Module) -> str | None:
    replacement = REPLACEMENTS.get(type(module), type(module))
    if replacement not in REPLACEMENTS.values():
        return f"{replacement.__module__}.{replacement.__name__} is not a class that we know"
    if is_overridden(module):
        return "another library has replaced its forward"
    if issubclass(replacement, Router):
        if is_overridden(parent):  # As for GPT-OSS in MXFP4, whose block reads the router's weights itself.
            return "another library has replaced the forward of its block"
        limits = {"num_experts": _MAX_EXPERTS, "top_k": _MAX_CHOSEN, "num_group": _MAX_GROUPS}
        for name, limit in limits.items():
            if (value := getattr(module, name, 1)) > limit:
                return f"{name} is {value}, but the limit is {limit}"
    return None
