#include "ir/rewrite.h"

#include <algorithm>
#include <utility>

namespace deuteron::ir {
namespace {

void rewrite_region(Kernel& kernel, Region& region, ValueMap& map,
                    const std::function<bool(Op*, Builder&, ValueMap&)>& rule) {
  rebuild(kernel, region, [&](Op* op, Builder& builder) {
    op->operands = map(op->operands);
    for (Region& inner : op->regions) rewrite_region(kernel, inner, map, rule);
    if (!rule(op, builder, map)) builder.append(op);
  });
  region.yields = map(region.yields);
}

}  // namespace

void walk(Op* op, const std::function<void(Op*)>& visit) {
  visit(op);
  for (const Region& region : op->regions) {
    for (Op* inner : region.ops) walk(inner, visit);
  }
}

bool contains(Op* op, const std::function<bool(Op*)>& test) {
  bool found = false;
  walk(op, [&](Op* inner) { found |= test(inner); });
  return found;
}

std::vector<Op*> ops_of_kind(Op* op, OpKind kind) {
  std::vector<Op*> found;
  walk(op, [&](Op* inner) {
    if (inner->kind == kind) found.push_back(inner);
  });
  return found;
}

bool acts_on_the_world(const Op* op) {
  if (op->kind == OpKind::Assembly) return op->get("pure") == 0;
  return op->kind == OpKind::Store || op->kind == OpKind::Atomic || op->kind == OpKind::Print;
}

void for_each_use(Op* op, const std::function<void(Value*&)>& visit) {
  walk(op, [&](Op* inner) {
    for (Value*& operand : inner->operands) visit(operand);
    for (Region& region : inner->regions) {
      for (Value*& yield : region.yields) visit(yield);
    }
  });
}

void add_dependents(const Region& region, std::unordered_set<const Value*>& values) {
  for (Op* op : region.ops) {
    bool depends = false;
    for_each_use(op, [&](Value*& use) { depends |= values.contains(use); });
    if (depends) values.insert(op->results.begin(), op->results.end());
  }
}

void ValueMap::set(const std::vector<Value*>& from, const std::vector<Value*>& to) {
  for (size_t i = 0; i < from.size(); ++i) set(from[i], to.at(i));
}

Value* ValueMap::operator()(Value* value) const {
  const auto found = map_.find(value);
  return found == map_.end() ? value : found->second;
}

std::vector<Value*> ValueMap::operator()(std::vector<Value*> values) const {
  for (Value*& value : values) value = (*this)(value);
  return values;
}

Op* clone(Builder& builder, const Op* op, ValueMap& map) {
  return clone(builder, op, map, [&](Builder& inside, Op* inner) { clone(inside, inner, map); });
}

Op* clone(Builder& builder, const Op* op, ValueMap& map,
          const std::function<void(Builder&, Op*)>& copy_inner) {
  Kernel& kernel = builder.kernel();
  Op* copy = builder.append(kernel.new_op(op->kind, map(op->operands), op->attrs, op->loc));
  copy->regions.resize(op->regions.size());
  for (size_t i = 0; i < op->regions.size(); ++i) {
    const Region& region = op->regions[i];
    for (Value* arg : region.args) {
      map.set(arg, kernel.add_arg(copy, static_cast<int>(i), arg->type, arg->name));
    }
    Builder inside = builder.inside(copy->regions[i]);
    for (Op* inner : region.ops) copy_inner(inside, inner);
    copy->regions[i].yields = map(region.yields);
  }
  for (Value* result : op->results) {
    map.set(result, kernel.add_result(copy, result->type, result->name));
  }
  return copy;
}

void replace_uses(Op* under, const ValueMap& map) {
  for_each_use(under, [&](Value*& use) { use = map(use); });
}

void replace_axis(Op* under, Axis* from, Axis* to) {
  const auto replace = [&](const std::vector<Value*>& values) {
    for (Value* value : values)
      std::replace(value->type.axes.begin(), value->type.axes.end(), from, to);
  };
  walk(under, [&](const Op* op) {
    replace(op->results);
    for (const Region& region : op->regions) replace(region.args);
  });
}

void rebuild(Kernel& kernel, Region& region, const std::function<void(Op*, Builder&)>& visit) {
  std::vector<Op*> rebuilt;
  for (Op* op : region.ops) {
    Builder builder(kernel, rebuilt, op->loc);
    visit(op, builder);
  }
  region.ops = std::move(rebuilt);
}

void rewrite(Kernel& kernel, const std::function<bool(Op*, Builder&, ValueMap&)>& rule) {
  ValueMap map;
  rewrite_region(kernel, kernel.body(), map, rule);
}

Uses::Uses(const Kernel& kernel) : zero_(kernel.index(0)) {
  walk(kernel.root, [&](Op* op) {
    for (const Value* operand : op->operands) users_[operand].push_back(op);
    for (const Region& region : op->regions) {
      for (const Value* yield : region.yields) users_[yield].push_back(op);
      for (const Op* inner : region.ops) parents_[inner] = op;
    }
  });
}

const std::vector<Op*>& Uses::of(const Value* value) const {
  static const std::vector<Op*> none;
  const auto found = users_.find(value);
  return found == users_.end() ? none : found->second;
}

Op* Uses::parent(const Op* op) const {
  const auto found = parents_.find(op);
  return found == parents_.end() ? nullptr : found->second;
}

bool Uses::is_inside(const Op* op, const Op* ancestor) const {
  for (const Op* outer = parent(op); outer != nullptr; outer = parent(outer)) {
    if (outer == ancestor) return true;
  }
  return false;
}

std::vector<Range> Uses::ranges_around(const Op* op) const {
  std::vector<Range> found;
  for (const Op* outer = parent(op); outer != nullptr; outer = parent(outer)) {
    if (outer->kind != OpKind::For && outer->kind != OpKind::Parallel) continue;
    const std::vector<Range> own = ranges(outer);
    found.insert(found.begin(), own.begin(), own.end());
  }
  return found;
}

std::optional<Range> Uses::range_of(const Axis* axis, const Op* op) const {
  for (const Op* outer = parent(op); outer != nullptr; outer = parent(outer)) {
    if (outer->kind != OpKind::For && outer->kind != OpKind::Parallel) continue;
    for (const Range& range : ranges(outer)) {
      if (range.axis == axis) return range;
    }
  }
  if (axis->length == nullptr) return std::nullopt;
  // Ranges are views, through which nothing is changed.
  return Range{zero_, axis->length, const_cast<Axis*>(axis), 1, zero_, axis->length};
}

}  // namespace deuteron::ir
