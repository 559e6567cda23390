"""Attention over a paged KV cache, or over keys that lie one request after another."""

from typing import Literal, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from ._arguments import KV_SCALES, TYPE_ERRORS, check_types, with_kv_scales
from ._attention_op import attend, define_attention, given_value_dim
from ._attention_options import DecodeOptions, MlaOptions, PrefillOptions, RaggedOptions
from .workspace import Workspace

_PAGED = "Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_tables, Tensor seq_lens"
_OPTIONS = f"float? scale=None, SymInt window_left=-1, float softcap=0.0, Tensor? sinks=None, {KV_SCALES}"
_MASK = "bool causal=True, SymInt window_right=-1"
_PAGED_OPTIONS = f"{_OPTIONS}, Tensor? kv_starts=None"

define_attention("paged_decode", f"{_PAGED}, *, {_PAGED_OPTIONS}")
define_attention(
    "paged_prefill", f"{_PAGED}, Tensor cu_seqlens_q, SymInt max_q_len, *, {_MASK}, {_PAGED_OPTIONS}"
)
define_attention(
    "ragged_prefill",
    "Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_q_len, *, "
    f"{_MASK}, {_OPTIONS}",
)
define_attention(
    "mla_decode",
    "Tensor q, Tensor kv_cache, Tensor block_tables, Tensor seq_lens, float scale, *, SymInt value_dim=512, "
    f"Tensor? q_pe=None, Tensor? cu_seqlens_q=None, SymInt? max_q_len=None, Tensor? sinks=None, {KV_SCALES}",
    given_value_dim,
)


# fmt: off
@overload
def paged_decode(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_tables: Tensor, seq_lens: Tensor, *,
    return_lse: Literal[False] = False, **options: Unpack[DecodeOptions]
) -> Tensor: ...
@overload
def paged_decode(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_tables: Tensor, seq_lens: Tensor, *,
    return_lse: Literal[True], **options: Unpack[DecodeOptions]
) -> tuple[Tensor, Tensor]: ...
@overload
def paged_decode(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_tables: Tensor, seq_lens: Tensor, *, return_lse: bool,
    **options: Unpack[DecodeOptions]
) -> Tensor | tuple[Tensor, Tensor]: ...
# fmt: on
def paged_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    *,
    scale: float | None = None,
    window_left: int = -1,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    kv_starts: Tensor | None = None,
    workspace: Workspace | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    tactic: int = 0,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attends each request's newest token, or its last few, to the keys in its pages.

    Args:
        q: `[B, Hq, D]`, or `[B, q_len, Hq, D]` for speculative tokens, which are causal.
        k_cache: `[pages, page_size, Hkv, D]`, in q's dtype or `float8_e4m3fn`. `Hkv` divides `Hq`.
        v_cache: `[pages, page_size, Hkv, Dv]`, in k_cache's dtype.
        block_tables: `[B, max_pages]` page ids. Entries that a request cannot see may hold anything.
        seq_lens: `[B]` lengths, the query tokens included. A length of 0 gives an output of 0.
        scale: Multiplies the scores. Defaults to `D ** -0.5`.
        window_left: If 0 or more, a query sees itself and that many keys before it.
        softcap: If positive, a scaled score `s` becomes `softcap * tanh(s / softcap)`.
        sinks: `[Hq]`, one more logit per head, which is not scaled and has no value.
        k_scale: A number, or in fp32 one element or `[Hkv]`. Multiplies the keys.
        v_scale: The same for the values.
        kv_starts: `[B]`. Keys before this position are hidden.
        workspace: Without one, the call allocates and zeroes its own.
        out: `[..., Hq, Dv]`, to hold the result.
        lse: fp32 `q.shape[:-1]`, to hold the natural log of each softmax's sum, sink included.
        return_lse: Whether to return `lse` too.
        batch_invariant: Makes a request's bits independent of its batch, the table's width and `tactic`.
        tactic: 0 lets the op choose its tiles and grid. Other values come from `autotune`.

    Returns:
        `out`, or `(out, lse)` with `return_lse`.
    """
    try:
        options = {"scale": scale, "window_left": window_left, "softcap": softcap, "sinks": sinks}
        options = with_kv_scales(options | {"kv_starts": kv_starts}, k_scale, v_scale)
        args = (q, k_cache, v_cache, block_tables, seq_lens)
        return attend(
            torch.ops.fi.paged_decode, args, options, workspace, out, lse, return_lse, batch_invariant, tactic
        )
    except TYPE_ERRORS:
        check_types(paged_decode, locals())
        raise


# fmt: off
@overload
def paged_prefill(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_tables: Tensor, seq_lens: Tensor, cu_seqlens_q: Tensor,
    max_q_len: int | Tensor, *, return_lse: Literal[False] = False, **options: Unpack[PrefillOptions]
) -> Tensor: ...
@overload
def paged_prefill(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_tables: Tensor, seq_lens: Tensor, cu_seqlens_q: Tensor,
    max_q_len: int | Tensor, *, return_lse: Literal[True], **options: Unpack[PrefillOptions]
) -> tuple[Tensor, Tensor]: ...
@overload
def paged_prefill(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_tables: Tensor, seq_lens: Tensor, cu_seqlens_q: Tensor,
    max_q_len: int | Tensor, *, return_lse: bool, **options: Unpack[PrefillOptions]
) -> Tensor | tuple[Tensor, Tensor]: ...
# fmt: on
def paged_prefill(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor,
    max_q_len: int | Tensor,
    *,
    causal: bool = True,
    window_right: int = -1,
    scale: float | None = None,
    window_left: int = -1,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    kv_starts: Tensor | None = None,
    workspace: Workspace | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    tactic: int = 0,
) -> Tensor | tuple[Tensor, Tensor]:
    """`paged_decode` for requests with any number of query tokens each: prompts, chunks or single tokens.

    Args:
        q: `[T, Hq, D]`, the requests' tokens one after another.
        cu_seqlens_q: `[B + 1]`. Request b owns rows `cu_seqlens_q[b]:cu_seqlens_q[b + 1]`, which are its
            last tokens. Rows that no request owns give 0.
        max_q_len: An upper bound on any request's number of queries: an int, or a 0-dim CPU tensor.
        causal: If false, a query also sees the keys after it.
        window_right: If 0 or more, it sees only that many of those.

    The other arguments and the result are those of `paged_decode`.
    """
    try:
        options = {"scale": scale, "window_left": window_left, "softcap": softcap, "sinks": sinks}
        options |= {"causal": causal, "window_right": window_right, "kv_starts": kv_starts}
        options = with_kv_scales(options, k_scale, v_scale)
        args = (q, k_cache, v_cache, block_tables, seq_lens, cu_seqlens_q, _number(max_q_len))
        return attend(
            torch.ops.fi.paged_prefill,
            args,
            options,
            workspace,
            out,
            lse,
            return_lse,
            batch_invariant,
            tactic,
        )
    except TYPE_ERRORS:
        check_types(paged_prefill, locals())
        raise


# fmt: off
@overload
def ragged_prefill(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_q_len: int | Tensor, *,
    return_lse: Literal[False] = False, **options: Unpack[RaggedOptions]
) -> Tensor: ...
@overload
def ragged_prefill(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_q_len: int | Tensor, *,
    return_lse: Literal[True], **options: Unpack[RaggedOptions]
) -> tuple[Tensor, Tensor]: ...
@overload
def ragged_prefill(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_q_len: int | Tensor, *,
    return_lse: bool, **options: Unpack[RaggedOptions]
) -> Tensor | tuple[Tensor, Tensor]: ...
# fmt: on
def ragged_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_q_len: int | Tensor,
    *,
    causal: bool = True,
    window_right: int = -1,
    scale: float | None = None,
    window_left: int = -1,
    softcap: float = 0.0,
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
    """`paged_prefill` on keys and values that are in no cache, but packed like the queries.

    Args:
        k: `[Tk, Hkv, D]`, in q's dtype or `float8_e4m3fn`.
        v: `[Tk, Hkv, Dv]`, in k's dtype.
        cu_seqlens_k: `[B + 1]`. Request b owns rows `cu_seqlens_k[b]:cu_seqlens_k[b + 1]` of `k` and `v`,
            and its last query sits at the last of them. Other rows may hold anything.

    The other arguments and the result are those of `paged_prefill`.
    """
    try:
        options = {"scale": scale, "window_left": window_left, "softcap": softcap, "sinks": sinks}
        options = with_kv_scales(options | {"causal": causal, "window_right": window_right}, k_scale, v_scale)
        args = (q, k, v, cu_seqlens_q, cu_seqlens_k, _number(max_q_len))
        return attend(
            torch.ops.fi.ragged_prefill,
            args,
            options,
            workspace,
            out,
            lse,
            return_lse,
            batch_invariant,
            tactic,
        )
    except TYPE_ERRORS:
        check_types(ragged_prefill, locals())
        raise


# fmt: off
@overload
def mla_decode(
    q: Tensor, kv_cache: Tensor, block_tables: Tensor, seq_lens: Tensor, scale: float, *,
    return_lse: Literal[False] = False, **options: Unpack[MlaOptions]
) -> Tensor: ...
@overload
def mla_decode(
    q: Tensor, kv_cache: Tensor, block_tables: Tensor, seq_lens: Tensor, scale: float, *,
    return_lse: Literal[True], **options: Unpack[MlaOptions]
) -> tuple[Tensor, Tensor]: ...
@overload
def mla_decode(
    q: Tensor, kv_cache: Tensor, block_tables: Tensor, seq_lens: Tensor, scale: float, *, return_lse: bool,
    **options: Unpack[MlaOptions]
) -> Tensor | tuple[Tensor, Tensor]: ...
# fmt: on
def mla_decode(
    q: Tensor,
    kv_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    scale: float,
    *,
    value_dim: int = 512,
    q_pe: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_q_len: int | Tensor | None = None,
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
    """Multi-head latent attention in its absorbed form: all heads share one cached row per token.

    A token's whole row is its key, and the first `value_dim` columns are its value.

    Args:
        q: `[B, H, D]`, `[B, q_len, H, D]`, or `[T, H, D]` with `cu_seqlens_q`. A request's tokens are
            causal. `H` is at most 128, and `D` is a multiple of 8 up to 576.
        kv_cache: `[pages, page_size, D]`, in q's dtype or `float8_e4m3fn`.
        scale: Multiplies the scores. It follows from the model's head size before absorption, not from `D`.
        value_dim: A multiple of 8, at most 512 and at most `D`.
        q_pe: The query's last columns, apart from `q`. Both have a multiple of 8, and together `D`.
        cu_seqlens_q: `[B + 1]`, for requests with different numbers of queries, as in `paged_prefill`.
        max_q_len: An upper bound on any request's number of queries. It goes with `cu_seqlens_q`.
        k_scale: A number, or one fp32 element. Multiplies a row where it serves as a key.
        v_scale: The same where it serves as a value. A quantised cache needs its scale in both.
        out: `[..., H, value_dim]`, to hold the result.

    The other arguments and the result are those of `paged_decode`.
    """
    try:
        options = with_kv_scales({"value_dim": value_dim, "q_pe": q_pe, "sinks": sinks}, k_scale, v_scale)
        options |= {"cu_seqlens_q": cu_seqlens_q, "max_q_len": _number(max_q_len)}
        args = (q, kv_cache, block_tables, seq_lens, scale)
        return attend(
            torch.ops.fi.mla_decode, args, options, workspace, out, lse, return_lse, batch_invariant, tactic
        )
    except TYPE_ERRORS:
        check_types(mla_decode, locals())
        raise


def _number(value: int | Tensor | None) -> float | None:
    # The dispatcher would do this itself, but a compiler's tracing does not.
    return value.item() if isinstance(value, Tensor) else value
