#include "frontend/variables.h"

#include <algorithm>
#include <array>
#include <utility>

#include "frontend/tensors.h"

namespace deuteron::frontend {
namespace {

using Pairs = std::vector<std::pair<Value, Value>>;

/// Pairs up what two values hold; false if their tuples and lists are not alike.
bool pair_parts(const Value& a, const Value& b, Pairs& parts) {
  const auto* left = a.as<Sequence>();
  const auto* right = b.as<Sequence>();
  if (left == nullptr) {
    parts.emplace_back(a, b);
    return true;
  }
  if (right == nullptr || !same_class(*left, *right) || !same_keys(*left, *right) ||
      left->items->size() != right->items->size()) {
    return false;
  }
  for (size_t i = 0; i < left->items->size(); ++i) {
    if (!pair_parts((*left->items)[i], (*right->items)[i], parts)) return false;
  }
  return true;
}

Value map_parts(const Value& value, const std::function<Value(const Value&)>& replace) {
  if (!value.is<Sequence>()) return replace(value);
  Sequence sequence = value.get<Sequence>();
  sequence.items = std::make_shared<Values>(*sequence.items);
  if (sequence.keys != nullptr) sequence.keys = std::make_shared<Values>(*sequence.keys);
  for (Value& item : *sequence.items) item = map_parts(item, replace);
  // A list or an instance that keeps its contents is still shared with its other names.
  return same(sequence, value) ? value : sequence;
}

std::optional<Form> form_of(const Value& value, bool is_on_host) {
  if (const auto* x = value.as<HostTensor>(); x != nullptr && is_on_host) {
    const std::vector<Expr> layout = layout_of(*x);
    return Form{
        .dtype = x->dtype, .layout = {layout.begin(), layout.end()}, .tracking = x->tracking};
  }
  if (const auto* expr = value.as<Expr>()) return Form{expr->type, {}, true};
  if (const auto* x = value.as<Tensor>()) return Form{x->dtype(), x->shape, x->weak};
  return std::nullopt;
}

/// A Python number takes on the type of a tensor; tensors must agree. Among themselves numbers have
/// 64 bits, since what they will meet is not known yet.
std::optional<Form> join(const std::optional<Form>& a, const std::optional<Form>& b) {
  if (!a || !b || a->layout.size() != b->layout.size()) return std::nullopt;
  if (a->weak && b->weak) {
    constexpr std::array kWidest{DType::Bool, DType::I64, DType::F64};
    return Form{kWidest.at(category(promote(a->dtype, b->dtype))), {}, true};
  }
  if (b->weak) return join(b, a);
  if (a->weak) return category(a->dtype) <= category(b->dtype) ? b : std::nullopt;
  if (a->dtype != b->dtype || a->shape.size() != b->shape.size()) return std::nullopt;
  Form form = *a;
  if (a->tracking != b->tracking) form.tracking = HostTensor::Tracking::Mixed;
  for (size_t i = 0; i < form.layout.size(); ++i) {
    if (form.layout[i] != b->layout[i]) form.layout[i].reset();
  }
  for (size_t i = 0; i < form.shape.size(); ++i) {
    const std::optional<ir::Axis*> axis = unify(a->shape[i], b->shape[i]);
    if (!axis || has_one_lane(a->shape[i]) != has_one_lane(b->shape[i])) return std::nullopt;
    form.shape[i] = *axis;
  }
  return form;
}

bool spans(const Shape& shape, const ir::Axis* axis) {
  const Shape tiles = extent_of(shape).tiles;
  return std::find(tiles.begin(), tiles.end(), axis) != tiles.end();
}

/// Whether a loop that is given these forms starts its rounds with the same ones as before.
bool leads_to(const Forms& given, const Findings& findings) {
  const auto agrees = [&](const auto& now, const auto& then) {
    if (now.first != then.first || now.second.size() != then.second.size()) return false;
    const auto carried = findings.carried.find(now.first);
    for (size_t i = 0; i < now.second.size(); ++i) {
      const bool is_as_carried =
          carried != findings.carried.end() && now.second[i] && now.second[i] == carried->second[i];
      if (now.second[i] != then.second[i] && !is_as_carried) return false;
    }
    return true;
  };
  return std::equal(given.begin(), given.end(), findings.given.begin(), findings.given.end(),
                    agrees);
}

Unbound unmergeable(const Value& a, const Value& b, const std::string& where) {
  if (a.is<HostTensor>() && b.is<HostTensor>()) {
    return {fmt("differs {}: it is one host tensor, or else another", where),
            "only host code can choose among host tensors, and they must agree in dtype and rank",
            Code::Type};
  }
  for (const auto& [number, x] : {std::pair(a, b), std::pair(b, a)}) {
    if (!x.is<Tensor>() || !would_wrap(number, x.get<Tensor>().dtype())) continue;
    return {fmt("differs {}: it is {}, or else an int beyond that dtype", where, describe(x)),
            "convert the tensor with .long()", Code::Type};
  }
  return {fmt("differs {}: it is {}, or else {}", where, describe(a), describe(b)),
          "only numbers and device tensors may differ, and they must keep their dtype and shape",
          Code::Type};
}

}  // namespace

bool is_never_bound(const Value& value) {
  return value.is<Unbound>() && value.get<Unbound>().reason == kNeverBound;
}

Value placeholder(const Value& value) {
  return map_parts(value, [](const Value& part) -> Value {
    if (part.is<Expr>() && is_constant(part.get<Expr>())) return part;
    if (part.is_numeric()) return boolean(false);
    const bool may_hold_values = part.is<Tile>() || part.is<Slice>() || part.is<Iteration>() ||
                                 part.is<StackTensor>() || part.is<Function>() ||
                                 (part.is<Builtin>() && !part.get<Builtin>().self.empty());
    return may_hold_values ? Value{} : part;
  });
}

Tensor Form::wrap(ir::Value* value) const {
  return weak ? weak_scalar(value) : dense(value, shape);
}

Differences::Differences(Variables first, std::string where, const ir::Axis* own_axis)
    : first_(std::move(first)), where_(std::move(where)), own_axis_(own_axis) {}

bool Differences::add(const Variables& other) {
  const Unbound partial{fmt("has no value on some paths {}", where_),
                        "give it a value before the loop or branch"};
  for (const auto& entry : other) first_.emplace(entry.first, partial);
  bool revealed = false;
  for (auto& [name, value] : first_) {
    const auto found = other.find(name);
    const bool is_lacking = found == other.end() || is_never_bound(found->second);
    if (is_never_bound(value) && !is_lacking) value = partial;
    if (value.is<Unbound>()) continue;
    if (is_lacking || found->second.is<Unbound>()) {
      value = is_lacking ? partial : found->second;
      revealed = true;
      continue;
    }
    Pairs parts;
    std::optional<std::pair<Value, Value>> clash;
    if (!pair_parts(value, found->second, parts)) clash = {value, found->second};
    for (size_t i = 0; i < parts.size() && !clash; ++i) {
      const auto known = forms_.find(name);
      const std::optional<Form> old = known == forms_.end() ? std::nullopt : known->second[i];
      if (!old && same(parts[i].first, parts[i].second)) continue;
      const std::optional<Form> form = join(old ? old : form_of(parts[i].first, is_on_host),
                                            form_of(parts[i].second, is_on_host));
      if (!form || (parts[i].first.is_scalar() && spans(form->shape, own_axis_))) clash = parts[i];
      const auto wraps = [&](const Value& part) { return would_wrap(part, form->dtype); };
      if (form && !may_wrap && (wraps(parts[i].first) || wraps(parts[i].second))) clash = parts[i];
      revealed = revealed || form != old;
      forms_[name].resize(parts.size());
      forms_[name][i] = form;
    }
    if (!clash) continue;
    value = unmergeable(clash->first, clash->second, where_);
    revealed = true;
  }
  return revealed;
}

void Differences::recall(const Findings& findings) {
  for (const auto& [name, value] : first_) {
    if (value.is<Unbound>()) continue;
    Pairs parts;
    pair_parts(value, value, parts);
    std::vector<std::optional<Form>>& forms = given_[name];
    for (const auto& part : parts) forms.push_back(form_of(part.first, is_on_host));
  }
  if (leads_to(given_, findings)) {
    forms_ = findings.carried;
    for (const auto& [name, value] : findings.lost) first_[name] = value;
    return;
  }
  // Other types may lead to other forms, but what differed will differ again.
  for (const auto& [name, carried] : findings.carried) {
    const auto given = given_.find(name);
    if (given == given_.end() || given->second.size() != carried.size()) continue;
    std::vector<std::optional<Form>>& forms = forms_[name] = given->second;
    for (size_t i = 0; i < forms.size(); ++i) {
      if (!carried[i]) forms[i].reset();
    }
  }
}

void Differences::record(Findings& findings) const {
  findings.given = given_;
  findings.carried = forms_;
  findings.lost.clear();
  for (const auto& entry : given_) {
    const Value& value = first_.at(entry.first);
    if (value.is<Unbound>()) findings.lost.emplace(entry.first, value);
  }
}

Variables Differences::map(const Variables& path, const Replace& replace) const {
  Variables result = first_;
  for (const auto& entry : forms_) {
    if (result.at(entry.first).is<Unbound>()) continue;
    const std::string name = entry.first.substr(entry.first.starts_with('$') ? 1 : 0);
    auto form = entry.second.begin();
    result[entry.first] = map_parts(path.at(entry.first), [&](const Value& part) {
      const std::optional<Form>& differing = *form++;
      return differing ? replace(name, part, *differing) : part;
    });
  }
  return result;
}

}  // namespace deuteron::frontend
