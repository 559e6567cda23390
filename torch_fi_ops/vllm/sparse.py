"""Sparse MLA (DeepSeek V3.2, GLM-5): our indexer writes slots to vLLM's top-k buffer for `sparse_mla`.

vLLM's model writes both caches, in one launch with its norms and RoPE. Its common code expands prompts that
are no longer than the top-k, as for dense MLA, and shares a long prefill's tokens among the ranks (ShardQ).
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import CUDAGraphMode, VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.models.deepseek_v32.attention import DeepseekV32Attention
from vllm.platforms import current_platform
from vllm.utils.deep_gemm import mqa_logits_use_mx_scales
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    CommonAttentionMetadata,
    MultipleOf,
    max_decode_query_len,
)
from vllm.v1.attention.ops.metadata import compute_token_to_req_indices

import torch_fi_ops as fi

from . import indexer, workspace
from .common import FP8_CACHES, PACKED_CACHE, BaseBackend, extend, refuse
from .mla import MlaBackend, MlaBuilder, MlaImpl


@dataclass(kw_only=True)
class SparseMetadata(SparseMLACommonMetadata):
    max_model_len: int = 0
    shardq_runs: Tensor | None = None


class SparseBuilder(SparseMLACommonMetadataBuilder[SparseMetadata]):
    metadata_cls = SparseMetadata
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._init_reorder_batch_threshold(MlaBuilder.reorder_batch_threshold, supports_spec_as_decode=True)

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: VllmConfig, kv_cache_spec: Any) -> int:
        return max_decode_query_len(vllm_config)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> SparseMetadata:
        batch = super().build(common_prefix_len, common_attn_metadata, fast_build)
        batch.max_model_len = self.model_config.max_model_len
        if batch.shardq is not None:
            tokens = batch.shardq.local_token_ids_cpu + batch.shardq.num_decode_tokens
            starts = common_attn_metadata.query_start_loc_cpu.numpy()
            batch.shardq_runs = indexer.find_runs(tokens, starts, self.device)
        return batch

    def update_draft_decode_metadata(self, metadata: SparseMetadata) -> None:
        """The draft's prefill has written its own tokens' requests to the same buffer."""
        if tokens := metadata.num_decode_tokens:
            compute_token_to_req_indices(metadata.query_start_loc, metadata.req_id_per_token, tokens, tokens)


class SparseLayer:
    """Comes before vLLM's `DeepseekV32Attention`, which calls DeepGEMM's indexer by a function's name."""

    @eager_break_during_capture
    def _sparse_indexer_and_attn(self: Any, *args: Any) -> None:
        shared = self.skip_topk
        if self.indexer is not None and not shared:
            self._select(q=args[4], weights=args[6])
        self.skip_topk = True  # vLLM's method then goes straight to attention.
        try:
            super()._sparse_indexer_and_attn(*args)  # type: ignore[misc]
        finally:
            self.skip_topk = shared

    def _select(self: Any, q: Tensor, weights: Tensor) -> None:
        batch = get_attention_context(self.layer_name)[0]
        if batch is None:  # The profiling run has no cache.
            workspace.current(q.device)
            indexer.reserve_scores(len(q), self.indexer.max_model_len, q.device)
            return
        keys, _, k_cache, _ = get_attention_context(self.indexer.k_cache.prefix)
        everything = indexer.Queries(
            q, weights, batch.req_id_per_token, keys.block_table, keys.seq_lens, keys.query_start_loc
        )
        requests, tokens = batch.num_reqs, batch.num_actual_tokens
        if (shardq := batch.shardq) is not None:
            # The decodes come first, for every rank. This rank's share of the other tokens follows them.
            tokens = shardq.num_decode_tokens
            share = everything.runs(shardq.local_token_ids + tokens, batch.shardq_runs)
            indexer.select(share, k_cache, batch, self.topk_indices_buffer[tokens:])
            everything = everything.between(0, tokens)
        elif self._dense_mha_metadata_layer_name and self._use_sparse_mha(batch):
            # Expanded prompts need no slots, except in a draft model, whose next steps may reuse them.
            requests, tokens = batch.num_decodes, batch.num_decode_tokens
        indexer.select(everything.first(requests, tokens), k_cache, batch, self.topk_indices_buffer)


class SparseImpl(MlaImpl):
    is_sparse = True
    masked_mha_available = False  # That prefill would take our slots for positions.

    def __init__(self, **layer: Any) -> None:
        self.config = config = get_current_vllm_config()
        attention, sizes = config.attention_config, config.model_config.hf_text_config
        keys, scores = attention.resolve_indexer_kv_dtype("fp8"), attention.indexer_logits_dtype
        if layer["kv_cache_dtype"] in FP8_CACHES:  # As with FlashMLA, which vLLM would otherwise choose.
            layer["kv_cache_dtype"] = config.cache_config.cache_dtype = PACKED_CACHE
        # There vLLM writes other scales, or cannot compile its model's FP8 conversions.
        old_gpu = current_platform.is_cuda() and not current_platform.has_device_capability(89)
        features = {
            "sparse MLA on compute capability 10": mqa_logits_use_mx_scales(),
            "sparse MLA below compute capability 8.9": old_gpu,
            f"sparse MLA with indexer keys in {keys}": keys != "fp8",
            f"sparse MLA with indexer scores in {scores}": scores == "bfloat16",
            "an indexer whose heads are not of size 128": getattr(sizes, "index_head_dim", 128) != 128,
            "sparse_indexer_topk_backend": config.kernel_config.sparse_indexer_topk_backend != "auto",
            "sparse_mla_shard_q_mode": attention.sparse_mla_shard_q_mode != "default",
            "sparse MLA with a shared KV cache": layer["kv_sharing_target_layer_name"] is not None,
        }
        refuse(features, layer["kv_cache_dtype"])
        for name in ("topk_indices_buffer", "index_group_builder"):  # The layer has the buffer.
            layer.pop(name, None)
        super().__init__(**layer)

        ranks = config.parallel_config.tensor_parallel_size
        graphs = config.compilation_config.cudagraph_mode or CUDAGraphMode.NONE
        self.use_shardq = (
            attention.sparse_mla_shard_q
            and 1 < ranks <= 128 // self.num_heads
            and graphs.mixed_mode() != CUDAGraphMode.FULL
        )

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """The first call that comes once the layer around this is built, in draft models too."""
        layers = self.config.compilation_config.static_forward_context.values()
        (layer,) = (layer for layer in layers if getattr(layer, "impl", None) is self)
        known = type(layer) is DeepseekV32Attention or isinstance(layer, SparseLayer)
        model = self.config.model_config.architecture
        refuse({f"the sparse MLA of {model}, only DeepSeek V3.2's and GLM-5's": not known}, "auto")
        extend(layer, SparseLayer)
        layer.kv_cache_dtype, layer._fp8_kv_needs_view = self.kv_cache_dtype, False
        if layer.indexer is not None:
            extend(layer.indexer.k_cache, indexer.IndexerCache)

    def record_logical_topk_ready(self) -> None:
        """vLLM's back ends would now turn positions into slots, on a second stream."""

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: SparseMetadata,
        layer: Any,
    ) -> tuple[Tensor, None]:
        q, q_pe = q if isinstance(q, tuple) else (q, None)
        first = attn_metadata.topk_start
        out = fi.sparse_mla(
            q,
            kv_c_and_k_pe_cache,
            layer.topk_indices_buffer[first : first + len(q)],
            self.scale,
            value_dim=self.kv_lora_rank,
            q_pe=q_pe,
            workspace=workspace.current(q.device),
        )
        return out, None


class SparseBackend(MlaBackend):
    supported_kv_cache_dtypes = (*BaseBackend.supported_kv_cache_dtypes, PACKED_CACHE)

    @staticmethod
    def get_impl_cls() -> type[SparseImpl]:
        return SparseImpl

    @staticmethod
    def get_builder_cls() -> type[SparseBuilder]:
        return SparseBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(64)]  # The size of the indexer's pages.

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return False
