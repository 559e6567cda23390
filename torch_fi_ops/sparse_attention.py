"""Attention over the keys that an indexer has picked for each token."""

from typing import Literal, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from ._arguments import KV_SCALES, TYPE_ERRORS, check_types, with_kv_scales
from ._attention_op import attend, define_attention, given_value_dim
from ._attention_options import SparseOptions
from .workspace import Workspace

define_attention(
    "sparse_mla",
    "Tensor q, Tensor kv_cache, Tensor slots, float scale, *, SymInt value_dim=512, Tensor? q_pe=None, "
    f"Tensor? sinks=None, {KV_SCALES}",
    given_value_dim,
)


# fmt: off
@overload
def sparse_mla(
    q: Tensor, kv_cache: Tensor, slots: Tensor, scale: float, *, return_lse: Literal[False] = False,
    **options: Unpack[SparseOptions]
) -> Tensor: ...
@overload
def sparse_mla(
    q: Tensor, kv_cache: Tensor, slots: Tensor, scale: float, *, return_lse: Literal[True],
    **options: Unpack[SparseOptions]
) -> tuple[Tensor, Tensor]: ...
@overload
def sparse_mla(
    q: Tensor, kv_cache: Tensor, slots: Tensor, scale: float, *, return_lse: bool,
    **options: Unpack[SparseOptions]
) -> Tensor | tuple[Tensor, Tensor]: ...
# fmt: on
def sparse_mla(
    q: Tensor,
    kv_cache: Tensor,
    slots: Tensor,
    scale: float,
    *,
    value_dim: int = 512,
    q_pe: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    workspace: Workspace | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    tactic: int = 0,
) -> Tensor | tuple[Tensor, Tensor]:
    """`mla_decode` in which each token names its own keys. It serves decode, drafts and prefill alike.

    Args:
        q: `[T, H, D]`. `H` is at most 128, and `D` is a multiple of 8 up to 576.
        kv_cache: As for `mla_decode`, or uint8 `[pages, page_size, 656]` as `append_packed` writes it,
            for which `D` is 576 and `value_dim` 512.
        slots: `[T, k]`. Slot `s` is token `s % page_size` of page `s // page_size`. A -1 may stand
            anywhere and is skipped, and a row of only -1 gives 0. A repeated slot counts each time.

    The other arguments and the result are those of `mla_decode`.
    """
    try:
        options = with_kv_scales({"value_dim": value_dim, "q_pe": q_pe, "sinks": sinks}, k_scale, v_scale)
        args = (q, kv_cache, slots, scale)
        return attend(
            torch.ops.fi.sparse_mla, args, options, workspace, out, lse, return_lse, batch_invariant, tactic
        )
    except TYPE_ERRORS:
        check_types(sparse_mla, locals())
        raise
