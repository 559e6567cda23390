"""`python -m torch_fi_ops` prints what a bug report needs, and checks an op of each family on each device."""

import platform
import sys
from typing import Any

import torch

import torch_fi_ops as fi
from torch_fi_ops import _library, reference

# Several times fp16's rounding of values near 1.
_TOLERANCE = 1e-2


def _calls(device: str) -> dict[str, tuple[Any, ...]]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, torch.float16)

    def integers(*values: Any) -> torch.Tensor:
        return torch.tensor(values, device=device)

    caches = random(40, 16, 2, 128), random(40, 16, 2, 128)
    requests = integers(list(range(32)), list(range(39, 7, -1))), integers(500, 70)
    return {
        "paged_decode": (random(2, 8, 128), *caches, *requests),
        "paged_prefill": (random(90, 8, 128), *caches, *requests, integers(0, 20, 90), 70),
        "mla_decode": (random(2, 16, 576), random(40, 16, 576), *requests, 0.07),
        "rmsnorm": (random(3, 4096), random(4096)),
        "topk_softmax": (random(3, 128), 8),
        "topk": (random(3, 32768), 50),
    }


def _failures(device: str) -> list[str]:
    failures = []
    for name, args in _calls(device).items():
        try:
            result, expected = getattr(fi, name)(*args), getattr(reference, name)(*args)
            torch.testing.assert_close(result, expected, atol=_TOLERANCE, rtol=_TOLERANCE)
        except (AssertionError, RuntimeError, ValueError) as error:
            failures.append(f"{name}: {' '.join(str(error).split())}")
    return failures


def main() -> int:
    print(f"torch_fi_ops {fi.__version__}, GPU code: {_library.architectures() or 'none'}")
    print(f"torch {torch.__version__}, CUDA {torch.version.cuda}")
    print(f"Python {platform.python_version()} on {platform.platform()}")
    devices = {"cpu": f"{torch.get_num_threads()} threads"}
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        devices[f"cuda:{index}"] = f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}"
        print(f"Code on cuda:{index}: {_library.loaded_code(index)}")
    failed = False
    for device, description in devices.items():
        failures = _failures(device)
        print(
            f"{device} ({description}): self-check {'FAILED' if failures else 'passed'}",
            *failures,
            sep="\n  ",
        )
        failed |= bool(failures)
    return failed


if __name__ == "__main__":
    sys.exit(main())
