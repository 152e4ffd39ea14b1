// Python's own functions: builtins, math and typing.
#include <algorithm>
#include <charconv>
#include <cmath>

#include "frontend/arithmetic.h"
#include "frontend/builtins.h"
#include "frontend/containers.h"
#include "frontend/operators.h"
#include "frontend/strings.h"

namespace deuteron::frontend {
namespace {

using Kind = Sequence::Kind;

/// `int(value)` or `float(value)`, for I64 or F64.
Value to_number(Context& context, const Value& value, DType type) {
  if (const auto* expr = value.as<Expr>()) return cast(*expr, type, context.host.loc);
  const Tensor x = context.tensor(value);
  if (!real_axes(x.shape).empty())
    context.wrong_type("what becomes a number", "one element", value);
  const bool is_wide = type == DType::F64 ? x.dtype() == type : x.dtype() == DType::I32;
  const DType dtype = is_wide ? x.dtype() : std::min(type, DType::F32);
  return weak_scalar(context.device->cast(x.value, dtype));
}

Value to_float(Call& call) {
  const Value value = call.bind("x")[0];
  const auto* text = value.as<std::string>();
  if (text == nullptr) return to_number(call.context, value, DType::F64);
  const char* end = text->data() + text->size();
  double number = 0;
  const auto read = std::from_chars(text->data() + (text->starts_with('+') ? 1 : 0), end, number);
  if (read.ec != std::errc{} || read.ptr != end) {
    throw call.context.error(Code::Argument, fmt("'{}' is not a float", *text));
  }
  return real(number);
}

/// Combines the items of the first argument, or else the arguments, from the left.
Value fold_items(Call& call, OpKind kind, const Value& start) {
  Value result = start;
  if (call.arguments.size() > 1) call.pack(0);
  for (const Value& item : call.context.items(call.bind("iterable")[0])) {
    result = result.is<None>() ? item : arithmetic(call.context, kind, {result, item});
  }
  if (result.is<None>()) throw call.context.error(Code::Argument, "this sequence is empty");
  return result;
}

Value fold_truth(Call& call, OpKind kind) {
  Value result = boolean(kind == OpKind::And);
  for (const Value& item : call.context.items(call.bind("iterable")[0])) {
    result = arithmetic(call.context, kind, {result, truth(call.context, item)});
  }
  return result;
}

Value length(Call& call) {
  const Value value = call.bind("object")[0];
  if (value.is<Tensor>() || value.is<HostTensor>()) {
    Call size{call.context, "Tensor.size", {value, integer(0)}};
    return invoke(size);
  }
  return integer(static_cast<int64_t>(call.context.items(value).size()));
}

Value zip(Call& call) {
  std::vector<Values> columns;
  for (const Value& argument : call.arguments) columns.push_back(call.context.items(argument));
  call.arguments.clear();
  const bool strict = call.context.static_bool(call.bind("* strict?")[0], "strict");
  size_t count = columns.empty() ? 0 : columns[0].size();
  for (const Values& column : columns) {
    if (strict && column.size() != count) {
      throw call.context.error(Code::Argument, "the sequences of this zip differ in length");
    }
    count = std::min(count, column.size());
  }
  Values rows;
  for (size_t i = 0; i < count; ++i) {
    Values row;
    for (const Values& column : columns) row.push_back(column[i]);
    rows.push_back(make_sequence(row));
  }
  return make_sequence(rows);
}

Value enumerate(Call& call) {
  const Values a = call.bind("iterable start?");
  int64_t next = a[1].is<None>() ? 0 : call.context.static_int(a[1], "start");
  Values rows;
  for (const Value& item : call.context.items(a[0]))
    rows.push_back(make_sequence({integer(next++), item}));
  return make_sequence(rows);
}

bool is_instance(Context& context, const Value& value, const Value& type) {
  if (type.is<Sequence>()) {
    const Values types = context.items(type);
    return std::any_of(types.begin(), types.end(),
                       [&](const Value& one) { return is_instance(context, value, one); });
  }
  const std::string name = type.is<Builtin>() ? type.get<Builtin>().name : "";
  const int number = !value.is_scalar() ? -1
                                        : category(value.is<Expr>() ? value.get<Expr>().type
                                                                    : value.get<Tensor>().dtype());
  const auto* sequence = value.as<Sequence>();
  if (name == "builtins.bool") return number == 0;
  if (name == "builtins.int") return number == 0 || number == 1;
  if (name == "builtins.float") return number == 2;
  if (name == "builtins.str") return value.is<std::string>() || value.is<Message>();
  if (name == "builtins.tuple") return sequence != nullptr && sequence->kind <= Kind::Size;
  if (name == "builtins.list") return sequence != nullptr && sequence->kind == Kind::List;
  if (name == "torch.Tensor") return value.is<HostTensor>() || (value.is<Tensor>() && number < 0);
  context.wrong_type("the class", "bool, int, float, str, tuple, list or torch.Tensor", type);
}

void add_conversions(BuiltinTable& table) {
  table.add("builtins.bool", [](Call& call) { return truth(call.context, call.bind("x")[0]); });
  table.add("builtins.int",
            [](Call& call) { return to_number(call.context, call.bind("x")[0], DType::I64); });
  table.add("builtins.float", to_float);
  table.add("builtins.str", [](Call& call) {
    Message message;
    append_text(message, call.bind("object")[0]);
    return simplest_form(message);
  });
  table.add("builtins.isinstance", [](Call& call) {
    const Values a = call.bind("object class");
    return boolean(is_instance(call.context, a[0], a[1]));
  });
  table.add("typing.cast", [](Call& call) { return call.bind("typ val")[1]; });
  table.add("Tensor.item", [](Call& call) {
    const Value x = call.bind("self")[0];
    const DType dtype = dtype_of(call.context, x);
    if (dtype == DType::Bool) return truth(call.context, x);
    return to_number(call.context, x, ir::is_float(dtype) ? DType::F64 : DType::I64);
  });
}

void add_sequences(BuiltinTable& table) {
  const auto add_class = [&](std::string_view name, Kind kind) {
    table.add(name, [kind](Call& call) {
      const Value from = call.bind("iterable?")[0];
      return make_sequence(from.is<None>() ? Values{} : call.context.items(from), kind,
                           call.context.host.region);
    });
  };
  add_class("builtins.tuple", Kind::Tuple);
  add_class("builtins.list", Kind::List);
  add_class("torch.Size", Kind::Size);
  table.add("builtins.len", length);
  table.add("builtins.zip", zip);
  table.add("builtins.enumerate", enumerate);
  table.add("builtins.range",
            [](Call& call) { return make_range(call.context, call.bind("start stop? step?")); });
  table.add("builtins.reversed", [](Call& call) {
    const Values items = call.context.items(call.bind("sequence")[0]);
    return make_sequence({items.rbegin(), items.rend()});
  });
  table.add("builtins.slice", [](Call& call) {
    if (call.arguments.size() == 1) call.arguments.insert(call.arguments.begin(), None{});
    return Slice{call.bind("start stop step?")};
  });
  table.add("list.append", [](Call& call) {
    const Values a = call.bind("self item");
    mutable_items(call.context, a[0], a[1]).push_back(a[1]);
    return None{};
  });
  table.add("dict.keys",
            [](Call& call) { return make_sequence(call.context.items(call.bind("self")[0])); });
  table.add("dict.values",
            [](Call& call) { return make_sequence(*call.bind("self")[0].get<Sequence>().items); });
  table.add("dict.items", [](Call& call) {
    const Value self = call.bind("self")[0];
    Call pairs{call.context, "builtins.zip", {self, make_sequence(*self.get<Sequence>().items)}};
    return zip(pairs);
  });
  table.add("builtins.min", [](Call& call) { return fold_items(call, OpKind::Min, None{}); });
  table.add("builtins.max", [](Call& call) { return fold_items(call, OpKind::Max, None{}); });
  table.add("math.prod Size.numel",
            [](Call& call) { return fold_items(call, OpKind::Mul, integer(1)); });
  table.add("builtins.sum", [](Call& call) {
    const Values a = call.bind("iterable start?");
    Call items{call.context, call.name, {make_sequence(call.context.items(a[0]))}};
    return fold_items(items, OpKind::Add, a[1].is<None>() ? integer(0) : a[1]);
  });
  table.add("builtins.all", [](Call& call) { return fold_truth(call, OpKind::And); });
  table.add("builtins.any", [](Call& call) { return fold_truth(call, OpKind::Or); });
}

void add_math(BuiltinTable& table) {
  for (const OpKind kind : {OpKind::Exp, OpKind::Exp2, OpKind::Expm1, OpKind::Log2, OpKind::Log1p,
                            OpKind::Sqrt, OpKind::Tanh, OpKind::Erf, OpKind::Sin, OpKind::Cos}) {
    table.add(fmt("math.{}", kind),
              [kind](Call& call) { return arithmetic(call.context, kind, call.bind("x")); });
  }
  for (const OpKind kind : {OpKind::Floor, OpKind::Ceil, OpKind::Trunc, OpKind::Round}) {
    table.add(kind == OpKind::Round ? "builtins.round" : fmt("math.{}", kind), [kind](Call& call) {
      const Value x = call.bind("x")[0];
      const bool is_whole = x.is<Expr>() && x.get<Expr>().type != DType::F64;
      return to_number(call.context, is_whole ? x : arithmetic(call.context, kind, {x}),
                       DType::I64);
    });
  }
  table.add("builtins.abs",
            [](Call& call) { return arithmetic(call.context, OpKind::Abs, call.bind("x")); });
  table.add("builtins.pow", [](Call& call) {
    return arithmetic(call.context, OpKind::Pow, call.bind("base exp"));
  });
  table.add("math.pow", [](Call& call) {
    const Values a = call.bind("x y");
    return arithmetic(call.context, OpKind::Pow, {to_number(call.context, a[0], DType::F64), a[1]});
  });
  table.add("math.log", [](Call& call) {
    const Values a = call.bind("x base?");
    const Term log = Term{&call.context, a[0]}.apply(OpKind::Log);
    return a[1].is<None>() ? log.value : (log / Term{&call.context, a[1]}.apply(OpKind::Log)).value;
  });
  table.add("builtins.divmod", [](Call& call) {
    const Values a = call.bind("x y");
    return make_sequence(
        {arithmetic(call.context, OpKind::FloorDiv, a), arithmetic(call.context, OpKind::Mod, a)});
  });
  table.add("int.bit_length", [](Call& call) {
    return apply(ExprKind::BitLength, call.context.host_int(call.bind("self")[0], "the number"),
                 call.context.host.loc);
  });
}

}  // namespace

Iteration make_range(Context& context, const Values& arguments) {
  for (const Value& bound : arguments) {
    if (!bound.is_numeric() && !bound.is<None>() && !bound.is<HostTensor>()) {
      context.wrong_type("a bound of a range", "an int", bound);
    }
  }
  const bool has_begin = !arguments[1].is<None>();
  return {.begins = {has_begin ? arguments[0] : integer(0)},
          .ends = {arguments[has_begin ? 1 : 0]},
          .steps = {arguments[2].is<None>() ? integer(1) : arguments[2]}};
}

void add_python_builtins(BuiltinTable& table) {
  add_conversions(table);
  add_sequences(table);
  add_math(table);
}

}  // namespace deuteron::frontend
