"""The GPU's schedule and exact sums are host-and-device code, so a CPU can check them."""

import subprocess
from pathlib import Path

HERE = Path(__file__).parent


def run_check(source, folder):
    program = folder / "check"
    flags = ["-std=c++20", "-O1", "-fsanitize=undefined", "-fno-sanitize-recover"]
    subprocess.run(["c++", *flags, "-I", HERE.parent / "csrc", HERE / source, "-o", program], check=True)
    result = subprocess.run([program], capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def test_runs_and_jobs_cover_every_key_once_and_fit_the_mailboxes(tmp_path):
    assert run_check("schedule_check.cpp", tmp_path) == (0, "")


def test_tallies_add_up_to_the_same_bits_in_any_order(tmp_path):
    assert run_check("tally_check.cpp", tmp_path) == (0, "")
