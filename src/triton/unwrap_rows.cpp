#include "triton/unwrap_rows.h"

#include <algorithm>
#include <set>

#include "ir/rewrite.h"
#include "triton/affine.h"

namespace deuteron::triton {
namespace {

using namespace ir;

/// Follows the lanes that wrap through all that is computed from them.
class WrappedLanes {
 public:
  WrappedLanes(const Uses& uses, const Op* remainder, Sum start)
      : uses_(uses), remainder_(remainder), start_(std::move(start)) {}

  /// The loads that they index, each with the dimension.
  std::vector<std::pair<Op*, int>> loads;

  bool are_never_stored() {
    reach(remainder_->result(), 0);
    while (!pending_.empty()) {
      const auto [value, dim] = pending_.back();
      pending_.pop_back();
      for (Op* user : uses_.of(value)) {
        if (!follow(user, value, dim)) return false;
      }
    }
    return true;
  }

 private:
  bool reach(const Value* value, int64_t dim) {
    if (seen_.emplace(value, dim).second) pending_.emplace_back(value, static_cast<int>(dim));
    return true;
  }

  bool follow(Op* user, const Value* value, int dim) {
    if (is_pointwise(user->kind)) return reach(user->result(), dim);
    switch (user->kind) {
      case OpKind::Broadcast:
        return reach(user->result(), user->get<Ints>("dims")[dim]);
      case OpKind::Load:
        loads.emplace_back(user, dim);
        return reach(user->result(), dim);
      case OpKind::Store:
      case OpKind::Atomic:
        return is_masked({user}, dim) &&
               (user->results.empty() || uses_.of(user->result()).empty());
      case OpKind::Reduce:
        return dim != user->get("dim") &&
               reach(user->result(), dim - (dim > user->get("dim") ? 1 : 0));
      case OpKind::Dot: {
        const int last = value->type.rank() - 1;
        const bool is_summed = (value == user->operands[0] && dim == last) ||
                               (value == user->operands[1] && dim == last - 1);
        return !is_summed && reach(user->result(), dim);
      }
      case OpKind::For:
      case OpKind::If:
        return pass_through(user, value, dim);
      default:
        return false;
    }
  }

  bool pass_through(Op* op, const Value* value, int dim) {
    const bool is_loop = op->kind == OpKind::For;
    if (uses_.is_inside(remainder_, op)) return false;  // Outside, or next time, rows are others.
    for (size_t i = 0; i < op->results.size(); ++i) {
      const auto yields_it = [&](const Region& region) { return region.yields[i] == value; };
      if (std::ranges::none_of(op->regions, yields_it) && !(is_loop && Loop{op}.init(i) == value))
        continue;
      reach(op->results[i], dim);
      if (is_loop) reach(Loop{op}.carried(i), dim);
    }
    return true;
  }

  bool is_masked(Access write, int dim) const {
    const int64_t end = *remainder_->operands[1]->as_int() - start_.constant;
    return std::ranges::any_of(limits_of(write.mask(), write.value()->type.rank()).all,
                               [&](const Limit& limit) {
                                 return limit.dim == dim && limit.high && *limit.high <= end &&
                                        limit.start.has_terms_of(start_);
                               });
  }

  const Uses& uses_;
  const Op* remainder_;
  Sum start_;
  std::set<std::pair<const Value*, int64_t>> seen_;
  std::vector<std::pair<const Value*, int>> pending_;
};

void unwrap(Kernel& kernel, Op* remainder) {
  Value* rows = remainder->operands[0];
  Value* count = remainder->operands[1];
  const std::optional<Affine> form = rows->type.rank() == 1 ? affine_form(rows, 1) : std::nullopt;
  if (!form || form->steps[0] != 1 || form->start.bounds().low < 0 || count->as_int() <= 0) return;
  const Uses uses(kernel);
  WrappedLanes lanes(uses, remainder, form->start);
  const bool masks = lanes.are_never_stored();
  const int64_t block = rows->type.axes[0]->block;
  const bool wraps_whole = block > 0 && form->start.is_multiple_of(block) &&
                           *count->as_int() % block == 0 && rows->dtype() == DType::I32;
  if (!masks && !wraps_whole) return;
  rewrite(kernel, [&](Op* op, Builder& builder, ValueMap& map) {
    if (op == remainder && wraps_whole) {
      Value* first = builder.pointwise(OpKind::Mod, {form->start.emit(builder, DType::I32), count});
      map.set(
          op->result(),
          builder.pointwise(OpKind::Add, {builder.iota(rows->type.axes[0], DType::I32), first}));
    } else if (op == remainder) {
      map.set(op->result(), rows);
    }
    for (const auto& [load, dim] : lanes.loads) {
      if (load != op || wraps_whole) continue;
      Value* inside = builder.broadcast(builder.pointwise(OpKind::Lt, {rows, count}),
                                        op->result()->type.axes, {dim});
      Value*& mask = op->operands[Access{op}.tensor()->rank()];
      mask = builder.pointwise(OpKind::And, {mask, inside});
    }
    return op == remainder;
  });
}

}  // namespace

void unwrap_rows(Kernel& kernel) {
  for (Op* remainder : ops_of_kind(kernel.root, OpKind::Mod)) unwrap(kernel, remainder);
}

}  // namespace deuteron::triton
