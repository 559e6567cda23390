"""Times whole models with random bf16 weights: decode tokens per second, and time to the first token.

    example        the loop in examples/ on our ops, against FA3 and torch.compile's norms
    transformers   a patched model with a static cache, against the same on SDPA; both are compiled

Every figure has a process of its own. All of them compile at once, on a model of two layers, and then take
turns to build the whole model and time it on an idle GPU. Llama-3-8B needs 80 GB there, and is quickest
with 16 cores. FA3 is found as for `python -m benchmarks`; on the CPU, our eager reference takes its place.

    python -m benchmarks.model --peer-dir /tmp/peers --json model.json
    python -m benchmarks.model example/decode-1 --profile
    python -m benchmarks.model --preset tiny --device cpu
"""

import argparse
import json
import math
import os
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.model.jobs import PAIRS, ROWS, Job, Outcome, Row
from benchmarks.model.worker import Worker

# Between the two sides' logits, relative to their norm. Unrelated logits are about 1.4 apart.
TOLERANCE = 0.2


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.model",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("patterns", nargs="*", help="run the rows whose name contains one of these")
    add("--preset", choices=list(ROWS), default="Llama-3-8B", help="the model's shape (default: Llama-3-8B)")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--peer-dir", help="a folder that holds vLLM's libraries (default: $FI_PEER_DIR)")
    add("--backend", default="inductor", help="torch.compile's (default: inductor)")
    add("--compile-timeout", type=float, default=900, metavar="S", help="drop whoever is not ready by then")
    add("--profile", action="store_true", help="also list the kernels that take longest in a step")
    add("--json", type=Path, metavar="PATH", help="also write the results here")
    args = parser.parse_args()
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")
    return args


def difference(ours: Outcome, peer: Outcome) -> float:
    """The largest relative distance between a request's logits on the two sides."""
    distances = [
        math.dist(a, b) / (math.hypot(*b) or 1) for a, b in zip(ours.logits, peer.logits, strict=True)
    ]
    return max(distances) if all(map(math.isfinite, distances)) else math.inf


def summarize(pair: str, row: Row, ours: Outcome, peer: Outcome) -> dict[str, Any]:
    sides = dict(zip(PAIRS[pair], (ours, peer), strict=True))
    times = {name: side.ms for name, side in sides.items() if side.ms is not None}
    errors = {name: side.error for name, side in sides.items() if side.error}
    apart = speedup = None
    if ours.ms and peer.ms:
        apart = difference(ours, peer)
        if apart <= TOLERANCE:
            speedup = peer.ms / ours.ms
        else:
            errors["both"] = f"their logits differ by {apart:.3g} of their norm, over {TOLERANCE}"
    return {
        "name": f"{pair}/{row.name}",
        "ms": times,
        "tokens_per_s": {name: 1e3 * len(row.lengths) / ms for name, ms in times.items() if row.decodes},
        "speedup": speedup,
        "logit_difference": apart if apart != math.inf else None,
        "errors": errors,
        "late_graphs": ours.late_graphs + peer.late_graphs,
        "profiles": {name: side.profile for name, side in sides.items() if side.profile},
    }


def print_row(result: dict[str, Any]) -> None:
    cells = []
    for name, ms in result["ms"].items():
        rate = f"{result['tokens_per_s'][name]:7.1f} tokens/s" if result["tokens_per_s"] else ""
        cells.append(f"{name:>8} {ms:8.2f} ms {rate:16}")
    if result["speedup"]:
        cells.append(f"{result['speedup']:5.2f}x   logits {result['logit_difference']:.1%} apart")
    lines = [f"{result['name']:33} {' '.join(cells)}"]
    lines += [f"    {name} failed: {error[:300]}" for name, error in result["errors"].items()]
    for name, kernels in result["profiles"].items():
        lines += [f"    {name:>8} {us:10.1f} us  {kernel[:100]}" for kernel, us in kernels.items()]
    print("\n".join(lines), flush=True)


def main() -> None:
    args, start = parse_arguments(), time.monotonic()
    if args.peer_dir:
        os.environ["FI_PEER_DIR"] = args.peer_dir
    rows = {f"{pair}/{row.name}": (pair, row) for row in ROWS[args.preset] for pair in row.pairs}
    chosen = [rows[name] for name in rows if any(pattern in name for pattern in args.patterns or [""])]
    if not chosen:
        sys.exit(f"no row to run; there are {', '.join(rows)}")
    workers = [
        [
            Worker(Job(args.preset, row, pair, name, args.device, args.backend, args.profile))
            for name in PAIRS[pair]
        ]
        for pair, row in chosen
    ]
    for sides in workers:
        for worker in sides:
            worker.await_rehearsal(start + args.compile_timeout)
    print(f"{args.preset} on {args.device}, compiled in {time.monotonic() - start:.0f} s", flush=True)

    setup: dict[str, Any] = {"preset": args.preset, "backend": args.backend}
    results, failed = [], False
    for (pair, row), sides in zip(chosen, workers, strict=True):
        ours, peer = (worker.take_turn() for worker in sides)
        setup |= ours.machine | peer.machine
        results.append(summarize(pair, row, ours, peer))
        failed |= bool(ours.error) or "both" in results[-1]["errors"]
        print_row(results[-1])
        if args.json:  # After each row, in case the run is cut short.
            args.json.write_text(json.dumps({"setup": setup, "rows": results}, indent=1) + "\n")
    print(", ".join(f"{key}: {value}" for key, value in setup.items()))
    if failed:
        sys.exit("our side failed, or disagreed with its peer")


if __name__ == "__main__":
    main()
