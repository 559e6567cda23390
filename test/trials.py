"""Builds and runs the programs that use trials.h."""

import subprocess
from pathlib import Path

HERE = Path(__file__).parent


def run_check(source, folder):
    """Returns the exit status and all that was printed."""
    program = folder / "check"
    flags = ["-std=c++20", "-O1", "-fsanitize=undefined", "-fno-sanitize-recover"]
    subprocess.run(["c++", *flags, "-I", HERE.parent / "csrc", HERE / source, "-o", program], check=True)
    result = subprocess.run([program], capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr
