#include "cpu/emitter.h"

#include <algorithm>

#include "cpu/expressions.h"
#include "cpu/line_emitter.h"
#include "cpu/nest.h"
#include "cpu/nest_emitter.h"
#include "cpu/storage.h"
#include "ir/views.h"
#include "passes/integer_facts.h"
#include "support/math.h"

namespace deuteron::cpu {
namespace {

using namespace ir;
using Texts = std::vector<std::string>;

bool is_zeros(const Value* value) {
  while (value->is(OpKind::Broadcast)) value = value->def->operands[0];
  return value->as_int() == 0 || value->as_float() == 0.0;
}

class Emitter {
 public:
  Emitter(const Kernel& kernel, const Target& target, const std::set<const Axis*>& whole_axes)
      : kernel_(kernel), uses_(kernel), plan_(kernel), scope_{target}, out_(scope_.out) {
    scope_.whole_axes = whole_axes;
  }

  Program run(const Schedule& schedule) {
    const std::string body = out_.fresh_name("iterations");
    const std::string entry = out_.fresh_name("deuteron_" + kernel_.name);
    constexpr std::string_view kParameters = "void* const* tensors, const i64* scalars";
    out_.line("namespace dl {\n");
    out_.block(
        fmt("DL_NOINLINE void {}({}, char* scratch, i64 first, i64 last)", body, kParameters), [&] {
          define_tensors();
          define_scalars();
          define_lengths();
          iterate_root();
        });
    out_.line("");
    out_.block(fmt("extern \"C\" i64 {}({})", entry, kParameters), [&] {
      define_scalars();
      const bool uneven = !ops_of_kind(kernel_.root, OpKind::For).empty() ||
                          !ops_of_kind(kernel_.root, OpKind::If).empty();
      out_.line("const i64 count = {};", join(ranges(kernel_.root), " * ", [&](const Range& range) {
                  return trip_count(range);
                }));
      out_.line("return launch({}, tensors, scalars, count, {}, {}, {});", body, schedule.grain,
                uneven ? "true" : "false", scope_.scratch_bytes);
    });
    out_.line("\n}  // namespace dl");
    return {entry, out_.text(), scope_.scratch_bytes};
  }

 private:
  void define_tensors() {
    for (size_t i = 0; i < kernel_.tensors.size(); ++i) {
      const Tensor* tensor = kernel_.tensors[i];
      const std::string type = memory_type(tensor->dtype);
      const std::string& name = scope_.tensors[tensor] = out_.fresh_name(tensor->name);
      out_.line("{}* const {} = ({}*)tensors[{}];", type, name, type, i);
    }
  }

  void define_scalars() {
    for (size_t i = 0; i < kernel_.scalars.size(); ++i) {
      const Value* scalar = kernel_.scalars[i];
      define(scalar,
             fmt(is_float(scalar->dtype()) ? "bit_cast<f64>(scalars[{}])" : "scalars[{}]", i));
    }
  }

  void define_lengths() {
    for (const Axis* axis : kernel_.axes) {
      if (axis->length != nullptr)
        scope_.extents[axis] = {fmt("i64({})", scope_.text(axis->length))};
    }
  }

  void define(const Value* scalar, const std::string& expression) {
    const std::string& name = scope_.values[scalar] = out_.fresh_name(scalar->name);
    out_.line("const {} {} = {};", scalar->dtype(), name, expression);
  }

  /// An unset variable or buffer that can hold `value`.
  std::string new_home(const Value* value) {
    if (!value->is_scalar())
      return scope_.new_buffer(value->name, value->dtype(), element_count(value->type));
    const std::string name = out_.fresh_name(value->name);
    out_.line("{} {};", value->dtype(), name);
    return name;
  }

  /// Where an op puts its result: straight where a yield would copy it, if possible.
  std::string home_of(const Value* result) {
    const auto found = destinations_.find(result);
    return found != destinations_.end() ? found->second : new_home(result);
  }

  void assign(const std::string& home, const Value* value) {
    if (scope_.has(value) && scope_.text(value) == home) return;
    if (value->is_scalar()) return out_.line("{} = {};", home, scope_.text(value));
    emit_fill(scope_, value, home);
  }

  /// Prints a region whose yields go to `homes`.
  void emit(const Region& region, const Texts& homes) {
    for (size_t i = 0; i < homes.size(); ++i) {
      const Value* yield = region.yields[i];
      const bool is_local = std::count(region.ops.begin(), region.ops.end(), yield->def) > 0;
      if (is_local && !yield->is_scalar()) destinations_.emplace(yield, homes[i]);
    }
    for (size_t i = 0; i < region.ops.size(); ++i) {
      // A stored tile is filled by the same nest that first reduces it.
      const Op* next = i + 1 < region.ops.size() ? region.ops[i + 1] : nullptr;
      const bool waits = next != nullptr && next->kind == OpKind::Reduce &&
                         next->operands[0]->def == region.ops[i] && is_lanewise(region.ops[i]);
      if (!waits) emit(region.ops[i]);
    }
    for (size_t i = 0; i < homes.size(); ++i) assign(homes[i], region.yields[i]);
  }

  void emit(Op* op) {
    if (is_lanewise(op)) return lanewise(op->result());
    out_.quote(op->loc);
    // clang-format off
    switch (op->kind) {
      case OpKind::Reshape: scope_.values[op->result()] = scope_.text(op->operands[0]); return;
      case OpKind::Store: return emit_store(scope_, op);
      case OpKind::Atomic: return atomic(op);
      case OpKind::Scan: case OpKind::Fold: return combination({op});
      case OpKind::Sort: return emit_sort(scope_, op, define_results(op));
      case OpKind::Print: return emit_print(scope_, op);
      case OpKind::Break: return out_.line("if ({}) break;", scope_.text(op->operands[0]));
      case OpKind::Reduce: return reduce(op);
      case OpKind::Dot: return dot(op);
      case OpKind::For: return loop({op});
      case OpKind::If: return branch(op);
      default: internal_error(fmt("the CPU emitter cannot print {}", op->kind));
    }
    // clang-format on
  }

  void lanewise(const Value* value) {
    if (plan_.is_fused(value)) return;
    const std::string home = value->is_scalar() ? emit_scalar(scope_, value) : home_of(value);
    if (!value->is_scalar()) assign(home, value);
    scope_.values[value] = home;
  }

  Texts define_results(const Op* op) {
    Texts homes;
    for (const Value* result : op->results)
      homes.push_back(scope_.values[result] = home_of(result));
    return homes;
  }

  void atomic(Op* op) {
    emit_atomic(scope_, op, uses_.of(op->result()).empty() ? "" : define_results(op)[0]);
  }

  void combination(Combination view) {
    emit_combination(scope_, view, define_results(view.op), [&] { emit(view.body(), {}); });
  }

  void reduce(const Op* op) {
    const Value* operand = op->operands[0];
    const bool fills = !plan_.is_fused(operand) && !scope_.has(operand);
    const std::string operand_home = fills ? home_of(operand) : "";
    const std::string home = home_of(op->result());
    emit_reduce(scope_, op, home, operand_home);
    if (fills) scope_.values[operand] = operand_home;
    scope_.values[op->result()] = home;
  }

  void dot(const Op* op) {
    const Type& type = op->result()->type;
    const Value* left = op->operands[0];
    const Value* acc = op->operands[2];
    const Axis* batch = type.rank() == 3 ? type.axes[0] : nullptr;
    const Axis* m = type.axes[type.rank() - 2];
    const Axis* n = type.axes.back();
    const Axis* k = left->type.axes.back();
    const RegisterBlock block =
        pick_register_block(scope_.target, type.dtype, most_lanes(m), most_lanes(n));

    const int64_t packed_lanes =
        (batch != nullptr ? batch->block : 1) * k->block * round_up(n->block, block.columns());
    const std::string b = scope_.new_buffer("packed", type.dtype, packed_lanes);
    emit_pack(scope_, op->operands[1], b, block.columns());
    const std::string c = home_of(op->result());
    if (!is_zeros(acc) && !scope_.has(acc)) assign(c, acc);
    const std::string from = is_zeros(acc) ? "nullptr" : scope_.has(acc) ? scope_.text(acc) : c;

    out_.quote(op->loc);
    out_.line("Dot<{}, {}, {}, {}, {}, {}, {}>::run({}, {}, {}, {}, {}, {}, {}, {});", type.dtype,
              block.lanes, block.rows, block.vectors, m->block, n->block, k->block,
              scope_.text(left), b, from, c, batch != nullptr ? lanes(batch) : "1", lanes(m),
              lanes(n), lanes(k));
    scope_.values[op->result()] = c;
  }

  std::string lanes(const Axis* axis) const { return scope_.extent(axis).text; }
  int64_t most_lanes(const Axis* axis) const {
    return scope_.extent(axis).constant.value_or(axis->block);
  }

  std::string trip_count(const Range& range) const {
    return fmt("trip_count({}, {}, {})", scope_.text(range.begin), scope_.text(range.end),
               range.stride());
  }

  /// Defines a range's values, and its axis's extent, in the iteration at `position` (an i64).
  void enter(const Range& range, const std::string& position) {
    define(range.position, position);
    define(range.stop, fmt("min<i64>(i64({}) + {}, {})", scope_.text(range.position),
                           range.stride(), scope_.text(range.end)));
    scope_.extents.erase(range.axis);
    if (range.axis == nullptr || is_always_full(range)) return;
    if (const Bounds length = known_length(range);
        length.low == length.high && length.low > 0 && length.low < range.stride()) {
      scope_.extents[range.axis] = Extent::of(length.low);
      return;
    }
    const std::string name = out_.fresh_name(range.axis->name + "_lanes");
    out_.line("const i64 {} = {} - {};", name, scope_.text(range.stop),
              scope_.text(range.position));
    scope_.extents[range.axis] = {name};
  }

  /// Iterations are numbered in row-major order.
  void iterate_root() {
    const std::vector<Range> all = ranges(kernel_.root);
    out_.quote(kernel_.root->loc);
    out_.block("for (i64 iteration = first; iteration < last; ++iteration)", [&] {
      out_.line("i64 rest = iteration;");
      for (size_t i = all.size(); i-- > 0;) {
        const std::string trip = i > 0 ? fmt("rest % {}", trip_count(all[i])) : "rest";
        enter(all[i], fmt("{} + {} * {}", scope_.text(all[i].begin), trip, all[i].stride()));
        if (i > 0) out_.line("rest /= {};", trip_count(all[i]));
      }
      emit(kernel_.body(), {});
    });
  }

  /// A carry that cannot be updated in place has two homes, which trade places after each trip.
  void loop(Loop loop) {
    Texts homes;
    Texts next_homes;
    for (size_t i = 0; i < loop.carry_count(); ++i) {
      const Value* carried = loop.carried(i);
      homes.push_back(new_home(carried));
      const bool in_place = !carried->is_scalar() && plan_.updates_in_place(loop, i);
      next_homes.push_back(in_place ? homes[i] : new_home(carried));
      assign(homes[i], loop.init(i));
      scope_.values[carried] = scope_.values[loop.op->results[i]] = homes[i];
    }
    const Range range = loop.range();
    const std::string at = out_.fresh_name("at");
    out_.quote(loop.op->loc);
    const auto outer_extents = scope_.extents;
    const std::string head = loop.is_endless() ? fmt("for (u64 {} = 0;; ++{})", at, at)
                                               : fmt("for (i64 {} = {}; {} < {}; {} += {})", at,
                                                     scope_.text(range.begin), at,
                                                     scope_.text(range.end), at, range.stride());
    out_.block(head, [&] {
      if (!loop.is_endless()) {
        enter(range, at);
      } else if (!ops_of_kind(loop.op, OpKind::Atomic).empty()) {
        out_.line("take_turns({});", at);
      }
      emit(loop.body(), next_homes);
      for (size_t i = 0; i < homes.size(); ++i) {
        if (homes[i] != next_homes[i]) out_.line("swap({}, {});", homes[i], next_homes[i]);
      }
    });
    scope_.extents = outer_extents;
  }

  void branch(const Op* op) {
    Texts homes;
    for (const Value* result : op->results) homes.push_back(new_home(result));
    out_.block(fmt("if ({})", scope_.text(op->operands[0])), [&] { emit(op->regions[0], homes); });
    if (!homes.empty() || !op->regions[1].ops.empty()) {
      out_.block("else", [&] { emit(op->regions[1], homes); });
    }
    for (size_t i = 0; i < homes.size(); ++i) scope_.values[op->results[i]] = homes[i];
  }

  const Kernel& kernel_;
  Uses uses_;
  StoragePlan plan_;
  Scope scope_;
  CodeWriter& out_;
  std::unordered_map<const Value*, std::string> destinations_;
};

}  // namespace

Program emit(const Kernel& kernel, const Target& target, const Schedule& schedule,
             const std::set<const Axis*>& whole_axes) {
  return Emitter(kernel, target, whole_axes).run(schedule);
}

}  // namespace deuteron::cpu
