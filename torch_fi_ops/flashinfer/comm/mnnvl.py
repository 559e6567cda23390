"""The `comm_backend` through which callers name a process group."""

from typing import Any

from torch.distributed import ProcessGroup

__all__ = ["TorchDistBackend"]


class TorchDistBackend:
    """Stands for `group`, or for all ranks."""

    def __init__(self, group: ProcessGroup | None = None) -> None:
        self._group = group


def group_of(op: str, comm_backend: Any, group: ProcessGroup | None) -> ProcessGroup | None:
    """FlashInfer's own `TorchDistBackend` keeps its group under the same name, and so works too."""
    if comm_backend is None:
        return group
    if not hasattr(comm_backend, "_group"):
        raise NotImplementedError(
            f"{op}: comm_backend is a {type(comm_backend).__name__}, but must be a TorchDistBackend"
        )
    return group if comm_backend._group is None else comm_backend._group
