// Seeded random kernels, whose results every pass must preserve. They compute in integers, so that
// the order of a sum cannot excuse a difference.
#include <algorithm>
#include <array>
#include <random>
#include <utility>

#include "ir/builder.h"
#include "ir/printer.h"
#include "ir/verifier.h"
#include "passes/bind_block_sizes.h"
#include "passes/effects.h"
#include "passes/harness.h"
#include "passes/optimize.h"
#include "passes/tile_slice.h"

namespace deuteron::testing {
namespace {

using ir::Axis;
using ir::Builder;
using ir::DType;
using ir::OpKind;
using ir::Value;
using Axes = std::vector<Axis*>;

constexpr int kSeeds = 200;

class Generator {
 public:
  explicit Generator(int seed) : random_(seed), hides_masked_lanes_(seed % 3 != 0) {}

  ir::Kernel generate() {
    kernel_ = ir::parse_kernel(R"(kernel random
axis a
axis b
axis c
axis slice block=5
scalar %n: i32 multiple_of=2 hint=6
scalar %length: i32 hint=4
tensor in: i32[8, 8, 8]
tensor scratch: i32[8, 8, 8]
tensor out: i32[8, 8, 8]
parallel (%i, %stop) = 0 to 4 by a {
}
)");
    for (int i = 0; i < 3; ++i) kernel_.axes[i]->block = 1 + below(4);
    if (below(2) == 0) {
      kernel_.axes[3]->length = kernel_.scalars[1];
      if (below(2) == 0) kernel_.axes[3]->block = Axis::kUnbounded;
    }
    looped_ = {kernel_.axes[0]};
    ranges_ = ir::ranges(kernel_.root);
    values_ = {kernel_.scalars[0], ranges_[0].position, ranges_[0].stop};
    Builder builder(kernel_, kernel_.body().ops);
    fill(builder, 20);
    return std::move(kernel_);
  }

 private:
  int below(size_t count) { return static_cast<int>(random_() % count); }

  template <typename Items>
  auto any_of(const Items& items) {
    return items[below(items.size())];
  }

  Value* constant() {
    return kernel_.index(any_of(std::array{0, 0, 1, 1, 2, 3, 4, -1, 200, INT32_MAX}));
  }
  Value* recent() {
    return values_[values_.size() - 1 - below(std::min<size_t>(values_.size(), 5))];
  }

  Axes shuffled(Axes axes) {
    for (size_t i = 1; i < axes.size(); ++i) std::swap(axes[i], axes[below(i + 1)]);
    return axes;
  }

  Axes some_axes(int count) {
    Axes axes = shuffled(kernel_.axes);
    axes.resize(count);
    return axes;
  }

  /// An earlier value, or a constant, spread over `axes`.
  Value* tile(Builder& builder, const Axes& axes) {
    for (int tries = below(8); tries > 0; --tries) {
      Value* value = below(2) == 0 ? recent() : any_of(values_);
      ir::Ints dims;
      for (const Axis* axis : value->type.axes)
        dims.push_back(std::ranges::find(axes, axis) - axes.begin());
      if (std::ranges::count(dims, std::ssize(axes)) == 0)
        return builder.broadcast(value, axes, dims);
    }
    return builder.splat(constant(), axes);
  }

  Value* condition(Builder& builder, const Axes& axes) {
    const OpKind kind = any_of(std::array{OpKind::Lt, OpKind::Le, OpKind::Eq, OpKind::Ne});
    Value* test = builder.pointwise(kind, {tile(builder, axes), tile(builder, axes)});
    return below(4) == 0 ? builder.pointwise(OpKind::Not, {test}) : test;
  }

  Value* small(Builder& builder, int bound) {
    return builder.pointwise(OpKind::Mod, {tile(builder, {}), kernel_.index(bound)});
  }

  std::vector<ir::Index> indices(Builder& builder, const Axes& axes) {
    std::vector<ir::Index> all;
    for (int dim = 0; dim < 3; ++dim) {
      Value* base = below(2) == 0 ? kernel_.index(0) : small(builder, 4);
      if (dim >= std::ssize(axes)) {
        all.push_back({base});
      } else if (below(4) > 0) {
        all.push_back({base, dim});
      } else {
        Value* lanes = builder.broadcast(builder.iota(axes[dim], DType::I32), axes, {dim});
        all.push_back({builder.pointwise(OpKind::Add, {base, lanes})});
      }
    }
    return all;
  }

  Value* arithmetic(Builder& builder, Value* x) {
    using enum OpKind;
    const Axes& axes = x->type.axes;
    if (below(6) == 0)
      return builder.pointwise(Select, {condition(builder, axes), x, tile(builder, axes)});
    if (below(6) == 0) {
      using enum DType;
      for (int i = 0; i < 2; ++i)
        x = builder.cast(x, any_of(std::array{Bool, I8, U8, I16, U32, I64, U64}));
      return builder.cast(x, I32);
    }
    const OpKind kind = any_of(
        std::array{Add, Add, Add, Sub, Mul, Min, Max, And, Or, Xor, FloorDiv, Mod, Shl, Shr});
    Value* y = below(3) == 0 ? constant() : tile(builder, axes);
    return builder.pointwise(kind, below(4) == 0 ? std::vector{y, x} : std::vector{x, y});
  }

  Value* dot(Builder& builder) {
    const Axes axes = some_axes(3);
    Value* a = tile(builder, {axes[0], axes[1]});
    Value* b = tile(builder, {axes[1], axes[2]});
    Value* acc = tile(builder, {axes[0], axes[2]});
    if (below(2) == 0) return builder.dot(a, b, acc);
    return builder.pointwise(
        OpKind::Add, {acc, builder.dot(a, b, builder.splat(kernel_.index(0), acc->type.axes))});
  }

  /// One tile under a named combiner, or two as a chain of maps `a * v + b`, which do not commute.
  Value* combination(Builder& builder, Value* x) {
    const int dim = below(x->type.rank());
    std::vector<Value*> tiles{x};
    if (below(2) == 0) tiles.push_back(tile(builder, x->type.axes));
    const ir::Combination op = hides_masked_lanes_ && below(2) == 0
                                   ? builder.scan(tiles, dim, below(2) == 0)
                                   : builder.fold(tiles, dim);
    Builder inside = builder.inside(op.body());
    const OpKind kind =
        tiles.size() == 2 ? OpKind::Mul : any_of(std::array{OpKind::Add, OpKind::Max, OpKind::Xor});
    op.body().yields = {inside.pointwise(kind, {op.earlier(0), op.later(0)})};
    if (tiles.size() == 2) {
      Value* scaled = inside.pointwise(OpKind::Mul, {op.earlier(1), op.later(0)});
      op.body().yields.push_back(inside.pointwise(OpKind::Add, {scaled, op.later(1)}));
    }
    return op.op->results.back();
  }

  /// The first lane of a tile is always valid, and so are the first four of the slice.
  Value* extract(Builder& builder, Value* x) {
    Axes axes = shuffled(x->type.axes);
    if (below(2) == 0) axes.pop_back();
    std::vector<ir::Index> at;
    for (Axis* axis : x->type.axes) {
      const auto dim = static_cast<int>(std::ranges::find(axes, axis) - axes.begin());
      const bool is_slice = axis == kernel_.axes[3];
      if (is_slice && below(3) == 0) {
        at.push_back({builder.pointwise(OpKind::Mod, {tile(builder, axes), kernel_.index(4)})});
      } else if (dim == std::ssize(axes)) {
        at.push_back({is_slice ? small(builder, 4) : kernel_.index(0)});
      } else if (is_slice && below(3) == 0) {
        at.push_back({kernel_.index(axis->length != nullptr ? 3 : 4), dim, -1});
      } else {
        at.push_back({kernel_.index(0), dim});
      }
    }
    return builder.extract(x, at, axes);
  }

  Value* rearranged(Builder& builder, Value* x) {
    if (x->is_scalar()) x = tile(builder, some_axes(1 + below(3)));
    const int choice = hides_masked_lanes_ ? below(7) : 0;
    if (choice < 3) return combination(builder, x);
    if (choice < 6) return extract(builder, x);
    return builder.sort(x, below(x->type.rank()), below(2) == 0)->results[below(2)];
  }

  Value* expression(Builder& builder) {
    Value* x = recent();
    const Axes axes = some_axes(below(4));
    switch (below(12)) {
      case 0:
        return builder.iota(any_of(kernel_.axes), DType::I32);
      case 1:
        return builder.block_size(kernel_.axes[below(kernel_.axes[3]->length != nullptr ? 3 : 4)],
                                  DType::I32);
      case 2:
      case 3: {
        Value* mask = below(3) == 0 ? condition(builder, axes) : nullptr;
        return builder.load(kernel_.tensors[below(4) / 3], indices(builder, axes), axes, mask);
      }
      case 4:
        if (x->is_scalar()) return tile(builder, axes);
        return builder.reduce(below(2) == 0 ? OpKind::Add : OpKind::Max, x, below(x->type.rank()));
      case 5:
        return hides_masked_lanes_ ? dot(builder) : tile(builder, axes);
      case 6:
      case 7:
        return rearranged(builder, x);
      default:
        return arithmetic(builder, x);
    }
  }

  /// Adds to what is there, so that no store hides an earlier one.
  void store(Builder& builder, Value* value, ir::Tensor* tensor) {
    const auto at = indices(builder, value->type.axes);
    if (below(4) == 0) {
      Value* found =
          builder.atomic(tensor, at, {value}, "add", below(8) == 0 ? "acq_rel" : "relaxed");
      if (hides_masked_lanes_ && below(4) == 0) values_.push_back(found);
      return;
    }
    Value* old = builder.load(tensor, at, value->type.axes);
    builder.store(tensor, at, builder.pointwise(OpKind::Add, {old, value}));
  }

  ir::Range range(Builder& builder) {
    ir::Range made{kernel_.index(below(2)), kernel_.index(below(7)), kernel_.axes[below(3)], 1};
    if (const int choice = below(6); choice < 2) {
      const ir::Range outer = any_of(ranges_);
      if (choice == 0) made.begin = outer.position;
      made.end = outer.stop;
    } else if (choice == 2) {
      made.end = below(2) == 0 ? kernel_.scalars[0] : small(builder, 6);
    }
    if (below(5) == 0 || (hides_masked_lanes_ && std::ranges::count(looped_, made.axis) > 0)) {
      made.axis = nullptr;
      made.step = 1 + below(3);
    }
    return made;
  }

  /// Fills `region`, and yields a value of the shape of each of `shapes`.
  void fill(const Builder& outside, ir::Region& region, const std::vector<Value*>& shapes) {
    const size_t visible = values_.size();
    const bool is_endless = !region.args.empty() && ir::Loop{region.args[0]->owner}.is_endless();
    values_.insert(values_.end(), region.args.begin() + (is_endless ? 2 : 0), region.args.end());
    Builder builder = outside.inside(region);
    ++depth_;
    fill(builder, 6);
    --depth_;
    region.yields.clear();
    for (const Value* shape : shapes) region.yields.push_back(tile(builder, shape->type.axes));
    values_.resize(visible);
  }

  /// A loop that counts down to its break.
  void repeat(Builder& builder) {
    const ir::Loop loop = builder.endless_loop({small(builder, 3), tile(builder, {})});
    Builder inside = builder.inside(loop.body());
    inside.op(OpKind::Break, {inside.pointwise(OpKind::Le, {loop.carried(0), kernel_.index(0)})});
    fill(builder, loop.body(), {loop.init(0), loop.init(1)});
    loop.next(0) = inside.pointwise(OpKind::Sub, {loop.carried(0), kernel_.index(1)});
    values_.push_back(loop.op->results[1]);
  }

  void nest(Builder& builder) {
    if (below(6) == 0) return repeat(builder);
    const ir::Range bounds = range(builder);
    std::vector<Value*> inits{recent(), any_of(values_)};
    std::erase_if(inits, [&](const Value* init) {
      return has_axis(init, kernel_.axes[3]) ||
             (hides_masked_lanes_ && has_axis(init, bounds.axis));
    });
    ir::Op* op =
        below(3) == 0 ? builder.begin_if(condition(builder, {})) : builder.loop(bounds, inits).op;
    const bool is_loop = op->kind == OpKind::For;
    looped_.push_back(is_loop ? bounds.axis : nullptr);
    ranges_.push_back(is_loop ? ir::Loop{op}.range() : ranges_[0]);
    for (ir::Region& region : op->regions) fill(builder, region, inits);
    ranges_.pop_back();
    looped_.pop_back();
    if (!is_loop) builder.finish_if(op);
    values_.insert(values_.end(), op->results.begin(), op->results.end());
  }

  void fill(Builder& builder, int count) {
    for (int i = 0; i < count; ++i) {
      const int choice = below(12);
      if (choice == 0 && depth_ < 2) {
        nest(builder);
      } else if (choice < 3) {
        store(builder, recent(), kernel_.tensors[choice == 1 ? 1 : 2]);
      } else {
        values_.push_back(expression(builder));
      }
    }
    store(builder, values_.back(), kernel_.tensors[2]);
  }

  std::mt19937 random_;
  /// What a dot, a scan, a sort or an extract leaves in masked lanes is unspecified. So a kernel
  /// either has those, or has the loops that can bring masked lanes to light: those that carry
  /// their axis, or reuse an outer one.
  bool hides_masked_lanes_;
  ir::Kernel kernel_;
  std::vector<Value*> values_;
  std::vector<ir::Range> ranges_;
  Axes looped_;
  int depth_ = 0;
};

TEST(RandomPrograms, KeepTheirResultsAndTheirText) {
  int tiled_count = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    ir::Kernel kernel = Generator(seed).generate();
    const std::string text = ir::print(kernel);
    ASSERT_EQ(ir::print(ir::parse_kernel(text)), text);
    const std::vector<double> expected = results_of(kernel);
    const auto is_kept = [&] {
      ir::verify(kernel);
      return agree(expected, results_of(kernel), 0) << "\nseed " << seed << "\n"
                                                    << text << ir::print(kernel);
    };

    // Block sizes are picked after `optimize`, which must hold for any.
    std::vector<int64_t> blocks;
    for (int i = 0; i < 3; ++i) blocks.push_back(std::exchange(kernel.axes[i]->block, 0));
    const bool can_tile = can_tile_slice(kernel, kernel.axes[3]);
    optimize(kernel);
    for (int i = 0; i < 3; ++i) kernel.axes[i]->block = blocks[i];
    ASSERT_TRUE(is_kept()) << "after optimize";

    Axis* tile = tile_slice(kernel, kernel.axes[3]);
    ASSERT_TRUE(tile != nullptr || !can_tile) << "seed " << seed;
    if (tile != nullptr) {
      tile->block = 1 + seed % 7;
      ++tiled_count;
      ASSERT_TRUE(is_kept()) << "after tile_slice";
    }
    bind_block_sizes(kernel);
    ASSERT_TRUE(is_kept()) << "after bind_block_sizes";
  }
  EXPECT_GT(tiled_count, kSeeds / 4);
}

}  // namespace
}  // namespace deuteron::testing
