// What an attention kernel is told, and the one definition of which keys a query sees.
#pragma once

#include <functional>

#include "attention/host/tactic.h"
#include "core/index_words.h"

namespace fi::attention {

constexpr int kMaxHeadDim = 512;
// MLA has one KV head, whose first `value_dim` columns are also the value.
constexpr int kMaxLatentDim = 576, kMaxLatentValueDim = 512, kMaxLatentHeads = 128;
// Key positions, and sums of two of them, fit an int.
constexpr int kMaxKeys = 1 << 29;

// A token of a packed FP8 cache: 512 e4m3 values, an fp32 scale for each 128 of them, and 64 bf16 values.
struct PackedRow {
  static constexpr int kValues = 512, kScaledValues = 128, kScalesAt = 512, kRopeAt = 528, kBytes = 656;
};

// q, out or lse, as [requests, tokens, heads]. Packed requests have a request stride of 0.
struct QueryView {
  char* data = nullptr;
  int64_t request_stride = 0, token_stride = 0, head_stride = 0;

  FI_HD char* at(uint32_t request, uint32_t token, uint32_t head) const {
    return data + request * request_stride + token * token_stride + head * head_stride;
  }
};

struct Params {
  QueryView q, out, lse;
  QueryView q_pe;  // MLA: if given, it holds q's columns from `pe_first` on.
  PagedView k, v;
  Indices table;  // The first request's row.
  int64_t table_stride;
  Indices seq_lens, kv_starts, cu_seqlens_q;
  // Ragged keys are one page of kMaxKeys tokens, of which `max_keys` exist, and have no table or `seq_lens`.
  Indices cu_seqlens_k;
  Floats sinks;
  Scales k_scale, v_scale;

  int batch;
  int max_q_len;  // Every request's, unless they are packed.
  int q_tokens;   // The rows of q, if requests are packed.
  int kv_heads;
  Divisor group;  // Query heads per KV head.
  int head_dim, value_dim;
  int pe_first;  // A multiple of 8. Without `q_pe` it is `head_dim`.
  int pages;
  Divisor page_size;
  int max_keys;  // What a row of the table can address.

  float scale, softcap;
  // kMaxKeys for no window. The right one counts only if not `causal`.
  int window_left, window_right = kMaxKeys;
  bool causal, batch_invariant;
  bool latent;  // MLA: `v` is `k`, and there is no window, soft cap or `kv_starts`.
  // Sparse MLA: each token is a request of `max_keys` keys, with no `seq_lens`. Its slots count as pages of
  // one token, and an entry of -1 is a hole, with no key.
  bool sparse;
  DType dtype, cache_dtype;                    // A cache of u8 has rows of `PackedRow`.
  bool q_aligned, out_aligned, cache_aligned;  // To 4, 4 and 16 bytes.
  Tactic tactic;
  Divisor slots_per_page;  // Of a sparse call's cache, and 1 in any other call.

  FI_HD bool packed() const { return cu_seqlens_q.data != nullptr; }
  FI_HD bool ragged() const { return cu_seqlens_k.data != nullptr; }
  // Rows of q before the first packed request and after the last count as two more requests, with no keys.
  FI_HD int requests() const { return batch + (packed() ? 2 : 0); }
};

enum class Fault : int { none, length, offsets, too_many_queries };

// One request, clamped so that even a faulty one addresses nothing out of bounds.
struct Request {
  int q_first, q_len;  // Its tokens in q.
  int first_key;       // Keys in [first_key, length) are visible to at least one query.
  int length;
  int k_first;  // The token of its key 0, if keys are ragged.
  Fault fault;

  bool operator==(const Request&) const = default;
};

// What the caller's tensors say of one request.
struct RawRequest {
  int length, start;  // Of ragged keys: where they end and begin.
  int q_begin, q_end;

  // A request past the last reads as an empty one.
  static FI_HD RawRequest load(const Params& p, int index) {
    const Indices &ends = p.ragged() ? p.cu_seqlens_k : p.seq_lens,
                  &starts = p.ragged() ? p.cu_seqlens_k : p.kv_starts;
    const bool real = index < p.batch;
    IndexWords end{p.sparse ? p.max_keys : 0}, start, q_begin, q_end;
    end.load(ends, index + p.ragged(), real && !p.sparse), start.load(starts, index, real && starts.data);
    q_begin.load(p.cu_seqlens_q, index, p.packed() && index <= p.batch);
    q_end.load(p.cu_seqlens_q, real ? index + 1 : 0, p.packed() && (real || index == p.batch + 1));
    return {end.saturated(ends), start.saturated(starts), q_begin.saturated(p.cu_seqlens_q),
            index == p.batch ? p.q_tokens : q_end.saturated(p.cu_seqlens_q)};
  }

  FI_HD Request checked(const Params& p, int index) const {
    Request r{0, p.max_q_len, 0, 0, 0, length < 0 || length > p.max_keys ? Fault::length : Fault::none};
    if (p.packed()) {
      r.q_first = clamp(q_begin, 0, p.q_tokens);
      r.q_len = clamp(q_end, r.q_first, p.q_tokens) - r.q_first;
      if (index < p.batch && r.q_len > p.max_q_len) r.fault = Fault::too_many_queries;
      if (index < p.batch && (q_begin < 0 || q_end < q_begin || q_end > p.q_tokens)) r.fault = Fault::offsets;
    }
    if (p.ragged() && (start < 0 || length < start)) r.fault = Fault::length;
    r.k_first = r.fault == Fault::none && p.ragged() ? start : 0;
    r.length = r.fault == Fault::none ? length - r.k_first : 0;
    r.first_key = greater(p.ragged() ? 0 : clamp(start, 0, r.length), r.length - r.q_len - p.window_left);
    return r;
  }

  bool operator==(const RawRequest&) const = default;
};

FI_HD Request read_request(const Params& p, int index) {
  return RawRequest::load(p, index).checked(p, index);
}

struct KeyRange {
  int first, count;

  FI_HD bool contains(int key) const { return unsigned(key - first) < unsigned(count); }
};

// The keys that a request's query `token` sees. The last query sits at the last key.
FI_HD KeyRange visible_keys(const Params& p, const Request& r, int token) {
  const int position = r.length - r.q_len + token;
  const int first = greater(r.first_key, position - p.window_left);
  const int end = lesser(position + 1 + (p.causal ? 0 : p.window_right), r.length);
  return {first, greater(end - first, 0)};
}

FI_HD Indices table_row(const Params& p, int request) {
  return {p.table.data + request * p.table_stride, p.table.stride, p.table.wide};
}

// The offset in bytes of a token of an MLA cache, whose `page` is one that exists.
FI_HD int64_t latent_offset(const Params& p, int page, uint32_t token) {
  return uint32_t(p.slots_per_page.quotient(page)) * p.k.page_stride +
         (token + p.slots_per_page.remainder(page)) * p.k.token_stride;
}

// The data has been checked: no request has a fault, and every visible page exists.
void attend_cpu(const Params& p);

// Enough for any call on that GPU.
int64_t max_counters_cuda(int device);
// `counters(count)` gives at least that many.
void attend_cuda(const Params& p, const std::function<uint32_t*(int64_t)>& counters, Gpu gpu);

}  // namespace fi::attention
