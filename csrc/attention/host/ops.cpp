// The attention ops: which groups of arguments each one has, and their registration.
#include "attention/host/arguments.h"

namespace fi::attention {
namespace {

// `Out` is empty for the overload that allocates, and the `out` tensor for the other.
template <class... Out>
using Result = std::conditional_t<sizeof...(Out) == 0, Tensor, void>;

template <class... Out>
Result<Out...> paged_decode(Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_tables, Tensor seq_lens,
                            MaybeNumber scale, int64_t window_left, double softcap, MaybeTensor sinks,
                            MaybeTensor k_scale, MaybeTensor v_scale, MaybeNumber k_scale_factor,
                            MaybeNumber v_scale_factor, MaybeTensor kv_starts, MaybeTensor lse,
                            MaybeTensor scratch, MaybeTensor counters, bool batch_invariant, int64_t tactic,
                            Out... out) {
  Arguments a("paged_decode", q, false);
  a.paged_keys(k_cache, v_cache);
  a.paged_requests(block_tables, seq_lens);
  a.options({scale, window_left, softcap, sinks, k_scale, v_scale, k_scale_factor, v_scale_factor, kv_starts,
             batch_invariant, tactic});
  return Result<Out...>(a.run({MaybeTensor(out...), lse, scratch, counters}));
}

template <class... Out>
Result<Out...> paged_prefill(Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_tables, Tensor seq_lens,
                             Tensor cu_seqlens_q, int64_t max_q_len, bool causal, int64_t window_right,
                             MaybeNumber scale, int64_t window_left, double softcap, MaybeTensor sinks,
                             MaybeTensor k_scale, MaybeTensor v_scale, MaybeNumber k_scale_factor,
                             MaybeNumber v_scale_factor, MaybeTensor kv_starts, MaybeTensor lse,
                             MaybeTensor scratch, MaybeTensor counters, bool batch_invariant, int64_t tactic,
                             Out... out) {
  Arguments a("paged_prefill", q, true);
  a.paged_keys(k_cache, v_cache);
  a.paged_requests(block_tables, seq_lens);
  a.packing(cu_seqlens_q, max_q_len, causal, window_right);
  a.options({scale, window_left, softcap, sinks, k_scale, v_scale, k_scale_factor, v_scale_factor, kv_starts,
             batch_invariant, tactic});
  return Result<Out...>(a.run({MaybeTensor(out...), lse, scratch, counters}));
}

template <class... Out>
Result<Out...> ragged_prefill(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k,
                              int64_t max_q_len, bool causal, int64_t window_right, MaybeNumber scale,
                              int64_t window_left, double softcap, MaybeTensor sinks, MaybeTensor k_scale,
                              MaybeTensor v_scale, MaybeNumber k_scale_factor, MaybeNumber v_scale_factor,
                              MaybeTensor lse, MaybeTensor scratch, MaybeTensor counters,
                              bool batch_invariant, int64_t tactic, Out... out) {
  Arguments a("ragged_prefill", q, true);
  a.ragged_keys(k, v);
  a.ragged_requests(cu_seqlens_k);
  a.packing(cu_seqlens_q, max_q_len, causal, window_right);
  a.options({scale, window_left, softcap, sinks, k_scale, v_scale, k_scale_factor, v_scale_factor,
             std::nullopt, batch_invariant, tactic});
  return Result<Out...>(a.run({MaybeTensor(out...), lse, scratch, counters}));
}

template <class... Out>
Result<Out...> mla_decode(Tensor q, Tensor kv_cache, Tensor block_tables, Tensor seq_lens, double scale,
                          int64_t value_dim, MaybeTensor q_pe, MaybeTensor cu_seqlens_q,
                          std::optional<int64_t> max_q_len, MaybeTensor sinks, MaybeTensor k_scale,
                          MaybeTensor v_scale, MaybeNumber k_scale_factor, MaybeNumber v_scale_factor,
                          MaybeTensor lse, MaybeTensor scratch, MaybeTensor counters, bool batch_invariant,
                          int64_t tactic, Out... out) {
  Arguments a("mla_decode", q, cu_seqlens_q.has_value());
  if (cu_seqlens_q.has_value() != max_q_len.has_value()) {
    a.call().fail(
        max_q_len ? "max_q_len was given without cu_seqlens_q" : "cu_seqlens_q was given without max_q_len",
        ", but ragged queries need both");
  }
  if (q_pe) a.last_query_columns(*q_pe);
  a.latent_keys(kv_cache, value_dim, false);
  a.paged_requests(block_tables, seq_lens);
  if (cu_seqlens_q) a.packing(*cu_seqlens_q, *max_q_len, true, -1);
  a.options({scale, -1, 0, sinks, k_scale, v_scale, k_scale_factor, v_scale_factor, std::nullopt,
             batch_invariant, tactic});
  return Result<Out...>(a.run({MaybeTensor(out...), lse, scratch, counters}));
}

template <class... Out>
Result<Out...> sparse_mla(Tensor q, Tensor kv_cache, Tensor slots, double scale, int64_t value_dim,
                          MaybeTensor q_pe, MaybeTensor sinks, MaybeTensor k_scale, MaybeTensor v_scale,
                          MaybeNumber k_scale_factor, MaybeNumber v_scale_factor, MaybeTensor lse,
                          MaybeTensor scratch, MaybeTensor counters, bool batch_invariant, int64_t tactic,
                          Out... out) {
  Arguments a("sparse_mla", q, false);
  if (q_pe) a.last_query_columns(*q_pe);
  a.latent_keys(kv_cache, value_dim, true);
  a.sparse_requests(slots);
  a.options({scale, -1, 0, sinks, k_scale, v_scale, k_scale_factor, v_scale_factor, std::nullopt,
             batch_invariant, tactic});
  return Result<Out...>(a.run({MaybeTensor(out...), lse, scratch, counters}));
}

void register_ops(Library& m) {
  m.impl("paged_decode", TORCH_BOX(&paged_decode<>));
  m.impl("paged_decode.out", TORCH_BOX(&paged_decode<Tensor>));
  m.impl("paged_prefill", TORCH_BOX(&paged_prefill<>));
  m.impl("paged_prefill.out", TORCH_BOX(&paged_prefill<Tensor>));
  m.impl("ragged_prefill", TORCH_BOX(&ragged_prefill<>));
  m.impl("ragged_prefill.out", TORCH_BOX(&ragged_prefill<Tensor>));
  m.impl("mla_decode", TORCH_BOX(&mla_decode<>));
  m.impl("mla_decode.out", TORCH_BOX(&mla_decode<Tensor>));
  m.impl("sparse_mla", TORCH_BOX(&sparse_mla<>));
  m.impl("sparse_mla.out", TORCH_BOX(&sparse_mla<Tensor>));
}

}  // namespace

FI_REGISTER(register_ops)

}  // namespace fi::attention
