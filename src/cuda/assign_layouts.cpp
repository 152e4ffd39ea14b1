#include <algorithm>
#include <map>
#include <numeric>
#include <optional>

#include "cuda/lowering.h"
#include "cuda/reshape_layout.h"
#include "passes/access_facts.h"
#include "passes/simplify.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

constexpr int64_t kSectorBytes = 32;
// Far more than fit in registers: such tiles live in local memory, slowly but correctly.
constexpr int64_t kMostSlots = 8192;

/// The layout of a tile after `Broadcast` with no new dimensions.
Layout transposed(const Layout& layout, const Ints& dims) {
  Ints inverse(dims.size());
  for (size_t i = 0; i < dims.size(); ++i) inverse[dims[i]] = static_cast<int64_t>(i);
  return layout.select(inverse);
}

/// Whether a warp uses whole memory sectors when it accesses a tile in this layout.
bool coalesces(Access access, const Layout& layout) {
  const int dim = contiguous_dim(access);
  // A vector is small, and a thread of an accumulator uses the rest of a sector next.
  if (dim < 0 || access.value()->type.rank() == 1) return true;
  if (Mapping::is_accumulator(layout) && dim == layout.slots[0].dim) return true;
  int64_t run = std::ssize(neighbours(layout, dim, layout.extent(dim)));
  int64_t lanes_left = kWarpThreads;
  for (const Digit& digit : layout.threads) {
    const int64_t lanes = std::gcd(digit.size, lanes_left);
    if (digit.dim == dim && digit.stride == run) run *= lanes;
    lanes_left /= lanes;
  }
  return run == layout.extent(dim) || run * size_bytes(access.tensor()->dtype) >= kSectorBytes;
}

/// Row-major with no padding, so that a reshape moves nothing.
Layout dense(const std::vector<Axis*>& axes) {
  Layout layout{.shared = true};
  for (int dim = static_cast<int>(axes.size()); dim-- > 0;) {
    layout.slots.push_back({axes[dim]->block, dim, 1});
  }
  return layout;
}

/// As `dense`, but only as far along each dimension as an extract reaches.
Layout window(Extract extract) {
  Layout layout = dense(extract.source()->type.axes);
  const std::vector<Index> indices = extract.indices();
  for (Digit& digit : layout.slots) {
    const Index& index = indices[digit.dim];
    const std::optional<int64_t> base = index.base->as_int();
    if (!base || *base < 0 || *base >= digit.size) continue;
    const int64_t lanes = index.dim < 0 ? 1 : extract.op->result()->type.axes[index.dim]->block;
    digit.size = std::min(digit.size, *base + std::max<int64_t>(index.step, 0) * (lanes - 1) + 1);
  }
  return layout;
}

/// Whether an op works lane by lane, and must run once: all its tiles then share one layout.
bool runs_once(const Op* op) {
  return op->kind == OpKind::Store || op->kind == OpKind::Atomic || op->kind == OpKind::Print ||
         op->kind == OpKind::Assembly || op->kind == OpKind::Exchange ||
         op->kind == OpKind::Handover;
}

bool reduces(const Op* op) {
  return op->kind == OpKind::Reduce || op->kind == OpKind::LogSumExp ||
         op->kind == OpKind::ReduceSlots;
}

/// Finds the anchored tiles: those whose layout follows from the ops that make them.
class Anchors {
 public:
  Anchors(const Kernel& kernel, const Mapping& mapping) : mapping_(mapping) {
    visit(kernel.body());
  }

  std::optional<Layout> of(const Value* value) const {
    const auto found = layouts_.find(value);
    return found == layouts_.end() ? std::nullopt : std::optional(found->second);
  }

  /// The layout in which an op that takes any gets its operand.
  Layout or_blocked(const Value* value, int fast_dim = -1) const {
    const auto anchored = of(value);
    return anchored ? *anchored : mapping_.blocked(value->type.axes, fast_dim);
  }

  /// The layout of an op that `runs_once`; nothing if it has only scalars.
  std::optional<Layout> shared_by(Op* op) const {
    std::vector<Value*> tiles = op->operands;
    tiles.insert(tiles.end(), op->results.begin(), op->results.end());
    std::erase_if(tiles, [](const Value* value) { return value->is_scalar(); });
    if (tiles.empty()) return std::nullopt;
    if (!is_access(op->kind))
      return best_of(op->operands).value_or(mapping_.blocked(tiles[0]->type.axes));
    const Access access{op};
    const Layout layout = or_blocked(access.value(), contiguous_dim(access));
    return coalesces(access, layout)
               ? layout
               : mapping_.blocked(access.value()->type.axes, contiguous_dim(access));
  }

 private:
  void set(const Value* value, const std::optional<Layout>& layout) {
    if (layout && !value->is_scalar()) {
      layouts_[value] = *layout;
    } else {
      layouts_.erase(value);
    }
  }

  void visit(const Region& region) {
    for (Op* op : region.ops) visit(op);
  }

  void visit(Op* op) {
    if (is_pointwise(op->kind)) {
      set(op->result(), best_of(op->operands));
    } else if (op->kind == OpKind::Broadcast) {
      const auto source = of(op->operands[0]);
      const bool transposes = source && op->operands[0]->type.rank() == op->result()->type.rank();
      set(op->result(),
          transposes ? std::optional(transposed(*source, op->get<Ints>("dims"))) : std::nullopt);
    } else if (op->kind == OpKind::Reshape) {
      const Value* x = op->operands[0];
      set(op->result(),
          of(x) ? reshaped(*of(x), x->type.axes, op->result()->type.axes, mapping_) : std::nullopt);
    } else if (runs_once(op)) {
      for (const Value* result : op->results) set(result, shared_by(op));
    } else if (reduces(op)) {
      const Type& type = op->operands[0]->type;
      const Layout whole = or_blocked(op->operands[0]);
      const Layout row = whole.select(dims_without(type.rank(), static_cast<int>(op->get("dim"))));
      for (const Value* result : op->results)
        set(result, result->type.rank() == type.rank() ? whole : row);
    } else if (op->kind == OpKind::Wgmma) {
      set(op->result(), mapping_.accumulator(op->result()->type.axes));
    } else if (op->kind == OpKind::Dot) {
      const Type& type = op->result()->type;
      set(op->result(), mapping_.blocked(type.axes, type.rank() - 1));
    } else if (op->kind == OpKind::For) {
      visit_loop({op});
    } else if (op->kind == OpKind::If) {
      for (const Region& region : op->regions) visit(region);
      for (size_t i = 0; i < op->results.size(); ++i) {
        settle(op->results[i], best_of({op->regions[0].yields[i], op->regions[1].yields[i]}));
      }
    }
  }

  /// The first pass shows what layout the body gives each carried value; the second assumes it.
  void visit_loop(Loop loop) {
    for (size_t i = 0; i < loop.carry_count(); ++i) set(loop.carried(i), std::nullopt);
    visit(loop.body());
    for (size_t i = 0; i < loop.carry_count(); ++i) {
      settle(loop.carried(i), best_of({loop.next(i), loop.init(i)}));
      set(loop.op->results[i], of(loop.carried(i)));
    }
    if (loop.carry_count() > 0) visit(loop.body());
  }

  void settle(const Value* value, const std::optional<Layout>& layout) {
    if (!value->is_scalar()) set(value, layout ? *layout : mapping_.blocked(value->type.axes));
  }

  /// An accumulator's layout wins, since that is the dearest to leave.
  std::optional<Layout> best_of(const std::vector<Value*>& values) const {
    std::optional<Layout> best;
    for (const Value* value : values) {
      const auto layout = of(value);
      if (layout && !best) best = layout;
      if (layout && Mapping::is_accumulator(*layout)) return layout;
    }
    return best;
  }

  const Mapping& mapping_;
  std::map<const Value*, Layout> layouts_;
};

class LayoutPass {
 public:
  LayoutPass(Kernel& kernel, const Mapping& mapping)
      : kernel_(kernel), mapping_(mapping), anchors_(kernel, mapping) {}

  void run() {
    visit(kernel_.body());
    splice(kernel_.body());
    remove_dead_code(kernel_);
    walk(kernel_.root, [&](const Op* op) {
      for (const Value* result : op->results) check(result, op);
    });
  }

 private:
  void check(const Value* value, const Op* op) const {
    if (mapping_.count_shared_out(value->type.axes) > (is_shared(value) ? 0 : 1)) {
      throw Unfit{"a tile would have to move between the blocks of a cluster", op->loc};
    }
    if (op->kind == OpKind::Exchange && Partner::of(op).slots + Partner::of(op).threads == 0) {
      throw Unfit{"a scan or a sort would cross the blocks of a cluster", op->loc};
    }
    if (!is_shared(value) && slot_count(value) > kMostSlots) {
      throw Unfit{fmt("a thread would hold {} elements of one tile", slot_count(value)), op->loc};
    }
  }

  /// Whether an op's result is made only on demand, in the layout that is asked of it.
  bool is_free(const Op* op) const {
    return op->results.size() == 1 && !op->result()->is_scalar() && !is_shared(op->result()) &&
           !anchors_.of(op->result());
  }

  Builder before(Op* op) { return {kernel_, before_[op], op->loc}; }

  Value* to_shared(Builder& builder, Value* tile, const Layout& layout) {
    return builder.value(OpKind::ToShared, {tile}, {tile->dtype(), tile->type.axes, layout});
  }

  Value* convert(Builder& builder, Value* tile, const Layout& layout) {
    if (tile->type.layout == layout) return tile;
    const auto lead = std::ranges::find_if(layout.threads, [](Digit d) { return d.dim >= 0; });
    const int fast_dim = lead != layout.threads.end() ? lead->dim : tile->type.rank() - 1;
    Value* shared = to_shared(builder, tile, mapping_.shared(tile->type, fast_dim, false));
    return builder.value(OpKind::FromShared, {shared}, {tile->dtype(), tile->type.axes, layout});
  }

  /// `value` in `layout`. New ops stand next to its definition, where every use can see them.
  Value* in_layout(Value* value, const Layout& layout) {
    if (value->is_scalar() || is_shared(value) || value->type.layout == layout) return value;
    const auto key = std::pair(value, to_text(layout));
    if (const auto found = versions_.find(key); found != versions_.end()) return found->second;
    Value* version = nullptr;
    if (value->type.layout) {
      Builder builder =
          value->def != nullptr
              ? Builder(kernel_, after_[value->def], value->def->loc)
              : Builder(kernel_, at_start_[value->owner->regions.data()], value->owner->loc);
      version = convert(builder, value, layout);
    } else {
      make_inputs(value->def, layout);
      version = make(value->def, layout);
    }
    return versions_[key] = version;
  }

  /// Makes the pointwise ops that one needs, deepest first, so that a long chain needs no deep
  /// recursion.
  void make_inputs(Op* op, const Layout& layout) {
    if (!is_pointwise(op->kind)) return;
    const std::string name = to_text(layout);
    const auto is_missing = [&](Value* x) {
      return !x->is_scalar() && !x->type.layout && is_pointwise(x->def->kind) &&
             !versions_.contains({x, name});
    };
    for (std::vector<Op*> path{op}; !path.empty();) {
      Op* top = path.back();
      const auto next = std::ranges::find_if(top->operands, is_missing);
      if (next != top->operands.end()) {
        path.push_back((*next)->def);
        continue;
      }
      path.pop_back();
      if (top != op) versions_[{top->result(), name}] = make(top, layout);
    }
  }

  /// An extract's source in shared memory.
  Value* staged(Extract extract) {
    Value* x = extract.source();
    const Layout layout = window(extract);
    Value*& version = versions_[{x, fmt("{} in {}", layout, region_numbers_.at(extract.op))}];
    if (version != nullptr) return version;
    Value* tile = in_layout(x, anchors_.or_blocked(x));
    Builder builder = before(first_extracts_.at({x, region_numbers_.at(extract.op)}));
    return version = to_shared(builder, tile, layout);
  }

  Value* make(Op* op, const Layout& layout) {
    Type type = op->result()->type;
    type.layout = layout;
    Builder builder = before(op);
    if (op->kind == OpKind::Reshape) {
      Value* x = op->operands[0];
      if (const auto same = reshaped(layout, type.axes, x->type.axes, mapping_)) {
        return builder.value(OpKind::Reshape, {in_layout(x, *same)}, type);
      }
      Value* shared = to_shared(builder, in_layout(x, anchors_.or_blocked(x)), dense(x->type.axes));
      shared = builder.value(OpKind::Reshape, {shared}, {type.dtype, type.axes, dense(type.axes)});
      return builder.value(OpKind::FromShared, {shared}, type);
    }
    if (op->kind == OpKind::Load && !coalesces({op}, layout)) {
      const Layout own = mapping_.blocked(type.axes, contiguous_dim({op}));
      if (own != layout) return convert(builder, in_layout(op->result(), own), layout);
    }
    std::vector<Value*> operands = op->operands;
    const Layout wanted =
        op->kind == OpKind::Broadcast ? layout.select(op->get<Ints>("dims")) : layout;
    for (Value*& operand : operands) {
      const bool is_source = op->kind == OpKind::Extract && &operand == &operands.back();
      operand = is_source ? staged({op}) : in_layout(operand, wanted);
    }
    Value* result = builder.value(op->kind, operands, type, op->attrs);
    result->name = op->result()->name;
    return result;
  }

  /// A left operand as the registers that `wgmma` takes. 16-bit floats are held so anyway.
  Value* in_words(Value* tile, Op* wgmma) {
    Layout layout = mapping_.left_operand(tile->type);
    if (is_half(tile->dtype())) return in_layout(tile, layout);
    Attributes attrs;
    const Layout accumulator = mapping_.accumulator(tile->type.axes);
    if (size_bytes(tile->dtype()) == 1 && anchors_.of(tile) == accumulator)
      attrs["regroup"] = int64_t{1};
    tile = in_layout(tile, attrs.empty() ? layout : accumulator);
    if (size_bytes(tile->dtype()) == 1) layout.slots.erase(layout.slots.begin());
    return before(wgmma).value(OpKind::Pack, {tile}, {DType::U32, tile->type.axes, layout}, attrs);
  }

  void request(std::vector<Value*>& values, const Layout& layout) {
    for (Value*& value : values) value = in_layout(value, layout);
  }

  void request_like(Value*& value, const Value* model) {
    if (!value->is_scalar()) value = in_layout(value, *model->type.layout);
  }

  void visit(Region& region) {
    for (Value* arg : region.args) arg->type.layout = anchors_.of(arg);
    const size_t number = region_count_++;
    for (Op* op : region.ops) {
      if (op->kind == OpKind::Extract) {
        region_numbers_[op] = number;
        first_extracts_.try_emplace({Extract{op}.source(), number}, op);
      }
      if (is_free(op)) continue;
      for (Value* result : op->results) {
        if (!is_shared(result)) result->type.layout = anchors_.of(result);
      }
      for (Region& inner : op->regions) visit(inner);
      request_operands(op);
    }
  }

  void request_operands(Op* op) {
    if (runs_once(op)) {
      if (const auto layout = anchors_.shared_by(op)) request(op->operands, *layout);
      return;
    }
    switch (op->kind) {
      case OpKind::Extract:
        op->operands.back() = staged({op});
        return;
      case OpKind::Reshape:
        return request(op->operands, *anchors_.of(op->operands[0]));
      case OpKind::TmaStore:
        return request(op->operands, mapping_.accumulator(op->operands.back()->type.axes));
      case OpKind::ToShared:
        return request(op->operands, anchors_.or_blocked(op->operands[0],
                                                         op->result()->type.layout->slots[0].dim));
      case OpKind::Reduce:
      case OpKind::ReduceSlots:
      case OpKind::LogSumExp:
        op->operands[0] = in_layout(op->operands[0], anchors_.or_blocked(op->operands[0]));
        for (size_t i = 1; i < op->operands.size(); ++i)
          request_like(op->operands[i], op->results[0]);
        return;
      case OpKind::Wgmma:
        if (!is_shared(op->operands[0])) op->operands[0] = in_words(op->operands[0], op);
        return request_like(op->operands[2], op->result());
      case OpKind::Dot:
        for (const int i : {0, 1}) {
          Value* tile = in_layout(op->operands[i], anchors_.or_blocked(op->operands[i]));
          Builder builder = before(op);
          op->operands[i] =
              to_shared(builder, tile, mapping_.shared(tile->type, tile->type.rank() - 1, false));
        }
        return request_like(op->operands[2], op->result());
      case OpKind::Broadcast:
        return request(op->operands, op->result()->type.layout->select(op->get<Ints>("dims")));
      case OpKind::For:
      case OpKind::If:
        for (size_t i = 0; i < op->results.size(); ++i) {
          for (Region& region : op->regions) request_like(region.yields[i], op->results[i]);
          if (op->kind == OpKind::For) request_like(Loop{op}.init(i), op->results[i]);
        }
        return;
      default:
        if (is_pointwise(op->kind)) {
          for (Value*& operand : op->operands) request_like(operand, op->result());
        }
    }
  }

  void splice(Region& region) {
    std::vector<Op*> ops = at_start_[&region];
    for (Op* op : region.ops) {
      for (Region& inner : op->regions) splice(inner);
      ops.insert(ops.end(), before_[op].begin(), before_[op].end());
      if (!is_free(op)) ops.push_back(op);
      ops.insert(ops.end(), after_[op].begin(), after_[op].end());
    }
    region.ops = ops;
  }

  Kernel& kernel_;
  const Mapping& mapping_;
  Anchors anchors_;
  std::map<std::pair<Value*, std::string>, Value*> versions_;
  std::map<const Op*, std::vector<Op*>> before_;
  std::map<const Op*, std::vector<Op*>> after_;
  std::map<const Region*, std::vector<Op*>> at_start_;
  // The extracts of one tile in one region share its copy in shared memory.
  size_t region_count_ = 0;
  std::map<const Op*, size_t> region_numbers_;
  std::map<std::pair<const Value*, size_t>, Op*> first_extracts_;
};

}  // namespace

void assign_layouts(Kernel& kernel, Lowering& lowering) {
  LayoutPass(kernel, lowering.mapping).run();
}

}  // namespace deuteron::cuda
