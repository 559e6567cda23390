"""The indexer of sparse MLA."""

import itertools

import torch
from torch import Tensor


def unpack_keys(pages: Tensor) -> tuple[Tensor, Tensor]:
    """The e4m3 `[keys, 128]` values and fp32 `[keys]` scales in uint8 `[pages, page_size, 132]`."""
    values, scales = pages.flatten(1).split([128 * pages.shape[1], 4 * pages.shape[1]], 1)
    return values.reshape(-1, 128).view(torch.float8_e4m3fn), scales.flatten().clone().view(torch.float32)


@torch.no_grad()
def indexer_scores(
    q: Tensor,
    weights: Tensor,
    k_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor,
    max_len: int,
) -> tuple[Tensor, Tensor]:
    """A key's scale times the sum over heads of `weights[h] * relu(q[h] . values)`, under a causal mask.

    The scores past a row's length, which the op does not write, are NaN.
    """
    wide = torch.float64 if q.dtype == torch.float64 else torch.float32
    scores = q.new_full((len(q), max_len), torch.nan, dtype=wide)
    lengths = q.new_zeros(len(q), dtype=torch.int32)
    bounds = itertools.pairwise(cu_seqlens_q.tolist())
    for table, length, (begin, end) in zip(block_tables, seq_lens.tolist(), bounds, strict=True):
        if begin == end:
            continue
        values, scales = unpack_keys(k_cache[table[: -(-length // k_cache.shape[1])].long()])
        dots = torch.einsum("thd,kd->thk", q[begin:end].to(wide), values[:length].to(wide))
        sums = (weights[begin:end, :, None] * dots.relu()).sum(1) * scales[:length]
        lengths[begin:end] = (length - torch.arange(end - begin - 1, -1, -1, device=q.device)).clamp(min=0)
        hidden = torch.arange(length, device=q.device) >= lengths[begin:end, None]
        scores[begin:end, :length] = sums.masked_fill(hidden, torch.nan)
    return scores, lengths
