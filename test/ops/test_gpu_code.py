"""The kernels and features follow from the code that the GPU has loaded, in whichever build this is."""

import pytest
import torch
from calls import Call
from cases import PAGED_DECODE, PAGED_PREFILL, RAGGED_PREFILL
from gpu_kernels import events_of, has_wgmma

from torch_fi_ops._library import architectures, loaded_code

pytestmark = pytest.mark.cuda

PROMPT = {"q_lens": [300], "lens": [300]}


def test_the_features_are_those_of_the_loaded_code():
    code, features = loaded_code(0).split(": ")
    major = torch.cuda.get_device_capability()[0]
    from_90 = "from compute_90" in code
    assert from_90 == (has_wgmma() or (major >= 9 and "compute_90" in architectures()))
    shared = torch.cuda.get_device_properties(0).shared_memory_per_block_optin // 1024 if from_90 else 99
    state = {True: "on", False: "off"}
    assert features.split(", ") == [
        f"{shared} KB of shared memory",
        f"PDL {state[from_90]}",
        f"clusters {state[from_90]}",
        f"TMA and wgmma {state[has_wgmma()]}",
    ]


@pytest.mark.parametrize(
    ("case", "keywords"),
    [
        (PAGED_PREFILL, PROMPT | {"dim": 64, "page_size": 3, "fp8": True}),
        (RAGGED_PREFILL, PROMPT | {"dim": 256, "batch_invariant": True}),
        (PAGED_DECODE, {"lens": [3000], "q_len": 70, "dim": 128}),
    ],
    ids=["paged", "ragged", "long draft"],
)
def test_many_rows_reach_a_prefill_kernel(case, keywords):
    name = "::prefill_kernel" if has_wgmma() else "::mma_prefill_kernel"
    assert any(name in event.name() for event in events_of([Call(case, case.make(**keywords), "cuda").run()]))


def test_drafts_reach_wgmma_on_hopper():
    call = Call(PAGED_DECODE, PAGED_DECODE.make(lens=[3000], q_len=5, dim=128), "cuda")
    name = "::decode_wgmma_kernel" if has_wgmma() else "::decode_kernel"
    assert any(name in event.name() for event in events_of([call.run()]))
