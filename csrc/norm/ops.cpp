// rmsnorm: checks, allocation and registration.
#include <cmath>

#include "host/call.h"
#include "norm/params.h"

namespace fi::norm {
namespace {

Tensor normalize(const Tensor& x_tensor, const Tensor& weight_tensor, double eps, double weight_bias,
                 const MaybeTensor& given_out) {
  const Call call("rmsnorm", "x", x_tensor);
  const Arg x = call.input("x", x_tensor), weight = call.input("weight", weight_tensor);
  call.need_dims(x, 1, INT32_MAX, "[..., hidden]");
  call.need_dtype(x, {DType::f16, DType::bf16, DType::f32});
  call.need_unit_stride(x);
  Params p{};
  p.hidden = x.size(-1);
  p.weight = call.floats(weight, p.hidden, x.dtype).data;
  call.need_unit_stride(weight);
  p.inverse_hidden = 1.0 / p.hidden;
  p.eps = eps;
  if (!std::isfinite(p.eps) || eps < 0) call.fail("eps is ", eps, ", but must be finite and not negative");
  p.weight_bias = weight_bias;
  if (!std::isfinite(p.weight_bias)) call.fail("weight_bias is ", weight_bias, ", but must be finite");

  const Tensor result = given_out ? *given_out : call.empty(x.shape, x.dtype);
  const Arg out = call.output("out", result);
  call.need_dtype(out, {x.dtype});
  call.need_shape(out, x.shape);
  call.need_unit_stride(out);
  call.need_same_or_apart(out, x);
  call.need_apart(out, weight);
  p.rows = call.rows(x.leading(), {{x, p.x}, {out, p.out}});
  p.dtype = p.out_dtype = x.dtype;
  p.weight_dtype = weight.dtype;
  p.aligned = p.hidden % 8 == 0 && x.aligned(16) && out.aligned(16) && weight.aligned(16);
  if (x.numel() == 0) return result;
  if (!call.on_gpu()) {
    normalize_cpu(p);
  } else if constexpr (kWithCuda) {
    normalize_cuda(p, call.gpu());
  }
  return result;
}

Tensor rmsnorm(Tensor x, Tensor weight, double eps, double weight_bias) {
  return normalize(x, weight, eps, weight_bias, std::nullopt);
}

void rmsnorm_out(Tensor x, Tensor weight, double eps, double weight_bias, Tensor out) {
  normalize(x, weight, eps, weight_bias, out);
}

void register_ops(Library& m) {
  m.impl("rmsnorm", TORCH_BOX(&rmsnorm));
  m.impl("rmsnorm.out", TORCH_BOX(&rmsnorm_out));
}

}  // namespace

FI_REGISTER(register_ops)

}  // namespace fi::norm
