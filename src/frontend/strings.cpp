#include "frontend/strings.h"

#include <algorithm>
#include <array>

#include "support/format_spec.h"

namespace deuteron::frontend {
namespace {

using Kind = Sequence::Kind;

void append_repr(Message& message, const Value& value) {
  const auto* text = value.as<std::string>();
  append_text(message, text != nullptr ? Value(fmt("'{}'", *text)) : value);
}

void append_sequence(Message& message, const Sequence& sequence) {
  constexpr std::array kOpening{"(", "torch.Size([", "[", "{"};
  constexpr std::array kClosing{")", "])", "]", "}"};
  const auto kind = static_cast<size_t>(sequence.kind);
  const Values& items = *sequence.items;
  message.pieces.emplace_back(kOpening.at(kind));
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) message.pieces.emplace_back(", ");
    if (sequence.kind == Kind::Dict) message.pieces.emplace_back(fmt("'{}': ", sequence.keys[i]));
    append_repr(message, items[i]);
  }
  if (sequence.kind == Kind::Tuple && items.size() == 1) message.pieces.emplace_back(",");
  message.pieces.emplace_back(kClosing.at(kind));
}

}  // namespace

void append_text(Message& message, const Value& value) {
  auto& pieces = message.pieces;
  if (const auto* text = value.as<std::string>()) {
    pieces.emplace_back(*text);
  } else if (const auto* other = value.as<Message>()) {
    pieces.insert(pieces.end(), other->pieces.begin(), other->pieces.end());
  } else if (const auto* expr = value.as<Expr>()) {
    pieces.emplace_back(*expr);
  } else if (const auto* dtype = value.as<DType>()) {
    pieces.emplace_back("torch." + torch_name(*dtype));
  } else if (const auto* device = value.as<DeviceName>()) {
    pieces.emplace_back(device->text);
  } else if (const auto* sequence = value.as<Sequence>()) {
    append_sequence(message, *sequence);
  } else {
    pieces.emplace_back(describe(value));
  }
}

void append_field(Context& context, Message& message, const Value& value, std::string_view format) {
  const size_t colon = std::min(format.find(':'), format.size());
  const std::string_view conversion = format.substr(0, colon);
  const std::string spec(format.substr(std::min(colon + 1, format.size())));
  const auto append = conversion.empty() || conversion == "!s" ? append_text : append_repr;
  if (spec.empty()) return append(message, value);

  if (const auto* number = value.as<Expr>(); number != nullptr && conversion.empty()) {
    if (number->type == DType::F64 ? format_float(0, spec) : format_int(0, spec)) {
      message.pieces.emplace_back(plan::Field{*number, spec});
      return;
    }
  } else {
    Message whole;
    append(whole, value);
    const Value text = simplest_form(whole);
    const auto padded =
        text.is<std::string>() ? format_text(text.get<std::string>(), spec) : std::nullopt;
    if (padded) return append_text(message, *padded);
  }
  throw context
      .error(Code::Unsupported,
             fmt("the format '{}' is not supported for {}", spec, describe(value)))
      .help("use a literal format that suits the value, as in {x:.3f} or {n:>8}");
}

Value simplest_form(const Message& message) {
  for (const auto& piece : message.pieces) {
    const auto* field = std::get_if<plan::Field>(&piece);
    if (field != nullptr && !is_constant(field->value)) return message;
  }
  return plan::message_of({.message = message.pieces}, {});
}

}  // namespace deuteron::frontend
