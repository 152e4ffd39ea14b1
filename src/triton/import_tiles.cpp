// The ops that compute tiles from tiles.
#include <algorithm>

#include "triton/importer.h"

namespace deuteron::triton {
namespace {

/// Where each of `dims` stands in `all`.
Ints places_in(const Ints& all, const Ints& dims) {
  Ints places;
  for (const int64_t dim : dims) places.push_back(std::ranges::find(all, dim) - all.begin());
  return places;
}

/// The place of a dimension among those longer than 1; -1 if it is none of them.
int real_dim(const Ints& shape, int64_t dim) {
  if (shape[dim] == 1) return -1;
  return static_cast<int>(real_sizes({shape.begin(), shape.begin() + dim}).size());
}

/// Triton lets Hopper keep the sums of 8-bit floats, unless the kernel bounds how many it may.
std::string precision_of(const Op& dot, DType dtype) {
  if (dtype == DType::F32 && dot.attribute("inputPrecision") == "tf32") return "tf32";
  const bool is_unbounded = dot.attribute("maxNumImpreciseAcc").starts_with("1073741824");
  return is_fp8(dtype) && is_unbounded ? "fast" : "ieee";
}

/// The reduction that a combiner is, if it is a single op that has a name in the IR.
std::optional<OpKind> named_combiner(const Op& reduce, DType dtype) {
  const Block& body = reduce.regions[0];
  if (body.ops.size() != 1 || body.yields != body.ops[0].results || dtype == DType::Bool ||
      !std::ranges::is_permutation(body.ops[0].operands, body.args))
    return std::nullopt;
  using enum OpKind;
  const OpInfo& info = *body.ops[0].info;
  const bool is_arithmetic =
      info.form == Form::FloatArithmetic || info.form == Form::SignedArithmetic;
  const bool has_name =
      info.kind == Add || info.kind == Mul || (info.kind >= Fmax && info.kind <= Min);
  return is_arithmetic && has_name ? std::optional(info.kind) : std::nullopt;
}

/// `tl.sort` and `tl.flip` find a lane's partner by the xor of the pair.
bool swaps_lanes(const Op& reduce, const ir::Axis* axis) {
  const std::vector<Op>& body = reduce.regions[0].ops;
  return axis->block == 2 && body.size() == 1 && body[0].name() == "arith.xori";
}

DType operand_dtype(DType a, DType b, DType sum) {
  if (sum == DType::F64 || a == DType::F64 || b == DType::F64) return DType::F64;
  if (a == b) return a;
  return ir::is_fp8(a) && ir::is_fp8(b) ? DType::F16 : DType::F32;
}

}  // namespace

Importer::Parts Importer::lanewise(const Step& step) {
  const Op& op = step.op;
  const Form form = op.form();
  const Type& result = type(op.results[0]);
  const Axes axes = step.result_axes();
  if (form == Form::Poison) return zeros(result, axes);
  if (form == Form::Constant) return {spread(constant(result.dtype, op.constant), axes).value};
  if (form == Form::Range) {
    const Term start = constant(DType::I32, op.numbers[0]);
    return {(axes.empty() ? start : lanes(axes, 0, DType::I32) + start).value};
  }
  if (form >= Form::Splat) return {move_lanes(step).value};
  if (form >= Form::AddPointer || (form == Form::Bitcast && !result.is_number()))
    return {pointer_arithmetic(step).value};
  if (result.kind == Type::Kind::Descriptor) {
    Parts chosen = parts(op.operands[1], {});
    const Parts others = parts(op.operands[2], {});
    for (size_t i = 0; i < chosen.size(); ++i)
      chosen[i] =
          builder_.pointwise(OpKind::Select, {operand(step, 0).value, chosen[i], others[i]});
    return chosen;
  }
  Terms operands;
  for (size_t i = 0; i < op.operands.size(); ++i) operands.push_back(operand(step, i));
  return {compute(op, operands, result.dtype).value};
}

Term Importer::move_lanes(const Step& step) {
  const Term x = operand(step, 0);
  return x.with(builder_.broadcast(x.value, step.result_axes(),
                                   places_in(step.relation.results[0], step.relation.operands[0])));
}

/// Masked lanes that a reshape mixes with others become zeros.
Term Importer::reshape(const Step& step) {
  Term x = operand(step, 0);
  const Axes axes = x.value->type.axes;
  for (size_t dim = 0; dim < axes.size(); ++dim) {
    const auto count = invocation_.valid_lanes.find(axes[dim]);
    if (count == invocation_.valid_lanes.end() ||
        std::ranges::count(step.relation.results[0], step.relation.operands[0][dim]) > 0)
      continue;
    x = (lanes(axes, dim, count->second->dtype()) < x.with(count->second)).select(x, x.number(0));
  }
  return axes == step.result_axes() ? x : x.with(builder_.reshape(x.value, step.result_axes()));
}

/// Which lanes of an operand the hidden masks leave; with `along`, only the masks that vary along
/// that dimension of the op. It is a scalar if there are none.
Term Importer::valid_lanes(const Step& step, size_t i, std::optional<int64_t> along) {
  const Ints& dims = step.relation.operands[i];
  Term valid = constant(DType::Bool, 1);
  for (const HiddenMask& mask : hidden_masks_.of(step.op, step.relation)) {
    if (along && !mask.varies_along(*along)) continue;
    const Term count{&builder_, invocation_.valid_lanes.at(mask.axis)};
    Term lane = count.number(0);
    for (const HiddenMask::Bit& bit : mask.bits) {
      const size_t dim = places_in(dims, {bit.dim})[0];
      if (dim == dims.size()) continue;
      lane = lane + lanes(step.along(dims), dim, count.dtype())
                        .apply(OpKind::Shr, bit.place)
                        .apply(OpKind::And, 1)
                        .apply(OpKind::Shl, bit.source);
    }
    valid = valid & (lane < count);
  }
  return valid;
}

Importer::Parts Importer::split(const Step& step) {
  const Term x = operand(step, 0);
  Parts halves;
  for (const int64_t half : {0, 1}) {
    std::vector<ir::Index> indices;
    for (int dim = 0; dim + 1 < x.value->type.rank(); ++dim)
      indices.push_back({kernel_.index(0), dim});
    indices.push_back({kernel_.index(half)});
    halves.push_back(builder_.extract(x.value, indices, step.result_axes()));
  }
  return halves;
}

/// A join or a `cat`: the second operand follows the first along the result's last dimension.
Term Importer::concatenate(const Step& step) {
  const Axes axes = step.result_axes();
  const int64_t length = axes.back()->block / 2;
  const auto placed = [&](size_t i) {
    const Term x = operand(step, i);
    if (length == 1) {
      return x.with(builder_.broadcast(x.value, axes, ir::dims_without(x.value->type.rank(), -1)));
    }
    return x.with(builder_.extract(x.value, {{kernel_.index(i == 0 ? 0 : -length), 0}}, axes));
  };
  const Term is_first = lanes(axes, axes.size() - 1, DType::I32).apply(OpKind::Lt, length);
  const Term first = placed(0);
  return is_first.select(first, placed(1));
}

Term Importer::gather(const Step& step) {
  const Term source = operand(step, 0);
  const Ints places = places_in(step.relation.results[0], step.relation.operands[0]);
  const int gathered = real_dim(type(step.op.operands[0]).shape, step.op.numbers[0]);
  if (gathered < 0)
    return source.with(builder_.broadcast(source.value, step.result_axes(), places));
  std::vector<ir::Index> indices;
  for (const int64_t place : places) indices.push_back({kernel_.index(0), static_cast<int>(place)});
  const Term index = operand(step, 1);  // Triton takes narrow ones as unsigned.
  indices[gathered] = {
      (ir::size_bytes(index.dtype()) < 4 ? resized(index, DType::I32, false) : index).value};
  return source.with(builder_.extract(source.value, indices, step.result_axes()));
}

Term Importer::histogram(const Step& step) {
  const Axes items = step.operand_axes(0);
  Axes axes = items;
  for (ir::Axis* bins : step.result_axes()) axes.push_back(bins);
  const auto across = [&](const Term& x) {
    return x.with(builder_.broadcast(x.value, axes, Ints(items.size(), 0)));
  };
  const Term x = across(resized(operand(step, 0), DType::I64, false));
  Term hits =
      x.apply(OpKind::Eq, axes == items ? x.number(0) : lanes(axes, items.size(), x.dtype()));
  if (step.op.operands.size() > 1) hits = hits & across(operand(step, 1));
  if (const Term valid = valid_lanes(step, 0); !valid.value->is_scalar())
    hits = hits & across(valid);
  hits = hits.to(type(step.op.results[0]).dtype);
  return items.empty() ? hits : hits.with(builder_.reduce(OpKind::Add, hits.value, 0));
}

Importer::Parts Importer::combine(const Step& step) {
  const Op& op = step.op;
  Parts tiles = parts(step, op.operands, step.relation.operands);
  const int dim = real_dim(type(op.operands[0]).shape, op.numbers[0]);
  if (dim < 0) return tiles;
  const DType dtype = tiles[0]->dtype();
  const Term valid = valid_lanes(step, 0, step.relation.operands[0][dim]);
  const bool is_masked = !valid.value->is_scalar();
  if (const auto combiner = op.form() == Form::Reduce ? named_combiner(op, dtype) : std::nullopt) {
    Term x = valid.with(tiles[0]).to(compute_type(dtype));
    if (is_masked) x = valid.select(x, x.number(ir::identity_of(*combiner, x.dtype())));
    return {builder_.cast(builder_.reduce(*combiner, x.value, dim), dtype)};
  }
  if (is_masked && swaps_lanes(op, tiles[0]->type.axes[dim])) {
    throw Error(Code::Shape, op.loc, "this sorts or flips a tile whose last lanes may be masked")
        .help(
            "do that step in the kernel's own code, or make the size a multiple of the block size");
  }
  if (is_masked) tiles.push_back(valid.value);
  const ir::Combination made = op.form() == Form::Reduce
                                   ? builder_.fold(tiles, dim)
                                   : builder_.scan(tiles, dim, op.attribute("reverse") == "true");
  const bool was_in_combiner = std::exchange(is_in_combiner_, true);
  ir::Region& body = made.body();
  body.yields = in_region(body, [&] {
    return is_masked ? combine_valid(step, body.args) : run_region(step, 0, body.args);
  });
  is_in_combiner_ = was_in_combiner;
  for (const ir::Op* inner : body.ops) {
    if (ir::is_pointwise(inner->kind) && inner->result()->is_scalar()) continue;
    throw Error(Code::Unsupported, inner->loc,
                fmt("the function of {} may only compute with scalars", op.name()))
        .help("move loads, loops and tiles out of it");
  }
  return made.op->results;
}

/// A combiner whose sides each end in whether they are valid. One that is not leaves the other.
Importer::Parts Importer::combine_valid(const Step& step, const Parts& arguments) {
  const size_t count = step.op.operands.size();
  const Term has_first{&builder_, arguments[count]};
  const Term has_second{&builder_, arguments.back()};
  Parts sides(arguments.begin(), arguments.end() - 1);
  sides.erase(sides.begin() + static_cast<ptrdiff_t>(count));
  Parts results = run_region(step, 0, sides);
  const auto term = [&](ir::Value* value) { return Term{&builder_, value}; };
  for (size_t i = 0; i < count; ++i) {
    const Term with_first = has_second.select(term(results[i]), term(sides[i]));
    results[i] = has_first.select(with_first, term(sides[count + i])).value;
  }
  results.push_back((has_first | has_second).value);
  return results;
}

Term Importer::dot(const Step& step) {
  const Op& op = step.op;
  const Term sum = operand(step, 2);
  const DType dtype =
      operand_dtype(type(op.operands[0]).dtype, type(op.operands[1]).dtype, sum.dtype());
  // A dot has no fewer than two dimensions, so those of size 1 get axes for its duration.
  std::array<ir::Axis*, 3> units{};
  const auto matrix = [&](size_t i, std::array<size_t, 2> roles, DType to) {
    Term x = operand(step, i).to(to);
    if (i < 2 && type(op.operands[0]).shape.back() > 1) {
      const Term valid = valid_lanes(step, i, step.relation.operands[0].back());
      if (!valid.value->is_scalar()) x = valid.select(x, x.number(0));
    }
    const Ints& shape = type(op.operands[i]).shape;
    Axes axes = x.value->type.axes;
    for (const size_t side : {1, 0}) {
      if (shape[shape.size() - 2 + side] > 1) continue;
      ir::Axis*& unit = units.at(roles.at(side));
      if (unit == nullptr) unit = kernel_.add_axis({.name = "unit", .block = 1});
      axes.insert(axes.end() - (side == 0 ? 1 : 0), unit);
    }
    return axes == x.value->type.axes ? x.value : builder_.reshape(x.value, axes);
  };
  ir::Value* a = matrix(0, {0, 1}, dtype);
  ir::Value* b = matrix(1, {1, 2}, dtype);
  ir::Value* acc = matrix(2, {0, 2}, dtype == DType::F64 ? dtype : compute_type(sum.dtype()));
  ir::Value* product = builder_.dot(a, b, acc, precision_of(op, dtype));
  if (product->type.axes != step.result_axes())
    product = builder_.reshape(product, step.result_axes());
  return sum.with(product).to(sum.dtype());
}

Importer::Parts Importer::assembly(const Step& step) {
  const Op& op = step.op;
  Parts operands;
  for (size_t i = 0; i < op.operands.size(); ++i)
    operands.push_back(address(op.operands[i], operand(step, i)).value);
  ir::Op* made = builder_.op(OpKind::Assembly, operands,
                             {{"text", op.words[0]},
                              {"constraints", std::string(op.attribute("constraints"))},
                              {"pack", op.numbers[0]},
                              {"pure", int64_t{op.attribute("pure") == "true" ? 1 : 0}}});
  for (const Id id : op.results) kernel_.add_result(made, {type(id).dtype, step.result_axes()});
  return made->results;
}

}  // namespace deuteron::triton
