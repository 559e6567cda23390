// append_cache, append_kv, append_packed and rope_append_kv: checks and registration.
#include "cache/key_pages.h"
#include "cache/params.h"
#include "host/call.h"

namespace fi::cache {
namespace {

using MaybeNumber = std::optional<double>;

// `token_dim` is the place of a pool's `page_size` dimension in `cache`, whose rows have `other_columns` more
// elements than x's.
Write describe_write(const Call& call, const Arg& x, const Arg& cache, int token_dim, const Arg& scale,
                     float scale_factor, int64_t other_columns = 0) {
  call.need_dtype(cache, {x.dtype, DType::e4m3});
  std::vector<int64_t> shape(cache.shape.begin(), cache.shape.begin() + token_dim + 1);
  shape.insert(shape.end(), x.shape.begin() + 1, x.shape.end());
  shape.back() += other_columns;
  call.need_shape(cache, shape);

  Write write{{x.data, x.stride(0)}, {cache.data, cache.stride(0), cache.stride(token_dim)}};
  int64_t heads = 1;
  const int64_t width = x.dim() > 1 ? x.size(-1) : 1;
  if (x.dim() > 1) {
    call.need_unit_stride(x);
    call.need_unit_stride(cache);
  }
  for (int i = x.dim() - 2; i >= 1; heads *= x.size(i--)) {
    const int64_t from = x.stride(i), to = cache.stride(token_dim + i);
    if (heads == 1) {
      write.x.head_stride = from;
      write.pool.head_stride = to;
    } else if (x.size(i) > 1 &&
               (from != heads * write.x.head_stride || to != heads * write.pool.head_stride)) {
      call.fail(x.name, " and ", cache.name, " have strides ", x.strides, " and ", cache.strides,
                ", but the dimensions between the tokens and the last must merge into one");
    }
  }
  if (heads * width > INT32_MAX / 2)
    call.fail(x.name, " has shape ", x.shape, ", but a token's limit is 2^30");
  write.heads = heads;
  write.width = width;
  write.scale = call.scales(scale, x.dim() == 3 ? heads : 1, scale_factor);
  return write;
}

bool aligned(const Arg& x, const Arg& cache) {
  return x.dim() > 1 && x.size(-1) % 8 == 0 && x.aligned(16) &&
         cache.aligned(lesser(16, 8 * size_of(cache.dtype)));
}

void describe_slots(const Call& call, const Arg& x, const Arg& cache, int token_dim, const Tensor& tensor,
                    Params& p) {
  const Arg slots = call.input("slots", tensor);
  p.slots = call.indices(slots, -1);
  p.tokens = slots.size(0);
  if (p.tokens > x.size(0))
    call.fail("slots has ", p.tokens, " entries, but ", x.name, " has only ", x.size(0), " rows");
  p.page_size = cache.size(token_dim);
  p.capacity = cache.size(0) * p.page_size;
  p.dtype = x.dtype;
  p.cache_dtype = cache.dtype;
  for (int64_t i = 0; !call.on_gpu() && i < p.tokens; ++i) {
    if (p.slots[i] >= p.capacity) {
      call.fail("slots[", i, "] is ", p.slots[i], ", but ", cache.name, " has only ", p.capacity, " slots");
    }
  }
}

struct KeysAndValues {
  const Tensor &k, &v, &kv_cache, &slots;
  const MaybeTensor &v_cache, &k_scale, &v_scale;
  MaybeNumber k_scale_factor, v_scale_factor;
};

Params describe_kv(const Call& call, const KeysAndValues& in) {
  const Arg k = call.input("k", in.k), v = call.input("v", in.v);
  const Arg k_cache = call.output("kv_cache", in.kv_cache), separate = call.output("v_cache", in.v_cache);
  const Arg& v_cache = separate ? separate : k_cache;
  call.need_dims(k, 3, 3, "[T, Hkv, D]");
  call.need_dims(v, 3, 3, "[T, Hkv, Dv]");
  call.need_dtype(k, {DType::f16, DType::bf16, DType::f32});
  call.need_dtype(v, {k.dtype});
  call.need_shape(v, {k.size(0), k.size(1), separate ? v.size(2) : k.size(2)});
  if (separate) {
    call.need_dims(k_cache, 4, 4, "[pages, page_size, Hkv, D] when v_cache is given");
    call.need_shape(separate, {k_cache.size(0), k_cache.size(1), v.size(1), v.size(2)});
    call.need_apart(separate, k_cache);
  } else if (k_cache.dim() != 5 || k_cache.size(1) != 2) {
    call.fail("kv_cache has shape ", k_cache.shape,
              ", but must be [pages, 2, page_size, Hkv, D] without v_cache");
  }
  const int token_dim = separate ? 1 : 2;
  Params p{};
  p.writes[0] = describe_write(call, k, k_cache, token_dim, call.input("k_scale", in.k_scale),
                               call.scale_factor("k_scale_factor", in.k_scale_factor));
  call.need_dtype(separate, {k_cache.dtype});
  p.writes[1] = describe_write(call, v, v_cache, token_dim, call.input("v_scale", in.v_scale),
                               call.scale_factor("v_scale_factor", in.v_scale_factor));
  if (!separate) p.writes[1].pool.data += k_cache.stride(1);
  p.aligned = aligned(k, k_cache) && aligned(v, v_cache);
  describe_slots(call, k, k_cache, token_dim, in.slots, p);
  return p;
}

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
  append(call, describe_kv(
                   call, {k, v, kv_cache, slots, v_cache, k_scale, v_scale, k_scale_factor, v_scale_factor}));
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
  const Tensor& q;
  const MaybeTensor& positions;
  const Tensor& cos_sin;
  const MaybeTensor& sin;
  bool interleaved;
  const MaybeTensor &q_norm, &k_norm;
  double eps;
};

void need_rope_head_size(const Call& call, const char* name, int64_t size) {
  if (size < 2 || size % 2 != 0 || size > kMaxRopeHeadDim) {
    call.fail(name, " has head size ", size, ", but needs an even one from 2 to ", kMaxRopeHeadDim);
  }
}

void describe_angles(const Call& call, const Arg& q, const Arg& positions, const Arg& cos_sin, const Arg& sin,
                     RopeParams& p) {
  p.positions = call.indices(positions, q.size(0));
  call.need_dims(cos_sin, 2, 2,
                 sin ? "[positions, rotary_dim / 2] when sin is given" : "[positions, rotary_dim]");
  call.need_dtype(cos_sin, {q.dtype, DType::f32});
  call.need_unit_stride(cos_sin);
  call.need_shape(sin, cos_sin.shape);
  call.need_dtype(sin, {cos_sin.dtype});
  call.need_unit_stride(sin);
  const int64_t rotary_dim = cos_sin.size(1) * (sin ? 2 : 1);
  if (rotary_dim % 2 != 0 || rotary_dim > q.size(2)) {
    call.fail("cos_sin has ", cos_sin.size(1), " columns, but needs ",
              sin ? "at most half of" : "an even number up to", " the head size ", q.size(2));
  }
  if (!positions && cos_sin.size(0) < q.size(0)) {
    call.fail("cos_sin has ", cos_sin.size(0), " rows, but without positions needs one for each of q's ",
              q.size(0));
  }
  p.cos_sin[0] = {cos_sin.data, cos_sin.stride(0)};
  p.cos_sin[1] = sin ? TokenView{sin.data, sin.stride(0)}
                     : TokenView{cos_sin.data + rotary_dim / 2 * size_of(cos_sin.dtype), cos_sin.stride(0)};
  p.cos_sin_dtype = cos_sin.dtype;
  p.max_positions = cos_sin.size(0);
  p.rotary_dim = rotary_dim;
  for (int64_t i = 0; positions && !call.on_gpu() && i < q.size(0); ++i) {
    if (p.positions[i] < 0 || p.positions[i] >= p.max_positions) {
      call.fail("positions[", i, "] is ", p.positions[i], ", but must be one of the ", p.max_positions,
                " rows of cos_sin");
    }
  }
}

Tensor rotate_and_append(const Rotation& in, const KeysAndValues& kv, const MaybeTensor& given_out) {
  const Call call("rope_append_kv", "q", in.q);
  const Arg q = call.input("q", in.q), k = call.input("k", kv.k), v = call.input("v", kv.v);
  call.need_dims(q, 3, 3, "[T, Hq, D]");
  call.need_dtype(q, {DType::f16, DType::bf16, DType::f32});
  call.need_unit_stride(q);
  need_rope_head_size(call, "q", q.size(2));
  if (q.size(1) * q.size(2) > INT32_MAX / 2)
    call.fail("q has shape ", q.shape, ", but a token's limit is 2^30");
  call.need_dims(k, 3, 3, "[T, Hkv, D]");
  call.need_dtype(k, {q.dtype});
  call.need_shape(k, {q.size(0), k.size(1), q.size(2)});

  RopeParams p{describe_kv(call, kv)};
  need_rope_head_size(call, "v", v.size(2));
  const Arg positions = call.input("positions", in.positions), cos_sin = call.input("cos_sin", in.cos_sin);
  const Arg sin = call.input("sin", in.sin);
  describe_angles(call, q, positions, cos_sin, sin, p);
  p.interleaved = in.interleaved;
  const Arg q_norm = call.input("q_norm", in.q_norm), k_norm = call.input("k_norm", in.k_norm);
  p.q_norm = call.floats(q_norm, q.size(2), q.dtype);
  p.k_norm = call.floats(k_norm, q.size(2), q.dtype);
  call.need_unit_stride(q_norm);
  call.need_unit_stride(k_norm);
  p.eps = call.epsilon(in.eps);

  const Tensor result = given_out ? *given_out : call.empty(q.shape, q.dtype);
  const Arg out = call.output("out", result);
  call.need_dtype(out, {q.dtype});
  call.need_shape(out, q.shape);
  call.need_unit_stride(out);
  call.need_apart(out, k);
  call.need_apart(out, v);

  p.q = {q.data, q.stride(0), q.stride(1)};
  p.out = {out.data, out.stride(0), out.stride(1)};
  p.q_tokens = q.size(0);
  p.q_heads = q.size(1);
  p.kv.aligned = p.kv.aligned && p.rotary_dim % 16 == 0 && q.aligned(16) && out.aligned(16) &&
                 cos_sin.aligned(16) && sin.aligned(16) && q_norm.aligned(16) && k_norm.aligned(16);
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
  return rotate_and_append({q, positions, cos_sin, sin, interleaved, q_norm, k_norm, eps},
                           {k, v, kv_cache, slots, v_cache, k_scale, v_scale, k_scale_factor, v_scale_factor},
                           std::nullopt);
}

void rope_append_kv_out(Tensor q, Tensor k, Tensor v, Tensor kv_cache, Tensor slots, MaybeTensor positions,
                        Tensor cos_sin, MaybeTensor sin, MaybeTensor v_cache, bool interleaved,
                        MaybeTensor q_norm, MaybeTensor k_norm, double eps, MaybeTensor k_scale,
                        MaybeTensor v_scale, MaybeNumber k_scale_factor, MaybeNumber v_scale_factor,
                        Tensor out) {
  rotate_and_append({q, positions, cos_sin, sin, interleaved, q_norm, k_norm, eps},
                    {k, v, kv_cache, slots, v_cache, k_scale, v_scale, k_scale_factor, v_scale_factor}, out);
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
