#include "ir/verifier.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "ir/printer.h"
#include "ir/rewrite.h"
#include "ir/views.h"
#include "support/math.h"

namespace deuteron::ir {
namespace {

using Axes = std::vector<Axis*>;

bool needs_floats(OpKind kind) {
  return (kind >= OpKind::Exp && kind <= OpKind::Trunc) || kind == OpKind::Div ||
         is_library_function(kind) || kind == OpKind::Fma;
}

bool is_bitwise(OpKind kind) {
  return kind == OpKind::Not || (kind >= OpKind::And && kind <= OpKind::Shr);
}

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

Axes without(Axes axes, int64_t dim) {
  axes.erase(axes.begin() + dim);
  return axes;
}

/// 0 while a block size is still to be picked. It wraps, which is harmless in a comparison.
uint64_t lane_count(const Type& type) {
  uint64_t lanes = 1;
  for (const Axis* axis : type.axes) lanes *= axis->block;
  return lanes;
}

/// The typing rules of one op, whose values are known to exist.
class OpChecker {
 public:
  OpChecker(const Kernel& kernel, Op* op) : kernel_(kernel), op_(op) {}

  template <typename... Args>
  void require(bool holds, std::string_view pattern, const Args&... args) const {
    if (holds) return;
    throw Error(Code::InvalidIr, op_->loc, fmt("{}: {}", op_->kind, fmt(pattern, args...)));
  }

  void check() const {
    if (is_lowered(op_->kind)) return;
    if (is_pointwise(op_->kind)) return check_pointwise();
    // clang-format off
    switch (op_->kind) {
      case OpKind::BlockSize: return check_block_size();
      case OpKind::Iota: return check_iota();
      case OpKind::Broadcast: return check_broadcast();
      case OpKind::Reshape: return check_reshape();
      case OpKind::Load: case OpKind::Store: return check_access(0);
      case OpKind::Atomic: return check_atomic();
      case OpKind::Extract: return check_extract();
      case OpKind::Scan: case OpKind::Fold: return check_combination();
      case OpKind::Sort: return check_sort();
      case OpKind::Print: return check_print();
      case OpKind::Assembly: return check_assembly();
      case OpKind::Break: return check_break();
      case OpKind::Reduce: return check_reduce();
      case OpKind::LogSumExp: return check_log_sum_exp();
      case OpKind::Dot: return check_dot();
      case OpKind::If: return check_if();
      default: return check_loop();
    }
    // clang-format on
  }

 private:
  const Type& operand(size_t i) const { return op_->operands[i]->type; }
  const Type& result(size_t i = 0) const { return op_->results[i]->type; }

  void require_counts(size_t operands, size_t results, size_t regions = 0) const {
    require(op_->operands.size() == operands, "needs {} operands, not {}", operands,
            op_->operands.size());
    require(op_->results.size() == results, "needs {} results, not {}", results,
            op_->results.size());
    require(op_->regions.size() == regions, "needs {} regions, not {}", regions,
            op_->regions.size());
  }

  template <typename T>
  const T& attribute(std::string_view name) const {
    const auto found = op_->attrs.find(name);
    require(found != op_->attrs.end(), "lacks the attribute '{}'", name);
    require(std::holds_alternative<T>(found->second), "'{}' has a value of the wrong kind", name);
    return std::get<T>(found->second);
  }

  void require_flag(std::string_view name) const {
    const int64_t flag = attribute<int64_t>(name);
    require(flag == 0 || flag == 1, "'{}' must be 0 or 1", name);
  }

  void require_type(std::string_view what, const Type& found, const Type& wanted) const {
    require(found == wanted, "{} is {}, but must be {}", what, found, wanted);
  }

  /// As `require_type`, but for the layout.
  void require_shape(std::string_view what, const Type& found, DType dtype,
                     const Axes& axes) const {
    require_type(what, found, {dtype, axes, found.layout});
  }

  void require_scalar_or(std::string_view what, const Type& found, DType dtype,
                         const Axes& axes) const {
    require_shape(what, found, dtype, found.is_scalar() ? Axes{} : axes);
  }

  void require_number(DType dtype) const {
    require(dtype != DType::F4x2, "{} holds no number; bitcast it to u8 first", dtype);
  }

  void require_arithmetic(DType dtype) const {
    require_number(dtype);
    require(!is_narrow_float(dtype), "{} is a storage type; cast it to f32 first", dtype);
  }

  void check_pointwise() const {
    const OpKind kind = op_->kind;
    require_counts(arity(kind), 1);
    const DType dtype = op_->operands.back()->dtype();
    for (size_t i = 0; i < op_->operands.size(); ++i) {
      const DType wanted = kind == OpKind::Select && i == 0 ? DType::Bool : dtype;
      if (operand(i).is_scalar()) {
        require_shape("an operand", operand(i), wanted, {});
      } else {
        require_type("an operand", operand(i), result().with(wanted));
      }
    }
    if (is_conversion(kind)) return check_conversion(dtype, result().dtype);
    require_type("the result", result(), result().with(is_comparison(kind) ? DType::Bool : dtype));
    if (kind != OpKind::Select && kind != OpKind::StraightThrough) require_arithmetic(dtype);
    require(!needs_floats(kind) || is_float(dtype), "needs floats, not {}", dtype);
    require(!is_bitwise(kind) || !is_float(dtype), "needs integers or bools, not {}", dtype);
  }

  void check_conversion(DType from, DType to) const {
    if (op_->kind == OpKind::Bitcast) {
      require(size_bytes(from) == size_bytes(to) && from != DType::Bool && to != DType::Bool,
              "cannot read the bits of {} as {}", from, to);
    } else {
      require_number(from);
      require_number(to);
    }
  }

  void check_block_size() const {
    require_counts(0, 1);
    const auto& axes = attribute<Axes>("axis");
    require(axes.size() == 1 && axes[0] != nullptr, "needs one axis");
    require(axes[0]->length == nullptr, "the size of {} is its length", axes[0]->name);
    require(result().is_scalar() && is_int(result().dtype), "gives an integer scalar, not {}",
            result());
  }

  void check_iota() const {
    require_counts(0, 1);
    require(result().rank() == 1 && is_int(result().dtype), "gives integers along one axis, not {}",
            result());
  }

  void check_broadcast() const {
    require_counts(1, 1);
    const auto& dims = attribute<Ints>("dims");
    Axes kept;
    for (const int64_t dim : dims) {
      require(dim >= 0 && dim < result().rank(), "{} has no dimension {}", result(), dim);
      require(std::count(dims.begin(), dims.end(), dim) == 1, "dimension {} is given twice", dim);
      kept.push_back(result().axes[dim]);
    }
    require_shape("the operand", operand(0), result().dtype, kept);
  }

  void check_reshape() const {
    require_counts(1, 1);
    require_shape("the result", result(), operand(0).dtype, result().axes);
    const uint64_t from = lane_count(operand(0));
    const uint64_t to = lane_count(result());
    require(from == 0 || to == 0 || from == to, "cannot make {} lanes from {}", to, from);
  }

  /// The first `rank` operands index something, for a tile of the type `tile`.
  void check_indices(size_t rank, const Type& tile) const {
    const auto& dims = attribute<Ints>("dims");
    require(dims.size() == rank && attribute<Ints>("steps").size() == rank,
            "needs a dim and a step for each of the {} indexed dimensions", rank);
    for (size_t i = 0; i < rank; ++i) {
      require(is_int(operand(i).dtype), "an index is {}, but must be an integer", operand(i));
      require_scalar_or("an index", operand(i), operand(i).dtype, tile.axes);
      require(dims[i] >= -1 && dims[i] < tile.rank(), "{} has no dimension {}", tile, dims[i]);
    }
  }

  void check_access(size_t compared_values) const {
    const Access access{op_};
    const size_t rank = attribute<Tensor*>("tensor")->sizes.size();
    require_counts(rank + compared_values + (access.writes() ? 2 : 1), access.is_store() ? 0 : 1);
    const Type& tile = access.value()->type;
    require_shape("the value", tile, access.tensor()->dtype, tile.axes);
    require_scalar_or("the mask", access.mask()->type, DType::Bool, tile.axes);
    check_indices(rank, tile);
  }

  void check_atomic() const {
    const auto& update = attribute<std::string>("update");
    const bool is_logical = is_one_of(update, {"and", "or", "xor"});
    require(is_logical || is_one_of(update, {"add", "max", "min", "xchg", "cas"}),
            "the update must be add, and, or, xor, max, min, xchg or cas");
    require(
        is_one_of(attribute<std::string>("order"), {"relaxed", "acquire", "release", "acq_rel"}),
        "the order must be relaxed, acquire, release or acq_rel");
    check_access(update == "cas" ? 1 : 0);
    const Type& tile = op_->operands.back()->type;
    require(is_int(tile.dtype) || (is_float(tile.dtype) && !is_fp8(tile.dtype) && !is_logical),
            "cannot {} elements of {}", update, tile.dtype);
    require_shape("the result", result(), tile.dtype, tile.axes);
    if (update != "cas") return;
    require_shape("the expected value", operand(op_->operands.size() - 2), tile.dtype, tile.axes);
  }

  void check_extract() const {
    require(!op_->operands.empty(), "needs a source");
    const Type& source = op_->operands.back()->type;
    require_counts(source.axes.size() + 1, 1);
    require_shape("the result", result(), source.dtype, result().axes);
    check_indices(source.axes.size(), result());
  }

  /// The dimension of the first operand that the op works along.
  int64_t checked_dim() const {
    const int64_t dim = attribute<int64_t>("dim");
    require(dim >= 0 && dim < operand(0).rank(), "{} has no dimension {}", operand(0), dim);
    return dim;
  }

  /// The axes that outlast a reduction of the first operand.
  Axes reduced_axes() const {
    require_arithmetic(operand(0).dtype);
    return without(operand(0).axes, checked_dim());
  }

  void check_combination() const {
    const size_t count = std::max<size_t>(op_->operands.size(), 1);
    require_counts(count, count, 1);
    const bool is_scan = op_->kind == OpKind::Scan;
    if (is_scan) require_flag("reverse");
    const Axes& axes = operand(0).axes;
    const Axes kept = without(axes, checked_dim());
    const Region& body = op_->regions[0];
    require(body.args.size() == 2 * count && body.yields.size() == count,
            "its region must take {} scalars and yield {}", 2 * count, count);
    for (size_t i = 0; i < count; ++i) {
      const DType dtype = operand(i).dtype;
      require_shape("an operand", operand(i), dtype, axes);
      require_shape("a result", result(i), dtype, is_scan ? axes : kept);
      require_shape("an argument of its region", body.args[i]->type, dtype, {});
      require_shape("an argument of its region", body.args[count + i]->type, dtype, {});
      require_shape("a yielded value", body.yields[i]->type, dtype, {});
    }
    for (const Op* inner : body.ops) {
      require(is_pointwise(inner->kind) && inner->result()->is_scalar(),
              "its region may hold only pointwise ops on scalars, but holds {}", inner->kind);
    }
  }

  void check_sort() const {
    require_counts(1, 2);
    require_flag("descending");
    require_arithmetic(operand(0).dtype);
    checked_dim();
    require_shape("the sorted keys", result(0), operand(0).dtype, operand(0).axes);
    require_shape("the order", result(1), DType::I32, operand(0).axes);
  }

  void check_print() const {
    require_counts(op_->operands.size(), 0);
    attribute<std::string>("prefix");
    Axes axes;
    for (const Value* value : op_->operands) {
      require_arithmetic(value->dtype());
      if (axes.empty()) axes = value->type.axes;
      require_scalar_or("a value", value->type, value->dtype(), axes);
    }
  }

  void check_assembly() const {
    require_counts(op_->operands.size(), std::max<size_t>(op_->results.size(), 1));
    attribute<std::string>("text");
    attribute<std::string>("constraints");
    require_flag("pure");
    require(attribute<int64_t>("pack") > 0, "'pack' must be positive");
    for (const auto* values : {&op_->operands, &op_->results}) {
      for (const Value* value : *values) {
        require_shape("a value", value->type, value->dtype(), result().axes);
      }
    }
  }

  void check_reduce() const {
    require_counts(1, 1);
    const auto kind = parse_op_kind(attribute<std::string>("combiner"));
    const bool skips_nan = kind == OpKind::Fmax || kind == OpKind::Fmin;
    require(kind == OpKind::Add || kind == OpKind::Mul || kind == OpKind::Max ||
                kind == OpKind::Min || (skips_nan && is_float(operand(0).dtype)),
            "the combiner must be add, mul, max or min, or on floats fmax or fmin");
    require_shape("the result", result(), operand(0).dtype, reduced_axes());
  }

  void check_log_sum_exp() const {
    const bool is_running = op_->operands.size() > 1;
    require_counts(is_running ? 3 : 1, is_running ? 4 : 3);
    const DType dtype = operand(0).dtype;
    require(is_float(dtype), "needs floats, not {}", dtype);
    for (const char* name : {"scale", "gain"}) {
      const double factor = attribute<double>(name);
      require(factor > 0 && std::isfinite(factor), "'{}' must be positive and finite", name);
    }
    const Axes row = reduced_axes();
    require_shape("top", result(0), dtype, row);
    require_shape("total", result(1), dtype, row);
    require_shape("weights", result(2), dtype, operand(0).axes);
    if (!is_running) return;
    require_shape("old_top", operand(1), dtype, row);
    require_shape("old_total", operand(2), dtype, row);
    require_shape("rescale", result(3), dtype, row);
  }

  void check_dot() const {
    require_counts(3, 1);
    const auto& precision = attribute<std::string>("precision");
    require(is_one_of(precision, {"ieee", "tf32", "tf32x3", "fast"}),
            "the precision must be ieee, tf32, tf32x3 or fast");
    const Type& a = operand(0);
    const int rank = a.rank();
    require((rank == 2 || rank == 3) && result().rank() == rank,
            "needs tiles of rank 2, or of rank 3");
    require(a.dtype != DType::Bool, "needs numbers, not bools");
    require_number(a.dtype);
    Axes b = result().axes;
    b[rank - 2] = a.axes.back();
    require_shape("b", operand(1), a.dtype, b);
    Axes product = a.axes;
    product.back() = b.back();
    const DType real = a.dtype == DType::F64 ? DType::F64 : DType::F32;
    const DType dtype = is_float(a.dtype) ? real : DType::I32;
    require_shape("the result", result(), dtype, product);
    require_shape("acc", operand(2), dtype, product);
  }

  void check_yields(const Region& region) const {
    require(region.yields.size() == op_->results.size(), "has {} results, but yields {} values",
            op_->results.size(), region.yields.size());
    for (size_t i = 0; i < region.yields.size(); ++i) {
      require_type("a yielded value", region.yields[i]->type, result(i));
    }
  }

  void check_if() const {
    require_counts(1, op_->results.size(), 2);
    require_shape("the condition", operand(0), DType::Bool, {});
    for (const Region& region : op_->regions) {
      require(region.args.empty(), "its regions take no arguments");
      check_yields(region);
    }
  }

  void check_break() const {
    require_counts(1, 0);
    require_shape("the condition", operand(0), DType::Bool, {});
  }

  void check_endless(Loop loop) const {
    const Range range = loop.range();
    require(op_->kind == OpKind::For && range.axis == nullptr && range.step == 1 &&
                range.begin->as_int() == 0 && range.end->as_int() == Loop::kEndlessRange,
            "an endless loop runs from 0 to {} by 1", Loop::kEndlessRange);
    const auto& ops = loop.body().ops;
    require(std::ranges::count(ops, OpKind::Break, &Op::kind) == 1,
            "an endless loop needs exactly one break");
    for (size_t i = 0; ops[i]->kind != OpKind::Break; ++i) {
      walk(ops[i], [&](const Op* inner) {
        require(!acts_on_the_world(inner), "{} stands before the break", inner->kind);
      });
    }
  }

  void check_loop() const {
    const bool is_root = op_->kind == OpKind::Parallel;
    require(is_root == (op_ == kernel_.root), "the root, and only the root, must be parallel");
    const auto& axes = attribute<Axes>("axes");
    const auto& steps = attribute<Ints>("steps");
    require(is_root ? !axes.empty() : axes.size() == 1, "cannot have {} ranges", axes.size());
    require(steps.size() == axes.size(), "needs a step for each range");
    const size_t bounds = 2 * axes.size();
    const size_t carries = is_root ? 0 : op_->results.size();
    require_counts(bounds + carries, carries, 1);
    const Region& body = op_->regions[0];
    require(body.args.size() == bounds + carries, "its region needs {} arguments",
            bounds + carries);
    for (size_t i = 0; i < axes.size(); ++i) {
      require(steps[i] > 0, "a step must be positive, not {}", steps[i]);
      require(axes[i] == nullptr || std::count(axes.begin(), axes.end(), axes[i]) == 1,
              "runs over one axis twice");
      require(axes[i] == nullptr || axes[i]->length == nullptr, "runs over a slice with a length");
    }
    for (size_t i = 0; i < body.args.size(); ++i) {
      const Type wanted = i < bounds ? Type{kernel_.index_dtype} : result(i - bounds);
      require_type(i < bounds ? "a bound" : "an initial value", operand(i), wanted);
      require_type("an argument of its region", body.args[i]->type, wanted);
    }
    check_yields(body);
    if (Loop{op_}.is_endless()) check_endless({op_});
  }

  const Kernel& kernel_;
  Op* op_;
};

/// Parameters, ownership and dominance.
class Verifier {
 public:
  explicit Verifier(const Kernel& kernel)
      : kernel_(kernel),
        axes_(kernel.axes.begin(), kernel.axes.end()),
        tensors_(kernel.tensors.begin(), kernel.tensors.end()) {}

  void verify() {
    require(kernel_.index_dtype == DType::I32 || kernel_.index_dtype == DType::I64,
            "the index dtype must be i32 or i64");
    for (const Value* scalar : kernel_.scalars) {
      require(scalar->is_scalar() && !is_narrow_float(scalar->dtype()) &&
                  scalar->dtype() != DType::F4x2 && scalar->multiple_of > 0,
              "the parameter {} must be a bool, integer, f32 or f64 with a positive multiple_of",
              scalar->name);
      visible_.insert(scalar);
    }
    for (const Axis* axis : kernel_.axes) verify(axis);
    for (const Tensor* tensor : kernel_.tensors) verify(*tensor);
    require(kernel_.root != nullptr && kernel_.root->kind == OpKind::Parallel,
            "the root must be a parallel op");
    verify(kernel_.root);
  }

 private:
  template <typename... Args>
  void require(bool holds, std::string_view pattern, const Args&... args) const {
    if (!holds) throw Error(Code::InvalidIr, kernel_.loc, fmt(pattern, args...));
  }

  bool is_visible(const Value* value) const {
    return value != nullptr && (value->constant || visible_.contains(value));
  }

  void verify(const Axis* axis) const {
    require(axis->block >= 0 && axis->min_block >= 1, "the axis {} has a size below 1", axis->name);
    require(axis->length == nullptr ||
                (is_visible(axis->length) && axis->length->dtype() == kernel_.index_dtype &&
                 axis->block > 0 && axis->factors.empty()),
            "the axis {} has a length, which needs the index dtype, a block and no factors",
            axis->name);
    std::vector<const Axis*> factors(axis->factors.begin(), axis->factors.end());
    std::unordered_set<const Axis*> seen;
    while (!factors.empty()) {
      const Axis* factor = factors.back();
      factors.pop_back();
      require(factor != axis && axes_.contains(factor),
              "the axis {} has itself or a foreign axis as a factor", axis->name);
      if (seen.insert(factor).second) {
        factors.insert(factors.end(), factor->factors.begin(), factor->factors.end());
      }
    }
  }

  void verify(const Tensor& tensor) const {
    require(tensor.sizes.size() == tensor.strides.size(),
            "the tensor {} needs a stride for each size", tensor.name);
    require(is_power_of_two(tensor.alignment_bytes) && tensor.alignment_bytes <= 16,
            "the alignment of {} must be a power of two up to 16", tensor.name);
    require(!tensor.is_address_space || tensor.rank() == 1,
            "the address space {} must have one dimension", tensor.name);
    for (const auto* values : {&tensor.sizes, &tensor.strides}) {
      for (const Value* value : *values) {
        require(is_visible(value) && is_int(value->dtype()),
                "the sizes and strides of {} must be integer constants or parameters", tensor.name);
      }
    }
  }

  void verify_uses(const OpChecker& checker, const std::vector<Value*>& values) const {
    for (const Value* value : values) {
      checker.require(value != nullptr, "uses a null value");
      checker.require(is_visible(value),
                      "uses '{}' of type {}, whose definition does not dominate it", value->name,
                      value->type);
    }
  }

  void verify_attributes(const OpChecker& checker, const Op* op) const {
    for (const auto& [name, attribute] : op->attrs) {
      if (const auto* axes = std::get_if<Axes>(&attribute)) {
        for (const Axis* axis : *axes) {
          checker.require(axis == nullptr || axes_.contains(axis), "'{}' has a foreign axis", name);
        }
      } else if (const auto* tensor = std::get_if<Tensor*>(&attribute)) {
        checker.require(tensors_.contains(*tensor), "'{}' is a foreign tensor", name);
      }
    }
  }

  void define(const OpChecker& checker, const std::vector<Value*>& values, const Op* def,
              const Op* owner) {
    for (const Value* value : values) {
      checker.require(
          value != nullptr && value->def == def && value->owner == owner && !value->constant,
          "has a result or argument that belongs elsewhere");
      for (const Axis* axis : value->type.axes) {
        checker.require(axes_.contains(axis), "a type has a foreign axis");
      }
      visible_.insert(value);
    }
  }

  void verify(Op* op) {
    const OpChecker checker(kernel_, op);
    checker.require(ops_.insert(op).second, "appears twice");
    verify_uses(checker, op->operands);
    verify_attributes(checker, op);
    for (const Region& region : op->regions) {
      define(checker, region.args, nullptr, op);
      for (Op* inner : region.ops) {
        OpChecker(kernel_, inner)
            .require(
                inner->kind != OpKind::Break || (op->kind == OpKind::For && Loop{op}.is_endless()),
                "must stand directly in an endless loop");
        verify(inner);
      }
      verify_uses(checker, region.yields);
      for (const Value* arg : region.args) visible_.erase(arg);
      for (const Op* inner : region.ops) {
        for (const Value* result : inner->results) visible_.erase(result);
      }
    }
    define(checker, op->results, op, nullptr);
    checker.check();
  }

  const Kernel& kernel_;
  std::unordered_set<const Axis*> axes_;
  std::unordered_set<const Tensor*> tensors_;
  std::unordered_set<const Op*> ops_;
  std::unordered_set<const Value*> visible_;
};

}  // namespace

void verify(const Kernel& kernel) { Verifier(kernel).verify(); }

}  // namespace deuteron::ir
