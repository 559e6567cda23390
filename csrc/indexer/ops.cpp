// indexer_scores: checks, allocation and registration.
#include "cache/key_pages.h"
#include "host/call.h"
#include "indexer/params.h"

namespace fi::indexer {
namespace {

struct Inputs {
  const Tensor &q, &weights, &k_cache, &block_tables, &seq_lens, &cu_seqlens_q;
  int64_t max_len;
};

void describe_queries(const Call& call, const Inputs& in, Params& p) {
  const Arg q = call.input("q", in.q), weights = call.input("weights", in.weights);
  call.need_dims(q, 3, 3, "[T, H, 128]");
  call.need_dtype(q, {DType::e4m3, DType::f16, DType::bf16, call.on_gpu() ? DType::bf16 : DType::f32});
  call.need_shape(q, with_last(q.shape, kDim));
  call.need_unit_stride(q);
  if (q.size(1) < 1 || q.size(1) > kMaxHeads)
    call.fail("q has ", q.size(1), " heads, but needs 1 to ", kMaxHeads);
  if (q.size(0) > kMaxKeys) call.fail("q has ", q.size(0), " tokens, but the limit is 2^29");
  call.need_dtype(weights, {DType::f32});
  call.need_shape(weights, q.leading());
  call.need_unit_stride(weights);
  p.q = {q.data, q.stride(0), q.stride(1)};
  p.weights = {weights.data, weights.stride(0), sizeof(float)};
  p.dtype = q.dtype;
  p.tokens = q.size(0);
  p.heads = q.size(1);
  p.q_aligned = q.aligned(16);
}

void describe_keys(const Call& call, const Inputs& in, Params& p) {
  const Arg cache = call.input("k_cache", in.k_cache), table = call.input("block_tables", in.block_tables);
  call.need_dtype(cache, {DType::u8});
  call.need_dims(cache, 3, 3, "[pages, page_size, 132]");
  call.need_shape(cache, with_last(cache.shape, cache::kKeyBytes));
  if (cache.size(0) > INT32_MAX || cache.size(1) < 1 || cache.size(1) > 1 << 23)
    call.fail("k_cache has shape ", cache.shape, ", but needs fewer than 2^31 pages, of 1 to 2^23 tokens");
  cache::need_whole_pages(call, cache);
  p.cache = cache.data;
  p.page_stride = cache.stride(0);
  p.pages = cache.size(0);
  p.page_size = Divisor(cache.size(1));
  p.cache_aligned = (reinterpret_cast<uintptr_t>(p.cache) | p.page_stride) % 16 == 0;

  call.need_dtype(table, {DType::i32, DType::i64});
  call.need_dims(table, 2, 2, "[B, max_pages]");
  if (table.size(0) > kMaxKeys)
    call.fail("block_tables has ", table.size(0), " requests, but the limit is 2^29");
  p.batch = table.size(0);
  p.table = {table.data, table.stride(1), table.dtype == DType::i64};
  p.table_stride = table.stride(0);
  p.seq_lens = call.indices(call.input("seq_lens", in.seq_lens), p.batch);
  p.cu_seqlens_q = call.indices(call.input("cu_seqlens_q", in.cu_seqlens_q), p.batch + 1);
  if (in.max_len < 0 || in.max_len > kMaxKeys)
    call.fail("max_len is ", in.max_len, ", but must be from 0 to 2^29");
  p.max_keys = lesser(lesser(table.size(1), in.max_len) * cache.size(1), in.max_len);
}

void check_data(const Call& call, const Params& p) {
  for (int i = 0; i < p.batch; ++i) {
    const int64_t begin = p.cu_seqlens_q[i], end = p.cu_seqlens_q[i + 1];
    if (begin < 0 || end < begin || end > p.tokens) {
      call.fail("cu_seqlens_q goes from ", begin, " to ", end, " at request ", i,
                ", but must not fall, nor leave q's ", p.tokens, " rows");
    }
    const Request r = Request::read(p, i);
    if (r.length == kBadLength) {
      call.fail("seq_lens[", i, "] is ", p.seq_lens[i], ", but must be from 0 to ", p.max_keys,
                ", the less of max_len and the tokens that a row of block_tables holds");
    }
    const Indices pages = p.table_row(i);
    for (int j = 0; r.q_len > 0 && j < ceil_div(r.length, p.page_size.value); ++j) {
      if (pages[j] < 0 || pages[j] >= p.pages) {
        call.fail("block_tables[", i, ", ", j, "] is ", pages[j], ", but must be one of the cache's ",
                  p.pages, " pages");
      }
    }
  }
}

std::tuple<Tensor, Tensor> run(const Inputs& in, const MaybeTensor& given_scores,
                               const MaybeTensor& given_lengths) {
  const Call call("indexer_scores", "q", in.q);
  Params p{};
  describe_queries(call, in, p);
  describe_keys(call, in, p);

  const int64_t sizes[] = {p.tokens, in.max_len};
  const Shape shape(sizes);
  const Tensor scores_result = given_scores ? *given_scores : call.empty(shape, DType::f32);
  const Tensor lengths_result = given_lengths ? *given_lengths : call.empty(shape.first(1), DType::i32);
  const Arg scores = call.output("scores", scores_result), lengths = call.output("lengths", lengths_result);
  call.need_dtype(scores, {DType::f32});
  call.need_shape(scores, shape);
  call.need_unit_stride(scores);
  call.need_apart(scores, call.input("weights", in.weights));
  call.need_dtype(lengths, {DType::i32});
  call.need_shape(lengths, shape.first(1));
  call.need_apart(lengths, call.input("seq_lens", in.seq_lens));
  call.need_apart(lengths, call.input("cu_seqlens_q", in.cu_seqlens_q));
  p.scores = scores.data, p.scores_stride = scores.stride(0);
  p.lengths = lengths.data, p.lengths_stride = lengths.stride(0);

  if (p.tokens == 0) return {scores_result, lengths_result};
  if (!call.on_gpu()) {
    check_data(call, p);
    scores_cpu(p);
  } else if constexpr (kWithCuda) {
    scores_cuda(p, call.gpu());
  }
  return {scores_result, lengths_result};
}

std::tuple<Tensor, Tensor> indexer_scores(Tensor q, Tensor weights, Tensor k_cache, Tensor block_tables,
                                          Tensor seq_lens, Tensor cu_seqlens_q, int64_t max_len) {
  return run({q, weights, k_cache, block_tables, seq_lens, cu_seqlens_q, max_len}, std::nullopt,
             std::nullopt);
}

void indexer_scores_out(Tensor q, Tensor weights, Tensor k_cache, Tensor block_tables, Tensor seq_lens,
                        Tensor cu_seqlens_q, int64_t max_len, Tensor scores, Tensor lengths) {
  run({q, weights, k_cache, block_tables, seq_lens, cu_seqlens_q, max_len}, scores, lengths);
}

void register_ops(Library& m) {
  m.impl("indexer_scores", TORCH_BOX(&indexer_scores));
  m.impl("indexer_scores.out", TORCH_BOX(&indexer_scores_out));
}

}  // namespace

FI_REGISTER(register_ops)

}  // namespace fi::indexer
