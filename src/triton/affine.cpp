#include "triton/affine.h"

#include <algorithm>
#include <numeric>

namespace deuteron::triton {
namespace {

using namespace ir;

// No address is larger, and within these, no sum here can overflow.
constexpr int64_t kLargest = int64_t{1} << 52;
constexpr int kMostSteps = 256;

bool is_small(__int128 number) { return number > -kLargest && number < kLargest; }

Ints through(const Op* broadcast, const Ints& dims) {
  Ints inner = broadcast->get<Ints>("dims");
  for (int64_t& dim : inner) dim = dims[dim];
  return inner;
}

class Reader {
 public:
  explicit Reader(int rank) : form{{}, Ints(rank)} {}

  Affine form;

  /// Adds `factor * value`, whose dimension i runs along `dims[i]`.
  bool add(Value* value, const Ints& dims, int64_t factor) {
    if (++steps_ > kMostSteps || !is_signed_int(value->dtype())) return false;
    const Bounds bounds = known_bounds(value);
    if (!is_small(__int128{factor} * bounds.low) || !is_small(__int128{factor} * bounds.high))
      return false;
    // Whatever may wrap has the least bound of its dtype, and counts as a whole.
    const bool may_wrap = bounds.low == std::get<int64_t>(identity_of(OpKind::Max, value->dtype()));
    const Affine before = form;
    if (value->constant) {
      form.start.constant += factor * *value->as_int();
    } else if (value->def == nullptr || may_wrap || !add_parts(value->def, dims, factor)) {
      if (!value->is_scalar()) return false;
      form = before;
      form.start.add(value, factor);
    }
    return true;
  }

 private:
  bool add_parts(const Op* op, const Ints& dims, int64_t factor) {
    const auto part = [&](size_t i, __int128 scale) {
      return is_small(factor * scale) &&
             add(op->operands[i], dims, static_cast<int64_t>(factor * scale));
    };
    const std::optional<int64_t> last = op->operands.empty() ? 0 : op->operands.back()->as_int();
    // clang-format off
    switch (op->kind) {
      case OpKind::Iota: form.steps[dims[0]] += factor; return true;
      case OpKind::Broadcast: return add(op->operands[0], through(op, dims), factor);
      case OpKind::Cast: return part(0, 1);
      case OpKind::Neg: return part(0, -1);
      case OpKind::Add: return part(0, 1) && part(1, 1);
      case OpKind::Sub: return part(0, 1) && part(1, -1);
      case OpKind::Mul: return last && part(0, *last);
      case OpKind::Shl: return last >= 0 && last < 32 && part(0, int64_t{1} << *last);
      default: return false;
    }
    // clang-format on
  }

  int steps_ = 0;
};

std::optional<Limit> as_limit(const Op* comparison, const Ints& dims, int rank) {
  if (comparison->kind != OpKind::Lt && comparison->kind != OpKind::Le) return std::nullopt;
  Reader reader(rank);
  if (!reader.add(comparison->operands[0], dims, 1) ||
      !reader.add(comparison->operands[1], dims, -1))
    return std::nullopt;
  const Ints& steps = reader.form.steps;
  const auto step = std::ranges::find_if(steps, [](int64_t it) { return it != 0; });
  if (std::ranges::count(steps, 0) != rank - 1 || std::abs(*step) != 1) return std::nullopt;
  Limit limit{static_cast<int>(step - steps.begin())};
  limit.start.add(reader.form.start, *step);
  // The comparison is `step * (start + lane + constant) < slack`.
  const int64_t constant = std::exchange(limit.start.constant, 0);
  const int64_t slack = comparison->kind == OpKind::Le ? 1 : 0;
  if (*step > 0) {
    limit.high = slack - constant;
  } else {
    limit.low = 1 - slack - constant;
  }
  return limit;
}

}  // namespace

void Sum::add(Value* scalar, int64_t factor) {
  auto found = std::ranges::find(terms, scalar, &std::pair<Value*, int64_t>::first);
  if (found == terms.end()) found = terms.emplace(found, scalar, 0);
  found->second += factor;
  if (found->second == 0) terms.erase(found);
}

void Sum::add(const Sum& other, int64_t factor) {
  for (const auto& [scalar, own] : other.terms) add(scalar, own * factor);
  constant += other.constant * factor;
}

bool Sum::has_terms_of(const Sum& other) const {
  return std::ranges::is_permutation(terms, other.terms);
}

Bounds Sum::bounds() const {
  Bounds total{constant, constant};
  for (const auto& [scalar, factor] : terms) {
    const Bounds own = known_bounds(scalar);
    total.low += factor * (factor > 0 ? own.low : own.high);
    total.high += factor * (factor > 0 ? own.high : own.low);
  }
  return total;
}

int64_t Sum::common_factor() const {
  int64_t common = std::abs(constant);
  for (const auto& [scalar, factor] : terms) common = std::gcd(common, factor);
  return common;
}

bool Sum::is_multiple_of(int64_t divisor) const {
  return constant % divisor == 0 && std::ranges::all_of(terms, [&](const auto& term) {
           return deuteron::is_multiple_of(term.first, divisor / std::gcd(divisor, term.second));
         });
}

Value* Sum::emit(Builder& builder, DType dtype, int64_t divisor) const {
  const auto number = [&](int64_t n) { return builder.kernel().constant(dtype, n / divisor); };
  Value* total = number(constant);
  for (const auto& [scalar, factor] : terms) {
    Value* term = builder.pointwise(OpKind::Mul, {builder.cast(scalar, dtype), number(factor)});
    total = builder.pointwise(OpKind::Add, {total, term});
  }
  return total;
}

std::optional<Affine> affine_form(Value* value, int rank) {
  Reader reader(rank);
  return reader.add(value, dims_without(rank, -1), 1) ? std::optional(reader.form) : std::nullopt;
}

Limits limits_of(Value* mask, int rank) {
  Limits limits;
  std::vector<std::pair<Value*, Ints>> pending{{mask, dims_without(rank, -1)}};
  for (int steps = 0; !pending.empty(); ++steps) {
    const auto [next, dims] = std::move(pending.back());
    pending.pop_back();
    if (next->is(OpKind::And) && steps < kMostSteps) {
      for (Value* part : next->def->operands) pending.emplace_back(part, dims);
    } else if (next->is(OpKind::Broadcast)) {
      pending.emplace_back(next->def->operands[0], through(next->def, dims));
    } else if (const auto limit =
                   next->def != nullptr ? as_limit(next->def, dims, rank) : std::nullopt) {
      limits.all.push_back(*limit);
    } else {
      limits.is_whole_mask &= next->as_int() == 1;
    }
  }
  return limits;
}

}  // namespace deuteron::triton
