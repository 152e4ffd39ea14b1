// Source locations and the two kinds of error: the user's, and ours.
#pragma once

#include <exception>
#include <memory>
#include <string>
#include <string_view>

#include "support/text.h"

namespace deuteron {

/// A piece of a source file; `text` starts at line `first_line`.
struct Source {
  std::string path;
  std::string text;
  int first_line = 1;
};

/// Lines and columns count from 1; `end_column` is one past the end. Without a source it is
/// nowhere.
struct Loc {
  std::shared_ptr<const Source> source;
  int line = 0;
  int column = 0;
  int end_column = 0;

  /// The line's text, without its line ending.
  std::string_view line_text() const;
};

/// Printed in kebab case, as in `error[dot-shape]`. Every code has a test that provokes it.
enum class Code {
  Syntax,
  Name,
  Unsupported,
  Argument,
  Type,
  Shape,
  DotShape,
  Index,
  Loop,
  Assertion,
  HostCode,
  Gradient,
  Config,
  Device,
  Toolchain,
  Launch,
  OutOfBounds,
  Race,
  Limit,
  Deadlock,
  InvalidIr,
  Internal,
};

std::string to_text(Code code);

/// Every error that the library throws; `deuteron.Error` in Python.
///
///   throw Error(Code::DotShape, loc, "inner dimensions differ")
///       .note(lhs_loc, fmt("columns here span {}", name))
///       .help("index both inner dimensions with the same tile");
class Error : public std::exception {
 public:
  Error(Code code, Loc loc, std::string_view message);
  Error(Code code, std::string_view message) : Error(code, Loc{}, message) {}

  Error note(const Loc& loc, std::string_view message) &&;
  Error help(std::string_view message) &&;

  /// The same error at `loc`, if it has no place of its own.
  Error or_at(const Loc& loc) const;

  Code code() const { return code_; }
  const Loc& loc() const { return loc_; }
  const char* what() const noexcept override { return text_.c_str(); }

 private:
  Code code_;
  Loc loc_;
  std::string text_;
};

/// Reports a broken invariant of the compiler.
[[noreturn]] void internal_error(std::string_view what);

inline void expect(bool invariant, std::string_view what) {
  if (!invariant) internal_error(what);
}

}  // namespace deuteron
