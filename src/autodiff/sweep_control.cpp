// The derivatives of branches, and of loops that only sum.
#include <algorithm>
#include <array>

#include "autodiff/sweep.h"

namespace deuteron::autodiff {

using namespace ir;

namespace {

std::vector<Gradient> gradients_of(const std::vector<Value*>& values, const Gradients& gradients) {
  std::vector<Gradient> found;
  found.reserve(values.size());
  for (const Value* value : values) found.push_back(gradients.of(value));
  return found;
}

}  // namespace

void Sweeper::reverse_branch(Builder& builder, const Op* op, Gradients& gradients) {
  const std::vector<Gradient> seeds = gradients_of(op->results, gradients);
  Op* branch = builder.begin_if(primals_(op->operands[0]));
  std::array<Gradients, 2> arms;
  std::vector<std::pair<Value*, double>> outer;
  for (const int side : {0, 1}) {
    arms.at(side) = sweep(builder.inside(branch->regions[side]), op->regions[side], seeds);
    for (const auto& [value, gradient] : arms.at(side).all()) {
      if (side == 0 || arms[0].of(value).value == nullptr)
        outer.emplace_back(value, gradient.factor);
    }
  }
  for (const int side : {0, 1}) {
    Region& region = branch->regions[side];
    Builder inside = builder.inside(region);
    for (const auto& [value, factor] : outer) {
      const Gradient gradient = arms.at(side).of(value);
      region.yields.push_back(gradient.value != nullptr ? gradient.over(inside, factor)
                                                        : filled(inside, gradient_type(value), 0));
    }
  }
  builder.finish_if(branch);
  for (size_t i = 0; i < outer.size(); ++i) {
    // If both arms hand the same gradient on, the rules must see what made it.
    Value* first = branch->regions[0].yields[i];
    Value* term = first == branch->regions[1].yields[i] ? first : branch->results[i];
    add(builder, gradients, outer[i].first, {term, outer[i].second});
  }
}

Sweeper::OpenLoop Sweeper::open_loop(const Builder& builder, const Range& range,
                                     const Values& inits) {
  std::vector<Op*> nowhere;
  const Loop loop = Builder(builder.kernel(), nowhere, builder.loc).loop(range, inits);
  return {loop, builder.inside(loop.body())};
}

void Sweeper::close_loop(Builder& builder, OpenLoop& open, const Gradients& terms,
                         Gradients& sums) {
  const Loop loop = open.loop;
  const size_t first = loop.carry_count();
  const std::vector<std::pair<Value*, Gradient>> outer = terms.all();
  for (const auto& [value, term] : outer) {
    Value* zero = filled(builder, gradient_type(value), 0);
    const size_t place = add_carry(builder.kernel(), loop, zero);
    loop.next(place) = open.inside.pointwise(OpKind::Add, {loop.carried(place), term.value});
    if (!value->name.empty()) loop.carried(place)->name = "d_" + value->name;
    sums_.insert(loop.op->results[place]);
  }
  builder.append(loop.op);
  for (size_t i = 0; i < outer.size(); ++i) {
    add(builder, sums, outer[i].first, {loop.op->results[first + i], outer[i].second.factor});
  }
}

Gradients Sweeper::sweep_body(const Builder& builder, Loop loop, const Range& range,
                              const Values& states, const std::vector<Gradient>& seeds) {
  primals_.set({loop.range().position, loop.range().stop}, {range.position, range.stop});
  for (size_t i = 0; i < states.size(); ++i) primals_.set(loop.carried(i), states[i]);
  ranges_.push_back(range);
  Gradients gradients = sweep_tile(builder, loop, seeds);
  ranges_.pop_back();
  return gradients;
}

void Sweeper::reverse_sums(Builder& builder, Loop loop, Gradients& gradients) {
  const std::vector<Gradient> seeds = gradients_of(loop.op->results, gradients);
  Range range = loop.range();
  range.begin = primals_(range.begin);
  range.end = primals_(range.end);
  OpenLoop open =
      open_loop(builder, range, primals_({loop.op->operands.begin() + 2, loop.op->operands.end()}));
  const Values& args = open.loop.body().args;
  for (size_t i = 0; i < args.size(); ++i) args[i]->name = loop.body().args[i]->name;
  Gradients terms =
      sweep_body(open.inside, loop, open.loop.range(), {args.begin() + 2, args.end()}, seeds);
  for (size_t i = 0; i < loop.carry_count(); ++i) {
    open.loop.next(i) = primals_(loop.next(i));
    terms.erase(loop.carried(i));
  }
  close_loop(builder, open, terms, gradients);
  for (size_t i = 0; i < loop.carry_count(); ++i) add(builder, gradients, loop.init(i), seeds[i]);
}

}  // namespace deuteron::autodiff
