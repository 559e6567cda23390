// append_cache and append_kv: checks and registration.
#include "cache/params.h"
#include "host/call.h"

namespace fi::cache {
namespace {

// The rows of `x`, and the place of a pool's `page_size` dimension in `cache`.
Write describe_write(const Call& call, const Arg& x, const Arg& cache, int token_dim, const Arg& scale) {
  call.need_dtype(x, {DType::f16, DType::bf16, DType::f32});
  call.need_dtype(cache, {x.dtype, DType::e4m3});
  std::vector<int64_t> shape(cache.shape.begin(), cache.shape.begin() + token_dim + 1);
  shape.insert(shape.end(), x.shape.begin() + 1, x.shape.end());
  call.need_shape(cache, shape);
  call.need_apart(cache, x);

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
    } else if (x.size(i) > 1 && (from != heads * write.x.head_stride || to != heads * write.pool.head_stride)) {
      call.fail(x.name, " and ", cache.name, " have strides ", x.strides, " and ", cache.strides,
                ", but the dimensions between the tokens and the last must merge into one");
    }
  }
  if (heads * width > INT32_MAX / 2) call.fail(x.name, " has shape ", x.shape, ", but a token's limit is 2^30");
  write.heads = heads;
  write.width = width;
  write.scale = call.scales(scale, x.dim() == 3 ? heads : 1);
  return write;
}

bool aligned(const Arg& x, const Arg& cache) {
  return x.dim() > 1 && x.size(-1) % 8 == 0 && x.aligned(16) && cache.aligned(lesser(16, 8 * size_of(cache.dtype)));
}

void describe_slots(const Call& call, const Arg& x, const Arg& cache, int token_dim, const Tensor& tensor,
                    Params& p) {
  const Arg slots = call.input("slots", tensor);
  p.slots = call.indices(slots, -1);
  p.tokens = slots.size(0);
  if (p.tokens > x.size(0)) call.fail("slots has ", p.tokens, " entries, but ", x.name, " has only ", x.size(0), " rows");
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
    call.fail("kv_cache has shape ", k_cache.shape, ", but must be [pages, 2, page_size, Hkv, D] without v_cache");
  }
  const int token_dim = separate ? 1 : 2;
  Params p{};
  p.writes[0] = describe_write(call, k, k_cache, token_dim, call.input("k_scale", in.k_scale));
  call.need_dtype(separate, {k_cache.dtype});
  p.writes[1] = describe_write(call, v, v_cache, token_dim, call.input("v_scale", in.v_scale));
  if (!separate) p.writes[1].pool.data += k_cache.stride(1);
  p.aligned = aligned(k, k_cache) && aligned(v, v_cache);
  describe_slots(call, k, k_cache, token_dim, in.slots, p);
  return p;
}

void append(const Call& call, const Params& p) {
  if (p.tokens == 0 || p.writes[0].heads * p.writes[0].width + p.writes[1].heads * p.writes[1].width == 0) return;
  if (!call.on_gpu()) {
    append_cpu(p);
  } else if constexpr (kWithCuda) {
    append_cuda(p, call.gpu());
  }
}

void append_cache(Tensor x_tensor, Tensor cache_tensor, Tensor slots, MaybeTensor scale) {
  const Call call("append_cache", "x", x_tensor);
  const Arg x = call.input("x", x_tensor), cache = call.output("cache", cache_tensor);
  call.need_dims(x, 1, INT32_MAX, "[T, ...]");
  call.need_dims(cache, 2, INT32_MAX, "[pages, page_size, ...]");
  Params p{};
  p.writes[0] = describe_write(call, x, cache, 1, call.input("scale", scale));
  p.aligned = aligned(x, cache);
  describe_slots(call, x, cache, 1, slots, p);
  append(call, p);
}

void append_kv(Tensor k, Tensor v, Tensor kv_cache, Tensor slots, MaybeTensor v_cache, MaybeTensor k_scale,
               MaybeTensor v_scale) {
  const Call call("append_kv", "k", k);
  append(call, describe_kv(call, {k, v, kv_cache, slots, v_cache, k_scale, v_scale}));
}

void register_ops(Library& m) {
  m.impl("append_cache", TORCH_BOX(&append_cache));
  m.impl("append_kv", TORCH_BOX(&append_kv));
}

}  // namespace

FI_REGISTER(register_ops)

}  // namespace fi::cache
