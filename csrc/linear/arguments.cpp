#include "linear/arguments.h"

#include <algorithm>
#include <array>

namespace fi::linear {
namespace {

// The kernels count a row's bytes, and the columns, in 32 bits.
constexpr int64_t kMaxSize = 1 << 28;

WeightScales describe_scales(const Call& call, const Arg& scale, const Arg& weight) {
  if (!scale) return {};
  if (weight.dtype != DType::e4m3) {
    call.fail("weight_scale was given, but weight is ", weight.dtype, " and only ", DType::e4m3,
              " has scales");
  }
  call.need_dtype(scale, {DType::f32});
  const std::array<int64_t, 2> blocks{ceil_div<int64_t>(weight.size(0), kScaleBlock),
                                      ceil_div<int64_t>(weight.size(1), kScaleBlock)};
  if (scale.dim() <= 1 && scale.numel() == 1) return {scale.data};
  if (scale.dim() == 1 && scale.size(0) == weight.size(0)) return {scale.data, scale.stride(0)};
  if (!std::ranges::equal(scale.shape, blocks)) {
    call.fail("weight_scale has shape ", scale.shape, ", but must have shape [1], [", weight.size(0), "] or ",
              Shape(blocks));
  }
  call.need_unit_stride(scale);
  return {scale.data, scale.stride(0), ceil_log2(kScaleBlock), int(blocks[1] - 1)};
}

void check_weight(const Call& call, const Arg& x, const Arg& weight, int64_t gate) {
  call.need_dims(weight, 2, 2, "[N, K]");
  call.need_dtype(weight, {x.dtype, DType::e4m3});
  call.need_shape(weight, {weight.size(0), x.size(-1)});
  call.need_unit_stride(weight);
  if (const int multiple = weight.dtype == DType::e4m3 ? 16 : 8; weight.size(1) % multiple) {
    call.fail("weight has shape ", weight.shape, ", but K must be a multiple of ", multiple, " in ",
              weight.dtype);
  }
  if (greater(weight.size(0), weight.size(1)) > kMaxSize) {
    call.fail("weight has shape ", weight.shape, ", but neither size may exceed ", kMaxSize);
  }
  if (gate < 0 || gate > int(Gate::gelu_tanh)) {
    call.fail("gate is ", gate, ", but must be 0 (none), 1 (silu) or 2 (gelu_tanh)");
  }
  if (gate && weight.size(0) % 2) {
    call.fail("weight has shape ", weight.shape, ", but a gate needs an even number of rows");
  }
}

Arg like_x(const Call& call, const Arg& arg, const Arg& x, Shape shape) {
  call.need_dtype(arg, {x.dtype});
  call.need_shape(arg, shape);
  call.need_unit_stride(arg);
  return arg;
}

Arg result(const Call& call, const char* name, MaybeTensor& tensor, const Arg& x, Shape shape) {
  if (!tensor) tensor = call.empty(shape, x.dtype);
  return like_x(call, call.output(name, *tensor), x, shape);
}

}  // namespace

Params describe(const Call& call, const Inputs& in, Results& results, bool has_out) {
  const Arg x = call.input("x", in.x), weight = call.input("weight", in.weight);
  const Arg bias = call.input("bias", in.bias), scale = call.input("weight_scale", in.weight_scale);
  call.need_dims(x, 1, INT32_MAX, "[..., K]");
  call.on_gpu() ? call.need_dtype(x, {DType::f16, DType::bf16})
                : call.need_dtype(x, {DType::f16, DType::bf16, DType::f32});
  call.need_unit_stride(x);
  check_weight(call, x, weight, in.gate);

  Params p{};
  p.weight = weight.data, p.weight_stride = weight.stride(0);
  p.dtype = x.dtype, p.weight_dtype = weight.dtype;
  p.gate = Gate(in.gate), p.frozen = in.frozen;
  p.k = weight.size(1), p.columns = weight.size(0) / p.halves();
  p.scales = describe_scales(call, scale, weight);
  p.bias = call.floats(bias, weight.size(0), x.dtype);

  Arg residual, norm_weight, new_residual;
  if (in.norm) {
    residual = like_x(call, call.input("residual", in.norm->residual), x, x.shape);
    norm_weight = call.input("norm_weight", in.norm->weight);
    p.norm.weight = call.floats(norm_weight, p.k, x.dtype);
    call.need_unit_stride(norm_weight);
    p.norm.eps = call.epsilon(in.norm->eps);
    p.norm.weight_bias = in.norm->weight_bias;
    if (!std::isfinite(p.norm.weight_bias))
      call.fail("weight_bias is ", in.norm->weight_bias, ", but must be finite");
    new_residual = result(call, "new_residual", results.new_residual, x, x.shape);
  }
  const Arg out = has_out ? result(call, "out", results.out, x, with_last(x.shape, p.columns)) : Arg{};
  // Every block reads all of x and the residual, so neither may be replaced in place.
  for (const Arg& input : {x, residual, norm_weight, weight, bias, scale}) {
    call.need_apart(out, input);
    call.need_apart(new_residual, input);
  }
  call.need_apart(new_residual, out);

  p.rows =
      call.rows(x.leading(),
                {{x, p.x}, {out, p.out}, {residual, p.norm.residual}, {new_residual, p.norm.new_residual}});
  p.aligned = std::ranges::all_of(std::array{x, weight, residual, norm_weight, new_residual},
                                  [](const Arg& arg) { return arg.aligned(16); });
  return p;
}

}  // namespace fi::linear
