"""The public face of the all-reduce: its checks, and the choice between the kernels and torch.distributed."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import norm
from .._arguments import TYPE_ERRORS, check_types
from . import ops, peers
from .context import PeerContext, Shape
from .rendezvous import Rendezvous

DTYPES = torch.float16, torch.bfloat16, torch.float32
LONGEST_TIMEOUT = 1e6
BACKENDS = "auto", "peer_memory", "distributed"


class Communicator:
    """Sums activations over the ranks of a process group. It is a context manager that closes itself.

    Creating one is collective: every rank of `group` does so with the same arguments, but for the index of
    its device. Then they all make the same calls in the same order, one at a time.

    Args:
        max_tokens: The most rows that peer memory has room for. A longer call uses torch.distributed.
        hidden: The last size of every `x`.
        dtype: That of every `x`: fp16, bf16 or fp32.
        device: This rank's.
        group: Defaults to all ranks.
        timeout: How many seconds a call waits for another rank. NCCL keeps the group's own time-out.
        backend: "auto" uses peer memory if a trial all-reduce over it succeeds, and otherwise warns and uses
            torch.distributed. "peer_memory" raises instead, and "distributed" never tries it. None takes the
            environment variable FI_ALLREDUCE_BACKEND, or else "auto".

    Attributes:
        backend: "peer_memory" for the fused kernels, or else the group's backend, such as "gloo" or "nccl".
        rank: This rank's place in the group.
        world_size: The size of the group.
    """

    def __init__(
        self,
        max_tokens: int,
        hidden: int,
        dtype: torch.dtype,
        device: torch.device | str | int,
        group: dist.ProcessGroup | None = None,
        timeout: float = 60.0,
        *,
        backend: str | None = None,
    ) -> None:
        backend_name = "FI_ALLREDUCE_BACKEND" if backend is None else "backend"
        if backend is None:
            backend = os.environ.get("FI_ALLREDUCE_BACKEND") or "auto"
        group, device = _member_of(group), torch.device(device)
        timely = isinstance(timeout, int | float) and 0 < timeout <= LONGEST_TIMEOUT
        rendezvous = Rendezvous(group, timeout if timely else 0)
        # Agreement comes first, so that a bad argument on one rank is an error on all of them.
        rendezvous.agree(
            {
                "max_tokens": repr(max_tokens),
                "hidden": repr(hidden),
                "dtype": repr(dtype),
                "device": device.type,
                "timeout": repr(float(timeout) if timely else timeout),
                "backend": repr(backend),
                "FI_RMSNORM_NUM_WARPS": os.environ.get("FI_RMSNORM_NUM_WARPS", "unset"),
            }
        )
        group_backend = ops.backend_of(group, device) if device.type in ("cpu", "cuda") else None
        for name, value, good, need in (
            ("max_tokens", max_tokens, type(max_tokens) is int and max_tokens >= 0, "an int from 0 up"),
            ("hidden", hidden, type(hidden) is int and 0 < hidden <= 2**30, "an int from 1 to 2^30"),
            ("dtype", dtype, dtype in DTYPES, "torch.float16, torch.bfloat16 or torch.float32"),
            ("timeout", timeout, timely, f"more than 0 and at most {LONGEST_TIMEOUT:.0f} seconds"),
            (backend_name, backend, backend in BACKENDS, "'auto', 'peer_memory' or 'distributed'"),
            (
                "device",
                device.type,
                group_backend,
                "the CPU or a CUDA GPU, and one that the group has a backend for",
            ),
        ):
            if not good:
                raise ValueError(f"Communicator: {name} is {value!r}, but must be {need}")

        shape = Shape(group.size(), max_tokens, hidden, dtype)
        state = ops.new_state(device)
        context = None
        if backend != "distributed":
            context = peers.connect(rendezvous, shape, state.device, timeout, required=backend != "auto")
        self._start(shape, group.rank(), state, timeout, context, str(group_backend), group.group_name)

    def _start(
        self,
        shape: Shape,
        rank: int,
        state: Tensor,
        timeout: float,
        context: PeerContext | None,
        group_backend: str,
        group_name: str,
    ) -> None:
        self.world_size, self.max_tokens, self.hidden, self.dtype = shape
        self.rank, self.device, self.timeout = rank, state.device, float(timeout)
        self.backend = group_backend if context is None else "peer_memory"
        self._state, self._context, self._group_name, self._closed = state, context, group_name, False

    def allreduce(self, x: Tensor, *, oneshot: bool | None = None, out: Tensor | None = None) -> Tensor:
        """The sum of every rank's `x`.

        Args:
            x: `[..., hidden]`.
            oneshot: Whether the kernels use the one-shot or the two-shot algorithm. None chooses by size.
                Both give the same bits.
            out: Holds the sum if given. It may be `x`.
        """
        try:
            handle = self._handle_for("allreduce", x, oneshot)
            if handle is None:
                return self._sum_by_group(x, out)
            out = x.new_empty(x.shape) if out is None else out
            torch.ops.fi._allreduce.default(x, self._state, handle, oneshot, out)
            return out
        except TYPE_ERRORS:
            check_types(self.allreduce, locals())
            raise

    def allreduce_add_rmsnorm(
        self,
        x: Tensor,
        residual: Tensor,
        weight: Tensor | None,
        eps: float = 1e-6,
        *,
        weight_bias: float = 0.0,
        oneshot: bool | None = None,
        out: Tensor | None = None,
        new_residual: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`add_rmsnorm(self.allreduce(x), residual, ...)`, with the arguments of those two.

        Returns:
            `(out, new_residual)`.
        """
        try:
            handle = self._handle_for("allreduce_add_rmsnorm", x, oneshot)
            if handle is None:
                total = self._sum_by_group(x)
                return norm.add_rmsnorm(
                    total, residual, weight, eps, weight_bias=weight_bias, out=out, new_residual=new_residual
                )
            out = x.new_empty(x.shape) if out is None else out
            new_residual = x.new_empty(x.shape) if new_residual is None else new_residual
            torch.ops.fi._allreduce_add_rmsnorm.default(
                x, residual, weight, eps, weight_bias, self._state, handle, oneshot, out, new_residual
            )
            return out, new_residual
        except TYPE_ERRORS:
            check_types(self.allreduce_add_rmsnorm, locals())
            raise

    def allreduce_add_rmsnorm_quant(
        self,
        x: Tensor,
        residual: Tensor,
        weight: Tensor | None,
        eps: float = 1e-6,
        *,
        scale: Tensor | float | None = None,
        group_size: int = 0,
        dtype: torch.dtype | None = None,
        weight_bias: float = 0.0,
        oneshot: bool | None = None,
        q: Tensor | None = None,
        scales: Tensor | None = None,
        new_residual: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`add_rmsnorm_quant(self.allreduce(x), residual, ...)`, with the arguments of those two.

        Returns:
            `(q, scales, new_residual)`.
        """
        try:
            handle = self._handle_for("allreduce_add_rmsnorm_quant", x, oneshot)
            if handle is None:
                options: dict[str, Any]
                options = {
                    "scale": scale,
                    "group_size": group_size,
                    "dtype": dtype,
                    "weight_bias": weight_bias,
                }
                total = self._sum_by_group(x)
                return norm.add_rmsnorm_quant(
                    total, residual, weight, eps, **options, q=q, scales=scales, new_residual=new_residual
                )
            q = norm._new_q(x, dtype) if q is None else q
            scales = norm._new_scales(x, group_size) if scales is None else scales
            new_residual = x.new_empty(x.shape) if new_residual is None else new_residual
            tensor_and_factor = (scale, None) if isinstance(scale, Tensor) else (None, scale)
            inputs = x, residual, weight, eps, *tensor_and_factor, group_size, dtype, weight_bias
            torch.ops.fi._allreduce_add_rmsnorm_quant.default(
                *inputs, self._state, handle, oneshot, q, scales, new_residual
            )
            return q, scales, new_residual
        except TYPE_ERRORS:
            check_types(self.allreduce_add_rmsnorm_quant, locals())
            raise

    def check(self) -> None:
        """Raises RuntimeError if a call has given up on another rank. It does not wait for the GPU.

        Every call checks too, but a graph's replay cannot.
        """
        if self._closed:
            raise RuntimeError("Communicator: the communicator is closed")
        ops.check_group("Communicator", self._state)
        if self._context is not None:
            self._context.check()

    def close(self) -> None:
        """Waits for this rank's GPU and frees the buffers. It is not collective, and may be repeated.

        A CUDA graph that holds a call must not be replayed afterwards.
        """
        self._closed = True
        if self._context is not None:
            self._context.close()

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _handle_for(self, op: str, x: Tensor, oneshot: bool | None) -> int | None:
        """Checks a call. Returns the peer context's handle, or None if the process group carries it."""
        if self._closed:
            raise RuntimeError(f"{op}: the communicator is closed")
        if x.dim() == 0 or x.shape[-1] != self.hidden:
            raise ValueError(f"{op}: x has shape {list(x.shape)}, but must be [..., {self.hidden}]")
        if x.dtype != self.dtype or x.device != self.device:
            raise ValueError(f"{op}: x is {x.dtype} on {x.device}, but must be {self.dtype} on {self.device}")
        if oneshot is not None and not isinstance(oneshot, bool):
            raise ValueError(f"{op}: oneshot is {oneshot!r}, but must be None, True or False")
        if self._context is None:
            return None
        compiling = torch.compiler.is_compiling()
        if not compiling:
            ops.check_group(op, self._state)
        if x.numel() <= self.max_tokens * self.hidden:
            return self._context.handle
        if not compiling:
            self._context.check()
        return None

    def _sum_by_group(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = x.new_empty(x.shape)
        elif out.shape != x.shape:
            raise ValueError(
                f"allreduce: out has shape {list(out.shape)}, but must have shape {list(x.shape)}"
            )
        elif out.dtype != x.dtype or out.device != x.device:
            raise ValueError(
                f"allreduce: out is {out.dtype} on {out.device}, but must be {x.dtype} on {x.device}"
            )
        elif any(out.stride(i) == 0 and out.size(i) > 1 for i in range(out.dim())) and out.numel() > 0:
            raise ValueError(
                f"allreduce: out has strides {list(out.stride())}, "
                "but is written, so its elements must not overlap"
            )
        torch.ops.fi._allreduce_distributed.default(x, self._state, self._group_name, self.timeout, out)
        return out


def _member_of(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    if not dist.is_initialized():
        raise ValueError("Communicator: there is no group; call torch.distributed.init_process_group first")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"Communicator: group is {group!r}, but must be a process group that has this rank")
    return group
