#include "runtime/plan_executor.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <limits>

namespace deuteron {
namespace {

using plan::Expr;

Expr number(int64_t value) { return {.constant = value}; }
Expr slot(int index) { return {.kind = plan::ExprKind::Slot, .slot = index}; }
Expr apply(ir::OpKind op, Expr a, Expr b) {
  return {.kind = plan::ExprKind::Apply,
          .type = is_comparison(op) ? ir::DType::Bool : ir::DType::I64,
          .op = op,
          .operands = {std::move(a), std::move(b)}};
}

plan::Statement return_scalar(Expr value) {
  return {plan::Return{{.kind = plan::Result::Kind::Scalar, .scalar = std::move(value)}}};
}

class CountingHost : public Host {
 public:
  HostTensor allocate(ir::DType dtype, const ir::Ints& /*sizes*/,
                      const ir::Ints& /*strides*/) override {
    peak = std::max(peak, ++live);
    return {memory.data(), dtype, std::shared_ptr<void>(this, [this](void*) { --live; })};
  }
  void launch(Executable& /*executable*/, const ir::Arguments& /*arguments*/) override { FAIL(); }
  void read_element(const void* /*from*/, void* /*to*/, size_t /*bytes*/) override { FAIL(); }
  void call_back(const plan::Callback& /*callback*/, const Loc& /*loc*/,
                 Frame& /*frame*/) override {
    FAIL();
  }

  std::array<double, 16> memory{};
  int live = 0;
  int peak = 0;
};

/// Runs plans whose slot 0 is their one scalar input.
class PlanExecutor : public testing::Test {
 protected:
  static plan::Plan plan_of(plan::Block body) {
    return {
        .scalar_slots = 3, .tensor_slots = 2, .scalar_inputs = {{0, 0}}, .body = std::move(body)};
  }

  int64_t run(plan::Plan plan, int64_t input, Config config = {}) {
    Specialization specialization(std::move(plan), {.config = std::move(config)}, 0);
    specialization.load();
    Signature signature;
    signature.add_scalar(input);
    const plan::Result& result = execute(specialization, signature, host, frame);
    return evaluate_int(result.scalar, frame.scalars);
  }

  int64_t count_rounds(int64_t begin, int64_t end, int64_t step) {
    const plan::Statement count{plan::Assign{0, apply(ir::OpKind::Add, slot(0), number(1))}};
    const plan::Statement loop{plan::For{1, number(begin), number(end), number(step), {count}}};
    return run(plan_of({loop, return_scalar(slot(0))}), 0);
  }

  CountingHost host;
  Frame frame;
};

TEST_F(PlanExecutor, LoopsAsRangeDoes) {
  constexpr int64_t kMost = std::numeric_limits<int64_t>::max();
  EXPECT_EQ(count_rounds(0, 10, 3), 4);
  EXPECT_EQ(count_rounds(10, 0, -5), 2);
  EXPECT_EQ(count_rounds(5, 2, 1), 0);
  EXPECT_EQ(count_rounds(kMost - 3, kMost, 2), 2);
}

TEST_F(PlanExecutor, ReturnsFromInsideALoop) {
  const plan::Statement found{
      plan::If{apply(ir::OpKind::Lt, slot(0), slot(1)), {return_scalar(slot(1))}, {}}};
  const plan::Block body{{plan::For{1, number(0), number(50), number(7), {found}}},
                         return_scalar(number(-1))};
  EXPECT_EQ(run(plan_of(body), 20), 21);
  EXPECT_EQ(run(plan_of(body), 49), -1);
}

TEST_F(PlanExecutor, FreesALoopsAllocationsAsItGoes) {
  const plan::Statement allocate{plan::Allocate{0, ir::DType::F64, {number(4)}, {number(1)}}};
  run(plan_of({{plan::For{1, number(0), number(9), number(1), {allocate}}}, return_scalar({})}), 0);
  EXPECT_EQ(host.peak, 1);
}

TEST_F(PlanExecutor, AViewKeepsItsBaseAlive) {
  const plan::Statement allocate{plan::Allocate{0, ir::DType::F64, {number(8)}, {number(1)}}};
  const plan::Statement view{plan::View{1, 0, {number(2)}, {number(3)}, slot(0)}};
  run(plan_of({allocate, view, allocate, return_scalar({})}), 3);
  EXPECT_EQ(host.live, 2);
  EXPECT_EQ(frame.tensors[1].data, &host.memory[3]);
}

TEST_F(PlanExecutor, ARegisteredBlockSizeThatNoKernelUsesIsTheConfigsOrTheFallback) {
  const auto plan = [] {
    plan::Plan made = plan_of({return_scalar(slot(2))});
    made.tunables = {{.name = "block", .slot = 2, .fallback = 64}};
    return made;
  };
  EXPECT_EQ(run(plan(), 0), 64);
  EXPECT_EQ(run(plan(), 0, {.block_sizes = {8}}), 8);
  EXPECT_THROW(run(plan(), 0, {.block_sizes = {12}}), Error);
}

TEST_F(PlanExecutor, AGuardThatThrowsDoesNotHold) {
  plan::Plan plan = plan_of({});
  plan.guards = {apply(ir::OpKind::Eq, apply(ir::OpKind::Mod, number(12), slot(0)), number(0))};
  const Specialization specialization(std::move(plan), {}, 0);
  EXPECT_TRUE(specialization.accepts({{.number = int64_t{4}}}));
  EXPECT_FALSE(specialization.accepts({{.number = int64_t{5}}}));
  EXPECT_FALSE(specialization.accepts({{.number = int64_t{0}}}));
}

}  // namespace
}  // namespace deuteron
