"""A Llama decoder whose linear layers, attention, RoPE, cache writes and norms are torch_fi_ops."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_fi_ops as fi


@dataclass(frozen=True)
class Llama3Scaling:
    """Stretches RoPE's slow frequencies by `factor`, keeps the fast ones and blends those between."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int

    def __call__(self, frequencies: Tensor) -> Tensor:
        turns = frequencies * self.original_max_position_embeddings / (2 * math.pi)
        keep = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        return torch.lerp(frequencies / self.factor, frequencies, keep.clamp(0, 1))


@dataclass(frozen=True)
class Config:
    vocab: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    rope_theta: float
    rope_scaling: Llama3Scaling | None = None
    eps: float = 1e-5
    window_left: int = -1


class Batch(NamedTuple):
    """One step's input: T new tokens of B requests. In a decode step T is B."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    slots: Tensor  # [T], where each token's key and value go in the cache
    block_tables: Tensor  # [B, max_pages]
    seq_lens: Tensor  # [B], new tokens included
    cu_seqlens_q: Tensor | None = None  # [B + 1] in a prefill step
    max_q_len: int = 1

    def tensors(self) -> list[Tensor]:
        return [field for field in self if isinstance(field, Tensor)]

    def to(self, device: torch.device) -> "Batch":
        return Batch._make(field.to(device) if isinstance(field, Tensor) else field for field in self)


def rope_table(config: Config) -> Tensor:
    """Returns fp32 `[max_positions, head_dim]`: cosines, then sines."""
    frequencies = 1 / config.rope_theta ** (torch.arange(0, config.head_dim, 2) / config.head_dim)
    if config.rope_scaling:
        frequencies = config.rope_scaling(frequencies)
    angles = torch.outer(torch.arange(config.max_positions), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def add_norm_linear(
    comm: fi.Communicator | None,
    x: Tensor,
    residual: Tensor,
    norm: Tensor,
    weight: Tensor,
    eps: float,
    workspace: fi.Workspace,
    gate: Literal["silu"] | None = None,
) -> tuple[Tensor, Tensor]:
    """With a communicator, `x` is this rank's term of a sum. Nothing writes the weights: they are frozen."""
    if comm is None:
        return fi.add_rmsnorm_linear(
            x, residual, norm, weight, eps=eps, gate=gate, frozen=True, workspace=workspace
        )
    x, residual = comm.allreduce_add_rmsnorm(x, residual, norm, eps)
    return fi.linear(x, weight, gate=gate, frozen=True), residual


class Layer(nn.Module):
    def __init__(self, config: Config, comm: fi.Communicator | None = None) -> None:
        super().__init__()
        self.config = c = config
        self.comm = comm
        self.attention_norm = nn.Parameter(torch.ones(c.hidden))
        self.qkv = nn.Linear(c.hidden, (c.heads + 2 * c.kv_heads) * c.head_dim, bias=False)
        self.out = nn.Linear(c.heads * c.head_dim, c.hidden, bias=False)
        self.mlp_norm = nn.Parameter(torch.ones(c.hidden))
        self.gate_up = nn.Linear(c.hidden, 2 * c.intermediate, bias=False)
        self.down = nn.Linear(c.intermediate, c.hidden, bias=False)

    def forward(
        self,
        x: Tensor,
        residual: Tensor,
        cos_sin: Tensor,
        batch: Batch,
        kv_cache: Tensor,
        workspace: fi.Workspace,
    ) -> tuple[Tensor, Tensor]:
        """The hidden state comes and goes as `x + residual`, so that the next norm does the addition."""
        c = self.config
        qkv, norm = (self.qkv.weight, kv_cache, batch.slots, batch.positions, cos_sin), self.attention_norm
        if self.comm is None:
            q, residual = fi.add_rmsnorm_linear_rope_append_kv(
                x, residual, norm, *qkv, eps=c.eps, frozen=True, workspace=workspace
            )
        else:
            x, residual = self.comm.allreduce_add_rmsnorm(x, residual, norm, c.eps)
            q = fi.linear_rope_append_kv(x, *qkv, frozen=True)

        paged = q, kv_cache[:, 0], kv_cache[:, 1], batch.block_tables, batch.seq_lens
        if batch.cu_seqlens_q is None:
            attended = fi.paged_decode(*paged, window_left=c.window_left, workspace=workspace)
        else:
            attended = fi.paged_prefill(
                *paged, batch.cu_seqlens_q, batch.max_q_len, window_left=c.window_left, workspace=workspace
            )

        x = fi.linear(attended.flatten(1), self.out.weight, frozen=True)
        x, residual = add_norm_linear(
            self.comm, x, residual, self.mlp_norm, self.gate_up.weight, c.eps, workspace, "silu"
        )
        return fi.linear(x, self.down.weight, frozen=True), residual


class Llama(nn.Module):
    cos_sin: Tensor

    def __init__(self, config: Config, comm: fi.Communicator | None = None) -> None:
        """Builds the model with no storage; `load` gives it weights. With `comm`, it is one rank's part."""
        super().__init__()
        self.config, self.comm = config, comm
        with torch.device("meta"):
            self.embedding = nn.Parameter(torch.empty(config.vocab, config.hidden))
            self.layers = nn.ModuleList(Layer(config, comm) for _ in range(config.layers))
            self.norm = nn.Parameter(torch.ones(config.hidden))
            self.head = nn.Linear(config.hidden, config.vocab, bias=False)

    def load(self, weights: dict[str, Tensor]) -> "Llama":
        self.load_state_dict(weights, assign=True)
        self.cos_sin = rope_table(self.config).to(self.norm.device)
        return self.requires_grad_(False)

    def new_cache(self, pages: int, page_size: int) -> list[Tensor]:
        """Returns one pool per layer. Attention ignores unwritten slots, so they need no zeroing."""
        shape = pages, 2, page_size, self.config.kv_heads, self.config.head_dim
        return [self.norm.new_empty(shape) for _ in self.layers]

    def forward(
        self,
        batch: Batch,
        cache: list[Tensor],
        workspace: fi.Workspace,
        run_layer: Callable[..., tuple[Tensor, Tensor]] = Layer.forward,
    ) -> Tensor:
        """Appends the batch to the cache and returns each request's next-token logits, `[B, vocab]`."""
        # The embedding enters as the residual, which ranks do not sum, so the first layer is like the rest.
        residual = F.embedding(batch.tokens, self.embedding)
        x = torch.zeros_like(residual)
        for layer, kv_cache in zip(self.layers, cache, strict=True):
            x, residual = run_layer(layer, x, residual, self.cos_sin, batch, kv_cache, workspace)
        if batch.cu_seqlens_q is not None:
            last = batch.cu_seqlens_q[1:] - 1
            x, residual = x[last], residual[last]
        return add_norm_linear(
            self.comm, x, residual, self.norm, self.head.weight, self.config.eps, workspace
        )[0]
