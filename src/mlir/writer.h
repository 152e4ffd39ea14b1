// The text of an MLIR function: values, types and regions.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/ir.h"

namespace deuteron::mlir {

using Text = std::string;
using Texts = std::vector<Text>;
using ir::DType;

/// Integers have no sign, and the 8-bit floats are their bits.
Text type_name(DType dtype);
/// A bool is a byte in memory.
inline DType in_memory(DType dtype) { return dtype == DType::Bool ? DType::U8 : dtype; }
/// `container` is "tensor" or "memref". A size below 0 is one that comes at run time.
Text shaped(std::string_view container, const ir::Ints& sizes, DType dtype,
            std::string_view layout = "");
Text string_literal(std::string_view text);

/// For what upstream MLIR has no words.
Error refusal(const Loc& loc, std::string_view what);

class Writer {
 public:
  const Text& text() const { return text_; }

  /// The name of a new value, after `hint`.
  Text fresh(std::string_view hint = "");

  template <typename... Args>
  void line(std::string_view pattern, const Args&... args) {
    text_.append(2 * depth_, ' ').append(fmt(pattern, args...)).append("\n");
  }

  /// An op with one result.
  template <typename... Args>
  Text value(std::string_view pattern, const Args&... args) {
    Text name = fresh();
    line("{} = {}", name, fmt(pattern, args...));
    return name;
  }

  void indented(const std::function<void()>& body);
  /// `header { body }suffix`
  void block(std::string_view header, const std::function<void()>& body,
             std::string_view suffix = "");

  /// New values for the results of an op, and the `%a, %b = ` that defines them.
  Text results(size_t count, Texts& names);

  Text constant(DType dtype, ir::Number number);
  Text index(int64_t number) { return value("arith.constant {} : index", number); }
  Text to_index(const Text& x, DType dtype);
  Text from_index(const Text& x, DType dtype);

  /// `scf.for` over indices, with nothing carried.
  void count(const Text& begin, const Text& end, const std::function<void(const Text&)>& body);

 private:
  Text text_;
  size_t depth_ = 0;
  int values_ = 0;
};

}  // namespace deuteron::mlir
