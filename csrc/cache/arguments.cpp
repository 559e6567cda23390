#include "cache/arguments.h"

namespace fi::cache {
namespace {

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

}  // namespace

Write describe_write(const Call& call, const Arg& x, const Arg& cache, int token_dim, const Arg& scale,
                     float scale_factor, int64_t other_columns) {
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

Params describe_kv(const Call& call, const Arg& k, const Arg& v, const KvCache& in) {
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

void need_rope_head_size(const Call& call, const char* name, int64_t size) {
  if (size < 2 || size % 2 != 0 || size > kMaxRopeHeadDim) {
    call.fail(name, " has head size ", size, ", but needs an even one from 2 to ", kMaxRopeHeadDim);
  }
}

Arg describe_rotation(const Call& call, const Arg& q, const Angles& in, const Tensor& result, RopeParams& p) {
  const Arg positions = call.input("positions", in.positions), cos_sin = call.input("cos_sin", in.cos_sin);
  const Arg sin = call.input("sin", in.sin);
  describe_angles(call, q, positions, cos_sin, sin, p);
  const Arg out = call.output("out", result);
  call.need_dtype(out, {q.dtype});
  call.need_shape(out, q.shape);
  call.need_unit_stride(out);

  p.q = {q.data, q.stride(0), q.stride(1)};
  p.out = {out.data, out.stride(0), out.stride(1)};
  p.q_tokens = q.size(0);
  p.q_heads = q.size(1);
  p.kv.aligned = p.kv.aligned && p.rotary_dim % 16 == 0 && q.aligned(16) && out.aligned(16) &&
                 cos_sin.aligned(16) && sin.aligned(16);
  return out;
}

}  // namespace fi::cache
