// Means, variances, norms, and the normalisations that are made of them.
#include <cmath>
#include <limits>

#include "frontend/gradients.h"
#include "frontend/reduction_call.h"

namespace deuteron::frontend {
namespace {

Value mean(Call& call) {
  const Values a = call.bind("input dim|axis? keepdim|keepdims? * dtype?");
  const Reduction over(call, a[0], a[1]);
  const DType dtype = require_floats(call, call.context.dtype(a[3], over.dtype()));
  return over.finish(over.mean(over.input(dtype)), dtype, a[2]);
}

/// A root of a sum of powers, which is 0 at a kink.
Term flat_at_zero(const Term& root) {
  return with_gradient_of(root, [&] { return root.equals(0).select(0, root); });
}

/// The variance, or its root, and the mean. Two passes keep a large mean from drowning the spread.
Values spread_and_mean(Call& call, bool takes_root) {
  Values a = call.bind("input dim|axis? unbiased? keepdim|keepdims? * correction?");
  if (a[1].is<Expr>() && a[1].get<Expr>().type == DType::Bool) std::swap(a[1], a[2]);
  const Reduction over(call, a[0], a[1]);
  const DType dtype = require_floats(call, over.dtype());
  const Term x = over.input(dtype);
  const Term centre = over.mean(x);
  const Term deviation = x - centre;
  const Term freedom = (over.count() - or_default(call, a[a[4].is<None>() ? 2 : 4], 1)).max(0);
  const Term variance = over.combine(OpKind::Add, deviation * deviation) / freedom;
  return {over.finish(takes_root ? flat_at_zero(variance.sqrt()) : variance, dtype, a[3]),
          over.finish(centre, dtype, a[3])};
}

double order_of(Call& call, const Value& order) {
  if (order.is<None>() || same(order, std::string("fro"))) return 2;
  const std::optional<Expr> known = call.context.try_constant(order);
  if (known) return std::get<double>(cast(*known, DType::F64).constant);
  throw call.context.error(Code::Argument, "the order of a norm must be a constant number or 'fro'")
      .help("write a literal, or annotate the parameter with dl.constexpr");
}

Term norm_of(const Reduction& over, const Term& x, double order) {
  if (order == 2) return flat_at_zero(over.combine(OpKind::Add, x * x).sqrt());
  if (order == 0) return over.combine(OpKind::Add, x.differs(0).to(x.dtype()));
  if (std::isinf(order)) return over.combine(order > 0 ? OpKind::Max : OpKind::Min, x.abs());
  const Term root = over.combine(OpKind::Add, x.abs().pow(order)).pow(1 / order);
  return order == 1 ? root : flat_at_zero(root);
}

Value norm(Call& call) {
  const Values a = call.bind("input|x p|ord? dim? keepdim? * dtype?");
  const Reduction over(call, a[0], a[2]);
  const double order = order_of(call, a[1]);
  if (call.name == "torch.linalg.norm" && a[1].is<Expr>() && over.dims().size() > 1) {
    throw call.context.error(Code::Unsupported, "of the matrix norms, only 'fro' is supported")
        .help("for the norm of all elements, use torch.linalg.vector_norm");
  }
  const DType dtype = require_floats(call, call.context.dtype(a[4], over.dtype()));
  return over.finish(norm_of(over, over.input(dtype), order), dtype, a[3]);
}

Value normalize(Call& call) {
  const Values a = call.bind("input p? dim? eps?");
  const Reduction over(call, a[0], a[2].is<None>() ? integer(1) : a[2]);
  const DType dtype = require_floats(call, over.dtype());
  const Term x = over.input(dtype);
  const Term length = norm_of(over, x, order_of(call, a[1]));
  return (x / length.max(or_default(call, a[3], 1e-12))).to(dtype).value;
}

/// The last dimensions of `input`, which must have the sizes `normalized_shape`.
Value trailing_dims(Call& call, const Value& input, const Value& normalized_shape) {
  Context& context = call.context;
  const Shape shape = context.tensor(input).shape;
  const Values sizes = context.one_or_more(normalized_shape);
  bool fits = !sizes.empty() && sizes.size() <= shape.size();
  Values dims;
  for (size_t i = 0; fits && i < sizes.size(); ++i) {
    const size_t dim = shape.size() - sizes.size() + i;
    fits = same(sizes[i], context.size_of(shape[dim])) ||
           unify(shape[dim], context.axis(sizes[i])) == shape[dim];
    dims.emplace_back(integer(static_cast<int64_t>(dim)));
  }
  if (fits) return make_sequence(dims);
  throw context
      .error(Code::Shape, fmt("normalized_shape is not the end of the shape {}", describe(shape)))
      .help("load the normalised dimensions whole, as in x[tile, :]");
}

/// `x` over the root of its mean square, times `weight` if there is one.
Term rescale(Call& call, const Reduction& over, const Term& x, const Term& epsilon,
             const Value& weight) {
  const Term scaled = x * (over.mean(x * x) + epsilon).apply(OpKind::Rsqrt);
  return weight.is<None>() ? scaled : scaled * input_of(call, weight);
}

Value layer_norm(Call& call) {
  const Values a = call.bind("input normalized_shape weight? bias? eps?");
  const Reduction over(call, a[0], trailing_dims(call, a[0], a[1]));
  const DType dtype = require_floats(call, over.dtype());
  const Term x = over.input(dtype);
  const Term scaled = rescale(call, over, x - over.mean(x), or_default(call, a[4], 1e-5), a[2]);
  return (a[3].is<None>() ? scaled : scaled + input_of(call, a[3])).to(dtype).value;
}

Value rms_norm(Call& call) {
  const Values a = call.bind("input normalized_shape weight? eps?");
  const Reduction over(call, a[0], trailing_dims(call, a[0], a[1]));
  const DType dtype = require_floats(call, over.dtype());
  const double epsilon = dtype == DType::F64 ? std::numeric_limits<double>::epsilon()
                                             : std::numeric_limits<float>::epsilon();
  return rescale(call, over, over.input(dtype), or_default(call, a[3], epsilon), a[2])
      .to(dtype)
      .value;
}

}  // namespace

void add_statistics_builtins(BuiltinTable& table) {
  table.add("mean", on_device(mean));
  for (const bool takes_root : {false, true}) {
    const std::string name = takes_root ? "std" : "var";
    table.add(name, on_device([=](Call& call) { return spread_and_mean(call, takes_root)[0]; }));
    table.add(fmt("torch.{}_mean", name), on_device([=](Call& call) {
                return make_sequence(spread_and_mean(call, takes_root));
              }));
  }
  table.add("norm torch.linalg.norm torch.linalg.vector_norm", on_device(norm));
  table.add("F.normalize", on_device(normalize));
  table.add("F.layer_norm torch.layer_norm", on_device(layer_norm));
  table.add("F.rms_norm torch.rms_norm", on_device(rms_norm));
}

}  // namespace deuteron::frontend
