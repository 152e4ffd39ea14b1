// Values on their way to Python: what a kernel returns.
#include "frontend/host.h"

namespace deuteron::frontend {

plan::Result Host::result_of(const Value& value) {
  using Kind = plan::Result::Kind;
  if (value.is<None>()) return {};
  if (const auto* scalar = value.as<Expr>()) return {.kind = Kind::Scalar, .scalar = *scalar};
  if (const auto* x = value.as<HostTensor>()) return {.kind = Kind::Tensor, .tensor = slot_of(*x)};
  if (const auto* text = value.as<std::string>()) return {.kind = Kind::Text, .text = *text};
  if (const auto* device = value.as<DeviceName>()) return result_of(device->text);
  if (const auto* dtype = value.as<DType>()) return {.kind = Kind::DType, .dtype = *dtype};
  const auto* sequence = value.as<Sequence>();
  if (sequence == nullptr) {
    throw error(Code::HostCode, fmt("a kernel cannot return {}", describe(value)))
        .help("return tensors, numbers, strings, dtypes, or tuples, lists and dicts of them");
  }
  plan::Result result{sequence->kind == Sequence::Kind::List   ? Kind::List
                      : sequence->kind == Sequence::Kind::Dict ? Kind::Dict
                                                               : Kind::Tuple};
  for (size_t i = 0; i < sequence->items->size(); ++i) {
    if (result.kind == Kind::Dict) result.items.push_back(result_of((*sequence->keys)[i]));
    result.items.push_back(result_of((*sequence->items)[i]));
  }
  return result;
}

}  // namespace deuteron::frontend
