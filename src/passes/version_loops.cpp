#include "passes/version_loops.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <set>
#include <vector>

#include "ir/rewrite.h"
#include "passes/effects.h"
#include "passes/simplify.h"

namespace deuteron {

using namespace ir;

namespace {

/// The ops of a region from one loop to the last that loads again what that one loads.
struct Span {
  Region* region;
  ptrdiff_t first;
  ptrdiff_t end;

  Range range() const { return Loop{region->ops[first]}.range(); }
};

bool runs_over(Op* op, const Range& range) {
  if (op->kind != OpKind::For) return false;
  const Range own = Loop{op}.range();
  return own.axis == range.axis && own.begin == range.begin && own.end == range.end;
}

/// Whether an op would mean something else inside a loop over `axis`.
bool sees_mask(Op* op, const Axis* axis) {
  return contains(
      op, [&](const Op* inner) { return has_axis(inner, axis) || inner->kind == OpKind::Break; });
}

std::set<const Tensor*> tensors_streamed(Op* loop, const std::set<int>& written) {
  std::set<const Tensor*> tensors;
  for (Op* op : loop->regions[0].ops) {
    if (op->kind == OpKind::Load && has_axis(op, Loop{loop}.range().axis) &&
        !written.contains(Access{op}.tensor()->storage))
      tensors.insert(Access{op}.tensor());
  }
  return tensors;
}

std::optional<Span> span_from(Region& region, ptrdiff_t first, const std::set<int>& written) {
  Op* loop = region.ops[first];
  if (loop->kind != OpKind::For) return std::nullopt;
  const Range range = Loop{loop}.range();
  if (range.axis == nullptr || (range.begin->constant && range.end->constant)) return std::nullopt;
  const std::set<const Tensor*> tensors = tensors_streamed(loop, written);
  const auto is_known = [&](const Tensor* tensor) { return tensors.contains(tensor); };
  std::optional<Span> span;
  for (ptrdiff_t i = first + 1; i < std::ssize(region.ops); ++i) {
    Op* op = region.ops[i];
    if (!runs_over(op, range)) {
      if (sees_mask(op, range.axis)) break;
    } else if (std::ranges::any_of(tensors_streamed(op, written), is_known)) {
      span = Span{&region, first, i + 1};
    }
  }
  return span;
}

/// In program order, and none within another.
void find_spans(Region& region, const std::set<int>& written, std::vector<Span>& spans) {
  for (ptrdiff_t i = 0; i < std::ssize(region.ops); ++i) {
    if (const std::optional<Span> span = span_from(region, i, written)) {
      spans.push_back(*span);
      i = span->end - 1;
    } else {
      for (Region& inner : region.ops[i]->regions) find_spans(inner, written, spans);
    }
  }
}

std::vector<Span> spans_of(const Kernel& kernel) {
  std::vector<Span> spans;
  if (!has_fence(kernel.root)) find_spans(kernel.body(), storages_written(kernel.root), spans);
  return spans;
}

/// Appends `ops` as one trip of one loop, and gives what then stands for their `results`.
std::vector<Value*> single_trip(Builder builder, const Range& range, const std::vector<Op*>& ops,
                                const std::vector<Value*>& results) {
  std::vector<Value*> zeros;
  for (const Value* result : results) {
    Value* zero = builder.kernel().constant(result->dtype(), int64_t{0});
    zeros.push_back(result->is_scalar() ? zero : builder.splat(zero, result->type.axes));
  }
  const Loop trip = builder.loop(range, zeros);
  trip.range().position->name = range.position->name;
  builder = builder.inside(trip.body());
  ValueMap map;
  for (Op* op : ops) {
    if (!runs_over(op, range)) {
      clone(builder, op, map);
      continue;
    }
    const Region& body = op->regions[0];
    std::vector<Value*> args = map(op->operands);
    std::copy_n(trip.body().args.begin(), 2, args.begin());
    map.set(body.args, args);
    for (const Op* inner : body.ops) clone(builder, inner, map);
    map.set(op->results, map(body.yields));
  }
  trip.body().yields = map(results);
  return trip.op->results;
}

void version(Kernel& kernel, const Span& span) {
  using enum OpKind;
  const Range range = span.range();
  std::vector<Op*>& ops = span.region->ops;
  const std::vector<Op*> loops(ops.begin() + span.first, ops.begin() + span.end);
  const std::vector<Op*> rest(ops.begin() + span.end, ops.end());
  std::vector<Value*> results;
  for (const Op* op : loops) results.insert(results.end(), op->results.begin(), op->results.end());

  ops.resize(span.first);
  Builder builder(kernel, ops, loops[0]->loc);
  Value* fits = builder.pointwise(
      Le, {builder.pointwise(Sub, {range.end, range.begin}), kernel.index(range.stride())});
  Op* branch = builder.begin_if(
      builder.pointwise(And, {builder.pointwise(Lt, {range.begin, range.end}), fits}));
  branch->regions[0].yields =
      single_trip(builder.inside(branch->regions[0]), range, loops, results);
  branch->regions[1].ops = loops;
  branch->regions[1].yields = results;
  builder.finish_if(branch);

  ValueMap map;
  map.set(results, branch->results);
  for (Op* op : rest) replace_uses(builder.append(op), map);
  span.region->yields = map(span.region->yields);
}

/// The `LogSumExp` beside `op` whose weights `op` computes again, as `exp(scores - top)`.
std::optional<LogSumExp> source_of_weights(const Op* op, const Uses& uses) {
  if (op->kind != OpKind::Exp || !op->operands[0]->is(OpKind::Sub)) return std::nullopt;
  const Op* difference = op->operands[0]->def;
  Value* top = difference->operands[1];
  const Op* spread = top->is(OpKind::Broadcast) ? top->def : nullptr;
  if (spread != nullptr) top = spread->operands[0];
  if (!top->is(OpKind::LogSumExp) || uses.parent(top->def) != uses.parent(op)) return std::nullopt;
  const LogSumExp source{top->def};
  const Ints kept = dims_without(source.scores()->type.rank(), source.dim());
  const bool is_same = top == source.top() && difference->operands[0] == source.scores() &&
                       source.scale() == 1 && source.gain() == 1 &&
                       (spread == nullptr ? kept.empty() : spread->get<Ints>("dims") == kept);
  return is_same ? std::optional(source) : std::nullopt;
}

/// Else the scores and their masked copy would both stay in registers.
void reuse_weights(Kernel& kernel) {
  const Uses uses(kernel);
  rewrite(kernel, [&](const Op* op, Builder& builder, ValueMap& map) {
    const std::optional<LogSumExp> source = source_of_weights(op, uses);
    if (!source) return false;
    // A running one gives 0 under a top of -inf.
    const DType dtype = op->result()->dtype();
    Value* top = op->operands[0]->def->operands[1];
    Value* is_empty = builder.pointwise(OpKind::Eq, {top, kernel.constant(dtype, -HUGE_VAL)});
    map.set(op->result(),
            builder.pointwise(OpKind::Select,
                              {is_empty, kernel.constant(dtype, std::nan("")), source->weights()}));
    return true;
  });
}

}  // namespace

void version_loops(Kernel& kernel) {
  const std::vector<Span> spans = spans_of(kernel);
  // From the last, so that the places of the others hold.
  std::for_each(spans.rbegin(), spans.rend(), [&](const Span& span) { version(kernel, span); });
  simplify(kernel);
  reuse_weights(kernel);
  simplify(kernel);
}

const Axis* axis_read_again(const Kernel& kernel) {
  const std::vector<Span> spans = spans_of(kernel);
  return spans.empty() ? nullptr : spans[0].range().axis;
}

}  // namespace deuteron
