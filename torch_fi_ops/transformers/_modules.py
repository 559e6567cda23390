"""Forward passes on our ops. Each class is mixed in before a class of transformers, whose state it uses."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_fi_ops as fi

from ._attention import NAME, check_call, refuse_training


class Norm(nn.Module):
    weight_bias: ClassVar[float] = 0.0
    weight: Tensor
    variance_epsilon: float

    def epsilon(self) -> float:
        return self.variance_epsilon

    def forward(self, hidden_states: Tensor) -> Tensor:
        refuse_training(self, hidden_states, self.weight)
        return fi.rmsnorm(hidden_states, self.weight, self.epsilon(), weight_bias=self.weight_bias)

    def of_sum(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        refuse_training(self, x, residual, self.weight)
        return fi.add_rmsnorm(x, residual, self.weight, self.epsilon(), weight_bias=self.weight_bias)


class GemmaNorm(Norm):
    weight_bias = 1.0
    eps: float

    def epsilon(self) -> float:
        return self.eps


def _add_and_normalize(norm: nn.Module, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """One launch, unless someone has replaced the norm or hooked into its call."""
    if isinstance(norm, Norm) and not (norm._forward_hooks or norm._forward_pre_hooks or is_overridden(norm)):
        return norm.of_sum(x, residual)
    residual = residual + x
    return norm(residual), residual


def is_overridden(module: nn.Module) -> bool:
    """Whether the instance has a `forward` of its own, as accelerate and hub kernels install."""
    return "forward" in module.__dict__


class Layer(nn.Module):
    """A decoder layer whose residual add after attention is part of the next norm.

    A compiler cannot fuse the add into our norm, so it would be a launch of its own. The add at the layer's
    end stays one, because callers may ask for that sum.
    """

    self_attn: Any
    mlp: nn.Module
    input_layernorm: nn.Module
    post_attention_layernorm: nn.Module

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args:  # Their order differs between families. The models themselves pass keywords.
            return super().forward(hidden_states, *args, **kwargs)
        if self.self_attn.config._attn_implementation == NAME:
            check_call(self.self_attn, kwargs.get("attention_mask"), kwargs)
        attended, _ = self.self_attn(hidden_states=self.input_layernorm(hidden_states), **kwargs)
        return self.feed_forward(attended, hidden_states)

    def feed_forward(self, attended: Tensor, residual: Tensor) -> Tensor:
        x, residual = _add_and_normalize(self.post_attention_layernorm, attended, residual)
        return residual + self.mlp(x)


class GptOssLayer(Layer):
    def feed_forward(self, attended: Tensor, residual: Tensor) -> Tensor:
        x, residual = _add_and_normalize(self.post_attention_layernorm, attended, residual)
        return residual + self.mlp(x)[0]


class GemmaLayer(Layer):
    pre_feedforward_layernorm: nn.Module
    post_feedforward_layernorm: nn.Module

    def feed_forward(self, attended: Tensor, residual: Tensor) -> Tensor:
        attended = self.post_attention_layernorm(attended)
        x, residual = _add_and_normalize(self.pre_feedforward_layernorm, attended, residual)
        return residual + self.post_feedforward_layernorm(self.mlp(x))


class Router(nn.Module):
    """Mixtral's, which the others vary. Results have the dtypes that each family's experts expect."""

    weight: Tensor
    top_k: int

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        refuse_training(self, hidden_states, self.weight)
        logits = self.project(hidden_states.flatten(0, -2))
        weights, ids = self.choose(logits)
        return logits, weights, ids.long()

    def project(self, tokens: Tensor) -> Tensor:
        return F.linear(tokens, self.weight)

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return fi.topk_softmax(logits, self.top_k)


class Qwen3MoeRouter(Router):
    norm_topk_prob: bool

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        weights, ids = fi.topk_softmax(logits, self.top_k, renormalize=bool(self.norm_topk_prob))
        return weights.to(logits.dtype), ids


class GptOssRouter(Router):
    bias: Tensor

    def project(self, tokens: Tensor) -> Tensor:
        return F.linear(tokens, self.weight, self.bias)

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        weights, ids = fi.topk_softmax(logits, self.top_k)
        return weights.to(logits.dtype), ids


class DeepseekV3Router(Router):
    e_score_correction_bias: Tensor
    norm_topk_prob: bool
    routed_scaling_factor: float
    num_group: int
    topk_group: int

    def project(self, tokens: Tensor) -> Tensor:
        return F.linear(tokens.to(torch.float32), self.weight.to(torch.float32))

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return fi.topk_sigmoid(
            logits,
            self.top_k,
            renormalize=bool(self.norm_topk_prob),
            scale=self.routed_scaling_factor,
            bias=self.e_score_correction_bias,
            groups=self.num_group,
            top_groups=self.topk_group,
        )
