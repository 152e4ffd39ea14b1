// The methods of strings. They know the letters and spaces of ASCII alone.
#include <algorithm>
#include <cctype>

#include "frontend/builtins_python.h"
#include "frontend/containers.h"
#include "frontend/strings.h"

namespace deuteron::frontend {
namespace {

using Text = std::string;

constexpr const char* kSpaces = " \t\n\r\f\v";

/// The parts between separators. Without a separator, the words.
std::vector<Text> split(Context& context, const Text& text, const Value& separator, int64_t most) {
  const bool by_spaces = separator.is<None>();
  const Text mark = by_spaces ? " " : static_text(context, separator);
  if (mark.empty()) {
    throw context.error(Code::Argument, "the text to look for is empty")
        .help("give a character or more");
  }
  std::vector<Text> parts;
  size_t at = by_spaces ? text.find_first_not_of(kSpaces) : 0;
  while (at != Text::npos) {
    const size_t end = std::ssize(parts) == most ? Text::npos
                       : by_spaces               ? text.find_first_of(kSpaces, at)
                                                 : text.find(mark, at);
    parts.push_back(text.substr(at, end - at));
    if (end == Text::npos) break;
    at = by_spaces ? text.find_first_not_of(kSpaces, end) : end + mark.size();
  }
  return parts;
}

Text joined(const Context& context, const std::vector<Text>& parts, const Text& separator) {
  check_length(context, std::ssize(parts), 1 + std::ssize(separator) / 64);
  return join(parts, separator);
}

Text stripped(Text text, const Text& characters, bool left, bool right) {
  if (right) text.erase(text.find_last_not_of(characters) + 1);
  if (left) text.erase(0, text.find_first_not_of(characters));
  return text;
}

void require_ascii(const Context& context, const Text& text) {
  if (std::all_of(text.begin(), text.end(), [](unsigned char c) { return c < 0x80; })) return;
  throw context.error(Code::Unsupported, "this method takes only ASCII strings in a kernel")
      .help("prepare the string before the call");
}

}  // namespace

void add_string_methods(BuiltinTable& table) {
  using Method = std::function<Value(Context&, const Text& self, const Values& arguments)>;
  const auto add = [&](const Text& name, const Text& signature, const Method& method) {
    table.add("str." + name, [=](Call& call) {
      const Values a = call.bind(signature);
      return method(call.context, static_text(call.context, a[0]), a);
    });
  };
  for (const bool upper : {false, true}) {
    add(upper ? "upper" : "lower", "self", [=](Context& context, Text self, const Values&) {
      require_ascii(context, self);
      for (char& c : self) c = static_cast<char>(upper ? std::toupper(c) : std::tolower(c));
      return self;
    });
  }
  for (const Text name : {"strip", "lstrip", "rstrip"}) {
    add(name, "self chars?", [=](Context& context, const Text& self, const Values& a) {
      const Text characters = a[1].is<None>() ? kSpaces : static_text(context, a[1]);
      require_ascii(context, characters);
      return stripped(self, characters, name != "rstrip", name != "lstrip");
    });
  }
  for (const bool front : {false, true}) {
    const auto has = [=](const Text& self, const Text& part) {
      return front ? self.starts_with(part) : self.ends_with(part);
    };
    add(front ? "startswith" : "endswith", "self part",
        [=](Context& context, const Text& self, const Values& a) {
          const Values parts = context.one_or_more(a[1]);
          return boolean(std::any_of(parts.begin(), parts.end(), [&](const Value& part) {
            return has(self, static_text(context, part));
          }));
        });
    add(front ? "removeprefix" : "removesuffix", "self part",
        [=](Context& context, const Text& self, const Values& a) {
          const Text part = static_text(context, a[1]);
          return has(self, part) ? self.substr(front ? part.size() : 0, self.size() - part.size())
                                 : self;
        });
  }
  add("split", "self sep? maxsplit?", [](Context& context, const Text& self, const Values& a) {
    const std::vector<Text> parts =
        split(context, self, a[1], a[2].is<None>() ? -1 : context.static_int(a[2], "maxsplit"));
    return make_sequence({parts.begin(), parts.end()}, Sequence::Kind::List, context.host.region);
  });
  add("replace", "self old new", [](Context& context, const Text& self, const Values& a) {
    return joined(context, split(context, self, static_text(context, a[1]), -1),
                  static_text(context, a[2]));
  });
  add("count", "self sub", [](Context& context, const Text& self, const Values& a) {
    return integer(std::ssize(split(context, self, static_text(context, a[1]), -1)) - 1);
  });
  add("find", "self sub", [](Context& context, const Text& self, const Values& a) {
    const size_t at = self.find(static_text(context, a[1]));
    return integer(at == Text::npos ? -1 : std::ssize(items_of(context, self.substr(0, at))));
  });
  add("isdigit", "self", [](Context& context, const Text& self, const Values&) {
    require_ascii(context, self);
    return boolean(!self.empty() && self.find_first_not_of("0123456789") == Text::npos);
  });
  add("join", "self iterable", [](Context& context, const Text& self, const Values& a) {
    std::vector<Text> parts;
    for (const Value& item : items_of(context, a[1])) parts.push_back(static_text(context, item));
    return joined(context, parts, self);
  });
  table.add("str.format", [](Call& call) {
    return brace_format(call.context, static_text(call.context, call.arguments[0]),
                        {call.arguments.begin() + 1, call.arguments.end()}, call.keywords);
  });
}

}  // namespace deuteron::frontend
