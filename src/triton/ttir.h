// Triton's IR, as far as its text says: typed SSA values, and ops with regions.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "ir/ir.h"

namespace deuteron::triton {

using ir::DType;
using ir::Ints;
using ir::OpKind;

/// Integers have no sign in TTIR and count as signed here. Only a descriptor's may be unsigned.
struct Type {
  enum class Kind { Number, Pointer, Descriptor };

  Kind kind = Kind::Number;
  DType dtype = DType::F32;  // Of the number, or of what is pointed to.
  Ints shape;                // Empty for a scalar.
  Ints block;                // The shape that a descriptor loads.

  bool is_number() const { return kind == Kind::Number; }
  int rank() const { return static_cast<int>(shape.size()); }
  Type with(DType other) const { return {Kind::Number, other, shape}; }
  Type shaped(Ints other) const { return {kind, dtype, std::move(other)}; }
  bool operator==(const Type&) const = default;
};

/// As TTIR spells it.
std::string to_text(const Type& type);

/// Ops of one form have the same typing rule and the same relation between their dimensions.
enum class Form {
  // Lane by lane, with no effect.
  Constant,
  Poison,
  Range,
  FloatArithmetic,
  SignedArithmetic,
  UnsignedArithmetic,
  Clamp,
  MultiplyHigh,
  CompareInts,
  CompareFloats,
  Select,
  Convert,
  Bitcast,
  Extern,
  AddPointer,
  PointerToInt,
  IntToPointer,
  Splat,
  Broadcast,
  ExpandDims,
  Transpose,

  Unsplat,
  Reshape,
  Join,
  Split,
  Concatenate,
  Gather,
  Histogram,
  Reduce,
  Scan,
  Dot,
  Assembly,

  Load,
  Store,
  Atomic,
  CompareAndSwap,
  MakeDescriptor,
  DescriptorLoad,
  DescriptorStore,  // And `tt.descriptor_reduce`.

  ProgramId,
  ProgramCount,
  Print,
  Assert,
  Hint,

  For,
  While,
  If,
  Call,
  // The ends of blocks.
  Yield,
  Branch,
  Return,
};

constexpr bool is_lanewise(Form form) { return form <= Form::Transpose; }
constexpr bool is_terminator(Form form) { return form >= Form::Yield; }

struct OpInfo {
  std::string_view name;
  Form form = Form::Hint;
  OpKind kind = OpKind::Cast;  // Of arithmetic.
};

/// Null for an op that cannot be imported.
const OpInfo* find_op(std::string_view name);

/// A place in `Function::values`.
using Id = int;
using Ids = std::vector<Id>;

struct Value {
  Type type;
  std::string name;
};

struct Op;

/// The yields of the first region of a `while` are its condition and then its values.
struct Block {
  Ids args;
  std::vector<Op> ops;
  Ids yields;
};

struct Successor {
  int block = 0;
  Ids operands;
};

/// A `for` has the operands (begin, end, step, initial values...), and its region the arguments
/// (index, carried values...). An `if` always has two regions.
struct Op {
  const OpInfo* info = nullptr;
  Ids operands;
  Ids results;
  std::vector<std::string> words;  // Keywords and strings that have no key, in order.
  std::map<std::string, std::string, std::less<>> attributes;
  ir::Number constant;
  Ints numbers;  // The axis, the order of a transpose, the start of a range, or the pack.
  std::vector<Block> regions;
  std::vector<Successor> successors;
  Loc loc;

  Form form() const { return info->form; }
  std::string_view name() const { return info->name; }
  /// Empty if it has none.
  std::string_view attribute(std::string_view key) const;
};

/// Each block ends in a branch or a return, and has no yields, until the function is flattened.
struct Function {
  std::string name;
  bool is_public = true;
  std::vector<Value> values;
  std::vector<Block> blocks;
  std::vector<Type> results;
  Loc loc;

  const Type& type(Id id) const { return values[id].type; }
  const Block& body() const { return blocks[0]; }
  Id add_value(Type type, std::string name = "");
};

struct Module {
  std::vector<Function> functions;

  /// The first public function.
  const Function& entry() const;
  const Function* find(std::string_view name) const;
};

/// Visits the ops of a block and of their regions, in program order.
void walk(const Block& block, const std::function<void(const Op&)>& visit);

/// The first op of a form in a flattened function, or null.
const Op* find_first(const Function& function, Form form);

/// The sizes other than 1.
Ints real_sizes(Ints shape);

}  // namespace deuteron::triton
