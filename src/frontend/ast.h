// The syntax tree of Python source.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ir/ir.h"

namespace deuteron::frontend {

/// Each comment gives the node's `text` in quotes, then its children; `?` marks one that may be
/// `Absent`.
enum class Syntax {
  Absent,

  Name,      // "name"
  Number,    // See `Node::number`.
  Text,      // "decoded text"
  Constant,  // "True", "False", "None" or "..."
  Literal,   // "what it is": bytes, an imaginary number, or an integer beyond 64 bits.
  FString,   // Text or Field...
  Field,     // "!conversion:format" as written, value, the format as an FString?
  Tuple,     // items...
  List,
  Set,
  Dict,           // Pair or DoubleStarred...
  Pair,           // key, value
  Starred,        // value
  DoubleStarred,  // value
  Keyword,        // "name", value
  Unary,          // "operator", operand
  Binary,         // "operator", left, right
  Logical,        // "and" or "or", left, right
  Compare,        // left, Comparison...
  Comparison,     // "operator", right
  Conditional,    // condition, if true, if false
  Named,          // target, value
  Lambda,         // Parameters, body
  Parameters,     // Parameter...
  Parameter,      // "name", "*name", "**name", "*" or "/"; annotation?, default?
  Call,           // callee, arguments...
  Attribute,      // "name", object
  Subscript,      // object, index
  Slice,          // begin?, end?, step?
  Comprehension,  // "list", "set", "dict" or "generator"; element, Clause...
  Clause,         // "" or "async"; target, iterable, conditions...
  Await,          // value
  Yield,          // "" or "from", value?

  Block,       // statements...
  Expression,  // value
  Assign,      // targets..., value
  Update,      // "operator", target, value
  Annotate,    // target, annotation, value?
  If,          // condition, Block, Block
  For,         // target, iterable, Block, Block
  While,       // condition, Block, Block
  Def,         // "name", Parameters, Block, annotation?, decorators...
  Return,      // value?
  Assert,      // condition, message?
  Raise,       // exception?, cause?
  Delete,      // target, which is a Tuple if there are several
  Pass,
  Break,
  Continue,

  // The text of each statement below starts with its keyword, by which it can be refused.
  With,        // "with", Block, WithItem...
  WithItem,    // manager, target?
  Try,         // "try" or "try*"; Block, else Block, finally Block, Handler...
  Handler,     // type?, Name?, Block
  Import,      // "import", Alias...
  ImportFrom,  // "from", Name of the module with its dots, Alias...
  Alias,       // "dotted name" or "*", Name?
  Global,      // "global", Name...
  Nonlocal,    // "nonlocal", Name...
  Class,       // "class", Name, Tuple of arguments, Block, decorators...
  TypeAlias,   // "type", Name, value
  Async,       // "async", Def, For or With
  Match,       // "match", subject, Case...
  Case,  // pattern, guard?, Block. A pattern has the tree of the expression that it looks like.
  As,    // pattern, Name
};

struct Node {
  Syntax kind = Syntax::Absent;
  std::string text;
  std::vector<Node> children;
  ir::Number number = int64_t{0};
  Loc loc;
  std::string_view spelling;  // A piece of `loc.source`.

  const Node& operator[](size_t i) const { return children.at(i); }
  bool is_absent() const { return kind == Syntax::Absent; }
};

}  // namespace deuteron::frontend
