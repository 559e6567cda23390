"""The wheel in dist/, and what a user has after installing it or a git URL. See `make test-install`."""

import json
import os
import re
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch
from checkout import ROOT

(WHEEL,) = ROOT.glob("dist/*.whl")


class User:
    """A new environment that sees this one's torch and vLLM, and nothing of the checkout."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder = folder
        self.packages = folder / f"lib/python3.{sys.version_info.minor}/site-packages"
        (self.packages / "outer.pth").write_text(site.getsitepackages()[0])

    def python(self, *arguments, **variables):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
        done = subprocess.run(
            [self.folder / "bin/python", *arguments], cwd=self.folder, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout + done.stderr


@pytest.fixture(scope="module", params=["wheel", "git"])
def user(request, tmp_path_factory):
    user = User(tmp_path_factory.mktemp(request.param))
    if request.param == "wheel":
        user.python("-m", "pip", "install", WHEEL)
    else:
        # pip builds the last commit from nothing, so GPU kernels are left out unless they can run.
        cpu_only = str(int(not torch.cuda.is_available()))
        log = user.python("-m", "pip", "install", "-v", f"git+{ROOT.as_uri()}", FI_CPU_ONLY=cpu_only)
        assert f"using the headers of {Path(torch.__file__).parent}." in log
        assert not re.search(r"(Collecting|Processing \S*/) ?torch[^_]", log)
    assert not (user.packages / "torch").exists()
    return user


def test_the_wheel_is_small_and_needs_only_manylinux_and_torch():
    assert WHEEL.stat().st_size < 25e6
    report = json.loads(subprocess.check_output([ROOT / ".venv/bin/auditwheel", "show", "--json", WHEEL]))
    assert report["sym_tag"].startswith("manylinux") and report["sym_tag"] in WHEEL.name
    assert not report["unsupported_isa"]
    assert report["policy_upgrades"][report["sym_tag"]] == {"libs_to_eliminate": ["libtorch_cpu.so"]}


def test_the_readme_s_examples_run(user):
    code = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE)
    assert str(user.packages) in user.python("-c", "".join(code) + "print(fi.__file__)")
    assert "self-check passed" in user.python("-m", "torch_fi_ops")
    user.python(ROOT / "examples/generate.py", "--model", "tiny")


def test_vllm_finds_and_loads_the_plugin(user):
    code = """
import inspect
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum

load_general_plugins()
print(inspect.getfile(AttentionBackendEnum.CUSTOM.get_class()))
"""
    log = user.python("-c", code, VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")
    assert str(user.packages / "torch_fi_ops/vllm/backend.py") in log
