// Checks the arguments of an attention op, a group at a time, and turns them into Params.
#pragma once

#include "attention/params.h"
#include "host/call.h"

namespace fi::attention {

using MaybeNumber = std::optional<double>;

struct Options {
  MaybeNumber scale;
  int64_t window_left;
  double softcap;
  const MaybeTensor &sinks, &k_scale, &v_scale;
  MaybeNumber k_scale_factor, v_scale_factor;
  const MaybeTensor& kv_starts;
  bool batch_invariant;
  int64_t tactic;
};

// The tensors that a call writes. `out` is allocated if it is absent.
struct Results {
  const MaybeTensor &out, &lse, &scratch, &counters;
};

// An op describes its keys, its requests and its options, in that order, and then runs.
class Arguments {
 public:
  // The requests of a `packed` call lie one after another in q, and it must describe their packing.
  Arguments(const char* op, const Tensor& q, bool packed);

  const Call& call() const { return call_; }

  // The columns that follow q's. It comes before the keys.
  void last_query_columns(const Tensor& q_pe);

  void paged_keys(const Tensor& k_cache, const Tensor& v_cache);
  void ragged_keys(const Tensor& k, const Tensor& v);
  void latent_keys(const Tensor& kv_cache, int64_t value_dim, bool may_be_packed);

  void paged_requests(const Tensor& block_tables, const Tensor& seq_lens);
  void ragged_requests(const Tensor& cu_seqlens_k);
  void sparse_requests(const Tensor& slots);
  void packing(const Tensor& cu_seqlens_q, int64_t max_q_len, bool causal, int64_t window_right);

  void options(const Options& options);

  // Returns `out`.
  Tensor run(const Results& results);

 private:
  void check_head_size(const Arg& keys, int most) const;
  void check_keys_and_values(int dims, const char* layout) const;
  void describe_heads(int64_t kv_heads, int64_t value_dim);
  void describe_pages();
  void launch(const Arg& counters) const;

  const Call call_;
  const bool packed_;
  const Arg q_;
  Arg q_pe_, k_, v_;
  Params p_{};
};

}  // namespace fi::attention
