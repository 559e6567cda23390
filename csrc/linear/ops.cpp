// `linear` and `add_rmsnorm_linear` as ops.
#include <tuple>

#include "attention/host/workspace.h"
#include "linear/compute.h"

namespace fi::linear {
namespace {

Results run(const char* op, const Inputs& in, const MaybeTensor& counters, Results results = {}) {
  const Call call(op, "x", in.x);
  compute(call, in, attention::checked_counters(call, counters), results);
  return results;
}

Tensor linear(Tensor x, Tensor weight, MaybeTensor bias, int64_t gate, MaybeTensor weight_scale, bool frozen,
              MaybeTensor /*scratch*/, MaybeTensor counters) {
  return *run("linear", {x, weight, bias, gate, weight_scale, frozen}, counters).out;
}

void linear_out(Tensor x, Tensor weight, MaybeTensor bias, int64_t gate, MaybeTensor weight_scale,
                bool frozen, MaybeTensor /*scratch*/, MaybeTensor counters, Tensor out) {
  run("linear", {x, weight, bias, gate, weight_scale, frozen}, counters, {out});
}

std::tuple<Tensor, Tensor> add_rmsnorm_linear(Tensor x, Tensor residual, Tensor norm_weight, Tensor weight,
                                              MaybeTensor bias, double eps, double weight_bias, int64_t gate,
                                              MaybeTensor weight_scale, bool frozen, MaybeTensor /*scratch*/,
                                              MaybeTensor counters) {
  const NormInputs norm{residual, norm_weight, eps, weight_bias};
  const Results results =
      run("add_rmsnorm_linear", {x, weight, bias, gate, weight_scale, frozen, &norm}, counters);
  return {*results.out, *results.new_residual};
}

void add_rmsnorm_linear_out(Tensor x, Tensor residual, Tensor norm_weight, Tensor weight, MaybeTensor bias,
                            double eps, double weight_bias, int64_t gate, MaybeTensor weight_scale,
                            bool frozen, MaybeTensor /*scratch*/, MaybeTensor counters, Tensor out,
                            Tensor new_residual) {
  const NormInputs norm{residual, norm_weight, eps, weight_bias};
  run("add_rmsnorm_linear", {x, weight, bias, gate, weight_scale, frozen, &norm}, counters,
      {out, new_residual});
}

void register_ops(Library& m) {
  m.impl("linear", TORCH_BOX(&linear));
  m.impl("linear.out", TORCH_BOX(&linear_out));
  m.impl("add_rmsnorm_linear", TORCH_BOX(&add_rmsnorm_linear));
  m.impl("add_rmsnorm_linear.out", TORCH_BOX(&add_rmsnorm_linear_out));
}

}  // namespace

FI_REGISTER(register_ops)

}  // namespace fi::linear
