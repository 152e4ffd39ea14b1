#include "frontend/device_builtins.h"

#include <utility>

namespace deuteron::frontend {
namespace {

Value update_in_place(Call& call, const BuiltinTable::Implementation& implementation) {
  Context& context = call.context;
  const Value self = call.arguments.empty() ? Value{} : call.arguments[0];
  if (!self.is<Tensor>()) context.wrong_type("what is changed in place", "a device tensor", self);
  const Tensor& old = self.get<Tensor>();
  const Tensor result = context.tensor(implementation(call));
  if (category(result.dtype()) > category(old.dtype())) {
    throw context
        .error(Code::Type, fmt("a tensor of {} cannot hold this result of {}",
                               torch_name(old.dtype()), torch_name(result.dtype())))
        .help("use the method without the underscore, and assign its result");
  }
  return broadcast_to(*context.device, context.tensor(result, old.dtype()), old.shape);
}

}  // namespace

BuiltinTable::Implementation on_device(BuiltinTable::Implementation implementation) {
  return [implementation = std::move(implementation)](Call& call) {
    call.context.require_device(call.title());
    return implementation(call);
  };
}

void add_elementwise(BuiltinTable& table, std::string_view names,
                     const BuiltinTable::Implementation& implementation) {
  BuiltinTable added;
  added.add(names, on_device(implementation));
  for (const auto& entry : added.entries) {
    table.entries[entry.first] = entry.second;
    if (!entry.first.starts_with("Tensor.")) continue;
    table.entries[entry.first + "_"] =
        on_device([implementation](Call& call) { return update_in_place(call, implementation); });
  }
}

Term input_of(Call& call, const Value& input) {
  Tensor x = call.context.tensor(input);
  require_numbers(call.context, x.dtype());
  x.weak = false;
  return {&call.context, x};
}

Term or_default(Call& call, const Value& value, double fallback) {
  return {&call.context, value.is<None>() ? real(fallback) : call.context.numeric(value)};
}

const std::string& text_of(const Context& context, const Value& value, std::string_view what) {
  if (!value.is<std::string>()) context.wrong_type(what, "a constant string", value);
  return value.get<std::string>();
}

DType require_floats(const Call& call, DType dtype) {
  if (ir::is_float(dtype)) return dtype;
  throw call.context
      .error(Code::Type, fmt("{} needs floats, not {}", call.title(), torch_name(dtype)))
      .help("convert the input with .float()");
}

Value in_floats(Call& call, const Values& inputs,
                const std::function<Term(const Terms&)>& formula) {
  Context& context = call.context;
  Values operands;
  for (const Value& input : inputs) operands.push_back(context.numeric(input));
  const DType dtype = float_type(context, result_type(context, operands));
  Terms terms;
  for (const Value& operand : operands) {
    terms.push_back(input_of(call, context.tensor(operand, compute_type(dtype))));
  }
  return formula(terms).to(dtype).value;
}

}  // namespace deuteron::frontend
