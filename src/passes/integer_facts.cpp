#include "passes/integer_facts.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <unordered_map>

namespace deuteron {
namespace {

using ir::DType;
using ir::OpKind;
using ir::Value;
using Wide = __int128;  // Holds the product of any two bounds.

constexpr int kMaxDepth = 32;

struct Facts {
  Wide low = INT64_MIN;
  Wide high = INT64_MAX;
  int64_t multiple = 1;  // 0 for zero, which gcd treats as it should.
};

Facts exactly(int64_t n) { return {n, n, n == INT64_MIN ? kMultipleOfZero : std::abs(n)}; }

int64_t power_of_two_in(int64_t multiple) { return multiple & -multiple; }

/// A u64 is described by its bits, read as an i64.
Facts any(DType dtype) {
  if (dtype == DType::U64 || ir::is_float(dtype)) return {};
  return {std::get<int64_t>(ir::identity_of(OpKind::Max, dtype)),
          std::get<int64_t>(ir::identity_of(OpKind::Min, dtype))};
}

bool fits(const Facts& facts, DType dtype) {
  const Facts room = any(dtype);
  return facts.low >= room.low && facts.high <= room.high;
}

/// Wrapping spares only the powers of two.
Facts wrapped(const Facts& facts, DType dtype) {
  if (fits(facts, dtype)) return facts;
  const Facts room = any(dtype);
  return {room.low, room.high, power_of_two_in(facts.multiple)};
}

Facts sum(const Facts& a, const Facts& b) {
  return {a.low + b.low, a.high + b.high, std::gcd(a.multiple, b.multiple)};
}

Facts negated(const Facts& a) { return {-a.high, -a.low, a.multiple}; }

Facts product(const Facts& a, const Facts& b) {
  const auto [low, high] =
      std::minmax({a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high});
  const Wide multiple = Wide{a.multiple} * b.multiple;
  return {low, high, multiple <= kMultipleOfZero ? static_cast<int64_t>(multiple) : a.multiple};
}

Facts smaller(const Facts& a, const Facts& b) {
  if (a.high <= b.low) return a;
  if (b.high <= a.low) return b;
  return {std::min(a.low, b.low), std::min(a.high, b.high), std::gcd(a.multiple, b.multiple)};
}

Facts larger(const Facts& a, const Facts& b) { return negated(smaller(negated(a), negated(b))); }

Facts either(const Facts& a, const Facts& b) {
  return {std::min(a.low, b.low), std::max(a.high, b.high), std::gcd(a.multiple, b.multiple)};
}

Facts both(const Facts& a, const Facts& b) {
  const bool b_says_more = a.multiple != 0 && (b.multiple == 0 || b.multiple > a.multiple);
  return {std::max(a.low, b.low), std::min(a.high, b.high), b_says_more ? b.multiple : a.multiple};
}

Wide floor_div(Wide a, Wide b) { return a / b - (a % b < 0 ? 1 : 0); }

/// Needs a positive divisor.
Facts quotient(const Facts& a, const Facts& b) {
  const bool is_exact = b.low == b.high && a.multiple % b.low == 0;
  return {std::min(floor_div(a.low, b.low), floor_div(a.low, b.high)),
          std::max(floor_div(a.high, b.low), floor_div(a.high, b.high)),
          is_exact ? static_cast<int64_t>(a.multiple / b.low) : 1};
}

Facts bitwise_and(const Facts& a, const Facts& b, DType dtype) {
  Facts facts = any(dtype);
  for (const Facts& side : {a, b}) {
    if (side.low >= 0) facts = both(facts, {0, side.high});
    facts = both(facts, {facts.low, facts.high, power_of_two_in(side.multiple)});
  }
  return facts;
}

/// Moves the bounds inward to the nearest multiples.
Facts tightened(Facts facts) {
  if (facts.multiple == 0) return exactly(0);
  const Wide low = -floor_div(-facts.low, facts.multiple) * facts.multiple;
  const Wide high = floor_div(facts.high, facts.multiple) * facts.multiple;
  // No value at all is possible in a loop that never runs. Any fact will do there.
  if (low > high) return {facts.low, facts.low};
  return low == high && low >= INT64_MIN && low <= INT64_MAX ? exactly(static_cast<int64_t>(low))
                                                             : Facts{low, high, facts.multiple};
}

Facts block_of(const ir::Axis* axis) {
  return axis->block > 0 ? exactly(axis->block) : Facts{1, INT32_MAX};
}

Facts stride_of(const ir::Range& range) {
  return range.axis != nullptr ? block_of(range.axis) : exactly(range.step);
}

/// The range whose position or stop `value` is.
std::optional<ir::Range> range_with(const Value* value) {
  const ir::Op* loop = value->owner;
  if (loop == nullptr || (loop->kind != OpKind::For && loop->kind != OpKind::Parallel)) {
    return std::nullopt;
  }
  for (const ir::Range& range : ir::ranges(loop)) {
    if (range.position == value || range.stop == value) return range;
  }
  return std::nullopt;
}

class Analysis {
 public:
  Facts of(const Value* value) {
    if (value->dtype() == DType::U64 || ir::is_float(value->dtype())) return {};
    if (const auto constant = value->as_int()) return exactly(*constant);
    if (const auto known = known_.find(value); known != known_.end()) return known->second;
    if (depth_ >= kMaxDepth) return any(value->dtype());
    ++depth_;
    const Facts facts = tightened(wrapped(work_out(value), value->dtype()));
    --depth_;
    return known_[value] = facts;
  }

  /// `end - begin`. The sums that make up a loop's bounds are taken not to wrap, as the launch plan
  /// picks an index dtype with room for every position.
  Facts length(const Value* begin, const Value* end, int depth = 0) {
    if (begin == end) return exactly(0);
    const Facts apart = tightened(sum(of(end), negated(of(begin))));
    if (depth > 3) return apart;
    if (const auto range = range_with(end); range && range->stop == end) {
      if (range->position == begin) return both(apart, tile_length(*range));
    }
    if (begin->is(OpKind::Add) && !end->is(OpKind::Min)) {
      const auto& terms = begin->def->operands;
      const auto* other = end->is(OpKind::Add) ? &end->def->operands : nullptr;
      for (int i = 0; other != nullptr && i < 4; ++i) {
        if (terms[i / 2] != (*other)[i % 2]) continue;
        return both(apart, length(terms[1 - i / 2], (*other)[1 - i % 2], depth + 1));
      }
    }
    if (end->is(OpKind::Min)) {
      const auto& sides = end->def->operands;
      return both(apart,
                  smaller(length(begin, sides[0], depth + 1), length(begin, sides[1], depth + 1)));
    }
    if (end->is(OpKind::Add)) {
      const auto& terms = end->def->operands;
      if (terms[0] == begin || terms[1] == begin) return of(terms[terms[0] == begin ? 1 : 0]);
    }
    return apart;
  }

  bool is_full(const ir::Range& range) {
    const Facts total = length(range.begin, range.end);
    return total.high <= 0 || (range.stride() > 0 && total.multiple % range.stride() == 0);
  }

 private:
  /// `stop - position`.
  Facts tile_length(const ir::Range& range) {
    const Facts stride = stride_of(range);
    if (is_full(range)) return stride;
    const Facts total = length(range.begin, range.end);
    Facts facts{1, std::min(stride.high, total.high), std::gcd(stride.multiple, total.multiple)};
    if (total.low == total.high && range.stride() > 0) facts.low = total.low % range.stride();
    return tightened(facts);
  }

  Facts of_argument(const Value* value) {
    const auto range = range_with(value);
    if (!range) return any(value->dtype());
    const Facts begin = of(range->begin);
    const Facts end = of(range->end);
    if (value == range->position) {
      return {begin.low, end.high - 1, std::gcd(begin.multiple, stride_of(*range).multiple)};
    }
    const Facts stop = sum(of(range->position), tile_length(*range));
    return {stop.low, std::min(stop.high, end.high), stop.multiple};
  }

  Facts work_out(const Value* value) {
    const DType dtype = value->dtype();
    if (value->owner != nullptr) return of_argument(value);
    const ir::Op* op = value->def;
    if (op == nullptr) return {any(dtype).low, any(dtype).high, value->multiple_of};
    if (dtype == DType::Bool) return any(dtype);
    const auto operand = [&](int i) { return of(op->operands[i]); };
    // clang-format off
    switch (op->kind) {
      case OpKind::BlockSize: return block_of(op->get<std::vector<ir::Axis*>>("axis")[0]);
      case OpKind::Iota: return {0, block_of(value->type.axes[0]).high - 1};
      case OpKind::Cast: case OpKind::Broadcast: case OpKind::Reshape: return operand(0);
      case OpKind::Neg: return negated(operand(0));
      case OpKind::Abs: return operand(0).low >= 0 ? operand(0) : any(dtype);
      case OpKind::Xor: return std::min(operand(0).low, operand(1).low) >= 0 ? Facts{0, any(dtype).high} : any(dtype);
      case OpKind::Add: return sum(operand(0), operand(1));
      case OpKind::Sub: return of_difference(op->operands[0], op->operands[1]);
      case OpKind::Mul: return product(operand(0), operand(1));
      case OpKind::Min: return smaller(operand(0), operand(1));
      case OpKind::Max: return larger(operand(0), operand(1));
      case OpKind::Select: return either(operand(1), operand(2));
      case OpKind::If: return of_branch(value);
      case OpKind::And: return bitwise_and(operand(0), operand(1), dtype);
      case OpKind::FloorDiv: case OpKind::Mod: case OpKind::Shl: case OpKind::Shr:
        return of_scaling(op->kind, operand(0), operand(1), dtype);
      default: return any(dtype);
    }
    // clang-format on
  }

  Facts of_branch(const Value* result) {
    const ir::Op* op = result->def;
    const auto i = std::ranges::find(op->results, result) - op->results.begin();
    return either(of(op->regions[0].yields[i]), of(op->regions[1].yields[i]));
  }

  Facts of_difference(const Value* a, const Value* b) {
    const auto range = range_with(a);
    if (range && range->stop == a && range->position == b) return tile_length(*range);
    return sum(of(a), negated(of(b)));
  }

  static Facts of_scaling(OpKind kind, const Facts& a, const Facts& b, DType dtype) {
    if (kind == OpKind::Shl || kind == OpKind::Shr) {
      if (b.low != b.high || b.low < 0 || b.low > 62) return any(dtype);
      const Facts factor = exactly(int64_t{1} << b.low);
      return kind == OpKind::Shl ? product(a, factor) : quotient(a, factor);
    }
    if (b.low <= 0) return any(dtype);
    if (kind == OpKind::FloorDiv) return quotient(a, b);
    return {0, b.high - 1, std::gcd(a.multiple, b.multiple)};
  }

  std::unordered_map<const Value*, Facts> known_;
  int depth_ = 0;
};

Bounds bounds_of(const Facts& facts) {
  const auto narrow = [](Wide n) {
    return static_cast<int64_t>(std::clamp<Wide>(n, INT64_MIN, INT64_MAX));
  };
  return {narrow(facts.low), narrow(facts.high)};
}

}  // namespace

int64_t known_multiple(const Value* value) {
  const int64_t multiple = Analysis().of(value).multiple;
  return multiple == 0 ? kMultipleOfZero : multiple;
}

bool is_multiple_of(const Value* value, int64_t divisor) {
  return Analysis().of(value).multiple % divisor == 0;
}

Bounds known_bounds(const Value* value) { return bounds_of(Analysis().of(value)); }

Bounds known_length(const ir::Range& range) {
  return bounds_of(Analysis().length(range.begin, range.end));
}

bool is_always_full(const ir::Range& range) { return Analysis().is_full(range); }

}  // namespace deuteron
