#include "triton/import.h"

#include <algorithm>

#include "triton/importer.h"

namespace deuteron::triton {
namespace {

std::vector<Axes> axes_of(const std::vector<ir::Value*>& arguments) {
  std::vector<Axes> axes;
  for (const ir::Value* value : arguments)
    axes.push_back(value != nullptr ? value->type.axes : Axes{});
  return axes;
}

Axes masked_axes(const Invocation& invocation) {
  Axes axes;
  for (const auto& [axis, count] : invocation.valid_lanes) {
    if (invocation.stand_ins.empty()) axes.push_back(axis);
  }
  return axes;
}

size_t part_count(const Type& type) {
  return type.kind == Type::Kind::Descriptor ? 2 + 2 * type.block.size() : 1;
}

}  // namespace

Axes Importer::Step::along(const Ints& dims) const {
  Axes found;
  for (const int64_t dim : dims) found.push_back(axes[dim]);
  return found;
}

Importer::Importer(const Function& function, const Invocation& invocation, Caller& caller,
                   const ir::Builder& builder)
    : function_(function),
      invocation_(invocation),
      caller_(caller),
      builder_(builder),
      kernel_(builder.kernel()),
      dimensions_(function, kernel_, axes_of(invocation.arguments), masked_axes(invocation),
                  invocation.stand_ins),
      hidden_masks_(function, dimensions_, invocation.valid_lanes),
      origins_(find_origins(function)),
      held_(function.values.size()),
      formulas_(function.values.size()),
      computed_(1),
      may_have_failed_(!invocation.conditions.empty() ||
                       find_first(function, Form::Assert) != nullptr) {}

std::vector<ir::Value*> Importer::run() {
  for (const auto& [condition, message] : invocation_.conditions)
    assert_that({&builder_, condition}, message);
  bind_parameters();
  import_block(function_.body());
  Parts results;
  for (const Id id : function_.body().yields) results.push_back(parts(id, dimensions_.of(id))[0]);
  return results;
}

void Importer::bind_parameters() {
  const Ids& parameters = function_.body().args;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Id id = parameters[i];
    Parts& held = held_[id] = {invocation_.arguments[i]};
    if (type(id).is_number()) continue;
    held[0] = origins_[id].is_relative ? constant(DType::I64, 0).value
                                       : caller_.address(static_cast<int>(i));
    // A descriptor's sizes and strides are the parameters that follow it.
    for (size_t next = i; held.size() < part_count(type(id)); ++next) {
      ir::Value* value = invocation_.arguments[next];
      held.push_back(next == i ? value : builder_.cast(value, DType::I64));
    }
  }
}

void Importer::import_block(const Block& block) {
  for (const Op& op : block.ops) {
    if (op.results.size() == 1 && dimensions_.is_formula(op.results[0])) {
      formulas_[op.results[0]] = &op;
    } else {
      bind(op.results, import_step({op, relate(function_, op), dimensions_.of(op)}));
    }
  }
}

Importer::Parts Importer::import_step(const Step& step) {
  const Op& op = step.op;
  const Loc outer = std::exchange(builder_.loc, op.loc);
  Parts results;
  // clang-format off
  switch (op.form()) {
    case Form::Unsplat: results = {operand(step, 0).value}; break;
    case Form::Reshape: results = {reshape(step).value}; break;
    case Form::Join: case Form::Concatenate: results = {concatenate(step).value}; break;
    case Form::Split: results = split(step); break;
    case Form::Gather: results = {gather(step).value}; break;
    case Form::Histogram: results = {histogram(step).value}; break;
    case Form::Reduce: case Form::Scan: results = combine(step); break;
    case Form::Dot: results = {dot(step).value}; break;
    case Form::Assembly: results = assembly(step); break;
    case Form::Load: case Form::Store: case Form::Atomic: case Form::CompareAndSwap:
      results = {access(step).value}; break;
    case Form::MakeDescriptor: results = make_descriptor(step); break;
    case Form::DescriptorLoad: case Form::DescriptorStore:
      results = {descriptor_access(step).value}; break;
    case Form::ProgramId: results = {invocation_.ids.at(op.numbers[0])}; break;
    case Form::ProgramCount: results = {invocation_.counts.at(op.numbers[0])}; break;
    case Form::Print: print(step); break;
    case Form::Assert: assert_that(step); break;
    case Form::Hint: break;
    case Form::For: results = import_for(step); break;
    case Form::While: results = import_while(step); break;
    case Form::If: results = import_if(step); break;
    default: results = lanewise(step);
  }
  // clang-format on
  builder_.loc = outer;
  return results;
}

Importer::Parts Importer::parts(Id id, const Axes& axes) {
  const Op* formula = formulas_[id];
  if (formula == nullptr && held_[id][0]->type.axes == axes) return held_[id];
  for (const auto& known : computed_) {
    if (const auto found = known.find({id, axes}); found != known.end()) return found->second;
  }
  Parts made;
  if (formula == nullptr) {
    made = {builder_.reshape(held_[id][0], axes)};
  } else {
    Step step{*formula, relate(function_, *formula), Axes(axes.size())};
    for (size_t dim = 0; dim < axes.size(); ++dim)
      step.axes[step.relation.results[0][dim]] = axes[dim];
    made = import_step(step);
    if (made[0]->name.empty()) made[0]->name = function_.values[id].name;
  }
  return computed_.back()[{id, axes}] = made;
}

Importer::Parts Importer::parts(const Step& step, const Ids& ids, const std::vector<Ints>& dims,
                                size_t first) {
  Parts all;
  for (size_t i = first; i < ids.size(); ++i) {
    const Parts own = parts(ids[i], i < dims.size() ? step.along(dims[i]) : Axes{});
    all.insert(all.end(), own.begin(), own.end());
  }
  return all;
}

Importer::Parts Importer::zeros(const Type& type, const Axes& axes) {
  const DType dtype = type.is_number() ? type.dtype : DType::I64;
  Parts made(part_count(type), spread(constant(dtype, 0), axes).value);
  if (made.size() > 1) made[1] = constant(DType::Bool, 0).value;
  return made;
}

void Importer::bind(const Ids& ids, const Parts& values) {
  auto next = values.begin();
  for (const Id id : ids) {
    const auto count = static_cast<ptrdiff_t>(part_count(type(id)));
    held_[id].assign(next, next + count);
    if (!(*next)->constant && (*next)->name.empty()) (*next)->name = function_.values[id].name;
    next += count;
  }
}

Term Importer::operand(const Step& step, size_t i) {
  return {&builder_, parts(step.op.operands[i], step.operand_axes(i))[0]};
}

Term Importer::constant(DType dtype, ir::Number number) {
  return {&builder_, kernel_.constant(dtype, number)};
}

Term Importer::spread(const Term& x, const Axes& axes) {
  return x.value->is_scalar() ? x.with(builder_.splat(x.value, axes)) : x;
}

Term Importer::lanes(const Axes& axes, size_t dim, DType dtype) {
  return {&builder_,
          builder_.broadcast(builder_.iota(axes[dim], dtype), axes, {static_cast<int64_t>(dim)})};
}

std::vector<ir::Value*> import_function(const Function& function, const Invocation& invocation,
                                        Caller& caller, ir::Builder builder) {
  return Importer(function, invocation, caller, builder).run();
}

}  // namespace deuteron::triton
