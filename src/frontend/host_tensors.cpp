// The part of `Host` that keeps track of tensors: where they lie, and what may be assumed of them.
#include <algorithm>
#include <utility>

#include "frontend/host.h"
#include "frontend/size_classes.h"

namespace deuteron::frontend {
namespace {

std::string place_of(const Loc& loc) {
  return fmt("{}:{}:{}", loc.source->path, loc.line, loc.column);
}

}  // namespace

void Host::guard_size_class() {
  Assumptions found = options.assumptions;
  std::vector<HostTensor> tensors;
  Expr aligned = aligned_rows_;
  for (const auto& [tensor, address] : dynamic_inputs_) tensors.push_back(tensor);
  found.has_matrices = std::any_of(tensors.begin(), tensors.end(), is_matrix);
  for (const auto& [tensor, address] : dynamic_inputs_) {
    aligned = both(aligned, frontend::is_aligned(tensor, address, found.has_matrices));
  }
  std::erase_if(slice_lengths_, [&](const Expr& it) { return !depends_on_inputs_alone(it); });
  const Expr large = is_large(tensors, slice_lengths_);
  found.has_slices = !slice_lengths_.empty();
  const bool is_aligned = example(aligned) != 0;
  // What was assumed may have shaped the code, so giving up alignment is final.
  if (found.has_matrices == options.assumptions.has_matrices) found.is_aligned &= is_aligned;
  found.is_large = example(large) != 0;
  if (found != options.assumptions) throw Recompile{found};
  const Expr alignment = is_aligned ? aligned : negation(aligned);
  const Expr size = found.is_large ? large : negation(large);
  for (const Expr& guard : {alignment, size}) {
    if (is_constant(guard)) continue;
    plan.guards.push_back(guard);
    if (guard == size || !is_aligned) plan.speed_guards.push_back(guard);
  }
}

HostTensor Host::tensor_input(const Object& object, const std::string& name) {
  for (const plan::Input& input : plan.tensor_inputs) {
    if (input.input == object.input) return bases_.at(input.slot).whole;
  }
  HostTensor tensor{.base = plan.tensor_slots++, .dtype = object.dtype, .name = name};
  const bool is_dynamic = object.address_input >= 0;
  const std::vector<DimensionFacts> facts = facts_of(object, options.assumptions);
  Expr reach = integer(0);
  for (size_t i = 0; i < object.sizes.size(); ++i) {
    const Slot size{.name = fmt("{}_size{}", name, i),
                    .multiple = facts[i].size_multiple,
                    .least = 2,
                    .hint = facts[i].size_hint};
    Slot stride{.name = fmt("{}_stride{}", name, i), .multiple = facts[i].stride_multiple};
    if (facts[i].has_stride) stride.least = 2;  // The key has any less.
    tensor.sizes.push_back(
        dimension_input(is_dynamic ? object.size_inputs[i] : -1, object.sizes[i], size));
    tensor.strides.push_back(
        dimension_input(is_dynamic ? object.stride_inputs[i] : -1, object.strides[i], stride));
    if (facts[i].has_stride) reach = reach + tensor.sizes[i] * tensor.strides[i];
  }
  admit_index(reach);
  plan.tensor_inputs.push_back({.input = object.input,
                                .slot = tensor.base,
                                .name = name,
                                .dtype = object.dtype,
                                .sizes = tensor.sizes,
                                .strides = tensor.strides,
                                .storage = object.storage});
  bases_[tensor.base] = {tensor, object.alignment_bytes, object.storage};
  if (!is_dynamic) return tensor;
  plan.scalar_inputs.push_back({object.address_input, plan.scalar_slots});
  // The address need only be as aligned as the real one.
  const Expr address =
      new_slot(DType::I64, int64_t{object.alignment_bytes}, {name + "_address", true});
  dynamic_inputs_.emplace_back(tensor, address);
  const bool is_aligned = options.assumptions.is_aligned && tensor.rank() > 0;
  bases_[tensor.base].alignment_bytes = is_aligned ? kVectorBytes : ir::size_bytes(tensor.dtype);
  return tensor;
}

HostTensor Host::allocate(DType dtype, const std::vector<Expr>& sizes, std::vector<Expr> strides) {
  for (const Expr& size : sizes) {
    check(at_most(integer(0), size), Code::Shape, {{"a tensor cannot have the size ", size}},
          "give a size of 0 or more");
  }
  HostTensor tensor = adopt(dtype, sizes, std::move(strides));
  align_rows(tensor);
  emit(plan::Allocate{tensor.base, dtype, sizes, tensor.strides});
  return tensor;
}

/// The rows of a result count for the class of a call as those of its arguments do.
void Host::align_rows(const HostTensor& allocation) {
  const auto outranks = [&](const auto& input) { return input.first.rank() > allocation.rank(); };
  if (!is_matrix(allocation) ||
      std::any_of(dynamic_inputs_.begin(), dynamic_inputs_.end(), outranks))
    return;
  for (int i = 0; i < allocation.rank(); ++i) {
    const Expr size = resolve(allocation.sizes[i]);
    if (as_int(allocation.strides[i]) != 1 || size.kind != ExprKind::Slot) continue;
    Slot& slot = slots_[size.slot];
    if (!slot.is_input || !slot.is_dimension) continue;
    const int64_t vector = kVectorBytes / ir::size_bytes(allocation.dtype);
    aligned_rows_ = both(aligned_rows_, divides(vector, size));
    if (options.assumptions.is_aligned) slot.multiple = std::max(slot.multiple, vector);
  }
}

HostTensor Host::adopt(DType dtype, const std::vector<Expr>& sizes, std::vector<Expr> strides) {
  admit_index(product(sizes));
  HostTensor tensor{plan.tensor_slots++, dtype, sizes, std::move(strides)};
  bases_[tensor.base] = {tensor, kVectorBytes, -1 - tensor.base};
  return tensor;
}

HostTensor Host::adopt_view(const HostTensor& viewed, DType dtype, std::vector<Expr> sizes,
                            std::vector<Expr> strides) {
  HostTensor tensor{plan.tensor_slots++, dtype, std::move(sizes), std::move(strides)};
  bases_[tensor.base] = {tensor, ir::size_bytes(dtype), -1 - tensor.base, true};
  if (bases_.contains(viewed.base)) aliased_.emplace(tensor.base, viewed.base);
  admit_elements(tensor);
  return tensor;
}

void Host::admit_elements(const HostTensor& view) {
  Expr last = integer(0);
  for (int i = 0; i < view.rank(); ++i)
    last = last + (view.sizes[i] - integer(1)) * view.strides[i];
  admit_index(last);
}

void Host::mark_outside(const HostTensor& tensor) { outside_[tensor.base] = place_of(loc); }

bool Host::writes_outside() const {
  return options.assumptions.written_outside.contains(place_of(loc));
}

void Host::forbid_copy(plan::TensorSlot base) const {
  if (!outside_.contains(base)) return;
  Assumptions found = options.assumptions;
  found.written_outside.insert(outside_.at(base));
  throw Recompile{found};
}

plan::TensorSlot Host::slot_of(const HostTensor& tensor, bool is_detached) {
  const HostTensor& whole = bases_.at(tensor.base).whole;
  const bool keeps_dtype = whole.base >= 0 && tensor.dtype == whole.dtype;
  if (keeps_dtype && !is_detached && same_view(tensor, whole)) return tensor.base;
  emit(plan::View{plan.tensor_slots, tensor.base, tensor.sizes, tensor.strides, tensor.offset,
                  keeps_dtype ? std::nullopt : std::optional(tensor.dtype), is_detached});
  return plan.tensor_slots++;
}

int Host::alignment_bytes(const HostTensor& tensor) const {
  const int64_t step_bytes = multiple_of(resolve(tensor.offset)) * ir::size_bytes(tensor.dtype);
  const int base_bytes =
      std::max(bases_.at(tensor.base).alignment_bytes, ir::size_bytes(tensor.dtype));
  return static_cast<int>(std::min<int64_t>(base_bytes, step_bytes));
}

void Host::require_alignment(const HostTensor& tensor, const std::string& message) {
  const Base& base = bases_.at(tensor.base);
  const int bytes = ir::size_bytes(tensor.dtype);
  if (base.alignment_bytes >= bytes) return;
  const Expr rest = apply(OpKind::Mod, {address_of(tensor), integer(bytes)});
  check(equal(rest, integer(0)), Code::Shape, {{message, "its address is not aligned for that"}},
        "call .clone() first");
}

Expr Host::address_of(const HostTensor& tensor) {
  // Far too large for 32 bits, as real ones are.
  const Expr address = variable(integer(int64_t{1} << 40), tensor.name + "_address");
  emit(plan::Address{address.slot, slot_of(tensor)});
  return address;
}

void Host::learn_alignment(const HostTensor& tensor) {
  for (const auto& [input, address] : dynamic_inputs_) {
    if (input.base != tensor.base) continue;
    const size_t known = plan.guards.size();
    const bool is_aligned = decide(divides(kVectorBytes, address)) == true;
    if (!is_aligned && plan.guards.size() > known) plan.speed_guards.push_back(plan.guards.back());
    bases_.at(input.base).alignment_bytes = is_aligned ? kVectorBytes : ir::size_bytes(input.dtype);
  }
}

HostTensor Host::memory_of(const HostTensor& tensor) {
  Expr span = integer(1);
  for (int i = 0; i < tensor.rank(); ++i) {
    expect(example(tensor.strides[i]) >= 0 || example(tensor.sizes[i]) == 1 ||
               example(product(tensor.sizes)) == 0,
           "a host tensor has a negative stride");
    span = span + (tensor.sizes[i] - integer(1)) * tensor.strides[i];
  }
  for (plan::Input& input : plan.tensor_inputs) input.is_pointer |= input.slot == tensor.base;
  HostTensor memory = tensor;
  memory.sizes = {resolve(choose(equal(product(tensor.sizes), integer(0)), integer(0), span))};
  memory.strides = {integer(1)};
  return memory;
}

std::vector<Expr> layout_of(const HostTensor& tensor) {
  std::vector<Expr> layout = tensor.sizes;
  layout.insert(layout.end(), tensor.strides.begin(), tensor.strides.end());
  layout.push_back(tensor.offset);
  return layout;
}

HostTensor Host::tensor_variable(const HostTensor& example,
                                 const std::vector<std::optional<Expr>>& layout) {
  std::vector<Expr> numbers = layout_of(example);
  for (size_t i = 0; i < numbers.size(); ++i) {
    if (!layout[i]) numbers[i] = learned_size(this->example(numbers[i]), example.name + "_layout");
  }
  const auto strides = numbers.begin() + example.rank();
  const HostTensor variable{
      plan.tensor_slots++,          example.dtype,  {numbers.begin(), strides},
      {strides, numbers.end() - 1}, numbers.back(), example.name};
  // Its slot holds a base, of which it is only ever a view.
  bases_[variable.base] = {{}, ir::size_bytes(example.dtype), -1 - variable.base, true};
  return variable;
}

void Host::assign(const HostTensor& variable, const HostTensor& value) {
  const std::vector<Expr> slots = layout_of(variable);
  const std::vector<Expr> numbers = layout_of(value);
  for (size_t i = 0; i < slots.size(); ++i) {
    if (slots[i] != numbers[i]) emit(plan::Assign{slots[i].slot, numbers[i]});
  }
  emit(plan::Rebind{variable.base, value.base});
  aliased_.emplace(variable.base, value.base);
  // A loop may carry it back to a write that comes before it.
  for (DoubtfulCopy& it : doubtful_copies_) {
    if (it.copy == value.base) it.written_since.insert(it.copy);
  }
}

bool Host::may_overlap(const HostTensor& a, const HostTensor& b) const {
  return is_alias(a) || is_alias(b) || bases_.at(a.base).storage == bases_.at(b.base).storage;
}

void Host::mark_written(const HostTensor& tensor) {
  written_.insert(tensor.base);
  note_possible_write(tensor);
}

void Host::note_possible_write(const HostTensor& tensor) {
  for (DoubtfulCopy& it : doubtful_copies_) it.written_since.insert(tensor.base);
}

void Host::note_doubtful_copy(const HostTensor& copy, const HostTensor& source) {
  doubtful_copies_.push_back({copy.base, source.base});
}

/// `slots`, and all that they may stand for.
std::set<plan::TensorSlot> Host::with_aliased(std::set<plan::TensorSlot> slots) const {
  for (size_t count = 0; count < slots.size();) {
    count = slots.size();
    for (const auto& [alias, base] : aliased_) {
      if (slots.contains(alias)) slots.insert(base);
    }
  }
  return slots;
}

void Host::check_doubtful_copies() const {
  for (const DoubtfulCopy& it : doubtful_copies_) {
    std::set<int> storages;
    for (const plan::TensorSlot slot : with_aliased({it.copy, it.source}))
      storages.insert(bases_.at(slot).storage);
    for (const plan::TensorSlot slot : with_aliased(it.written_since)) {
      if (!storages.contains(bases_.at(slot).storage)) continue;
      Assumptions exact = options.assumptions;
      exact.shares_where_possible = true;
      throw Recompile{exact};
    }
  }
}

void Host::mark_written_inputs() {
  const std::set<plan::TensorSlot> written = with_aliased(written_);
  for (const plan::TensorSlot base : written) forbid_copy(base);
  for (plan::Input& input : plan.tensor_inputs) input.written = written.contains(input.slot);
}

}  // namespace deuteron::frontend
