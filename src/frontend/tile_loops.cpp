// Loops over ranges in device code: the root of a launch, and the loops within it.
#include <algorithm>
#include <numeric>
#include <utility>

#include "frontend/arithmetic.h"
#include "frontend/checked_launch.h"
#include "frontend/evaluator.h"
#include "frontend/operators.h"
#include "frontend/reductions.h"
#include "ir/evaluate.h"

namespace deuteron::frontend {
namespace {

/// For a bound that is loaded from memory.
constexpr int64_t kUnknownExtent = 1024;

/// For a loop over one tile of an axis whose block size is still open.
constexpr int64_t kUsualBlock = 128;

const ir::Range* loop_of(const Device& device, const ir::Value* value) {
  for (const ir::Range& loop : device.loops) {
    if (loop.position == value || loop.stop == value) return &loop;
  }
  return nullptr;
}

/// A likely value of an integer scalar; a loop's index counts as the loop's end.
std::optional<int64_t> estimate(const Device& device, const ir::Value* value, int budget = 8) {
  if (!ir::is_int(value->dtype()) || budget == 0) return std::nullopt;
  if (const auto known = fold(value)) return std::get<int64_t>(*known);
  if (const ir::Range* loop = loop_of(device, value))
    return estimate(device, loop->end, budget - 1);
  const ir::Op* op = value->def;
  if (op == nullptr) return value->owner == nullptr ? std::optional(value->hint) : std::nullopt;
  if (op->kind == OpKind::Cast) return estimate(device, op->operands[0], budget - 1);
  if (!ir::is_pointwise(op->kind) || op->operands.size() != 2) return std::nullopt;
  const std::optional<int64_t> a = estimate(device, op->operands[0], budget - 1);
  const std::optional<int64_t> b = estimate(device, op->operands[1], budget - 1);
  if (!a || !b) return op->kind == OpKind::Min ? (a ? a : b) : std::nullopt;
  return std::get<int64_t>(ir::evaluate(op->kind, DType::I64, *a, *b));
}

bool is_loaded(const ir::Value* value, int budget = 8) {
  if (value->def == nullptr || budget == 0) return false;
  const auto follows = [&](const ir::Value* operand) { return is_loaded(operand, budget - 1); };
  return value->is(OpKind::Load) || std::ranges::any_of(value->def->operands, follows);
}

int64_t estimate_extent(const Device& device, const ir::Range& range) {
  const ir::Range* outer = loop_of(device, range.begin);
  if (outer != nullptr && outer->stop == range.end && outer->axis != nullptr) {
    return outer->axis->block > 0 ? outer->axis->block
                                  : std::min(outer->axis->size_hint, kUsualBlock);
  }
  const std::optional<int64_t> end = estimate(device, range.end);
  if (!end) return kUnknownExtent;
  const int64_t extent = *end - estimate(device, range.begin).value_or(0);
  return extent > 0 ? extent : *end;
}

/// Enough to fill the device, together with the other ranges of the root.
int64_t worker_count(const Device& device, const std::vector<ir::Range>& others) {
  constexpr int64_t kWorkersPerProcessor = 4;
  int64_t count = kWorkersPerProcessor * device.host.options.processor_count;
  for (const ir::Range& range : others) {
    const int64_t stride = range.stride() > 0 ? range.stride() : kUsualBlock;
    count /= std::max<int64_t>(estimate_extent(device, range) / stride, 1);
  }
  return std::max<int64_t>(count, 1);
}

std::string index_name(const Node& target, size_t part, size_t count) {
  if (target.kind == Syntax::Name) return count == 1 ? target.text : fmt("{}{}", target.text, part);
  const bool is_named = target.children.size() == count && target[part].kind == Syntax::Name;
  return is_named ? target[part].text : fmt("i{}", part);
}

bool is_on_host(const Iteration& iteration, size_t part) {
  const Value& step = iteration.steps[part];
  return iteration.begins[part].is<Expr>() && iteration.ends[part].is<Expr>() &&
         (step.is<Expr>() || step.is<None>());
}

void check_direction(Context& context, const Iteration& iteration, size_t part) {
  if (iteration.kind != Iteration::Kind::Tile || !is_on_host(iteration, part)) return;
  const std::optional<int64_t> begin = as_int(iteration.begins[part].get<Expr>());
  const std::optional<int64_t> end = as_int(iteration.ends[part].get<Expr>());
  if (begin && end && *end < *begin) {
    throw context
        .error(Code::Loop, fmt("this loop ends at {}, before its start at {}", *end, *begin))
        .help("to loop over several dimensions, put their sizes in a list: dl.tile([m, n])");
  }
}

/// The bounds of the root are constants or parameters.
ir::Value* bound_of(Context& context, const Value& bound) {
  if (!bound.is<Expr>()) return context.index(bound, "a loop's bound");
  const Expr expr = context.host_int(bound, "a loop's bound");
  context.host.admit_index(expr);
  return context.device->parameter(expr, context.device->kernel.index_dtype);
}

ir::Axis* axis_for(Context& context, const Value& block_size, size_t part,
                   const std::string& name) {
  Device& device = *context.device;
  if (block_size.is<None>()) return device.tile_axis(static_cast<int>(part), name, 0);
  ir::Axis* axis = block_size.is<Expr>() ? device.registered_axis(block_size.get<Expr>()) : nullptr;
  if (axis != nullptr) return axis;
  const int64_t block = context.static_int(block_size, "a block size");
  if (block < 1)
    throw context.error(Code::Loop, fmt("a block size must be positive, not {}", block))
        .help("give 1 or more, or None to let the compiler choose");
  return device.tile_axis(static_cast<int>(part), name, block);
}

}  // namespace

/// One dimension of a loop. A step that the IR cannot take makes it count iterations instead.
struct Evaluator::LoopHeader {
  ir::Range range;
  std::string name;
  Value begin;  // None unless it counts iterations.
  Value step;
  std::optional<Tensor> lengths;  // Of a jagged loop.

  /// Moves into `opened`, the loop that was made from `range`, and gives what it yields.
  Value enter(Context& context, const ir::Range& opened) const {
    if (opened.axis != nullptr && context.device->loop_over(opened.axis) != nullptr) {
      throw context
          .error(Code::Loop,
                 fmt("loops that share the block size '{}' cannot be nested", opened.axis->name))
          .help("register a block size for each");
    }
    context.device->loops.push_back(opened);
    opened.position->name = name;
    if (lengths && lengths->rank() > 0) context.device->jagged[opened.axis] = *lengths;
    if (opened.axis != nullptr) return Tile{opened};
    const Term position{&context, weak_scalar(opened.position)};
    if (begin.is<None>()) return position.value;
    return weak_scalar(context.index(
        (Term{&context, begin} + position * Term{&context, step}).value, "a loop's index"));
  }
};

void Evaluator::launch(const Node& loop, const Iteration& iteration) {
  ++host_.launch_count;
  frame_->variables.erase(kBroken);
  Variables before = frame_->variables;
  for (const auto& [name, value] : before) {
    if (!value.is<Unbound>() && name != "_") frame_->host_names.insert(name);
  }
  // What the body reveals, such as a large global tensor, may call for wider indices.
  for (bool is_done = false; !is_done;) {
    Device device(host_, host_.plan.name);
    // What is known of an earlier attempt's loops speaks of that attempt's axes.
    within(loop, ++serial_, [&] {
      const Override on_device(context_.device, &device);
      run_arm(before, [&] { open_root(loop, iteration); });
    });
    budget_.check_size(device.kernel);
    is_done = device.kernel.index_dtype == host_.index_dtype();
    if (is_done) launch_checked(context_, device);
  }
  for_each_bound_name(loop, [&](const std::string& name) {
    if (frame_->host_names.contains(name)) return;
    before[name] = Unbound{"was bound in the device code of an earlier loop",
                           "store it in a tensor there, and read that", Code::HostCode};
  });
  frame_->variables = std::move(before);
  frame_->host_names.clear();
}

/// Dimensions whose bounds lie in tensors cannot belong to the root, and become loops within it.
/// The root then has a range of workers instead, who share the first of them.
void Evaluator::open_root(const Node& loop, const Iteration& iteration) {
  Device& device = *context_.device;
  std::vector<LoopHeader> headers;
  std::vector<ir::Range> ranges;
  for (size_t part = 0; part < iteration.ends.size(); ++part) {
    if (!is_on_host(iteration, part)) continue;
    headers.push_back(header_of(loop, iteration, part));
    ranges.push_back(headers.back().range);
  }
  const bool has_workers = ranges.size() < iteration.ends.size();
  if (has_workers) {
    ranges.push_back({device.kernel.index(0), device.kernel.index(worker_count(device, ranges))});
  }
  device.open(ranges);
  ranges = std::exchange(device.loops, {});
  Values indices(iteration.ends.size());
  for (size_t part = 0, next = 0; part < indices.size(); ++part) {
    if (!is_on_host(iteration, part)) continue;
    indices[part] = headers[next].enter(context_, ranges[next]);
    ++next;
  }
  if (has_workers) device.loops.emplace_back(ranges.back()).position->name = "worker";
  nest(loop, iteration, indices, has_workers ? &ranges.back() : nullptr);
}

Evaluator::LoopHeader Evaluator::header_of(const Node& loop, const Iteration& iteration,
                                           size_t part) {
  check_direction(context_, iteration, part);
  LoopHeader header{.name = index_name(loop[0], part, iteration.ends.size())};
  Value begin = iteration.begins[part];
  Value end = iteration.ends[part];
  const Value& step = iteration.steps[part];
  // Negative for any step that the IR cannot take.
  const int64_t literal =
      step.is<Expr>() ? as_int(host_.resolve(step.get<Expr>())).value_or(-1) : -1;
  if (iteration.kind == Iteration::Kind::Jagged) {
    header.lengths = end.get<Tensor>();
    std::vector<int> dims(header.lengths->rank());
    std::iota(dims.begin(), dims.end(), 0);
    end = reduce(*context_.device, OpKind::Max, *header.lengths, dims);
  }
  if (iteration.kind == Iteration::Kind::Tile || header.lengths) {
    header.range.axis = axis_for(context_, step, part, header.name);
  } else if (literal == 0) {
    throw context_.error(Code::Loop, "a range's step cannot be 0")
        .help("use another step, or leave it out");
  } else if (literal > 0) {
    header.range.step = literal;
  } else {
    // The dtype of a loaded bound may be too narrow for the distance, or lack a sign.
    const auto widened = [&](const Value& bound) -> Value {
      ir::Value* index = bound_of(context_, bound);
      return bound.is_scalar() ? bound : weak_scalar(index);
    };
    header.begin = widened(std::exchange(begin, integer(0)));
    const Term distance = Term{&context_, header.begin} - Term{&context_, widened(end)};
    header.step = widened(step);
    end = (-distance.floor_div(Term{&context_, header.step})).value;
  }
  if (begin.is<Expr>() && end.is<Expr>()) end = larger(begin.get<Expr>(), end.get<Expr>());
  header.range.begin = bound_of(context_, begin);
  header.range.end = bound_of(context_, end);
  // Of a loaded bound, the limit of a registered block size says more than any estimate.
  ir::Axis* axis = header.range.axis;
  if (axis != nullptr && (axis->size_hint <= 1 || !is_loaded(header.range.end))) {
    axis->size_hint = std::max(axis->size_hint, estimate_extent(*context_.device, header.range));
  }
  return header;
}

/// Opens a loop for each of `indices` that is still None. `workers` share the first of them.
void Evaluator::nest(const Node& loop, const Iteration& iteration, Values indices,
                     const ir::Range* workers) {
  const auto open =
      std::find_if(indices.begin(), indices.end(), [](const Value& x) { return x.is<None>(); });
  if (open == indices.end()) {
    run_body(loop, iteration.yields_tuples ? make_sequence(indices) : indices[0]);
    return;
  }
  const LoopHeader header = header_of(loop, iteration, open - indices.begin());
  const LoopBody body = [&](const Value& index) {
    *open = index;
    nest(loop, iteration, indices);
  };
  if (workers != nullptr) return share_out(loop, header, *workers, body);
  open_loop(loop, header, header.range, body);
}

/// Runs the iterations of `header` that lie in `range`.
void Evaluator::open_loop(const Node& loop, const LoopHeader& header, const ir::Range& range,
                          const LoopBody& body) {
  device_loop(loop, &range, [&](const ir::Loop& made) {
    ir::Range whole = made.range();
    whole.begin = header.range.begin;
    whole.end = header.range.end;
    body(header.enter(context_, whole));
  });
}

/// Each of n workers takes every n-th iteration.
void Evaluator::share_out(const Node& loop, const LoopHeader& header, const ir::Range& workers,
                          const LoopBody& body) {
  const ir::Range& whole = header.range;
  const auto term = [&](ir::Value* value) { return Term{&context_, weak_scalar(value)}; };
  const auto index = [&](const Term& x) { return context_.index(x.value, "a loop's bound"); };
  const auto cdiv = [](const Term& a, const Term& b) { return -(-a).apply(OpKind::FloorDiv, b); };
  const Term stride{&context_,
                    whole.axis != nullptr ? context_.size_of(whole.axis) : integer(whole.step)};
  const Term count = cdiv(term(whole.end) - term(whole.begin), stride);
  const LoopHeader rounds{.range = {context_.device->kernel.index(0),
                                    index(cdiv(count - term(workers.position), term(workers.end)))},
                          .name = "round"};
  open_loop(loop, rounds, rounds.range, [&](const Value& round) {
    const Term number = Term{&context_, round} * term(workers.end) + term(workers.position);
    const Term first = term(whole.begin) + number * stride;
    ir::Range one = whole;
    one.begin = index(first);
    one.end = index(first + stride.apply(OpKind::Min, term(whole.end) - first));
    open_loop(loop, header, one, body);
  });
}

}  // namespace deuteron::frontend
