"""Turns a job's outcome into a row of the JSON file, and prints it."""

import math
import statistics
from typing import Any

from benchmarks.model.jobs import PAIRS, Job, Outcome

# Between the two sides' logits, relative to their norm. Unrelated logits are about 1.4 apart.
TOLERANCE = 0.2


def summarize(job: Job, outcome: Outcome) -> dict[str, Any]:
    """There is a speed-up only if the sides agree. It is the quartiles of the rounds' ratios."""
    ms = {name: statistics.median(times) for name, times in outcome.ms.items()}
    errors, apart, speedup = dict(outcome.errors), outcome.logit_difference, None
    if apart is not None and apart <= TOLERANCE:
        rounds = zip(*(outcome.ms[name] for name in PAIRS[job.pair]), strict=True)
        ratios = [peer / ours for ours, peer in rounds]
        speedup = statistics.quantiles(ratios, n=4, method="inclusive")
    elif apart is not None:
        errors["both"] = f"their logits differ by {apart:.3g} of their norm, over {TOLERANCE}"
    return {
        "name": job.name,
        "ms": ms,
        "tokens_per_s": {name: 1e3 * len(job.row.lengths) / ms[name] for name in ms if job.row.decodes},
        "speedup_quartiles": speedup,
        "rounds": max(map(len, outcome.ms.values()), default=0),
        "logit_difference": apart if apart != math.inf else None,
        "late_graphs": outcome.late_graphs,
        "errors": errors,
    }


def print_row(row: dict[str, Any]) -> None:
    cells = []
    for name, ms in row["ms"].items():
        rate = f"{row['tokens_per_s'][name]:7.1f} tokens/s" if row["tokens_per_s"] else ""
        cells.append(f"{name:>8} {ms:8.3f} ms {rate:16}")
    if row["speedup_quartiles"]:
        low, median, high = row["speedup_quartiles"]
        cells.append(f" {median:.3f}x ({low:.3f} to {high:.3f}), logits {row['logit_difference']:.1%} apart")
    lines = [f"{row['name']:33} {' '.join(cells)}"]
    lines += [f"    {name} failed: {error[:300]}" for name, error in row["errors"].items()]
    print("\n".join(lines), flush=True)


def print_profiles(profiles: dict[str, dict[str, float]]) -> None:
    for name, kernels in profiles.items():
        for kernel, us in kernels.items():
            print(f"    {name:>8} {us:10.1f} us  {kernel[:100]}", flush=True)
