#include "attention/host/arguments.h"

#include <cmath>

#include "attention/host/data_check.h"
#include "attention/host/workspace.h"

namespace fi::attention {
namespace {

// `dims` counts the dimensions up to the heads.
QueryView query_view(const Arg& arg, int dims, bool packed) {
  if (!arg) return {};
  if (dims == 3) return {arg.data, arg.stride(0), arg.stride(1), arg.stride(2)};
  return {arg.data, packed ? 0 : arg.stride(0), packed ? arg.stride(0) : 0, arg.stride(1)};
}

PagedView paged_view(const Arg& cache) {
  return {cache.data, cache.stride(0), cache.stride(1), cache.stride(2)};
}

int window(const Call& call, const char* name, int64_t keys) {
  if (keys < -1) call.fail(name, " is ", keys, ", but must be 0 or more, or -1 for no window");
  return keys < 0 ? kMaxKeys : lesser<int64_t>(keys, kMaxKeys);
}

}  // namespace

Arguments::Arguments(const char* op, const Tensor& q, bool packed)
    : call_(op, "q", q), packed_(packed), q_(call_.input("q", q)) {
  call_.need_dims(q_, 3, packed ? 3 : 4, packed ? "[T, Hq, D]" : "[B, Hq, D] or [B, q_len, Hq, D]");
  call_.need_dtype(q_, {DType::f16, DType::bf16, call_.on_gpu() ? DType::bf16 : DType::f32});
  call_.need_unit_stride(q_);
  if (q_.numel() / greater<int64_t>(q_.size(-1), 1) > kMaxKeys) {
    call_.fail("q has shape ", q_.shape, ", but the limit is 2^29 for its tokens times its heads");
  }
  p_.dtype = q_.dtype;
  p_.q = query_view(q_, q_.dim() - 1, packed);
  p_.q_aligned = q_.aligned(4);
  p_.max_q_len = q_.dim() == 4 ? q_.size(1) : 1;
  p_.causal = true;
}

void Arguments::last_query_columns(const Tensor& q_pe) {
  q_pe_ = call_.input("q_pe", q_pe);
  call_.need_dims(q_pe_, q_.dim(), q_.dim(), "q's shape with any last size");
  call_.need_shape(q_pe_, with_last(q_.shape, q_pe_.size(-1)));
  call_.need_dtype(q_pe_, {q_.dtype});
  call_.need_unit_stride(q_pe_);
  check_head_size(q_, kMaxLatentDim);
  if (q_pe_.size(-1) == 0) return;
  p_.q_pe = query_view(q_pe_, q_.dim() - 1, packed_);
  p_.q_aligned = p_.q_aligned && q_pe_.aligned(4);
}

void Arguments::check_head_size(const Arg& keys, int most) const {
  call_.need_unit_stride(keys);
  if (const int64_t dim = keys.size(-1); dim < 8 || dim % 8 || dim > most) {
    call_.fail(keys.name, " has head size ", dim, ", but needs a multiple of 8 from 8 to ", most);
  }
}

void Arguments::check_keys_and_values(int dims, const char* layout) const {
  for (const Arg* keys : {&k_, &v_}) {
    call_.need_dims(*keys, dims, dims, layout);
    check_head_size(*keys, kMaxHeadDim);
  }
  call_.need_dtype(k_, {q_.dtype, DType::e4m3});
  call_.need_dtype(v_, {k_.dtype});
}

void Arguments::describe_heads(int64_t kv_heads, int64_t value_dim) {
  if (kv_heads < 1 || q_.size(-2) % kv_heads) {
    call_.fail("q has ", q_.size(-2), " heads, but needs a multiple of ", k_.name, "'s ", kv_heads);
  }
  p_.kv_heads = kv_heads;
  p_.group = Divisor(q_.size(-2) / kv_heads);
  p_.head_dim = q_.size(-1) + (q_pe_ ? q_pe_.size(-1) : 0);
  p_.pe_first = q_.size(-1);
  p_.value_dim = value_dim;
  p_.cache_dtype = k_.dtype;
  p_.cache_aligned =
      k_.aligned(16) && v_.aligned(16) && (p_.head_dim | p_.value_dim) * size_of(k_.dtype) % 16 == 0;
}

void Arguments::describe_pages() {
  if (k_.size(0) > INT32_MAX || k_.size(1) < 1 || k_.size(1) > kMaxKeys) {
    call_.fail(k_.name, " has shape ", k_.shape, ", but needs fewer than 2^31 pages, of 1 to 2^29 tokens");
  }
  p_.pages = k_.size(0);
  p_.page_size = Divisor(k_.size(1));
}

void Arguments::paged_keys(const Tensor& k_cache, const Tensor& v_cache) {
  k_ = call_.input("k_cache", k_cache), v_ = call_.input("v_cache", v_cache);
  check_keys_and_values(4, "[pages, page_size, Hkv, D]");
  call_.need_shape(k_, {k_.size(0), k_.size(1), k_.size(2), q_.size(-1)});
  call_.need_shape(v_, {k_.size(0), k_.size(1), k_.size(2), v_.size(3)});
  describe_pages();
  describe_heads(k_.size(2), v_.size(3));
  p_.k = paged_view(k_);
  p_.v = paged_view(v_);
}

void Arguments::ragged_keys(const Tensor& k, const Tensor& v) {
  k_ = call_.input("k", k), v_ = call_.input("v", v);
  check_keys_and_values(3, "[Tk, Hkv, D]");
  call_.need_shape(k_, {k_.size(0), k_.size(1), q_.size(-1)});
  call_.need_shape(v_, {k_.size(0), k_.size(1), v_.size(2)});
  if (k_.size(0) > kMaxKeys) call_.fail("k has ", k_.size(0), " tokens, but the limit is 2^29");
  describe_heads(k_.size(1), v_.size(2));
  p_.k = {k_.data, 0, k_.stride(0), k_.stride(1)};
  p_.v = {v_.data, 0, v_.stride(0), v_.stride(1)};
  p_.pages = 1;
  p_.page_size = Divisor(kMaxKeys);
  p_.max_keys = k_.size(0);
}

void Arguments::latent_keys(const Tensor& kv_cache, int64_t value_dim, bool may_be_packed) {
  k_ = v_ = call_.input("kv_cache", kv_cache);
  call_.need_dims(k_, 3, 3, "[pages, page_size, D]");
  const int64_t columns = q_.size(-1) + (q_pe_ ? q_pe_.size(-1) : 0);
  if (may_be_packed && k_.dtype == DType::u8) {
    call_.need_unit_stride(k_);
    call_.need_shape(k_, {k_.size(0), k_.size(1), PackedRow::kBytes});
    if (columns != kMaxLatentDim)
      call_.fail("q has ", columns, " columns, q_pe's included, but a packed kv_cache needs ", kMaxLatentDim);
    if (value_dim != PackedRow::kValues)
      call_.fail("value_dim is ", value_dim, ", but a packed kv_cache needs ", PackedRow::kValues);
  } else {
    check_head_size(k_, kMaxLatentDim);
    call_.need_dtype(k_, {q_.dtype, DType::e4m3, may_be_packed ? DType::u8 : DType::e4m3});
    call_.need_shape(k_, {k_.size(0), k_.size(1), columns});
  }
  if (const int64_t most = lesser<int64_t>(k_.size(2), kMaxLatentValueDim);
      value_dim < 8 || value_dim % 8 || value_dim > most) {
    call_.fail("value_dim is ", value_dim, ", but must be a multiple of 8 from 8 to ", most);
  }
  if (q_.size(-2) > kMaxLatentHeads)
    call_.fail("q has ", q_.size(-2), " heads, but the limit is ", kMaxLatentHeads);
  describe_pages();
  describe_heads(1, value_dim);
  p_.k = p_.v = {k_.data, k_.stride(0), k_.stride(1), 0};
  p_.latent = true;
}

void Arguments::paged_requests(const Tensor& block_tables, const Tensor& seq_lens) {
  const Arg table = call_.input("block_tables", block_tables);
  call_.need_dtype(table, {DType::i32, DType::i64});
  call_.need_dims(table, 2, 2, "[B, max_pages]");
  const int64_t batch = packed_ ? table.size(0) : q_.size(0);
  call_.need_shape(table, {batch, table.size(1)});
  if (batch > kMaxKeys) call_.fail("block_tables has ", batch, " requests, but the limit is 2^29");
  p_.batch = batch;
  p_.table = {table.data, table.stride(1), table.dtype == DType::i64};
  p_.table_stride = table.stride(0);
  p_.max_keys = lesser<int64_t>(lesser<int64_t>(table.size(1), kMaxKeys) * p_.page_size.value, kMaxKeys);
  p_.seq_lens = call_.indices(call_.input("seq_lens", seq_lens), batch);
}

void Arguments::ragged_requests(const Tensor& cu_seqlens_k) {
  const Arg bounds = call_.input("cu_seqlens_k", cu_seqlens_k);
  p_.cu_seqlens_k = call_.indices(bounds, -1);
  if (bounds.size(0) < 1 || bounds.size(0) - 1 > kMaxKeys) {
    call_.fail("cu_seqlens_k has shape ", bounds.shape, ", but must be [B + 1], for 0 to 2^29 requests");
  }
  p_.batch = bounds.size(0) - 1;
}

void Arguments::sparse_requests(const Tensor& slots) {
  call_.need_dims(q_, 3, 3, "[T, H, D]");
  const Arg table = call_.input("slots", slots);
  call_.need_dtype(table, {DType::i32, DType::i64});
  call_.need_dims(table, 2, 2, "[T, k]");
  call_.need_shape(table, {q_.size(0), table.size(1)});
  if (table.size(1) > kMaxKeys) call_.fail("slots has ", table.size(1), " columns, but the limit is 2^29");
  if (k_.size(0) * k_.size(1) > INT32_MAX)
    call_.fail("kv_cache has shape ", k_.shape, ", but needs fewer than 2^31 slots");
  p_.batch = q_.size(0);
  p_.table = {table.data, table.stride(1), table.dtype == DType::i64};
  p_.table_stride = table.stride(0);
  p_.max_keys = table.size(1);
  p_.sparse = true;
  p_.pages *= p_.page_size.value;
  std::swap(p_.slots_per_page, p_.page_size);
}

void Arguments::packing(const Tensor& cu_seqlens_q, int64_t max_q_len, bool causal, int64_t window_right) {
  if (max_q_len < 0) call_.fail("max_q_len is ", max_q_len, ", but must be 0 or more");
  p_.cu_seqlens_q = call_.indices(call_.input("cu_seqlens_q", cu_seqlens_q), p_.batch + 1);
  p_.q_tokens = q_.size(0);
  p_.max_q_len = lesser(max_q_len, q_.size(0));
  p_.causal = causal;
  p_.window_right = window(call_, "window_right", window_right);
}

void Arguments::options(const Options& options) {
  p_.scale = options.scale.value_or(1 / std::sqrt(double(p_.head_dim)));
  if (!std::isfinite(p_.scale)) call_.fail("scale is ", *options.scale, ", but must be finite");
  p_.softcap = options.softcap;
  if (!std::isfinite(p_.softcap) || p_.softcap < 0) {
    call_.fail("softcap is ", options.softcap, ", but must be finite and positive, or 0 for none");
  }
  p_.window_left = window(call_, "window_left", options.window_left);
  p_.sinks = call_.floats(call_.input("sinks", options.sinks), q_.size(-2), q_.dtype);
  p_.k_scale = call_.scales(call_.input("k_scale", options.k_scale), p_.kv_heads,
                            call_.scale_factor("k_scale_factor", options.k_scale_factor));
  p_.v_scale = call_.scales(call_.input("v_scale", options.v_scale), p_.kv_heads,
                            call_.scale_factor("v_scale_factor", options.v_scale_factor));
  p_.kv_starts = call_.indices(call_.input("kv_starts", options.kv_starts), p_.batch);
  if (options.tactic < 0 || options.tactic >= Tactic::kCount) {
    call_.fail("tactic is ", options.tactic, ", but must be from 0 to ", Tactic::kCount - 1);
  }
  p_.tactic = Tactic::of(options.tactic);
  p_.batch_invariant = options.batch_invariant;
  if (p_.batch_invariant) p_.tactic.shape = Tactic::Shape::chosen;  // The rest of a tactic moves no bit then.
}

Tensor Arguments::run(const Results& results) {
  const std::vector<int64_t> out_shape = with_last(q_.shape, p_.value_dim);
  const Tensor result = results.out ? *results.out : call_.empty(out_shape, q_.dtype);
  const Arg out = call_.output("out", result), lse = call_.output("lse", results.lse);
  call_.need_dtype(out, {q_.dtype});
  call_.need_shape(out, out_shape);
  call_.need_unit_stride(out);
  call_.need_dtype(lse, {DType::f32});
  call_.need_shape(lse, q_.leading());
  for (const Arg* other : std::initializer_list<const Arg*>{&q_, &q_pe_, &k_, &v_})
    call_.need_apart(out, *other);
  // No kernel uses `scratch`. It stays in the schemas for the callers who pass it.
  if (results.scratch && !results.counters)
    call_.fail("scratch was given without counters, but a workspace needs those");
  const Arg counters = checked_counters(call_, results.counters);

  p_.out = query_view(out, q_.dim() - 1, packed_);
  p_.lse = query_view(lse, q_.dim() - 1, packed_);
  p_.out_aligned = out.aligned(4);
  if (q_.numel() > 0) launch(counters);
  return result;
}

void Arguments::launch(const Arg& counters) const {
  if (!call_.on_gpu()) {
    check_data(call_, p_);
    attend_cpu(p_);
  } else if constexpr (kWithCuda) {
    MaybeTensor own;
    const auto provide = [&](int64_t count) {
      if (!counters) own = call_.zeros({&count, 1}, DType::i32);
      return static_cast<uint32_t*>(counters ? counters.data : own->mutable_data_ptr());
    };
    attend_cuda(p_, std::ref(provide), call_.gpu());
  }
}

}  // namespace fi::attention
