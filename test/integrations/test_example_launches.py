"""A decode step of the example's Llama layer is five launches, at any row count."""

import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from cases.case import HALVES
from checkout import ROOT
from gpu_kernels import events_of
from torch.autograd import DeviceType

import torch_fi_ops as fi

sys.path.insert(0, str(ROOT / "examples"))

import checkpoint
import llama


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@torch.inference_mode()
def test_a_llama_3_8b_layer_is_five_launches(dtype):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only the Hopper kernel fuses RoPE, and the norm of many rows")
    config = replace(checkpoint.PRESETS["Llama-3-8B"], layers=1, vocab=8, max_positions=16)
    model, workspace = checkpoint.random_model(config, torch.device("cuda"), dtype), fi.Workspace("cuda")
    (kv_cache,), steps = model.new_cache(64, 16), []
    for rows in (1, 4, 5, 16, 17, 32, 33, 64):
        pages = torch.arange(rows, dtype=torch.int32, device="cuda")
        batch = llama.Batch(pages, 0 * pages, 16 * pages, pages[:, None], torch.ones_like(pages))
        x, residual = torch.randn(2, rows, config.hidden, dtype=dtype, device="cuda")
        layer = partial(model.layers[0], x, residual, model.cos_sin, batch, kv_cache, workspace)
        assert layer()[0].isfinite().all()
        steps.append(SimpleNamespace(run=layer))
    kernels = [event.name()[:60] for event in events_of(steps) if event.device_type() == DeviceType.CUDA]
    assert len(kernels) == 5 * len(steps), kernels
