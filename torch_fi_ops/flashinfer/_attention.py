"""FlashInfer's conventions for caches, scales, results and counters, in the terms of our attention ops."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import torch_fi_ops as fi

from .._adapter_arguments import FP8_DTYPES, HALF_DTYPES, check_choice, check_result

Cache = Tensor | Sequence[Tensor]
Scale = float | Tensor
Sinks = Tensor | Sequence[Tensor] | None


_workspace_bytes: dict[torch.device, int] = {}


@torch.compiler.assume_constant_result
def workspace_bytes(device: torch.device) -> int:
    """The size of a workspace's counters."""
    if device not in _workspace_bytes:
        _workspace_bytes[device] = fi.Workspace(device).counters.nbytes
    return _workspace_bytes[device]


def split_cache(op: str, kv_cache: Cache, kv_layout: str) -> tuple[Tensor, Tensor]:
    """K and V as `[pages, page_size, Hkv, D]` views."""
    check_choice(op, "kv_layout", kv_layout, ("HND", "NHD"))
    if isinstance(kv_cache, Tensor):
        if kv_cache.dim() != 5 or kv_cache.shape[1] not in (1, 2):
            raise ValueError(
                f"{op}: kv_cache has shape {list(kv_cache.shape)}, but must be [pages, 1 or 2, ...] with "
                "five dimensions, or a pair of tensors"
            )
        k, v = kv_cache[:, 0], kv_cache[:, -1]
    elif len(kv_cache) == 2 and kv_cache[0].dim() == kv_cache[1].dim() == 4:
        k, v = kv_cache
    else:
        shapes = [list(pool.shape) for pool in kv_cache]
        raise ValueError(f"{op}: kv_cache has shapes {shapes}, but must be two tensors of four dimensions")
    return (k.transpose(1, 2), v.transpose(1, 2)) if kv_layout == "HND" else (k, v)


def first_rows(op: str, name: str, indices: Tensor, count: int) -> Tensor:
    """A server may pass a table or lengths that are sized for its largest batch, and unsigned."""
    if indices.dim() == 0 or indices.shape[0] < count:
        raise ValueError(f"{op}: {name} has shape {list(indices.shape)}, but the batch needs {count} rows")
    if indices.dtype == torch.uint32:
        indices = indices.view(torch.int32)
    return indices if indices.shape[0] == count else indices[:count]


def check_packed(op: str, query: Tensor) -> None:
    if query.dim() != 3:
        raise ValueError(f"{op}: query has shape {list(query.shape)}, but must be [tokens, heads, head size]")


def at_least_half(dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype in FP8_DTYPES else dtype


def result_dtype(op: str, out: Any, out_dtype: Any, default: torch.dtype) -> torch.dtype:
    """What `out` and `out_dtype` ask for. FP4 comes as a string, or as an object that is no tensor."""
    if out is not None and not isinstance(out, Tensor):
        raise NotImplementedError(f"{op}: out is a {type(out).__name__}, but torch_fi_ops writes no FP4")
    dtype = out_dtype or (default if out is None else out.dtype)
    if dtype not in (*HALF_DTYPES, torch.float32):
        raise NotImplementedError(
            f"{op}: {'out_dtype' if out is None or out_dtype else 'out'} asks for {dtype} results, but "
            "torch_fi_ops writes only float16, bfloat16 and float32"
        )
    if out is not None and out.dtype != dtype:
        raise ValueError(f"{op}: out is {out.dtype}, but out_dtype asks for {dtype}")
    return dtype


def check_scale(op: str, name: str, scale: Scale, device: torch.device) -> None:
    """The op would name its own argument, and would take one scale for each KV head."""
    if isinstance(scale, Tensor) and (scale.numel(), scale.dtype, scale.device) != (1, torch.float32, device):
        raise ValueError(
            f"{op}: {name} is {scale.dtype} with shape {list(scale.shape)} on {scale.device}, but must be "
            f"a float, or one float32 on {device}"
        )


def scale_options(op: str, bmm1_scale: Scale, bmm2_scale: Scale, device: torch.device) -> dict[str, Any]:
    """A tensor scales the keys instead of the scores, which comes to the same and stays on the device."""
    check_scale(op, "bmm1_scale", bmm1_scale, device)
    check_scale(op, "bmm2_scale", bmm2_scale, device)
    options: dict[str, Any] = (
        {"scale": 1.0, "k_scale": bmm1_scale} if isinstance(bmm1_scale, Tensor) else {"scale": bmm1_scale}
    )
    if isinstance(bmm2_scale, Tensor):
        options["v_scale"] = bmm2_scale
    elif bmm2_scale == 0:  # The ops take 0 only in a tensor.
        options["v_scale"] = torch.zeros(1, dtype=torch.float32, device=device)
    elif bmm2_scale != 1:
        options["v_scale_factor"] = bmm2_scale
    return options


def sink_logits(op: str, sinks: Sinks) -> Tensor | None:
    if sinks is None:
        return None
    if isinstance(sinks, Tensor):
        return sinks.flatten()
    if len(sinks) != 1:
        raise ValueError(f"{op}: sinks is a list of {len(sinks)}, but must be one tensor or a list of one")
    return sinks[0].flatten()


def workspace_options(op: str, counter_buffer: Tensor | None, device: torch.device) -> dict[str, Any]:
    """Empty if there are too few counters, so that the op makes its own for this call."""
    if counter_buffer is None:
        return {}
    if counter_buffer.device != device or not counter_buffer.is_contiguous():
        raise ValueError(
            f"{op}: multi_ctas_kv_counter_buffer is on {counter_buffer.device} with strides "
            f"{list(counter_buffer.stride())}, but must be contiguous and on {device}"
        )
    if counter_buffer.numel() * counter_buffer.element_size() < workspace_bytes(device):
        return {}
    if counter_buffer.dtype not in (torch.uint8, torch.int32):
        counter_buffer = counter_buffer.view(torch.uint8)
    return {"counters": counter_buffer}


def attend(
    op: str,
    kernel: Any,
    query: Tensor,
    keys: Tensor,
    *args: Any,
    value_size: int,
    dtype: torch.dtype,
    out: Tensor | None,
    lse: Tensor | None,
    return_lse: bool,
    q_len: int = 1,
    base2: bool = True,
    keys_name: str = "kv_cache",
    packed_keys: bool = False,
    **options: Any,
) -> Any:
    """Calls the `.out` overload `kernel`, and gives `out` in `dtype` or `(out, lse)`.

    Each run of `q_len` rows in `query`, `out` and `lse` becomes one request.
    """
    if keys.dtype in (torch.uint8, torch.int8, torch.float8_e5m2) and not packed_keys:
        raise NotImplementedError(
            f"{op}: {keys_name} is {keys.dtype}, but the only narrow type that torch_fi_ops reads is "
            "torch.float8_e4m3fn"
        )
    rows, device = tuple(query.shape[:-1]), query.device
    if out is None:
        out = torch.empty(*rows, value_size, dtype=dtype, device=device)
    else:
        check_result(op, "out", out, (*rows, value_size), device)
    if lse is not None:
        check_result(op, "lse", lse, rows, device)
    elif return_lse:
        lse = torch.empty(rows, dtype=torch.float32, device=device)

    if query.dtype in FP8_DTYPES:
        # Exact: both half types hold every FP8 value.
        wide = dtype if dtype in HALF_DTYPES else torch.bfloat16
        query = query.to(wide if keys.itemsize == 1 else keys.dtype)
    if dtype.itemsize > query.itemsize and not torch.compiler.is_compiling():
        warnings.warn(
            f"{op}: out or out_dtype asks for {dtype}, but the results have the precision of {query.dtype}",
            stacklevel=2,
        )
    written = out if out.dtype == query.dtype else query.new_empty(out.shape)

    def by_request(x: Tensor | None) -> Tensor | None:
        return x if x is None or q_len == 1 else x.unflatten(0, (x.shape[0] // q_len, q_len))

    kernel(by_request(query), keys, *args, **options, lse=by_request(lse), out=by_request(written))
    if written is not out:
        out.copy_(written)
    if lse is not None and base2:
        lse.mul_(1 / math.log(2))
    return (out, lse) if return_lse else out
