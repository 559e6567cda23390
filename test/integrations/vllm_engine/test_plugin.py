"""How the plugin loads, what it says, and what it refuses."""

import json
import logging
import runpy
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import torch
import vllm
from checkout import ROOT
from engines import CPU_OPTIONS, checkpoint, counted_ops, engine, on_cpu, random_prompts, served_logprobs
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.selector import AttentionSelectorConfig

from torch_fi_ops.vllm.backend import Backend
from torch_fi_ops.vllm.parts import PARTS

pytestmark = on_cpu

SPARSE = {"use_sparse": True, "use_mla": True, "head_size": 576}


@pytest.fixture
def log():
    logger, handler, lines = logging.getLogger("vllm.torch_fi_ops"), logging.Handler(), []
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)


def test_the_entry_point_loads_nothing_of_ours():
    program = """
import sys, vllm.plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum
vllm.plugins.load_general_plugins()
assert AttentionBackendEnum.CUSTOM.get_path().startswith("torch_fi_ops.vllm.")
assert "torch_fi_ops" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(("version", "warnings"), [("0.35.0+cu129", 0), ("0.36.1", 1)])
def test_an_untested_version_gets_one_warning(version, warnings, monkeypatch, log):
    monkeypatch.setattr(vllm, "__version__", version)
    for _ in range(2):
        runpy.run_path(ROOT / "torch_fi_ops/vllm/__init__.py")
    assert [f"tested with vLLM 0.35.0, but this is {version}" in line for line in log] == [True] * warnings


def validate(**settings):
    layer = AttentionSelectorConfig(128, torch.bfloat16, "auto", None)._replace(**settings)
    return Backend.validate_configuration(device_capability=DeviceCapability(9, 0), **layer._asdict())


def test_one_slot_serves_an_mla_model_and_its_dense_draft():
    for layer, name in [({"use_mla": True, "head_size": 576}, "MlaBackend"), ({}, "DenseBackend")]:
        assert validate(**layer) == []
        assert Backend.full_cls_name()[1] == name


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        ({"use_mm_prefix": True}, "image ranges"),
        ({"use_dcp": True}, "decode context parallelism"),
        ({"use_dcp": True, "use_mla": True, "head_size": 576}, "decode context parallelism"),
        (SPARSE | {"use_batch_invariant": True}, "sparse MLA under VLLM_BATCH_INVARIANT"),
        (SPARSE | {"use_hisparse": True}, "HiSparse"),
        (SPARSE | {"kv_cache_dtype": "nvfp4_ds_mla"}, "nvfp4_ds_mla"),
        ({"kv_cache_dtype": "fp8_ds_mla", "use_mla": True, "head_size": 576}, "fp8_ds_mla"),
        ({"head_size": 100}, "heads of size 100"),
        ({"attn_type": "encoder_only"}, "encoder_only"),
        ({"use_rswa": True}, "R-SWA"),
    ],
)
def test_a_layer_is_refused_by_name(layer, cause):
    (reason,) = validate(**layer)
    assert cause in reason


@pytest.mark.parametrize(
    ("model_type", "options", "cause"),
    [
        ("bloom", {}, "does not support ALiBi"),
        ("qwen3", {"kv_cache_dtype": "fp8_e5m2"}, "does not support a KV cache in fp8_e5m2"),
        ("qwen3", {"parts": {"liner": False}}, "'liner'.* must map some of linear"),
    ],
)
def test_an_engine_is_refused_at_start_up(model_type, options, cause, tmp_path):
    checkpoint(tmp_path, model_type)
    with pytest.raises(ValueError, match=cause), engine(tmp_path, **options):
        pass


def test_parts_switch_off(tmp_path, log):
    checkpoint(tmp_path, "qwen3")
    with engine(tmp_path, dict.fromkeys(PARTS, False)) as llm, counted_ops() as ops:
        served_logprobs(llm, random_prompts(5), steps=2)
    assert ops == {"append_kv": 4, "paged_prefill": 2, "paged_decode": 2}
    (line,) = log
    assert line.endswith(f"runs: attention. Left to vLLM: {', '.join(PARTS)}.")


def test_the_all_reduce_says_why_it_is_not_ours(tmp_path, log):
    checkpoint(tmp_path, "qwen3")
    with engine(tmp_path, {"allreduce": True}):
        assert "leaves the all-reduce to vLLM, because there is no tensor parallelism" in log[0]


def test_vllm_serve_on_two_ranks_answers_a_completion_request(tmp_path):
    model, (prompt,) = checkpoint(tmp_path, "qwen3"), random_prompts(60)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = CPU_OPTIONS | {"host": "127.0.0.1", "port": port, "skip_tokenizer_init": True}
    (tmp_path / "options.yaml").write_text(json.dumps(options))
    command = [Path(sys.executable).with_name("vllm"), "serve", tmp_path, "--attention-backend", "CUSTOM"]
    command += ["--tensor-parallel-size", "2", "--config", tmp_path / "options.yaml"]
    body = {"prompt": prompt, "max_tokens": 5, "temperature": 0, "return_token_ids": True, "ignore_eos": True}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )

    output = tmp_path / "output"
    with output.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            deadline = time.monotonic() + 900
            while "Application startup complete" not in output.read_text():
                assert server.poll() is None and time.monotonic() < deadline, output.read_text()[-4000:]
                time.sleep(0.5)
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            answer = json.load(direct.open(request, timeout=300))
        finally:
            server.terminate()

    expected = model.generate(torch.tensor([prompt]), max_new_tokens=5, do_sample=False, eos_token_id=None)
    assert answer["choices"][0]["token_ids"] == expected[0, -5:].tolist()
    assert "runs: attention, linear" in output.read_text()
