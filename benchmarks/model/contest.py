"""A job's stages: the rehearsal, which compiles, the timing, and the profile."""

import gc
import importlib
import math
import time
import traceback
from collections.abc import Callable

import torch
from torch import Tensor
from torch._dynamo.utils import counters
from torch.profiler import ProfilerActivity, profile

from benchmarks import peers, report
from benchmarks.model.jobs import MAX_STEPS, PAIRS, Job, Outcome

MODULES = {"example": "benchmarks.model.example", "transformers": "benchmarks.model.hugging_face"}
# Besides the timed rounds there are the checked step, a warm-up round and the profiled step.
MIN_ROUNDS, MAX_ROUNDS = 4, MAX_STEPS - 3
PROFILED_KERNELS = 16


class Contest:
    """Both sides of a job. They share a process and their weights, so that they can alternate."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.steps: dict[str, Callable[[], Tensor]] = {}
        self.errors: dict[str, str] = {}

    @torch.no_grad()
    def rehearse(self) -> None:
        """Takes a step on a model of two layers, and gives its memory back."""
        if self.job.backend != "inductor":
            torch.compiler.set_stance(force_backend=self.job.backend)
        self._start(rehearsal=True)
        self.steps.clear()
        gc.collect()
        torch.cuda.empty_cache()
        # A collection would take long with all of torch and transformers to go through.
        gc.freeze()

    @torch.no_grad()
    def measure(self) -> Outcome:
        graphs = counters["stats"]["unique_graphs"]
        logits = self._start(rehearsal=False)
        return Outcome(
            ms=alternate(self.steps, self.job.seconds),
            errors=self.errors,
            logit_difference=difference(*logits) if len(logits) == 2 else None,
            late_graphs=counters["stats"]["unique_graphs"] - graphs,
            machine=report.describe_machine(torch.device(self.job.device)) | peers.versions,
        )

    @torch.no_grad()
    def profile(self) -> dict[str, dict[str, float]]:
        """Microseconds by kernel in one step of each side, largest first."""
        return {name: _profile(step, self.job.device == "cuda") for name, step in self.steps.items()}

    def _start(self, rehearsal: bool) -> list[Tensor]:
        """Builds the sides that have not failed, and returns the logits of their first step."""
        build = importlib.import_module(MODULES[self.job.pair]).prepare(self.job, rehearsal)
        logits = []
        for name, is_ours in zip(PAIRS[self.job.pair], (True, False), strict=True):
            if name in self.errors:
                continue
            try:
                step = build(is_ours)
                logits.append(step().to(torch.float32, copy=True))
                self.steps[name] = step
            except Exception as error:  # A peer that is missing or broken must not cost the other figure.
                traceback.print_exc()
                self.errors[name] = f"{type(error).__name__}: {error}"
        return logits


def alternate(steps: dict[str, Callable[[], Tensor]], seconds: float) -> dict[str, list[float]]:
    """Times a step of each side in every round. Their order flips, so that drifting clocks favour neither."""
    for step in steps.values():
        step()
    ms: dict[str, list[float]] = {name: [] for name in steps}
    order, deadline = list(steps), time.perf_counter() + seconds
    for done in range(MAX_ROUNDS):
        if done >= MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for name in order:
            start = time.perf_counter()
            steps[name]()
            ms[name].append(1e3 * (time.perf_counter() - start))
        order.reverse()
    return ms


def difference(ours: Tensor, peer: Tensor) -> float:
    distances = (ours - peer).norm(dim=-1) / peer.norm(dim=-1)
    return distances.max().item() if distances.isfinite().all() else math.inf


def _profile(step: Callable[[], Tensor], on_gpu: bool) -> dict[str, float]:
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as trace:
        step()
    times = {
        f"{event.count} x {event.key}": event.self_device_time_total if on_gpu else event.self_cpu_time_total
        for event in trace.key_averages()
    }
    return dict(sorted(times.items(), key=lambda item: -item[1])[:PROFILED_KERNELS])
