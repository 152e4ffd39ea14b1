#include "autodiff/exact_sums.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "autodiff/contributions.h"
#include "autodiff/side_kernels.h"

namespace deuteron::autodiff {

using namespace ir;

namespace {

constexpr double kLimb = 1 << 30;
// Where the largest term is infinite, the first limb counts the positive ones, and in units of this
// the negative ones.
constexpr int64_t kNegativeInfinity = int64_t{1} << 31;

struct Accumulator {
  Tensor* largest = nullptr;
  std::vector<Tensor*> limbs;
};

Accumulator accumulator_for(BoundKernel& bound, std::vector<Scratch>& scratch, const Tensor* sum) {
  std::vector<plan::Expr> sizes;
  for (const Value* size : sum->sizes) sizes.push_back(bound.expr_of(size));
  Accumulator made{add_scratch(bound, scratch, {sum->name + "_largest", sum->dtype, sizes})};
  for (int i = 0; i < (sum->dtype == DType::F64 ? 2 : 1); ++i)
    made.limbs.push_back(add_scratch(bound, scratch, {sum->name + "_limb", DType::I64, sizes}));
  return made;
}

void add_limbs(Builder& builder, Access access, const Accumulator& accumulator) {
  using enum OpKind;
  const Kernel& kernel = builder.kernel();
  Value* term = access.value();
  const auto number = [&](double x) { return kernel.constant(term->dtype(), x); };
  const auto count = [&](int64_t x) { return kernel.constant(DType::I64, x); };
  Value* largest =
      builder.load(accumulator.largest, access.indices(), term->type.axes, access.mask());
  Value* is_plain = builder.pointwise(And, {builder.pointwise(Lt, {number(0), largest}),
                                            builder.pointwise(Lt, {largest, number(HUGE_VAL)})});
  // In f64, whose division is exact under every setting.
  Value* rest = builder.pointwise(
      Select,
      {is_plain,
       builder.pointwise(Div, {builder.cast(term, DType::F64), builder.cast(largest, DType::F64)}),
       kernel.constant(DType::F64, 0.0)});
  for (Tensor* limb : accumulator.limbs) {
    rest = builder.pointwise(Mul, {rest, kernel.constant(DType::F64, kLimb)});
    Value* whole = builder.pointwise(Round, {rest});
    rest = builder.pointwise(Sub, {rest, whole});
    Value* digit = builder.cast(whole, DType::I64);
    if (limb == accumulator.limbs[0]) {
      digit = builder.pointwise(Select,
                                {builder.pointwise(Eq, {term, number(HUGE_VAL)}), count(1), digit});
      digit = builder.pointwise(Select, {builder.pointwise(Eq, {term, number(-HUGE_VAL)}),
                                         count(kNegativeInfinity), digit});
    }
    builder.atomic(limb, access.indices(), {digit}, "add", "relaxed", access.mask());
  }
}

Value* total_of(Builder& builder, const Place& place, const Accumulator& accumulator) {
  using enum OpKind;
  const Kernel& kernel = builder.kernel();
  const auto number = [&](double x) { return kernel.constant(DType::F64, x); };
  Value* largest = builder.cast(place.load(builder, accumulator.largest), DType::F64);
  Value* fraction = number(0);
  Value* first = nullptr;
  for (auto limb = accumulator.limbs.rbegin(); limb != accumulator.limbs.rend(); ++limb) {
    first = place.load(builder, *limb);
    fraction = builder.pointwise(Add, {builder.cast(first, DType::F64), fraction});
    fraction = builder.pointwise(Mul, {fraction, number(1 / kLimb)});
  }
  // Times infinity, a sign of 0 gives the NaN that infinities of both signs add up to.
  Value* unit = kernel.constant(DType::I64, kNegativeInfinity);
  const auto has_some = [&](OpKind part) {
    Value* some = builder.pointwise(part, {first, unit});
    return builder.cast(builder.cast(some, DType::Bool), DType::F64);
  };
  Value* positive = has_some(Mod);
  Value* sign = builder.pointwise(Sub, {positive, has_some(FloorDiv)});
  fraction = builder.pointwise(
      Select, {builder.pointwise(Eq, {largest, number(HUGE_VAL)}), sign, fraction});
  return builder.cast(builder.pointwise(Mul, {fraction, largest}), accumulator.largest->dtype);
}

/// One thread visits the elements in turn, since some of them are one.
Place one_by_one(BoundKernel& bound, Builder& builder, const Tensor* tensor) {
  ValueMap map;
  builder = open_root(bound.kernel, {}, map);
  Place place;
  for (const Value* size : tensor->sizes) {
    const Loop loop = builder.loop({bound.kernel.index(0), bound.value_of(bound.expr_of(size))});
    builder = builder.inside(loop.body());
    place.indices.push_back({loop.range().position});
  }
  return place;
}

Step add_totals(BoundKernel& bound, Tensor* sum, const Accumulator& accumulator, bool overlaps) {
  Kernel& kernel = bound.kernel;
  BoundKernel side = side_kernel(bound, "total", [&] {
    Place place = over_elements(bound, sum->sizes);
    Builder builder(kernel, kernel.body().ops, kernel.loc);
    if (overlaps) place = one_by_one(bound, builder, sum);
    builder.atomic(sum, place.indices, {total_of(builder, place, accumulator)}, "add", "relaxed");
  });
  return {std::move(side),
          {{bound.buffer_of(sum).index, overlaps ? Write::Colliding : Write::Covering}}};
}

}  // namespace

ExactSums sum_exactly(BoundKernel& bound, std::vector<Scratch>& scratch,
                      const std::vector<int>& indices, const std::vector<Target>& targets) {
  Kernel& kernel = bound.kernel;
  ExactSums result;
  std::map<const Tensor*, Accumulator> accumulators;
  for (Tensor* sum : std::vector(kernel.tensors)) {
    const Buffer buffer = bound.buffer_of(sum);
    if (buffer.kind != Buffer::Kind::Sum || std::ranges::count(indices, buffer.index) == 0)
      continue;
    const Accumulator& accumulator = accumulators[sum] = accumulator_for(bound, scratch, sum);
    result.before.push_back({side_kernel(bound, "clear", [&] {
      const Place place = over_elements(bound, sum->sizes);
      Builder builder(kernel, kernel.body().ops, kernel.loc);
      place.fill(builder, accumulator.largest);
      for (Tensor* limb : accumulator.limbs) place.fill(builder, limb);
    })});
    result.after.push_back(add_totals(bound, sum, accumulator, targets[buffer.index].overlaps));
  }
  const auto accumulator_of = [&](Op* op) -> const Accumulator* {
    const auto found =
        op->kind == OpKind::Atomic ? accumulators.find(Access{op}.tensor()) : accumulators.end();
    return found == accumulators.end() ? nullptr : &found->second;
  };

  result.before.push_back(
      {.bound = side_kernel(bound, "largest",
                            [&] {
                              std::vector<Op*> holder;
                              Builder outside(kernel, holder);
                              ValueMap map;
                              kernel.root = clone(outside, kernel.root, map);
                              rewrite(kernel, [&](Op* op, Builder& builder, ValueMap&) {
                                if (!acts_on_the_world(op) || !is_access(op->kind)) return false;
                                const Access access{op};
                                if (const Accumulator* accumulator = accumulator_of(op)) {
                                  builder.atomic(accumulator->largest, access.indices(),
                                                 {builder.pointwise(OpKind::Abs, {access.value()})},
                                                 "max", "relaxed", access.mask());
                                }
                                return bound.buffer_of(access.tensor()).kind == Buffer::Kind::Sum;
                              });
                            }),
       .is_rehearsal = true});

  rewrite(kernel, [&](Op* op, Builder& builder, ValueMap&) {
    const Accumulator* accumulator = accumulator_of(op);
    if (accumulator != nullptr) add_limbs(builder, {op}, *accumulator);
    return accumulator != nullptr;
  });
  return result;
}

}  // namespace deuteron::autodiff
