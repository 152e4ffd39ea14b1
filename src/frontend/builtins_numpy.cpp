// NumPy's functions, each in terms of PyTorch's, whose rules of promotion it then follows.
#include <algorithm>
#include <array>

#include "frontend/builtins.h"

namespace deuteron::frontend {
namespace {

Value delegate(const Call& call, const std::string& name, Values arguments,
               Keywords keywords = {}) {
  Call other{call.context, name, std::move(arguments), std::move(keywords)};
  return invoke(other);
}

/// NumPy also takes Python's types and the names of its own.
Value dtype_from(Context& context, const Value& given) {
  constexpr std::array<std::pair<std::string_view, DType>, 3> kPythonTypes{
      {{"builtins.bool", DType::Bool},
       {"builtins.int", DType::I64},
       {"builtins.float", DType::F64}}};
  for (const auto& [name, dtype] : kPythonTypes) {
    if (given.is<Builtin>() && given.get<Builtin>().name == name) return dtype;
  }
  for (int i = 0; given.is<std::string>() && i <= static_cast<int>(DType::F64); ++i) {
    const auto dtype = static_cast<DType>(i);
    if (given.get<std::string>() == torch_name(dtype)) return dtype;
  }
  return given.is<None>() ? given : context.dtype(given, DType::F64);
}

/// `a` is the shape or the model, the fill value if there is one, and the dtype.
Value allocate(const Call& call, const std::string& verb, Values a) {
  Context& context = call.context;
  if (context.device == nullptr && context.host.options.device.starts_with("cuda")) {
    throw context.error(Code::Device, "NumPy cannot allocate on a GPU")
        .help(fmt("use torch.{}", verb));
  }
  Value dtype = dtype_from(context, a.back());
  a.pop_back();
  if (!verb.ends_with("_like")) {
    if (!a[0].is<Sequence>()) a[0] = make_sequence({a[0]});
    if (dtype.is<None>()) dtype = a.back().is<Expr>() ? a.back().get<Expr>().type : DType::F64;
  }
  return delegate(call, "torch." + verb, std::move(a), {{"dtype", dtype}});
}

void add_allocators(BuiltinTable& table) {
  const auto add = [&](const std::string& verb, const char* signature) {
    table.add("numpy." + verb,
              [verb, signature](Call& call) { return allocate(call, verb, call.bind(signature)); });
  };
  for (const std::string verb : {"empty", "zeros", "ones"}) {
    add(verb, "shape dtype?");
    add(verb + "_like", "a|prototype dtype?");
  }
  add("full", "shape fill_value dtype?");
  add("full_like", "a fill_value dtype?");
}

/// In host code, NumPy itself serves numbers and lists, and gives them its own types.
void require_tensors(const Call& call) {
  const auto is_tensor = [](const Value& value) { return value.is<HostTensor>(); };
  if (std::none_of(call.arguments.begin(), call.arguments.end(), is_tensor)) {
    call.context.require_device(call.title());
  }
}

void add_alias(BuiltinTable& table, const std::string& name, const std::string& target,
               const char* signature) {
  table.add("numpy." + name, [target, signature](Call& call) {
    require_tensors(call);
    return delegate(call, "torch." + target, call.bind(signature));
  });
}

using Renamings = std::initializer_list<std::pair<const char*, const char*>>;

void add_pointwise(BuiltinTable& table) {
  for (const char* name :
       {"abs",   "ceil",  "cos",    "exp",   "exp2",  "expm1", "floor",       "isfinite",
        "isinf", "isnan", "log",    "log10", "log1p", "log2",  "logical_not", "sign",
        "sin",   "sqrt",  "square", "tan",   "tanh",  "trunc"}) {
    add_alias(table, name, name, "x");
  }
  for (const auto& [name, target] : Renamings{{"negative", "neg"}, {"rint", "round"}}) {
    add_alias(table, name, target, "x");
  }
  for (const char* name : {"add", "logical_and", "logical_or", "matmul", "maximum", "minimum"}) {
    add_alias(table, name, name, "x1 x2");
  }
  for (const auto& [name, target] :
       Renamings{{"divide", "div"}, {"multiply", "mul"}, {"power", "pow"}, {"subtract", "sub"}}) {
    add_alias(table, name, target, "x1 x2");
  }
  add_alias(table, "clip", "clamp", "a a_min|min? a_max|max?");
  add_alias(table, "where", "where", "condition x y");
}

void add_reductions(BuiltinTable& table) {
  for (const auto& renaming : Renamings{{"all", "all"},
                                        {"amax", "amax"},
                                        {"amin", "amin"},
                                        {"any", "any"},
                                        {"argmax", "argmax"},
                                        {"argmin", "argmin"},
                                        {"max", "amax"},
                                        {"mean", "mean"},
                                        {"min", "amin"},
                                        {"prod", "prod"},
                                        {"sum", "sum"}}) {
    table.add(fmt("numpy.{}", renaming.first), [target = renaming.second](Call& call) {
      require_tensors(call);
      const Values a = call.bind("a axis? * keepdims?");
      Keywords keywords;
      if (!a[1].is<None>()) keywords.emplace_back("dim", a[1]);
      if (!a[2].is<None>()) keywords.emplace_back("keepdim", a[2]);
      return delegate(call, fmt("torch.{}", target), {a[0]}, std::move(keywords));
    });
  }
}

void add_dtypes(BuiltinTable& table) {
  table.add("Tensor.astype", [](Call& call) {
    const Values a = call.bind("self dtype");
    const Value converted = delegate(call, "Tensor.to", {a[0], dtype_from(call.context, a[1])});
    const bool is_shared = converted.is<HostTensor>() && same(converted, a[0]);
    return is_shared ? delegate(call, "Tensor.clone", {converted}) : converted;
  });
  for (const std::string name : {"finfo", "iinfo"}) {
    table.add("numpy." + name, [name](Call& call) {
      return delegate(call, "torch." + name, {dtype_from(call.context, call.bind("dtype")[0])});
    });
  }
  // What calling a dtype means, as in `np.float32(2)`.
  for (int i = 0; i <= static_cast<int>(DType::F64); ++i) {
    const auto dtype = static_cast<DType>(i);
    table.add("numpy." + torch_name(dtype), [dtype](Call& call) {
      require_tensors(call);
      const Value x = call.bind("value")[0];
      return delegate(call, "Tensor.astype",
                      {x.is_scalar() ? call.context.tensor(x, dtype) : x, dtype});
    });
  }
}

}  // namespace

void add_numpy_builtins(BuiltinTable& table) {
  add_allocators(table);
  add_pointwise(table);
  add_reductions(table);
  add_dtypes(table);
  table.add("numpy.ascontiguousarray", [](Call& call) {
    require_tensors(call);
    return delegate(call, "Tensor.contiguous", call.bind("a"));
  });
}

}  // namespace deuteron::frontend
