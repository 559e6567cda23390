"""The GPU's schedule is host-and-device code, so a CPU can check that it covers each batch exactly once."""

import subprocess
from pathlib import Path

HERE = Path(__file__).parent


def test_runs_and_jobs_cover_every_key_once_and_fit_the_mailboxes(tmp_path):
    program = tmp_path / "check"
    flags = ["-std=c++20", "-O1", "-fsanitize=undefined", "-fno-sanitize-recover"]
    subprocess.run(
        ["c++", *flags, "-I", HERE.parent / "csrc", HERE / "schedule_check.cpp", "-o", program], check=True
    )
    result = subprocess.run([program], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
