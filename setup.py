"""Builds `torch_fi_ops/_kernels.so` with ninja. docs/install.md has the choices.

torch's own `CUDAExtension` refuses a CPU-only torch, though the stable ABI needs nothing from a CUDA one.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import ninja
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

from build_support.plan import SOURCES, choose, ninja_file
from build_support.targets import say
from build_support.toolchain import TORCH_REQUIREMENT, find_torch


class BuildKernels(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def run(self) -> None:
        # setuptools clears `inplace` while it builds.
        self.plan = choose(for_this_machine=self.inplace and not self.editable_mode)
        super().run()

    def build_extension(self, extension: Extension) -> None:
        torch = find_torch() or sys.exit(
            f"torch_fi_ops: building needs {TORCH_REQUIREMENT}; install it first"
        )
        say(f"using the headers of {torch}.")
        # Not `build_temp`, which pip makes afresh for each editable install.
        folder = SOURCES.parent / "build" / self.plan.folder
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text(ninja_file(self.plan, torch))
        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
        # In pip's isolation BIN_DIR is empty, and ninja is on PATH.
        command = [os.path.join(ninja.BIN_DIR, "ninja"), "-C", str(folder), "-j", jobs]
        if subprocess.run(command, env={"NINJA_STATUS": "[%f/%t] %es ", **os.environ}).returncode:
            sys.exit("torch_fi_ops: the build failed; the compiler's messages are above")
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        # With a new time, since setuptools would not put an older library in the place of a newer one.
        shutil.copy(folder / "_kernels.so", target)


setup(
    ext_modules=[Extension("torch_fi_ops._kernels", sources=[])],
    cmdclass={"build_ext": BuildKernels},
    # The library uses no Python C API, so one wheel serves every Python.
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
