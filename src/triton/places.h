// What the `loc(...)` of an op says of the Python that it came from.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "triton/parser.h"

namespace deuteron::triton {

class Places {
 public:
  /// Aliases are used before they are defined, so this collects them from all of `text`.
  Places(const Source& text, const Sources& origins);

  /// The innermost place within the origins that the contents of a `loc(...)` name.
  std::optional<Loc> find(std::string_view location, int depth = 0);

 private:
  std::optional<Loc> in_file(std::string_view path, std::string_view numbers) const;

  const Sources& origins_;
  std::map<std::string_view, std::string_view> aliases_;
  std::map<std::string_view, std::optional<Loc>> found_;
};

}  // namespace deuteron::triton
