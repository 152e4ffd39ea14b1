// The tile IR: SSA values, ops with structured regions, and the kernel that owns them.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "ir/dtype.h"
#include "ir/layout.h"
#include "ir/op_kind.h"
#include "support/error.h"

namespace deuteron::ir {

struct Op;
struct Value;

/// A dimension of tiles, `block` lanes long.
///
/// Masks belong to axes. Inside a loop over an axis, its valid lanes are the first
/// `stop - position` of the innermost such loop (see `Range`). Elsewhere all are valid, or the
/// first `length`. An axis that no loop runs over is a *slice*. Masked lanes load 0, store nothing
/// and stay out of reductions and dots; pointwise ops compute them like any other.
struct Axis {
  std::string name;
  int64_t block = 0;  // 0 until a schedule picks it.
  int tunable = -1;   // Its place in `Config::block_sizes`, if it has one.
  int64_t min_block = 1;
  int64_t max_block = 0;    // 0 if there is no limit.
  int64_t size_hint = 0;    // The extent, or a guess at it, of the longest loop over it.
  bool observable = false;  // The program reads the block size, so it must be a power of two.
  /// When not empty, `block` is the product of these axes' blocks: the result of a reshape.
  std::vector<Axis*> factors;
  /// Of a slice whose size is known only at run time: a parameter of the index dtype, from 1 to
  /// `block`. If that is `kUnbounded`, the schedule must turn the slice into loops.
  Value* length = nullptr;

  static constexpr int64_t kUnbounded = int64_t{1} << 30;
};

/// A scalar (no axes) or a tile. Dimensions are told apart by position: an axis may repeat.
/// Dimensions of constant size 1 (`None`, `keepdim`) are the front end's affair and never appear.
struct Type {
  DType dtype = DType::F32;
  std::vector<Axis*> axes;
  std::optional<Layout> layout;  // Set only by the CUDA back end.

  int rank() const { return static_cast<int>(axes.size()); }
  bool is_scalar() const { return axes.empty(); }
  Type with(DType other) const { return {other, axes, layout}; }
  bool operator==(const Type&) const = default;
};

/// Bools and integers are held as int64 (see `wrap_to`), floats as double (see `round_to`).
using Number = std::variant<int64_t, double>;

/// An op's result, a region's argument, a scalar parameter, or a scalar constant. Constants stand
/// in no region and are unique within a kernel, so equal constants are equal pointers.
struct Value {
  Type type;
  std::string name;     // The user's name for it, if any; not unique.
  Op* def = nullptr;    // The op that has it as a result,
  Op* owner = nullptr;  // or the op whose region has it as an argument.
  std::optional<Number> constant;
  int64_t multiple_of = 1;  // Of an integer parameter; the launch plan guards it.
  int64_t hint = 0;         // A likely value of an integer parameter, for the cost model alone.

  DType dtype() const { return type.dtype; }
  bool is_scalar() const { return type.is_scalar(); }
  bool is(OpKind kind) const;
  std::optional<int64_t> as_int() const;
  std::optional<double> as_float() const;
};

/// A tensor parameter. Sizes and strides (in elements) are integer constants or scalar parameters.
struct Tensor {
  std::string name;
  DType dtype = DType::F32;
  std::vector<Value*> sizes;
  std::vector<Value*> strides;
  int alignment_bytes = 1;  // Of its first element, at most 16; the launch plan guards it.
  int storage = 0;  // A write to a tensor can show only through tensors with the same number.

  /// It has one dimension and starts at address 0, so an index is a pointer divided by the size of
  /// an element. Its bounds cannot be checked.
  bool is_address_space = false;

  int rank() const { return static_cast<int>(sizes.size()); }
};

using Ints = std::vector<int64_t>;
using Attribute = std::variant<int64_t, double, std::string, Ints, std::vector<Axis*>, Tensor*>;
using Attributes = std::map<std::string, Attribute, std::less<>>;

struct Region {
  std::vector<Value*> args;
  std::vector<Op*> ops;
  std::vector<Value*> yields;
};

/// ir/views.h names the operands and attributes of the ops that have many.
struct Op {
  OpKind kind = OpKind::Cast;
  std::vector<Value*> operands;
  std::vector<Value*> results;
  std::vector<Region> regions;
  Attributes attrs;
  Loc loc;

  Value* result() const { return results.at(0); }
  bool has(std::string_view name) const { return attrs.contains(name); }

  template <typename T = int64_t>
  const T& get(std::string_view name) const {
    const auto found = attrs.find(name);
    const T* value = found == attrs.end() ? nullptr : std::get_if<T>(&found->second);
    if (value == nullptr) internal_error(fmt("{} lacks its attribute '{}'", kind, name));
    return *value;
  }
};

/// One launch: parameters, and a `Parallel` op whose bounds are constants or parameters.
/// It owns all that it points to; what a pass unlinks lives on until the kernel dies.
class Kernel {
 public:
  std::string name;
  Loc loc;
  DType index_dtype = DType::I32;  // Of loop bounds and positions: i32 or i64.
  bool fast_math = false;
  std::vector<Axis*> axes;
  std::vector<Tensor*> tensors;
  std::vector<Value*> scalars;  // Bool, integer, f32 or f64.
  Op* root = nullptr;

  Kernel() = default;
  Kernel(Kernel&&) = default;
  Kernel& operator=(Kernel&&) = default;
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;
  ~Kernel() = default;

  Kernel clone() const;

  Region& body() const { return root->regions[0]; }

  Axis* add_axis(Axis axis);
  Tensor* add_tensor(Tensor tensor);
  Value* add_scalar(std::string name, DType dtype);

  /// `number` converted to `dtype`.
  Value* constant(DType dtype, Number number) const;
  Value* index(int64_t value) const { return constant(index_dtype, value); }

  /// An op that is in no region yet. `Builder` is the usual way to make one.
  Op* new_op(OpKind kind, std::vector<Value*> operands, Attributes attrs = {}, Loc loc = {});
  Value* add_result(Op* op, Type type, std::string name = "");
  Value* add_arg(Op* op, int region, Type type, std::string name = "");

 private:
  std::deque<Axis> axis_pool_;
  std::deque<Tensor> tensor_pool_;
  std::deque<Value> value_pool_;
  std::deque<Op> op_pool_;
  mutable std::map<std::pair<DType, int64_t>, Value> constants_;
};

/// What a launch passes: an address for each of `Kernel::tensors`, and a number for each of
/// `Kernel::scalars`.
struct Arguments {
  std::vector<void*> tensors;
  std::vector<Number> scalars;
};

}  // namespace deuteron::ir
