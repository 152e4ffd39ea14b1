// The rest of the plan is compiled for what a call back will give, so that must be foretold: the
// environment traces it on stand-ins for its operands. If their sizes are known only at run time it
// is traced again on larger ones, which shows how the result's sizes follow them. What the traces
// do not settle, the plan learns as it runs; what they do, it checks.
#include "frontend/callbacks.h"

#include <algorithm>
#include <utility>

#include "frontend/host_operations.h"
#include "frontend/host_views.h"
#include "frontend/python_values.h"

namespace deuteron::frontend {
namespace {

using Kind = Object::Kind;
using plan::Yield;

/// The expression, with the numbers, tensors and objects within its operands as the operands.
std::optional<std::string> flatten(const PythonCode& code, Values& leaves) {
  std::vector<std::string> spellings;
  for (const Value& operand : code.operands) {
    const std::optional<std::string> text = spell(operand, leaves);
    if (!text) return std::nullopt;
    spellings.push_back(*text);
  }
  std::string expression;
  size_t at = 0;
  for (size_t i = 0; i < spellings.size(); ++i) {
    const std::string name = operand_name(i);
    const size_t found = code.expression.find(name, at);
    expect(found != std::string::npos, "a call back names its operands out of order");
    expression += code.expression.substr(at, found - at) + spellings[i];
    at = found + name.size();
  }
  return expression + code.expression.substr(at);
}

bool same_form(const Object& a, const Object& b) {
  return a.kind == b.kind && a.dtype == b.dtype && a.sizes.size() == b.sizes.size() &&
         std::equal(a.items.begin(), a.items.end(), b.items.begin(), b.items.end(), same_form);
}

class Tracer {
 public:
  Tracer(Host& host, Environment& environment, std::string expression, Values leaves)
      : host_(host),
        environment_(environment),
        expression_(std::move(expression)),
        leaves_(std::move(leaves)) {
    // Any int may shape the result, so an argument that is one becomes a constant.
    for (const Value& leaf : leaves_) {
      if (const auto* x = leaf.as<HostTensor>()) {
        for (const Expr& size : x->sizes) note_size(size);
      } else if (const auto* number = leaf.as<Expr>()) {
        if (number->type == DType::F64) {
          varies_ = varies_ || !is_constant(*number);
        } else {
          note_size(*number);
        }
      }
    }
  }

  /// Makes places for the result, and fills in `yield`.
  std::optional<Value> foretell(Yield& yield) {
    const std::optional<Object> first = trace(false);
    if (!first) return std::nullopt;
    std::optional<Object> second;
    try {
      if (varies_) second = trace(true);
    } catch (const Error&) {
      second.reset();  // It takes only some sizes.
    }
    if (second && same_form(*first, *second)) return receive(*first, *second, yield);
    for (const Expr& size : sizes_) host_.pin_sizes(size);
    is_unsure_ = varies_;
    return receive(*first, *first, yield);
  }

 private:
  void note_size(const Expr& size) {
    const Expr known = host_.has_run_time_size(size) && size.type == DType::I64
                           ? host_.resolve(size)
                           : host_.specialize(size).value_or(size);
    varies_ = varies_ || !is_constant(known);
    if (known.type == DType::I64 && std::count(sizes_.begin(), sizes_.end(), known) == 0)
      sizes_.push_back(known);
  }

  int64_t example(const Expr& size, bool doubled) const {
    return std::get<int64_t>(host_.example_number(size, doubled));
  }

  Object describe(const Value& leaf, bool doubled) const {
    if (const Object* object = python_object(leaf)) return *object;
    if (const auto* text = leaf.as<std::string>()) return {.kind = Kind::Text, .text = *text};
    if (const auto* dtype = leaf.as<DType>()) return {.kind = Kind::DType, .dtype = *dtype};
    if (const auto* number = leaf.as<Expr>()) {
      return {.kind = number->type == DType::Bool  ? Kind::Bool
                      : number->type == DType::I64 ? Kind::Int
                                                   : Kind::Float,
              .number = host_.example_number(*number, doubled)};
    }
    const HostTensor& x = leaf.get<HostTensor>();
    Object object{.kind = Kind::Tensor, .dtype = x.dtype};
    const Sizes strides = doubled ? strides_like(host_, x) : x.strides;
    for (int i = 0; i < x.rank(); ++i) {
      object.sizes.push_back(std::max<int64_t>(example(x.sizes[i], doubled), 0));
      object.strides.push_back(std::max<int64_t>(example(strides[i], doubled), 0));
    }
    return object;
  }

  std::optional<Object> trace(bool doubled) const {
    std::vector<Object> operands;
    for (const Value& leaf : leaves_) operands.push_back(describe(leaf, doubled));
    return environment_.trace(expression_, operands, host_.loc);
  }

  Expr learn(int64_t example, Yield& yield) {
    const Expr size = host_.learned_size(example < 0 ? 2 : example, "size");
    yield.learned.push_back(size.slot);
    return size;
  }

  /// The size that was `first` and `second` in the two traces.
  Expr size_for(int64_t first, int64_t second, Yield& yield) {
    if (first < 0 || second < 0 || is_unsure_) return learn(first, yield);
    if (first == second && (!varies_ || first == 1)) return integer(first);
    std::optional<Expr> found;
    for (const Expr& size : sizes_) {
      if (example(size, false) != first || example(size, true) != second) continue;
      if (found && host_.decide(equal(*found, size)) != true) return learn(first, yield);
      found = size;
    }
    return found ? *found : learn(first, yield);
  }

  Value receive_tensor(const Object& first, const Object& second, Yield& yield) {
    const int viewed = std::max(first.storage, second.storage);
    yield = {.kind = viewed < 0 ? Yield::Kind::Tensor : Yield::Kind::View, .dtype = first.dtype};
    for (size_t i = 0; i < first.sizes.size(); ++i) {
      yield.sizes.push_back(size_for(first.sizes[i], second.sizes[i], yield));
      if (viewed < 0) continue;
      const bool is_unit = first.strides[i] == 1 && second.strides[i] == 1;
      yield.strides.push_back(is_unit ? integer(1) : learn(first.strides[i], yield));
    }
    const HostTensor tensor =
        viewed < 0 ? host_.adopt(first.dtype, yield.sizes, contiguous_strides(yield.sizes))
                   : host_.adopt_view(leaves_[viewed].get<HostTensor>(), first.dtype, yield.sizes,
                                      yield.strides);
    yield.slot = tensor.base;
    return tensor;
  }

  Value receive_number(const Object& traced, Yield& yield) {
    const DType type = traced.kind == Kind::Bool  ? DType::Bool
                       : traced.kind == Kind::Int ? DType::I64
                                                  : DType::F64;
    const Expr number = varies_ || traced.depends_on_data
                            ? host_.learned_number(type, "item")
                            : host_.foretold_number(constant(type, traced.number));
    yield = {Yield::Kind::Scalar, number.slot, type};
    return host_.settle(number);
  }

  const Object* keep(Object traced, Yield& yield) {
    traced.kind = Kind::Opaque;
    traced.defines_truth = traced.defines_equality = true;
    yield.slot = traced.input = host_.plan.tensor_slots++;
    return host_.keep(std::move(traced));
  }

  Value receive_items(const Object& first, const Object& second, Yield& yield) {
    yield.kind = Yield::Kind::Sequence;
    Values items;
    for (size_t i = 0; i < first.items.size(); ++i) {
      items.push_back(receive(first.items[i], second.items[i], yield.items.emplace_back()));
    }
    if (first.keys.empty()) {
      return make_sequence(items,
                           first.kind == Kind::List ? Sequence::Kind::List : Sequence::Kind::Tuple,
                           host_.region);
    }
    Keywords fields;
    for (size_t i = 0; i < items.size(); ++i) fields.emplace_back(first.keys[i], items[i]);
    return make_record(fields, keep(first, yield));
  }

  Value receive(const Object& first, const Object& second, Yield& yield) {
    if (first.kind == Kind::Tensor) return receive_tensor(first, second, yield);
    if (first.kind == Kind::Tuple || first.kind == Kind::List)
      return receive_items(first, second, yield);
    if (first.kind >= Kind::Bool && first.kind <= Kind::Float) return receive_number(first, yield);
    if (first.kind == Kind::None) {
      yield.kind = Yield::Kind::None;
      return None{};
    }
    if (first.kind == Kind::DType) {
      yield = {.kind = Yield::Kind::DType, .dtype = first.dtype};
      return first.dtype;
    }
    yield.kind = Yield::Kind::Object;
    return Foreign{keep(first, yield)};
  }

  Host& host_;
  Environment& environment_;
  std::string expression_;
  Values leaves_;
  Sizes sizes_;             // The sizes of the operands, and those that are ints.
  bool varies_ = false;     // Some of the operands' numbers are known only at run time,
  bool is_unsure_ = false;  // and the traces have not shown what follows from them.
};

}  // namespace

std::optional<Value> call_python(Context& context, Environment& environment,
                                 const PythonCode& code) {
  Host& host = context.host;
  const auto has_tensor = [](const Values& values) {
    return std::any_of(values.begin(), values.end(),
                       [](const Value& x) { return x.is<HostTensor>(); });
  };
  if (code.compute && has_tensor(code.operands)) {
    if (auto result = map_tensors(context, code.operands, code.compute, code.is_in_place))
      return *result;
  }
  Values leaves;
  const std::optional<std::string> expression = flatten(code, leaves);
  if (!expression) return std::nullopt;
  plan::Callback callback{*expression};
  for (const Value& leaf : leaves) callback.operands.push_back(host.result_of(leaf));
  if (code.is_in_place) host.mark_written(code.operands[0].get<HostTensor>());

  // Checks on the result must follow the call back, and may be made before it is complete.
  const size_t place = host.block->size();
  host.emit(plan::Callback{});
  std::optional<Value> result = None{};
  try {
    if (!code.is_discarded)
      result = Tracer(host, environment, *expression, leaves).foretell(callback.result);
  } catch (const Error&) {
    host.block->resize(place);
    throw;
  }
  if (!result) {
    host.block->resize(place);
    return std::nullopt;
  }
  (*host.block)[place].action = std::move(callback);
  if (has_tensor(leaves) || result->is<HostTensor>()) {
    host.warn("TensorOperationInWrapper",
              "PyTorch runs this on every call, outside the compiled kernel; move it into a "
              "dl.tile loop");
  }
  return result;
}

}  // namespace deuteron::frontend
