"""A job's two parts: the rehearsal, which compiles, and the timed turn."""

import gc
import importlib
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch._dynamo.utils import counters
from torch.profiler import ProfilerActivity, profile

from benchmarks import peers, report
from benchmarks.model.jobs import MAX_STEPS, Job, Outcome

MODULES = {"example": "benchmarks.model.example", "transformers": "benchmarks.model.hugging_face"}
MIN_SAMPLES, MAX_SAMPLES = 3, MAX_STEPS - 2
BUDGET_S = 0.4
COMPARED_LOGITS = 512
PROFILED_KERNELS = 16


def _build(job: Job, rehearsal: bool) -> Callable[[], Tensor]:
    return importlib.import_module(MODULES[job.pair]).build(job, rehearsal)


@torch.no_grad()
def rehearse(job: Job) -> None:
    """Takes a step on a model of two layers, and gives its memory back."""
    if job.backend != "inductor":
        torch.compiler.set_stance(force_backend=job.backend)
    _build(job, rehearsal=True)()
    gc.collect()
    torch.cuda.empty_cache()
    # Capturing a graph may collect garbage, which is slow with all of torch and transformers to go through.
    gc.freeze()


@torch.no_grad()
def measure(job: Job) -> Outcome:
    graphs = counters["stats"]["unique_graphs"]
    step = _build(job, rehearsal=False)
    logits = step()[:, :COMPARED_LOGITS].tolist()
    seconds: list[float] = []
    while len(seconds) < MIN_SAMPLES or (len(seconds) < MAX_SAMPLES and sum(seconds) < BUDGET_S):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return Outcome(
        ms=1e3 * statistics.median(seconds),
        logits=logits,
        late_graphs=counters["stats"]["unique_graphs"] - graphs,
        profile=_profile(step, job.device == "cuda") if job.profile else {},
        machine=report.describe_machine(torch.device(job.device)) | peers.versions,
    )


def _profile(step: Callable[[], Tensor], on_gpu: bool) -> dict[str, float]:
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as trace:
        step()
    times = {
        f"{event.count} x {event.key}": event.self_device_time_total if on_gpu else event.self_cpu_time_total
        for event in trace.key_averages()
    }
    return dict(sorted(times.items(), key=lambda item: -item[1])[:PROFILED_KERNELS])
