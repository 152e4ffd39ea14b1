// The words, numbers, strings and types of TTIR's text.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "triton/ttir.h"

namespace deuteron::triton {

/// Each method skips blanks and comments first. None recurses without a limit.
class Scanner {
 public:
  explicit Scanner(std::shared_ptr<const Source> source);

  /// Of what comes next.
  Loc loc();
  [[noreturn]] void fail(std::string_view wanted);

  /// 0 at the end of the text.
  char peek();
  bool at_end();
  /// Whether what comes next is the first thing on its line.
  bool starts_line();

  /// A word must not go on after `text`.
  bool sees(std::string_view text);
  bool accept(std::string_view text);
  void expect(std::string_view text);

  /// Letters, digits and `_$.`; after `sigil`, if that is not 0, also `-`.
  std::string word(std::string_view what, char sigil = 0);
  std::string string();
  /// `@name` or `@"name"`.
  std::string symbol();
  int64_t integer();
  /// The characters of a number, for `to_number`.
  std::string number();

  /// Takes a bracket with all that it holds, and gives that text.
  std::string_view bracketed();

  /// Also the forms without their prefix: `<f32>` for a pointer, `<8x8xf32>` for a descriptor.
  Type type();

 private:
  void skip_blanks();
  void advance();
  Ints sizes();
  DType dtype();
  Type pointee_or_block();

  std::shared_ptr<const Source> source_;
  std::string_view text_;
  size_t at_ = 0;
  size_t line_start_ = 0;
  int line_ = 1;
  int previous_line_ = 0;  // Of the last character that was taken.
};

/// A literal as a value of `dtype`; nothing if it is none.
std::optional<ir::Number> to_number(std::string_view literal, DType dtype);

}  // namespace deuteron::triton
