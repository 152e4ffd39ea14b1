#include "frontend/operators.h"

#include <algorithm>
#include <array>
#include <utility>

#include "frontend/arithmetic.h"
#include "frontend/containers.h"
#include "frontend/gradients.h"
#include "frontend/host_operations.h"
#include "frontend/indexing.h"
#include "frontend/reductions.h"
#include "frontend/special_methods.h"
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
                                                          {">>", OpKind::Shr}});
  for (const auto& [text, kind] : kKinds) {
    if (text == op) return kind;
  }
  internal_error(fmt("unknown operator {}", op));
}

bool is_tensor_like(const Value& value) {
  return value.is_numeric() || value.is<HostTensor>() || value.is<Tile>();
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
    throw context.error(Code::Unsupported, "a string with run-time parts cannot be compared")
        .help("compare the numbers that it is made of");
  }
  if (!a.is<Sequence>() || !b.is<Sequence>()) return boolean(same(a, b));
  if (is_instance(a) || is_instance(b)) {
    if (!same_class(a.get<Sequence>(), b.get<Sequence>())) return boolean(false);
    // Only `dataclass` makes a comparison that has code but no source.
    const std::optional<Value> method = class_member(context, a, "__eq__");
    if (!method || !method->is<Foreign>() || !context.look_up(*method, "__code__")) {
      return boolean(a.get<Sequence>().items == b.get<Sequence>().items);
    }
  }
  return sequences_equal(context, a.get<Sequence>(), b.get<Sequence>());
}

Value identical(Context& context, const Value& a, const Value& b) {
  const auto is_bool = [](const Value& x) {
    return x.is_scalar() &&
           (x.is<Expr>() ? x.get<Expr>().type : x.get<Tensor>().dtype()) == DType::Bool;
  };
  if (is_bool(a) && is_bool(b)) return arithmetic(context, OpKind::Eq, {a, b});
  if (a.is<Sequence>() && b.is<Sequence>() && a.get<Sequence>().kind >= Kind::List &&
      a.get<Sequence>().region >= 0) {
    return boolean(a.get<Sequence>().items == b.get<Sequence>().items);
  }
  if (is_tensor_like(a) && is_tensor_like(b) && !is_bool(a) && !is_bool(b) && !same(a, b)) {
    throw context.error(Code::Unsupported, "'is' cannot tell tensors or numbers apart in a kernel")
        .help("compare numbers with ==");
  }
  return boolean(same(a, b));
}

}  // namespace

Value truth(Context& context, const Value& value) {
  if (const auto* expr = value.as<Expr>()) return cast(*expr, DType::Bool);
  if (const auto* text = value.as<std::string>()) return boolean(!text->empty());
  if (const auto* sequence = value.as<Sequence>()) {
    for (const char* method : {"bool", "len"}) {
      if (const auto answer = call_special(context, value, method)) return truth(context, *answer);
    }
    return boolean(is_instance(value) || !sequence->items->empty());
  }
  if (value.is<Iteration>()) return boolean(!context.items(value).empty());
  if (value.is<Foreign>() && value.get<Foreign>().object->defines_truth) {
    refuse_overload(context, "truth value", value);
  }
  if (value.is<HostTensor>() && context.device == nullptr) {
    return cast(item_of(context, value.get<HostTensor>()), DType::Bool);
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
  if (op == "+" && operand.is<HostTensor>() && context.device == nullptr) return operand;
  if (op == "not") return arithmetic(context, OpKind::Not, {truth(context, operand)});
  if (const auto* number = operand.as<Expr>();
      number != nullptr && number->type == DType::Bool && context.device == nullptr) {
    return unary(context, op, cast(*number, DType::I64));
  }
  const char* method = op == "+" ? "pos" : op == "-" ? "neg" : "invert";
  if (const auto result = call_special(context, operand, method)) return *result;
  if (op == "+") return context.numeric(operand);
  return computed_from(context, {operand}, [&] {
    return arithmetic(context, op == "-" ? OpKind::Neg : OpKind::Not, {operand});
  });
}

Value binary(Context& context, std::string_view op, const Value& a, const Value& b) {
  if (const auto result = call_operator(context, op, a, b)) return *result;
  if (op == "@") {
    const Tensor left = context.tensor(a);
    return computed_from(context, {a, b}, [&] { return matmul(context, left, context.tensor(b)); });
  }
  if (is_container(a) || is_container(b)) return combine_containers(context, op, a, b);
  if (a.is<Tile>() && (op == "+" || op == "-"))
    return shift_tile(context, a.get<Tile>(), binary_kind(op), b);
  if (b.is<Tile>() && op == "+") return shift_tile(context, b.get<Tile>(), OpKind::Add, a);
  return computed_from(context, {a, b}, [&] {
    return arithmetic(context, binary_kind(op), {a, b});
  });
}

Value compare(Context& context, std::string_view op, const Value& a, const Value& b) {
  if (op == "is") return identical(context, a, b);
  if (op == "in") return contains(context, b, a);
  if (op == "is not") return unary(context, "not", identical(context, a, b));
  if (op == "not in") return unary(context, "not", contains(context, b, a));
  if (const auto result = call_operator(context, op, a, b)) return *result;
  if (op == "==") return equals(context, a, b);
  if (op == "!=" && !(is_tensor_like(a) && is_tensor_like(b))) {
    return unary(context, "not", compare(context, "==", a, b));
  }
  if (op == "!=") return arithmetic(context, OpKind::Ne, {a, b});
  const Value& low = op.starts_with('<') ? a : b;
  const Value& high = op.starts_with('<') ? b : a;
  const bool or_equal = op.ends_with('=');
  if (is_container(a) || is_container(b)) return precedes(context, low, high, or_equal);
  return arithmetic(context, or_equal ? OpKind::Le : OpKind::Lt, {low, high});
}

Value update(Context& context, std::string_view op, const Value& a, const Value& b) {
  if (const auto result = call_update(context, op, a, b)) return *result;
  if (a.is<Sequence>() && a.get<Sequence>().kind == Kind::List) {
    const Values items = context.items(binary(context, op, a, b));
    mutable_items(context, a, make_sequence(items)) = items;
    return a;
  }
  if (op == "|" && a.is<Sequence>() && a.get<Sequence>().kind == Kind::Dict) {
    update_dict(context, a, b);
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
  return changed_in_place(context, fits ? context.tensor(result, dtype) : result, a);
}

Value get_item(Context& context, const Value& object, const Value& index) {
  if (object.is<StackTensor>()) return load(context, object, index);
  if (const auto* x = object.as<HostTensor>()) {
    if (context.device != nullptr) return load(context, *x, index);
    return computed_from(context, {object}, [&] { return subscript_view(context, *x, index); });
  }
  if (object.is<Tensor>() && !object.is_scalar()) {
    return computed_from(context, {object},
                         [&] { return subscript(context, object.get<Tensor>(), index); });
  }
  if (const auto item =
          is_instance(object) ? call_special(context, object, "getitem", {index}) : std::nullopt)
    return *item;
  if (!is_container(object) || is_instance(object))
    context.wrong_type("what is subscripted", "a tensor or a sequence", object);
  return container_item(context, object, index);
}

void set_item(Context& context, const Value& object, const Value& index, const Value& item) {
  if (object.is<StackTensor>()) return store(context, object, index, item);
  if (const auto* x = object.as<HostTensor>()) {
    if (context.device != nullptr) return store(context, *x, index, item);
    return transfer(context, subscript_view(context, *x, index), item);
  }
  if (object.is<Tensor>()) {
    throw context.error(Code::Type, "a device tensor cannot be changed in place")
        .help("make a new one with torch.where, or store to a host tensor");
  }
  if (call_special(context, object, "setitem", {index, item})) return;
  set_container_item(context, object, index, item);
}

}  // namespace deuteron::frontend
