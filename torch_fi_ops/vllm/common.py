"""What the back ends and the parts have in common."""

import functools
from typing import Any

import torch
from torch import nn
from vllm import envs
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm.config import CompilationMode, VllmConfig
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

DTYPES = [torch.float16, torch.bfloat16] + [torch.float32] * current_platform.is_cpu()
FP8_CACHES = ("fp8", "fp8_e4m3")
PACKED_CACHE = "fp8_ds_mla"  # Only the sparse back end lists it.
MAX_ROWS = 64  # `fi.linear` has a kernel of its own up to here. Larger steps keep vLLM's layers.


class BaseBackend(AttentionBackend):
    supported_dtypes = DTYPES
    supported_kv_cache_dtypes: tuple[str, ...] = ("auto", "float16", "bfloat16", *FP8_CACHES)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks it up in its enum.

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        # Any size works, but vLLM gives some layers the least that is listed, and small pages are slow.
        return [MultipleOf(16)]

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return capability.major >= 8

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


def refuse(features: dict[str, Any], kv_cache_dtype: str) -> None:
    """Raises if a layer that vLLM is building has any of these features, or a cache that we cannot read."""
    # While vLLM builds a model, torch's default dtype is the model's.
    model_dtype = str(torch.get_default_dtype()).removeprefix("torch.")
    readable = kv_cache_dtype in ("auto", model_dtype, *FP8_CACHES)
    readable |= kv_cache_dtype == PACKED_CACHE and model_dtype != "float16"  # Its last columns are bf16.
    features = features | {f"a KV cache in {kv_cache_dtype} for a model in {model_dtype}": not readable}
    if found := [name for name, present in features.items() if present]:
        raise ValueError(
            f"torch_fi_ops does not support {' or '.join(found)}: leave out --attention-backend CUSTOM"
        )


def extend(instance: Any, subclass: type) -> Any:
    """Gives one of vLLM's objects the methods of `subclass`. It keeps its state, and its class as a base."""
    base: type = type(instance)
    instance.__class__ = _derive(subclass, base)
    return instance


@functools.cache
def _derive(subclass: type, base: type) -> type:
    if issubclass(base, subclass):
        return base
    # Python lets an object change only to a class whose first base has the object's layout.
    first = type(base.__name__, (base,), {})
    return type(base.__name__, (first, subclass, base), {})


def has_pass(config: VllmConfig) -> bool:
    """Whether our pass runs. Under batch invariance, a token's bits must not depend on its step's size."""
    compilation = config.compilation_config
    ranges = compilation.mode == CompilationMode.VLLM_COMPILE and compilation.backend == "inductor"
    return ranges and not envs.VLLM_BATCH_INVARIANT


def compiled_modules(config: VllmConfig, model: nn.Module) -> list[Any]:
    """The modules whose graphs our pass rewrites."""
    wrappers = (module for module in model.modules() if isinstance(module, TorchCompileWithNoGuardsWrapper))
    return [module for module in wrappers if has_pass(config) and not getattr(module, "do_not_compile", True)]
