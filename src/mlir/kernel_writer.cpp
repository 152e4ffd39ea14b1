#include "mlir/kernel_writer.h"

#include <utility>

#include "mlir/scalars.h"
#include "passes/integer_facts.h"

namespace deuteron::mlir {

using namespace ir;

void KernelWriter::write(const Text& name) {
  Texts parameters;
  for (size_t i = 0; i < kernel_.tensors.size(); ++i) {
    const Tensor* tensor = kernel_.tensors[i];
    const Memory& memory =
        memories_[tensor] = {out_.fresh(tensor->name), out_.fresh("offset"), stored_[i]};
    parameters.push_back(
        fmt("{}: {}, {}: index", memory.flat, shaped("memref", {-1}, memory.dtype), memory.offset));
  }
  for (const Value* scalar : kernel_.scalars)
    parameters.push_back(
        fmt("{}: {}", names_[scalar] = out_.fresh(scalar->name), type_of(scalar->type)));
  out_.block(fmt("func.func private @{}({})", name, join(parameters)), [&] {
    for (const Axis* axis : kernel_.axes) {
      if (axis->length != nullptr)
        valid_[axis] = out_.to_index(names_.at(axis->length), axis->length->dtype());
    }
    write_root();
    out_.line("return");
  });
}

Text KernelWriter::name(const Value* value) {
  return value->constant ? out_.constant(value->dtype(), *value->constant) : names_.at(value);
}

Texts KernelWriter::names(const std::vector<Value*>& values) {
  Texts all;
  for (const Value* value : values) all.push_back(name(value));
  return all;
}

Ints KernelWriter::sizes_of(const Type& type) {
  Ints sizes;
  for (const Axis* axis : type.axes) sizes.push_back(axis->block);
  return sizes;
}

Text KernelWriter::type_of(const Type& type) {
  return type.is_scalar() ? type_name(type.dtype) : shaped("tensor", sizes_of(type), type.dtype);
}

Text KernelWriter::types_of(const std::vector<Value*>& values) {
  return join(values, ", ", [](const Value* value) { return type_of(value->type); });
}

void KernelWriter::bind(const std::vector<Value*>& values, const Texts& names) {
  for (size_t i = 0; i < values.size(); ++i) names_[values[i]] = names[i];
}

bool KernelWriter::is_masked(const Axis* axis) const { return valid_.contains(axis); }

Text KernelWriter::valid_lanes(const Axis* axis) {
  return is_masked(axis) ? valid_.at(axis) : out_.index(axis->block);
}

void KernelWriter::write(const Op* op) {
  Op* viewed = const_cast<Op*>(op);  // Views change nothing.
  const auto define = [&](const Text& text) { names_[op->result()] = text; };
  if (is_pointwise(op->kind)) return define(pointwise(op));
  const auto count = [&](const Texts&) { return out_.from_index(lane(0), op->result()->dtype()); };
  const auto same = [](const Texts& x) { return x[0]; };
  // clang-format off
  switch (op->kind) {
    case OpKind::Iota: return define(generic(op->result()->type, {}, count));
    case OpKind::Broadcast:
      return define(op->operands[0]->is_scalar()
                        ? filled(op->result()->type, name(op->operands[0]))
                        : generic(op->result()->type, op->operands, same, &op->get<Ints>("dims")));
    case OpKind::Reshape: return define(reshape(op));
    case OpKind::Extract: return define(extract(op));
    case OpKind::Reduce: return define(reduce(op));
    case OpKind::Dot: return define(dot(op));
    case OpKind::Load: case OpKind::Store: case OpKind::Atomic: return write_access({viewed});
    case OpKind::Scan: case OpKind::Fold: return write_combination({viewed});
    case OpKind::Sort: return write_sort(op);
    case OpKind::For: return Loop{viewed}.is_endless() ? write_endless_loop({viewed}) : write_loop({viewed});
    case OpKind::If: return write_branch(op);
    case OpKind::Print: throw refusal(op->loc, "a print");
    case OpKind::Assembly: throw refusal(op->loc, "inline assembly");
    default: internal_error(fmt("{} cannot be exported", op->kind));
  }
  // clang-format on
}

void KernelWriter::write_region(const Region& region) {
  for (const Op* op : region.ops) write(op);
  if (!region.yields.empty())
    out_.line("scf.yield {} : {}", join(names(region.yields)), types_of(region.yields));
}

/// `position` is an index.
void KernelWriter::enter(const Range& range, const Text& position,
                         const std::function<void()>& body) {
  const DType dtype = kernel_.index_dtype;
  const Text start = names_[range.position] = out_.from_index(position, dtype);
  const Text rest = apply(out_, OpKind::Sub, dtype, {name(range.end), start});
  const Text length = apply(out_, OpKind::Min, dtype, {rest, out_.constant(dtype, range.stride())});
  names_[range.stop] = apply(out_, OpKind::Add, dtype, {start, length});
  const std::map<const Axis*, Text> outer = valid_;
  valid_.erase(range.axis);
  if (range.axis != nullptr && !is_always_full(range))
    valid_[range.axis] = out_.to_index(length, dtype);
  body();
  valid_ = outer;
}

void KernelWriter::write_root() {
  const std::vector<Range> all = ranges(kernel_.root);
  Texts positions;
  Texts begins;
  Texts ends;
  Texts steps;
  for (const Range& range : all) {
    positions.push_back(out_.fresh(range.position->name));
    begins.push_back(out_.to_index(name(range.begin), kernel_.index_dtype));
    ends.push_back(out_.to_index(name(range.end), kernel_.index_dtype));
    steps.push_back(out_.index(range.stride()));
  }
  const std::function<void(size_t)> from = [&](size_t i) {
    if (i == all.size()) return write_region(kernel_.body());
    enter(all[i], positions[i], [&] { from(i + 1); });
  };
  out_.block(fmt("scf.parallel ({}) = ({}) to ({}) step ({})", join(positions), join(begins),
                 join(ends), join(steps)),
             [&] { from(0); });
}

void KernelWriter::write_loop(Loop loop) {
  const Range range = loop.range();
  const Text begin = out_.to_index(name(range.begin), kernel_.index_dtype);
  const Text end = out_.to_index(name(range.end), kernel_.index_dtype);
  const Text position = out_.fresh(range.position->name);
  Text header =
      fmt("scf.for {} = {} to {} step {}", position, begin, end, out_.index(range.stride()));
  Texts carries;
  for (size_t i = 0; i < loop.carry_count(); ++i) {
    const Text& carried = names_[loop.carried(i)] = out_.fresh(loop.carried(i)->name);
    carries.push_back(fmt("{} = {}", carried, name(loop.init(i))));
  }
  if (!carries.empty())
    header += fmt(" iter_args({}) -> ({})", join(carries), types_of(loop.op->results));
  Texts results;
  out_.block(out_.results(loop.carry_count(), results) + header,
             [&] { enter(range, position, [&] { write_region(loop.body()); }); });
  bind(loop.op->results, results);
}

/// The loop carries, before the rest, whether it goes on.
void KernelWriter::write_endless_loop(Loop loop) {
  const std::vector<Value*> carried(loop.body().args.begin() + 2, loop.body().args.end());
  const Text types = carried.empty() ? "i1" : "i1, " + types_of(carried);
  const auto with_flag = [&](bool goes_on, const std::vector<Value*>& values) {
    Texts all = names(values);
    all.insert(all.begin(), out_.constant(DType::Bool, int64_t{goes_on}));
    return all;
  };
  Texts tested;
  Texts initial = with_flag(true, {loop.op->operands.begin() + 2, loop.op->operands.end()});
  for (Text& value : initial) value = fmt("{} = {}", tested.emplace_back(out_.fresh()), value);
  Texts results;
  out_.line("{}scf.while ({}) : ({}) -> ({}) {", out_.results(tested.size(), results),
            join(initial), types, types);
  out_.line("  scf.condition({}) {} : {}", tested[0], join(tested), types);
  out_.block("} do", [&] {
    Texts arguments{out_.fresh() + ": i1"};
    for (const Value* value : carried)
      arguments.push_back(
          fmt("{}: {}", names_[value] = out_.fresh(value->name), type_of(value->type)));
    out_.line("^round({}):", join(arguments));
    auto op = loop.body().ops.begin();
    for (; (*op)->kind != OpKind::Break; ++op) write(*op);
    const Text leaves = name((*op)->operands[0]);
    Texts next;
    out_.line("{}scf.if {} -> ({}) {", out_.results(tested.size(), next), leaves, types);
    out_.indented([&] { out_.line("scf.yield {} : {}", join(with_flag(false, carried)), types); });
    out_.block("} else", [&] {
      while (++op != loop.body().ops.end()) write(*op);
      out_.line("scf.yield {} : {}", join(with_flag(true, loop.body().yields)), types);
    });
    out_.line("scf.yield {} : {}", join(next), types);
  });
  bind(loop.op->results, {results.begin() + 1, results.end()});
}

void KernelWriter::write_branch(const Op* op) {
  const Text condition = name(op->operands[0]);
  Texts results;
  out_.line("{}scf.if {} -> ({}) {", out_.results(op->results.size(), results), condition,
            types_of(op->results));
  out_.indented([&] { write_region(op->regions[0]); });
  out_.block("} else", [&] { write_region(op->regions[1]); });
  bind(op->results, results);
}

}  // namespace deuteron::mlir
