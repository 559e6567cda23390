"""A few real all-reduces at set-up, since a driver can grant peer access over a link that loses stores."""

import torch
from torch import Tensor

from .context import PeerContext, Shape

# How long a trial's kernel waits. The ranks have just met, but each has yet to load the kernel.
SECONDS = 10.0
_ELEMENTS = 1 << 16
# Calls alternate between the two Lamport buffers, so each is used twice, once by each algorithm.
_ONESHOT = True, False, False, True


def run(context: PeerContext, shape: Shape, rank: int, device: torch.device) -> None:
    """Collective. Raises RuntimeError if this rank does not get the right sums in time.

    Once it has ended on every rank, the buffers are clear again.
    """
    rows = min(shape.max_tokens, max(1, _ELEMENTS // shape.hidden))
    places = torch.arange(rows * shape.hidden, device="cpu").view(rows, shape.hidden)
    state = torch.zeros(2, dtype=torch.int32, device=device)
    for call, oneshot in enumerate(_ONESHOT):
        # They differ by place, rank and call, and the sum of eight is exact in bf16.
        parts = [((places * (r + 1) + call) % 31 + 1).to(shape.dtype) for r in range(shape.ranks)]
        total = _allreduce(parts[rank].to(device), state, context, oneshot).cpu()
        try:
            context.check()
        except RuntimeError:
            raise RuntimeError(f"its peers' data did not arrive within {SECONDS:g} s") from None
        if wrong := int((total != sum(parts)).sum()):
            raise RuntimeError(f"{wrong} of its {total.numel()} sums were wrong")


def _allreduce(x: Tensor, state: Tensor, context: PeerContext, oneshot: bool) -> Tensor:
    out = torch.empty_like(x)
    torch.ops.fi._allreduce.default(x, state, context.handle, oneshot, out)
    return out
