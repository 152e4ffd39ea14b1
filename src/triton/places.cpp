#include "triton/places.h"

#include <algorithm>
#include <charconv>

namespace deuteron::triton {
namespace {

constexpr int kMostDepth = 64;

/// Takes `:123` from the front of `text`; 0 if it has none.
int take_number(std::string_view& text) {
  int number = 0;
  if (!text.starts_with(':')) return 0;
  text.remove_prefix(std::from_chars(text.data() + 1, text.data() + text.size(), number).ptr -
                     text.data());
  return number;
}

/// As MLIR spells it within quotes.
std::string escaped(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  std::string spelled;
  for (const unsigned char c : text) {
    if (c == '\\') {
      spelled += "\\\\";
    } else if (c < ' ' || c > '~' || c == '"') {
      spelled += {'\\', kDigits[c / 16], kDigits[c % 16]};
    } else {
      spelled += static_cast<char>(c);
    }
  }
  return spelled;
}

}  // namespace

Places::Places(const Source& text, const Sources& origins) : origins_(origins) {
  for (std::string_view rest = text.text; !origins.empty() && !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    const size_t equals = line.find(" = ");
    if (line.starts_with('#') && equals != std::string_view::npos)
      aliases_[line.substr(0, equals)] = line.substr(equals);
  }
}

std::optional<Loc> Places::in_file(std::string_view path, std::string_view numbers) const {
  const int line = take_number(numbers);
  for (const auto& origin : origins_) {
    if (line <= 0 || escaped(origin->path) != path) continue;
    // Columns count within the function as Triton dedents it, so the whole line is marked.
    Loc loc{origin, line};
    const std::string_view code = loc.line_text();
    loc.column = static_cast<int>(std::min(code.find_first_not_of(" \t"), code.size())) + 1;
    loc.end_column = static_cast<int>(code.size()) + 1;
    return loc;
  }
  return std::nullopt;
}

std::optional<Loc> Places::find(std::string_view location, int depth) {
  while (!origins_.empty() && depth < kMostDepth) {
    location.remove_prefix(std::min(location.find_first_of("#\""), location.size()));
    if (location.empty()) break;
    const bool is_alias = location[0] == '#';
    const size_t end =
        std::min(location.find_first_of(is_alias ? " ,)]" : "\"", 1), location.size());
    const std::string_view name = location.substr(0, end);
    location.remove_prefix(std::min(end + 1, location.size()));
    if (!is_alias) {
      if (auto loc = in_file(name.substr(1), location)) return loc;
    } else {
      if (found_.try_emplace(name).second) found_[name] = find(aliases_[name], depth + 1);
      if (found_[name]) return found_[name];
    }
  }
  return std::nullopt;
}

}  // namespace deuteron::triton
