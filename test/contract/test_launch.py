"""How every op meets the runtime: launches, allocations, streams and graphs."""

import ctypes
import gc

import pytest
import torch
from buffers import POISON
from calls import Call
from cases import CASES, every_case, every_variant
from checkout import run_in_new_process
from gpu_kernels import events_of, has_wgmma, late_copy
from torch.autograd import DeviceType
from torch.autograd.profiler import profile

import torch_fi_ops as fi


def warm_calls(device, **keywords):
    calls = [Call(case, case.values(v), device, **keywords).run() for case in CASES for v in case.variants]
    for call in calls:
        call.check()
    return calls


def captured(function):
    # Unlike `torch.cuda.graph`, this neither collects garbage nor empties the cache, which are slow.
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            returned = function()
        finally:
            graph.capture_end()
    return graph, returned


@pytest.mark.cuda
def test_first_call_of_a_process_may_be_captured():
    run_in_new_process(__file__, "capture_cold()")


def capture_cold():
    torch.set_num_threads(1)
    calls = [Call(case, case.values("full"), "cuda", workspace=False) for case in CASES]
    graph, _ = captured(lambda: [call.run() for call in calls])
    graph.replay()
    for call in calls:
        call.check()


@pytest.mark.cuda
@every_variant(forms=["default", "out"])
def test_replays_follow_new_data(case, variant, form):
    call = Call(case, case.values(variant), "cuda", workspace=variant != "bare")
    function, keywords = call.entry_point(form)
    graph, returned = captured(lambda: function(**keywords))
    call.check_nothing_written("during capture")
    for seed in (1, 2, 3):
        call.load(case.values(variant, seed=seed))
        graph.replay()
        call.check(returned)


@every_variant()
def test_new_data_in_the_same_buffers(case, variant):
    call = Call(case, case.values(variant), "cpu").run()
    call.load(case.values(variant, seed=1))
    call.run().check()


@pytest.mark.cuda
def test_graph_holds_no_freed_buffer():
    calls = [Call(case, case.values("bare", batch=1), "cuda", workspace=False) for case in CASES]
    graph, _ = captured(lambda: [call.run() for call in calls])
    for case in CASES:
        Call(case, case.values("bare", batch=32), "cuda", workspace=False).run()
    gc.collect()
    torch.cuda.empty_cache()
    squatters = [torch.full((2**n,), POISON, dtype=torch.uint8, device="cuda") for n in range(9, 28)]
    graph.replay()
    for call in calls:
        call.check()
    assert all(squatter.min() == POISON for squatter in squatters)


@torch.inference_mode()  # On other tensors, what raises their versions shows as an `aten::copy_`.
def test_cpu_call_allocates_no_tensor():
    calls = warm_calls("cpu", workspace=fi.Workspace("cpu"))
    with profile(profile_memory=True) as profiler:
        for call in calls:
            call.run()
    events = [
        (x.name, x.cpu_memory_usage) for x in profiler.function_events if x.name != "aten::is_inference"
    ]
    assert events == [(f"fi::{call.case.name}", 0) for call in calls]


@pytest.mark.cuda
@torch.inference_mode()
def test_cuda_call_is_one_launch_with_no_allocation_or_memset():
    calls = warm_calls("cuda", workspace=fi.Workspace("cuda"))
    if not has_wgmma():  # Only the Hopper product fuses RoPE. Elsewhere that is a second launch.
        calls = [call for call in calls if not call.case.name.endswith("linear_rope_append_kv")]
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    events = events_of(calls)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations

    forbidden = ("memset", "memcpy", "malloc", "memalloc", "aten::empty", "aten::zero", "aten::copy")
    assert [event.name() for event in events if any(word in event.name().lower() for word in forbidden)] == []
    kernels = [event.name()[:60] for event in events if event.device_type() == DeviceType.CUDA]
    assert len(kernels) == len(calls), kernels


@pytest.mark.cuda
def test_no_call_waits_for_the_gpu():
    calls = warm_calls("cuda") + warm_calls("cuda", workspace=False)
    queued_work = torch.cuda.Event()
    torch.cuda._sleep(200_000_000)  # Cycles: 100 ms or more.
    queued_work.record()
    for call in calls:
        call.run()
        assert not queued_work.query(), f"{call.case.name} waited"
    torch.cuda.synchronize()


@pytest.mark.cuda
@every_case
def test_nothing_is_read_or_written_before_the_producer_ends(case):
    """Each buffer in turn is wrong until a producer that signalled early restores it."""
    call = Call(case, case.values("full"), "cuda")
    first = call.run().check()
    targets = {name: buffer.bytes for name, buffer in call.buffers.items()}
    if call.workspace:
        targets["counters"] = call.workspace.counters
    for name, target in targets.items():
        call.reset()
        right = target.clone()
        target.fill_(1 if name == "counters" else POISON)
        late_copy(target, right)
        call.run().check_same_bits(first, when=f"with {name} produced late")


class MallocInfo(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_size_t) for name in ("arena", "ordblks", "smblks", "hblks", "hblkhd")),
        *((name, ctypes.c_size_t) for name in ("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost")),
    )


def heap_bytes():
    """Unlike the resident size, this sees a leak that reuses freed memory."""
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("needs glibc 2.33")
    mallinfo.restype = MallocInfo
    info = mallinfo()
    return info.uordblks + info.hblkhd


@every_case
def test_host_memory_is_flat(case, device):
    """The smallest block that malloc hands out is 32 bytes, so a leak shows long before a million calls."""
    call = Call(case, case.values("full", batch=1), device)
    calls = 20_000 if device == "cpu" else 2_000
    growth = []
    for _ in range(3):
        before = heap_bytes()
        for _ in range(calls):
            case.default(**call.arguments)
        call.read()
        growth.append(heap_bytes() - before)
        if growth[-1] < 8 * calls:
            return
    pytest.fail(f"the heap grew by {growth} bytes in rounds of {calls} calls")
