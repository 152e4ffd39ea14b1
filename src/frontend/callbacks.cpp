// The rest of the plan is compiled for what a call back will give, so that must be foretold: the
// environment traces it on stand-ins for its operands. If their sizes are known only at run time it
// is traced again on other sizes, which shows how the result's sizes follow them. What the traces
// do not settle, the plan learns as it runs; what they do, it checks.
#include "frontend/callbacks.h"

#include <algorithm>
#include <array>
#include <utility>

#include "frontend/host_operations.h"
#include "frontend/host_views.h"
#include "frontend/python_values.h"
#include "frontend/watches.h"

namespace deuteron::frontend {
namespace {

using Kind = Object::Kind;
using plan::Yield;
using Scenario = Host::Scenario;

constexpr std::array kScenarios{Scenario::Actual, Scenario::Doubled, Scenario::Scrambled};

/// One part of the result, in as many of `kScenarios` as could be traced.
using Traces = std::vector<const Object*>;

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
         a.items.size() == b.items.size();
}

bool is_row_major(const Object* tensor) {
  int64_t stride = 1;
  for (size_t i = tensor->sizes.size(); i-- > 0; stride *= tensor->sizes[i]) {
    if (tensor->sizes[i] != 1 && tensor->strides[i] != stride) return false;
  }
  return true;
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
          largest_int_ = std::max(largest_int_, as_int(host_.resolve(*number)).value_or(0));
        }
      }
    }
  }

  /// Makes places for the result, and fills in that of `callback`.
  std::optional<Value> foretell(plan::Callback& callback) {
    const std::optional<Object> actual = trace(Scenario::Actual);
    if (!actual) return std::nullopt;
    std::vector<Object> results{*actual};
    try {
      while (varies_ && results.size() < kScenarios.size()) {
        results.push_back(trace(kScenarios.at(results.size())).value());
      }
    } catch (const Error&) {
      is_unsure_ = true;  // It takes only some sizes.
    }
    Traces traces;
    for (const Object& result : results) traces.push_back(&result);
    const Value result = receive(traces, callback.result);
    for (const plan::TensorSlot slot : overlapped_)
      callback.operands.push_back({.kind = plan::Result::Kind::Tensor, .tensor = slot});
    return result;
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

  int64_t example(const Expr& size, Scenario scenario) const {
    return std::get<int64_t>(host_.example_number(size, scenario));
  }

  Object describe(const Value& leaf, Scenario scenario) const {
    if (const Object* object = python_object(leaf)) return *object;
    if (const auto* text = leaf.as<std::string>()) return {.kind = Kind::Text, .text = *text};
    if (const auto* dtype = leaf.as<DType>()) return {.kind = Kind::DType, .dtype = *dtype};
    if (const auto* number = leaf.as<Expr>()) {
      return {.kind = number->type == DType::Bool  ? Kind::Bool
                      : number->type == DType::I64 ? Kind::Int
                                                   : Kind::Float,
              .number = host_.example_number(*number, scenario)};
    }
    const HostTensor& x = leaf.get<HostTensor>();
    Object object{.kind = Kind::Tensor, .dtype = x.dtype};
    const Sizes strides = scenario != Scenario::Actual ? strides_like(host_, x) : x.strides;
    for (int i = 0; i < x.rank(); ++i) {
      object.sizes.push_back(std::max<int64_t>(example(x.sizes[i], scenario), 0));
      object.strides.push_back(std::max<int64_t>(example(strides[i], scenario), 0));
    }
    return object;
  }

  std::optional<Object> trace(Scenario scenario) const {
    std::vector<Object> operands;
    for (const Value& leaf : leaves_) operands.push_back(describe(leaf, scenario));
    return environment_.trace(expression_, operands, host_.loc);
  }

  Expr learn(int64_t example, Yield& yield) {
    const Expr size = host_.learned_size(example < 0 ? 2 : example, "size");
    yield.learned.push_back(size.slot);
    return size;
  }

  /// The operand's size that the result has in dimension `dim`, if that is beyond doubt.
  std::optional<Expr> matching_size(const Traces& traces, size_t dim) {
    std::optional<Expr> found;
    for (const Expr& size : sizes_) {
      bool matches = !is_unsure_;
      for (size_t i = 0; matches && i < traces.size(); ++i)
        matches = example(size, kScenarios.at(i)) == traces[i]->sizes[dim];
      if (!matches) continue;
      if (found && host_.decide(equal(*found, size)) != true) return std::nullopt;
      found = size;
    }
    // A bound may cut it off in calls that are larger than any trace.
    const bool may_be_clamped =
        found && !is_constant(*found) && largest_int_ > traces[0]->sizes[dim];
    return may_be_clamped ? std::nullopt : found;
  }

  Expr size_for(const Traces& traces, size_t dim, Yield& yield) {
    const int64_t size = traces[0]->sizes[dim];
    const bool stays_one =
        traces.size() > 1 && std::all_of(traces.begin(), traces.end(),
                                         [&](const Object* it) { return it->sizes[dim] == 1; });
    if (stays_one || (size >= 0 && !varies_)) return integer(size);
    const std::optional<Expr> found = matching_size(traces, dim);
    return found ? *found : learn(size, yield);
  }

  /// What a result lies in, unless a copy of it will do. Only the base and the tracking count.
  std::optional<HostTensor> viewed_by(const Traces& traces) {
    int viewed = -1;
    for (const Object* traced : traces) viewed = std::max(viewed, traced->storage);
    if (viewed >= 0) {
      const Object* object = python_object(leaves_[viewed]);  // Such as a complex tensor.
      return object != nullptr ? HostTensor{object->input} : leaves_[viewed].get<HostTensor>();
    }
    if (traces[0]->storage != kOutside) return std::nullopt;
    for (const plan::Input& input : host_.plan.tensor_inputs) {
      if (input.input == traces[0]->input) return HostTensor{overlapped_.emplace_back(input.slot)};
    }
    return host_.writes_outside() ? std::optional(HostTensor{}) : std::nullopt;
  }

  Value receive_tensor(const Traces& traces, Yield& yield) {
    const Object& first = *traces[0];
    const std::optional<HostTensor> viewed = viewed_by(traces);
    const bool is_outside = first.storage == kOutside;
    yield = {.kind = viewed ? Yield::Kind::View : Yield::Kind::Tensor, .dtype = first.dtype};
    yield.is_outside = viewed && viewed->base < 0;
    for (size_t i = 0; i < first.sizes.size(); ++i)
      yield.sizes.push_back(size_for(traces, i, yield));
    if (viewed && is_outside && std::ranges::all_of(traces, is_row_major))
      yield.strides = contiguous_strides(yield.sizes);
    for (size_t i = yield.strides.size(); viewed && i < first.sizes.size(); ++i) {
      const bool is_unit =
          first.sizes[i] > 1 && std::all_of(traces.begin(), traces.end(),
                                            [&](const Object* it) { return it->strides[i] == 1; });
      yield.strides.push_back(is_unit ? integer(1) : learn(first.strides[i], yield));
    }
    HostTensor tensor =
        viewed ? host_.adopt_view(*viewed, first.dtype, yield.sizes, yield.strides)
               : host_.adopt(first.dtype, yield.sizes, contiguous_strides(yield.sizes));
    if (viewed) tensor.tracking = viewed->tracking;
    if (is_outside && !viewed) host_.mark_outside(tensor);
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
    // It may be a complex tensor, so that a write to a view of it is one to an operand.
    const auto viewed = traced.storage < 0 ? std::nullopt : viewed_by({&traced});
    yield.slot = traced.input =
        viewed ? host_.adopt_view(*viewed, viewed->dtype, {}, {}).base : host_.plan.tensor_slots++;
    return host_.keep(std::move(traced));
  }

  Value receive_object(const Object& traced, Yield& yield) {
    yield.kind = Yield::Kind::Object;
    return Foreign{keep(traced, yield)};
  }

  Value receive_items(const Traces& traces, Yield& yield) {
    const Object& first = *traces[0];
    yield.kind = Yield::Kind::Sequence;
    Values items;
    for (size_t i = 0; i < first.items.size(); ++i) {
      Traces parts;
      for (const Object* traced : traces) parts.push_back(&traced->items[i]);
      items.push_back(receive(parts, yield.items.emplace_back()));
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

  Value receive(const Traces& traces, Yield& yield) {
    const Object& first = *traces[0];
    // Later traces see a complex tensor only as it was in this call.
    const bool has_hidden_sizes = first.kind == Kind::Opaque && !first.sizes.empty();
    if (has_hidden_sizes || !std::all_of(traces.begin(), traces.end(),
                                         [&](const Object* it) { return same_form(first, *it); })) {
      for (const Expr& size : sizes_) host_.pin_sizes(size);
      return receive_object(first, yield);
    }
    if (first.kind == Kind::Tensor) return receive_tensor(traces, yield);
    if (first.kind == Kind::Tuple || first.kind == Kind::List) return receive_items(traces, yield);
    if (first.kind >= Kind::Bool && first.kind <= Kind::Float) return receive_number(first, yield);
    if (first.kind == Kind::None) {
      yield.kind = Yield::Kind::None;
      return None{};
    }
    if (first.kind == Kind::DType) {
      yield = {.kind = Yield::Kind::DType, .dtype = first.dtype};
      return first.dtype;
    }
    return receive_object(first, yield);
  }

  Host& host_;
  Environment& environment_;
  std::string expression_;
  Values leaves_;
  Sizes sizes_;                               // The sizes of the operands, and those that are ints.
  std::vector<plan::TensorSlot> overlapped_;  // Inputs that the result lies in, if no operands.
  int64_t largest_int_ = 0;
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
  expect_call_backs(host);
  plan::Callback callback{*expression};
  for (const Value& leaf : leaves) callback.operands.push_back(host.result_of(leaf));
  if (code.is_in_place) host.mark_written(code.operands[0].get<HostTensor>());

  // Checks on the result must follow the call back, and may be made before it is complete.
  const size_t place = host.block->size();
  host.emit(plan::Callback{});
  std::optional<Value> result = None{};
  try {
    if (!code.is_discarded)
      result = Tracer(host, environment, *expression, leaves).foretell(callback);
  } catch (const Error&) {
    host.block->resize(place);
    throw;
  }
  if (!result) {
    host.block->resize(place);
    return std::nullopt;
  }
  (*host.block)[place].action = std::move(callback);
  for (const Value& leaf : leaves) {
    // What gives nothing runs for its effect, which may be on any operand.
    if (!result->is<None>() || !leaf.is<HostTensor>()) continue;
    host.note_possible_write(leaf.get<HostTensor>());
    host.forbid_copy(leaf.get<HostTensor>().base);
  }
  if (has_tensor(leaves) || result->is<HostTensor>()) {
    host.warn("TensorOperationInWrapper",
              "PyTorch runs this on every call, outside the compiled kernel; move it into a "
              "dl.tile loop");
  }
  return result;
}

}  // namespace deuteron::frontend
