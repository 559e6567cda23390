"""Finds torch's headers, nvcc and the host compiler."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

OLDEST_TORCH = 2, 11
OLDEST_CUDA = 12, 8  # The first with `--compress-mode`, sm_100 and sm_120.
USUAL_CUDA_HOME = "/usr/local/cuda"
TORCH_REQUIREMENT = f"torch>={OLDEST_TORCH[0]}.{OLDEST_TORCH[1]}"

_PRINT_TORCH = "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"


def find_torch() -> Path | None:
    """The folder of a supported torch. Any will do, since the library uses only the stable ABI.

    pip isolates a build through PYTHONPATH, so with `-E` its Python sees the environment that is being
    installed into. uv and `python -m build` run another Python, and leave the user's on PATH.
    """
    on_path = filter(None, (shutil.which("python3", path=folder) for folder in os.get_exec_path()))
    for python in [sys.executable], [sys.executable, "-E"], *([other, "-E"] for other in on_path):
        answer = subprocess.run([*python, "-c", _PRINT_TORCH], capture_output=True, text=True)
        if answer.returncode == 0:
            root = Path(answer.stdout.splitlines()[-1])
            if _torch_version(root) >= OLDEST_TORCH:
                return root
    return None


def _torch_version(root: Path) -> tuple[int, ...]:
    """That of the headers, which old releases and stripped installs lack."""
    header = root / "include/torch/headeronly/version.h"
    text = header.read_text() if header.exists() else ""
    return tuple(map(int, re.findall(r"^#define TORCH_VERSION_(?:MAJOR|MINOR) (\d+)", text, re.MULTILINE)))


def cxx() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def host_compiler_flags() -> list[str]:
    """Tells nvcc of the user's host compiler. The variables that are meant for nvcc come first."""
    for name in "CUDAHOSTCXX", "NVCC_CCBIN":
        if os.environ.get(name):
            return [f"-ccbin={os.environ[name]}"]
    for name, default in ("CXX", "c++"), ("CC", "cc"):
        # nvcc takes a bare program, which in `ccache g++-12 -m64` is the last word before the options.
        words = list(takewhile(lambda word: word[0] != "-", shlex.split(os.environ.get(name, ""))))
        if words and words[-1] != default:
            return [f"-ccbin={words[-1]}"]
    return []


def find_nvcc() -> str | None:
    """Looks where torch's own extensions do."""
    homes = [os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    folders = [*(f"{home}/bin" for home in homes), *os.get_exec_path(), f"{USUAL_CUDA_HOME}/bin"]
    return shutil.which("nvcc", path=os.pathsep.join(folders))


class Toolkit(NamedTuple):
    nvcc: list[str]
    version: str
    architectures: list[int]  # Those that it has machine code for, such as 80.
    library_folders: list[str]


def describe_toolkit(nvcc: str) -> Toolkit:
    """Asks nvcc itself, since the one on PATH may be a wrapper script."""
    version = re.findall(r"release (\d+\.\d+)", _output(nvcc, "--version"))[0]
    if tuple(map(int, version.split("."))) < OLDEST_CUDA:
        oldest = ".".join(map(str, OLDEST_CUDA))
        sys.exit(
            f"torch_fi_ops: {nvcc} is CUDA {version}, but the GPU kernels need {oldest} or newer. "
            "Set CUDA_HOME to such a toolkit, or FI_CPU_ONLY=1 to do without them."
        )
    command = [nvcc, *host_compiler_flags()]
    steps = _output(*command, "--dryrun", "-c", "x.cu")
    # NVIDIA's wheels have the runtime in TOP/lib, though LIBRARIES says otherwise. Debian's nvcc has no TOP.
    folders = [f"{top}/{lib}" for top in _settings(steps, "TOP") for lib in ("lib64", "lib")]
    flags = [flag for line in _settings(steps, "LIBRARIES") for flag in shlex.split(line)]
    folders += [flag[2:] for flag in flags if flag.startswith("-L") and not flag.endswith("stubs")]
    architectures = re.findall(r"^sm_(\d+)$", _output(nvcc, "--list-gpu-code"), re.MULTILINE)
    return Toolkit(command, version, sorted(map(int, architectures)), folders)


def _settings(steps: str, name: str) -> list[str]:
    return re.findall(rf"^#\$ {name}=(.*)$", steps, re.MULTILINE)


def _output(*command: str) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.exit(f"torch_fi_ops: `{shlex.join(command)}` failed:\n{done.stdout}")
    return done.stdout
