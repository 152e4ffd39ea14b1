// The properties of tensors, tiles and dtypes, and the way to their methods.
#include "frontend/attributes.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "frontend/arithmetic.h"
#include "frontend/builtins.h"
#include "frontend/containers.h"
#include "frontend/gradients.h"
#include "frontend/indexing.h"
#include "frontend/operators.h"

namespace deuteron::frontend {
namespace {

using Found = std::optional<Value>;

Found tile_property(Context& context, const Tile& tile, const std::string& name) {
  Device& device = *context.device;
  const ir::Range& range = tile.range;
  if (name == "index") return tile_indices(device, tile);
  if (name == "block_size") return context.size_of(range.axis);
  if (tile.offset != nullptr) return std::nullopt;
  if (name == "begin") return weak_scalar(range.position);
  if (name == "end") return weak_scalar(range.stop);
  if (name != "id" && name != "count") return std::nullopt;
  const auto term = [&](ir::Value* value) { return Term{&context, weak_scalar(value)}; };
  const Term block{&context, context.size_of(range.axis)};
  if (name == "id") return term(range.position).apply(OpKind::FloorDiv, block).value;
  return (-(term(range.begin) - term(range.end)).apply(OpKind::FloorDiv, block)).value;
}

Found tensor_property(Context& context, const Value& x, const std::string& name) {
  const auto method = [&](const std::string& called, const Values& rest = {}) {
    Call call{context, "Tensor." + called, {x}};
    call.arguments.insert(call.arguments.end(), rest.begin(), rest.end());
    return invoke(call);
  };
  const std::string& device = context.host.options.device;
  if (name == "shape") return method("size");
  if (name == "data") return method("detach");
  if (name == "ndim") return integer(rank_of(context, x));
  if (name == "dtype") return dtype_of(context, x);
  if (name == "device") return DeviceName{device};
  if (name == "is_cuda") return boolean(device.starts_with("cuda"));
  if (name == "mT") return method("transpose", {integer(-1), integer(-2)});
  if (name != "T") return std::nullopt;
  Values order;
  for (int dim = rank_of(context, x); dim-- > 0;) order.emplace_back(integer(dim));
  return method("permute", {make_sequence(order)});
}

Found stack_property(Context& context, const StackTensor& stack, const std::string& name) {
  if (name == "tensor_like") return stack.example;
  if (name == "dev_ptrs") return stack.pointers;
  if (name == "dtype" || name == "device") return tensor_property(context, stack.example, name);
  if (name != "shape") return std::nullopt;
  Values sizes = context.items(*tensor_property(context, stack.pointers, name));
  sizes.insert(sizes.end(), stack.example.sizes.begin(), stack.example.sizes.end());
  return make_sequence(sizes, Sequence::Kind::Size);
}

Found limit(DType dtype, const std::string& name) {
  const int bits = 8 * ir::size_bytes(dtype);
  if (name == "bits") return integer(bits);
  if (!ir::is_float(dtype)) {
    const int value_bits = ir::is_signed_int(dtype) ? bits - 1 : bits;
    const int64_t most = INT64_MAX >> std::max(63 - value_bits, 0);
    if (name == "max" && dtype != DType::U64) return integer(most);
    if (name == "min") return integer(ir::is_signed_int(dtype) ? -most - 1 : 0);
    return std::nullopt;
  }
  const int exponent_bits = dtype == DType::E4M3                          ? 4
                            : dtype == DType::F16 || dtype == DType::E5M2 ? 5
                            : dtype == DType::F64                         ? 11
                                                                          : 8;
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const double epsilon = std::ldexp(1.0, exponent_bits + 1 - bits);
  // E4M3 has no infinities, and uses all but one of their patterns for numbers.
  const double most = dtype == DType::E4M3 ? 448 : std::ldexp(2 - epsilon, bias);
  if (name == "eps") return real(epsilon);
  if (name == "max" || name == "min") return real(name == "max" ? most : -most);
  if (name == "tiny" || name == "smallest_normal") return real(std::ldexp(1.0, 1 - bias));
  return std::nullopt;
}

Found builtin_property(const Builtin& builtin, const std::string& name) {
  if (name == "__name__") return builtin.name.substr(builtin.name.rfind('.') + 1);
  const std::string member =
      fmt("{}.{}", builtin.name == "torch.Tensor" ? "Tensor" : builtin.name, name);
  return is_builtin(member) ? Found(Builtin{member}) : std::nullopt;
}

Found property(Context& context, const Value& object, const std::string& name) {
  if (const auto* tile = object.as<Tile>()) return tile_property(context, *tile, name);
  if (object.is<Tensor>() || object.is<HostTensor>()) return tensor_property(context, object, name);
  if (const auto* stack = object.as<StackTensor>()) return stack_property(context, *stack, name);
  if (const auto* limits = object.as<Limits>()) return limit(limits->dtype, name);
  if (const auto* dtype = object.as<DType>()) {
    if (name == "is_floating_point") return boolean(ir::is_float(*dtype));
    if (name == "itemsize") return integer(ir::size_bytes(*dtype));
  }
  if (const auto* device = object.as<DeviceName>(); device != nullptr && name == "type") {
    return device->text.substr(0, device->text.find(':'));
  }
  if (const auto* slice = object.as<Slice>()) {
    if (name == "start" || name == "stop" || name == "step")
      return slice->bounds[name == "start" ? 0 : name == "stop" ? 1 : 2];
  }
  if (const auto* builtin = object.as<Builtin>()) return builtin_property(*builtin, name);
  const auto* tuple = object.as<Sequence>();
  if (tuple == nullptr || tuple->keys == nullptr || tuple->kind == Sequence::Kind::Dict)
    return std::nullopt;
  if (name == "_fields" && tuple->kind == Sequence::Kind::Tuple) return make_sequence(*tuple->keys);
  const std::optional<size_t> field = find_key(context, *tuple, name);
  return field ? Found((*tuple->items)[*field]) : std::nullopt;
}

/// The prefix of the methods of `object` in the table of builtins.
std::string class_of(const Value& object) {
  if (object.is<Tensor>() || object.is<HostTensor>()) return "Tensor";
  if (object.is<Expr>()) return "int";
  if (!object.is<Sequence>()) return is_container(object) ? "str" : "";
  return std::array{"tuple", "Size", "list", "dict", ""}.at(
      static_cast<size_t>(object.get<Sequence>().kind));
}

}  // namespace

std::optional<Value> find_attribute(Context& context, const Value& object,
                                    const std::string& name) {
  if (const Found found = property(context, object, name)) return found;
  const std::string method = fmt("{}.{}", class_of(object), name);
  return is_builtin(method) ? Builtin{method, {object}} : context.look_up(object, name);
}

std::string module_of(Context& context, const Value& object) {
  const Found module = context.look_up(object, "__module__");
  return module && module->is<std::string>() ? module->get<std::string>() : "";
}

std::string path_of(Context& context, const Value& object) {
  if (const auto* builtin = object.as<Builtin>()) return builtin->name;
  const Found name = context.look_up(object, "__name__");
  if (!name || !name->is<std::string>()) return "";
  return fmt("{}.{}", module_of(context, object), name->get<std::string>());
}

Value bind_arguments(const Value& callee, Values arguments, const Keywords& keywords) {
  return Builtin{kBoundCall, {callee, make_sequence(std::move(arguments)), make_dict(keywords)}};
}

Value get_attribute(Context& context, const Value& object, const std::string& name) {
  if (const Found found = find_attribute(context, object, name)) return *found;
  throw NeedsPython(context
                        .error(Code::Unsupported, fmt("'{}' of {} is not supported in kernels",
                                                      name, describe(object)))
                        .help(kSeeManual));
}

}  // namespace deuteron::frontend
