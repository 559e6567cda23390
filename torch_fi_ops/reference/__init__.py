"""Eager definitions of the ops, with the signatures of their default overloads.

They say what the kernels compute and are meant to be read and tested against, not served: they
read lengths on the host and check no arguments. Arithmetic is fp32, or fp64 for fp64 inputs.
"""

from .attention import paged_decode, paged_prefill
from .cache import append_cache, append_kv
from .norm import rmsnorm
from .topk import topk, topk_sigmoid, topk_softmax

__all__ = [
    "append_cache",
    "append_kv",
    "paged_decode",
    "paged_prefill",
    "rmsnorm",
    "topk",
    "topk_sigmoid",
    "topk_softmax",
]
