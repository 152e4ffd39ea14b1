#include "frontend/value.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

namespace deuteron::frontend {
namespace {

template <typename... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <typename... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

bool all_same(const Values& a, const Values& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), same);
}

bool alike(const Expr& a, const Expr& b) {
  if (a.kind != b.kind || a.type != b.type || a.slot != b.slot || a.op != b.op) return false;
  // By their bits, since NaN is not equal to itself and -0.0 is equal to 0.0.
  const auto bits = [](auto number) { return std::bit_cast<int64_t>(number); };
  return std::visit(bits, a.constant) == std::visit(bits, b.constant) &&
         std::equal(a.operands.begin(), a.operands.end(), b.operands.begin(), b.operands.end(),
                    [](const Expr& x, const Expr& y) { return alike(x, y); });
}
bool alike(const None&, const None&) { return true; }
bool alike(const Ellipsis&, const Ellipsis&) { return true; }
bool alike(const Unbound&, const Unbound&) { return true; }
bool alike(const std::string& a, const std::string& b) { return a == b; }
bool alike(const Message& a, const Message& b) { return a.pieces == b.pieces; }
bool alike(DType a, DType b) { return a == b; }
bool alike(const DeviceName& a, const DeviceName& b) { return a.text == b.text; }
bool alike(const Limits& a, const Limits& b) { return a.dtype == b.dtype; }
bool alike(const HostTensor& a, const HostTensor& b) {
  return same_view(a, b) && a.tracking == b.tracking;
}
bool alike(const Tensor& a, const Tensor& b) {
  return a.value == b.value && a.shape == b.shape && a.dims == b.dims && a.weak == b.weak;
}
bool alike(const StackTensor& a, const StackTensor& b) {
  return alike(a.example, b.example) && alike(a.pointers, b.pointers);
}
bool alike(const Tile& a, const Tile& b) {
  return a.range.position == b.range.position && a.offset == b.offset;
}
bool alike(const Sequence& a, const Sequence& b) {
  return a.kind == b.kind && same_class(a, b) && same_keys(a, b) &&
         (a.items == b.items || all_same(*a.items, *b.items));
}
bool alike(const Slice& a, const Slice& b) { return all_same(a.bounds, b.bounds); }
bool alike(const Iteration& a, const Iteration& b) {
  return a.kind == b.kind && a.yields_tuples == b.yields_tuples && all_same(a.begins, b.begins) &&
         all_same(a.ends, b.ends) && all_same(a.steps, b.steps);
}
bool alike(const Builtin& a, const Builtin& b) {
  return a.name == b.name && all_same(a.self, b.self);
}
bool alike(const Function& a, const Function& b) {
  return a.definition == b.definition && a.origin == b.origin && a.parent == b.parent &&
         all_same(a.defaults, b.defaults);
}
bool alike(const Foreign& a, const Foreign& b) {
  const bool is_run_time = a.object->sample != nullptr || b.object->sample != nullptr;
  return is_run_time ? a.object == b.object : a.object->handle == b.object->handle;
}

std::string describe_scalar(DType dtype) {
  return std::array{"a bool", "an int", "a float"}.at(category(dtype));
}

}  // namespace

Value::Value(const Value& other) = default;
Value::Value(Value&& other) noexcept = default;
Value& Value::operator=(const Value& other) { return *this = Value(other); }
Value& Value::operator=(Value&& other) noexcept = default;
Value::~Value() = default;

bool same_view(const HostTensor& a, const HostTensor& b) {
  return a.base == b.base && a.dtype == b.dtype && a.sizes == b.sizes && a.strides == b.strides &&
         a.offset == b.offset;
}

ir::Axis* empty_axis() {
  static ir::Axis axis{"0"};
  return &axis;
}

std::string describe(const Shape& shape) {
  return fmt("[{}]", join(shape, ", ", [](const ir::Axis* axis) -> std::string {
               if (axis == nullptr) return "1";
               return is_slice(axis) ? to_text(axis->block) : axis->name;
             }));
}

Value make_sequence(Values items, Sequence::Kind kind, int region) {
  return Sequence{kind, std::make_shared<Values>(std::move(items)), {}, region};
}

Value make_iterator(Values items, int region) {
  return Sequence{.kind = Sequence::Kind::List,
                  .items = std::make_shared<Values>(std::move(items)),
                  .region = region,
                  .is_iterator = true};
}

Value make_dict(Values keys, Values items, int region) {
  return Sequence{Sequence::Kind::Dict, std::make_shared<Values>(std::move(items)),
                  std::make_shared<Values>(std::move(keys)), region};
}

Value make_dict(const Keywords& entries, int region) {
  Values keys;
  Values items;
  for (const auto& [key, item] : entries) {
    keys.emplace_back(key);
    items.push_back(item);
  }
  return make_dict(std::move(keys), std::move(items), region);
}

Value make_record(const Keywords& fields, const Object* type) {
  Sequence record = make_dict(fields).get<Sequence>();
  record.kind = Sequence::Kind::Tuple;
  record.type = type;
  return record;
}

bool same_keys(const Sequence& a, const Sequence& b) {
  return a.keys == b.keys || (a.keys != nullptr && b.keys != nullptr && all_same(*a.keys, *b.keys));
}

bool same_class(const Sequence& a, const Sequence& b) {
  if (a.type == nullptr || b.type == nullptr) return a.type == b.type;
  return alike(Foreign{a.type}, Foreign{b.type});
}

bool same(const Value& a, const Value& b) {
  return a.held.index() == b.held.index() &&
         std::visit([&]<typename T>(const T& held) { return alike(held, b.get<T>()); }, a.held);
}

std::string describe(const Value& value) {
  using Text = std::string;
  return std::visit(
      Overloaded{
          [](const None&) -> Text { return "None"; },
          [](const Ellipsis&) -> Text { return "'...'"; },
          [](const Unbound&) -> Text { return "nothing"; },
          [](const Expr& expr) { return describe_scalar(expr.type); },
          [](const Text&) -> Text { return "a string"; },
          [](const Message&) -> Text { return "a run-time string"; },
          [](DType) -> Text { return "a dtype"; },
          [](const DeviceName&) -> Text { return "a device"; },
          [](const Limits&) -> Text { return "the limits of a dtype"; },
          [](const HostTensor& x) { return fmt("a host tensor of {}", torch_name(x.dtype)); },
          [](const Tensor& x) {
            if (x.weak) return describe_scalar(x.dtype());
            return fmt("a device tensor of {} {}", torch_name(x.dtype()), describe(x.shape));
          },
          [](const StackTensor&) -> Text { return "a stack of tensors"; },
          [](const Tile&) -> Text { return "a tile"; },
          [](const Sequence& sequence) {
            if (sequence.kind == Sequence::Kind::Instance)
              return fmt("an instance of {}", sequence.type->text);
            constexpr std::array kNames{"tuple", "shape", "list", "dict"};
            return fmt("a {} of length {}", kNames.at(static_cast<size_t>(sequence.kind)),
                       sequence.items->size());
          },
          [](const Slice&) -> Text { return "a slice"; },
          [](const Iteration&) -> Text { return "a loop range"; },
          [](const Builtin&) -> Text { return "a function"; },
          [](const Function&) -> Text { return "a function"; },
          [](const Foreign& foreign) { return foreign.object->text; }},
      value.held);
}

std::string torch_name(DType dtype) {
  constexpr std::array kNames{"bool",    "int8",          "int16",       "int32",
                              "int64",   "uint8",         "uint16",      "uint32",
                              "uint64",  "float16",       "bfloat16",    "float32",
                              "float64", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn_x2"};
  return kNames.at(static_cast<size_t>(dtype));
}

bool would_wrap(const Value& value, DType dtype) {
  if (!value.is<Expr>() || !ir::is_int(dtype)) return false;
  const std::optional<int64_t> number = as_int(value.get<Expr>());
  return number && ir::wrap_to(dtype, *number) != *number;
}

DType promote(DType a, DType b) {
  if (a == b) return a;
  if (category(a) != category(b)) return category(a) > category(b) ? a : b;
  if (ir::is_fp8(a) && ir::is_fp8(b)) return DType::F16;
  if (ir::is_fp8(a) || ir::is_fp8(b)) return std::min(a, b);
  if (ir::is_narrow_float(a) && ir::is_narrow_float(b)) return DType::F32;
  if (ir::is_signed_int(a) == ir::is_signed_int(b)) return std::max(a, b);
  const DType unsigned_type = std::max(a, b);
  const DType holds_it = unsigned_type == DType::U8    ? DType::I16
                         : unsigned_type == DType::U16 ? DType::I32
                                                       : DType::I64;
  return std::max(std::min(a, b), holds_it);
}

}  // namespace deuteron::frontend
