#include "frontend/host.h"

#include <algorithm>
#include <array>
#include <set>
#include <tuple>
#include <utility>

#include "frontend/watches.h"
#include "support/math.h"

namespace deuteron::frontend {
namespace {

/// Leaves room for the masked lanes past the last index.
constexpr int64_t kNarrowLimit = (int64_t{1} << 31) - (int64_t{1} << 24);
constexpr int64_t kLargestMultiple = 1024;
constexpr int64_t kUsualBlock = 32;
constexpr int64_t kUnknownSize = 4096;

bool is_apply(const Expr& expr, OpKind op) { return expr.kind == ExprKind::Apply && expr.op == op; }

bool contains(const Expr& expr, const Expr& part) {
  return expr == part || std::any_of(expr.operands.begin(), expr.operands.end(),
                                     [&](const Expr& operand) { return contains(operand, part); });
}

}  // namespace

void Host::warn(const std::string& name, std::string_view message) {
  const std::string text =
      fmt("{}:{}:{}: {}\n{}", loc.source->path, loc.line, loc.column, message, loc.line_text());
  const auto repeats = [&](const plan::Warning& warning) { return warning.text == text; };
  if (std::none_of(plan.warnings.begin(), plan.warnings.end(), repeats)) {
    plan.warnings.push_back({name, text});
  }
}

plan::Plan Host::finish() {
  check_doubtful_copies();
  if (!dynamic_inputs_.empty()) guard_size_class();
  mark_written_inputs();
  if (options.assumptions.calls_back) settle_watches(plan.body);
  return std::move(plan);
}

void Host::emit(decltype(plan::Statement::action) action) {
  block->push_back({std::move(action), loc});
}

void Host::check(const Expr& condition, Code code, Message message, std::string help) {
  plan::Check check{resolve(condition), code, std::move(message.pieces), std::move(help)};
  if (as_int(check.condition) == 1) return;
  if (region == 0 && depends_on_inputs_alone(condition) &&
      plan::evaluate_int(condition, examples_, loc) == 0) {
    if (!may_have_returned) throw plan::error_of(check, examples_, loc);
  } else if (region == 0) {
    learn(check.condition);
  }
  emit(std::move(check));
}

/// Makes one symbol of two sizes that are equal from here on.
void Host::learn(const Expr& condition) {
  if (is_apply(condition, OpKind::And) ||
      (is_apply(condition, OpKind::Select) && as_int(condition.operands[2]) == 0)) {
    if (condition.type != DType::Bool) return;
    learn(condition.operands[0]);
    learn(condition.operands[1]);
  }
  if (!is_apply(condition, OpKind::Eq) || condition.operands[0].type != DType::I64) return;
  Expr kept = resolve(condition.operands[0]);
  Expr dropped = resolve(condition.operands[1]);
  // The less that is known about a size, the sooner it gives way.
  const auto worth = [&](const Expr& size) {
    const bool is_symbol = size.kind == ExprKind::Slot && slots_[size.slot].is_dimension;
    return std::tuple(!is_symbol, depends_on_inputs_alone(size), multiple_of(size), -size.slot);
  };
  if (worth(kept) < worth(dropped)) std::swap(kept, dropped);
  if (std::get<0>(worth(dropped)) || contains(kept, dropped)) return;
  bool is_stable = true;  // A variable that a host loop carries could change afterwards.
  for_each_slot(kept, [&](const Slot& slot) { is_stable = is_stable && slot.is_dimension; });
  const bool loses_inputs = depends_on_inputs_alone(dropped) && !depends_on_inputs_alone(kept);
  if (!is_stable || loses_inputs || multiple_of(kept) < multiple_of(dropped)) return;
  specialized_.emplace_back(dropped, kept);
}

Expr Host::new_slot(DType type, ir::Number example, Slot slot) {
  slots_.push_back(std::move(slot));
  examples_.push_back(example);
  return slot_expr(plan.scalar_slots++, type);
}

Expr Host::scalar_input(const Object& object, const std::string& name) {
  const DType type = object.kind == Object::Kind::Bool  ? DType::Bool
                     : object.kind == Object::Kind::Int ? DType::I64
                                                        : DType::F64;
  if (object.input < 0) return constant(type, object.number);
  for (const plan::Input& input : plan.scalar_inputs) {
    if (input.input == object.input) return slot_expr(input.slot, type);
  }
  plan.scalar_inputs.push_back(
      {.input = object.input, .slot = plan.scalar_slots, .name = name, .dtype = type});
  return new_slot(type, object.number,
                  {.name = name, .is_input = true, .means_constant = object.means_constant});
}

Expr Host::dimension_input(int input, int64_t value, Slot slot) {
  if (input < 0) return integer(value);
  slot.is_input = slot.is_dimension = true;
  slot.input = input;
  plan.scalar_inputs.push_back({input, plan.scalar_slots});
  const Expr expr = new_slot(DType::I64, value, std::move(slot));
  const Assumptions& assumed = options.assumptions;
  if (!assumed.pins_all && !assumed.pinned_inputs.contains(input)) return expr;
  plan.guards.push_back(equal(expr, integer(value)));
  return integer(value);
}

Expr Host::learned_size(int64_t example, const std::string& name) {
  return new_slot(
      DType::I64, example,
      {.name = name, .is_dimension = true, .least = 0, .hint = std::max(example, kUnknownSize)});
}

Expr Host::learned_number(DType type, const std::string& name) {
  if (type != DType::I64) return variable(cast(integer(1), type), name);
  return new_slot(type, int64_t{2}, {.name = name, .is_dimension = true, .hint = kUnknownSize});
}

Expr Host::foretold_number(const Expr& likely) {
  return new_slot(likely.type, likely.constant,
                  {.name = "number", .input = -2 - foretold_count_++});
}

Expr Host::settle(const Expr& slot) {
  if (!options.assumptions.pinned_inputs.contains(slots_[slot.slot].input)) return slot;
  const Expr likely = constant(slot.type, examples_[slot.slot]);
  check(equal(slot, likely), Code::HostCode,
        {{"this gave ", likely, " when the kernel was compiled for it, but now gives ", slot}},
        "compute it outside the kernel, and pass it as an argument");
  return likely;
}

Expr Host::variable(const Expr& example, const std::string& name, int64_t multiple) {
  const ir::Number number = example.type == DType::F64 ? ir::Number{1.0} : this->example(example);
  return new_slot(example.type, number, {name, false, multiple});
}

int64_t Host::example(const Expr& expr) const {
  try {
    return plan::evaluate_int(expr, examples_);
  } catch (const Error&) {
    return 1;  // If the plan ever gets to `expr`, it reports the fault.
  }
}

ir::Number Host::example_number(const Expr& expr, Scenario scenario) const {
  constexpr std::array<int64_t, 8> kPrimes{3, 5, 7, 11, 13, 17, 19, 23};
  std::vector<ir::Number> numbers = examples_;
  std::set<ir::Number, std::greater<>> sizes;
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (slots_[i].hint) sizes.insert(numbers[i]);
  }
  for (size_t i = 0; scenario != Scenario::Actual && i < slots_.size(); ++i) {
    if (auto* real = std::get_if<double>(&numbers[i])) {
      *real *= 2;
    } else if (scenario == Scenario::Scrambled && slots_[i].hint) {
      numbers[i] =
          kPrimes.at(std::distance(sizes.begin(), sizes.find(numbers[i])) % kPrimes.size());
    } else if (slots_[i].is_dimension || !slots_[i].is_input) {
      numbers[i] = std::max<int64_t>(2 * std::get<int64_t>(numbers[i]), 1);
    }
  }
  try {
    return plan::evaluate(resolve(expr), numbers);
  } catch (const Error&) {
    return cast(integer(1), expr.type).constant;
  }
}

int64_t Host::hint(const Expr& expr) const {
  std::vector<ir::Number> typical = examples_;
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (slots_[i].hint) typical[i] = *slots_[i].hint;
  }
  try {
    return plan::evaluate_int(resolve(expr), typical);
  } catch (const Error&) {
    return example(expr);
  }
}

void Host::for_each_slot(const Expr& expr, const std::function<void(const Slot&)>& visit) const {
  if (expr.kind == ExprKind::Slot) visit(slots_[expr.slot]);
  for (const Expr& operand : expr.operands) for_each_slot(operand, visit);
}

bool Host::depends_on_inputs_alone(const Expr& expr) const {
  bool alone = true;
  for_each_slot(expr, [&](const Slot& slot) { alone = alone && slot.is_input; });
  return alone;
}

bool Host::means_constant(const Expr& expr) const {
  bool alone = true;
  for_each_slot(resolve(expr), [&](const Slot& slot) {
    alone = alone && (slot.means_constant || (slot.is_dimension && slot.least));
  });
  return alone;
}

bool Host::has_run_time_size(const Expr& expr) const {
  bool has_size = false;
  bool has_block_size = false;
  for_each_slot(resolve(expr), [&](const Slot& slot) {
    has_size = has_size || slot.is_dimension;
    has_block_size = has_block_size || slot.block_size;
  });
  return has_size && !has_block_size;
}

void Host::pin_sizes(const Expr& expr) const {
  Assumptions pinned = options.assumptions;
  for (const Expr& form : {expr, resolve(expr)}) {
    for_each_slot(form, [&](const Slot& slot) {
      if (slot.input >= 0) pinned.pinned_inputs.insert(slot.input);
    });
  }
  if (pinned != options.assumptions) throw Recompile{pinned};
}

void Host::pin_tunable(int tunable) const {
  Assumptions pinned = options.assumptions;
  if (pinned.pinned_tunables.insert(tunable).second) throw Recompile{pinned};
}

void Host::pin_block_sizes(const Expr& expr) const {
  for_each_slot(expr, [&](const Slot& slot) {
    if (slot.block_size) pin_tunable(slot.block_size->tunable);
    Assumptions pinned = options.assumptions;
    if (slot.input < -1 && pinned.pinned_inputs.insert(slot.input).second) throw Recompile{pinned};
  });
}

/// A lower bound of an integer.
std::optional<int64_t> Host::least(const Expr& expr) const {
  if (expr.type != DType::I64) return std::nullopt;
  if (is_constant(expr)) return as_int(expr);
  if (expr.kind == ExprKind::Slot) return slots_[expr.slot].least;
  if (expr.kind != ExprKind::Apply || expr.operands.size() != 2) return std::nullopt;
  const std::optional<int64_t> a = least(expr.operands[0]);
  const std::optional<int64_t> b = least(expr.operands[1]);
  if (expr.op == OpKind::Max) return std::max(a, b);
  if (!a || !b || std::max(*a, *b) > kNarrowLimit || std::min(*a, *b) < -kNarrowLimit)
    return std::nullopt;
  if (expr.op == OpKind::Add) return *a + *b;
  if (expr.op == OpKind::Min) return std::min(a, b);
  if (expr.op == OpKind::Sub && is_constant(expr.operands[1])) return *a - *b;
  if (*a < 0 || *b < 0) return std::nullopt;
  if (expr.op == OpKind::Mul) return *a * *b;
  if (expr.op == OpKind::FloorDiv) return is_constant(expr.operands[1]) && *b > 0 ? *a / *b : 0;
  return std::nullopt;
}

/// Settles what lower bounds can: a run-time size is at least 2.
Expr Host::fold_by_bounds(const Expr& expr) const {
  if (expr.kind != ExprKind::Apply) return expr;
  if (expr.op == OpKind::Abs && least(expr.operands[0]) >= 0) return expr.operands[0];
  for (size_t i = 0; i < 2 && expr.operands.size() == 2; ++i) {
    const std::optional<int64_t> limit = as_int(expr.operands[i]);
    const Expr& other = expr.operands[1 - i];
    if (!limit || least(other) < limit) continue;
    if (expr.op == OpKind::Max) return other;
    if (expr.op == OpKind::Min) return expr.operands[i];
    if (expr.op == (i == 0 ? OpKind::Le : OpKind::Lt)) return boolean(i == 0);
    if (ir::is_comparison(expr.op) && least(other) > limit) {
      return boolean(expr.op == OpKind::Ne || (expr.op != OpKind::Eq && i == 0));
    }
  }
  return expr;
}

Expr Host::resolve(const Expr& expr) const {
  if (is_constant(expr)) return expr;
  Expr simplest = expr;
  std::vector<Expr> operands;
  for (const Expr& operand : expr.operands) operands.push_back(resolve(operand));
  try {
    if (expr.kind == ExprKind::Cast) {
      simplest = cast(operands[0], expr.type);
    } else if (expr.kind == ExprKind::Apply) {
      simplest = fold_by_bounds(apply(expr.op, std::move(operands)));
    } else if (expr.kind != ExprKind::Slot) {
      simplest = apply(expr.kind, operands[0], {});
    }
  } catch (const Error&) {
    return expr;  // It may stand in an arm of a choice that is never taken.
  }
  for (const auto& [from, to] : specialized_) {
    if (from == simplest || from == expr) return resolve(to);
  }
  return simplest;
}

std::optional<Expr> Host::specialize(const Expr& expr) {
  const Expr simplest = resolve(expr);
  if (is_constant(simplest)) return simplest;
  if (!depends_on_inputs_alone(simplest)) return std::nullopt;
  if (simplest.kind == ExprKind::Slot) pin_sizes(expr);
  const Expr value = constant(expr.type, plan::evaluate(simplest, examples_, loc));
  plan.guards.push_back(equal(simplest, value));
  if (value == boolean(true)) learn(simplest);
  specialized_.emplace_back(simplest, value);
  return value;
}

std::optional<bool> Host::decide(const Expr& condition) {
  const std::optional<Expr> value = specialize(condition);
  return value ? std::optional(as_int(*value) != 0) : std::nullopt;
}

int64_t Host::multiple_of(const Expr& expr) const {
  if (const auto value = as_int(expr)) {
    const int64_t bits = (*value & (kLargestMultiple - 1)) | kLargestMultiple;
    return bits & -bits;
  }
  if (expr.kind == ExprKind::Slot) return slots_[expr.slot].multiple;
  if (expr.kind != ExprKind::Apply || expr.type != DType::I64) return 1;
  const int64_t last = multiple_of(expr.operands.back());
  switch (expr.op) {
    case OpKind::Mul:
      return std::min(multiple_of(expr.operands[0]) * last, kLargestMultiple);
    case OpKind::FloorDiv:
      return as_int(expr.operands[1]) == last
                 ? std::max<int64_t>(multiple_of(expr.operands[0]) / last, 1)
                 : 1;
    case OpKind::Select:
      return std::min(multiple_of(expr.operands[1]), last);
    case OpKind::Add:
    case OpKind::Sub:
    case OpKind::Mod:
    case OpKind::Max:
    case OpKind::Min:
      return std::min(multiple_of(expr.operands[0]), last);
    default:
      return 1;
  }
}

std::string Host::name_of(const Expr& expr) const {
  if (expr.kind == ExprKind::Cast) return name_of(expr.operands[0]);
  return expr.kind == ExprKind::Slot ? slots_[expr.slot].name : "scalar";
}

int Host::tunable(int part, const std::string& name) {
  const std::string place = fmt("{}:{}:{}:{}", loc.source->path, loc.line, loc.column, part);
  const auto [entry, is_new] = tunables_.emplace(place, plan.tunables.size());
  if (is_new) plan.tunables.push_back({name});
  return entry->second;
}

void Host::note_constant_block(const BlockSize& size, int64_t block) {
  std::vector<int64_t>& others = plan.tunables[size.tunable].other_constants;
  others = {block * 2, block / 2, block * 4, block / 4};
  std::erase_if(others,
                [&](int64_t it) { return it < size.least || it > next_power_of_two(size.most); });
}

Expr Host::register_block_size(int64_t least, int64_t most) {
  const BlockSize size{tunable(0, "block"), next_power_of_two(least), std::max(most, least)};
  plan::Tunable& entry = plan.tunables[size.tunable];
  if (entry.slot < 0) {
    entry.fallback = std::clamp(kUsualBlock, size.least, next_power_of_two(size.most));
    entry.slot = new_slot(DType::I64, entry.fallback, {entry.name, false, 1, size}).slot;
    if (const int64_t block = pinned_block(size.tunable)) {
      specialized_.emplace_back(slot_expr(entry.slot, DType::I64), integer(block));
      note_constant_block(size, block);
    }
  }
  return slot_expr(entry.slot, DType::I64);
}

std::optional<Host::BlockSize> Host::block_size_of(const Expr& expr) const {
  return expr.kind == ExprKind::Slot ? slots_[expr.slot].block_size : std::nullopt;
}

int64_t Host::pinned_block(int tunable) const {
  if (!options.assumptions.pinned_tunables.contains(tunable)) return 0;
  const auto at = static_cast<size_t>(tunable);
  if (at < options.block_sizes.size() && options.block_sizes[at] > 0)
    return options.block_sizes[at];
  return plan.tunables[at].fallback > 0 ? plan.tunables[at].fallback : kUsualBlock;
}

void Host::name_block_size(const Expr& expr, const std::string& name) {
  const std::optional<BlockSize> size = block_size_of(expr);
  if (size && slots_[expr.slot].name == "block") {
    plan.tunables[size->tunable].name = slots_[expr.slot].name = name;
  }
}

DType Host::index_dtype() const {
  return options.index_dtype.value_or(needs_wide_indices_ ? DType::I64 : DType::I32);
}

bool Host::is_narrow(const Expr& expr) {
  const Expr fits = both(less(integer(-kNarrowLimit), expr), less(expr, integer(kNarrowLimit)));
  if (const auto decided = decide(fits)) return *decided;
  if (example(fits) == 0) return false;
  check(fits, Code::Index, {{expr, " is too large for 32-bit index arithmetic"}},
        "set index_dtype=torch.int64");
  return true;
}

void Host::admit_index(const Expr& expr) {
  if (index_dtype() == DType::I64 || is_narrow(expr)) return;
  if (options.index_dtype) {
    throw error(Code::Index, fmt("the index {} is too large for int32", example(expr)))
        .help("leave index_dtype unset, or set it to torch.int64");
  }
  needs_wide_indices_ = true;
}

void Host::require_wide_indices(std::string_view what) {
  if (options.index_dtype == DType::I32) {
    throw error(Code::Index, fmt("{} needs 64-bit indices", what))
        .help("leave index_dtype unset, or set it to torch.int64");
  }
  needs_wide_indices_ = true;
}

}  // namespace deuteron::frontend
