#include "autodiff/memory.h"

#include <algorithm>

#include "autodiff/overlap.h"
#include "passes/access_facts.h"
#include "passes/effects.h"

namespace deuteron::autodiff {

using namespace ir;

namespace {

// Writes are compared in pairs, so with more than this to one storage they are taken to overlap.
constexpr size_t kMostCompared = 64;

std::vector<Index> indices_in(Access access, const ValueMap& primals) {
  std::vector<Index> indices = access.indices();
  for (Index& index : indices) index.base = primals(index.base);
  return indices;
}

}  // namespace

Memory::Memory(Draft& draft, const Iterations& iterations, const Activity& is_active,
               const std::vector<TensorRole>& roles)
    : draft_(draft),
      iterations_(iterations),
      is_active_(is_active),
      roles_(roles),
      has_fence_(has_fence(draft.root)) {
  const std::vector<Access> accesses = accesses_under(draft.root);
  for (const Access access : accesses) {
    if (access.writes()) writes_[access.tensor()->storage].push_back(access);
  }
  for (const Access access : accesses) {
    const Tensor* tensor = access.tensor();
    if (!is_active(tensor) || writes_to(tensor).empty()) continue;
    check(access);
    if (is_running(tensor)) continue;
    if (role_of(tensor).is_active ||
        (is_active(access.value()) && (!access.writes() || may_be_replaced(access)))) {
      running_.insert(tensor->storage);
    }
  }
}

const TensorRole& Memory::role_of(const Tensor* tensor) const {
  const std::vector<Tensor*>& tensors = draft_.kernel().tensors;
  return roles_.at(std::ranges::find(tensors, tensor) - tensors.begin());
}

Tensor* Memory::buffer(Buffer::Kind kind, const Tensor* tensor, DType dtype) const {
  return draft_.bound.tensor_for({kind, draft_.bound.buffer_of(tensor).index}, tensor, dtype);
}

const std::vector<Access>& Memory::writes_to(const Tensor* tensor) const {
  static const std::vector<Access> none;
  const auto found = writes_.find(tensor->storage);
  return found == writes_.end() ? none : found->second;
}

/// Of an access to an active storage that is written.
void Memory::check(Access access) const {
  const auto refusal = [&](std::string_view message) {
    return Error(Code::Gradient, access.op->loc, message);
  };
  const Tensor* tensor = access.tensor();
  if (tensor->is_address_space && is_active_(access.value())) {
    throw refusal("a write through a pointer cannot be differentiated")
        .help("write to a tensor that is an argument, or give the kernel a backward of its own");
  }
  if (access.is_atomic()) {
    if (const auto& update = access.op->get<std::string>("update"); update != "add") {
      throw refusal(fmt("an atomic {} to '{}' cannot be differentiated, since the order of its "
                        "updates is not known",
                        update, tensor->name))
          .help("use a reduction or dl.atomic_add, or detach what is written there");
    }
    if (is_active_(access.op->result())) {
      throw refusal(
          "the old value that an atomic gives cannot be differentiated, since the order "
          "of its updates is not known")
          .help("detach the old value, or load the sum in a later top-level loop");
    }
  }
  if (has_fence_ && !access.writes() && is_active_(access.value())) {
    throw refusal(fmt("this load of '{}' cannot be differentiated, since it may see what another "
                      "block wrote",
                      tensor->name))
        .help("load it in a later top-level loop, in place of the atomics that order the blocks");
  }
  for (const Access other : writes_to(tensor)) {
    if (other.tensor()->dtype == tensor->dtype || (!access.writes() && !is_active_(access.value())))
      continue;
    throw refusal(fmt("'{}' cannot be differentiated, since its memory is also written as {}",
                      tensor->name, other.tensor()->dtype))
        .help("give each dtype a tensor of its own");
  }
}

/// Whether the indices of its accesses are to tell which of them meet.
bool Memory::can_compare(const Tensor* tensor) const {
  const size_t writes = writes_to(tensor).size();
  return writes <= kMostCompared && (writes == 0 || !role_of(tensor).overlaps_itself);
}

bool Memory::may_be_replaced(Access write) const {
  const std::vector<Access>& writes = writes_to(write.tensor());
  return std::ranges::any_of(writes, [&](Access other) {
    if (!other.is_store()) return false;
    if (!can_compare(write.tensor())) return true;
    if (other.op == write.op) return overlap_with_itself(iterations_, write) != Overlap::None;
    // Two blocks may store the same value, which must count once. Other values would race.
    if (is_active_(other.value()) || has_fence_)
      return overlap_of(iterations_, write, other) != Overlap::None;
    return may_precede(iterations_, write, other);
  });
}

/// Whether no other lane or block may take the same gradient at the same time.
bool Memory::has_one_taker(Access store) const {
  const std::vector<Access>& writes = writes_to(store.tensor());
  return can_compare(store.tensor()) && std::ranges::none_of(writes, [&](Access other) {
           return Overlap::Anywhere == (other.op == store.op
                                            ? overlap_with_itself(iterations_, store)
                                            : overlap_of(iterations_, store, other));
         });
}

Tensor* Memory::source_of(Access load) const {
  Tensor* tensor = load.tensor();
  if (draft_.note(load.value()).is_reloaded) return tensor;
  const std::vector<Access>& writes = writes_to(tensor);
  // With a fence or an atomic, a load may rightly see what another block wrote.
  const bool has_atomic = std::ranges::any_of(writes, &Access::is_atomic);
  if (!can_compare(tensor) || has_atomic || (has_fence_ && !writes.empty())) return nullptr;
  if (std::ranges::none_of(writes, [&](Access w) { return may_precede(iterations_, w, load); }))
    return buffer(Buffer::Kind::Before, tensor, tensor->dtype);
  if (std::ranges::none_of(writes, [&](Access w) { return may_precede(iterations_, load, w); }))
    return tensor;
  return nullptr;
}

bool Memory::has_gradient(Access write) const {
  const Tensor* tensor = write.tensor();
  if (is_running(tensor)) return write.is_store() || is_active_(write.value());
  return is_active_(tensor) && is_active_(write.value()) && role_of(tensor).incoming;
}

bool Memory::is_ordered(Op* loop) const {
  std::set<int> loaded;
  std::set<int> added;
  for (const Access access : accesses_under(loop)) {
    if (!is_running(access.tensor())) continue;
    if (access.is_store()) return true;
    if (is_active_(access.value()))
      (access.writes() ? added : loaded).insert(access.tensor()->storage);
  }
  return std::ranges::any_of(added, [&](int storage) { return loaded.contains(storage); });
}

void Memory::give(Builder& builder, Access load, const ValueMap& primals, Value* gradient) const {
  const Tensor* tensor = load.tensor();
  const Buffer::Kind kind = is_running(tensor) ? Buffer::Kind::Running : Buffer::Kind::Sum;
  builder.atomic(buffer(kind, tensor, gradient->dtype()), indices_in(load, primals), {gradient},
                 "add", "relaxed", primals(load.mask()));
}

Value* Memory::take(Builder& builder, Access write, const ValueMap& primals) const {
  const Tensor* tensor = write.tensor();
  const Type type = write.value()->type.with(sum_dtype(tensor->dtype));
  const std::vector<Index> indices = indices_in(write, primals);
  Value* mask = primals(write.mask());
  if (!is_running(tensor)) {
    Tensor* incoming = buffer(Buffer::Kind::Incoming, tensor, role_of(tensor).incoming.value());
    return builder.cast(builder.load(incoming, indices, type.axes, mask), type.dtype);
  }
  Tensor* running = buffer(Buffer::Kind::Running, tensor, type.dtype);
  if (write.is_store() && is_active_(write.value()) && !has_one_taker(write))
    return builder.atomic(running, indices, {filled(builder, type, 0)}, "xchg", "relaxed", mask);
  Value* gradient = builder.load(running, indices, type.axes, mask);
  if (write.is_store()) builder.store(running, indices, filled(builder, type, 0), mask);
  return gradient;
}

}  // namespace deuteron::autodiff
