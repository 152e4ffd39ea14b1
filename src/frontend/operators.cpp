#include "frontend/operators.h"

#include <algorithm>
#include <array>
#include <utility>

#include "frontend/arithmetic.h"
#include "frontend/indexing.h"
#include "frontend/reductions.h"
#include "frontend/strings.h"
#include "frontend/transfers.h"

namespace deuteron::frontend {
namespace {

using Kind = Sequence::Kind;

OpKind binary_kind(std::string_view op) {
  static constexpr auto kKinds =
      std::to_array<std::pair<std::string_view, OpKind>>({{"+", OpKind::Add},
                                                          {"-", OpKind::Sub},
                                                          {"*", OpKind::Mul},
                                                          {"/", OpKind::Div},
                                                          {"//", OpKind::FloorDiv},
                                                          {"%", OpKind::Mod},
                                                          {"**", OpKind::Pow},
                                                          {"&", OpKind::And},
                                                          {"|", OpKind::Or},
                                                          {"^", OpKind::Xor},
                                                          {"<<", OpKind::Shl},
                                                          {">>", OpKind::Shr},
                                                          {"==", OpKind::Eq},
                                                          {"!=", OpKind::Ne},
                                                          {"<", OpKind::Lt},
                                                          {"<=", OpKind::Le}});
  for (const auto& [text, kind] : kKinds) {
    if (text == op) return kind;
  }
  internal_error(fmt("unknown operator {}", op));
}

bool is_text(const Value& value) { return value.is<std::string>() || value.is<Message>(); }
bool is_tensor_like(const Value& value) {
  return value.is_numeric() || value.is<HostTensor>() || value.is<Tile>();
}

Value join_sequences(Context& context, std::string_view op, const Sequence& a, const Value& b) {
  constexpr int64_t kMaxRepeats = 4096;
  Values items;
  if (op == "+" && b.is<Sequence>()) {
    items = context.items(a);
    for (const Value& item : context.items(b)) items.push_back(item);
  } else if (op == "*") {
    const int64_t count = context.static_int(b, "the number of repetitions");
    if (count > kMaxRepeats) throw context.error(Code::Unsupported, "this sequence is too long");
    for (int64_t i = 0; i < count; ++i) items.insert(items.end(), a.items->begin(), a.items->end());
  } else {
    throw context.error(Code::Type,
                        fmt("'{}' does not apply to {} and {}", op, describe(a), describe(b)));
  }
  return make_sequence(std::move(items), a.kind, context.host.region);
}

Value shift_tile(Context& context, Tile tile, OpKind kind, const Value& amount) {
  Device& device = *context.device;
  tile.offset = device.emit(kind, {tile.offset != nullptr ? tile.offset : device.kernel.index(0),
                                   context.index(amount, "what is added to a tile")});
  return tile;
}

[[noreturn]] void refuse_overload(Context& context, std::string_view what, const Value& object) {
  throw context
      .error(Code::Unsupported,
             fmt("{} has its own {}, which a kernel cannot run", describe(object), what))
      .help("test one of its attributes, use 'is', or pass the outcome as an argument");
}

Value equals(Context& context, const Value& a, const Value& b) {
  for (const Value* x : {&a, &b}) {
    if (!x->is<Foreign>() || !x->get<Foreign>().object->defines_equality) continue;
    if (!a.is<None>() && !b.is<None>() && !same(a, b)) refuse_overload(context, "==", *x);
  }
  if (is_tensor_like(a) && is_tensor_like(b)) return arithmetic(context, OpKind::Eq, {a, b});
  if (a.is<Message>() || b.is<Message>()) {
    throw context.error(Code::Unsupported, "a string with run-time parts cannot be compared");
  }
  if (!a.is<Sequence>() || !b.is<Sequence>()) return boolean(same(a, b));
  const Sequence& left = a.get<Sequence>();
  const Sequence& right = b.get<Sequence>();
  if (std::max(left.kind, Kind::Size) != std::max(right.kind, Kind::Size) ||
      left.items->size() != right.items->size()) {
    return boolean(false);
  }
  Value all = boolean(true);
  for (size_t i = 0; i < left.items->size(); ++i) {
    const auto at =
        left.kind != Kind::Dict
            ? i
            : std::find(right.keys.begin(), right.keys.end(), left.keys[i]) - right.keys.begin();
    if (at == right.items->size()) return boolean(false);
    const Value alike = truth(context, equals(context, (*left.items)[i], (*right.items)[at]));
    all = arithmetic(context, OpKind::And, {all, alike});
  }
  return all;
}

Value contains(Context& context, const Value& container, const Value& item) {
  if (container.is<std::string>() && item.is<std::string>()) {
    return boolean(container.get<std::string>().find(item.get<std::string>()) != std::string::npos);
  }
  Value any = boolean(false);
  for (const Value& other : context.items(container)) {
    any = arithmetic(context, OpKind::Or, {any, truth(context, equals(context, item, other))});
  }
  return any;
}

Value identical(Context& context, const Value& a, const Value& b) {
  const auto is_bool = [](const Value& x) {
    return x.is<Expr>() && x.get<Expr>().type == DType::Bool;
  };
  if (is_bool(a) && is_bool(b)) return equal(a.get<Expr>(), b.get<Expr>());
  if (is_tensor_like(a) && is_tensor_like(b) && !is_bool(a) && !is_bool(b) && !same(a, b)) {
    throw context.error(Code::Unsupported, "'is' cannot tell tensors or numbers apart in a kernel")
        .help("compare numbers with ==");
  }
  return boolean(same(a, b));
}

size_t item_index(Context& context, const Sequence& sequence, const Value& index) {
  if (sequence.kind == Kind::Dict) {
    if (!index.is<std::string>()) context.wrong_type("a dict's key", "a string", index);
    const auto found =
        std::find(sequence.keys.begin(), sequence.keys.end(), index.get<std::string>());
    if (found != sequence.keys.end()) return found - sequence.keys.begin();
    throw context.error(Code::Index, fmt("this dict has no key '{}'", index.get<std::string>()));
  }
  const auto size = static_cast<int64_t>(sequence.items->size());
  const int64_t at = context.static_int(index, "the index of a tuple or list");
  if (at < -size || at >= size) {
    throw context.error(Code::Index, fmt("the index {} is outside {}", at, describe(sequence)));
  }
  return at < 0 ? at + size : at;
}

Value slice_sequence(Context& context, const Sequence& sequence, const Slice& slice) {
  const auto size = static_cast<int64_t>(sequence.items->size());
  const int64_t step =
      slice.bounds[2].is<None>() ? 1 : context.static_int(slice.bounds[2], "a step");
  if (step == 0) throw context.error(Code::Index, "a slice's step cannot be 0");
  const int64_t lowest = step > 0 ? 0 : -1;
  const auto bound = [&](int i) {
    if (slice.bounds[i].is<None>()) return lowest + ((i == 0) == (step > 0) ? 0 : size);
    const int64_t at = context.static_int(slice.bounds[i], "a bound of a slice");
    return std::clamp(at < 0 ? at + size : at, lowest, lowest + size);
  };
  const int64_t begin = bound(0);
  const int64_t count = *as_int(trip_count(integer(begin), integer(bound(1)), integer(step)));
  Values items;
  for (int64_t i = 0; i < count; ++i) items.push_back((*sequence.items)[begin + i * step]);
  return make_sequence(std::move(items), sequence.kind, context.host.region);
}

bool holds(const Value& value, const Sequence& list) {
  const auto* sequence = value.as<Sequence>();
  if (sequence == nullptr) return false;
  return sequence->items == list.items ||
         std::any_of(sequence->items->begin(), sequence->items->end(),
                     [&](const Value& item) { return holds(item, list); });
}

}  // namespace

Value truth(Context& context, const Value& value) {
  if (const auto* expr = value.as<Expr>()) return cast(*expr, DType::Bool);
  if (const auto* text = value.as<std::string>()) return boolean(!text->empty());
  if (const auto* sequence = value.as<Sequence>()) return boolean(!sequence->items->empty());
  if (value.is<Iteration>()) return boolean(!context.items(value).empty());
  if (value.is<Foreign>() && value.get<Foreign>().object->defines_truth) {
    refuse_overload(context, "truth value", value);
  }
  if (!is_tensor_like(value)) return boolean(!value.is<None>());
  const Tensor flags = context.tensor(value, DType::Bool);
  const std::optional<Tensor> x = as_scalar(*context.device, flags);
  if (!x) {
    throw context.error(Code::Type, fmt("{} is neither true nor false", describe(value)))
        .help("choose lane by lane with torch.where, and combine masks with & and |");
  }
  if (const auto known = fold(x->value)) return constant(DType::Bool, *known);
  return weak_scalar(x->value);
}

Value unary(Context& context, std::string_view op, const Value& operand) {
  if (op == "+") return context.numeric(operand);
  if (op == "not") return arithmetic(context, OpKind::Not, {truth(context, operand)});
  return arithmetic(context, op == "-" ? OpKind::Neg : OpKind::Not, {operand});
}

Value binary(Context& context, std::string_view op, const Value& a, const Value& b) {
  if (op == "@") {
    const Tensor left = context.tensor(a);
    return matmul(context, left, context.tensor(b));
  }
  if (a.is<Sequence>()) return join_sequences(context, op, a.get<Sequence>(), b);
  if (b.is<Sequence>() && op == "*") return join_sequences(context, op, b.get<Sequence>(), a);
  if (is_text(a) && is_text(b) && op == "+") {
    Message message;
    append_text(message, a);
    append_text(message, b);
    return simplest_form(message);
  }
  if (a.is<Tile>() && (op == "+" || op == "-"))
    return shift_tile(context, a.get<Tile>(), binary_kind(op), b);
  if (b.is<Tile>() && op == "+") return shift_tile(context, b.get<Tile>(), OpKind::Add, a);
  return arithmetic(context, binary_kind(op), {a, b});
}

Value compare(Context& context, std::string_view op, const Value& a, const Value& b) {
  if (op == "is") return identical(context, a, b);
  if (op == "in") return contains(context, b, a);
  if (op == "==") return equals(context, a, b);
  if (op == "is not") return unary(context, "not", identical(context, a, b));
  if (op == "not in") return unary(context, "not", contains(context, b, a));
  if (op == "!=" && !(is_tensor_like(a) && is_tensor_like(b))) {
    return unary(context, "not", equals(context, a, b));
  }
  if (op == ">" || op == ">=")
    return arithmetic(context, op == ">" ? OpKind::Lt : OpKind::Le, {b, a});
  return arithmetic(context, binary_kind(op), {a, b});
}

Value update(Context& context, std::string_view op, const Value& a, const Value& b) {
  if (a.is<Sequence>() && a.get<Sequence>().kind == Kind::List) {
    const Values items = context.items(binary(context, op, a, b));
    mutable_items(context, a, make_sequence(items)) = items;
    return a;
  }
  const Value result = binary(context, op, a, b);
  if (!a.is<Tensor>() || a.is_scalar()) return result;
  const DType dtype = a.get<Tensor>().dtype();
  const ir::Value* added = b.is<Tensor>() ? b.get<Tensor>().value : nullptr;
  if (op == "+" && dtype == DType::F32 && added != nullptr && ir::is_narrow_float(added->dtype()) &&
      added->is(OpKind::Cast) && added->def->operands[0]->is(OpKind::Dot)) {
    context.host.warn("TiledKMatmulAccumulationWarning",
                      "this product is rounded to half precision before it is added; write "
                      "acc = dl.dot(a, b, acc=acc)");
  }
  // As in PyTorch, a tensor keeps its dtype.
  const bool fits = category(result.get<Tensor>().dtype()) == category(dtype);
  return fits ? context.tensor(result, dtype) : result;
}

Value get_item(Context& context, const Value& object, const Value& index) {
  if (const auto* x = object.as<HostTensor>()) {
    if (context.device != nullptr) return load(context, *x, index);
    return subscript_view(context, *x, index);
  }
  if (object.is<Tensor>() && !object.is_scalar())
    return subscript(context, object.get<Tensor>(), index);
  const auto* sequence = object.as<Sequence>();
  if (sequence == nullptr)
    context.wrong_type("what is subscripted", "a tensor or a sequence", object);
  if (index.is<Slice>() && sequence->kind != Kind::Dict) {
    return slice_sequence(context, *sequence, index.get<Slice>());
  }
  return (*sequence->items)[item_index(context, *sequence, index)];
}

void set_item(Context& context, const Value& object, const Value& index, const Value& item) {
  if (const auto* x = object.as<HostTensor>()) {
    if (context.device != nullptr) return store(context, *x, index, item);
    return transfer(context, subscript_view(context, *x, index), item);
  }
  if (object.is<Tensor>()) {
    throw context.error(Code::Type, "a device tensor cannot be changed in place")
        .help("make a new one with torch.where, or store to a host tensor");
  }
  Values& items = mutable_items(context, object, item);
  items[item_index(context, object.get<Sequence>(), index)] = item;
}

Values& mutable_items(Context& context, const Value& list, const Value& added) {
  const auto* sequence = list.as<Sequence>();
  if (sequence == nullptr || sequence->kind != Kind::List) {
    context.wrong_type("what is changed in place", "a list or a host tensor", list);
  }
  if (sequence->region != context.host.region) {
    throw context.error(Code::Unsupported, "this list cannot be changed here")
        .help(
            "a list may change only in the run-time loop or branch that made it; build a new one");
  }
  if (holds(added, *sequence)) throw context.error(Code::Unsupported, "a list cannot hold itself");
  return *sequence->items;
}

}  // namespace deuteron::frontend
