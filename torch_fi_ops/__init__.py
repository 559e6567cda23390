"""The inference kernels of an LLM server as PyTorch ops. Importing this defines `torch.ops.fi`."""

from . import _value_errors
from .attention import mla_decode, paged_decode, paged_prefill, ragged_prefill
from .cache import append_cache, append_kv, append_packed, rope_append_kv
from .comm import Communicator
from .indexer import indexer_scores
from .linear import add_rmsnorm_linear, linear
from .linear_rope import add_rmsnorm_linear_rope_append_kv, linear_rope_append_kv
from .merge import merge_states
from .norm import add_rmsnorm, add_rmsnorm_quant, gemma_add_rmsnorm, gemma_rmsnorm, rmsnorm, rmsnorm_quant
from .sampling import sample, verify_draft
from .sparse_attention import sparse_mla
from .topk import topk, topk_sigmoid, topk_softmax, topk_sqrt_softplus
from .tuning import autotune
from .version import __version__
from .workspace import Workspace

_value_errors.restore()

__all__ = [
    "Communicator",
    "Workspace",
    "__version__",
    "add_rmsnorm",
    "add_rmsnorm_linear",
    "add_rmsnorm_linear_rope_append_kv",
    "add_rmsnorm_quant",
    "append_cache",
    "append_kv",
    "append_packed",
    "autotune",
    "gemma_add_rmsnorm",
    "gemma_rmsnorm",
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
