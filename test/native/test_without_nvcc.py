"""What a build without nvcc says to a tensor on a GPU, whichever way the library under test was built."""

import subprocess
from pathlib import Path

import pytest
import torch
from checkout import ROOT
from torch._subclasses import FakeTensorMode


def test_it_says_how_to_rebuild(tmp_path):
    torch_root, library = Path(torch.__file__).parent, tmp_path / "without_nvcc.so"
    flags = [
        "-std=c++20",
        "-shared",
        "-fPIC",
        "-fvisibility=hidden",
        "-DTORCH_TARGET_VERSION=0x020a000000000000",
    ]
    paths = ["-I", ROOT / "csrc", "-isystem", torch_root / "include", "-L", torch_root / "lib"]
    source = ROOT / "test/native/without_nvcc.cpp"
    subprocess.run(["c++", *flags, *paths, source, "-ltorch_cpu", "-o", library], check=True)
    torch.ops.load_library(library)
    start = torch.ops.fi_without_nvcc.start.default

    start(torch.empty(3))
    # A fake tensor claims to be on a GPU on any machine, and redispatching takes it to the kernel.
    with FakeTensorMode():
        x = torch.empty(3, device="cuda")
    # The package does not know this op, so the kind of error is whatever this torch makes of it.
    with pytest.raises(
        (ValueError, RuntimeError), match=r"start: x is on a GPU, .* built without nvcc.* install"
    ):
        start.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), x)
