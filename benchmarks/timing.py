"""Clocks. Each takes one launch per input set and returns microseconds per launch."""

import itertools
import math
import statistics
import time
from collections.abc import Sequence

import torch

from benchmarks.case import Launch
from torch_fi_ops.tuning.clock import capture

MIN_LAUNCHES = 20
REPLAYS = 9
MIN_PAUSE_S = 0.002
HEAD_START_CYCLES = 400_000
HOST_CALLS = 40
HOST_ROUNDS = 5
CPU_BUDGET_S = 0.3


def graph_time(launches: Sequence[Launch], *, isolated: bool = False) -> float:
    """The median over replays of one CUDA graph that rotates through the launches.

    With `isolated`, a one-element kernel without programmatic dependent launch follows each launch, so
    that none overlaps the next. Its time is included; `spacer_time` measures it alone.
    """
    steps = list(launches) * math.ceil(MIN_LAUNCHES / len(launches))
    count = len(steps)
    if isolated:
        spacer = _spacer()
        steps = [step for launch in steps for step in (launch, spacer)]
    torch.cuda.synchronize()
    graph = capture(steps)
    graph.replay()
    torch.cuda.synchronize()
    return statistics.median(_replay_us(graph) for _ in range(REPLAYS)) / count


def spacer_time() -> float:
    return graph_time([_spacer()])


def host_time(launch: Launch) -> float:
    """How long an eager call holds the host. Rounds are too short to fill the GPU's launch queue."""
    rounds = []
    for _ in range(HOST_ROUNDS):
        start = time.perf_counter()
        for _ in range(HOST_CALLS):
            launch()
        rounds.append(time.perf_counter() - start)
        torch.cuda.synchronize()
    return statistics.median(rounds) / HOST_CALLS * 1e6


def cpu_time(launches: Sequence[Launch]) -> float:
    rotation = itertools.cycle(launches)
    samples: list[float] = []
    deadline = time.perf_counter() + CPU_BUDGET_S
    while len(samples) < REPLAYS or time.perf_counter() < deadline:
        launch = next(rotation)
        start = time.perf_counter()
        launch()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1e6


def _spacer() -> Launch:
    return torch.ones(1, device="cuda").neg_


def _replay_us(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    # The GPU spins while the host submits the graph, which keeps the submission out of the figure.
    torch.cuda._sleep(HEAD_START_CYCLES)
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    milliseconds = start.elapsed_time(end)
    # Resting as long as it worked keeps the GPU from throttling for whoever is timed next.
    time.sleep(max(MIN_PAUSE_S, milliseconds / 1e3))
    return milliseconds * 1e3
