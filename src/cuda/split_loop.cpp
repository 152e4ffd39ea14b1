#include <algorithm>

#include "cuda/lowering.h"
#include "passes/carries.h"
#include "passes/simplify.h"
#include "schedule/shared_loops.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

/// Leaves the loop with the part of its range that falls to this block.
void take_part(Builder& builder, Loop loop, Value* rank, int parts) {
  using enum OpKind;
  const Range range = loop.range();
  const auto make = [&](OpKind kind, Value* a, Value* b) {
    return builder.pointwise(kind, {a, b});
  };
  const auto number = [&](int64_t value) { return builder.kernel().index(value); };
  const int64_t round = range.stride() * parts;
  Value* extent = make(Max, make(Sub, range.end, range.begin), number(0));
  Value* trips = make(FloorDiv, make(Add, extent, number(round - 1)), number(round));
  Value* share = make(Mul, trips, number(range.stride()));
  Value* begin = make(Add, range.begin, make(Mul, rank, share));
  loop.op->operands[0] = begin;
  loop.op->operands[1] = make(Min, make(Add, begin, share), range.end);
}

/// A binary tree, whose root is the first block.
std::vector<Value*> merge_parts(Builder& builder, Loop loop, const std::vector<Carry>& carries,
                                int parts) {
  std::vector<Value*> own = loop.op->results;
  for (int64_t distance = 1; distance < parts; distance *= 2) {
    std::vector<Value*> other;
    for (Value* value : own) {
      other.push_back(builder.value(OpKind::Handover, {value}, value->type,
                                    {{"distance", distance}, {"effect", int64_t{1}}}));
    }
    own = merge_carries(builder, carries, own, other);
  }
  return own;
}

}  // namespace

void split_loop(Kernel& kernel, const CudaSchedule& schedule) {
  if (!schedule.splits_loop()) return;
  const Loop loop{splittable_loop(kernel)};
  if (loop.op == nullptr) throw Unfit{"it has no loop that blocks can share"};
  const std::vector<Carry> carries = combinable_carries(loop).value();
  std::vector<Op*>& ops = kernel.body().ops;
  const auto place = std::ranges::find(ops, loop.op);
  const std::vector<Op*> rest(place + 1, ops.end());
  ops.erase(place, ops.end());

  Builder builder(kernel, ops, loop.op->loc);
  Value* rank = builder.value(OpKind::ClusterRank, {}, {kernel.index_dtype});
  Value* is_first = builder.pointwise(OpKind::Eq, {rank, kernel.index(0)});
  take_part(builder, loop, rank, schedule.cluster);
  for (size_t i = 0; i < carries.size(); ++i) {
    const DType dtype = loop.init(i)->dtype();
    Value* identity = kernel.constant(dtype, identity_of(carries[i].combiner, dtype));
    loop.init(i) = builder.pointwise(OpKind::Select, {is_first, loop.init(i), identity});
  }
  builder.append(loop.op);

  ValueMap merged;
  merged.set(loop.op->results, merge_parts(builder, loop, carries, schedule.cluster));
  Op* branch = builder.begin_if(is_first);
  branch->regions[0].ops = rest;
  replace_uses(branch, merged);
}

}  // namespace deuteron::cuda
