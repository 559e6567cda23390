// append_cache, append_kv, append_packed and rope_append_kv: checks and registration.
#include "cache/arguments.h"
#include "cache/key_pages.h"

namespace fi::cache {
namespace {

void append(const Call& call, const Params& p) {
  if (p.tokens == 0 || p.writes[0].heads * p.writes[0].width + p.writes[1].heads * p.writes[1].width == 0)
    return;
  if (!call.on_gpu()) {
    append_cpu(p);
  } else if constexpr (kWithCuda) {
    append_cuda(p, call.gpu());
  }
}

void append_cache(Tensor x_tensor, Tensor cache_tensor, Tensor slots, MaybeTensor x_pe_tensor,
                  MaybeTensor scale_tensor, MaybeNumber scale_factor) {
  const Call call("append_cache", "x", x_tensor);
  const Arg x = call.input("x", x_tensor), cache = call.output("cache", cache_tensor);
  const Arg x_pe = call.input("x_pe", x_pe_tensor), scale = call.input("scale", scale_tensor);
  call.need_dims(x, x_pe ? 2 : 1, INT32_MAX, x_pe ? "[T, ..., D] when x_pe is given" : "[T, ...]");
  call.need_dtype(x, {DType::f16, DType::bf16, DType::f32});
  call.need_dtype(x_pe, {x.dtype});
  call.need_dims(x_pe, x.dim(), x.dim(), "x's shape with any last size");
  const int64_t pe_columns = x_pe ? x_pe.size(-1) : 0;
  if (x_pe) call.need_shape(x_pe, with_last(x.shape, pe_columns));
  const float factor = call.scale_factor("scale_factor", scale_factor);
  call.need_dims(cache, 2, INT32_MAX, "[pages, page_size, ...]");
  Params p{};
  p.writes[0] = describe_write(call, x, cache, 1, scale, factor, pe_columns);
  p.aligned = aligned(x, cache);
  if (pe_columns > 0) {
    p.writes[1] = describe_write(call, x_pe, cache, 1, scale, factor, x.size(-1));
    p.writes[1].pool.data += x.size(-1) * size_of(cache.dtype);
    p.aligned = p.aligned && aligned(x_pe, cache);
  }
  describe_slots(call, x, cache, 1, slots, p);
  append(call, p);
}

void append_kv(Tensor k, Tensor v, Tensor kv_cache, Tensor slots, MaybeTensor v_cache, MaybeTensor k_scale,
               MaybeTensor v_scale, MaybeNumber k_scale_factor, MaybeNumber v_scale_factor) {
  const Call call("append_kv", "k", k);
  const Arg keys = call.input("k", k), values = call.input("v", v);
  append(call, describe_kv(call, keys, values,
                           {kv_cache, slots, v_cache, k_scale, v_scale, k_scale_factor, v_scale_factor}));
}

void append_packed(Tensor x_tensor, Tensor cache_tensor, Tensor slots, MaybeTensor x_pe_tensor,
                   bool pow2_scales) {
  const Call call("append_packed", "x", x_tensor);
  const Arg x = call.input("x", x_tensor), cache = call.output("cache", cache_tensor);
  const Arg x_pe = call.input("x_pe", x_pe_tensor);
  call.need_dtype(cache, {DType::u8});
  if (cache.dim() != 3 || (cache.size(2) != kKeyBytes && cache.size(2) != kLatentBytes))
    call.fail("cache has shape ", cache.shape, ", but must be [pages, page_size, 132 or 656]");
  const bool latent = cache.size(2) == kLatentBytes;
  if (latent) {
    call.need_unit_stride(cache);
    if (cache.numel() > 0 && !cache.aligned(4))
      call.fail("cache has a token that is not aligned to 4 bytes, but its fp32 scales must be");
  } else {
    need_whole_pages(call, cache);
    if (x_pe) call.fail("x_pe was given, but a cache of 132 bytes a token has no place for it");
  }
  const int width = latent ? kLatentValues : kPackedGroup;
  call.need_dims(x, 2, 2, "[T, D]");
  call.need_dtype(x, {DType::f16, DType::bf16, DType::f32});
  call.need_shape(x, {x.size(0), latent && !x_pe ? width + kLatentRope : width});
  call.need_unit_stride(x);
  call.need_dtype(x_pe, {x.dtype});
  call.need_shape(x_pe, {x.size(0), kLatentRope});
  call.need_unit_stride(x_pe);

  PackedParams p{.latent = latent, .pow2_scales = pow2_scales};
  const PagedView pool{cache.data, cache.stride(0), latent ? cache.stride(1) : kPackedGroup};
  p.rows.writes[0] = {{x.data, x.stride(0)}, pool, {}, 1, width};
  p.rows.writes[1].x =
      x_pe ? TokenView{x_pe.data, x_pe.stride(0)} : TokenView{x.data + width * size_of(x.dtype), x.stride(0)};
  p.rows.aligned = x.aligned(16) && x_pe.aligned(16);
  p.cache_aligned = (reinterpret_cast<uintptr_t>(pool.data) | pool.page_stride | pool.token_stride) % 16 == 0;
  describe_slots(call, x, cache, 1, slots, p.rows);
  if (p.rows.tokens == 0) return;
  if (!call.on_gpu()) {
    append_packed_cpu(p);
  } else if constexpr (kWithCuda) {
    append_packed_cuda(p, call.gpu());
  }
}

struct Rotation {
  const Tensor &q, &k, &v;
  Angles angles;
  bool interleaved;
  const MaybeTensor &q_norm, &k_norm;
  double eps;
};

Tensor rotate_and_append(const Rotation& in, const KvCache& kv, const MaybeTensor& given_out) {
  const Call call("rope_append_kv", "q", in.q);
  const Arg q = call.input("q", in.q), k = call.input("k", in.k), v = call.input("v", in.v);
  call.need_dims(q, 3, 3, "[T, Hq, D]");
  call.need_dtype(q, {DType::f16, DType::bf16, DType::f32});
  call.need_unit_stride(q);
  need_rope_head_size(call, "q", q.size(2));
  if (q.size(1) * q.size(2) > INT32_MAX / 2)
    call.fail("q has shape ", q.shape, ", but a token's limit is 2^30");
  call.need_dims(k, 3, 3, "[T, Hkv, D]");
  call.need_dtype(k, {q.dtype});
  call.need_shape(k, {q.size(0), k.size(1), q.size(2)});

  RopeParams p{describe_kv(call, k, v, kv)};
  need_rope_head_size(call, "v", v.size(2));
  p.interleaved = in.interleaved;
  const Arg q_norm = call.input("q_norm", in.q_norm), k_norm = call.input("k_norm", in.k_norm);
  p.q_norm = call.floats(q_norm, q.size(2), q.dtype);
  p.k_norm = call.floats(k_norm, q.size(2), q.dtype);
  call.need_unit_stride(q_norm);
  call.need_unit_stride(k_norm);
  p.eps = call.epsilon(in.eps);

  const Tensor result = given_out ? *given_out : call.empty(q.shape, q.dtype);
  const Arg out = describe_rotation(call, q, in.angles, result, p);
  call.need_apart(out, k);
  call.need_apart(out, v);
  p.kv.aligned = p.kv.aligned && q_norm.aligned(16) && k_norm.aligned(16);
  if (q.numel() == 0 && p.kv.tokens * k.size(1) == 0) return result;
  if (!call.on_gpu()) {
    rope_append_cpu(p);
  } else if constexpr (kWithCuda) {
    rope_append_cuda(p, call.gpu());
  }
  return result;
}

Tensor rope_append_kv(Tensor q, Tensor k, Tensor v, Tensor kv_cache, Tensor slots, MaybeTensor positions,
                      Tensor cos_sin, MaybeTensor sin, MaybeTensor v_cache, bool interleaved,
                      MaybeTensor q_norm, MaybeTensor k_norm, double eps, MaybeTensor k_scale,
                      MaybeTensor v_scale, MaybeNumber k_scale_factor, MaybeNumber v_scale_factor) {
  return rotate_and_append({q, k, v, {positions, cos_sin, sin}, interleaved, q_norm, k_norm, eps},
                           {kv_cache, slots, v_cache, k_scale, v_scale, k_scale_factor, v_scale_factor},
                           std::nullopt);
}

void rope_append_kv_out(Tensor q, Tensor k, Tensor v, Tensor kv_cache, Tensor slots, MaybeTensor positions,
                        Tensor cos_sin, MaybeTensor sin, MaybeTensor v_cache, bool interleaved,
                        MaybeTensor q_norm, MaybeTensor k_norm, double eps, MaybeTensor k_scale,
                        MaybeTensor v_scale, MaybeNumber k_scale_factor, MaybeNumber v_scale_factor,
                        Tensor out) {
  rotate_and_append({q, k, v, {positions, cos_sin, sin}, interleaved, q_norm, k_norm, eps},
                    {kv_cache, slots, v_cache, k_scale, v_scale, k_scale_factor, v_scale_factor}, out);
}

void register_ops(Library& m) {
  m.impl("append_cache", TORCH_BOX(&append_cache));
  m.impl("append_kv", TORCH_BOX(&append_kv));
  m.impl("append_packed", TORCH_BOX(&append_packed));
  m.impl("rope_append_kv", TORCH_BOX(&rope_append_kv));
  m.impl("rope_append_kv.out", TORCH_BOX(&rope_append_kv_out));
}

}  // namespace

FI_REGISTER(register_ops)

}  // namespace fi::cache
