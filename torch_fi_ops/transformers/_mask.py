"""The mask function: turns what transformers knows of a step into lengths and starts for the attention op.

`generate` builds a static cache's mask outside the model, which lets only a 4D tensor through untouched.
So the description travels as an int32 tensor of `[1, 1, 1 + windowed, 3 * B + keys]`. A row holds B page
ids, B lengths and B starts, and then filler. The shape carries what the host must know without a sync:
whether the window applies, and how many keys the cache promised. No real mask is wider than its keys.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.masking_utils import causal_mask_function

# These end up in generated C++ and in a device-side assertion: no quotes, and under 255 characters.
_NOT_LEFT_PADDING = (
    "torch_fi_ops: attention_mask has a 0 after a 1, or ends before the last token, but only left padding "
    "is supported. Set padding_side to left in the tokenizer."
)
_NOT_CAUSAL = (
    "torch_fi_ops: the mask is not causal or sliding-window causal. Sequences packed by position_ids and "
    "bidirectional spans are not supported."
)


class Requests(NamedTuple):
    """Positions count from the first key that the cache hands over, which a sliding cache moves."""

    block_tables: Tensor
    seq_lens: Tensor
    kv_starts: Tensor
    windowed: bool


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **unused: Any,
) -> Tensor:
    if use_vmap:
        raise ValueError(
            "torch_fi_ops: the model overlays its causal mask with another (images, token_type_ids or a "
            "custom mask function), but only causal and sliding-window masks are supported"
        )
    # The patterns that come without `use_vmap` differ from ours only among the tokens of one step.
    if mask_function is not causal_mask_function and q_length > 1:
        queries = torch.arange(q_length, device=device) + q_offset
        causal = _is_causal(mask_function, batch_size, queries, kv_offset, kv_length, local_size)
        _require(causal, _NOT_CAUSAL, q_length)

    mask = torch.zeros(3 * batch_size + kv_length, dtype=torch.int32, device=device)
    length = q_offset + (q_length - kv_offset)
    mask[:batch_size] = torch.arange(batch_size, device=device)
    mask[batch_size : 2 * batch_size] += length
    if attention_mask is not None:
        starts, on_the_left = _padding(attention_mask, batch_size, kv_offset, kv_length, length)
        _require(on_the_left, _NOT_LEFT_PADDING, q_length)
        mask[2 * batch_size : 3 * batch_size] = starts
    return mask.expand(1, 1, 1 if local_size is None else 2, -1)


def check_mask(mask: object) -> Tensor:
    """Refuses what did not come from `make_mask`."""
    if isinstance(mask, Tensor) and mask.dtype == torch.int32 and mask.shape[:-2] == (1, 1):
        return mask
    got = f"a {mask.dtype} mask of shape {list(mask.shape)}" if isinstance(mask, Tensor) else f"{mask}"
    raise ValueError(
        f"torch_fi_ops: attention got {got}, but a prepared mask is not supported. "
        "Give the model a [batch, tokens] attention_mask, or none."
    )


def read_mask(mask: Tensor, batch: int, keys: int) -> Requests:
    if mask.shape[3] != 3 * batch + keys:
        raise ValueError(
            f"torch_fi_ops: a layer has {keys} keys for each of {batch} requests, which is not what the mask "
            "was made for. Prepared masks, and caches that prune keys layer by layer, are not supported."
        )
    pages, lengths, starts = mask[0, 0, 0, : 3 * batch].view(3, batch).unbind()
    return Requests(pages[:, None], lengths, starts, mask.shape[2] > 1)


def _padding(
    attention_mask: Tensor, batch: int, kv_offset: int, kv_length: int, length: int | Tensor
) -> tuple[Tensor, Tensor]:
    """How many of each request's keys are hidden, and whether all of those precede the others."""
    if attention_mask.dim() != 2 or attention_mask.shape[0] != batch:
        raise ValueError(
            f"torch_fi_ops: attention_mask has shape {list(attention_mask.shape)}, "
            f"but must be [{batch}, tokens]"
        )
    # Negative padding crops. As in eager attention, a key past the mask's end is hidden.
    shown = F.pad(attention_mask, (0, kv_offset + kv_length - attention_mask.shape[1]))[:, kv_offset:]
    keys = torch.arange(kv_length, device=shown.device)
    hidden = ~shown & (keys < length)
    starts = hidden.sum(1)
    return starts, (hidden == (keys < starts[:, None])).all()


def _is_causal(
    sees: Callable[..., Tensor],
    batch: int,
    queries: Tensor,
    kv_offset: int,
    kv_length: int,
    window: int | None,
) -> Tensor:
    """Asks the model's mask about the keys on both sides of both ends of each query's range.

    Packing, chunks and bidirectional spans all move an end. The whole mask would take quadratic memory.
    """
    first = torch.zeros_like(queries) if window is None else queries - (window - 1)
    keys = torch.stack([first - 1, first, queries, queries + 1], dim=1)
    keys = keys.clamp(kv_offset, kv_offset + kv_length - 1)
    requests = torch.arange(batch, device=queries.device)[:, None, None]
    expected = (first[:, None] <= keys) & (keys <= queries[:, None])
    return (sees(requests, requests.new_zeros(()), queries[:, None], keys) == expected).all()


def _require(condition: Tensor, message: str, q_length: int) -> None:
    """Raises where the host may wait for the answer, and asserts on the device where it may not."""
    if torch.compiler.is_compiling() or (
        condition.is_cuda and (q_length == 1 or torch.cuda.is_current_stream_capturing())
    ):
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)
