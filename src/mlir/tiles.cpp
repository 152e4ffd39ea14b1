// The ops that linalg has, on tensors.
#include "mlir/kernel_writer.h"
#include "mlir/scalars.h"

namespace deuteron::mlir {

using namespace ir;

namespace {

Text affine_map(int rank, const Ints& dims) {
  const auto dimension = [](int64_t dim) { return fmt("d{}", dim); };
  return fmt("affine_map<({}) -> ({})>", join(dims_without(rank, -1), ", ", dimension),
             join(dims, ", ", dimension));
}

}  // namespace

/// Each lane is what `body` makes of that lane of the inputs. `dims` places those of the inputs.
Text KernelWriter::generic(const Type& type, const std::vector<Value*>& inputs, const Body& body,
                           const Ints* dims) {
  Texts elements = names(inputs);
  if (type.is_scalar()) return body(elements);
  const Ints all = dims_without(type.rank(), -1);
  std::vector<Value*> tiles;
  Texts arguments;
  Texts maps;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i]->is_scalar()) continue;
    tiles.push_back(inputs[i]);
    arguments.push_back(fmt("{}: {}", elements[i] = out_.fresh(), type_name(inputs[i]->dtype())));
    maps.push_back(affine_map(type.rank(), dims != nullptr ? *dims : all));
  }
  arguments.push_back(fmt("{}: {}", out_.fresh(), type_name(type.dtype)));
  maps.push_back(affine_map(type.rank(), all));
  const Text ins = tiles.empty() ? "" : fmt(" ins({} : {})", join(names(tiles)), types_of(tiles));
  const Text empty = out_.value("tensor.empty() : {}", type_of(type));
  Text result = out_.fresh();
  const Text header =
      fmt("{} = linalg.generic {indexing_maps = [{}], iterator_types = [{}]}{} outs({} : {})",
          result, join(maps), join(Texts(all.size(), "\"parallel\"")), ins, empty, type_of(type));
  const auto region = [&] {
    out_.line("^lane({}):", join(arguments));
    out_.line("linalg.yield {} : {}", body(elements), type_name(type.dtype));
  };
  out_.block(header, region, " -> " + type_of(type));
  return result;
}

Text KernelWriter::lane(int dim) { return out_.value("linalg.index {} : index", dim); }

Text KernelWriter::filled(const Type& type, const Text& scalar) {
  const Text tensor = shaped("tensor", sizes_of(type), type.dtype);
  return out_.value("linalg.fill ins({} : {}) outs({} : {}) -> {}", scalar, type_name(type.dtype),
                    out_.value("tensor.empty() : {}", tensor), tensor, tensor);
}

Text KernelWriter::pointwise(const Op* op) {
  const DType from = op->operands.back()->dtype();
  const DType to = op->result()->dtype();
  return generic(op->result()->type, op->operands, [&](const Texts& x) {
    if (op->kind == OpKind::Cast) return convert(out_, x[0], from, to);
    return op->kind == OpKind::Bitcast ? reinterpret(out_, x[0], from, to)
                                       : apply(out_, op->kind, from, x, op->loc);
  });
}

Text KernelWriter::reshape(const Op* op) {
  const Value* x = op->operands[0];
  const Type& to = op->result()->type;
  if (x->is_scalar()) return to.is_scalar() ? name(x) : filled(to, name(x));
  if (to.is_scalar()) return element(x, Texts(x->type.rank(), out_.index(0)));
  Text tile = name(x);
  if (sizes_of(x->type) == sizes_of(to)) return tile;
  const Text flat = shaped("tensor", {element_count(to)}, to.dtype);
  const auto all = [](const Type& type) { return join(dims_without(type.rank(), -1)); };
  if (x->type.rank() > 1)
    tile = out_.value("tensor.collapse_shape {} [[{}]] : {} into {}", tile, all(x->type),
                      type_of(x->type), flat);
  if (to.rank() == 1) return tile;
  return out_.value("tensor.expand_shape {} [[{}]] output_shape [{}] : {} into {}", tile, all(to),
                    join(sizes_of(to)), flat, type_of(to));
}

Text KernelWriter::extract(const Op* op) {
  const Value* source = op->operands.back();
  const std::vector<Index> indices = indices_of(op);
  return generic(
      op->result()->type, {op->operands.begin(), op->operands.end() - 1}, [&](const Texts& bases) {
        Texts at;
        for (size_t i = 0; i < indices.size(); ++i) {
          Text place = out_.to_index(bases[i], indices[i].base->dtype());
          if (indices[i].dim >= 0) {
            const Text step = out_.index(indices[i].step);
            place = out_.value("arith.addi {}, {} : index", place,
                               out_.value("arith.muli {}, {} : index", lane(indices[i].dim), step));
          }
          at.push_back(out_.value("arith.minui {}, {} : index", place,
                                  out_.index(source->type.axes[i]->block - 1)));
        }
        return element(source, at);
      });
}

/// The tile as `dtype`, with `filler` in the masked lanes of one dimension.
Text KernelWriter::masked(Value* tile, int dim, DType dtype, Number filler) {
  const Axis* axis = tile->type.axes[dim];
  if (!is_masked(axis) && dtype == tile->dtype()) return name(tile);
  return generic(tile->type.with(dtype), {tile}, [&](const Texts& x) {
    Text wide = convert(out_, x[0], tile->dtype(), dtype);
    if (!is_masked(axis)) return wide;
    const Text is_valid = out_.value("arith.cmpi ult, {}, {} : index", lane(dim), valid_.at(axis));
    return apply(out_, OpKind::Select, dtype, {is_valid, wide, out_.constant(dtype, filler)});
  });
}

Text KernelWriter::reduce(const Op* op) {
  const Type& type = op->result()->type;
  const auto dim = static_cast<int>(op->get("dim"));
  const Number identity = identity_of(combiner_of(op), type.dtype);
  const Text tile = masked(op->operands[0], dim, type.dtype, identity);
  const Text start = filled(type, out_.constant(type.dtype, identity));
  const Text tensor = shaped("tensor", sizes_of(type), type.dtype);
  const Text scalar = type_name(type.dtype);
  const Texts pair{out_.fresh(), out_.fresh()};
  const Text result = out_.fresh(op->result()->name);
  out_.block(fmt("{} = linalg.reduce ins({} : {}) outs({} : {}) dimensions = [{}] ({}: {}, {}: {})",
                 result, tile, type_of(op->operands[0]->type), start, tensor, dim, pair[0], scalar,
                 pair[1], scalar),
             [&] {
               out_.line("linalg.yield {} : {}", apply(out_, combiner_of(op), type.dtype, pair),
                         scalar);
             });
  return type.is_scalar() ? out_.value("tensor.extract {}[] : {}", result, tensor) : result;
}

Text KernelWriter::dot(const Op* op) {
  const Type& type = op->result()->type;
  Texts operands;
  Texts types;
  for (const int i : {0, 1}) {
    operands.push_back(masked(op->operands[i], type.rank() - 1 - i, type.dtype, int64_t{0}));
    types.push_back(type_of(op->operands[i]->type.with(type.dtype)));
  }
  return out_.value("linalg.{}matmul ins({} : {}) outs({} : {}) -> {}",
                    type.rank() == 3 ? "batch_" : "", join(operands), join(types),
                    name(op->operands[2]), type_of(type), type_of(type));
}

}  // namespace deuteron::mlir
