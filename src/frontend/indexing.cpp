#include "frontend/indexing.h"

#include <algorithm>
#include <utility>

#include "frontend/arithmetic.h"
#include "frontend/host_views.h"
#include "frontend/polynomial.h"

namespace deuteron::frontend {
namespace {

Slice full_slice() { return {{None{}, None{}, None{}}}; }

/// Whether the bounds follow Python's rules. Those made of sizes and globals do, and one such bound
/// makes the other one a constant, since the length of a slice depends on nothing else.
bool fix_bounds(Host& host, Value& begin, Value& end) {
  const auto is_fixed = [&](const Value& bound) {
    return bound.is<Expr>() ? host.means_constant(bound.get<Expr>()) : bound.is<None>();
  };
  if (!is_fixed(begin) && !is_fixed(end)) return false;
  for (Value* bound : {&begin, &end}) {
    if (is_fixed(*bound) || !bound->is<Expr>()) continue;
    *bound = host.specialize(bound->get<Expr>()).value_or(bound->get<Expr>());
  }
  return is_fixed(begin) && is_fixed(end);
}

/// `end - begin`, as a constant if the terms of the two cancel.
Expr distance_between(const Expr& begin, const Expr& end) {
  std::vector<std::pair<Expr, int>> open{{end, 1}, {begin, -1}};
  std::vector<std::pair<Expr, int>> terms;
  Expr rest = integer(0);
  while (!open.empty()) {
    const std::pair<Expr, int> term = open.back();
    open.pop_back();
    const Expr& x = term.first;
    const auto opposite = std::find(terms.begin(), terms.end(), std::pair(x, -term.second));
    if (is_constant(x)) {
      rest = rest + x * integer(term.second);
    } else if (x.kind == ExprKind::Apply && (x.op == OpKind::Add || x.op == OpKind::Sub)) {
      open.emplace_back(x.operands[0], term.second);
      open.emplace_back(x.operands[1], x.op == OpKind::Add ? term.second : -term.second);
    } else if (opposite != terms.end()) {
      terms.erase(opposite);
    } else {
      terms.push_back(term);
    }
  }
  return terms.empty() ? rest : end - begin;
}

/// The axis of a range over `distance` elements, which may be negative.
ir::Axis* stepped_axis(Context& context, const Expr& distance, int64_t step) {
  const Expr length = step == 1 ? distance : trip_count(integer(0), distance, integer(step));
  if (context.host.decide(at_most(length, integer(0))) == true) return empty_axis();
  return context.axis(length);
}

/// A bound of a slice by Python's rules. Guards pick the rule, so that equal lengths look equal.
Expr clamped(Context& context, const Value& bound, const Expr& size, const Expr& fallback) {
  if (bound.is<None>()) return fallback;
  if (bound.get<Expr>().type != DType::I64) context.wrong_type("a slice's bound", "an int", bound);
  const auto pick = [&](const Expr& condition, const Expr& a, const Expr& b) {
    const std::optional<bool> holds = context.host.decide(condition);
    return holds ? (*holds ? a : b) : choose(condition, a, b);
  };
  const Expr zero = integer(0);
  const Expr given = context.host.resolve(bound.get<Expr>());
  const std::optional<bool> is_negative = context.host.decide(less(given, zero));
  if (is_negative == true) return pick(less(given + size, zero), zero, given + size);
  const Expr cut = as_int(given) == 0 ? zero : pick(at_most(given, size), given, size);
  return is_negative ? cut : choose(less(given, zero), larger(given + size, zero), cut);
}

/// The axis of a range over `length` elements from `start` on, if it is a tile or a multiple of
/// one.
ir::Axis* scaled_tile(Device& device, const Polynomial& length, const Polynomial& start,
                      int64_t step) {
  const auto scaled = [&](ir::Axis* axis, int64_t factor) -> ir::Axis* {
    if (factor % step != 0) return nullptr;
    Extent extent = extent_of({axis});
    extent.factor *= factor / step;
    return factor == step ? axis : axis_of(device, extent);
  };
  // A range that ends less than a step early has as many lanes.
  std::vector<Polynomial::Term> terms = length.terms();
  std::erase_if(terms, [&](const Polynomial::Term& term) {
    return term.values.empty() && term.factor < 0 && term.factor > -step;
  });
  for (const ir::Range& loop : device.loops) {
    const int64_t factor = length.factor_of(loop.stop);
    const bool spans_tile =
        terms.size() == 2 && factor > 0 && length.factor_of(loop.position) == -factor;
    if (loop.axis != nullptr && spans_tile) return scaled(loop.axis, factor);
  }
  if (terms.size() != 1 || terms[0].values.size() != 1) return nullptr;
  const int64_t factor = terms[0].factor;
  if (!terms[0].values[0]->is(OpKind::BlockSize) || factor <= 0) return nullptr;
  ir::Axis* axis = terms[0].values[0]->def->get<Shape>("axis")[0];
  const ir::Range* loop = device.loop_over(axis);
  const bool follows_tile = loop != nullptr && start.factor_of(loop->position) == factor;
  return factor == 1 || axis->block == 0 || follows_tile ? scaled(axis, factor) : nullptr;
}

/// A factor in the length of a range, as the host knows it.
Expr on_host(Context& context, ir::Value* value) {
  if (const std::optional<Expr> source = context.device->source_of(value)) return *source;
  try {
    return integer(context.static_int(weak_scalar(value), "a length"));
  } catch (const Error&) {
    throw context.error(Code::Index, "the length of this range is not known at compile time")
        .help(
            "write its end as start + n, for a constant or block size n, or loop over it with "
            "dl.tile");
  }
}

}  // namespace

bool is_full_slice(const Value& value) { return value.is<Slice>() && same(value, full_slice()); }

Values expand_subscript(Context& context, const Value& subscript, int rank) {
  Values items;
  for (const Value& item : context.one_or_more(subscript)) {
    for (const Value& part : context.one_or_more(item)) {
      if (item.is<Sequence>() && !part.is<Tile>()) {
        context.wrong_type("a sequence within a subscript", "a tuple of tiles", item);
      }
      items.push_back(part);
    }
  }
  auto dots =
      std::find_if(items.begin(), items.end(), [](const Value& x) { return x.is<Ellipsis>(); });
  if (dots != items.end()) dots = items.erase(dots);
  if (std::any_of(dots, items.end(), [](const Value& x) { return x.is<Ellipsis>(); })) {
    throw context.error(Code::Index, "a subscript can have only one '...'")
        .help("write ':' for the dimensions of the others");
  }
  const auto used =
      std::count_if(items.begin(), items.end(), [](const Value& x) { return !x.is<None>(); });
  if (used > rank) {
    throw context
        .error(Code::Index, fmt("{} indices are too many for a tensor of rank {}", used, rank))
        .help("give at most one index for each dimension; a tuple of tiles counts as several");
  }
  items.insert(dots, rank - used, full_slice());
  return items;
}

Tensor index_tensor(Context& context, const Value& item) {
  const Tensor x = context.tensor(item);
  if (ir::is_int(x.dtype())) return x;
  throw context
      .error(Code::Index, fmt("an index tensor holds integers, not {}", torch_name(x.dtype())))
      .help(x.dtype() == DType::Bool
                ? "to pick lanes, use torch.where or the extra_mask of dl.load and dl.store"
                : "convert it with .long()");
}

SliceLanes slice_lanes(Context& context, Slice slice, const Expr& size) {
  const bool is_fixed = fix_bounds(context.host, slice.bounds[0], slice.bounds[1]);
  const int64_t step =
      slice.bounds[2].is<None>() ? 1 : context.static_int(slice.bounds[2], "a slice's step");
  if (step <= 0) {
    throw context.error(Code::Index, "the step of a tensor's slice must be positive")
        .help("reverse a dimension with torch.flip");
  }
  if (is_fixed) {
    const Expr begin = clamped(context, slice.bounds[0], size, integer(0));
    const Expr end = clamped(context, slice.bounds[1], size, size);
    return {context.index(begin, "a slice's start"),
            stepped_axis(context, distance_between(begin, end), step), step};
  }
  const Value begin = slice.bounds[0].is<None>() ? integer(0) : slice.bounds[0];
  const Value end = slice.bounds[1].is<None>() ? size : slice.bounds[1];
  return {context.index(begin, "a slice's start"), range_axis(context, begin, end, step), step};
}

HostTensor subscript_view(Context& context, HostTensor x, const Value& subscript) {
  if (subscript.is<Sequence>() && subscript.get<Sequence>().kind == Sequence::Kind::List) {
    context.require_device("indexing a tensor by a list");
  }
  int dim = 0;
  for (const Value& item : expand_subscript(context, subscript, x.rank())) {
    if (item.is<None>()) {
      x = unsqueeze(x, dim++);
    } else if (const auto* slice = item.as<Slice>()) {
      Span span = clamp_slice(context.host, *slice, x.sizes[dim]);
      const auto* begin = slice->bounds[0].as<Expr>();
      const auto* end = slice->bounds[1].as<Expr>();
      if (begin != nullptr && end != nullptr && as_int(distance_between(*begin, *end)) == 1 &&
          !context.host.depends_on_inputs_alone(span.length)) {
        span.length = smaller(span.length, integer(1));  // See `is_at_most_one`.
      }
      x = narrow(x, dim, span);
      ++dim;
    } else if (item.is<Expr>() && item.get<Expr>().type == DType::I64) {
      x = select(context.host, x, dim, item.get<Expr>());
    } else {
      context.require_device(fmt("indexing a tensor by {}", describe(item)));
    }
  }
  return x;
}

ir::Axis* range_axis(Context& context, const Value& begin, const Value& end, int64_t step) {
  const auto axis_over = [&](const Expr& distance) {
    const bool varies = context.host.has_run_time_size(distance);
    return stepped_axis(
        context, varies ? distance : context.host.specialize(distance).value_or(distance), step);
  };
  if (begin.is<Expr>() && end.is<Expr>()) {
    const Expr first = context.host_int(begin, "a bound");
    return axis_over(distance_between(first, context.host_int(end, "a bound")));
  }
  const Polynomial start(context.index(begin, "a bound"));
  const Polynomial length = Polynomial(context.index(end, "a bound")) - start;
  if (ir::Axis* axis = step > 0 ? scaled_tile(*context.device, length, start, step) : nullptr)
    return axis;
  Expr distance = integer(0);
  for (const Polynomial::Term& term : length.terms()) {
    Expr summand = integer(term.factor);
    for (ir::Value* value : term.values) summand = summand * on_host(context, value);
    distance = distance + summand;
  }
  return axis_over(distance);
}

ir::Value* first_index(Device& device, const Tile& tile) {
  if (tile.offset == nullptr) return tile.range.position;
  return device.emit(OpKind::Add, {tile.range.position, tile.offset});
}

Tensor tile_indices(Device& device, const Tile& tile) {
  const Tensor first = splat(first_index(device, tile), {});
  return map(device, OpKind::Add, {first, iota(device, tile.range.axis, first.dtype())});
}

}  // namespace deuteron::frontend
