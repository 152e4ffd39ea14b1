#include "frontend/indexing.h"

#include <algorithm>
#include <map>
#include <utility>

#include "frontend/arithmetic.h"
#include "frontend/host_views.h"

namespace deuteron::frontend {
namespace {

Slice full_slice() { return {{None{}, None{}, None{}}}; }

/// A sum of single elements, each with its factor. The constant term has the key null.
using Terms = std::map<const ir::Value*, int64_t>;

/// Whether two scalars are computed alike, as the two `i * n` of `i * n : i * n + 8` are.
bool is_same_number(const ir::Value* a, const ir::Value* b, int budget = 8) {
  if (a == b) return true;
  const ir::Op* left = a->def;
  const ir::Op* right = b->def;
  if (left == nullptr || right == nullptr || budget == 0 || left->kind != right->kind ||
      a->type != b->type || left->attrs != right->attrs) {
    return false;
  }
  return (ir::is_pointwise(left->kind) || left->kind == OpKind::BlockSize) &&
         std::equal(left->operands.begin(), left->operands.end(), right->operands.begin(),
                    [&](const ir::Value* x, const ir::Value* y) { return is_same_number(x, y, budget - 1); });
}

void add_terms(Terms& sum, const ir::Value* value, int64_t factor) {
  const auto operand = [&](int i) { return value->def->operands[i]; };
  if (const std::optional<int64_t> literal = value->as_int()) {
    sum[nullptr] += factor * *literal;
  } else if (value->is(OpKind::Add) || value->is(OpKind::Sub)) {
    add_terms(sum, operand(0), factor);
    add_terms(sum, operand(1), value->is(OpKind::Add) ? factor : -factor);
  } else if (value->is(OpKind::Mul) && (operand(0)->constant || operand(1)->constant)) {
    const int literal_at = operand(0)->constant ? 0 : 1;
    add_terms(sum, operand(1 - literal_at), factor * *operand(literal_at)->as_int());
  } else if (value->is(OpKind::Reshape) ||
             (value->is(OpKind::Cast) && is_wide_int(value->dtype()) && is_wide_int(operand(0)->dtype()))) {
    add_terms(sum, operand(0), factor);
  } else {
    const auto known = std::find_if(sum.begin(), sum.end(), [&](const auto& term) {
      return term.first != nullptr && is_same_number(term.first, value);
    });
    sum[known != sum.end() ? known->first : value] += factor;
  }
}

/// Whether the bounds follow Python's rules. The length of a slice is a constant, so one constant
/// bound makes the other one too.
bool fix_bounds(Host& host, Value& begin, Value& end) {
  const auto is_fixed = [&](const Value& bound) {
    return bound.is<None>() || (bound.is<Expr>() && is_constant(host.resolve(bound.get<Expr>())));
  };
  if (!is_fixed(begin) && !is_fixed(end)) return false;
  for (Value* bound : {&begin, &end}) {
    if (is_fixed(*bound) || !bound->is<Expr>()) continue;
    *bound = host.specialize(bound->get<Expr>()).value_or(bound->get<Expr>());
  }
  return is_fixed(begin) && is_fixed(end);
}

/// The axis of a range whose length is `sum` and whose start is `start`, if it scales a tile.
ir::Axis* scaled_tile(Device& device, const Terms& sum, const Terms& start) {
  const auto scaled = [&](ir::Axis* axis, int64_t factor) {
    Extent extent = extent_of({axis});
    extent.factor *= factor;
    return factor == 1 ? axis : axis_of(device, extent);
  };
  const auto factor_in = [](const Terms& terms, const ir::Value* value) {
    return terms.contains(value) ? terms.at(value) : 0;
  };
  for (const ir::Range& loop : device.loops) {
    const int64_t factor = factor_in(sum, loop.stop);
    if (loop.axis != nullptr && factor > 0 && sum == Terms{{loop.stop, factor}, {loop.position, -factor}}) {
      return scaled(loop.axis, factor);
    }
  }
  if (sum.size() != 1) return nullptr;
  const auto [value, factor] = *sum.begin();
  if (value == nullptr || !value->is(OpKind::BlockSize) || factor <= 0) return nullptr;
  ir::Axis* axis = value->def->get<Shape>("axis")[0];
  const ir::Range* loop = device.loop_over(axis);
  const bool follows_tile = loop != nullptr && factor_in(start, loop->position) == factor;
  return factor == 1 || axis->block == 0 || follows_tile ? scaled(axis, factor) : nullptr;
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
    throw context.error(Code::Index,
                        fmt("{} indices are too many for a tensor of rank {}", used, rank))
        .help("give at most one index for each dimension; a tuple of tiles counts as several");
  }
  items.insert(dots, rank - used, full_slice());
  return items;
}

Tensor index_tensor(Context& context, const Value& item) {
  const Tensor x = context.tensor(item);
  if (ir::is_int(x.dtype())) return x;
  throw context.error(Code::Index, fmt("an index tensor holds integers, not {}", torch_name(x.dtype())))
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
    slice.bounds[2] = integer(step);
    const Span span = clamp_slice(context.host, slice, size);
    return {context.index(span.begin, "a slice's start"), context.axis(span.length), step};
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
      x = narrow(x, dim, clamp_slice(context.host, *slice, x.sizes[dim]));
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
  const auto slice_of = [&](int64_t distance) {
    return context.device->slice(*as_int(trip_count(integer(0), integer(distance), integer(step))));
  };
  if (begin.is<Expr>() && end.is<Expr>()) {
    const Expr distance = context.host_int(end, "a bound") - context.host_int(begin, "a bound");
    if (const auto known = context.host.specialize(distance)) return slice_of(*as_int(*known));
    if (step == 1) return context.axis(distance);
  }
  Terms start;
  Terms sum;
  const ir::Value* first = context.index(begin, "a bound");
  add_terms(start, first, 1);
  add_terms(sum, first, -1);
  add_terms(sum, context.index(end, "a bound"), 1);
  std::erase_if(sum, [](const auto& term) { return term.second == 0; });
  if (ir::Axis* axis = step == 1 ? scaled_tile(*context.device, sum, start) : nullptr) return axis;
  int64_t distance = 0;
  for (const auto& [value, factor] : sum) {
    const std::optional<ir::Number> number = value == nullptr ? int64_t{1} : fold(value);
    if (!number) {
      throw context.error(Code::Index, "the length of this range is not known at compile time")
          .help(
              "write its end as start + n, for a constant or block size n, or loop over it with "
              "dl.tile");
    }
    distance += factor * std::get<int64_t>(*number);
  }
  return slice_of(distance);
}

ir::Value* first_index(Device& device, const Tile& tile) {
  if (tile.offset == nullptr) return tile.range.position;
  return device.emit(OpKind::Add, {tile.range.position, tile.offset});
}

}  // namespace deuteron::frontend
