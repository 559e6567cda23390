"""The `device` and `ranks` fixtures, and what happens to a GPU test that cannot run."""

import os

# Threads that spin between the references' many small ops are ten times slower on shared cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch
from rank_processes import RankProcesses

if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    # Two threads at least, so that the CPU kernels still run in parallel.
    torch.set_num_threads(max(2, torch.get_num_threads() // int(workers)))


def pytest_configure(config):
    # Ranks that are streams need a hardware queue each. A GPU cannot give that many to many processes.
    if not workers and not config.getoption("numprocesses", None):
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def ranks(request):
    processes = RankProcesses(request.param)
    yield processes
    processes.stop()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("multi_gpu") and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("cuda") and os.environ.get("FI_REQUIRE_GPU") == "1":
        report.outcome = "failed"
        report.longrepr = f"FI_REQUIRE_GPU=1 allows no GPU test to skip. {report.longrepr[-1]}"
    return report
