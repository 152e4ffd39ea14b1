// Branches and loops.
#include "passes/integer_facts.h"
#include "triton/importer.h"

namespace deuteron::triton {

Importer::Parts Importer::in_region(ir::Region& region, const std::function<Parts()>& action) {
  const ir::Builder outer = std::exchange(builder_, builder_.inside(region));
  computed_.emplace_back();
  Parts yields = action();
  computed_.pop_back();
  builder_ = outer;
  return yields;
}

Importer::Parts Importer::run_region(const Step& step, size_t region, const Parts& arguments) {
  const Block& block = step.op.regions[region];
  bind(block.args, arguments);
  import_block(block);
  return parts(step, block.yields, step.relation.yields[region]);
}

Importer::Parts Importer::branch(const Term& condition, const std::function<Parts(size_t)>& arm) {
  if (is_in_combiner_) {
    Parts chosen = arm(0);
    const Parts others = arm(1);
    for (size_t i = 0; i < chosen.size(); ++i)
      chosen[i] = condition.select(condition.with(chosen[i]), condition.with(others[i])).value;
    return chosen;
  }
  ir::Op* op = builder_.begin_if(condition.value);
  for (const size_t i : {0, 1})
    op->regions[i].yields = in_region(op->regions[i], [&] { return arm(i); });
  builder_.finish_if(op);
  return op->results;
}

Importer::Parts Importer::import_if(const Step& step) {
  return branch(operand(step, 0), [&](size_t arm) { return run_region(step, arm, {}); });
}

/// A loop with another step than 1 counts its rounds, so that its index is a plain multiple.
Importer::Parts Importer::import_for(const Step& step) {
  const Op& op = step.op;
  const DType dtype = type(op.operands[0]).dtype;
  const auto bound = [&](size_t i) {
    return resized(operand(step, i), DType::I64, op.words.empty());
  };
  const bool counts_rounds = operand(step, 2).value->as_int() != 1 || !op.words.empty();
  ir::Range range{bound(0).to(kernel_.index_dtype).value, bound(1).to(kernel_.index_dtype).value};
  if (counts_rounds) {
    const Term stride = bound(2).apply(OpKind::Max, 1);
    const Term distance = bound(1) - bound(0) + stride.apply(OpKind::Sub, 1);
    range = {kernel_.index(0),
             distance.apply(OpKind::FloorDiv, stride).to(kernel_.index_dtype).value};
  }
  const ir::Loop loop = builder_.loop(range, parts(step, op.operands, step.relation.operands, 3));
  ir::Region& body = loop.body();
  body.yields = in_region(body, [&] {
    Term index = Term{&builder_, loop.range().position}.to(dtype);
    if (counts_rounds) index = index * operand(step, 2) + operand(step, 0);
    // This changes no value, but shows the limit of an index that starts at a program's id.
    if (counts_rounds && op.words.empty() && known_multiple(index.value) == 1)
      index = index.apply(OpKind::Min, operand(step, 1).apply(OpKind::Sub, 1));
    Parts arguments(body.args.begin() + 1, body.args.end());
    arguments[0] = index.value;
    return run_region(step, 0, arguments);
  });
  return loop.op->results;
}

/// The test may have effects, as taking a lock does, and none may stand before a `break`. So the
/// loop carries whether it goes on, its values, and then its results.
Importer::Parts Importer::import_while(const Step& step) {
  const Op& op = step.op;
  Parts initial = parts(step, op.operands, step.relation.operands);
  const auto value_count = std::ssize(initial);
  initial.insert(initial.begin(), constant(DType::Bool, 1).value);
  for (size_t i = 0; i < op.results.size(); ++i) {
    const Parts none = zeros(type(op.results[i]), step.result_axes(i));
    initial.insert(initial.end(), none.begin(), none.end());
  }
  const ir::Loop loop = builder_.endless_loop(initial);
  ir::Region& body = loop.body();
  const bool was_in_while = std::exchange(is_in_while_, true);
  body.yields = in_region(body, [&] {
    builder_.op(OpKind::Break, {(~Term{&builder_, loop.carried(0)}).value});
    const Parts values(body.args.begin() + 3, body.args.begin() + 3 + value_count);
    Parts tested = run_region(step, 0, values);
    if (may_have_failed_) {
      // Loads give 0 once any program has failed, so the test might hold for ever.
      const Term none = constant(DType::I64, 0);
      const Term failure =
          none.with(builder_.atomic(caller_.failure(), {}, {none.value}, "max", "relaxed"));
      tested[0] = (none.with(tested[0]) & failure.apply(OpKind::Eq, none)).value;
    }
    const Parts next = branch({&builder_, tested[0]}, [&](size_t arm) {
      return arm == 0 ? run_region(step, 1, {tested.begin() + 1, tested.end()}) : values;
    });
    tested.insert(tested.begin() + 1, next.begin(), next.end());
    return tested;
  });
  is_in_while_ = was_in_while;
  return {loop.op->results.begin() + 1 + value_count, loop.op->results.end()};
}

}  // namespace deuteron::triton
