// The routers and topk: checks, allocation and registration.
#include <cmath>
#include <tuple>

#include "host/call.h"
#include "topk/params.h"

namespace fi::topk {
namespace {

using Results = std::tuple<Tensor, Tensor>;

void need_floats(const Call& call, const Arg& arg) {
  call.need_dtype(arg, {DType::f16, DType::bf16, DType::f32});
  call.need_unit_stride(arg);
}

int in_range(const Call& call, const char* name, int64_t value, int least, int most) {
  if (value < least || value > most)
    call.fail(name, " is ", value, ", but must be from ", least, " to ", most);
  return value;
}

int64_t count_rows(Shape leading) {
  int64_t count = 1;
  for (int64_t size : leading) count *= size;
  return count;
}

// `arg`'s shape starts with `leading`.
Matrix matrix(const Call& call, const Arg& arg, Shape leading) {
  if (!arg) return {};
  RowView view;
  if (call.rows(leading, {{arg, view}}).dims > 1) {
    call.fail(arg.name, " has shape ", arg.shape, " and strides ", arg.strides,
              ", but its leading dimensions must merge into one");
  }
  return {view.data, view.strides[0]};
}

// One element for each row.
Matrix per_row(const Call& call, const Arg& arg, Shape leading, std::initializer_list<DType> dtypes) {
  call.need_dtype(arg, dtypes);
  call.need_shape(arg, leading);
  return matrix(call, arg, leading);
}

// The two results of an op.
struct Outputs {
  Results tensors;
  Matrix values, ids;
};

// Checks the `given` results, or allocates some. `name`, `dtype` and `width` are those of the first.
Outputs outputs(const Call& call, std::optional<Results> given, const char* name, DType dtype,
                const Arg& input, int width, int k, std::initializer_list<const Arg*> other_inputs) {
  const std::vector<int64_t> value_shape = with_last(input.shape, width),
                             id_shape = with_last(input.shape, k);
  if (!given) {
    Tensor values = call.empty(value_shape, dtype), ids = call.empty(id_shape, DType::i32);
    const Matrix value_rows{static_cast<char*>(values.mutable_data_ptr()), width * size_of(dtype)};
    const Matrix id_rows{static_cast<char*>(ids.mutable_data_ptr()), k * size_of(DType::i32)};
    return {{std::move(values), std::move(ids)}, value_rows, id_rows};
  }
  const auto checked = [&](const Arg& out, DType wanted, Shape shape) {
    call.need_dtype(out, {wanted});
    call.need_shape(out, shape);
    call.need_unit_stride(out);
    call.need_apart(out, input);
    for (const Arg* other : other_inputs) call.need_apart(out, *other);
    return matrix(call, out, input.leading());
  };
  const Arg values = call.output(name, std::get<0>(*given)), ids = call.output("ids", std::get<1>(*given));
  const Matrix value_rows = checked(values, dtype, value_shape), id_rows = checked(ids, DType::i32, id_shape);
  call.need_apart(ids, values);
  return {*std::move(given), value_rows, id_rows};
}

constexpr const char* kRouterNames[] = {"topk_softmax", "topk_sigmoid", "topk_sqrt_softplus"};

Results route(Score score, const Tensor& logits_tensor, int64_t k, bool renormalize, double scale,
              const MaybeTensor& bias_tensor, int64_t groups, int64_t top_groups,
              const MaybeTensor& padding_tensor, std::optional<Results> given) {
  const Call call(kRouterNames[int(score)], "logits", logits_tensor);
  const Arg logits = call.input("logits", logits_tensor), bias = call.input("bias", bias_tensor);
  const Arg padding = call.input("padding", padding_tensor);
  call.need_dims(logits, 1, INT32_MAX, "[..., experts]");
  need_floats(call, logits);
  if (logits.size(-1) < 1 || logits.size(-1) > kMaxExperts) {
    call.fail("logits has ", logits.size(-1), " experts, but must have from 1 to ", kMaxExperts);
  }
  RouteParams p{};
  p.experts = logits.size(-1);
  p.k = in_range(call, "k", k, 1, kMaxExpertsPerToken);
  p.groups = in_range(call, "groups", groups, 1, kMaxGroups);
  if (p.experts % p.groups) call.fail("groups is ", groups, ", but must divide the ", p.experts, " experts");
  p.top_groups = in_range(call, "top_groups", top_groups, 1, p.groups);
  if (const int eligible = p.experts / p.groups * p.top_groups; p.k > eligible) {
    call.fail("k is ", k, ", but must be at most the ", eligible, " experts",
              p.top_groups < p.groups ? " in the top groups" : "");
  }
  p.scale = scale;
  if (!std::isfinite(p.scale)) call.fail("scale is ", scale, ", but must be finite");
  need_floats(call, bias);
  p.bias = call.floats(bias, p.experts, bias.dtype);
  p.score = score;
  p.renormalize = renormalize;
  p.dtype = logits.dtype;

  const Shape leading = logits.leading();
  p.tokens = count_rows(leading);
  p.logits = matrix(call, logits, leading);
  p.padding = per_row(call, padding, leading, {DType::boolean});
  Outputs out = outputs(call, std::move(given), "weights", DType::f32, logits, p.k, p.k, {&bias, &padding});
  p.weights = out.values;
  p.ids = out.ids;
  if (p.tokens == 0) return std::move(out.tensors);
  if (!call.on_gpu()) {
    route_cpu(p);
  } else if constexpr (kWithCuda) {
    route_cuda(p, call.gpu());
  }
  return std::move(out.tensors);
}

Indices per_row_indices(const Call& call, const Arg& arg, Shape leading) {
  const Matrix each = per_row(call, arg, leading, {DType::i32, DType::i64});
  return {each.data, each.stride, arg.dtype == DType::i64};
}

BlockTables block_tables(const Call& call, const Arg& table, int64_t page_size, const Arg& requests,
                         Shape leading) {
  if (!table) {
    if (page_size != 1) call.fail("page_size is ", page_size, ", but needs block_tables");
    if (requests) call.fail("requests was given, but needs block_tables");
    return {};
  }
  call.need_dtype(table, {DType::i32, DType::i64});
  call.need_dims(table, 2, 2, "[requests, max_pages]");
  if (const int64_t rows = count_rows(leading); !requests && table.size(0) < rows) {
    call.fail("block_tables has ", table.size(0), " rows, but without requests it needs one for each of x's ",
              rows);
  }
  if (table.stride(1) > INT32_MAX) {
    call.fail("block_tables has strides ", table.strides,
              ", but a request's pages must be under 2^31 bytes apart");
  }
  const int size = in_range(call, "page_size", page_size, 1, kMaxPageSize);
  return {.given = true,
          .pages = {table.data, table.stride(1), table.dtype == DType::i64},
          .stride = table.stride(0),
          .count = uint32_t(lesser<int64_t>(table.size(0), INT32_MAX)),
          .capacity = int(lesser<int64_t>(lesser<int64_t>(table.size(1), kMaxColumns) * size, kMaxColumns)),
          .page_size = Divisor(size),
          .last_page = (INT32_MAX - (size - 1)) / size};
}

void check_pages(const Call& call, const BlockTables& tables, int64_t row, int64_t request, int length) {
  if (request < 0 || request >= tables.count) {
    call.fail("requests[", row, "] is ", request, ", but block_tables has ", tables.count, " rows");
  }
  if (length > tables.capacity) {
    call.fail("row ", row, " has ", length, " values, but block_tables has pages for ", tables.capacity);
  }
  const Indices pages = tables.pages_of(request);
  for (int i = 0; i <= tables.page_size.quotient(length - 1); ++i) {
    if (tables.slot(pages[i], 0) >= 0) continue;
    call.fail("block_tables[", request, ", ", i, "] is ", pages[i], ", but must be from 0 to ",
              tables.last_page);
  }
}

void check_data(const Call& call, const SelectParams& p) {
  for (int64_t i = 0; i < p.rows; ++i) {
    const int64_t start = p.get(kStarts, i, 0);
    if (start < 0 || start > p.columns) {
      call.fail("starts[", i, "] is ", start, ", but must be from 0 to x's ", p.columns, " columns");
    }
    const int64_t length = p.get(kLengths, i, p.columns - start);
    if (length < 0 || length > p.columns - start) {
      call.fail("lengths[", i, "] is ", length, ", but must be from 0 to x's ", p.columns - start, " columns",
                start ? " after that row's start" : "");
    }
    if (p.tables.given && length > 0) check_pages(call, p.tables, i, p.get(kRequests, i, i), length);
  }
}

Results select(const Tensor& x_tensor, int64_t k, bool sorted, const MaybeTensor& lengths_tensor,
               const MaybeTensor& table_tensor, int64_t page_size, const MaybeTensor& requests_tensor,
               const MaybeTensor& starts_tensor, bool with_values, std::optional<Results> given) {
  const Call call("topk", "x", x_tensor);
  const Arg x = call.input("x", x_tensor), lengths = call.input("lengths", lengths_tensor);
  const Arg table = call.input("block_tables", table_tensor);
  const Arg requests = call.input("requests", requests_tensor), starts = call.input("starts", starts_tensor);
  call.need_dims(x, 1, INT32_MAX, "[..., columns]");
  need_floats(call, x);
  if (x.size(-1) > kMaxColumns)
    call.fail("x has ", x.size(-1), " columns, but must have at most ", kMaxColumns);
  SelectParams p{};
  p.columns = x.size(-1);
  p.k = in_range(call, "k", k, 0, kMaxK);
  p.sorted = sorted;
  p.dtype = x.dtype;

  const Shape leading = x.leading();
  p.rows = count_rows(leading);
  p.x = matrix(call, x, leading);
  p.per_row[kStarts] = per_row_indices(call, starts, leading);
  p.per_row[kLengths] = per_row_indices(call, lengths, leading);
  p.tables = block_tables(call, table, page_size, requests, leading);
  p.per_row[kRequests] = per_row_indices(call, requests, leading);
  Outputs out = outputs(call, std::move(given), "values", x.dtype, x, with_values ? p.k : 0, p.k,
                        {&starts, &lengths, &table, &requests});
  if (with_values) p.values = out.values;
  p.ids = out.ids;
  if (p.rows == 0 || p.k == 0) return std::move(out.tensors);
  if (!call.on_gpu()) {
    check_data(call, p);
    select_cpu(p);
  } else if constexpr (kWithCuda) {
    select_cuda(p, call.gpu());
  }
  return std::move(out.tensors);
}

template <Score kScore>
Results router(Tensor logits, int64_t k, bool renormalize, double scale, MaybeTensor bias, int64_t groups,
               int64_t top_groups, MaybeTensor padding) {
  return route(kScore, logits, k, renormalize, scale, bias, groups, top_groups, padding, std::nullopt);
}

template <Score kScore>
void router_out(Tensor logits, int64_t k, bool renormalize, double scale, MaybeTensor bias, int64_t groups,
                int64_t top_groups, MaybeTensor padding, Tensor weights, Tensor ids) {
  route(kScore, logits, k, renormalize, scale, bias, groups, top_groups, padding,
        Results{std::move(weights), std::move(ids)});
}

Results topk(Tensor x, int64_t k, bool sorted, MaybeTensor lengths, MaybeTensor table, int64_t page_size,
             MaybeTensor requests, MaybeTensor starts, bool with_values) {
  return select(x, k, sorted, lengths, table, page_size, requests, starts, with_values, std::nullopt);
}

void topk_out(Tensor x, int64_t k, bool sorted, MaybeTensor lengths, MaybeTensor table, int64_t page_size,
              MaybeTensor requests, MaybeTensor starts, bool with_values, Tensor values, Tensor ids) {
  select(x, k, sorted, lengths, table, page_size, requests, starts, with_values,
         Results{std::move(values), std::move(ids)});
}

void register_ops(Library& m) {
  m.impl("topk_softmax", TORCH_BOX(&router<Score::softmax>));
  m.impl("topk_softmax.out", TORCH_BOX(&router_out<Score::softmax>));
  m.impl("topk_sigmoid", TORCH_BOX(&router<Score::sigmoid>));
  m.impl("topk_sigmoid.out", TORCH_BOX(&router_out<Score::sigmoid>));
  m.impl("topk_sqrt_softplus", TORCH_BOX(&router<Score::sqrt_softplus>));
  m.impl("topk_sqrt_softplus.out", TORCH_BOX(&router_out<Score::sqrt_softplus>));
  m.impl("topk", TORCH_BOX(&topk));
  m.impl("topk.out", TORCH_BOX(&topk_out));
}

}  // namespace

FI_REGISTER(register_ops)

}  // namespace fi::topk
