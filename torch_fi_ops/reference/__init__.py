"""Eager definitions of the ops, with the signatures of their default overloads.

They say what the kernels compute and are meant to be read and tested against, not served: they
read lengths on the host and check no arguments. Arithmetic is fp32, or fp64 for fp64 inputs.
"""

from .attention import mla_decode, paged_decode, paged_prefill, ragged_prefill, sparse_mla
from .cache import append_cache, append_kv, append_packed, rope_append_kv
from .indexer import indexer_scores
from .linear import add_rmsnorm_linear, linear
from .linear_rope import add_rmsnorm_linear_rope_append_kv, linear_rope_append_kv
from .merge import merge_states
from .norm import add_rmsnorm, add_rmsnorm_quant, rmsnorm, rmsnorm_quant
from .sampling import sample, verify_draft
from .topk import topk, topk_sigmoid, topk_softmax, topk_sqrt_softplus

__all__ = [
    "add_rmsnorm",
    "add_rmsnorm_linear",
    "add_rmsnorm_linear_rope_append_kv",
    "add_rmsnorm_quant",
    "append_cache",
    "append_kv",
    "append_packed",
    "indexer_scores",
    "linear",
    "linear_rope_append_kv",
    "merge_states",
    "mla_decode",
    "paged_decode",
    "paged_prefill",
    "ragged_prefill",
    "rmsnorm",
    "rmsnorm_quant",
    "rope_append_kv",
    "sample",
    "sparse_mla",
    "topk",
    "topk_sigmoid",
    "topk_softmax",
    "topk_sqrt_softplus",
    "verify_draft",
]
