"""The memory through which attention kernels merge the parts of a long request."""

import torch

from ._library import define

define("_workspace_size(Tensor like) -> (int, int)", lambda like: (0, 0))


class Workspace:
    """Buffers that every attention call on `device` can share, whatever its batch and lengths.

    Each launch leaves `counters` at zero, so calls, layers and graph replays need no memset between
    them. Streams or graphs that overlap in time need one workspace each.

    Attributes:
        scratch: uint8, of any content.
        counters: int32, zero between launches.
    """

    def __init__(self, device: torch.device | str | int) -> None:
        scratch_bytes, counters = torch.ops.fi._workspace_size(torch.empty(0, device=device))
        # Two allocations: Inductor corrupts data when one op mutates two views of one storage.
        self.scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=device)
        self.counters = torch.zeros(counters, dtype=torch.int32, device=device)
        # mode="reduce-overhead" skips a graph that mutates an input, unless its address is static.
        torch._dynamo.mark_static_address(self.scratch)
        torch._dynamo.mark_static_address(self.counters)
