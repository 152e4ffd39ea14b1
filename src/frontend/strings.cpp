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
    if (sequence.kind == Kind::Dict) message.pieces.emplace_back(repr((*sequence.keys)[i]) + ": ");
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
  } else if (value.is<Sequence>() && value.get<Sequence>().kind != Kind::Instance) {
    append_sequence(message, value.get<Sequence>());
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

std::string repr(const Value& value) {
  Message message;
  append_repr(message, value);
  const Value text = simplest_form(message);
  return text.is<std::string>() ? text.get<std::string>() : describe(value);
}

std::string static_text(Context& context, const Value& value) {
  if (const auto* text = value.as<std::string>()) return *text;
  if (!value.is<Message>()) context.wrong_type("this argument", "a string", value);
  Message message = value.get<Message>();
  for (auto& piece : message.pieces) {
    auto* field = std::get_if<plan::Field>(&piece);
    if (field != nullptr) field->value = context.try_constant(field->value).value_or(field->value);
  }
  const Value text = simplest_form(message);
  if (!text.is<std::string>()) context.wrong_type("this string", "a constant", value);
  return text.get<std::string>();
}

Value brace_format(Context& context, const std::string& format, const Values& arguments,
                   const Keywords& keywords) {
  const auto misfit = [&] {
    return context.error(Code::Argument, "this format does not fit its values")
        .help("write an f-string");
  };
  Message message;
  size_t next = 0;
  for (size_t at = 0; at < format.size();) {
    const size_t brace = std::min(format.find_first_of("{}", at), format.size());
    append_text(message, format.substr(at, brace - at));
    if (brace == format.size()) break;
    if (format[brace + 1] == format[brace]) {
      append_text(message, format.substr(brace, 1));
      at = brace + 2;
      continue;
    }
    const size_t end = format.find('}', brace + 1);
    if (format[brace] == '}' || end == std::string::npos) throw misfit();
    const size_t name_end = format.find_first_of("!:}", brace);
    std::string name = format.substr(brace + 1, name_end - brace - 1);
    if (name.empty()) name = to_text(next++);
    const Value* value = nullptr;
    for (size_t i = 0; i < arguments.size(); ++i)
      value = name == to_text(i) ? &arguments[i] : value;
    for (const auto& keyword : keywords) value = name == keyword.first ? &keyword.second : value;
    if (value == nullptr) throw misfit();
    append_field(context, message, *value, format.substr(name_end, end - name_end));
    at = end + 1;
  }
  return simplest_form(message);
}

Value percent_format(Context& context, const std::string& format, const Value& arguments) {
  const bool is_tuple = arguments.is<Sequence>() && arguments.get<Sequence>().kind <= Kind::Size;
  const Values values = is_tuple ? context.items(arguments) : Values{arguments};
  const auto misfit = [&] {
    return context.error(Code::Argument, "this format does not fit its values")
        .help("write an f-string");
  };
  Message message;
  auto next = values.begin();
  for (size_t at = 0; at < format.size();) {
    const size_t sign = std::min(format.find('%', at), format.size());
    append_text(message, format.substr(at, sign - at));
    if (sign == format.size()) break;
    const size_t type = format.find_first_not_of("0123456789.+", sign + 1);
    if (type == std::string::npos) throw misfit();
    const std::string width = format.substr(sign + 1, type - sign - 1);
    const char letter = format[type] == 'i' ? 'd' : format[type];
    at = type + 1;
    if (letter == '%') {
      append_text(message, std::string("%"));
      continue;
    }
    if (next == values.end()) throw misfit();
    const std::string padding = width.empty() ? "" : ":>" + width;
    append_field(context, message, *next++,
                 letter == 's' || letter == 'r' ? fmt("!{}{}", std::string(1, letter), padding)
                                                : ":" + width + letter);
  }
  if (next != values.end()) throw misfit();
  return simplest_form(message);
}

Value simplest_form(const Message& message) {
  for (const auto& piece : message.pieces) {
    const auto* field = std::get_if<plan::Field>(&piece);
    if (field != nullptr && !is_constant(field->value)) return message;
  }
  return plan::message_of({.message = message.pieces}, {});
}

}  // namespace deuteron::frontend
