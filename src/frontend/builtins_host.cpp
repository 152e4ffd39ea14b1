// PyTorch's functions on whole host tensors. What is not here, or not in a form that is, goes back
// to Python.
#include <algorithm>
#include <utility>

#include "frontend/builtins.h"
#include "frontend/host_operations.h"
#include "frontend/host_views.h"
#include "frontend/transfers.h"

namespace deuteron::frontend {
namespace {

/// One program scans a row, so PyTorch is left the few rows that are longer than this.
constexpr int64_t kLongestScan = int64_t{1} << 20;

/// Gives nothing to leave the call to the builtin's other implementation.
using HostForm = std::function<std::optional<Value>(Call&)>;

[[noreturn]] void leave_to_python(const Call& call) {
  throw NeedsPython(
      call.context
          .error(Code::Unsupported, fmt("this use of {} is not supported in kernels", call.title()))
          .help(kSeeManual));
}

/// Makes `form` the first choice in host code for each of `names`.
void extend(BuiltinTable& table, std::string_view names, const HostForm& form) {
  BuiltinTable named;
  named.add(names, {});
  for (const auto& entry : named.entries) {
    BuiltinTable::Implementation& slot = table.entries[entry.first];
    slot = [form, other = std::move(slot)](Call& call) {
      if (call.context.device == nullptr) {
        if (std::optional<Value> result = form(call)) return *result;
      }
      if (!other) leave_to_python(call);
      return other(call);
    };
  }
}

bool starts_with_tensor(const Call& call) {
  return !call.arguments.empty() && call.arguments[0].is<HostTensor>();
}

/// Whether a `device` argument names the kernel's own.
bool is_own_device(const Call& call, const Value& device) {
  const std::string& own = call.context.host.options.device;
  if (device.is<None>()) return true;
  const std::string name = device.is<DeviceName>()    ? device.get<DeviceName>().text
                           : device.is<std::string>() ? device.get<std::string>()
                                                      : "";
  return name == own || name == own.substr(0, own.find(':'));
}

std::optional<Value> pointwise(Call& call, const std::string& name, bool is_in_place) {
  Values operands = call.arguments;
  for (const auto& keyword : call.keywords) {
    if (keyword.first == "out" || keyword.first == "inplace") leave_to_python(call);
    operands.push_back(keyword.second);
  }
  const auto is_tensor = [](const Value& x) { return x.is<HostTensor>(); };
  if (std::none_of(operands.begin(), operands.end(), is_tensor)) return std::nullopt;
  if (name.ends_with(".positive") && operands.size() == 1) return operands[0];  // It is no copy.
  const auto* last = operands.back().as<Expr>();
  const bool may_mean_in_place =
      name.starts_with("torch.nn.") && last != nullptr && last->type == DType::Bool;
  if (may_mean_in_place || (is_in_place && !starts_with_tensor(call))) leave_to_python(call);
  const auto compute = [&](const Values& values) {
    Call inner{call.context, name, values, call.keywords};
    inner.arguments.resize(call.arguments.size());
    for (size_t i = 0; i < inner.keywords.size(); ++i)
      inner.keywords[i].second = values[call.arguments.size() + i];
    return invoke(inner);
  };
  if (const auto result = map_tensors(call.context, operands, compute, is_in_place)) return *result;
  leave_to_python(call);
}

void extend_pointwise(BuiltinTable& table) {
  BuiltinTable functions;
  add_pointwise_builtins(functions);
  for (const auto& entry : functions.entries) {
    const std::string& name = entry.first;
    if (name.ends_with('_')) continue;
    extend(table, name, [name](Call& call) { return pointwise(call, name, false); });
    if (!name.starts_with("Tensor.")) continue;
    extend(table, name + "_", [name](Call& call) { return pointwise(call, name, true); });
  }
}

/// The dimensions that `dims` names; all if it names none.
std::vector<bool> chosen_dims(Call& call, const Value& dims, int rank) {
  const Values named = dims.is<None>() ? Values{} : call.context.one_or_more(dims);
  std::vector<bool> chosen(rank, named.empty());
  for (const Value& dim : named) {
    const int at = call.context.dim(dim, std::max(rank, 1));
    if (rank == 0) continue;
    if (chosen[at]) leave_to_python(call);
    chosen[at] = true;
  }
  return chosen;
}

/// `arguments` are the input, the dimensions and `keepdim`.
Value reduced(Call& call, const Values& arguments, const HostReduction& reduction) {
  Context& context = call.context;
  const HostTensor& x = arguments[0].get<HostTensor>();
  if (x.dtype > DType::F64 || reduction.dtype > DType::F64) leave_to_python(call);
  const std::vector<bool> chosen = chosen_dims(call, arguments[1], x.rank());
  const bool needs_elements = call.name.ends_with("max") || call.name.ends_with("min");
  for (int dim = 0; needs_elements && dim < x.rank(); ++dim) {
    if (!chosen[dim]) continue;
    context.host.check(less(integer(0), x.sizes[dim]), Code::Shape,
                       {{"a dimension of size 0 has no maximum or minimum"}},
                       "test the size first");
  }
  const bool keeps = context.static_bool(arguments[2], "keepdim");
  HostTensor result = reduce_tensor(context, x, chosen, reduction);
  for (int dim = 0; keeps && dim < x.rank(); ++dim) {
    if (chosen[dim]) result = unsqueeze(result, dim);
  }
  warn_of_host_operation(context.host);
  return result;
}

DType total_type(Call& call, const Value& input, const Value& dtype) {
  const DType own = input.get<HostTensor>().dtype;
  const DType result = call.context.dtype(dtype, ir::is_float(own) ? own : DType::I64);
  if (result == DType::Bool) leave_to_python(call);
  return result;
}

void extend_reductions(BuiltinTable& table) {
  const auto add = [&](std::string_view names, const std::function<Value(Call&)>& form) {
    extend(table, names, [form](Call& call) {
      return starts_with_tensor(call) ? std::optional(form(call)) : std::nullopt;
    });
  };
  add("sum prod mean", [](Call& call) {
    const Values a = call.bind("input dim|axis? keepdim|keepdims? * dtype?");
    const HostReduction reduction{call.name.ends_with("prod") ? OpKind::Mul : OpKind::Add,
                                  total_type(call, a[0], a[3]), call.name.ends_with("mean")};
    if (reduction.averages && !ir::is_float(reduction.dtype)) leave_to_python(call);
    return reduced(call, a, reduction);
  });
  add("amax amin max min", [](Call& call) {
    const bool takes_dims = call.name.ends_with("amax") || call.name.ends_with("amin");
    if (!takes_dims && call.arguments.size() + call.keywords.size() > 1) leave_to_python(call);
    const Values a = call.bind("input dim|axis? keepdim|keepdims?");
    return reduced(
        call, a,
        {call.name.ends_with("max") ? OpKind::Max : OpKind::Min, a[0].get<HostTensor>().dtype});
  });
  add("any all", [](Call& call) {
    const Values a = call.bind("input dim|axis? keepdim|keepdims?");
    const HostTensor& x = a[0].get<HostTensor>();
    // The minimum and the maximum of nothing are no truth values, and PyTorch keeps uint8 here.
    const bool may_be_empty = call.context.host.decide(less(integer(0), product(x.sizes))) != true;
    if (may_be_empty || x.dtype == DType::U8 ||
        (a[1].is<Sequence>() && call.context.items(a[1]).empty()))
      leave_to_python(call);
    return reduced(call, a, {call.name.ends_with("any") ? OpKind::Max : OpKind::Min, DType::Bool});
  });
  add("cumsum cumprod", [](Call& call) -> Value {
    const Values a = call.bind("input dim|axis * dtype?");
    const HostTensor& x = a[0].get<HostTensor>();
    const DType dtype = total_type(call, a[0], a[2]);
    if (x.rank() == 0 || std::max(x.dtype, dtype) > DType::F64) leave_to_python(call);
    const int dim = call.context.dim(a[1], x.rank());
    if (call.context.host.example(x.sizes[dim]) > kLongestScan) leave_to_python(call);
    warn_of_host_operation(call.context.host);
    return scan_tensor(call.context, x, dim, call.name.ends_with("sum") ? OpKind::Add : OpKind::Mul,
                       dtype);
  });
}

std::optional<Value> joined(Call& call) {
  Context& context = call.context;
  Host& host = context.host;
  const Values a = call.bind("tensors dim|axis?");
  if (!a[0].is<Sequence>()) leave_to_python(call);
  std::vector<HostTensor> parts;
  for (const Value& part : context.items(a[0])) {
    if (!part.is<HostTensor>()) leave_to_python(call);
    parts.push_back(part.get<HostTensor>());
    if (parts.back().rank() != parts[0].rank()) leave_to_python(call);
  }
  if (parts.empty()) leave_to_python(call);
  const bool stacks = call.name == "torch.stack";
  const int dim =
      context.dim(a[1].is<None>() ? integer(0) : a[1], parts[0].rank() + (stacks ? 1 : 0));
  DType dtype = parts[0].dtype;
  Expr length = integer(0);
  for (HostTensor& part : parts) {
    if (stacks) part = unsqueeze(part, dim);
    for (int i = 0; i < part.rank(); ++i) {
      if (i == dim) continue;
      host.check(equal(part.sizes[i], parts[0].sizes[i]), Code::Shape,
                 {{"tensors with the sizes ", parts[0].sizes[i], " and ", part.sizes[i],
                   " cannot be joined"}},
                 "make them agree in all the other dimensions");
    }
    dtype = promote(dtype, part.dtype);
    length = length + part.sizes[dim];
  }
  Sizes sizes = parts[0].sizes;
  sizes[dim] = length;
  const HostTensor result = host.allocate(dtype, sizes, contiguous_strides(sizes));
  Expr begin = integer(0);
  for (const HostTensor& part : parts) {
    transfer(context, narrow(result, dim, {begin, part.sizes[dim], integer(1)}), part);
    begin = begin + part.sizes[dim];
  }
  warn_of_host_operation(host);
  return result;
}

std::optional<Value> arange(Call& call) {
  Context& context = call.context;
  Values a = call.bind("start? end? step? * dtype? device?");
  if (a[1].is<None>()) std::swap(a[0], a[1]);
  if (a[0].is<None>()) a[0] = integer(0);
  if (a[2].is<None>()) a[2] = integer(1);
  const auto is_int = [](const Value& x) {
    return x.is<Expr>() && x.get<Expr>().type == DType::I64;
  };
  if (!std::all_of(a.begin(), a.begin() + 3, is_int) || !is_own_device(call, a[4]))
    leave_to_python(call);
  const Expr& begin = a[0].get<Expr>();
  const Expr& end = a[1].get<Expr>();
  const Expr& step = a[2].get<Expr>();
  const Expr arrives = choose(less(integer(0), step), at_most(begin, end),
                              both(less(step, integer(0)), at_most(end, begin)));
  context.host.check(arrives, Code::Argument,
                     {{"a range with steps of ", step, " does not lead from ", begin, " to ", end}},
                     "give a step with the sign of end - start");
  return count_up(context, begin, step,
                  trip_count(begin, end, as_int(step) == 0 ? integer(1) : step),
                  context.dtype(a[3], DType::I64));
}

/// The number of elements from the first of a strided tensor to past its last.
Expr checked_span(Call& call, const Sizes& sizes, const Sizes& strides) {
  if (sizes.size() != strides.size()) leave_to_python(call);
  Expr span = integer(1);
  for (size_t i = 0; i < sizes.size(); ++i) {
    call.context.host.check(
        at_most(integer(0), smaller(sizes[i], strides[i])), Code::Shape,
        {{"a dimension cannot have the size ", sizes[i], " and the stride ", strides[i]}},
        "give sizes and strides of 0 or more");
    span = span + (sizes[i] - integer(1)) * strides[i];
  }
  return choose(equal(product(sizes), integer(0)), integer(0), span);
}

std::optional<Value> empty_strided(Call& call) {
  Context& context = call.context;
  const Values a = call.bind("size stride * dtype? device?");
  if (!is_own_device(call, a[3])) leave_to_python(call);
  const Sizes sizes = context.host_ints(a[0], "a size");
  const Sizes strides = context.host_ints(a[1], "a stride");
  HostTensor result = context.host.allocate(context.dtype(a[2], context.host.options.default_dtype),
                                            {checked_span(call, sizes, strides)}, {integer(1)});
  result.sizes = sizes;
  result.strides = strides;
  return result;
}

/// The plan knows neither where in its storage an argument starts, nor where that ends. So Python
/// gets all but the views that stay within the tensor.
std::optional<Value> as_strided(Call& call) {
  Context& context = call.context;
  const Values a = call.bind("input size stride storage_offset?");
  if (!a[0].is<HostTensor>() || !a[3].is<None>()) leave_to_python(call);
  HostTensor result = a[0].get<HostTensor>();
  const Expr available = checked_span(call, result.sizes, result.strides);
  result.sizes = context.host_ints(a[1], "a size");
  result.strides = context.host_ints(a[2], "a stride");
  if (context.host.decide(at_most(checked_span(call, result.sizes, result.strides), available)) !=
      true)
    leave_to_python(call);
  return result;
}

void extend_numbers(BuiltinTable& table) {
  extend(table, "Tensor.item", [](Call& call) -> std::optional<Value> {
    if (!starts_with_tensor(call)) return std::nullopt;
    return item_of(call.context, call.bind("self")[0].get<HostTensor>());
  });
  extend(table, "builtins.int builtins.float builtins.bool builtins.range",
         [](Call& call) -> std::optional<Value> {
           for (Value& argument : call.arguments) {
             if (argument.is<HostTensor>())
               argument = item_of(call.context, argument.get<HostTensor>());
           }
           return std::nullopt;
         });
  extend(table, "Tensor.data_ptr", [](Call& call) -> std::optional<Value> {
    if (!starts_with_tensor(call)) return std::nullopt;
    return call.context.host.address_of(call.bind("self")[0].get<HostTensor>());
  });
}

}  // namespace

void add_host_builtins(BuiltinTable& table) {
  extend_pointwise(table);
  extend_reductions(table);
  extend_numbers(table);
  extend(table, "torch.cat torch.concat torch.concatenate torch.stack", joined);
  extend(table, "torch.arange", arange);
  extend(table, "torch.empty_strided", empty_strided);
  extend(table, "as_strided", as_strided);
}

}  // namespace deuteron::frontend
