// paged_decode and paged_prefill: checks, allocation and registration.
#include <cmath>

#include "attention/params.h"
#include "attention/workspace.h"
#include "host/call.h"

namespace fi::attention {
namespace {

struct Paged {
  const Tensor &q, &k_cache, &v_cache, &block_tables, &seq_lens;
};

// How a prefill's requests lie in q.
struct Packing {
  const Tensor& cu_seqlens_q;
  int64_t max_q_len;
  bool causal;
};

struct Options {
  std::optional<double> scale;
  int64_t window_left;
  double softcap;
  const MaybeTensor &sinks, &k_scale, &v_scale, &kv_starts, &lse, &scratch, &counters;
};

// `dims` counts the dimensions up to the heads.
QueryView query_view(const Arg& arg, int dims, bool packed) {
  if (!arg) return {};
  if (dims == 3) return {arg.data, arg.stride(0), arg.stride(1), arg.stride(2)};
  return {arg.data, packed ? 0 : arg.stride(0), packed ? arg.stride(0) : 0, arg.stride(1)};
}

PagedView paged_view(const Arg& cache) { return {cache.data, cache.stride(0), cache.stride(1), cache.stride(2)}; }

void describe_caches(const Call& call, const Arg& q, const Arg& k, const Arg& v, Params& p) {
  for (const Arg* cache : {&k, &v}) {
    call.need_dims(*cache, 4, 4, "[pages, page_size, Hkv, D]");
    call.need_unit_stride(*cache);
    if (const int64_t dim = cache->size(3); dim < 8 || dim % 8 || dim > kMaxHeadDim) {
      call.fail(cache->name, " has head size ", dim, ", but needs a multiple of 8 from 8 to ", kMaxHeadDim);
    }
  }
  call.need_dtype(k, {q.dtype, DType::e4m3});
  call.need_dtype(v, {k.dtype});
  call.need_shape(k, {k.size(0), k.size(1), k.size(2), q.size(-1)});
  call.need_shape(v, {k.size(0), k.size(1), k.size(2), v.size(3)});
  if (k.size(0) > INT32_MAX || k.size(1) < 1 || k.size(1) > kMaxKeys) {
    call.fail("k_cache has shape ", k.shape, ", but needs fewer than 2^31 pages, of 1 to 2^29 tokens");
  }
  if (k.size(2) < 1 || q.size(-2) % k.size(2)) {
    call.fail("q has ", q.size(-2), " heads, but needs a multiple of k_cache's ", k.size(2));
  }
  p.k = paged_view(k);
  p.v = paged_view(v);
  p.pages = k.size(0);
  p.page_size = Divisor(k.size(1));
  p.kv_heads = k.size(2);
  p.group = Divisor(q.size(-2) / k.size(2));
  p.head_dim = k.size(3);
  p.value_dim = v.size(3);
  p.cache_dtype = k.dtype;
  p.cache_aligned = k.aligned(16) && v.aligned(16) && (p.head_dim | p.value_dim) * size_of(k.dtype) % 16 == 0;
}

void describe_requests(const Call& call, const Arg& q, const Paged& in, const Packing* packing, Params& p) {
  const Arg table = call.input("block_tables", in.block_tables);
  call.need_dtype(table, {DType::i32, DType::i64});
  call.need_dims(table, 2, 2, "[B, max_pages]");
  const int64_t batch = packing ? table.size(0) : q.size(0);
  call.need_shape(table, {batch, table.size(1)});
  if (batch > kMaxKeys) call.fail("block_tables has ", batch, " requests, but the limit is 2^29");
  p.batch = batch;
  p.table = {table.data, table.stride(1), table.dtype == DType::i64};
  p.table_stride = table.stride(0);
  p.max_keys = lesser<int64_t>(lesser<int64_t>(table.size(1), kMaxKeys) * p.page_size.value, kMaxKeys);
  p.seq_lens = call.indices(call.input("seq_lens", in.seq_lens), batch);
  p.causal = !packing || packing->causal;
  if (packing) {
    if (packing->max_q_len < 0) call.fail("max_q_len is ", packing->max_q_len, ", but must be 0 or more");
    p.cu_seqlens_q = call.indices(call.input("cu_seqlens_q", packing->cu_seqlens_q), batch + 1);
    p.q_tokens = q.size(0);
    p.max_q_len = lesser(packing->max_q_len, q.size(0));
  } else {
    p.max_q_len = q.dim() == 4 ? q.size(1) : 1;
  }
}

void describe_options(const Call& call, const Arg& q, const Options& options, Params& p) {
  p.scale = options.scale.value_or(1 / std::sqrt(double(p.head_dim)));
  if (!std::isfinite(p.scale)) call.fail("scale is ", *options.scale, ", but must be finite");
  p.softcap = options.softcap;
  if (!std::isfinite(p.softcap) || p.softcap < 0) {
    call.fail("softcap is ", options.softcap, ", but must be finite and positive, or 0 for none");
  }
  if (options.window_left < -1) {
    call.fail("window_left is ", options.window_left, ", but must be 0 or more, or -1 for no window");
  }
  p.window_left = options.window_left < 0 ? kMaxKeys : lesser<int64_t>(options.window_left, kMaxKeys);
  p.sinks = call.floats(call.input("sinks", options.sinks), q.size(-2), q.dtype);
  p.k_scale = call.scales(call.input("k_scale", options.k_scale), p.kv_heads);
  p.v_scale = call.scales(call.input("v_scale", options.v_scale), p.kv_heads);
  p.kv_starts = call.indices(call.input("kv_starts", options.kv_starts), p.batch);
}

// Only the CPU can look at the data without a sync.
void check_data(const Call& call, const Params& p) {
  if (p.packed() && p.batch == 0 && (p.cu_seqlens_q[0] < 0 || p.cu_seqlens_q[0] > p.q_tokens)) {
    call.fail("cu_seqlens_q[0] is ", p.cu_seqlens_q[0], ", but must be within q's ", p.q_tokens, " rows");
  }
  for (int i = 0; i < p.batch; ++i) {
    const Request r = read_request(p, i);
    if (r.fault == Fault::length) {
      call.fail("seq_lens[", i, "] is ", p.seq_lens[i], ", but must be from 0 to the ", p.max_keys,
                " tokens that a row of block_tables holds");
    } else if (r.fault == Fault::offsets) {
      call.fail("cu_seqlens_q goes from ", p.cu_seqlens_q[i], " to ", p.cu_seqlens_q[i + 1], " at request ", i,
                ", but must not fall, nor leave q's ", p.q_tokens, " rows");
    } else if (r.fault == Fault::too_many_queries) {
      call.fail("cu_seqlens_q gives request ", i, " ", r.q_len, " queries, but max_q_len is ", p.max_q_len);
    }
    if (r.q_len == 0 || r.first_key == r.length) continue;
    const Indices pages = table_row(p, i);
    for (int j = p.page_size.quotient(r.first_key); j <= p.page_size.quotient(r.length - 1); ++j) {
      if (pages[j] < 0 || pages[j] >= p.pages) {
        call.fail("block_tables[", i, ", ", j, "] is ", pages[j], ", but must be one of the cache's ", p.pages,
                  " pages");
      }
    }
  }
}

void run(const Call& call, const Params& p, const Arg& counters) {
  if (!call.on_gpu()) {
    check_data(call, p);
    attend_cpu(p);
  } else if constexpr (kWithCuda) {
    MaybeTensor own;
    const auto provide = [&](int64_t count) {
      if (!counters) own = call.zeros({&count, 1}, DType::i32);
      return static_cast<uint32_t*>(counters ? counters.data : own->mutable_data_ptr());
    };
    attend_cuda(p, std::ref(provide), call.gpu());
  }
}

Tensor attend(const char* op, const Paged& in, const Packing* packing, const Options& options,
              const MaybeTensor& given_out) {
  const Call call(op, "q", in.q);
  const Arg q = call.input("q", in.q), k = call.input("k_cache", in.k_cache), v = call.input("v_cache", in.v_cache);
  call.need_dims(q, 3, packing ? 3 : 4, packing ? "[T, Hq, D]" : "[B, Hq, D] or [B, q_len, Hq, D]");
  call.need_dtype(q, {DType::f16, DType::bf16, call.on_gpu() ? DType::bf16 : DType::f32});
  call.need_unit_stride(q);
  Params p{};
  describe_caches(call, q, k, v, p);
  if (q.numel() / p.head_dim > kMaxKeys) {
    call.fail("q has shape ", q.shape, ", but the limit is 2^29 for its tokens times its heads");
  }
  describe_requests(call, q, in, packing, p);
  describe_options(call, q, options, p);

  const std::vector<int64_t> out_shape = with_last(q.shape, p.value_dim);
  const Tensor result = given_out ? *given_out : call.empty(out_shape, q.dtype);
  const Arg out = call.output("out", result), lse = call.output("lse", options.lse);
  call.need_dtype(out, {q.dtype});
  call.need_shape(out, out_shape);
  call.need_unit_stride(out);
  call.need_dtype(lse, {DType::f32});
  call.need_shape(lse, q.leading());
  for (const Arg* other : {&q, &k, &v}) {
    call.need_apart(out, *other);
    call.need_apart(lse, *other);
  }
  call.need_apart(lse, out);
  const Arg counters = call.output("counters", options.counters);
  check_workspace(call, call.output("scratch", options.scratch), counters, {&q, &k, &v, &out, &lse});

  p.dtype = q.dtype;
  p.q = query_view(q, q.dim() - 1, packing);
  p.out = query_view(out, q.dim() - 1, packing);
  p.lse = query_view(lse, q.dim() - 1, packing);
  p.q_aligned = q.aligned(4);
  p.out_aligned = out.aligned(4);
  if (q.numel() > 0) run(call, p, counters);
  return result;
}

// `Out` is empty for the overload that allocates, and the `out` tensor for the other.
template <class... Out>
using Result = std::conditional_t<sizeof...(Out) == 0, Tensor, void>;

template <class... Out>
Result<Out...> paged_decode(Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_tables, Tensor seq_lens,
                            std::optional<double> scale, int64_t window_left, double softcap, MaybeTensor sinks,
                            MaybeTensor k_scale, MaybeTensor v_scale, MaybeTensor kv_starts, MaybeTensor lse,
                            MaybeTensor scratch, MaybeTensor counters, Out... out) {
  const Options options{scale, window_left, softcap, sinks, k_scale, v_scale, kv_starts, lse, scratch, counters};
  const Paged in{q, k_cache, v_cache, block_tables, seq_lens};
  return Result<Out...>(attend("paged_decode", in, nullptr, options, MaybeTensor(out...)));
}

template <class... Out>
Result<Out...> paged_prefill(Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_tables, Tensor seq_lens,
                             Tensor cu_seqlens_q, int64_t max_q_len, bool causal, std::optional<double> scale,
                             int64_t window_left, double softcap, MaybeTensor sinks, MaybeTensor k_scale,
                             MaybeTensor v_scale, MaybeTensor kv_starts, MaybeTensor lse, MaybeTensor scratch,
                             MaybeTensor counters, Out... out) {
  const Options options{scale, window_left, softcap, sinks, k_scale, v_scale, kv_starts, lse, scratch, counters};
  const Paged in{q, k_cache, v_cache, block_tables, seq_lens};
  const Packing packing{cu_seqlens_q, max_q_len, causal};
  return Result<Out...>(attend("paged_prefill", in, &packing, options, MaybeTensor(out...)));
}

void register_ops(Library& m) {
  m.impl("paged_decode", TORCH_BOX(&paged_decode<>));
  m.impl("paged_decode.out", TORCH_BOX(&paged_decode<Tensor>));
  m.impl("paged_prefill", TORCH_BOX(&paged_prefill<>));
  m.impl("paged_prefill.out", TORCH_BOX(&paged_prefill<Tensor>));
}

}  // namespace

FI_REGISTER(register_ops)

}  // namespace fi::attention
