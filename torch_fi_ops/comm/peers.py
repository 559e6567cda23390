"""Maps the memory of a group's GPUs with torch's symmetric memory, and decides whether they can use it."""

import os
import socket
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import permutations
from typing import NamedTuple

import torch
from torch import Tensor

from . import trial
from .context import SENTINEL, PeerContext, Shape
from .rendezvous import Rendezvous

MAX_RANKS = 8

_mappings_made = 0


class RankInfo(NamedTuple):
    """Where a rank runs. GPUs go by UUID, because processes may number them differently."""

    host: str
    gpu: str
    device_index: int
    reachable: list[str]
    multiprocessors: int
    may_overlap: bool
    mappings_made: int


class Unusable(Exception):
    """Why the ranks cannot use each other's memory. All of them raise it together."""


def connect(
    rendezvous: Rendezvous, shape: Shape, device: torch.device, timeout: float, *, required: bool
) -> PeerContext | None:
    """Collective. Returns a context that has passed its trial on every rank, or else None on every rank.

    With `required`, every rank raises instead of returning None.
    """
    if need := _unmet_need(shape, device):
        if required:
            raise ValueError(f"Communicator: backend is 'peer_memory', which needs {need}")
        return None
    try:
        return _set_up(rendezvous, shape, device, timeout)
    except Unusable as error:
        problem = f"Communicator: peer memory cannot be used: {error}"
    if required:
        raise RuntimeError(problem)
    warnings.warn(
        f"{problem}. Calls will use torch.distributed; backend='distributed' or "
        "FI_ALLREDUCE_BACKEND=distributed chooses that with no warning.",
        stacklevel=3,
    )
    return None


def _unmet_need(shape: Shape, device: torch.device) -> str | None:
    """What the kernels lack in the arguments, whatever the machine is."""
    for good, need in (
        (2 <= shape.ranks <= MAX_RANKS, f"2 to {MAX_RANKS} ranks, but the group has {shape.ranks}"),
        (shape.hidden % 8 == 0, f"hidden to be a multiple of 8, but it is {shape.hidden}"),
        (shape.max_tokens > 0, "max_tokens to be 1 or more, but it is 0"),
        (device.type == "cuda", f"GPUs, but device is {device}"),
    ):
        if not good:
            return need
    return None


def _set_up(rendezvous: Rendezvous, shape: Shape, device: torch.device, timeout: float) -> PeerContext:
    infos = [RankInfo(*info) for info in rendezvous.gather(_rank_info(device))]
    if reason := obstacle(infos):
        raise Unusable(reason)
    # Every rank launches the same grid, and those of ranks on one GPU must fit on it together.
    ranks_per_gpu = max(Counter(info.gpu for info in infos).values())
    multiprocessors = max(1, min(info.multiprocessors for info in infos) // ranks_per_gpu)
    size, rank = shape.buffer_bytes(multiprocessors), rendezvous.group.rank()

    with _on_every_rank(rendezvous, f"could not allocate {size} bytes"):
        buffer = _allocate(size, device)
    with _on_every_rank(rendezvous, "could not map its peers' buffers"):
        addresses, mapping = _map(buffer, rendezvous)
    open_context = partial(
        PeerContext,
        shape,
        rank,
        device,
        addresses,
        (mapping, buffer),
        multiprocessors=multiprocessors,
        shares_gpu=ranks_per_gpu > 1,
    )
    with (
        _on_every_rank(rendezvous, "failed a trial all-reduce"),
        closing(open_context(timeout=trial.SECONDS)) as context,
    ):
        trial.run(context, shape, rank, device)
    return open_context(timeout=timeout)


@contextmanager
def _on_every_rank(rendezvous: Rendezvous, failed_to: str) -> Iterator[None]:
    """Ends in a barrier, after which every rank raises `Unusable` if the block failed on any."""
    failure = None
    try:
        yield
    except RuntimeError as error:
        failure = str(error).partition("\n")[0]
    # A rank that failed at once gets here a whole time-out before those that waited for it.
    for rank, theirs in enumerate(rendezvous.gather(failure, timeouts=2)):
        if theirs is not None:
            raise Unusable(f"rank {rank} {failed_to}: {theirs}")


def _allocate(size: int, device: torch.device) -> Tensor:
    # Not at the top: it is slow to import, and defines ops of its own.
    from torch.distributed._symmetric_memory import _SymmetricMemory

    with torch.cuda.device(device):
        # Not `symmetric_memory.empty`, whose pool would keep the buffer after the context is closed.
        buffer = _SymmetricMemory.empty_strided_p2p((size,), (1,), torch.uint8, device).fill_(SENTINEL)
        torch.cuda.synchronize()
    return buffer


def _map(buffer: Tensor, rendezvous: Rendezvous) -> tuple[list[int], object]:
    """The address of each rank's buffer, and what keeps them mapped."""
    from torch.distributed import _symmetric_memory

    global _mappings_made
    _mappings_made += 1
    with torch.cuda.device(buffer.device), rendezvous.deadline():
        mapping = _symmetric_memory.rendezvous(buffer, rendezvous.group)
    return mapping.buffer_ptrs, mapping


def obstacle(infos: list[RankInfo]) -> str | None:
    """What keeps the ranks from mapping each other's memory, if anything does."""
    for (i, a), (j, b) in permutations(enumerate(infos), 2):
        if a.host != b.host:
            return f"ranks {i} and {j} are on different machines"
        if b.gpu not in a.reachable:
            return f"rank {i} does not see the GPU of rank {j}, or has no peer access to it"
        # Symmetric memory refuses two ranks with one device index, unless it is told to allow them.
        if a.device_index == b.device_index and not all(info.may_overlap for info in infos):
            return f"ranks {i} and {j} both use cuda:{a.device_index}"
    # It also names its store keys by a count that is kept per process, not per group.
    if len(made := {info.mappings_made for info in infos}) > 1:
        return (
            f"the ranks have made different numbers of communicators ({min(made)} to {max(made)}), after "
            "which torch cannot map their memory; create those of larger groups first"
        )
    return None


def _rank_info(device: torch.device) -> RankInfo:
    gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    own = device.index
    reachable = [i for i in range(len(gpus)) if i == own or torch.cuda.can_device_access_peer(own, i)]
    return RankInfo(
        host=socket.gethostname(),
        gpu=str(gpus[own].uuid),
        device_index=own,
        reachable=[str(gpus[i].uuid) for i in reachable],
        multiprocessors=gpus[own].multi_processor_count,
        may_overlap=os.environ.get("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES") == "1",
        mappings_made=_mappings_made,
    )
