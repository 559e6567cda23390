"""Times torch_fi_ops beside every peer that can be loaded, after checking each result.

The speed-up is the best peer's time over ours. The limit is the least time an H100 could take.

Peers are optional. FlashInfer's come from the `flashinfer` package, which compiles a kernel on first
use. vLLM's are prebuilt libraries, found in an installed `vllm` or anywhere under --peer-dir:

    pip install flashinfer-python==0.7.8
    pip install --no-deps --target /tmp/peers vllm==0.35.0
    python -m benchmarks decode --peer-dir /tmp/peers
"""

import argparse
import fnmatch
import importlib
import os
import sys
from pathlib import Path

import torch

from benchmarks import peers, report, timing
from benchmarks.case import CPU_WORKLOADS, WORKLOADS, Case, Spec, load_specs
from benchmarks.harness import OURS, Result, run_case


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("patterns", nargs="*", help="run the cases whose name contains one of these; * and ? are wildcards")
    add("--peers", type=lambda names: names.split(","), help="column names, as in fa3,xqa, or none")
    add("--peer-dir", help=f"a folder that holds vLLM's libraries (default: ${peers.FOLDER_VARIABLE})")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu: small cases, against the references")
    add("--isolated", action="store_true", help="put a tiny kernel between launches, so that none overlap")
    add("--workloads", type=Path, metavar="FILE", help="cases to use, in the form of workloads.json")
    add("--json", type=Path, metavar="PATH", help="also write the results here")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --device cpu times the CPU kernels")
    if args.device == "cpu" and args.isolated:
        parser.error("--isolated applies to a GPU only")
    return args


def family_of(spec: Spec) -> str:
    return spec["name"].partition("/")[0]


def case_type(family: str) -> type[Case] | None:
    """The cases `decode/...` are run by the class `Decode` in `decode.py`, and so on."""
    if not Path(__file__).with_name(f"{family}.py").exists():
        return None
    return getattr(importlib.import_module(f"benchmarks.{family}"), family.title().replace("_", ""))


def select(specs: list[Spec], patterns: list[str]) -> list[tuple[type[Case], Spec]]:
    matching = [s for s in specs if any(fnmatch.fnmatchcase(s["name"], f"*{p}*") for p in patterns or [""])]
    if missing := sorted({family_of(spec) for spec in matching if not case_type(family_of(spec))}):
        print(f"no benchmark for: {', '.join(missing)}")
    return [(build, spec) for spec in matching if (build := case_type(family_of(spec)))]


def main() -> None:
    args = parse_arguments()
    if args.peer_dir:
        os.environ[peers.FOLDER_VARIABLE] = args.peer_dir
    device = torch.device(args.device)
    specs = load_specs(args.workloads or (WORKLOADS if device.type == "cuda" else CPU_WORKLOADS))
    selected = select(specs, args.patterns)
    if not selected:
        sys.exit("no case to run")
    setup = report.describe_machine(device)
    if args.isolated:
        setup["spacer_us_included"] = round(timing.spacer_time(), 2)
    print(", ".join(f"{key}: {value}" for key, value in setup.items()))

    families: dict[str, list[Result]] = {}
    for family in dict.fromkeys(family_of(spec) for _, spec in selected):
        results = families[family] = []
        for build, spec in selected:
            if family_of(spec) != family:
                continue
            results.append(run_case(build(spec, device), chosen=args.peers, isolated=args.isolated))
            if len(results) == 1:
                report.print_header(results[0])
            report.print_row(results[-1])
            # Written after each case, because a fault on the GPU takes the whole process with it.
            if args.json:
                report.write_json(args.json, setup | {"peer_versions": peers.versions}, families)
            torch.cuda.empty_cache()
        report.print_footer(results)
    if any(OURS in result.errors for results in families.values() for result in results):
        sys.exit("one of our ops failed")


if __name__ == "__main__":
    main()
