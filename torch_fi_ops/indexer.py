"""The indexer of sparse MLA, which scores every cached key so that `topk` can pick those to attend to."""

import torch
from torch import Tensor

from ._arguments import TYPE_ERRORS, check_types
from ._library import define


def _results(
    q: Tensor,
    weights: Tensor,
    k_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor,
    max_len: int,
) -> tuple[Tensor, Tensor]:
    tokens = q.shape[0]
    return q.new_empty((tokens, max_len), dtype=torch.float32), q.new_empty(tokens, dtype=torch.int32)


_INPUTS = (
    "Tensor q, Tensor weights, Tensor k_cache, Tensor block_tables, Tensor seq_lens, Tensor cu_seqlens_q, "
    "SymInt max_len"
)
define(f"indexer_scores({_INPUTS}) -> (Tensor, Tensor)", _results)
define(f"indexer_scores.out({_INPUTS}, *, Tensor(a!) scores, Tensor(b!) lengths) -> ()")


def indexer_scores(
    q: Tensor,
    weights: Tensor,
    k_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor,
    max_len: int,
    *,
    scores: Tensor | None = None,
    lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Scores each key that a token sees: the sum over heads of `weights[h] * relu(q[h] . key)`.

    Args:
        q: `[T, H, 128]` in `float8_e4m3fn`, bf16 or fp16, or on the CPU fp32. H is at most 128.
        weights: fp32 `[T, H]`. Fold the scales of an FP8 q into them.
        k_cache: uint8 `[pages, page_size, 132]`, as `append_packed` writes it.
        block_tables: `[B, max_pages]`.
        seq_lens: `[B]`, each request's keys, those of its tokens in q included.
        cu_seqlens_q: `[B + 1]`, where each request's tokens start in q.
        max_len: The width of `scores`, and at least every `seq_lens`. A larger one costs no time.
        scores: To hold the scores.
        lengths: To hold the lengths.

    Returns:
        `(scores, lengths)`, fp32 `[T, max_len]` and int32 `[T]`. A request's last token sees all its keys,
        and each earlier token one less. A token of no request has length 0. Scores past a row's length are
        not written.
    """
    try:
        args = (q, weights, k_cache, block_tables, seq_lens, cu_seqlens_q, max_len)
        if scores is None and lengths is None:
            return torch.ops.fi.indexer_scores.default(*args)
        scores = q.new_empty((q.shape[0], max_len), dtype=torch.float32) if scores is None else scores
        lengths = q.new_empty(q.shape[0], dtype=torch.int32) if lengths is None else lengths
        torch.ops.fi.indexer_scores.out(*args, scores=scores, lengths=lengths)
        return scores, lengths
    except TYPE_ERRORS:
        check_types(indexer_scores, locals())
        raise
