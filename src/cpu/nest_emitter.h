// Prints vectorised loop nests.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <unordered_map>

#include "cpu/program.h"
#include "ir/ir.h"
#include "support/code_writer.h"

namespace deuteron::cpu {

/// A number of lanes.
struct Extent {
  std::string text;
  std::optional<int64_t> constant;

  static Extent of(int64_t lanes) { return {to_text(lanes), lanes}; }
};

/// What the code printed so far has defined.
struct Scope {
  const Target& target;
  CodeWriter out;
  /// A scalar's variable, or the pointer to a tile's row-major buffer. A nest computes the tiles
  /// that are not here.
  std::unordered_map<const ir::Value*, std::string> values;
  std::unordered_map<const ir::Tensor*, std::string> tensors;
  std::unordered_map<const ir::Axis*, Extent> extents;  // Of the axes that have masked lanes.
  std::set<const ir::Axis*> whole_axes;                 // Their masked lanes are computed too.
  int64_t scratch_bytes = 0;

  bool has(const ir::Value* value) const { return value->constant || values.contains(value); }
  std::string text(const ir::Value* value) const;
  Extent valid_lanes(const ir::Axis* axis) const;
  /// The lanes that loop nests compute.
  Extent extent(const ir::Axis* axis) const;

  /// Defines a pointer to a new piece of the thread's scratch memory.
  std::string new_buffer(std::string_view hint, ir::DType dtype, int64_t lanes);
};

/// The valid lanes of `value` go to a row-major buffer.
void emit_fill(Scope& scope, const ir::Value* value, const std::string& pointer);

/// The same into panels of a dot's right operand, each `panel_columns` wide and row-major.
void emit_pack(Scope& scope, const ir::Value* value, const std::string& pointer,
               int64_t panel_columns);

/// Defines a variable for a lanewise op's scalar result, and gives its name.
std::string emit_scalar(Scope& scope, const ir::Value* value);

void emit_store(Scope& scope, ir::Op* store);

/// The old values go to `result`, a variable or a pointer, unless it is empty.
void emit_atomic(Scope& scope, ir::Op* atomic, const std::string& result);

/// `result` is a variable or a pointer. The operand also goes to `operand_pointer`, if there is
/// one.
void emit_reduce(Scope& scope, const ir::Op* reduce, const std::string& result,
                 const std::string& operand_pointer);

}  // namespace deuteron::cpu
