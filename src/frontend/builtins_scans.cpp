// Running sums and their kin, and scans and reductions with the user's own function.
#include <algorithm>
#include <initializer_list>

#include "frontend/combinations.h"
#include "frontend/device_builtins.h"
#include "frontend/formulas.h"
#include "frontend/reductions.h"

namespace deuteron::frontend {
namespace {

/// A tensor, or a tuple of them, with the function that combines its elements.
class UserCombination {
 public:
  UserCombination(Call& call, const Value& function, const Value& input)
      : context_(call.context), function_(function), is_tuple_(input.is<Sequence>()) {
    if (function.is<Foreign>() && context_.look_up(function, "_is_kernel")) {
      function_ = context_.look_up(function, "fn").value_or(function);
    }
    for (const Value& item : context_.one_or_more(input)) {
      tensors.push_back(input_of(call, item).tensor());
    }
    if (tensors.empty()) context_.wrong_type("the input", "one or more tensors", input);
    tensors = broadcast(*context_.device, tensors);
  }

  Tensors tensors;

  Combiner combiner() const {
    return [this](const Tensors& earlier, const Tensors& later) {
      const Value result = context_.call(function_, arguments(earlier, later), {});
      const Values items = context_.one_or_more(result);
      if (items.size() != earlier.size()) {
        throw context_
            .error(Code::Type, fmt("the combining function gives {} for {} tensors",
                                   describe(result), earlier.size()))
            .help("return one value for each tensor");
      }
      Tensors combined;
      for (size_t i = 0; i < items.size(); ++i) combined.push_back(fit(items[i], earlier[i]));
      return combined;
    };
  }

  Value result() const {
    return is_tuple_ ? make_sequence({tensors.begin(), tensors.end()}) : Value(tensors[0]);
  }

 private:
  /// Whether the function takes the items of two tuples one by one.
  bool takes_items() const {
    const auto* function = function_.as<Function>();
    if (function == nullptr) return false;
    int required = 0;
    for (const Node& parameter : (*function->definition)[0].children) {
      if (parameter.text == "/") continue;
      if (parameter.text == "*" || parameter.text.starts_with("**")) break;
      if (parameter.text.starts_with('*')) return true;
      required += parameter[1].is_absent() ? 1 : 0;
    }
    return required > 2;
  }

  Values arguments(const Tensors& earlier, const Tensors& later) const {
    Values items(earlier.begin(), earlier.end());
    if (is_tuple_ && !takes_items()) {
      return {make_sequence(items), make_sequence({later.begin(), later.end()})};
    }
    items.insert(items.end(), later.begin(), later.end());
    return items;
  }

  Tensor fit(const Value& result, const Tensor& argument) const {
    const DType dtype = argument.dtype();
    const std::optional<Tensor> x = as_scalar(*context_.device, context_.tensor(result));
    if (x && category(x->dtype()) <= category(dtype)) {
      return context_.tensor(result.is_scalar() ? result : Value(*x), dtype);
    }
    throw context_
        .error(Code::Type, fmt("the combining function makes {} of two elements of {}",
                               describe(result), torch_name(dtype)))
        .help("it must give one element of the input's dtype; convert the input first");
  }

  Context& context_;
  Value function_;
  bool is_tuple_;
};

/// Like `scan`, but `dim` may count from the end, and a tensor without dimensions has the dim 0.
Tensors scan_along(Context& context, const Tensors& tensors, const Value& dim, const Value& reverse,
                   const Combiner& combiner) {
  const int at = context.dim(dim, std::max(tensors[0].rank(), 1));
  if (tensors[0].rank() == 0) return tensors;
  return scan(*context.device, tensors, at, context.static_bool(reverse, "reverse"), combiner);
}

Value associative_scan(Call& call) {
  const Values a = call.bind("combine_fn input_tensor|xs dim reverse? combine_mode?");
  UserCombination user(call, a[0], a[1]);
  user.tensors = scan_along(call.context, user.tensors, a[2], a[3], user.combiner());
  return user.result();
}

Tensors fillers_for(Context& context, const Tensors& tensors, const Value& other) {
  const Values others = other.is<Sequence>()
                            ? context.items(other)
                            : Values(tensors.size(), other.is<None>() ? integer(0) : other);
  if (others.size() != tensors.size()) {
    context.wrong_type("other", fmt("a number or {} of them", tensors.size()), other);
  }
  Tensors fillers;
  for (size_t i = 0; i < others.size(); ++i) {
    fillers.push_back(context.tensor(others[i], tensors[i].dtype()));
    if (fillers.back().rank() > 0) context.wrong_type("other", "a number", others[i]);
  }
  return fillers;
}

Value user_reduce(Call& call) {
  Context& context = call.context;
  Device& device = *context.device;
  const Values a = call.bind("combine_fn input_tensor dim? other? keep_dims?");
  UserCombination user(call, a[0], a[1]);
  const Tensors fillers = fillers_for(context, user.tensors, a[3]);
  const int rank = user.tensors[0].rank();
  const int first = a[2].is<None>() ? 0 : context.dim(a[2], rank);
  for (int dim = a[2].is<None>() ? rank - 1 : first; dim >= first; --dim) {
    user.tensors = fold_lanes(device, user.tensors, dim, fillers, user.combiner());
    if (context.static_bool(a[4], "keep_dims")) continue;
    for (Tensor& x : user.tensors) x = squeeze(device, x, dim);
  }
  return user.result();
}

/// Scans `x` in the dtype that `dtype` accumulates in.
Value accumulate(const Term& x, DType dtype, const Value& dim, const Value& reverse,
                 const std::function<Term(const Term&, const Term&)>& step) {
  const Tensors running =
      scan_along(*x.context, {x.to(dtype).to(compute_type(dtype)).tensor()}, dim, reverse,
                 [&](const Tensors& earlier, const Tensors& later) {
                   return Tensors{step(x.lift(earlier[0]), x.lift(later[0])).tensor()};
                 });
  return x.lift(running[0]).to(dtype).value;
}

/// PyTorch's forms widen integers; the language's own keep them, as any scan does.
Value running_total(Call& call, OpKind kind) {
  const Values a = call.bind("input|input_tensor dim|axis reverse? * dtype?");
  const Term x = input_of(call, a[0]);
  const bool keeps_dtype =
      ir::is_float(x.dtype()) || (call.name.starts_with("deuteron.") && ir::is_int(x.dtype()));
  return accumulate(x, call.context.dtype(a[3], keeps_dtype ? x.dtype() : DType::I64), a[1], a[2],
                    [kind](const Term& p, const Term& q) { return p.apply(kind, q); });
}

Value running_log_sum_exp(Call& call) {
  const Values a = call.bind("input dim");
  const Term x = input_of(call, a[0]);
  return accumulate(x, require_floats(call, x.dtype()), a[1], None{}, log_add_exp);
}

/// As in PyTorch, the latest NaN wins, or else the latest tie.
Value running_extreme(Call& call, OpKind kind) {
  Context& context = call.context;
  Device& device = *context.device;
  const Values a = call.bind("input dim");
  const Term x = input_of(call, a[0]);
  const Shape shape = x.tensor().shape;
  const Tensor lanes = shape.empty()
                           ? splat(device.kernel.index(0), {})
                           : lanes_along(device, shape, context.dim(a[1], x.tensor().rank()));
  const Tensors running = scan_along(
      context, {x.to(compute_type(x.dtype())).tensor(), lanes}, a[1], None{},
      [&](const Tensors& earlier, const Tensors& later) {
        const Term next = x.lift(later[0]);
        const Term wins =
            is_nan(next) | (kind == OpKind::Max ? next >= earlier[0] : next <= earlier[0]);
        return Tensors{wins.select(later[0], earlier[0]).tensor(),
                       wins.select(later[1], earlier[1]).tensor()};
      });
  return make_record({{"values", context.tensor(running[0], x.dtype())},
                      {"indices", context.tensor(running[1], DType::I64)}});
}

}  // namespace

void add_scan_builtins(BuiltinTable& table) {
  table.add("dl.associative_scan torch._higher_order_ops.associative_scan",
            on_device(associative_scan));
  table.add("dl.reduce", on_device(user_reduce));
  add_elementwise(table, "cumsum dl.cumsum",
                  [](Call& call) { return running_total(call, OpKind::Add); });
  add_elementwise(table, "cumprod dl.cumprod",
                  [](Call& call) { return running_total(call, OpKind::Mul); });
  table.add("logcumsumexp", on_device(running_log_sum_exp));
  for (const OpKind kind : {OpKind::Max, OpKind::Min}) {
    table.add(fmt("cum{}", kind),
              on_device([kind](Call& call) { return running_extreme(call, kind); }));
  }
  add_sorting_builtins(table);
}

}  // namespace deuteron::frontend
