"""What the build chooses on each kind of machine. Scripts stand in for nvcc's and nvidia-smi's answers."""

import os
import re
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch
from checkout import ROOT

from build_support import plan, targets, toolchain

CUDA_12_8 = [75, 80, 86, 87, 89, 90, 100, 101, 120]
CUDA_13_0 = [75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121]
FULL = "sm_80 sm_90a sm_100 sm_120 compute_90"
NVIDIAS_STEPS = '#$ TOP=/cuda/bin/..\n#$ LIBRARIES=  "-L/cuda/x86/lib/stubs" "-L/cuda/x86/lib"'
DEBIANS_STEPS = "#$ LIBRARIES=  -L/usr/lib/x86_64-linux-gnu/stubs -L/usr/lib/x86_64-linux-gnu"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Describes the machine, whose PATH then has nothing else, and sets variables."""

    def program(name, text):
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)

    def describe(gpus=(), cuda="13.0", steps=NVIDIAS_STEPS, **variables):
        monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path), **variables})
        monkeypatch.setattr(toolchain, "USUAL_CUDA_HOME", tmp_path)
        if gpus:
            program("nvidia-smi", "\n".join(f"echo {gpu}" for gpu in gpus))
        if cuda:
            codes = " ".join(f"sm_{number}" for number in CUDA_13_0)
            program(
                "nvcc",
                f"case $1 in --version) echo release {cuda}, V;; --list-gpu-code) printf '%s\\n' {codes};; "
                f"*) echo '{steps}' >&2;; esac",
            )

    return describe


def commands(for_this_machine=True):
    return plan.ninja_file(plan.choose(for_this_machine=for_this_machine), Path("/torch"))


@pytest.mark.parametrize(
    ("wanted", "known", "expected"),
    [
        ("all", CUDA_12_8, FULL),
        ("all", CUDA_13_0, FULL),
        ("8.0+PTX 9.0", CUDA_13_0, "sm_80 compute_80 sm_90a"),
        ("7.5;8.6;9.0a;10.0a;12.0f", CUDA_13_0, "sm_86 sm_90a sm_100 sm_120"),
        ("Turing Ampere", CUDA_13_0, "sm_80 sm_86 compute_86"),
        ("Ada;Hopper+PTX", CUDA_13_0, "sm_89 compute_89 sm_90a compute_90"),
        ("Ampere+Tegra", CUDA_13_0, "sm_87"),
        ("Blackwell", CUDA_13_0, "sm_100 sm_103 sm_120 sm_121 compute_90"),
        ("Blackwell", CUDA_12_8, "sm_100 sm_120 compute_90"),
        ("11.0", CUDA_12_8, "compute_90"),
    ],
)
def test_architecture_lists(wanted, known, expected):
    assert targets.describe(targets.parse(wanted, known)) == expected


@pytest.mark.parametrize(
    ("description", "installing", "expected", "said"),
    [
        ({"gpus": ["9.0", "9.0"]}, True, "sm_90a", "for this machine's GPUs"),
        ({"gpus": ["12.0", "7.5", "8.9"]}, False, "sm_89 sm_120", "for this machine's GPUs"),
        ({"gpus": ["9.0"], "TORCH_CUDA_ARCH_LIST": "8.0 native"}, False, "sm_80 sm_90a", "LIST asks"),
        ({}, False, "", "CPU kernels only.* no GPU.* TORCH_CUDA_ARCH_LIST=all"),
        ({"gpus": ["7.5"]}, False, "", "CPU kernels only.* no GPU of 8.0"),
        ({}, True, FULL, "no GPU to go by"),
        ({"TORCH_CUDA_ARCH_LIST": "all", "cuda": "12.8"}, False, FULL, "with CUDA 12.8"),
        ({"gpus": ["9.0"], "cuda": None}, True, "", "CPU kernels only.* no nvcc"),
        ({"gpus": ["9.0"], "FI_CPU_ONLY": "1"}, True, "", "CPU kernels only.* FI_CPU_ONLY"),
        ({"FI_PORTABLE": "8.0"}, False, "sm_90(compute_80)", "FI_PORTABLE asks"),
    ],
)
def test_it_builds_what_the_machine_needs_and_says_so(
    machine, capsys, description, installing, expected, said
):
    machine(**description)
    text = commands(for_this_machine=not installing)
    assert f'-DFI_ARCHITECTURES="{expected}"' in text
    assert (".cu.o" in text) == bool(expected)
    assert ("/sm90/" in text) == ("-DFI_WITH_HOPPER" in text) == ("sm_90a" in expected)
    assert re.search(said, capsys.readouterr().err)


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({"TORCH_CUDA_ARCH_LIST": "sm_90"}, "has 'sm_90', but needs entries such as"),
        ({"TORCH_CUDA_ARCH_LIST": "Volta 7.5"}, "needs an entry of 8.0 or newer"),
        ({"TORCH_CUDA_ARCH_LIST": "native"}, "nvidia-smi lists no GPU"),
        ({"TORCH_CUDA_ARCH_LIST": "all", "cuda": None}, "all needs nvcc"),
        ({"FI_PORTABLE": "1"}, "FI_PORTABLE is '1', but must be"),
        ({"gpus": ["9.0"], "cuda": "12.6"}, "is CUDA 12.6, but the GPU kernels need 12.8"),
    ],
)
def test_refusals(machine, description, message):
    machine(**description)
    with pytest.raises(SystemExit, match=message):
        commands()


def test_each_folder_is_built_for_the_gpus_that_run_it(machine, monkeypatch):
    machine(TORCH_CUDA_ARCH_LIST="all")
    monkeypatch.setattr(plan, "NOT_FOR_HOPPER", plan.SOURCES / "merge_states")
    flags = dict(re.findall(r"build (\S+)\.o: cu .*\n(.*)", commands()))
    portable = [("80", "sm_80"), ("90", "sm_100"), ("90", "sm_120"), ("90", "compute_90")]
    for source, expected in (
        ("cuda/launch.cu", [*portable, ("90a", "sm_90a")]),
        ("linear/sm90/plain.cu", [("90a", "sm_90a")]),
        ("merge_states/kernel.cu", portable),
    ):
        assert set(re.findall(r"arch=compute_(\w+),code=(\w+)", flags[source])) == set(expected)


@pytest.mark.parametrize(
    ("steps", "folders"),
    [
        (NVIDIAS_STEPS, ["/cuda/bin/../lib64", "/cuda/bin/../lib", "/cuda/x86/lib"]),
        (DEBIANS_STEPS, ["/usr/lib/x86_64-linux-gnu"]),
    ],
    ids=["NVIDIA", "Debian"],
)
def test_the_runtime_is_looked_for_where_nvcc_has_it(machine, steps, folders):
    machine(gpus=["9.0"], steps=steps)
    assert re.findall(r" -L(\S+)", commands()) == ["/torch/lib", *folders]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, []),
        ({"CXX": "ccache c++ -fsanitize=address"}, []),
        ({"CXX": "ccache g++-13 -isystem /opt/include", "CC": "gcc-12"}, ["g++-13"]),
        ({"CC": "/opt/gcc-12"}, ["/opt/gcc-12"]),
        ({"CXX": "g++-15", "NVCC_CCBIN": "g++-14"}, ["g++-14"]),
        ({"CXX": "g++-15", "NVCC_CCBIN": "g++-14", "CUDAHOSTCXX": "g++-13"}, ["g++-13"]),
    ],
)
def test_nvcc_gets_the_users_host_compiler(machine, variables, expected):
    machine(gpus=["9.0"], **variables)
    text = commands()
    assert re.findall(r"-ccbin=(\S+)", text) == expected
    assert f"command = {variables.get('CXX', 'c++')} -std=c++20" in text


def test_a_torch_is_fetched_only_if_the_machine_has_no_supported_one(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    root = tmp_path / f"env/lib/python3.{sys.version_info.minor}/site-packages/torch"

    def found(*path):
        command = [tmp_path / "env/bin/python", "-c", "from toolchain import *; print(find_torch())"]
        env = {"PATH": os.pathsep.join([str(tmp_path), *path]), "PYTHONNOUSERSITE": "1"}
        return subprocess.check_output(command, cwd=ROOT / "build_support", env=env, text=True).strip()

    assert found() == "None"
    assert found(os.path.dirname(sys.executable)) == os.path.dirname(torch.__file__)
    header = root / "include/torch/headeronly/version.h"
    header.parent.mkdir(parents=True)
    for minor, expected in (9, "None"), (11, str(root)):
        header.write_text(f"#define TORCH_VERSION_MAJOR 2\n#define TORCH_VERSION_MINOR {minor}\n")
        assert found() == expected
