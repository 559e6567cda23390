"""vLLM's CPU worker, with stand-ins for the few compiled kernels that it needs. None of them is attention."""

from vllm.v1.worker.cpu_worker import CPUWorker  # isort: skip

import contextlib
from types import SimpleNamespace

import torch
import triton.language as tl
from engines import counted_ops
from sparse_models import quantise as quantise_rows
from triton.runtime import interpreter
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.kernels.linear import _POSSIBLE_FP8_KERNELS, PerTensorTorchFP8ScaledMMLinearKernel
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d
from vllm.model_executor.layers.rotary_embedding.common import ApplyRotaryEmb
from vllm.models.deepseek_v32 import attention as deepseek_v32
from vllm.platforms import PlatformEnum
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.workspace import init_workspace_manager


def experts(out, x, w13, w2, bias13, bias2, weights, ids, activation, isa, weights_on_input):
    assert not weights_on_input
    out.zero_()
    for expert in ids[ids >= 0].unique():
        rows, ranks = torch.where(ids == expert)
        y = torch.nn.functional.linear(x[rows], w13[expert], None if bias13 is None else bias13[expert])
        if activation == "swigluoai":
            gate, up = y[:, ::2].clamp(max=7), y[:, 1::2].clamp(-7, 7)
            y = gate * torch.sigmoid(1.702 * gate) * (up + 1)
        else:
            assert activation == "silu"
            gate, up = y.chunk(2, -1)
            y = torch.nn.functional.silu(gate) * up
        y = torch.nn.functional.linear(y, w2[expert], None if bias2 is None else bias2[expert])
        out.index_add_(0, rows, (y * weights[rows, ranks, None]).to(out.dtype))


def quantise(out, x, scale, groups):
    out.copy_((x / scale).clamp(-448, 448))


def convolve(x, states, weight, bias, activation, conv_state_indices):
    state = states[conv_state_indices]
    out = causal_conv1d.causal_conv1d_update_torch(x[..., None], state, weight, bias, activation)
    states[conv_state_indices] = state
    return out[..., 0]


def sparse_queries(positions, q_pe, angles, q, index_angles, nope, q_scale, weights, *factors, **options):
    """vLLM's `fused_q`, on which the interpreter would spend 0.2 s for each token."""

    def rotate(x, table, interleaved):
        return ApplyRotaryEmb.forward_static(x, *table[positions].chunk(2, -1), not interleaved)

    assert not options["quantize_mqa"]
    if q is not None:
        rotated = rotate(q[..., :64], index_angles, options["index_rope_interleave"])
        q, scales = quantise_rows(torch.cat([rotated, q[..., 64:]], -1))
        weights = weights * scales[..., 0] * factors[0] * factors[1]
    return q, weights, rotate(q_pe, angles, True)


def convert_float(x, source, target, rounding, interpreters=interpreter._convert_float):
    """The interpreter truncates to bf16, and loses the carry when it rounds to FP8."""
    types = {tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8), tl.bfloat16: (torch.bfloat16, torch.uint16)}
    if source != tl.float32 or target not in types:
        return interpreters(x, source, target, rounding)
    return torch.tensor(x).to(types[target][0]).view(types[target][1]).numpy()


def all_reduce(self, x, in_place=CpuCommunicator.all_reduce):
    """vLLM's op promises the compiler a new tensor, as its GPU communicators return."""
    return in_place(self, x.clone())


CpuCommunicator.all_reduce = all_reduce
interpreter._convert_float = convert_float
deepseek_v32.fused_q = sparse_queries
torch.cuda.is_current_stream_capturing = lambda: False
causal_conv1d.causal_conv1d_update_cpu = convolve
_POSSIBLE_FP8_KERNELS[PlatformEnum.CPU] = [PerTensorTorchFP8ScaledMMLinearKernel]
cpu_moe.cpu_fused_moe = experts
cpu_moe.cpu_prepack_moe_weight = lambda weight, isa: weight.data
router_factory.current_platform = SimpleNamespace(is_cpu=lambda: False)  # The routers that a GPU gets.
topk_topp_sampler.HAS_TRITON = False
library = torch.library.Library("_C", "FRAGMENT")
library.define("rotary_embedding() -> ()")  # A compiler pass looks it up.
library.define("static_scaled_fp8_quant(Tensor(a!) out, Tensor x, Tensor scale, int[]? groups) -> ()")
library.impl("static_scaled_fp8_quant", quantise, "CPU")
library.define("init_cpu_memory_env(int[] nodes) -> ()")
library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")


class Worker(CPUWorker):
    def init_device(self):
        super().init_device()
        init_workspace_manager(self.device)

    def start_counting(self):
        self.counting = contextlib.ExitStack()
        self.counts = self.counting.enter_context(counted_ops())

    def stop_counting(self):
        self.counting.close()
        return self.counts
