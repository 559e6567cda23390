# ruff: noqa: E501
"""The names, order and defaults of FlashInfer 0.7.8, which callers of the adapters depend on."""

import inspect

from expecttest import assert_expected_inline

from torch_fi_ops import flashinfer

MODULES = {name: value for name in flashinfer.__all__ if inspect.ismodule(value := getattr(flashinfer, name))}
ENTRY_POINTS = {
    f"{path}.{name}": value
    for path, module in MODULES.items()
    for name in module.__all__
    if inspect.isfunction(value := getattr(module, name))
} | {
    "comm.TRTLLMAllReduceFusionWorkspace": flashinfer.comm.TRTLLMAllReduceFusionWorkspace,
    "comm.mnnvl.TorchDistBackend": flashinfer.comm.mnnvl.TorchDistBackend,
}
CONSTANTS = {
    "topk.TopKTieBreak": flashinfer.TopKTieBreak,
    "comm.AllReduceFusionPattern": flashinfer.comm.AllReduceFusionPattern,
    "comm.QuantizationSFLayout": flashinfer.comm.QuantizationSFLayout,
}


def describe(function):
    """The signature without its annotations, and with enums as their numbers."""
    parameters = [
        p.replace(annotation=p.empty, default=getattr(p.default, "value", p.default))
        for p in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def numbers(constants):
    members = getattr(constants, "__members__", vars(constants))
    return {name: int(value) for name, value in sorted(members.items()) if not name.startswith("_")}


def test_signatures():
    lines = []
    for path, function in ENTRY_POINTS.items():
        home = function.__module__.split(".")[2]
        lines.append(path + (describe(function) if path.startswith(home) else f" is that of {home}"))
    lines += [f"{path} {numbers(constants)}" for path, constants in CONSTANTS.items()]
    lines.append(" ".join(name for name in flashinfer.__all__ if name not in MODULES))
    assert_expected_inline(
        "\n".join([*lines, ""]),
        """\
comm.allreduce_fusion(input, workspace, pattern, launch_with_pdl=False, trigger_completion_at_end=True, output=None, residual_out=None, norm_out=None, quant_out=None, scale_out=None, residual_in=None, rms_gamma=None, rms_eps=1e-06, scale_factor=None, layout_code=None, use_oneshot=None, fp32_acc=False, moe_reduction_device_num_experts=None, moe_reduction_scale_input=None, moe_reduction_active_experts_token_input=None, moe_reduction_token_input=None, expanded_idx_to_permuted_idx=None, expert_scale_factor=None, shared_expert_output=None, block_quant_group_size=None, weight_bias=0.0, *, moe_finalize_backend='trtllm')
comm.create_allreduce_fusion_workspace(backend='auto', world_size=None, rank=None, max_token_num=None, hidden_dim=None, dtype=None, gpus_per_node=None, comm_backend=None, force_oneshot_support=False, group=None, *, top_k=None, rms_eps=None, weight_bias=None, routed_scaling_factor=None, include_shared_expert=None, add_residual=None, write_residual_output=None, apply_rms_norm=None, output_dtype=None, dynamic_fp8=None, write_norm_output=None, config=None)
comm.trtllm_allreduce_fusion(allreduce_in, world_size, world_rank, token_num, hidden_dim, workspace_ptrs, launch_with_pdl, trigger_completion_at_end, fp32_acc, pattern_code, use_oneshot, allreduce_out, residual_in, residual_out, norm_out, quant_out, scale_out, rms_gamma, rms_eps, scale_factor, layout_code, metadata=None, block_quant_group_size=None, weight_bias=None)
comm.trtllm_create_ipc_workspace_for_all_reduce_fusion(tp_rank, tp_size, max_token_num, hidden_dim, use_fp32_lamport=False, group=None, create_metadata=False, comm_backend=None, use_symm_dev_mem=False)
comm.trtllm_destroy_ipc_workspace_for_all_reduce_fusion(workspace, group=None)
decode.get_trtllm_gen_multi_ctas_kv_counter_bytes is that of utils
decode.trtllm_batch_decode_with_kv_cache(query, kv_cache, workspace_buffer, block_tables, seq_lens, max_seq_len, bmm1_scale=1.0, bmm2_scale=1.0, window_left=-1, out=None, out_dtype=None, o_sf_scale=None, o_sf_vec_size=None, sinks=None, kv_layout='HND', enable_pdl=None, backend='auto', q_len_per_req=1, o_scale=1.0, mask=None, max_q_len=None, cum_seq_lens_q=None, skip_softmax_threshold_scale_factor=None, kv_cache_sf=None, uses_shared_paged_kv_idx=True, lse=None, return_lse=False, bmm1_scale_log2=None, multi_ctas_kv_counter_buffer=None, enable_block_sparse_attention=False, cp_world=1, cp_rank=0, causal_seqlens_kv_global=None, bf16q_fp8kv_transform_mode=None, request_order=None, request_order_plan=None, sparse_top_k=0, length_aware_schedule=False)
decode.trtllm_batch_decode_with_kv_cache_mla is that of mla
decode.xqa_batch_decode_with_kv_cache(query, kv_cache, workspace_buffer, block_tables, seq_lens, max_seq_len, bmm1_scale=1.0, bmm2_scale=1.0, window_left=-1, out=None, sinks=None, kv_layout='NHD', enable_pdl=None, q_len_per_req=1, o_scale=1.0, mask=None, kv_cache_sf=None, q_cu_seq_lens=None)
dsv3_ops.fused_topk_deepseek is that of fused_moe
fused_moe.fused_topk_deepseek(scores, bias, n_group, topk_group, topk, routed_scaling_factor, topk_values, topk_indices, launch_with_pdl=True, routing_replay_out=None, *, backend='default')
fused_moe.fused_topk_raw_logits(topk_weights, topk_ids, gating_output, renormalize=True)
mla.trtllm_batch_decode_with_kv_cache_mla(query, kv_cache, workspace_buffer, qk_nope_head_dim, kv_lora_rank, qk_rope_head_dim, block_tables, seq_lens, max_seq_len, sparse_mla_top_k=0, out=None, bmm1_scale=1.0, bmm2_scale=1.0, sinks=None, skip_softmax_threshold_scale_factor=None, enable_pdl=None, backend='auto', is_var_seq=True, uses_shared_paged_kv_idx=True, lse=None, return_lse=False, cute_dsl_impl='auto', kv_scale_format='auto', cum_seq_lens_q=None, max_q_len=None, multi_ctas_kv_counter_buffer=None, sparse_mla_top_k_lens=None, enable_dcp=False, cp_world=1, cp_rank=0, causal_seqlens_kv_global=None, use_fp16_softmax=None, return_lse_base=None, batch_invariant=False)
norm.fused_add_rmsnorm(input, residual, weight, eps=1e-06, enable_pdl=None)
norm.fused_add_rmsnorm_quant(out, input, residual, weight, scale, eps=1e-06, enable_pdl=None)
norm.gemma_fused_add_rmsnorm(input, residual, weight, eps=1e-06, enable_pdl=None)
norm.gemma_rmsnorm(input, weight, eps=1e-06, out=None, enable_pdl=None)
norm.rmsnorm(input, weight, eps=1e-06, out=None, enable_pdl=None, *, backend='auto')
norm.rmsnorm_quant(out, input, weight, scale, eps=1e-06, enable_pdl=None)
prefill.trtllm_batch_context_with_kv_cache(query, kv_cache, workspace_buffer, block_tables, seq_lens, max_q_len, max_kv_len, bmm1_scale, bmm2_scale, batch_size, cum_seq_lens_q, cum_seq_lens_kv, window_left=-1, out=None, out_dtype=None, o_sf_scale=None, o_sf_vec_size=None, kv_layout='HND', enable_pdl=None, sinks=None, kv_cache_sf=None, skip_softmax_threshold_scale_factor=None, uses_shared_paged_kv_idx=True, causal=True, lse=None, return_lse=False, multi_ctas_kv_counter_buffer=None, use_fp16_softmax=None, uses_spcompress=None, backend='trtllm-gen', window_right=-1, variable_window_token_starts=None, variable_window_token_ends=None)
prefill.trtllm_ragged_attention_deepseek(query, key, value, workspace_buffer, seq_lens, max_q_len, max_kv_len, bmm1_scale, bmm2_scale, o_sf_scale, batch_size, window_left, cum_seq_lens_q, cum_seq_lens_kv, enable_pdl, is_causal, return_lse, attention_sinks=None, skip_softmax_threshold_scale_factor=None, out=None, lse=None, sage_attn_sfs=(None, None, None, None), num_elts_per_sage_attn_blk=(0, 0, 0, 0), backend='trtllm-gen', q_seq_lens_cpu=None, kv_seq_lens_cpu=None, use_fp16_softmax=None, uses_spcompress=None, skip_all_rows_active_check=True)
sampling.chain_speculative_sampling(draft_probs, draft_token_ids, target_probs, maybe_output_accepted_token_num=None, maybe_output_emitted_draft_token_num=None, deterministic=True, generator=None, seed=None, offset=None)
sampling.min_p_sampling_from_probs(probs, min_p, indices=None, deterministic=True, generator=None, check_nan=False, seed=None, offset=None, return_valid=False, *, batch_invariant=False, out=None)
sampling.sampling_from_logits(logits, indices=None, deterministic=True, generator=None, check_nan=False, seed=None, offset=None, *, batch_invariant=False, temperature=None, return_logprob=False, out=None, logprob_out=None)
sampling.sampling_from_probs(probs, indices=None, deterministic=True, generator=None, check_nan=False, seed=None, offset=None, return_valid=False, *, batch_invariant=False, out=None)
sampling.top_k_sampling_from_probs(probs, top_k, indices=None, deterministic=True, generator=None, check_nan=False, seed=None, offset=None, return_valid=False, *, batch_invariant=False, out=None)
sampling.top_k_top_p_sampling_from_logits(logits, top_k, top_p, indices=None, filter_apply_order='top_k_first', deterministic=True, generator=None, check_nan=False, seed=None, offset=None, top_k_max=None, *, batch_invariant=False, temperature=None, return_logprob=False, return_kept_logprob=False, out=None, logprob_out=None, kept_logprob_out=None)
sampling.top_k_top_p_sampling_from_probs(probs, top_k, top_p, indices=None, filter_apply_order='top_k_first', deterministic=True, generator=None, check_nan=False, seed=None, offset=None, return_valid=False, top_k_max=None, *, batch_invariant=False, out=None)
sampling.top_p_sampling_from_probs(probs, top_p, indices=None, deterministic=True, generator=None, check_nan=False, seed=None, offset=None, return_valid=False, *, batch_invariant=False, out=None)
topk.top_k(input, k, sorted=False, deterministic=False, tie_break=0, dsa_graph_safe=False)
topk.top_k_page_table_transform(input, src_page_table, lengths, k, row_to_batch=None, deterministic=False, tie_break=0, dsa_graph_safe=False, row_starts=None, page_table_row_starts=None, *, page_size=1, out=None, out_raw_indices=None)
topk.top_k_ragged_transform(input, offsets, lengths, k, deterministic=False, tie_break=0, dsa_graph_safe=False, row_starts=None)
utils.get_trtllm_gen_multi_ctas_kv_counter_bytes(batch_size, num_qo_heads, sm_count)
comm.TRTLLMAllReduceFusionWorkspace(tp_size, tp_rank, max_token_num, hidden_dim, dtype=torch.float16, comm_backend=None, group=None)
comm.mnnvl.TorchDistBackend(group=None)
topk.TopKTieBreak {'LARGE': 2, 'NONE': 0, 'SMALL': 1}
comm.AllReduceFusionPattern {'kARResidualRMSNorm': 1, 'kARResidualRMSNormDynamicFP8Quant': 10, 'kARResidualRMSNormFP4Quant': 3, 'kARResidualRMSNormFP8Quant': 2, 'kARResidualRMSNormMXFP8Quant': 13, 'kARResidualRMSNormOutDynamicFP8Quant': 11, 'kARResidualRMSNormOutFP4Quant': 5, 'kARResidualRMSNormOutFP8Quant': 4, 'kARResidualRMSNormOutMXFP8Quant': 14, 'kARResidualRMSNormOutPerTokenGroupFP8PackedQuant': 9, 'kARResidualRMSNormPerTokenGroupFP8PackedQuant': 8, 'kAllReduce': 0, 'kMoEFinalizeARResidualRMSNorm': 7, 'kMoEFinalizeARResidualRMSNormFP8Quant': 12, 'kMoEReductionARResidualRMSNorm': 6}
comm.QuantizationSFLayout {'LINEAR': 2, 'SWIZZLED_128x4': 0, 'SWIZZLED_8x4': 1}
TopKTieBreak chain_speculative_sampling fused_add_rmsnorm fused_add_rmsnorm_quant fused_topk_deepseek fused_topk_raw_logits gemma_fused_add_rmsnorm gemma_rmsnorm min_p_sampling_from_probs rmsnorm rmsnorm_quant sampling_from_logits sampling_from_probs top_k top_k_page_table_transform top_k_ragged_transform top_k_sampling_from_probs top_k_top_p_sampling_from_logits top_k_top_p_sampling_from_probs top_p_sampling_from_probs
""",
    )
