"""Chooses the kind of build from the machine and the environment, and writes its ninja file."""

import os
import re
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

from .targets import HOPPER, Target, describe, local_gpus, parse, portable_on_hopper, say
from .toolchain import Toolkit, cxx, describe_toolkit, find_nvcc

SOURCES = Path(__file__).resolve().parents[1] / "csrc"
# Kernels that Hopper has a replacement for in every case.
NOT_FOR_HOPPER = SOURCES / "attention/sm80/prefill"
COMMON_FLAGS = ["-std=c++20", "-O3", f"-I{SOURCES}"]
CXX_FLAGS = [
    *("-fPIC", "-fvisibility=hidden", "-Wall", "-Wno-psabi", "-fopenmp-simd", "-fno-math-errno"),
    "-DTORCH_TARGET_VERSION=0x020a000000000000",  # The stable ABI of torch 2.10.
]
NVCC_FLAGS = [
    "--expt-relaxed-constexpr",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
    "--compress-mode=size",
]


class Plan(NamedTuple):
    folder: str  # Under build/. Each kind has its own, so that going back to one compiles nothing.
    toolkit: Toolkit | None
    targets: list[Target]
    for_racecheck: bool = False


def choose(*, for_this_machine: bool) -> Plan:
    """Says what it chose, and why.

    Args:
        for_this_machine: The build stays in the checkout. An installed one may be part of an image or a wheel
            for other machines, and pip hides these messages, so the lack of a GPU takes nothing from it.
    """
    if os.environ.get("FI_CPU_ONLY") == "1":
        return _cpu_only("FI_CPU_ONLY is set")
    portable = os.environ.get("FI_PORTABLE")
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if (nvcc := find_nvcc()) is None:
        # Any other list may have been set for torch's extensions in general, as many images do.
        if portable or wanted == "all":
            asked = "FI_PORTABLE" if portable else "TORCH_CUDA_ARCH_LIST=all"
            sys.exit(f"torch_fi_ops: {asked} needs nvcc; put it on PATH or set CUDA_HOME")
        return _cpu_only("there is no nvcc. For GPU kernels, put it on PATH or set CUDA_HOME")
    if portable or wanted:
        reason = f"as {'FI_PORTABLE' if portable else 'TORCH_CUDA_ARCH_LIST'} asks"
    elif wanted := " ".join(local_gpus()):
        reason = "for this machine's GPUs. For others, set TORCH_CUDA_ARCH_LIST"
    elif for_this_machine:
        return _cpu_only(
            "this machine has no GPU of 8.0 or newer. For GPU kernels, set TORCH_CUDA_ARCH_LIST=all"
        )
    else:
        wanted = "all"
        reason = (
            "since this machine has no GPU to go by. To save time, set TORCH_CUDA_ARCH_LIST or FI_CPU_ONLY=1"
        )

    toolkit = describe_toolkit(nvcc)
    targets = [portable_on_hopper(portable)] if portable else parse(wanted, toolkit.architectures)
    say(f"building {describe(targets)} with CUDA {toolkit.version}, {reason}.")
    for_racecheck = os.environ.get("FI_FOR_RACECHECK") == "1"
    folder = f"portable-{portable.replace('.', '')}" if portable else "cuda"
    return Plan("racecheck" if for_racecheck else folder, toolkit, targets, for_racecheck)


def _cpu_only(reason: str) -> Plan:
    say(f"building CPU kernels only, because {reason}.")
    return Plan("cpu", None, [])


def ninja_file(plan: Plan, torch: Path) -> str:
    compilers = {"cpp": [*cxx(), *COMMON_FLAGS, *CXX_FLAGS, "-isystem", str(torch / "include")]}
    libraries = [f"-L{torch / 'lib'}", "-ltorch_cpu", "-ldl"]
    if plan.toolkit:
        macros = {
            "FI_WITH_HOPPER": HOPPER in plan.targets,
            "FI_WITH_PORTABLE": plan.targets != [HOPPER],
            "FI_FOR_RACECHECK": plan.for_racecheck,
        }
        compilers["cpp"].append("-DFI_WITH_CUDA")
        compilers["cu"] = [*plan.toolkit.nvcc, *COMMON_FLAGS, *NVCC_FLAGS]
        compilers["cu"] += [f"-D{name}" for name, defined in macros.items() if defined]
        libraries += [f"-L{folder}" for folder in plan.toolkit.library_folders]
        libraries += ["-lcudart_static", "-lrt", "-lpthread"]

    lines, objects = [], []
    for suffix, command in compilers.items():
        lines += [f"rule {suffix}", f"  command = {shlex.join(command)} $flags -MD -MF $out.d -c $in -o $out"]
        lines += ["  depfile = $out.d", "  deps = gcc", "  description = $out"]
        for source in sorted(SOURCES.rglob(f"*.{suffix}")):
            targets = _targets_of(source, plan.targets)
            if suffix == "cu" and not targets:
                continue
            objects.append(f"{source.relative_to(SOURCES)}.o")
            lines.append(f"build {objects[-1]}: {suffix} {_escape(source)}")
            if suffix == "cu":
                lines.append(f"  flags = {' '.join(target.flag for target in targets)}{_spill_flags(source)}")
            elif source.name == "build_info.cpp":
                lines.append(f"  flags = '-DFI_ARCHITECTURES=\"{describe(plan.targets)}\"'")
    link = f"{shlex.join(cxx())} -shared -s -Wl,--exclude-libs,ALL $in {shlex.join(libraries)} -o $out"
    lines += ["rule link", f"  command = {link}", "  description = $out"]
    return "\n".join([*lines, f"build _kernels.so: link {' '.join(objects)}", ""])


def _targets_of(source: Path, targets: list[Target]) -> list[Target]:
    if "sm90" in source.relative_to(SOURCES).parts:
        return [target for target in targets if target == HOPPER]
    if source.is_relative_to(NOT_FOR_HOPPER):
        return [target for target in targets if target != HOPPER]
    return targets


def _spill_flags(source: Path) -> str:
    """ptxas cannot silence one kernel, so a comment at the kernel does it for the kernel's folder."""
    accepted = any("// Accepted spills:" in path.read_text() for path in source.parent.glob("*.cu*"))
    return "" if accepted else " -Xptxas=--warn-on-spills"


def _escape(path: Path) -> str:
    return re.sub(r"([$ :])", r"$\1", str(path))
