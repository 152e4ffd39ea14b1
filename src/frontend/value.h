// What an expression of a kernel stands for while the kernel is compiled.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "frontend/ast.h"
#include "frontend/frontend.h"
#include "frontend/scalars.h"
#include "ir/views.h"

namespace deuteron::frontend {

struct Frame;
struct Value;
using Values = std::vector<Value>;
using Keywords = std::vector<std::pair<std::string, Value>>;

struct None {};
struct Ellipsis {};
struct DeviceName {
  std::string text;
};

/// A variable that cannot be read. `reason` continues a sentence that starts with its name.
struct Unbound {
  std::string reason;
  std::string help;
  Code code = Code::Name;
};

/// An f-string that has run-time scalars in it.
struct Message {
  std::vector<std::variant<std::string, plan::Field>> pieces;
};

/// `torch.finfo(dtype)` or `torch.iinfo(dtype)`.
struct Limits {
  DType dtype;
};

/// A strided view of an input or an allocation.
struct HostTensor {
  /// Whether gradients pass through it. `Mixed` if that depends on the path taken.
  enum class Tracking { Tracked, Detached, Mixed };

  plan::TensorSlot base = -1;
  DType dtype = DType::F32;
  std::vector<Expr> sizes;
  std::vector<Expr> strides;
  Expr offset;
  std::string name;
  Tracking tracking = Tracking::Tracked;

  int rank() const { return static_cast<int>(sizes.size()); }
};

bool same_view(const HostTensor& a, const HostTensor& b);

/// The dimensions of a device tensor. Sizes 1 and 0 never reach the IR: null stands for the one and
/// `empty_axis()` for the other.
using Shape = std::vector<ir::Axis*>;

ir::Axis* empty_axis();
inline bool is_real(const ir::Axis* axis) { return axis != nullptr && axis != empty_axis(); }

/// Whether an axis is a constant size. Those that loops run over always have a size hint.
inline bool is_slice(const ir::Axis* axis) { return axis->size_hint == 0 && axis->factors.empty(); }

/// "[rows, 1, 64]".
std::string describe(const Shape& shape);

/// A device tensor: an IR value, with transposes and broadcasts still to be applied.
struct Tensor {
  ir::Value* value = nullptr;
  Shape shape;
  std::vector<int> dims;  // For each of `shape`, the dimension of `value` along it, or -1.
  bool weak = false;      // A Python scalar, which takes on the dtype of the tensors that it meets.

  DType dtype() const { return value->dtype(); }
  int rank() const { return static_cast<int>(shape.size()); }
};

/// The tensors that `pointers` holds the addresses of, each laid out like `example`.
struct StackTensor {
  HostTensor example;
  Tensor pointers;
};

struct Tile {
  ir::Range range;
  ir::Value* offset = nullptr;  // The `k` of `tile + k`, if any.
};

/// An instance is an object of a Python class that the kernel has made. Lists, dicts and instances
/// are mutable, so copies of a sequence share its items.
struct Sequence {
  enum class Kind { Tuple, Size, List, Dict, Instance };

  Kind kind = Kind::Tuple;
  std::shared_ptr<Values> items;
  /// Of a dict: its keys, which are constants. Of a named tuple or an instance: its fields' names.
  std::shared_ptr<Values> keys;
  int region = -1;               // The `Host::region` in which a mutable one was made.
  const Object* type = nullptr;  // The class of a named tuple or an instance, if it is known.
  bool is_set = false;           // A tuple of distinct items, which compares as a set does.
  bool is_iterator = false;      // A list of the items that are left, which loops take from it.
};

struct Slice {
  Values bounds;  // Begin, end and step.
};

/// What `range`, `dl.tile`, `dl.grid` and `dl.jagged_tile` give.
struct Iteration {
  enum class Kind { Range, Tile, Grid, Jagged };

  Kind kind = Kind::Range;
  bool yields_tuples = false;
  Values begins;
  Values ends;   // The lengths, for a jagged loop.
  Values steps;  // Block sizes, for tiles.
};

/// A function that the front end implements, or a method together with its object.
struct Builtin {
  std::string name;
  Values self;
};

/// A function to be inlined.
struct Function {
  const Node* definition = nullptr;  // A Def or a Lambda.
  const Object* origin = nullptr;    // Where the names that it does not bind resolve,
  const Frame* parent = nullptr;     // after this frame, if it was defined in a kernel.
  Values defaults;                   // If so, one for each parameter.
};

/// An object that only the environment understands.
struct Foreign {
  const Object* object = nullptr;
};

template <typename T, typename Variant>
inline constexpr bool kIsAlternative = false;
template <typename T, typename... All>
inline constexpr bool kIsAlternative<T, std::variant<All...>> = (std::is_same_v<T, All> || ...);

template <typename T, typename Variant>
concept AlternativeOf = kIsAlternative<T, Variant>;

/// An `Expr` is a host scalar: a bool, an int or a float.
struct Value {
  using Held = std::variant<None, Ellipsis, Unbound, Expr, std::string, Message, DType, DeviceName,
                            Limits, HostTensor, Tensor, Tile, Sequence, Slice, Iteration, Builtin,
                            Function, Foreign, StackTensor>;

  Held held;

  Value() = default;
  template <AlternativeOf<Held> T>
  Value(T value) : held(std::move(value)) {}

  // Defined once, since so wide a variant is slow to compile.
  Value(const Value& other);
  Value(Value&& other) noexcept;
  Value& operator=(const Value& other);
  Value& operator=(Value&& other) noexcept;
  ~Value();

  template <typename T>
  bool is() const {
    return std::holds_alternative<T>(held);
  }
  template <typename T>
  const T* as() const {
    return std::get_if<T>(&held);
  }
  template <typename T>
  const T& get() const {
    return std::get<T>(held);
  }

  /// Whether it is a Python number, on the host or on the device.
  bool is_scalar() const { return is<Expr>() || (is<Tensor>() && get<Tensor>().weak); }
  bool is_numeric() const { return is<Expr>() || is<Tensor>(); }
};

Value make_sequence(Values items, Sequence::Kind kind = Sequence::Kind::Tuple, int region = -1);
Value make_iterator(Values items, int region);
Value make_dict(Values keys, Values items, int region = -1);
Value make_dict(const Keywords& entries, int region = -1);

/// A named tuple.
Value make_record(const Keywords& fields, const Object* type = nullptr);

/// Whether two sequences have the same keys, or none, in the same order.
bool same_keys(const Sequence& a, const Sequence& b);

/// Whether two sequences are of one Python class, or of none that is known.
bool same_class(const Sequence& a, const Sequence& b);

/// Whether two values are sure to be interchangeable.
bool same(const Value& a, const Value& b);

/// The kind of a value, for errors: "a float32 device tensor of shape [i, j]".
std::string describe(const Value& value);

/// "float32".
std::string torch_name(DType dtype);

/// PyTorch's `promote_types`. Where it refuses 8-bit floats, the narrowest float that holds both.
DType promote(DType a, DType b);

/// Whether `value` is a constant int, and `dtype` an integer type that cannot hold it.
bool would_wrap(const Value& value, DType dtype);

/// 0 for bool, 1 for integers, 2 for floats.
inline int category(DType dtype) { return dtype == DType::Bool ? 0 : ir::is_int(dtype) ? 1 : 2; }

}  // namespace deuteron::frontend
