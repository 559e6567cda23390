"""The inference kernels of an LLM server as PyTorch ops. Importing this defines `torch.ops.fi`."""

from .attention import paged_decode, paged_prefill
from .cache import append_cache, append_kv
from .norm import rmsnorm
from .topk import topk, topk_sigmoid, topk_softmax
from .workspace import Workspace

__all__ = [
    "Workspace",
    "append_cache",
    "append_kv",
    "paged_decode",
    "paged_prefill",
    "rmsnorm",
    "topk",
    "topk_sigmoid",
    "topk_softmax",
]
