"""What runs beside the ops on a GPU: the profiler, and kernels that make their life hard."""

import time
from contextlib import contextmanager
from functools import cache

import torch
from torch.autograd.profiler import profile

from torch_fi_ops._library import architectures

SOURCE = r"""
__device__ unsigned long long microseconds() {
  unsigned long long nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds / 1000;
}

extern "C" __global__ void late_copy(unsigned char* to, const unsigned char* from, int bytes, int delay) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  for (const auto start = microseconds(); microseconds() - start < delay;) {}
  for (int i = threadIdx.x; i < bytes; i += blockDim.x) to[i] = from[i];
}

// flags[0] releases the blocks, and flags[1 + block] is 1 while that block runs.
extern "C" __global__ void hog(volatile int* flags, int timeout) {
  flags[1 + blockIdx.x] = 1;
  __threadfence_system();
  for (const auto start = microseconds(); !flags[0] && microseconds() - start < timeout;) __nanosleep(20000);
  flags[1 + blockIdx.x] = 0;
}
"""

# Longer than the host takes to launch the next kernel.
LATE_COPY_DELAY_US = 1000
HOG_TIMEOUT_US = 3_000_000


@cache
def _kernel(name):
    return torch.cuda._compile_kernel(SOURCE, name)


def late_copy(to, source):
    """Let the next kernel on the stream start at once, and copy `source` into `to` much later."""
    _kernel("late_copy")(block=(512, 1, 1), args=[to, source, to.nbytes, LATE_COPY_DELAY_US])


def events_of(calls):
    """What the profiler sees while the calls run, on the host and on the GPU."""
    with profile(use_device="cuda", use_kineto=True) as profiler:
        time.sleep(0.02)  # The profiler drops kernels that the GPU's clock puts outside its window.
        for call in calls:
            call.run()
        torch.cuda.synchronize()
        time.sleep(0.02)
    return profiler.kineto_results.events()


@contextmanager
def hogged_gpu(free_sms):
    """Take the shared memory of all SMs but `free_sms`. Yields a function: is it still taken?

    Loading a kernel waits for an idle GPU, so whatever runs inside must have run before.
    """
    properties = torch.cuda.get_device_properties()
    blocks, shared = properties.multi_processor_count - free_sms, properties.shared_memory_per_block_optin
    kernel = _kernel("hog")
    kernel.set_shared_memory_config(shared)
    flags = torch.zeros(1 + blocks, dtype=torch.int32).pin_memory()
    hog_stream, work_stream = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    kernel(grid=(blocks, 1, 1), args=[flags, HOG_TIMEOUT_US], shared_mem=shared, stream=hog_stream)
    try:
        while not flags[1:].all():
            assert not hog_stream.query(), "the hog's blocks never ran all at once"
            time.sleep(1e-4)
        with torch.cuda.stream(work_stream):
            yield lambda: bool(flags[1:].all())
    finally:
        flags[0] = 1
        torch.cuda.synchronize()


def has_wgmma():
    return "sm_90a" in architectures() and torch.cuda.get_device_capability() == (9, 0)
