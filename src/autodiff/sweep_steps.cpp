// The derivative of a recurrence, whose steps must be taken from the last to the first.
//
// Their states are computed again from checkpoints in registers. The steps are cut into about
// n^(1/L) stretches, each stretch likewise, and so on for L levels. A level keeps the state at the
// start of its stretch, and runs forward from there to the start of each part, the last one first.
// That takes L * n^(1 + 1/L) / 2 steps, and no memory.
#include <algorithm>

#include "autodiff/sweep.h"
#include "autodiff/term.h"
#include "passes/integer_facts.h"

namespace deuteron::autodiff {

using namespace ir;

namespace {

constexpr int64_t kPartsOfStretch = 8;
constexpr int kMostLevels = 4;
constexpr int64_t kLikelyBlock = 16;

int level_count(Loop loop) {
  if (loop.carry_count() == 0) return 1;
  const Range range = loop.range();
  int64_t steps = known_length(range).high / (range.stride() > 0 ? range.stride() : kLikelyBlock);
  // A step of a loop over tiles does more, and its states take more registers.
  const int most = range.axis != nullptr ? kMostLevels - 1 : kMostLevels;
  int levels = 1;
  for (; steps > kPartsOfStretch && levels < most; steps /= kPartsOfStretch) ++levels;
  return levels;
}

Term stride_of(Builder& builder, const Range& range) {
  Kernel& kernel = builder.kernel();
  if (range.stride() > 0) return {&builder, kernel.index(range.stride())};
  range.axis->observable = true;
  return {&builder, builder.block_size(range.axis, kernel.index_dtype)};
}

/// Rounded up, without overflow.
Term parts_of(const Term& count, const Term& length) {
  return (count - 1).apply(OpKind::FloorDiv, length) + 1;
}

/// The steps in a part at each level, from the innermost out.
std::vector<Value*> part_lengths(const Term& steps, int levels) {
  const Term size = steps.apply(OpKind::Max, steps.number(1)).to(DType::F32);
  const Term root = (size.apply(OpKind::Log2) * (1.0 / levels)).apply(OpKind::Exp2);
  const Term radix = (root + 0.75).to(steps.value->dtype());
  std::vector<Value*> lengths{steps.number(1).value};
  for (int level = 1; level < levels; ++level) {
    lengths.push_back((radix * radix.with(lengths.back())).value);
  }
  return lengths;
}

}  // namespace

std::vector<size_t> Sweeper::active_carries(Loop loop) const {
  std::vector<size_t> places;
  for (size_t i = 0; i < loop.carry_count(); ++i) {
    if (is_active_(loop.carried(i)) || is_active_(loop.op->results[i])) places.push_back(i);
  }
  return places;
}

Value* Sweeper::count_steps(Builder& builder, Loop loop) {
  if (!loop.is_endless()) {
    const Range range = loop.range();
    const Term begin{&builder, primals_(range.begin)};
    const Term end = begin.apply(OpKind::Max, begin.with(primals_(range.end)));
    return parts_of(end - begin, stride_of(builder, range)).value;
  }
  const Loop counter{
      clone(builder, loop.op, primals_, [&](Builder& inside, Op* op) { replay(inside, op); })};
  const size_t place = add_carry(builder.kernel(), counter, builder.kernel().index(0));
  Builder inside = builder.inside(counter.body());
  counter.next(place) = (Term{&inside, counter.carried(place)} + 1).value;
  return counter.op->results[place];
}

Value* Sweeper::position_of(Builder& builder, Loop loop, Value* step) const {
  const Term begin{&builder, primals_(loop.range().begin)};
  return (begin + begin.with(step) * stride_of(builder, loop.range())).value;
}

/// The states after the stretch, which is not the end of the loop.
Sweeper::Values Sweeper::advance(Builder& builder, Loop loop, const Stretch& stretch) {
  Values operands{
      position_of(builder, loop, stretch.first),
      position_of(builder, loop, builder.pointwise(OpKind::Add, {stretch.first, stretch.count}))};
  operands.insert(operands.end(), stretch.states.begin(), stretch.states.end());
  Op* copy = clone(builder, loop.op, primals_, [&](Builder& inside, Op* op) {
    if (op->kind != OpKind::Break) replay(inside, op);
  });
  copy->operands = operands;
  copy->attrs.erase("endless");
  return copy->results;
}

Sweeper::Values Sweeper::reverse_step(Builder& builder, Loop loop, const Stretch& step,
                                      const Values& later, Gradients& outer) {
  Range range = loop.range();
  const Term position{&builder, position_of(builder, loop, step.first)};
  const Term rest = position.with(primals_(range.end)) - position;
  range.begin = range.position = position.value;
  range.end = range.stop = (position + rest.apply(OpKind::Min, stride_of(builder, range))).value;
  // A loop of one trip gives the axis its mask.
  std::optional<OpenLoop> open;
  if (range.axis != nullptr) range = open.emplace(open_loop(builder, range, later)).loop.range();
  Builder inside = open ? open->inside : builder;

  const std::vector<size_t> places = active_carries(loop);
  std::vector<Gradient> seeds(loop.carry_count());
  for (size_t i = 0; i < places.size(); ++i) seeds[places[i]] = {later[i]};
  Gradients terms = sweep_body(inside, loop, range, step.states, seeds);
  Values earlier;
  for (const size_t place : places) {
    const Value* carried = loop.carried(place);
    const Gradient gradient = terms.of(carried);
    earlier.push_back(gradient.value != nullptr ? gradient.whole(inside)
                                                : filled(inside, gradient_type(carried), 0));
    terms.erase(carried);
  }
  if (!open) {
    outer = terms;
    return earlier;
  }
  open->loop.body().yields = earlier;
  earlier = open->loop.op->results;
  close_loop(builder, *open, terms, outer);
  return earlier;
}

Sweeper::Values Sweeper::reverse_stretch(Builder& builder, Loop loop, const Stretch& stretch,
                                         Values lengths, const Values& later, Gradients& outer) {
  Value* length = lengths.back();
  lengths.pop_back();
  Value* parts = parts_of({&builder, stretch.count}, {&builder, length}).value;
  OpenLoop open = open_loop(builder, {builder.kernel().index(0), parts}, later);
  Builder& inside = open.inside;
  const Term size{&inside, length};
  const Term skipped = (size.with(parts) - 1 - size.with(open.loop.range().position)) * size;
  const Stretch part{(size.with(stretch.first) + skipped).value,
                     size.apply(OpKind::Min, size.with(stretch.count) - skipped).value,
                     advance(inside, loop, {stretch.first, skipped.value, stretch.states})};
  const Values carried(open.loop.body().args.begin() + 2, open.loop.body().args.end());
  Gradients terms;
  open.loop.body().yields = lengths.empty()
                                ? reverse_step(inside, loop, part, carried, terms)
                                : reverse_stretch(inside, loop, part, lengths, carried, terms);
  Values earlier = open.loop.op->results;
  close_loop(builder, open, terms, outer);
  return earlier;
}

void Sweeper::reverse_recurrence(Builder& builder, Loop loop, Gradients& gradients) {
  const std::vector<size_t> places = active_carries(loop);
  Values later;
  for (const size_t place : places) {
    const Value* result = loop.op->results[place];
    const Gradient gradient = gradients.of(result);
    later.push_back(gradient.value != nullptr ? gradient.whole(builder)
                                              : filled(builder, gradient_type(result), 0));
  }
  const Values results = primals_(loop.op->results);
  const Stretch whole{builder.kernel().index(0), count_steps(builder, loop),
                      primals_({loop.op->operands.begin() + 2, loop.op->operands.end()})};
  const Values lengths = part_lengths({&builder, whole.count}, level_count(loop));
  const Values earlier = reverse_stretch(builder, loop, whole, lengths, later, gradients);
  // The copies of stretches have taken their place, and a loop around this one may yield them.
  primals_.set(loop.op->results, results);
  for (size_t i = 0; i < places.size(); ++i) {
    add(builder, gradients, loop.init(places[i]), {earlier[i]});
  }
}

}  // namespace deuteron::autodiff
