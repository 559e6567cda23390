"""Finds the fastest tactic for an attention call."""

import math
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from . import store
from .clock import Clock, Replay, pairs_for
from .trials import Problem

TACTICS = 40
# Every tactic is timed once, and the best few again, in turns, so that a drifting clock favours none.
_FINALISTS, _FINAL_ROUNDS = 4, 7
# A smaller gain than this is noise.
_LEAST_GAIN = 1.01


def autotune(
    op: Callable[..., Any],
    *args: Any,
    batch_size: int | None = None,
    file: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **kwargs: Any,
) -> int:
    """Times every tactic of an attention call as it runs in a layer, and returns the fastest.

    Trials run on tensors of the tuner's own, with the call's shapes and lengths. The caller's inputs are
    only read, and its workspace, `out` and `lse` are not used at all. The CPU has one way to run a
    call, so the result there is 0.

    Args:
        op: `paged_decode`, `paged_prefill`, `ragged_prefill`, `mla_decode` or `sparse_mla`, from this
            package or from `torch.ops.fi`.
        *args: The op's arguments.
        batch_size: Tunes for this many requests, by repeating the given ones or leaving out the last.
        file: A JSON file of results. A call that it knows is not timed, and any other is added to it.
            If it cannot be read or written, a warning names it, and the tactic is still returned.
        progress: Whether to draw a progress bar on stderr.
        **kwargs: The op's keywords.

    Returns:
        The value to pass to the op as `tactic`.
    """
    problem = Problem(op, args, kwargs, batch_size)
    if problem.device.type != "cuda" or not any(problem.q_lens):
        return 0
    gpu = torch.cuda.get_device_name(problem.device)
    path = None if file is None else store.locate(file)
    if path is not None and (known := store.load(path, gpu, TACTICS).get(problem.key)) is not None:
        return known
    with torch.cuda.device(problem.device):
        launches = problem.trials(torch.cuda.get_device_properties(problem.device).L2_cache_size)
        tactic = _fastest(problem.name, launches, progress)
    if path is not None:
        store.add(path, gpu, problem.key, tactic)
    return tactic


def _fastest(name: str, launches: Sequence[Callable[..., Any]], progress: bool) -> int:
    clock = Clock()

    def replay(tactic: int, pairs: int) -> Replay:
        return clock.in_layer([partial(launch, tactic=tactic) for launch in launches], pairs)

    pairs = pairs_for(*clock.time([replay(0, pairs_for(math.inf))], rounds=1))
    replays: list[Replay] = []
    first: list[float] = []
    for tactic in range(TACTICS):
        replays.append(replay(tactic, pairs))
        first += clock.time(replays[-1:], rounds=1)
        if progress:
            bar = f"\r{name} [{'#' * len(first):{TACTICS}}] {len(first)}/{TACTICS}"
            print(bar, end="\n" if len(first) == TACTICS else "", file=sys.stderr, flush=True)
    finalists = sorted({0, *sorted(range(TACTICS), key=first.__getitem__)[:_FINALISTS]})
    final = clock.time([replays[tactic] for tactic in finalists], _FINAL_ROUNDS)
    times = dict(zip(finalists, final, strict=True))
    times[0] /= _LEAST_GAIN
    return min(times, key=times.__getitem__)
