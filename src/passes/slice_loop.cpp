#include "passes/slice_loop.h"

#include <algorithm>
#include <cmath>

#include "ir/rewrite.h"
#include "passes/affine_indices.h"
#include "passes/effects.h"

namespace deuteron {
namespace {

using ir::Axis;
using ir::Builder;
using ir::Op;
using ir::OpKind;
using ir::Value;
using Values = std::vector<Value*>;

/// The region of `op`, applied lane by lane to tiles. A result may be a scalar.
Values combine(Builder& builder, ir::Combination op, const Values& earlier, const Values& later) {
  ir::ValueMap map;
  for (size_t i = 0; i < earlier.size(); ++i) {
    map.set(op.earlier(i), earlier[i]);
    map.set(op.later(i), later[i]);
  }
  for (const Op* step : op.body().ops) {
    ir::clone(builder, step, map)->result()->type.axes = earlier[0]->type.axes;
  }
  return map(op.body().yields);
}

class LoopWriter {
 public:
  LoopWriter(Builder& outside, const SliceLoop& plan)
      : kernel_(outside.kernel()),
        plan_(plan),
        before_(outside),
        loop_(
            Builder(kernel_, unplaced_, outside.loc).loop({kernel_.index(0), length(), plan.tile})),
        inside_(outside.inside(loop_.body())),
        start_(plan.is_backward ? inside_.pointwise(OpKind::Sub, {length(), loop_.range().stop})
                                : loop_.range().position) {}

  void write() {
    for (Op* op : plan_.recipe) recompute(op);  // Every load precedes every store.
    for (Op* sink : plan_.sinks) {
      inside_.loc = sink->loc;
      drain(sink);
    }
    before_.append(loop_.op);
    for (Op* op : epilogue_) before_.append(op);
  }

 private:
  Value* length() const {
    return plan_.slice->length != nullptr ? plan_.slice->length : kernel_.index(plan_.slice->block);
  }

  Value* piece_length() {
    return inside_.pointwise(OpKind::Sub, {loop_.range().stop, loop_.range().position});
  }

  /// The operands of an access or an extract for the current piece. An extract's index into the
  /// slice stays, as its source is a piece too.
  Values moved_operands(Op* op) {
    Values operands = pieces_(op->operands);
    const bool is_extract = op->kind == OpKind::Extract;
    if (!is_extract && !ir::is_access(op->kind)) return operands;
    const Value* tile = is_extract ? op->result() : ir::Access{op}.value();
    const std::vector<ir::Index> indices = ir::indices_of(op);
    for (size_t i = 0; i < indices.size(); ++i) {
      if (indices[i].dim < 0 || tile->type.axes[indices[i].dim] != plan_.slice) continue;
      if (is_extract && op->operands.back()->type.axes[i] == plan_.slice) continue;
      operands[i] = advance_index(inside_, operands[i], start_, indices[i].step);
    }
    return operands;
  }

  /// `op` for the current piece of the slice.
  Op* copy(Op* op, Values operands) {
    Op* piece = ir::clone(inside_, op, pieces_);
    piece->operands = std::move(operands);
    for (Value* result : piece->results)
      std::ranges::replace(result->type.axes, plan_.slice, plan_.tile);
    return piece;
  }
  Op* copy(Op* op) { return copy(op, moved_operands(op)); }

  void recompute(Op* op) {
    inside_.loc = op->loc;
    Op* piece = copy(op);
    if (op->kind == OpKind::Iota) {
      Value* start = inside_.cast(start_, op->result()->dtype());
      pieces_.set(op->result(), inside_.pointwise(OpKind::Add, {piece->result(), start}));
    } else if (op->kind == OpKind::Scan && works_along(op, plan_.slice)) {
      pieces_.set(op->results, resume_scan({piece}));
    }
  }

  /// A combiner need not have an identity, so the first piece ignores what is carried.
  Values unless_first(const Values& alone, Values combined) {
    Value* is_first = inside_.pointwise(OpKind::Eq, {loop_.range().position, kernel_.index(0)});
    for (size_t i = 0; i < alone.size(); ++i) {
      combined[i] = inside_.pointwise(OpKind::Select, {is_first, alone[i], combined[i]});
    }
    return combined;
  }

  /// The scan of a piece, continued from the lane that the scan of the previous piece met last.
  Values resume_scan(ir::Combination scan) {
    const Values& alone = scan.op->results;
    const std::vector<Axis*>& axes = alone[0]->type.axes;
    const ir::Ints kept = ir::dims_without(alone[0]->type.rank(), scan.dim());
    std::vector<Axis*> row;
    std::vector<ir::Index> last;
    for (const int64_t dim : kept) {
      last.push_back({kernel_.index(0), static_cast<int>(row.size())});
      row.push_back(axes[dim]);
    }
    Value* lane = scan.is_reverse()
                      ? kernel_.index(0)
                      : inside_.pointwise(OpKind::Sub, {piece_length(), kernel_.index(1)});
    last.insert(last.begin() + scan.dim(), {lane});

    const size_t first_carry = loop_.carry_count();
    Values earlier;
    for (const Value* tile : alone) {
      const size_t i = ir::add_carry(kernel_, loop_, zeros({tile->dtype(), row}));
      earlier.push_back(inside_.broadcast(loop_.carried(i), axes, kept));
    }
    Values whole = unless_first(alone, combine(inside_, scan, earlier, alone));
    for (size_t i = 0; i < whole.size(); ++i) {
      loop_.next(first_carry + i) = inside_.extract(whole[i], last, row);
    }
    return whole;
  }

  Value* zeros(const ir::Type& type) {
    return before_.splat(kernel_.constant(type.dtype, int64_t{0}), type.axes);
  }

  Value* identity(OpKind combiner, const ir::Type& type) {
    return before_.splat(kernel_.constant(type.dtype, ir::identity_of(combiner, type.dtype)),
                         type.axes);
  }

  /// Makes `result` a result of the loop, so that its users need not change.
  size_t carry(Value* result, Value* init) {
    const size_t i = ir::add_carry(kernel_, loop_, init);
    loop_.carried(i)->name = result->name;
    loop_.op->results[i] = result;
    result->def = loop_.op;
    return i;
  }

  void drain(Op* sink) {
    // clang-format off
    switch (sink->kind) {
      case OpKind::Reduce: return accumulate_reduction(sink);
      case OpKind::Dot: return accumulate_dot(sink);
      case OpKind::LogSumExp: return accumulate(ir::LogSumExp{sink});
      case OpKind::Fold: return accumulate(ir::Combination{sink});
      case OpKind::Extract: return pick({sink});
      default: copy(sink);
    }
    // clang-format on
  }

  void accumulate_reduction(Op* sink) {
    Value* piece = copy(sink)->result();
    const OpKind combiner = ir::combiner_of(sink);
    const size_t i = carry(sink->result(), identity(combiner, sink->result()->type));
    loop_.next(i) = inside_.pointwise(combiner, {loop_.carried(i), piece});
  }

  void accumulate_dot(Op* sink) {
    Op* piece = copy(sink);
    const size_t i = carry(sink->result(), sink->operands[2]);
    piece->operands[2] = loop_.carried(i);
    loop_.next(i) = piece->result();
  }

  void accumulate(ir::Combination fold) {
    const Values alone = copy(fold.op)->results;
    const size_t first_carry = loop_.carry_count();
    Values carried;
    for (Value* result : fold.op->results) {
      carried.push_back(loop_.carried(carry(result, zeros(result->type))));
    }
    const Values next =
        unless_first(alone, plan_.is_backward ? combine(inside_, fold, alone, carried)
                                              : combine(inside_, fold, carried, alone));
    for (size_t i = 0; i < next.size(); ++i) loop_.next(first_carry + i) = next[i];
  }

  /// Each lane keeps what it found in the piece that holds its index.
  void pick(ir::Extract extract) {
    const std::vector<Axis*>& axes = extract.source()->type.axes;
    Values operands = pieces_(extract.op->operands);
    Value*& index = operands[std::ranges::find(axes, plan_.slice) - axes.begin()];
    index = advance_index(inside_, index, start_, -1);
    Value* is_here = inside_.pointwise(
        OpKind::And,
        {inside_.pointwise(OpKind::Le, {kernel_.constant(index->dtype(), int64_t{0}), index}),
         inside_.pointwise(OpKind::Lt, {index, inside_.cast(piece_length(), index->dtype())})});
    Value* found = copy(extract.op, operands)->result();
    const size_t i = carry(extract.op->result(), zeros(found->type));
    loop_.next(i) = inside_.pointwise(OpKind::Select, {is_here, found, loop_.carried(i)});
  }

  void accumulate(ir::LogSumExp sink) {
    const ir::Type& row = sink.top()->type;
    const bool resumes = sink.is_running();
    const size_t top = carry(sink.top(), resumes ? sink.old_top() : identity(OpKind::Max, row));
    const size_t total =
        carry(sink.total(), resumes ? sink.old_total() : identity(OpKind::Add, row));
    const ir::LogSumExp step =
        inside_.log_sum_exp(pieces_(sink.scores()), sink.dim(), sink.scale(), sink.gain(),
                            loop_.carried(top), loop_.carried(total));
    loop_.next(top) = step.top();
    loop_.next(total) = step.total();
    if (!resumes) restore_nan(sink.top());
  }

  /// A row of -inf has the total NaN in the whole form, but 0 in the running form. The total is the
  /// loop's last result.
  void restore_nan(Value* top) {
    const auto number = [&](double n) { return kernel_.constant(top->dtype(), n); };
    Value* total = loop_.op->results.back();
    loop_.op->results.pop_back();
    Value* running = kernel_.add_result(loop_.op, total->type, total->name);
    Builder after(kernel_, epilogue_, inside_.loc);
    Value* is_empty = after.pointwise(OpKind::Eq, {top, number(-HUGE_VAL)});
    total->def = after.pointwise(OpKind::Select, {is_empty, number(NAN), running})->def;
    total->def->results = {total};
  }

  ir::Kernel& kernel_;
  const SliceLoop& plan_;
  Builder before_;
  std::vector<Op*> unplaced_;  // The loop, until its initial values stand before it.
  ir::Loop loop_;
  Builder inside_;
  Value* start_;  // Of the current piece, within the slice.
  std::vector<Op*> epilogue_;
  ir::ValueMap pieces_;
};

}  // namespace

void write_slice_loop(Builder& builder, const SliceLoop& loop) {
  LoopWriter(builder, loop).write();
}

bool works_along(const Op* op, const Axis* axis) {
  return works_along_dim(op) && op->operands[0]->type.axes[op->get("dim")] == axis;
}

}  // namespace deuteron
