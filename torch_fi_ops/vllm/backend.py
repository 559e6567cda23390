"""The class in vLLM's `CUSTOM` slot, which hands each layer to the dense, MLA or sparse MLA back end."""

from typing import Any, ClassVar

from vllm.v1.attention.backend import AttentionBackend

from .attention import DenseBackend
from .mla import MlaBackend

# vLLM refuses these too, but in its own abbreviations.
_REFUSED = {
    "use_mm_prefix": "bidirectional attention within image ranges (--language-model-only avoids it)",
    "use_dcp": "decode context parallelism",
    "use_pcp": "prefill context parallelism",
    "use_hisparse": "HiSparse",
}


class Backend(DenseBackend):
    """vLLM validates the slot's class for a layer, then loads the class that `full_cls_name` names.

    The choice is per layer because an MLA model may have a dense draft model.
    """

    _chosen: ClassVar[type[AttentionBackend]] = DenseBackend

    @classmethod
    def validate_configuration(cls, **layer: Any) -> list[str]:
        cls._chosen = MlaBackend if layer["use_mla"] else DenseBackend
        refused = [feature for flag, feature in _REFUSED.items() if layer[flag]]
        if layer["use_sparse"] and layer["use_mla"]:
            from .sparse import SparseBackend  # It imports vLLM's model of DeepSeek V3.2.

            cls._chosen = SparseBackend
            if layer["use_batch_invariant"]:
                refused.append("sparse MLA under VLLM_BATCH_INVARIANT")
        if not cls._chosen.supports_head_size(layer["head_size"]):
            refused.append(f"heads of size {layer['head_size']}")
        if not cls._chosen.supports_kv_cache_dtype(layer["kv_cache_dtype"]):
            refused.append(f"a KV cache in {layer['kv_cache_dtype']}")
        reasons = [f"torch_fi_ops does not support {feature}" for feature in refused]
        return reasons or cls._chosen.validate_configuration(**layer)

    @classmethod
    def full_cls_name(cls) -> tuple[str, str]:
        return cls._chosen.full_cls_name()
