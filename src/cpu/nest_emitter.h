// Prints vectorised loop nests.
#pragma once

#include <optional>
#include <string>
#include <unordered_map>

#include "cpu/program.h"
#include "ir/ir.h"
#include "support/code_writer.h"

namespace deuteron::cpu {

/// How many lanes of an axis are valid.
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
  std::unordered_map<const ir::Axis*, Extent> extents;

  bool has(const ir::Value* value) const { return value->constant || values.contains(value); }
  std::string text(const ir::Value* value) const;
  Extent extent(const ir::Axis* axis) const;
};

/// The valid lanes of `value` go to `pointer`, with these strides in elements.
void emit_fill(Scope& scope, const ir::Value* value, const std::string& pointer,
               const ir::Ints& strides);

/// The same into a dot's panels, as `Dot` of the prelude reads them. `strides` apply within a
/// panel; the last dimension moves on by `panel_stride` after every `panel_columns`.
void emit_pack(Scope& scope, const ir::Value* value, const std::string& pointer,
               const ir::Ints& strides, int64_t panel_columns, int64_t panel_stride);

/// Whether the memory that a tile comes from runs along its last dimension but one.
bool is_column_major(const Scope& scope, const ir::Value* value);

/// Defines a variable for a lanewise op's scalar result, and gives its name.
std::string emit_scalar(Scope& scope, const ir::Value* value);

void emit_store(Scope& scope, ir::Op* store);

/// `result` is a variable or a pointer. The operand also goes to `operand_pointer`, if there is
/// one.
void emit_reduce(Scope& scope, const ir::Op* reduce, const std::string& result,
                 const std::string& operand_pointer);

}  // namespace deuteron::cpu
