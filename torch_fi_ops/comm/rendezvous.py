"""How the ranks of a group exchange and compare their settings while they set up."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

# Ranks start far less evenly than they run, so a short time-out does not apply to the set-up.
LEAST_SECONDS = 30.0


class Rendezvous:
    """Uses the group's store, which serves every backend, involves no outsider and can time out."""

    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self.group = group
        self._store = dist.PrefixStore("torch_fi_ops", group.get_group_store())
        self._seconds = max(timeout, LEAST_SECONDS)

    def gather(self, value: Any, timeouts: int = 1) -> list[Any]:
        """Returns each rank's `value`, which JSON must be able to hold. It waits for that many time-outs."""
        seconds = timeouts * self._seconds
        step = self._store.add(f"steps/{self.group.rank()}", 1)
        keys = [f"{step}/{rank}" for rank in range(self.group.size())]
        self._store.set(keys[self.group.rank()], json.dumps(value))
        try:
            self._store.wait(keys, timedelta(seconds=seconds))
        except RuntimeError as error:
            if absent := [rank for rank, key in enumerate(keys) if not self._store.check([key])]:
                raise RuntimeError(
                    f"Communicator: ranks {absent} did not join the set-up within {seconds:g} s"
                ) from error
        return [json.loads(self._store.get(key)) for key in keys]

    def agree(self, settings: dict[str, str]) -> None:
        """Raises the same ValueError on every rank if their settings differ."""
        everyone = self.gather(settings)
        for name, first in everyone[0].items():
            for rank, theirs in enumerate(everyone):
                if theirs[name] != first:
                    raise ValueError(
                        f"Communicator: {name} is {first} on rank 0 and {theirs[name]} on rank {rank}, "
                        "but must be the same on every rank"
                    )

    @contextmanager
    def deadline(self) -> Iterator[None]:
        """Gives torch's own waits on the group's store the same time-out."""
        store: Any = self.group.get_group_store()  # Its stub lacks `timeout`.
        usual = store.timeout
        store.set_timeout(timedelta(seconds=self._seconds))
        try:
            yield
        finally:
            store.set_timeout(usual)
