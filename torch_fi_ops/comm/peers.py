"""Decides whether a group's GPUs can use each other's memory, and maps it with torch's symmetric memory."""

import os
import socket
import warnings
from collections import Counter
from typing import NamedTuple

import torch

from .link import EMPTY, Link, Shape
from .meeting import Meeting

MAX_RANKS = 8

_mappings_made = 0


class Seat(NamedTuple):
    """Where a rank runs. GPUs go by UUID, because processes may number them differently."""

    host: str
    gpu: str
    device_index: int
    reachable: list[str]
    multiprocessors: int
    may_overlap: bool
    mappings_made: int


def connect(meeting: Meeting, shape: Shape, device: torch.device, timeout: float) -> Link | None:
    """Collective. Returns a link on every rank, or else None on every rank."""
    global _mappings_made
    if device.type != "cuda" or not 2 <= shape.ranks <= MAX_RANKS or shape.hidden % 8 or not shape.max_tokens:
        return None
    seats = [Seat(*seat) for seat in meeting.gather(_seat(device))]
    if not can_map(seats):
        return None
    # Every rank launches the same grid, and those of ranks on one GPU must fit on it together.
    crowd = max(Counter(seat.gpu for seat in seats).values())
    multiprocessors = max(1, min(seat.multiprocessors for seat in seats) // crowd)
    size = shape.buffer_bytes(multiprocessors)

    # Not at the top: it is slow to import, and defines ops of its own.
    import torch.distributed._symmetric_memory as symmetric_memory

    with torch.cuda.device(device):
        failure = None
        try:
            # Not `symmetric_memory.empty`, whose pool would keep the buffer after the link is closed.
            buffer = symmetric_memory._SymmetricMemory.empty_strided_p2p((size,), (1,), torch.uint8, device)
            buffer.fill_(EMPTY)
            torch.cuda.synchronize()
        except RuntimeError as error:
            failure = str(error)
        # This is also the barrier between the fills and anyone's first store.
        for rank, theirs in enumerate(meeting.gather(failure)):
            if theirs is not None:
                raise RuntimeError(
                    f"Communicator: rank {rank} could not allocate {size} bytes of peer memory: {theirs}"
                )
        _mappings_made += 1
        with meeting.deadline():
            mapping = symmetric_memory.rendezvous(buffer, meeting.group)
        return Link(
            shape,
            meeting.group.rank(),
            device,
            mapping.buffer_ptrs,
            (mapping, buffer),
            multiprocessors=multiprocessors,
            shares_gpu=crowd > 1,
            timeout=timeout,
        )


def can_map(seats: list[Seat]) -> bool:
    if any(a.host != b.host or b.gpu not in a.reachable for a in seats for b in seats):
        return False
    # Symmetric memory refuses two ranks with one device index, unless it is told to allow them.
    indices = {seat.device_index for seat in seats}
    if len(indices) < len(seats) and not all(seat.may_overlap for seat in seats):
        return False
    # It also names its store keys by a count that is kept per process, not per group.
    if len(made := {seat.mappings_made for seat in seats}) > 1:
        warnings.warn(
            f"Communicator: the ranks have made different numbers of communicators ({min(made)} to "
            f"{max(made)}), after which torch cannot map their memory, so this one uses the group's "
            "all-reduce; create those of larger groups first",
            stacklevel=4,
        )
        return False
    return True


def _seat(device: torch.device) -> Seat:
    gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    own = device.index
    reachable = [i for i in range(len(gpus)) if i == own or torch.cuda.can_device_access_peer(own, i)]
    return Seat(
        host=socket.gethostname(),
        gpu=str(gpus[own].uuid),
        device_index=own,
        reachable=[str(gpus[i].uuid) for i in reachable],
        multiprocessors=gpus[own].multi_processor_count,
        may_overlap=os.environ.get("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES") == "1",
        mappings_made=_mappings_made,
    )
