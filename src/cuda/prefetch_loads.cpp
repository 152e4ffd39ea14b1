#include <algorithm>

#include "cuda/lowering.h"
#include "passes/simplify.h"
#include "schedule/loop_loads.h"
#include "support/math.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

class Prefetcher {
 public:
  Prefetcher(Kernel& kernel, Lowering& lowering, Loop loop, std::vector<Op*> loads)
      : kernel_(kernel),
        loop_(loop),
        range_(loop.range()),
        loads_(std::move(loads)),
        depth_(lowering.schedule.prefetch) {
    // The loops of a kernel share the memory, but each thread keeps to the same columns of it.
    for (const Op* load : loads_) {
      rows_.push_back(stage_rows_);
      stage_rows_ += ceil_div(slot_count(load->result()) * size_bytes(load->result()->dtype()),
                              int64_t{kVectorBytes});
    }
    lowering.fetch_rows = std::max(lowering.fetch_rows, depth_ * stage_rows_);
  }

  /// Appends what must precede the loop.
  void run(Builder& outside) {
    const Loop first = outside.loop({kernel_.index(0), kernel_.index(depth_)});
    Value* stage = first.range().position;
    stage->name = "stage";
    Builder builder = outside.inside(first.body());
    builder.op(OpKind::AwaitFetches, {}, {{"pending", depth_}});
    fetch(builder, range_.begin,
          builder.pointwise(OpKind::Mul, {stage, kernel_.index(range_.stride())}), stage);

    const size_t carry = add_carry(kernel_, loop_, kernel_.index(0));
    stage = loop_.carried(carry);
    stage->name = "stage";
    std::vector<Op*> head;
    builder = Builder(kernel_, head, loop_.op->loc);
    builder.op(OpKind::AwaitFetches, {}, {{"pending", depth_ - 1}});
    ValueMap fetched;
    for (size_t i = 0; i < loads_.size(); ++i) {
      Value* tile = loads_[i]->result();
      fetched.set(tile, builder.value(OpKind::Fetched, {row_of(builder, stage, i)}, tile->type));
      fetched(tile)->name = tile->name;
    }
    fetch(builder, range_.position, kernel_.index(depth_ * range_.stride()), stage);
    Value* is_last = builder.pointwise(OpKind::Eq, {stage, kernel_.index(depth_ - 1)});
    Value* following = builder.pointwise(OpKind::Add, {stage, kernel_.index(1)});
    loop_.next(carry) = builder.pointwise(OpKind::Select, {is_last, kernel_.index(0), following});

    replace_uses(loop_.op, fetched);
    loop_.body().ops.insert(loop_.body().ops.begin(), head.begin(), head.end());
  }

 private:
  Value* row_of(Builder& builder, Value* stage, size_t load) const {
    Value* first = builder.pointwise(OpKind::Mul, {stage, kernel_.index(stage_rows_)});
    return builder.pointwise(OpKind::Add, {first, kernel_.index(rows_[load])});
  }

  /// Starts the loads of the iteration that is `lead` past `from`, if there is one.
  void fetch(Builder& outside, Value* from, Value* lead, Value* stage) const {
    using enum OpKind;
    Value* left = outside.pointwise(Sub, {range_.end, outside.pointwise(Min, {from, range_.end})});
    Op* branch = outside.begin_if(outside.pointwise(Lt, {lead, left}));
    Builder builder = outside.inside(branch->regions[0]);
    Value* position = builder.pointwise(Add, {from, lead});
    position->name = "ahead";
    Value* length = builder.pointwise(
        Min, {builder.pointwise(Sub, {left, lead}), kernel_.index(range_.stride())});
    ValueMap map;
    map.set({range_.position, range_.stop}, {position, builder.pointwise(Add, {position, length})});
    for (size_t i = 0; i < loads_.size(); ++i) {
      for (const Op* op : steps_to(loads_[i], loop_, {})) clone(builder, op, map);
      Value* tile = map(loads_[i]->result());
      tile->def->attrs["copied"] = int64_t{1};
      builder.op(Fetch, {tile, row_of(builder, stage, i)});
    }
    outside.finish_if(branch);
  }

  Kernel& kernel_;
  Loop loop_;
  Range range_;
  std::vector<Op*> loads_;
  int64_t depth_;
  std::vector<int64_t> rows_;
  int64_t stage_rows_ = 0;
};

}  // namespace

void prefetch_loads(Kernel& kernel, Lowering& lowering) {
  if (lowering.schedule.prefetch == 0) return;
  rewrite(kernel, [&](Op* op, Builder& builder, ValueMap&) {
    if (op->kind != OpKind::For) return false;
    std::vector<Op*> loads = predictable_loads(kernel, op);
    std::erase_if(loads, [](Op* load) {
      return access_width({load}) * size_bytes(load->result()->dtype()) < kLeastCopyBytes;
    });
    if (!loads.empty()) Prefetcher(kernel, lowering, {op}, std::move(loads)).run(builder);
    return false;
  });
  remove_dead_code(kernel);
}

}  // namespace deuteron::cuda
