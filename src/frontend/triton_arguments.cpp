#include "frontend/triton_arguments.h"

#include <algorithm>
#include <array>

#include "frontend/containers.h"
#include "frontend/host_views.h"
#include "frontend/operators.h"
#include "passes/integer_facts.h"
#include "support/math.h"

namespace deuteron::frontend {
namespace {

using Kind = TritonArgument::Kind;

constexpr std::array kDescriptorFields{"base", "shape", "strides", "block_shape", "padding"};
constexpr int64_t kLeastStandIn = 32;  // That any dot takes.

Value value_of(const Object& constant) {
  if (constant.kind == Object::Kind::None) return None{};
  if (constant.kind == Object::Kind::Text) return constant.text;
  return plan::constant(constant.kind == Object::Kind::Bool  ? DType::Bool
                        : constant.kind == Object::Kind::Int ? DType::I64
                                                             : DType::F64,
                        constant.number);
}

bool has_field(Context& context, const Value& value, const std::string& name) {
  const auto* record = value.as<Sequence>();
  if (record != nullptr) return record->keys != nullptr && find_key(context, *record, name);
  return value.is<Foreign>() && context.look_up(value, name);
}

Expr lies_in(const Expr& number, DType dtype) {
  const auto limit = [&](OpKind kind) {
    return integer(std::get<int64_t>(ir::identity_of(kind, dtype)));
  };
  return both(at_most(limit(OpKind::Max), number), at_most(number, limit(OpKind::Min)));
}

bool is_block_size(const Value& value) {
  const Tensor& x = value.get<Tensor>();
  return x.weak && (x.value->is(OpKind::BlockSize) || fold(x.value));
}

void note_sizes(const Values& values, std::vector<int64_t>& sizes) {
  for (const Value& value : values) {
    if (value.is<Sequence>()) note_sizes(*value.get<Sequence>().items, sizes);
    if (!value.is<Tensor>()) continue;
    for (const ir::Axis* axis : real_axes(value.get<Tensor>().shape))
      sizes.push_back(fixed_lanes(axis));
  }
}

}  // namespace

std::optional<TritonFunction> as_triton_function(Context& context, const Value& value) {
  const auto* foreign = value.as<Foreign>();
  if (foreign == nullptr || foreign->object->sample != nullptr || context.triton == nullptr)
    return std::nullopt;
  auto signature = context.triton->signature_of(*foreign->object, context.host.loc);
  return signature ? std::optional(TritonFunction{value, std::move(*signature)}) : std::nullopt;
}

Values bind_triton(Context& context, const TritonSignature& signature, const Values& arguments,
                   const Keywords& keywords, bool is_partial) {
  const std::vector<TritonParameter>& parameters = signature.parameters;
  const auto misuse = [&](const std::string& what) {
    const std::string names = join(parameters, ", ", [](const auto& it) { return it.name; });
    return context.error(Code::Argument, fmt("{} {}", signature.name, what))
        .help(fmt("its parameters are ({})", names));
  };
  if (arguments.size() > parameters.size()) {
    throw misuse(fmt("takes {} arguments, but is given {}", parameters.size(), arguments.size()));
  }
  Values bound = arguments;
  bound.resize(parameters.size(), Unbound{});
  for (const auto& [name, value] : keywords) {
    const auto found = std::ranges::find(parameters, name, &TritonParameter::name);
    if (found == parameters.end() && std::ranges::count(signature.options, name) > 0) continue;
    if (found == parameters.end()) throw misuse(fmt("has no parameter named '{}'", name));
    Value& place = bound[found - parameters.begin()];
    if (!place.is<Unbound>()) throw misuse(fmt("is given two values for '{}'", name));
    place = value;
  }
  for (size_t i = 0; i < parameters.size() && !is_partial; ++i) {
    if (!bound[i].is<Unbound>()) continue;
    if (!parameters[i].has_default)
      throw misuse(fmt("is given no value for '{}'", parameters[i].name));
    if (const auto& known = parameters[i].default_value) bound[i] = value_of(*known);
  }
  return bound;
}

Value make_descriptor(const Values& fields) {
  Keywords named;
  for (size_t i = 0; i < fields.size(); ++i) named.emplace_back(kDescriptorFields.at(i), fields[i]);
  return make_record(named);
}

Tensor narrowest(Context& context, const Tensor& number) {
  Tensor wide = context.tensor(number, DType::I64);
  const Bounds bounds = known_bounds(wide.value);
  return bounds.low >= INT32_MIN && bounds.high <= INT32_MAX ? context.tensor(number, DType::I32)
                                                             : wide;
}

TritonArguments::TritonArguments(Context& context, const TritonSignature& signature,
                                 const Values& bound, Typing typing, Changes changes)
    : context_(context),
      typing_(typing),
      changes_(std::move(changes)),
      true_sizes_(changes_.taken_sizes) {
  note_sizes(bound, true_sizes_);
  for (size_t i = 0; i < bound.size(); ++i)
    arguments.push_back(describe(bound[i], signature.parameters[i]));
}

TritonArgument TritonArguments::describe(const Value& value, const TritonParameter& parameter) {
  if (value.is<Unbound>()) return {Kind::Default};
  if (has_field(context_, value, "block_shape")) return descriptor(value, parameter);
  const auto* sequence = value.as<Sequence>();
  if (sequence != nullptr && has_field(context_, value, "uint64_bits")) {
    return number(context_.host_int(sequence->items->at(0), "the bits"),
                  {parameter.name, false, DType::U64});
  }
  if (sequence != nullptr && sequence->kind <= Sequence::Kind::List) {
    TritonArgument tuple{Kind::Tuple};
    for (const Value& item : *sequence->items) tuple.items.push_back(describe(item, parameter));
    for (const Value& key : sequence->keys != nullptr ? *sequence->keys : Values{})
      tuple.constant.keys.push_back(key.get<std::string>());
    return tuple;
  }
  if (!parameter.is_constexpr) {
    if (const auto* x = value.as<HostTensor>()) return pointer(*x, parameter);
    if ((value.is<Tensor>() && (typing_ == Typing::Launch || !is_block_size(value))) ||
        value.is<Tile>())
      return tile(context_.tensor(value), parameter);
    const auto* expr = value.as<Expr>();
    if (changes_.fixes_ones && expr != nullptr && expr->type == DType::I64 && !parameter.dtype &&
        parameter.specializes && context_.host.decide(equal(*expr, integer(1))) == true)
      return {.constant = constant(integer(1), parameter.name)};
    if (expr != nullptr && (typing_ == Typing::Launch || parameter.dtype ||
                            !(is_constant(*expr) || context_.host.block_size_of(*expr))))
      return number(*expr, parameter);
  }
  return {.constant = constant(value, parameter.name)};
}

Object TritonArguments::constant(const Value& value, const std::string& name) {
  if (value.is<None>()) return {};
  if (const auto* text = value.as<std::string>())
    return {.kind = Object::Kind::Text, .text = *text};
  if (const auto* dtype = value.as<DType>()) return {.kind = Object::Kind::DType, .dtype = *dtype};
  if (const auto* foreign = value.as<Foreign>(); foreign != nullptr && !foreign->object->sample) {
    context_.triton->pin_constant(*foreign->object, context_.host.loc);
    return *foreign->object;
  }
  const std::string what = fmt("the constexpr '{}'", name);
  if (!value.is_scalar())
    context_.wrong_type(what, "a number, a string, a dtype or an object of Triton's", value);
  if (value.is<Expr>()) context_.host.pin_block_sizes(value.get<Expr>());
  const std::optional<Expr> known = context_.try_constant(value);
  const Expr number = known ? *known : integer(context_.static_int(value, what));
  return {.kind = number.type == DType::Bool  ? Object::Kind::Bool
                  : number.type == DType::I64 ? Object::Kind::Int
                                              : Object::Kind::Float,
          .number = number.constant};
}

TritonArgument TritonArguments::number(const Expr& expr, const TritonParameter& parameter) {
  DType dtype = parameter.dtype.value_or(std::min(expr.type, DType::F32));
  if (expr.type == DType::F64 && !ir::is_float(dtype))
    context_.wrong_type(fmt("the argument '{}'", parameter.name), "an integer", expr);
  if (expr.type == DType::I64 && !parameter.dtype) {
    const std::optional<bool> fits =
        context_.host.block_size_of(expr) ? true : context_.host.decide(lies_in(expr, DType::I32));
    if (!fits) all_fit = both(all_fit, lies_in(expr, DType::I32));
    if (fits.value_or(changes_.narrows)) dtype = DType::I32;
  } else if (expr.type == DType::I64 && ir::is_int(dtype) && ir::size_bytes(dtype) < 8) {
    context_.host.check(lies_in(expr, dtype), Code::Index,
                        {{fmt("the argument '{}' has the type {}, which cannot hold ",
                              parameter.name, torch_name(dtype)),
                          expr}},
                        "annotate the parameter with a wider type");
  }
  operands.push_back({parameter.name, expr, dtype, parameter.specializes});
  return {Kind::Value, dtype};
}

/// A launch points to what the annotation names, whatever the dtype of the tensor.
TritonArgument TritonArguments::pointer(HostTensor x, const TritonParameter& parameter) {
  if (typing_ == Typing::Launch && parameter.pointee && parameter.pointee != x.dtype) {
    x = context_.host.memory_of(x);
    const Expr ratio =
        integer(std::max(ir::size_bytes(*parameter.pointee) / ir::size_bytes(x.dtype), 1));
    x.sizes[0] = apply(OpKind::FloorDiv, {x.sizes[0], ratio}) * ratio;
    x = view_as_dtype(context_.host, x, *parameter.pointee);
  }
  operands.push_back({parameter.name, x, x.dtype});
  return {Kind::Pointer, x.dtype};
}

TritonArgument TritonArguments::tile(Tensor x, const TritonParameter& parameter) {
  if (typing_ == Typing::Launch && x.rank() > 0)
    context_.wrong_type(fmt("the argument '{}' of a program", parameter.name),
                        "a scalar or a host tensor", x);
  if (x.weak && ir::is_int(x.dtype())) x = narrowest(context_, x);
  if (parameter.dtype && x.rank() == 0 && promote(x.dtype(), *parameter.dtype) == *parameter.dtype)
    x = context_.tensor(x, *parameter.dtype);
  TritonArgument argument{Kind::Value, x.dtype()};
  for (int dim = 0; dim < x.rank(); ++dim) {
    argument.shape.push_back(size_of(x.shape[dim], parameter.name));
    if (argument.shape.back() == 1) retag(*context_.device, x, dim, nullptr);
  }
  operands.push_back({parameter.name, x, x.dtype()});
  return argument;
}

int64_t TritonArguments::size_of(ir::Axis* axis, const std::string& name) {
  const ir::Range* range =
      changes_.taken_sizes.empty() ? nullptr : context_.device->loop_over(axis);
  if (axis == empty_axis() || !is_power_of_two(fixed_lanes(axis)) ||
      (range != nullptr && !is_always_full(*range))) {
    if (typing_ == Typing::AnySize && is_real(axis)) {
      int64_t size = kLeastStandIn;
      while (std::ranges::count(true_sizes_, size) > 0) size *= 2;
      const auto [entry, is_new] = stand_ins.try_emplace(axis, size);
      if (is_new) true_sizes_.push_back(size);
      return entry->second;
    }
    context_.device->pin(axis);
    throw context_
        .error(Code::Shape,
               fmt("Triton's tiles have powers of two for sizes, but '{}' has the size {}", name,
                   is_real(axis) ? fixed_lanes(axis) : 0))
        .help("cover that dimension with dl.tile, or index it by dl.arange up to a power of two");
  }
  return fixed_lanes(axis);
}

TritonArgument TritonArguments::descriptor(const Value& value, const TritonParameter& parameter) {
  const auto field = [&](size_t i) {
    return get_attribute(context_, value, kDescriptorFields.at(i));
  };
  const Value base = field(0);
  if (!base.is<HostTensor>()) context_.wrong_type("a descriptor's base", "a host tensor", base);
  TritonArgument argument{Kind::Descriptor, base.get<HostTensor>().dtype};
  for (const Value& size : context_.items(field(3)))
    argument.shape.push_back(context_.static_int(size, "a descriptor's block size"));
  operands.push_back(
      {parameter.name, base, argument.dtype, true, same(field(4), std::string("nan"))});
  for (const size_t i : {1, 2}) {
    const std::vector<Expr> numbers = context_.host_ints(field(i), "a descriptor's size or stride");
    if (numbers.size() != argument.shape.size() || numbers.empty()) {
      throw context_
          .error(
              Code::Shape,
              fmt("the descriptor '{}' needs a size, a stride and a block size for each dimension",
                  parameter.name))
          .help("make it with TensorDescriptor.from_tensor");
    }
    for (const Expr& expr : numbers)
      number(expr, {parameter.name, false, i == 1 ? DType::I32 : DType::I64, true});
  }
  return argument;
}

}  // namespace deuteron::frontend
