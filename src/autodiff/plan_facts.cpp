#include "autodiff/plan_facts.h"

#include <algorithm>
#include <utility>

#include "autodiff/reverse_kernel.h"
#include "ir/plan_arithmetic.h"
#include "passes/access_facts.h"

namespace deuteron::autodiff {
namespace {

using plan::Yield;

Base base_of(const Yield& yield) {
  if (yield.kind != Yield::Kind::Tensor && yield.kind != Yield::Kind::View)
    return {.kind = Base::Kind::Object};
  return {.kind = Base::Kind::Yielded,
          .dtype = yield.dtype,
          .sizes = yield.sizes,
          .strides = yield.kind == Yield::Kind::View ? yield.strides
                                                     : plan::contiguous_strides(yield.sizes)};
}

}  // namespace

void for_each_tensor(const plan::Result& result, const std::function<void(TensorSlot)>& visit) {
  if (result.kind == plan::Result::Kind::Tensor || result.kind == plan::Result::Kind::Object)
    visit(result.tensor);
  for (const plan::Result& item : result.items) for_each_tensor(item, visit);
}

std::vector<const Yield*> filled_by(const Yield& yield) {
  std::vector<const Yield*> parts;
  if (yield.slot >= 0 && yield.kind != Yield::Kind::Scalar) parts.push_back(&yield);
  for (const Yield& item : yield.items)
    std::ranges::copy(filled_by(item), std::back_inserter(parts));
  return parts;
}

bool stops_gradients(const plan::Callback& callback) {
  return callback.expression.starts_with("__import__('torch').no_grad()");
}

bool is_about_operand(const plan::Callback& callback, std::string_view member) {
  const std::string text = fmt("{}.{}", plan::operand_name(0), member);
  return callback.operands.size() == 1 && callback.operands[0].kind == plan::Result::Kind::Tensor &&
         (callback.expression == text || callback.expression.ends_with(": " + text + ")()"));
}

PlanFacts::PlanFacts(const plan::Plan& plan, const plan::Block& body,
                     const std::vector<ir::Kernel>& kernels, const std::vector<int>& wanted)
    : plan_(plan), kernels_(kernels) {
  for (const plan::Input& input : plan.tensor_inputs) {
    bases_[input.slot] = {Base::Kind::Input, input.dtype, input.sizes, input.strides};
    const auto first = std::ranges::find(plan.tensor_inputs, input.storage, &plan::Input::storage);
    link(memories_, input.slot, first->slot);
  }
  read(body, {});
  for (const auto& entry : families_) with_relatives_.insert(family(entry.first));
  for (const plan::Input& input : plan.tensor_inputs) {
    if (std::ranges::count(wanted, input.input) == 0) continue;
    varied_at_[family(input.slot)] = -1;
    wants_empty_input_ |= as_int(product(input.sizes)) == 0;
  }
  for (bool changed = true; changed;) {
    changed = false;
    for (int at = 0; at < std::ssize(places_); ++at) changed |= spread(at);
  }
  for (int at = 0; at < std::ssize(places_); ++at) check(at);
  check_inputs();
}

TensorSlot PlanFacts::root_of(const std::map<TensorSlot, TensorSlot>& links, TensorSlot slot) {
  for (auto next = links.find(slot); next != links.end(); next = links.find(slot))
    slot = next->second;
  return slot;
}

void PlanFacts::link(std::map<TensorSlot, TensorSlot>& links, TensorSlot a, TensorSlot b) {
  a = root_of(links, a);
  b = root_of(links, b);
  if (a != b) links[a] = b;
}

Operand PlanFacts::operand(TensorSlot slot) const {
  const auto view = views_.find(slot);
  return view == views_.end() ? Operand{slot} : Operand{view->second.base, view->second};
}

void PlanFacts::read(const plan::Block& block, const std::vector<int>& loops) {
  for (const plan::Statement& statement : block) {
    const int at = numbers_[&statement] = static_cast<int>(places_.size());
    places_.push_back({.statement = &statement, .loops = loops});
    std::vector<int> inner = loops;
    inner.push_back(at);
    const auto& action = statement.action;
    if (const auto* made = std::get_if<plan::Allocate>(&action)) {
      define(made->slot, {Base::Kind::Allocation, made->dtype, made->sizes, made->strides}, at);
    } else if (const auto* view = std::get_if<plan::View>(&action)) {
      views_[view->slot] = *view;
    } else if (const auto* rebind = std::get_if<plan::Rebind>(&action)) {
      const Base variable{Base::Kind::Variable, bases_[rebind->base].dtype};
      bases_[rebind->base].is_viewed = true;
      bases_.emplace(rebind->slot, variable);
      link(families_, rebind->slot, rebind->base);
      link(memories_, rebind->slot, rebind->base);
    } else if (const auto* launch = std::get_if<plan::Launch>(&action)) {
      read(*launch, places_[at]);
    } else if (const auto* callback = std::get_if<plan::Callback>(&action)) {
      read(*callback, at);
    } else if (const auto* result = std::get_if<plan::Return>(&action)) {
      for_each_tensor(result->value, [&](TensorSlot it) {
        Base& returned = bases_[*places_[at].named.insert(operand(it).base).first];
        returned.is_viewed |= returned.kind == Base::Kind::Yielded;  // Its gradient lies like it.
      });
      for (const plan::Input& input : plan_.tensor_inputs) {
        if (input.written) places_[at].named.insert(input.slot);
      }
    } else if (const auto* counted = std::get_if<plan::For>(&action)) {
      read(counted->body, inner);
    } else if (const auto* loop = std::get_if<plan::While>(&action)) {
      read(loop->body, inner);
    } else if (const auto* branch = std::get_if<plan::If>(&action)) {
      read(branch->then_body, loops);
      read(branch->else_body, loops);
    }
    places_[at].last = static_cast<int>(places_.size()) - 1;
  }
}

void PlanFacts::read(const plan::Launch& launch, Place& place) {
  const ir::Kernel& kernel = kernels_[launch.kernel];
  const std::vector<ir::Access> accesses = accesses_under(kernel.root);
  for (size_t i = 0; i < launch.tensors.size(); ++i) {
    if (launch.tensors[i] < 0) {
      throw Error(Code::Gradient, kernel.loc, "no gradient can follow a tensor of pointers")
          .help("pass the tensors themselves, or write the backward with @kernel.backward");
    }
    const Operand named = operand(launch.tensors[i]);
    place.named.insert(named.base);
    bases_.at(named.base).is_viewed |= named.view.has_value();
    const auto writes_it = [&](ir::Access it) {
      return it.writes() && it.tensor() == kernel.tensors[i];
    };
    if (std::ranges::any_of(accesses, writes_it)) place.written.insert(named.base);
  }
}

void PlanFacts::read(const plan::Callback& callback, int at) {
  Place& place = places_[at];
  for (const plan::Result& result : callback.operands) {
    for_each_tensor(result, [&](TensorSlot slot) {
      const Operand named = operand(slot);
      place.named.insert(named.base);
      bases_[named.base].is_viewed |= named.view.has_value();
    });
  }
  // What has no result runs for its effect, which may be on any operand.
  const Yield::Kind kind = callback.result.kind;
  if (kind == Yield::Kind::Ignored || kind == Yield::Kind::None) place.written = place.named;
  for (const Yield* yield : filled_by(callback.result)) {
    define(yield->slot, base_of(*yield), at);
    if (yield->kind != Yield::Kind::View || yield->is_outside) continue;
    for (const TensorSlot viewed : place.named) link(memories_, yield->slot, viewed);
  }
}

void PlanFacts::define(TensorSlot slot, Base base, int at) {
  bases_.emplace(slot, std::move(base));
  makers_[slot].push_back(at);
}

/// The statement that made what `base` holds at `at`, or -1 for an input or a variable.
int PlanFacts::made_at(TensorSlot base, int at) const {
  const auto makers = makers_.find(base);
  if (makers == makers_.end()) return -1;
  const auto later = std::ranges::upper_bound(makers->second, at);
  return later == makers->second.begin() ? -1 : *std::prev(later);
}

/// `at`, or the outermost loop round it whose rounds all see the same memory in `base`.
int PlanFacts::earliest_meeting(TensorSlot base, int at) const {
  const bool is_shared =
      memory(base) != base ||
      std::ranges::any_of(memories_, [&](const auto& it) { return it.second == base; });
  for (const int loop : places_[at].loops) {
    if (is_shared || made_at(base, at) < loop) return loop;
  }
  return at;
}

bool PlanFacts::mark_varied(TensorSlot base, int at) {
  const bool is_new_here = made_at(base, at) == at && !has_relatives(base);
  const int first = is_new_here ? at : earliest_meeting(base, at);
  int& known = varied_at_.try_emplace(family(base), INT32_MAX).first->second;
  return std::exchange(known, std::min(known, first)) > first;
}

bool PlanFacts::spread(int at) {
  const plan::Statement& statement = *places_[at].statement;
  bool changed = false;
  if (const auto* launch = std::get_if<plan::Launch>(&statement.action)) {
    std::vector<bool> active;
    for (const TensorSlot slot : launch->tensors)
      active.push_back(varies_before(operand(slot).base, statement));
    const std::vector<bool> written = written_from(kernels_[launch->kernel], active);
    for (size_t i = 0; i < written.size(); ++i) {
      const TensorSlot base = operand(launch->tensors[i]).base;
      if (written[i] && places_[at].written.contains(base)) changed |= mark_varied(base, at);
    }
  }
  const auto* callback = std::get_if<plan::Callback>(&statement.action);
  if (callback == nullptr || stops_gradients(*callback)) return changed;
  bool varies = false;
  for (const plan::Result& result : callback->operands) {
    for_each_tensor(result, [&](TensorSlot slot) {
      const Operand named = operand(slot);
      varies |= varies_before(named.base, statement) && !(named.view && named.view->is_detached);
    });
  }
  for (const Yield* yield : filled_by(callback->result)) {
    const bool may_vary = yield->kind == Yield::Kind::Object ||
                          (yield->kind != Yield::Kind::Sequence && ir::is_float(yield->dtype));
    if (varies && may_vary) changed |= mark_varied(yield->slot, at);
  }
  return changed;
}

void PlanFacts::check(int at) const {
  const plan::Statement& statement = *places_[at].statement;
  const auto refuse = [&](std::string_view reason, std::string_view help) {
    throw Error(Code::Gradient, statement.loc, reason).help(help);
  };
  const auto* view = std::get_if<plan::View>(&statement.action);
  if (view != nullptr && view->dtype.value_or(base(view->base).dtype) != base(view->base).dtype &&
      !view->is_detached && varied_at_.contains(family(view->base))) {
    refuse("no gradient can pass through a view of a tensor's bits as another dtype",
           "convert it with .to(), or detach it before the call");
  }
  if (std::holds_alternative<plan::Return>(statement.action) && !places_[at].loops.empty())
    refuse("a return inside a host loop cannot be differentiated",
           "break, and return after the loop");
  const auto* callback = std::get_if<plan::Callback>(&statement.action);
  if (callback == nullptr) return;
  const std::set<TensorSlot>& named = places_[at].named;
  if (is_about_operand(*callback, "detach_()") && varies_before(*named.begin(), statement))
    refuse("a tensor cannot be detached in place", "write x = x.detach()");
  for (const Yield* yield : filled_by(callback->result)) {
    if (!varies_after(yield->slot, statement)) {
      const bool may_vary_later = varied_at_.contains(family(yield->slot)) ||
                                  std::ranges::any_of(named, [&](TensorSlot it) {
                                    return varied_at_.contains(family(it));
                                  });
      if (!may_vary_later) continue;
    } else if (yield->kind == Yield::Kind::Object) {
      refuse("no gradient can pass through a Python object that is made from a tensor",
             "let this give tensors, or a tuple or a list of them");
    }
    if (yield->kind == Yield::Kind::View && !yield->is_outside &&
        changes_after(yield->slot, statement, false)) {
      refuse("no gradient can follow a view that PyTorch makes of memory which is written later",
             "clone the view, or make it with slices, view, permute or as_strided");
    }
  }
}

void PlanFacts::check_inputs() const {
  for (const plan::Input& written : plan_.tensor_inputs) {
    for (const plan::Input& other : plan_.tensor_inputs) {
      const bool varies =
          varied_at_.contains(family(written.slot)) || varied_at_.contains(family(other.slot));
      if (!written.written || &other == &written || other.storage != written.storage || !varies)
        continue;
      const auto writer = std::ranges::find_if(places_, [&](const Place& place) {
        return std::ranges::any_of(
            place.written, [&](TensorSlot it) { return memory(it) == memory(written.slot); });
      });
      throw Error(Code::Gradient, writer == places_.end() ? Loc{} : writer->statement->loc,
                  fmt("{} is written and overlaps {}, so their gradients cannot be told apart",
                      written.name, other.name))
          .help("pass a clone of one of them");
    }
  }
}

bool PlanFacts::varies_before(TensorSlot base, const plan::Statement& statement) const {
  const auto found = varied_at_.find(family(base));
  return found != varied_at_.end() && found->second < numbers_.at(&statement);
}

bool PlanFacts::varies_after(TensorSlot base, const plan::Statement& statement) const {
  const auto found = varied_at_.find(family(base));
  return found != varied_at_.end() && found->second <= places_[numbers_.at(&statement)].last;
}

bool PlanFacts::changes_after(TensorSlot base, const plan::Statement& statement,
                              bool inclusive) const {
  const int at = numbers_.at(&statement);
  const int loop = earliest_meeting(base, at);
  const int first = loop < at ? loop : at + (inclusive ? 0 : 1);
  return std::any_of(places_.begin() + first, places_.end(), [&](const Place& place) {
    return std::ranges::any_of(place.written,
                               [&](TensorSlot it) { return memory(it) == memory(base); });
  });
}

std::set<TensorSlot> PlanFacts::named_under(const plan::Statement& statement) const {
  const int first = numbers_.at(&statement);
  std::set<TensorSlot> named;
  for (int at = first; at <= places_[first].last; ++at) {
    for (const TensorSlot slot : places_[at].named) {
      if (made_at(slot, at) < first || has_relatives(slot)) named.insert(slot);
    }
  }
  for (const auto& entry : bases_) {
    if (has_relatives(entry.first) && made_at(entry.first, places_[first].last) >= first)
      named.insert(entry.first);
  }
  return named;
}

std::set<TensorSlot> PlanFacts::outputs_of(const plan::Statement& statement) const {
  std::set<TensorSlot> outputs;
  for_each_tensor(std::get<plan::Return>(statement.action).value, [&](TensorSlot slot) {
    const Operand named = operand(slot);
    if (base(named.base).kind != Base::Kind::Input && !(named.view && named.view->is_detached))
      outputs.insert(named.base);
  });
  for (const plan::Input& input : plan_.tensor_inputs) {
    if (input.written) outputs.insert(input.slot);
  }
  std::erase_if(outputs, [&](TensorSlot slot) {
    // No access to an empty tensor is left, so none tells what it depends on, or what on it.
    const bool is_unknown = as_int(product(base(slot).sizes)) == 0 ||
                            (wants_empty_input_ && base(slot).kind == Base::Kind::Allocation);
    return !(is_unknown || varies_before(slot, statement)) || !ir::is_float(base(slot).dtype);
  });
  return outputs;
}

}  // namespace deuteron::autodiff
