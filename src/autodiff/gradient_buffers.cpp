#include "autodiff/gradient_buffers.h"

#include <algorithm>
#include <utility>

#include "ir/plan_arithmetic.h"

namespace deuteron::autodiff {
namespace {

using plan::Expr;
using plan::integer;

constexpr int kVectorBytes = 16;
constexpr int kFirstStorage = 1 << 24;

/// How the elements of a tensor lie, leaving aside dimensions with a stride of 0.
enum class Packing { Dense, Apart, Unknown };

Packing packing_of(const std::vector<Expr>& sizes, const std::vector<Expr>& strides) {
  if (strides == contiguous_strides(sizes) || as_int(product(sizes)) == 0) return Packing::Dense;
  std::vector<std::pair<int64_t, int64_t>> dimensions;  // Stride and size.
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (as_int(sizes[i]) == 1 || as_int(strides[i]) == 0) continue;
    if (!is_constant(sizes[i]) || !is_constant(strides[i])) return Packing::Unknown;
    dimensions.emplace_back(*as_int(strides[i]), *as_int(sizes[i]));
  }
  std::ranges::sort(dimensions);
  int64_t span = 1;
  Packing packing = Packing::Dense;
  for (const auto& dimension : dimensions) {
    if (dimension.first < span) return Packing::Unknown;
    if (dimension.first > span) packing = Packing::Apart;
    span += dimension.first * (dimension.second - 1);
  }
  return packing;
}

Expr distinct_elements(const std::vector<Expr>& sizes, const std::vector<Expr>& strides) {
  Expr count = integer(1);
  for (size_t i = 0; i < sizes.size(); ++i)
    count = count * (as_int(strides[i]) == 0 ? smaller(sizes[i], integer(1)) : sizes[i]);
  return count;
}

/// How many dimensions of `base` the view has as they are, or -1 if it has any other of its own.
int kept_dimensions(const plan::View& view, const Base& base) {
  std::vector<bool> is_kept(base.sizes.size());
  for (size_t i = 0; i < view.sizes.size(); ++i) {
    if (as_int(view.sizes[i]) == 1 || as_int(view.strides[i]) == 0) continue;
    size_t k = 0;
    while (k < is_kept.size() &&
           (is_kept[k] || base.sizes[k] != view.sizes[i] || base.strides[k] != view.strides[i])) {
      ++k;
    }
    if (k == is_kept.size()) return -1;
    is_kept[k] = true;
  }
  return static_cast<int>(std::ranges::count(is_kept, true));
}

/// Whether each dimension of the view goes on where another ends, or runs along one of `base` that
/// no other does.
bool follows_base(const plan::View& view, const Base& base) {
  std::vector<Expr> unused = base.strides;
  for (size_t i = 0; i < view.sizes.size(); ++i) {
    const Expr& stride = view.strides[i];
    bool is_apart = as_int(view.sizes[i]) == 1 || as_int(stride) == 0;
    for (size_t k = 0; k < view.sizes.size(); ++k) {
      is_apart |= k != i && (stride == view.strides[k] * view.sizes[k] ||
                             stride == view.sizes[k] * view.strides[k]);
    }
    if (is_apart) continue;
    const auto along = std::ranges::find_if(unused, [&](const Expr& it) {
      return it == stride ||
             (is_constant(stride) && as_int(it) > 0 && *as_int(stride) % *as_int(it) == 0);
    });
    if (along == unused.end()) return false;
    unused.erase(along);
  }
  return true;
}

/// Dense, and contiguous along the dimension that `strides` are.
std::vector<Expr> dense_strides(const std::vector<Expr>& sizes, const std::vector<Expr>& strides) {
  size_t last = sizes.size();
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (as_int(strides[i]) == 1 && as_int(sizes[i]) != 1) last = i;
  }
  if (last == sizes.size()) return contiguous_strides(sizes);
  std::vector<Expr> dense(sizes.size(), integer(1));
  Expr stride = sizes[last];
  for (size_t i = sizes.size(); i-- > 0;) {
    if (i != last) dense[i] = std::exchange(stride, stride * sizes[i]);
  }
  return dense;
}

}  // namespace

GradientBuffers::GradientBuffers(const PlanFacts& facts, PlanWriter& writer, ir::DType narrow_dtype)
    : facts_(facts), writer_(writer), narrow_dtype_(narrow_dtype) {
  for (const auto& entry : facts.bases()) {
    if (entry.second.kind == Base::Kind::Object) continue;
    Layout& layout = layouts_[entry.first] = layout_for(entry.first, entry.second);
    if (facts.has_relatives(entry.first)) place_in_family(entry.first, layout);
  }
}

GradientBuffers::Layout GradientBuffers::layout_for(TensorSlot slot, const Base& base) {
  Layout layout{base.sizes, base.strides};
  const bool repeats =
      std::ranges::any_of(base.strides, [](const Expr& it) { return as_int(it) == 0; });
  layout.is_dense = base.kind == Base::Kind::Allocation ||
                    (!repeats && packing_of(base.sizes, base.strides) == Packing::Dense);
  // What the sizes were computed from may change while the tensor lives.
  for (std::vector<Expr>* numbers : {&layout.sizes, &layout.strides}) {
    for (Expr& number : *numbers) {
      if (base.kind == Base::Kind::Input || is_constant(number)) continue;
      const int kept = writer_.slots().scalars++;
      notes_[slot].push_back({plan::Assign{kept, number}});
      number = plan::slot_expr(kept, ir::DType::I64);
    }
  }
  if (!layout.is_dense && !base.is_viewed) {
    layout.strides = dense_strides(layout.sizes, layout.strides);
    layout.is_dense = layout.has_own_strides = true;
  }
  layout.span = layout.is_dense ? product(layout.sizes) : span_of(layout.sizes, layout.strides);
  return layout;
}

void GradientBuffers::place_in_family(TensorSlot slot, Layout& layout) {
  const auto new_scalar = [&] {
    return plan::slot_expr(writer_.slots().scalars++, ir::DType::I64);
  };
  const TensorSlot family = facts_.family(slot);
  if (!totals_.contains(family)) totals_[family] = new_scalar();
  layout.offset = new_scalar();
  if (facts_.base(slot).kind == Base::Kind::Variable) {
    layout.span = new_scalar();
    return;
  }
  const Expr& total = totals_.at(family);
  const Expr vectors =
      plan::apply(ir::OpKind::FloorDiv, {layout.span, integer(kVectorBytes)}) + integer(1);
  notes_[slot].push_back({plan::Assign{layout.offset.slot, total}});
  notes_[slot].push_back({plan::Assign{total.slot, total + vectors * integer(kVectorBytes)}});
}

plan::Block GradientBuffers::prologue() const {
  plan::Block block;
  for (const auto& entry : totals_) block.push_back({plan::Assign{entry.second.slot, integer(0)}});
  for (const auto& entry : notes_) {
    if (facts_.base(entry.first).kind == Base::Kind::Input)
      block.insert(block.end(), entry.second.begin(), entry.second.end());
  }
  return block;
}

plan::Block GradientBuffers::notes_after(const plan::Statement& statement) const {
  plan::Block block;
  const auto add = [&](TensorSlot slot) {
    const auto found = notes_.find(slot);
    if (found != notes_.end())
      block.insert(block.end(), found->second.begin(), found->second.end());
  };
  if (const auto* made = std::get_if<plan::Allocate>(&statement.action)) add(made->slot);
  if (const auto* callback = std::get_if<plan::Callback>(&statement.action)) {
    for (const plan::Yield* yield : filled_by(callback->result)) add(yield->slot);
  }
  const auto* rebind = std::get_if<plan::Rebind>(&statement.action);
  if (rebind != nullptr && layouts_.contains(rebind->base)) {
    const Layout& variable = layouts_.at(rebind->slot);
    block.push_back({plan::Assign{variable.offset.slot, layouts_.at(rebind->base).offset}});
    block.push_back({plan::Assign{variable.span.slot, layouts_.at(rebind->base).span}});
  }
  return block;
}

ir::DType GradientBuffers::final_dtype(TensorSlot base) const {
  const ir::DType dtype = facts_.base(base).dtype;
  return ir::is_float(dtype) && ir::size_bytes(dtype) > 1 ? dtype : narrow_dtype_;
}

Target GradientBuffers::target_of(const Operand& operand) const {
  Target target{facts_.family(operand.base)};
  target.is_empty = is_empty(operand.base) && is_all_of_base(operand);
  const Base& base = facts_.base(operand.base);
  const bool may_overlap = base.kind == Base::Kind::Yielded && !layouts_.at(operand.base).is_dense;
  if (operand.view) {
    target.overlaps = packing_of(operand.view->sizes, operand.view->strides) == Packing::Unknown &&
                      (may_overlap || kept_dimensions(*operand.view, base) < 0);
  } else {
    target.overlaps = may_overlap;
  }
  return target;
}

bool GradientBuffers::overlaps_itself(const Operand& operand) const {
  const Base& base = facts_.base(operand.base);
  const std::vector<Expr>& sizes = operand.view ? operand.view->sizes : base.sizes;
  const std::vector<Expr>& strides = operand.view ? operand.view->strides : base.strides;
  if (packing_of(sizes, strides) != Packing::Unknown) return false;
  if (std::ranges::all_of(sizes, plan::is_constant) &&
      std::ranges::all_of(strides, plan::is_constant))
    return true;
  if (base.kind != Base::Kind::Variable) return operand.view && !follows_base(*operand.view, base);
  // A variable has no strides but those of the tensors that it stands for.
  return operand.view && std::ranges::none_of(facts_.bases(), [&](const auto& other) {
           return facts_.family(other.first) == facts_.family(operand.base) &&
                  follows_base(*operand.view, other.second);
         });
}

bool GradientBuffers::is_all_of_base(const Operand& operand) const {
  if (facts_.has_relatives(operand.base)) return false;
  const Base& base = facts_.base(operand.base);
  const Layout& layout = layouts_.at(operand.base);
  if (!operand.view) {
    return !layout.has_own_strides ||
           std::ranges::none_of(base.strides, [](const Expr& it) { return as_int(it) == 0; });
  }
  const plan::View& view = *operand.view;
  if (as_int(view.offset) != 0) return false;
  const auto is_long = [](const Expr& size) { return as_int(size) != 1; };
  if (base.kind == Base::Kind::Input &&
      kept_dimensions(view, base) == std::ranges::count_if(base.sizes, is_long)) {
    return as_int(distinct_elements(view.sizes, view.strides)) != 0 &&
           std::ranges::none_of(view.strides, [](const Expr& it) { return as_int(it) == 0; });
  }
  return layout.is_dense && packing_of(view.sizes, view.strides) == Packing::Dense &&
         distinct_elements(view.sizes, view.strides) == product(base.sizes);
}

bool GradientBuffers::adopt(TensorSlot base, TensorSlot given) {
  const Layout& layout = layouts_.at(base);
  const auto [operand, tensor] = whole(base, given);
  if (!is_empty(base) || operand.view || facts_.has_relatives(base) || !layout.is_dense ||
      tensor.strides != layout.strides) {
    return false;
  }
  states_[base] = {given, final_dtype(base), true};
  return true;
}

std::pair<Operand, Strided> GradientBuffers::whole(TensorSlot base, TensorSlot given) const {
  const Layout& layout = layouts_.at(base);
  const Base::Kind kind = facts_.base(base).kind;
  if (kind == Base::Kind::Variable || (kind == Base::Kind::Yielded && !layout.is_dense)) {
    const plan::View view{-1, base, {layout.span}, {integer(1)}, integer(0)};
    return {{base, view}, {given, final_dtype(base), view.sizes, view.strides}};
  }
  return {{base},
          {given, final_dtype(base), layout.sizes,
           kind == Base::Kind::Input ? contiguous_strides(layout.sizes) : layout.strides}};
}

GradientBuffers::State GradientBuffers::allocate(TensorSlot base, ir::DType dtype) {
  const Layout& layout = layouts_.at(base);
  if (facts_.has_relatives(base))
    return {writer_.allocate(dtype, {totals_.at(facts_.family(base))}).slot, dtype};
  if (!layout.is_dense) return {writer_.allocate(dtype, {layout.span}).slot, dtype};
  return {writer_.allocate(dtype, layout.sizes, layout.strides).slot, dtype};
}

Strided GradientBuffers::flat(TensorSlot base, const State& state) const {
  const Expr& span =
      facts_.has_relatives(base) ? totals_.at(facts_.family(base)) : layouts_.at(base).span;
  return {state.slot, state.dtype, {span}, {integer(1)}};
}

void GradientBuffers::convert(TensorSlot base, ir::DType dtype) {
  const State made = allocate(base, dtype);
  if (is_empty(base)) {
    writer_.fill_with_zeros(flat(base, made));
  } else {
    const State& old = states_.at(facts_.family(base));
    writer_.copy(flat(base, made), flat(base, old));
    if (!old.is_borrowed) writer_.emit(plan::Release{old.slot});
  }
  states_[facts_.family(base)] = made;
}

void GradientBuffers::make_summable(TensorSlot base) {
  const ir::DType dtype = sum_dtype(facts_.base(base).dtype);
  if (is_empty(base) || dtype_of(base) != dtype || states_.at(facts_.family(base)).is_borrowed)
    convert(base, dtype);
}

bool GradientBuffers::prepare(const Operand& operand, Write write) {
  const TensorSlot base = operand.base;
  const bool was_empty = is_empty(base);
  if (write == Write::Colliding || facts_.has_relatives(base)) {
    make_summable(base);
  } else if (was_empty && write != Write::Exclusive && is_all_of_base(operand)) {
    states_[base] = allocate(base, final_dtype(base));
  } else if (was_empty || states_.at(base).is_borrowed) {
    convert(base, final_dtype(base));
  }
  return was_empty;
}

void GradientBuffers::release(TensorSlot base) {
  if (is_empty(base) || facts_.has_relatives(base)) return;
  if (!states_.at(base).is_borrowed) writer_.emit(plan::Release{states_.at(base).slot});
  states_.erase(base);
}

TensorSlot GradientBuffers::bind(BoundKernel& bound, ir::Tensor* tensor, const Operand& operand,
                                 int alignment_elements) {
  const State& state = states_.at(facts_.family(operand.base));
  const Layout& layout = layouts_.at(operand.base);
  tensor->dtype = state.dtype;
  tensor->storage = kFirstStorage + facts_.family(operand.base);
  tensor->alignment_bytes = kVectorBytes;
  if (layout.has_own_strides) {
    std::vector<Expr> sizes;
    for (size_t i = 0; i < layout.sizes.size(); ++i) {
      const bool repeats = as_int(facts_.base(operand.base).strides[i]) == 0;
      sizes.push_back(repeats ? layout.sizes[i] : bound.expr_of(tensor->sizes[i]));
    }
    const std::vector<Expr> strides = dense_strides(sizes, facts_.base(operand.base).strides);
    for (size_t i = 0; i < strides.size(); ++i) tensor->strides[i] = bound.value_of(strides[i]);
  }
  Expr offset = operand.view ? operand.view->offset : integer(0);
  if (const int64_t known = as_int(offset).value_or(alignment_elements); known != 0) {
    const int64_t step = std::min<int64_t>(known & -known, kVectorBytes);
    tensor->alignment_bytes =
        static_cast<int>(std::min<int64_t>(step * ir::size_bytes(state.dtype), kVectorBytes));
  }
  if (facts_.has_relatives(operand.base)) offset = offset + layout.offset;
  if (as_int(offset) == 0) return state.slot;
  return writer_.view(state.slot, {}, {}, offset);
}

void GradientBuffers::back_up(TensorSlot base) {
  const TensorSlot family = facts_.family(base);
  if (originals_.contains(family)) return;
  originals_[family] = states_.at(family);
  states_.at(family).is_borrowed = true;
  convert(base, dtype_of(base));
}

void GradientBuffers::restore() {
  for (const auto& entry : std::exchange(originals_, {})) {
    writer_.emit(plan::Release{states_.at(entry.first).slot});
    states_.at(entry.first) = entry.second;
  }
}

std::optional<TensorSlot> GradientBuffers::finish(TensorSlot base) {
  if (is_empty(base)) return std::nullopt;
  const Layout& layout = layouts_.at(base);
  if (!facts_.has_relatives(base) && layout.is_dense) {
    if (dtype_of(base) != final_dtype(base) || states_.at(base).is_borrowed)
      convert(base, final_dtype(base));
    return states_.at(base).slot;
  }
  const State& state = states_.at(facts_.family(base));
  const Expr offset = facts_.has_relatives(base) ? layout.offset : integer(0);
  const TensorSlot view = writer_.view(state.slot, layout.sizes, layout.strides, offset);
  if (!layout.is_dense && facts_.base(base).kind == Base::Kind::Yielded) return view;
  const Strided result = writer_.allocate(final_dtype(base), layout.sizes);
  writer_.copy(result, {view, state.dtype, layout.sizes, layout.strides});
  return result.slot;
}

}  // namespace deuteron::autodiff
