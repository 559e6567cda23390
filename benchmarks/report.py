"""The table and the JSON file."""

import dataclasses
import json
import platform
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.case import Spec
from benchmarks.harness import OURS, Result

NAME_WIDTH = 48
COLUMN_WIDTH = 11
ERROR_WIDTH = 300
CASES_NAMED = 4
WORST_LISTED = 20


def describe_machine(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        return {
            "device": torch.cuda.get_device_name(),
            "torch": torch.__version__,
            "cuda": torch.version.cuda,
        }
    return {
        "device": f"{platform.machine()} CPU",
        "torch": torch.__version__,
        "threads": torch.get_num_threads(),
    }


def print_header(first: Result) -> None:
    print()
    _print_line("microseconds", [*first.columns, "speed-up", "of limit"], first.columns)


def print_row(result: Result) -> None:
    times = [_cell(result.us.get(name), "{:.2f}") for name in result.columns]
    ratios = [_cell(result.speedup, "{:.2f}x"), _cell(result.share_of_limit, "{:.0%}")]
    _print_line(result.name, times + ratios, result.columns)


def print_footer(family: Sequence[Result]) -> None:
    summary, columns = summarize(family), family[0].columns
    for label, key in (("geometric mean", "geometric_mean"), ("minimum", "minimum")):
        ratios = [
            _cell(summary["speedup"].get(key), "{:.2f}x"),
            _cell(summary["share_of_limit"].get(key), "{:.0%}"),
        ]
        _print_line(label, [""] * len(columns) + ratios, columns)
    relative = summary["time_over_ours"]
    _print_line(
        "time over ours, geometric mean", [_cell(relative.get(c), "{:.2f}x") for c in columns], columns
    )
    if summary["host_us"]:
        _print_line(
            "host time of an eager call",
            [_cell(summary["host_us"].get(c), "{:.1f}") for c in columns],
            columns,
        )
    failures: dict[tuple[str, str], list[str]] = {}
    for result in family:
        for name, error in result.errors.items():
            failures.setdefault((name, " ".join(error.split())[:ERROR_WIDTH]), []).append(result.name)
    for (name, error), cases in failures.items():
        where = ", ".join(cases[:CASES_NAMED])
        if len(cases) > CASES_NAMED:
            where += f" and {len(cases) - CASES_NAMED} more"
        print(f"skipped {name} in {'every case' if len(cases) == len(family) else where}: {error}")


def worst_workloads(results: Iterable[Result], specs: Iterable[Spec]) -> str:
    """The cases with the lowest speed-ups, as a file for `--workloads`. A failure of ours counts as 0."""
    by_name = {spec["name"]: spec for spec in specs}
    ratios = [(r.speedup if OURS in r.us else 0.0, r.name) for r in results]
    worst = sorted((ratio, name) for ratio, name in ratios if ratio is not None)[:WORST_LISTED]
    lines = [json.dumps(by_name[name] | {"speedup": round(ratio, 3)}) for ratio, name in worst]
    return "[\n" + ",\n".join(f"  {line}" for line in lines) + "\n]\n"


def summarize(family: Sequence[Result]) -> dict[str, Any]:
    host = {name: [r.host_us[name] for r in family if name in r.host_us] for name in family[0].columns}
    relative = {
        name: [r.us[name] / r.us[OURS] for r in family if name in r.us and OURS in r.us]
        for name in family[0].columns
    }
    return {
        "time_over_ours": {name: statistics.geometric_mean(each) for name, each in relative.items() if each},
        "speedup": _spread([result.speedup for result in family]),
        "share_of_limit": _spread([result.share_of_limit for result in family]),
        "host_us": {name: statistics.median(times) for name, times in host.items() if times},
    }


def write_json(path: Path, setup: Mapping[str, Any], families: Mapping[str, Sequence[Result]]) -> None:
    cases = [
        dataclasses.asdict(r)
        | {"best_peer": r.best_peer, "speedup": r.speedup, "share_of_limit": r.share_of_limit}
        for family in families.values()
        for r in family
    ]
    summaries = {name: summarize(family) for name, family in families.items()}
    path.write_text(json.dumps({**setup, "families": summaries, "cases": cases}, indent=1) + "\n")


def _spread(ratios: Sequence[float | None]) -> dict[str, float]:
    known = [ratio for ratio in ratios if ratio is not None]
    if not known:
        return {}
    return {"geometric_mean": statistics.geometric_mean(known), "minimum": min(known), "cases": len(known)}


def _cell(value: float | None, pattern: str) -> str:
    return "-" if value is None else pattern.format(value)


def _print_line(label: str, cells: Sequence[str], columns: Sequence[str]) -> None:
    width = max(COLUMN_WIDTH, *(len(name) + 1 for name in columns))
    print(label.ljust(NAME_WIDTH) + "".join(cell.rjust(width) for cell in cells), flush=True)
