// `linear_rope_append_kv` and `add_rmsnorm_linear_rope_append_kv` as ops.
#include <array>
#include <tuple>
#include <vector>

#include "attention/host/workspace.h"
#include "cache/arguments.h"
#include "cuda/launch.h"
#include "linear/choose.h"
#include "linear/compute.h"

namespace fi::linear {
namespace {

using cache::MaybeNumber;
using cache::RopeParams;

struct RopeInputs {
  cache::KvCache cache;
  cache::Angles angles;
};

// The cache gives the heads' size and the number of KV heads. The weight's other rows are q's. The views of
// q, k and v get the strides of a contiguous product, and no data.
RopeParams describe_rope(const Call& call, const Params& p, const RopeInputs& in, Results& results) {
  const Arg pool = call.output("kv_cache", in.cache.kv_cache);
  if (in.cache.v_cache) {
    call.need_dims(pool, 4, 4, "[pages, page_size, Hkv, D] when v_cache is given");
  } else {
    call.need_dims(pool, 5, 5, "[pages, 2, page_size, Hkv, D] without v_cache");
  }
  const int64_t kv_heads = pool.size(-2), head_dim = pool.size(-1);
  cache::need_rope_head_size(call, "kv_cache", head_dim);
  const int64_t q_heads = p.columns / head_dim - 2 * kv_heads;
  if (p.columns % head_dim || q_heads < 1) {
    call.fail("weight has ", p.columns, " rows, but must have (Hq + 2 * ", kv_heads, ") * ", head_dim,
              " for kv_cache, with Hq at least 1");
  }
  const std::array<int64_t, 3> q_shape{p.rows.count, q_heads, head_dim},
      kv_shape{p.rows.count, kv_heads, head_dim}, strides{p.columns, head_dim, 1};
  const Arg q{"x", nullptr, p.dtype, 0, q_shape, strides}, kv{"x", nullptr, p.dtype, 0, kv_shape, strides};

  RopeParams rope{cache::describe_kv(call, kv, kv, in.cache)};
  if (!results.out) results.out = call.empty(q_shape, p.dtype);
  cache::describe_rotation(call, q, in.angles, *results.out, rope);
  // Of all these, only the angles can be the very same view as the new residual.
  const Arg new_residual = call.output("new_residual", results.new_residual);
  call.need_apart(new_residual, call.input("cos_sin", in.angles.cos_sin));
  call.need_apart(new_residual, call.input("sin", in.angles.sin));
  return rope;
}

// RoPE and the cache write by their own kernel.
void rotate_and_append(const Call& call, RopeParams rope, char* qkv) {
  const int64_t head_bytes = rope.kv.writes[0].width * size_of(rope.kv.dtype);
  rope.q.data = qkv;
  rope.kv.writes[0].x.data = qkv + rope.q_heads * head_bytes;
  rope.kv.writes[1].x.data = qkv + (rope.q_heads + rope.kv.writes[0].heads) * head_bytes;
  if (!call.on_gpu()) {
    cache::rope_append_cpu(rope);
  } else if constexpr (kWithCuda) {
    cache::rope_append_cuda(rope, call.gpu());
  }
}

void project(const Call& call, const Inputs& in, const RopeInputs& rope_in, const Arg& counters,
             Results& results) {
  call.need_dims(call.input("x", in.x), 2, 2, "[T, K]");
  Params p = describe(call, in, results, false);
  const RopeParams rope = describe_rope(call, p, rope_in, results);
  if (p.rows.count == 0) return;
  if (p.norm && !fuse_norm(call, p, counters)) {
    return project(call, in.after_norm(normalize(call, in, results)), rope_in, counters, results);
  }
  if constexpr (kWithCuda) {
    const auto fused = call.on_gpu() ? with_rope(p, rope, cuda::device_caps(call.gpu().index)) : std::nullopt;
    if (fused) return multiply(call, *fused);
  }
  if (!call.on_gpu() && p.rows.count <= kMaxRows) {
    const int64_t row_bytes = int64_t{p.columns} * size_of(p.dtype);
    std::vector<char> qkv(p.rows.count * row_bytes);
    p.out = {qkv.data(), {row_bytes}};
    multiply(call, p);
    return rotate_and_append(call, rope, qkv.data());
  }
  Results product{std::nullopt, results.new_residual};
  compute(call, in, counters, product);
  rotate_and_append(call, rope, static_cast<char*>(product.out->mutable_data_ptr()));
}

Results run(const Inputs& in, const RopeInputs& rope, const MaybeTensor& counters, Results results = {}) {
  const Call call(in.norm ? "add_rmsnorm_linear_rope_append_kv" : "linear_rope_append_kv", "x", in.x);
  project(call, in, rope, attention::checked_counters(call, counters), results);
  return results;
}

// The four overloads differ only at the ends of their long lists of arguments. `Outs` are the given results.
template <class... Outs>
auto plain(Tensor x, Tensor weight, Tensor kv_cache, Tensor slots, MaybeTensor positions, Tensor cos_sin,
           MaybeTensor bias, MaybeTensor sin, MaybeTensor v_cache, MaybeTensor k_scale, MaybeTensor v_scale,
           MaybeNumber k_factor, MaybeNumber v_factor, MaybeTensor weight_scale, bool frozen,
           MaybeTensor counters, Outs... outs) {
  const cache::KvCache cache{kv_cache, slots, v_cache, k_scale, v_scale, k_factor, v_factor};
  const Results results = run({x, weight, bias, 0, weight_scale, frozen}, {cache, {positions, cos_sin, sin}},
                              counters, {outs...});
  if constexpr (sizeof...(Outs) == 0) return *results.out;
}

template <class... Outs>
auto with_norm(Tensor x, Tensor residual, Tensor norm_weight, Tensor weight, Tensor kv_cache, Tensor slots,
               MaybeTensor positions, Tensor cos_sin, MaybeTensor bias, double eps, double weight_bias,
               MaybeTensor sin, MaybeTensor v_cache, MaybeTensor k_scale, MaybeTensor v_scale,
               MaybeNumber k_factor, MaybeNumber v_factor, MaybeTensor weight_scale, bool frozen,
               MaybeTensor counters, Outs... outs) {
  const NormInputs norm{residual, norm_weight, eps, weight_bias};
  const cache::KvCache cache{kv_cache, slots, v_cache, k_scale, v_scale, k_factor, v_factor};
  const Results results = run({x, weight, bias, 0, weight_scale, frozen, &norm},
                              {cache, {positions, cos_sin, sin}}, counters, {outs...});
  if constexpr (sizeof...(Outs) == 0) return std::tuple{*results.out, *results.new_residual};
}

void register_ops(Library& m) {
  m.impl("linear_rope_append_kv", TORCH_BOX(&plain<>));
  m.impl("linear_rope_append_kv.out", TORCH_BOX(&plain<Tensor>));
  m.impl("add_rmsnorm_linear_rope_append_kv", TORCH_BOX(&with_norm<>));
  m.impl("add_rmsnorm_linear_rope_append_kv.out", TORCH_BOX((&with_norm<Tensor, Tensor>)));
}

}  // namespace

FI_REGISTER(register_ops)

}  // namespace fi::linear
