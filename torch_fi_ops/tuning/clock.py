"""Times launches under graph replay, which leaves the host out of the figure."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch


def capture(steps: Iterable[Callable[[], Any]]) -> torch.cuda.CUDAGraph:
    # `torch.cuda.graph` would also empty the allocator's cache, which takes longer than most measurements.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for step in steps:
                step()
        finally:
            graph.capture_end()
    return graph


class Replay:
    """A graph of `launches`, all with one tactic."""

    def __init__(self, launches: Sequence[Callable[..., Any]], tactic: int) -> None:
        self._graph = capture(partial(launch, tactic=tactic) for launch in launches)

    def time(self) -> float:
        """Milliseconds. An untimed replay goes first, to keep the GPU busy while the host submits."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._graph.replay()
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)
