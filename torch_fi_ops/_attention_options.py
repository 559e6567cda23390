"""The keywords of the attention wrappers, for the overloads that tell a type checker what those return."""

from typing import TypedDict

from torch import Tensor

from .workspace import Workspace


class _Options(TypedDict, total=False):
    sinks: Tensor | None
    k_scale: Tensor | float | None
    v_scale: Tensor | float | None
    workspace: Workspace | None
    out: Tensor | None
    lse: Tensor | None
    batch_invariant: bool
    tactic: int


class _ScoreOptions(_Options, total=False):
    scale: float | None
    window_left: int
    softcap: float


class DecodeOptions(_ScoreOptions, total=False):
    kv_starts: Tensor | None


class RaggedOptions(_ScoreOptions, total=False):
    causal: bool
    window_right: int


class PrefillOptions(DecodeOptions, RaggedOptions, total=False):
    pass


class SparseOptions(_Options, total=False):
    value_dim: int
    q_pe: Tensor | None


class MlaOptions(SparseOptions, total=False):
    cu_seqlens_q: Tensor | None
    max_q_len: int | Tensor | None
