"""Checks and conversions that every adapter shares."""

import torch
from torch import Tensor

HALF_DTYPES = (torch.float16, torch.bfloat16)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
PACKED_ROW_BYTES = 656  # A token of the latent cache that `append_packed` writes.


def refuse(op: str, **given: bool) -> None:
    """Raises for the first argument whose value asks for something that our ops cannot do."""
    for name, unsupported in given.items():
        if unsupported:
            raise NotImplementedError(f"{op}: this value of {name} is not supported by torch_fi_ops")


def check_choice(op: str, name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{op}: {name} is {value!r}, but must be one of {choices}")


def check_dims(op: str, name: str, tensor: Tensor, dims: int, layout: str) -> None:
    if tensor.dim() != dims:
        raise ValueError(f"{op}: {name} has shape {list(tensor.shape)}, but must be {layout}")


def check_result(op: str, name: str, result: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    """For a caller's buffer that no op sees, because it is filled by a copy afterwards."""
    if result.shape != shape:
        raise ValueError(f"{op}: {name} has shape {list(result.shape)}, but must have shape {list(shape)}")
    if result.device != device:
        raise ValueError(f"{op}: {name} is on {result.device}, but must be on {device}")


def as_scale(scale: float | Tensor, device: torch.device) -> float | Tensor:
    return scale.to(device, torch.float32) if isinstance(scale, Tensor) else scale


def unit_stride(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def locate_rows(cu_seqlens: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Each packed row's request, and its place in it. A row that no request owns has a negative place."""
    row = torch.arange(rows, dtype=cu_seqlens.dtype, device=cu_seqlens.device)
    request = torch.searchsorted(cu_seqlens[1:-1].contiguous(), row, right=True)
    return request, (row - cu_seqlens[request]).masked_fill(row >= cu_seqlens[-1], -1)


def first_slots(slots: Tensor, counts: Tensor) -> Tensor:
    """A copy with -1 from each row's count on."""
    return slots.where(torch.arange(slots.shape[-1], device=slots.device) < counts[..., None], -1)
