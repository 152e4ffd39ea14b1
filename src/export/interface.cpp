#include "export/interface.h"

#include <algorithm>
#include <set>

#include "export/cpp_text.h"
#include "frontend/value.h"

namespace deuteron::exporter {
namespace {

using frontend::Object;
using Kind = Object::Kind;

constexpr std::string_view kTensorHeader =
#include "deuteron/tensor.h.inc"
    ;

constexpr std::string_view kPullbackHeader = R"(#ifndef DEUTERON_PULLBACK_V1
#define DEUTERON_PULLBACK_V1
namespace deuteron::exported {
struct WithPullback {
  std::vector<Tensor> results;
  /// Takes a gradient for each result, with its shape and strides, and then a contiguous one for
  /// each argument that the kernel writes and does not return. The arguments and the results must
  /// be unchanged since the call. A gradient that it gives without `data` is all zeros.
  std::function<std::vector<Tensor>(const std::vector<Tensor>&, const CallOptions&)> pullback;
};
}  // namespace deuteron::exported
#endif

)";

std::string_view type_of(Kind kind) {
  return kind == Kind::Tensor ? "const Tensor&"
         : kind == Kind::Bool ? "bool"
         : kind == Kind::Int  ? "int64_t"
                              : "double";
}

/// With -1 for those that are left to run time.
ir::Ints fixed(ir::Ints values, const std::vector<int>& inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) values[i] = inputs[i] >= 0 ? -1 : values[i];
  return values;
}

std::string describe(const Object& it) {
  const auto list = [](const ir::Ints& values) {
    return join(values, ", ", [](int64_t n) { return n < 0 ? "*" : to_text(n); });
  };
  if (it.kind == Kind::Tensor) {
    return fmt("{}[{}] with the strides [{}]", frontend::torch_name(it.dtype),
               list(fixed(it.sizes, it.size_inputs)), list(fixed(it.strides, it.stride_inputs)));
  }
  return it.input >= 0 ? "any" : std::visit([](auto n) { return to_text(n); }, it.number);
}

std::string form_of(const Object& it);

std::string form_of_key(const Object& key) {
  return fmt("{} {} ({})", form_of(key), describe(key), join(key.items, ", ", form_of_key));
}

/// What is built in of an object, apart from its items.
std::string form_of(const Object& it) {
  return fmt("{} {} {} {} [{}] [{}];", static_cast<int>(it.kind), it.items.size(), it.text,
             it.kind == Kind::DType ? to_text(it.dtype) : "", join(it.keys, ", ", string_literal),
             join(it.key_objects, ", ", form_of_key));
}

bool is_written(const plan::Plan& plan, int input) {
  return std::ranges::any_of(plan.tensor_inputs,
                             [&](const auto& it) { return it.input == input && it.written; });
}

/// Its gradient would bypass the backward's plan.
void refuse_returned_inputs(const plan::Block& block, std::set<plan::TensorSlot>& slots) {
  const auto returns_one = [&](const auto& self, const plan::Result& result) -> bool {
    return (result.kind == plan::Result::Kind::Tensor && slots.contains(result.tensor)) ||
           std::ranges::any_of(result.items, [&](const auto& it) { return self(self, it); });
  };
  for (const plan::Statement& statement : block) {
    std::visit(
        [&](const auto& it) {
          if constexpr (requires { it.base; }) {
            if (slots.contains(it.base)) slots.insert(it.slot);
          } else if constexpr (requires { it.body; }) {
            refuse_returned_inputs(it.body, slots);
          } else if constexpr (requires { it.then_body; }) {
            refuse_returned_inputs(it.then_body, slots);
            refuse_returned_inputs(it.else_body, slots);
          }
        },
        statement.action);
    const auto* last = std::get_if<plan::Return>(&statement.action);
    if (last == nullptr || !returns_one(returns_one, last->value)) continue;
    throw Error(Code::Gradient, statement.loc, "this returns an argument whose gradient is wanted")
        .help("return a copy of it, or leave it out of the exported backward");
  }
}

}  // namespace

Interface::Interface(const Request& request)
    : request_(request),
      is_gpu_(request.variants.at(0).code->backend().emits_cuda()),
      has_backward_(request.variants[0].derivative != nullptr) {
  std::set<std::string> forms;
  for (const Variant& variant : request.variants) {
    Parameters& parameters = variants_.emplace_back();
    std::string form;
    const auto add = [&](const auto& self, const Object& it, std::string name) -> void {
      form += form_of(it);
      for (size_t i = 0; i < it.items.size(); ++i)
        self(self, it.items[i], fmt("{}_{}", name, i < it.keys.size() ? it.keys[i] : to_text(i)));
      if (it.kind != Kind::Tensor && (it.kind < Kind::Bool || it.kind > Kind::Float)) return;
      name = identifier(name);
      while (std::ranges::count(parameters, name, &Parameter::name) > 0) name += "_";
      parameters.push_back({name, &it});
    };
    for (size_t i = 0; i < variant.arguments.size(); ++i)
      add(add, variant.arguments[i], request.parameters[i]);
    forms.insert(form);

    const plan::Plan& plan = variant.code->plan();
    std::set<plan::TensorSlot> wanted;
    for (const plan::Input& input : plan.tensor_inputs) {
      if (!input.written && std::ranges::count(variant.wanted, input.input) > 0)
        wanted.insert(input.slot);
      if (std::ranges::any_of(parameters,
                              [&](auto& it) { return it.object->input == input.input; }))
        continue;
      throw Error(Code::Argument, fmt("the kernel captures the tensor {}", input.name))
          .help("to export it, pass that tensor as an argument");
    }
    refuse_returned_inputs(plan.body, wanted);
    if (std::ranges::none_of(parameters, [](auto& it) { return it.object->kind == Kind::Tensor; }))
      throw Error(Code::Argument, "no argument is a tensor").help("pass the result's memory to it");
  }
  if (forms.size() > 1 || request.objects_differ) {
    throw Error(Code::Argument, "the sets of arguments differ in more than tensors and numbers")
        .help("export each under a name of its own; dicts need their keys in one order");
  }
}

std::string Interface::declaration(std::string_view function, bool with_pullback,
                                   bool is_definition) const {
  std::string list;
  for (size_t i = 0; i < variants_[0].size(); ++i) {
    const auto& [name, object] = variants_[0][i];
    list += fmt("{} {}, ", type_of(object->kind), is_definition ? fmt("given_{}", i) : name);
  }
  return fmt("{} {}{}({}const CallOptions& options{})",
             with_pullback ? "WithPullback" : "std::vector<Tensor>", function,
             with_pullback ? "_with_pullback" : "", list, is_definition ? "" : " = {}");
}

std::string Interface::header() const {
  std::string text =
      fmt("// Written by `deuteron export`, in format 1, for {}. Link with -l{}.\n"
          "#pragma once\n\n{}\n{}namespace deuteron::exported {\n\n",
          target_name(request_.variants[0].code->backend()), request_.name, kTensorHeader,
          has_backward_ ? kPullbackHeader : "");
  text +=
      "/// Gives the tensors that the kernel returns. Arguments of a kind that is not listed here\n"
      "/// throw `std::invalid_argument`. A `*` is 2 or more.\n";
  for (const Parameters& parameters : variants_) {
    text += "///\n";
    for (const auto& [name, object] : parameters)
      text += fmt("///   {}: {}\n", name, describe(*object));
  }
  constexpr std::string_view kVisible = "__attribute__((visibility(\"default\")))";
  text += fmt("{}\n{};\n", kVisible, declaration(request_.name, false, false));
  if (has_backward_) {
    std::vector<std::string> names;
    for (const int input : request_.variants[0].wanted) {
      for (const auto& [name, object] : variants_[0]) {
        if (object->input == input) names.push_back(name);
      }
    }
    text += fmt("\n/// The same, with a function that gives the gradients of {}.\n{}\n{};\n",
                join(names), kVisible, declaration(request_.name, true, false));
  }
  return text + "\n}  // namespace deuteron::exported\n";
}

void Interface::check_arguments(CodeWriter& out, const Parameters& parameters,
                                const plan::Plan& plan) const {
  for (size_t i = 0; i < parameters.size(); ++i) {
    const auto& [name, object] = parameters[i];
    if (object->kind != Kind::Tensor) {
      if (object->input >= 0) continue;
      out.line("objection.unless(argument_{} == {}, {});", i, literal(object->number),
               string_literal(fmt("{} must be {}", name, describe(*object))));
      continue;
    }
    // With run-time shapes, the plan has a guard for any more alignment that it needs.
    out.line("objection.check({}, argument_{}, first, device_type, {}, Ints{{}}, Ints{{}}, {});",
             string_literal(name), i, type_text(object->dtype),
             join(fixed(object->sizes, object->size_inputs)),
             join(fixed(object->strides, object->stride_inputs)),
             object->address_input >= 0 ? ir::size_bytes(object->dtype) : object->alignment_bytes);
    for (size_t j = 0; j < i; ++j) {
      const Object& other = *parameters[j].object;
      if (other.kind != Kind::Tensor || other.storage == object->storage ||
          (!is_written(plan, other.input) && !is_written(plan, object->input)))
        continue;
      out.line("objection.check_apart(argument_{}, argument_{}, {});", j, i,
               string_literal(fmt("{} and {} must not overlap", parameters[j].name, name)));
    }
  }
}

void Interface::try_variant(CodeWriter& out, size_t index, bool with_pullback) const {
  const Variant& variant = request_.variants[index];
  const plan::Plan& plan = (with_pullback ? variant.derivative->forward() : *variant.code).plan();
  std::map<int, std::string> inputs;
  for (size_t i = 0; i < variants_[index].size(); ++i) {
    const Object& it = *variants_[index][i].object;
    inputs[it.input] = fmt("argument_{}", i);
    inputs[it.address_input] = fmt("address_of(argument_{})", i);
    for (size_t dim = 0; dim < it.size_inputs.size(); ++dim) {
      inputs[it.size_inputs[dim]] = fmt("argument_{}.sizes[{}]", i, dim);
      inputs[it.stride_inputs[dim]] = fmt("argument_{}.strides[{}]", i, dim);
    }
  }
  out.line("Objection objection;");
  check_arguments(out, variants_[index], plan);
  out.block("if (!objection)", [&] {
    out.line("Frame frame({}, {}, device_type, first.device_id, options);", plan.scalar_slots,
             plan.tensor_slots);
    for (const plan::Input& it : plan.tensor_inputs)
      out.line("frame.tensors[{}] = {};", it.slot, inputs.at(it.input));
    for (const plan::Input& it : plan.scalar_inputs) {
      const ir::Number& sample = variant.numbers.at(it.input);
      out.line("{}", assignment(it.slot,
                                holds_alternative<double>(sample) ? ir::DType::F64 : ir::DType::I64,
                                inputs.contains(it.input) ? inputs[it.input] : literal(sample)));
    }
    std::vector<plan::Expr> guards = variant.code->plan().guards;
    if (with_pullback) guards.insert(guards.end(), plan.guards.begin(), plan.guards.end());
    for (const plan::Expr& guard : guards) {
      out.line(
          "objection.unless(objection || {}, \"a size, a stride, an address or a number is of "
          "another class than the example's\");",
          expression(guard));
    }
    out.block("if (!objection)", [&] {
      with_pullback ? return_pullback(out, index) : out.line("return plan_{}(frame);", index);
    });
  });
  out.line(R"(objections += "\n  " + objection.text();)");
}

void Interface::return_pullback(CodeWriter& out, size_t index) const {
  CompiledDerivative& derivative = *request_.variants[index].derivative;
  const plan::Plan& backward = derivative.backward().plan();
  out.line("std::vector<Tensor> results = forward_{}(frame);", index);
  out.line("Routes routes(results);");
  for (const autodiff::Derivative::Output& output : derivative.outputs()) {
    const auto& inputs = derivative.forward().plan().tensor_inputs;
    out.line("routes.add(frame.tensors[{}], {}, {});", output.slot,
             type_text(output.gradient_dtype),
             std::ranges::count(inputs, output.slot, &plan::Input::slot) > 0 ? "true" : "false");
  }
  out.block(
      "auto pullback = [routes, tape = std::move(frame.tape), gpu = first.device_id]("
      "const std::vector<Tensor>& gradients, const CallOptions& options)",
      [&] {
        out.line("Frame frame({}, {}, device_type, gpu, options);", backward.scalar_slots,
                 backward.tensor_slots);
        out.line("frame.tape = tape;");
        out.line("const std::vector<Tensor> inputs = routes.inputs_from(gradients);");
        for (const plan::Input& it : backward.tensor_inputs)
          out.line("frame.tensors[{}] = inputs[{}];", it.slot, it.input);
        out.line("return backward_{}(frame);", index);
      });
  out.line("; return {std::move(results), std::move(pullback)};");
}

void Interface::define_function(CodeWriter& out, bool with_pullback) const {
  out.block(declaration("call", with_pullback, true), [&] {
    out.line("check_processor();");
    std::optional<size_t> first;
    for (size_t i = 0; i < variants_[0].size(); ++i) {
      const bool is_tensor = variants_[0][i].object->kind == Kind::Tensor;
      out.line(is_tensor ? "const Tensor argument_{} = with_strides(given_{});"
                         : "const auto argument_{} = given_{};",
               i, i);
      if (is_tensor && !first) first = i;
    }
    out.line("const Tensor& first = argument_{};", first.value());
    out.line("const Place place{{}};", string_literal(request_.name));
    out.line("std::string objections;");
    for (size_t i = 0; i < variants_.size(); ++i)
      out.block("", [&] { try_variant(out, i, with_pullback); });
    out.line(R"(place.fail("it was not exported for these arguments:" + objections);)");
  });
}

void Interface::define(CodeWriter& out, KernelTable& kernels) const {
  out.line("namespace {");
  out.line("constexpr int32_t device_type = {};", is_gpu_ ? "kCuda" : "kCpu");
  for (size_t i = 0; i < variants_.size(); ++i) {
    const Variant& variant = request_.variants[i];
    emit_plan(out, fmt("plan_{}", i), *variant.code, kernels, false);
    if (!has_backward_) continue;
    emit_plan(out, fmt("forward_{}", i), variant.derivative->forward(), kernels, false);
    emit_plan(out, fmt("backward_{}", i), variant.derivative->backward(), kernels, true);
  }
  if (has_backward_) out.line("using exported::WithPullback;");
  define_function(out, false);
  if (has_backward_) define_function(out, true);
  out.line("}  // namespace");
}

std::string Interface::definitions() const {
  std::string arguments;
  for (size_t i = 0; i < variants_[0].size(); ++i) arguments += fmt("given_{}, ", i);
  const auto define = [&](bool with_pullback) {
    return fmt("{} { return ::deuteron::inside::call{}({}options); }\n",
               declaration(request_.name, with_pullback, true),
               with_pullback ? "_with_pullback" : "", arguments);
  };
  return fmt("namespace deuteron::exported {\n{}{}}\n", define(false),
             has_backward_ ? define(true) : "");
}

}  // namespace deuteron::exporter
