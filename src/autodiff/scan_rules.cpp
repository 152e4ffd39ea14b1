// The derivatives of scans and folds.
//
// A scan gives y[i] = f(y[i - 1], x[i]). The whole gradient of y[i] is its own, plus that of
// y[i + 1] times the Jacobian of f in its first argument. That recurrence is affine, so it is
// itself a scan, in the other direction. A fold is a scan of which only the last lane has a
// gradient.
#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "autodiff/bound_kernel.h"
#include "autodiff/rule_groups.h"
#include "ir/rewrite.h"

namespace deuteron::autodiff {
namespace {

using ir::Op;
using ir::OpKind;
using ir::Value;
using Values = std::vector<Value*>;
using Gradients = std::unordered_map<const Value*, Value*>;

Value* find_or_null(const Gradients& gradients, const Value* value) {
  const auto found = gradients.find(value);
  return found == gradients.end() ? nullptr : found->second;
}

/// `a + b`, where null is 0.
Value* plus(ir::Builder& builder, Value* a, Value* b) {
  if (a == nullptr || b == nullptr) return a == nullptr ? b : a;
  return builder.pointwise(OpKind::Add, {a, b});
}

/// The combining function, applied to whole tiles.
class Step {
 public:
  Step(const ir::Region& body, const Values& arguments, Sweep& sweep) : sweep_(sweep) {
    const auto& axes = arguments[0]->type.axes;
    ir::Builder& builder = sweep.builder;
    // Each input gets a value of its own, which keeps its gradient apart.
    const auto enter = [&](Value* inner, Value* x, bool is_active) {
      map_.set(inner, builder.value(OpKind::Broadcast, {x}, {x->dtype(), axes},
                                    {{"dims", ir::dims_without(x->type.rank(), -1)}}));
      if (is_active) active_.insert(map_(inner));
    };
    for (size_t i = 0; i < arguments.size(); ++i) {
      enter(body.args[i], arguments[i], ir::is_float(arguments[i]->dtype()));
    }
    const auto look_up = [&](Value* x) {
      if (x->constant || map_.contains(x)) return map_(x);
      enter(x, sweep.primal(x), sweep.is_active(x));
      if (sweep.is_active(x)) captured_.push_back(x);
      return map_(x);
    };
    for (const Op* op : body.ops) {
      Values operands = op->operands;
      for (Value*& operand : operands) operand = look_up(operand);
      Op* copy = ops_.emplace_back(builder.op(op->kind, operands));
      copy->loc = op->loc;
      map_.set(op->result(), builder.kernel().add_result(copy, {op->result()->dtype(), axes}));
      for (size_t i = 0; i < copy->operands.size(); ++i) {
        if (active_.contains(copy->operands[i]) && passes_gradient(copy, i)) {
          active_.insert(copy->result());
        }
      }
    }
    for (Value* yield : body.yields) results_.push_back(look_up(yield));
  }

  /// The active scalars that it takes from outside.
  const Values& captured() const { return captured_; }

  /// The gradient of an argument or a captured scalar, lane by lane; or null.
  Value* find(const Gradients& gradients, Value* input) const {
    return find_or_null(gradients, map_(input));
  }

  /// From the gradients of its results, which may be null.
  Gradients pull(const Values& seeds) const {
    Gradients gradients;
    Sweep inner{sweep_.builder,
                [](Value* x) { return x; },
                [&](const Value* x) { return active_.contains(x); },
                [&](const Value* x) { return find_or_null(gradients, x); },
                [&](Value* x, Value* g) { gradients[x] = plus(sweep_.builder, gradients[x], g); },
                sweep_.valid_lanes,
                sweep_.counts_masked_lanes,
                sweep_.with_masked_lanes};
    for (size_t i = 0; i < seeds.size(); ++i) {
      if (seeds[i] != nullptr && active_.contains(results_[i])) inner.add(results_[i], seeds[i]);
    }
    for (auto op = ops_.rbegin(); op != ops_.rend(); ++op) {
      if (gradients.contains((*op)->result())) pull_back(*op, inner);
    }
    return gradients;
  }

 private:
  Sweep& sweep_;
  ir::ValueMap map_;
  std::vector<Op*> ops_;
  std::unordered_set<const Value*> active_;
  Values captured_;
  Values results_;
};

class ScanReversal {
 public:
  ScanReversal(ir::Combination forward, Sweep& sweep)
      : forward_(forward),
        sweep_(sweep),
        builder_(sweep.builder),
        axes_(forward.op->operands[0]->type.axes),
        dim_(forward.dim()),
        count_(forward.op->operands.size()) {}

  void run() {
    Values own;
    for (const Value* result : forward_.op->results) own.push_back(own_gradient(result));
    if (is_sum()) return sweep_.add(forward_.op->operands[0], running_sum(own[0]));

    Values tiles;
    for (Value* operand : forward_.op->operands) tiles.push_back(sweep_.primal(operand));
    Values arguments = scanned(tiles);
    for (size_t i = 0; i < count_; ++i) arguments[i] = neighbour(arguments[i], -1, tiles[i]);
    arguments.insert(arguments.end(), tiles.begin(), tiles.end());
    const Step step(forward_.body(), arguments, sweep_);
    distribute(step, whole_gradients(own, jacobian(step)));
  }

 private:
  /// The entry (i, j) is what a gradient of the result j gives the earlier argument i.
  using Matrix = std::map<std::pair<size_t, size_t>, Value*>;

  Term term(Value* value) const { return {&builder_, value}; }
  bool is_float(size_t i) const { return ir::is_float(forward_.op->operands[i]->dtype()); }

  Value* filled(size_t i, double number) const {
    const ir::DType dtype = sum_dtype(forward_.op->operands[i]->dtype());
    return builder_.splat(builder_.kernel().constant(dtype, number), axes_);
  }

  bool is_sum() const {
    const ir::Region& body = forward_.body();
    return count_ == 1 && body.yields[0]->is(OpKind::Add) &&
           std::ranges::is_permutation(body.yields[0]->def->operands, body.args);
  }

  /// Whether a lane is the first that the scan meets (-1), or the last (1).
  Term is_end(int side) const {
    const Term lanes = lanes_along(builder_, axes_, dim_);
    const bool is_low = (side < 0) != forward_.is_reverse();
    return is_low ? lanes.equals(0) : lanes.equals(lane_count(axes_[dim_], sweep_) - 1);
  }

  /// The lane that the scan meets before (-1) or after (1) each, or `otherwise` if there is none.
  Value* neighbour(Value* tile, int side, Value* otherwise) const {
    const ir::Kernel& kernel = builder_.kernel();
    std::vector<ir::Index> indices;
    for (int dim = 0; dim < tile->type.rank(); ++dim) indices.push_back({kernel.index(0), dim});
    indices[dim_].base = kernel.index(forward_.is_reverse() ? -side : side);
    return is_end(side).select(term(otherwise), term(builder_.extract(tile, indices, axes_))).value;
  }

  Value* own_gradient(const Value* result) const {
    Value* g = sweep_.gradient(result);
    if (g == nullptr || forward_.op->kind == OpKind::Scan) return g;
    const Term spread = term(g).along(term(forward_.op->operands[0]), dim_);
    return is_end(1).select(spread, spread.number(0)).value;
  }

  Value* running_sum(Value* g) const {
    const ir::Combination sum = builder_.scan({g}, dim_, !forward_.is_reverse());
    sum.body().yields = {
        builder_.inside(sum.body()).pointwise(OpKind::Add, {sum.earlier(0), sum.later(0)})};
    return sum.op->result();
  }

  /// The results of the scan, or of the scan that the fold ends.
  Values scanned(const Values& tiles) const {
    const ir::Combination scan = builder_.scan(tiles, dim_, forward_.is_reverse());
    ir::ValueMap map;
    map.set(forward_.body().args, scan.body().args);
    for (const auto& [inner, outer] : outer_scalars_) map.set(inner, outer);
    ir::Builder inside = builder_.inside(scan.body());
    for (const Op* op : forward_.body().ops) ir::clone(inside, op, map);
    scan.body().yields = map(forward_.body().yields);
    return scan.op->results;
  }

  std::vector<std::pair<Value*, Value*>> find_outer_scalars() const {
    const ir::Region& body = forward_.body();
    std::vector<std::pair<Value*, Value*>> found;
    Values uses = body.yields;
    for (const Op* op : body.ops) uses.insert(uses.end(), op->operands.begin(), op->operands.end());
    for (Value* x : uses) {
      if (x->constant || x->owner == forward_.op || std::ranges::count(body.ops, x->def) > 0) {
        continue;
      }
      found.emplace_back(x, sweep_.primal(x));
    }
    return found;
  }

  /// Lane i has the Jacobian of the step that follows it. Products of such matrices have no other
  /// entries.
  Matrix jacobian(const Step& step) const {
    Matrix matrix;
    for (size_t j = 0; j < count_; ++j) {
      if (!is_float(j)) continue;
      Values seeds(count_, nullptr);
      seeds[j] = filled(j, 1);
      const Gradients gradients = step.pull(seeds);
      for (size_t i = 0; i < count_; ++i) {
        if (Value* slope = step.find(gradients, forward_.earlier(i))) {
          matrix[{i, j}] = neighbour(slope, 1, filled(i, 0));
        }
      }
    }
    for (size_t k = 0; k < count_; ++k) {
      for (size_t i = 0; i < count_; ++i) {
        for (size_t j = 0; j < count_; ++j) {
          if (matrix.contains({i, k}) && matrix.contains({k, j}) && !matrix.contains({i, j})) {
            matrix[{i, j}] = filled(i, 0);
          }
        }
      }
    }
    return matrix;
  }

  /// Scans the maps `g => own + matrix * g` backwards.
  Values whole_gradients(const Values& own, const Matrix& matrix) const {
    Values tiles;
    std::map<size_t, size_t> vector_place;
    std::map<std::pair<size_t, size_t>, size_t> matrix_place;
    for (size_t i = 0; i < count_; ++i) {
      if (!is_float(i)) continue;
      vector_place[i] = tiles.size();
      tiles.push_back(own[i] != nullptr ? own[i] : filled(i, 0));
    }
    for (const auto& [entry, tile] : matrix) {
      matrix_place[entry] = tiles.size();
      tiles.push_back(tile);
    }
    const ir::Combination scan = builder_.scan(tiles, dim_, !forward_.is_reverse());
    ir::Builder inside = builder_.inside(scan.body());
    Values& yields = scan.body().yields;
    yields.resize(tiles.size());
    for (const auto& [i, place] : vector_place) yields[place] = scan.later(place);
    const auto add_product = [&](size_t to, size_t left, size_t right) {
      Value* factor = inside.cast(scan.earlier(right), tiles[to]->dtype());
      yields[to] =
          plus(inside, yields[to], inside.pointwise(OpKind::Mul, {scan.later(left), factor}));
    };
    for (const auto& [entry, left] : matrix_place) {
      add_product(vector_place.at(entry.first), left, vector_place.at(entry.second));
      for (const auto& [other, right] : matrix_place) {
        if (other.first != entry.second) continue;
        add_product(matrix_place.at({entry.first, other.second}), left, right);
      }
    }
    for (size_t i = 0; i < yields.size(); ++i) {
      if (yields[i] == nullptr) yields[i] = builder_.kernel().constant(tiles[i]->dtype(), 0.0);
    }
    Values whole(count_, nullptr);
    for (const auto& [i, place] : vector_place) whole[i] = scan.op->results[place];
    return whole;
  }

  /// The first lane is its own result; the others are the later arguments of a step.
  void distribute(const Step& step, const Values& whole) const {
    const Term is_first = is_end(-1);
    const Gradients gradients = step.pull(whole);
    for (size_t i = 0; i < count_; ++i) {
      Value* operand = forward_.op->operands[i];
      if (!sweep_.is_active(operand)) continue;
      Value* later = step.find(gradients, forward_.later(i));
      const Term rest = term(later != nullptr ? later : filled(i, 0));
      sweep_.add(operand, is_first.select(term(whole[i]), rest).value);
    }
    for (Value* scalar : step.captured()) {
      Value* g = step.find(gradients, scalar);
      if (g == nullptr) continue;
      // The masked lanes of the scan's own dimension never count.
      const MaskedGradient lanes{is_first.select(term(g).number(0), term(g))};
      const MaskedGradient rows = lanes.summed_to(ir::dims_without(g->type.rank(), dim_));
      sweep_.add(scalar, rows.summed_to({}, &sweep_).whole().value);
    }
  }

  ir::Combination forward_;
  Sweep& sweep_;
  ir::Builder& builder_;
  std::vector<ir::Axis*> axes_;
  int dim_;
  size_t count_;
  std::vector<std::pair<Value*, Value*>> outer_scalars_ = find_outer_scalars();
};

}  // namespace

void pull_back_combination(const Op* op, Sweep& sweep) {
  // Views change nothing.
  ScanReversal({const_cast<Op*>(op)}, sweep).run();
}

}  // namespace deuteron::autodiff
