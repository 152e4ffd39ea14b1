// The ops that go through memory: accesses, scans and sorts. A result is a buffer that becomes a
// tensor once it is filled.
#include <algorithm>

#include "mlir/kernel_writer.h"
#include "mlir/scalars.h"

namespace deuteron::mlir {

using namespace ir;

namespace {

Text rmw_kind(const std::string& update, DType dtype) {
  if (update == "xchg") return "assign";
  if (update != "max" && update != "min") return update + (is_float(dtype) ? "f" : "i");
  return update + (is_float(dtype) ? "imumf" : is_signed_int(dtype) ? "s" : "u");
}

}  // namespace

/// Loops over the valid lanes, after those in `at`. The dimension `skipped` is left empty.
void KernelWriter::for_each_lane(const Type& type, int skipped, Texts at,
                                 const std::function<void(Texts&)>& body) {
  if (std::ssize(at) == skipped) at.emplace_back();
  if (std::ssize(at) == type.rank()) return body(at);
  const Text first = out_.index(0);
  out_.count(first, valid_lanes(type.axes[at.size()]), [&](const Text& lane) {
    at.push_back(lane);
    for_each_lane(type, skipped, at, body);
  });
}

Text KernelWriter::element(const Value* value, const Texts& at) {
  if (value->is_scalar()) return name(value);
  return out_.value("tensor.extract {}[{}] : {}", name(value), join(at), type_of(value->type));
}

Text KernelWriter::new_buffer(const Type& type) {
  const Text memref = shaped("memref", sizes_of(type), type.dtype);
  Text buffer = out_.value("memref.alloc() : {}", memref);
  out_.line("linalg.fill ins({} : {}) outs({} : {})", out_.constant(type.dtype, int64_t{0}),
            type_name(type.dtype), buffer, memref);
  return buffer;
}

void KernelWriter::set_element(const Text& buffer, const Type& type, const Texts& at,
                               const Text& x) {
  out_.line("memref.store {}, {}[{}] : {}", x, buffer, join(at),
            shaped("memref", sizes_of(type), type.dtype));
}

Text KernelWriter::finish(const Text& buffer, const Type& type) {
  const Text memref = shaped("memref", sizes_of(type), type.dtype);
  if (type.is_scalar()) return out_.value("memref.load {}[] : {}", buffer, memref);
  return out_.value("bufferization.to_tensor {} restrict writable : {} to {}", buffer, memref,
                    type_of(type));
}

/// A lane's place in the flat memref.
Text KernelWriter::address(Access access, const Texts& at) {
  const Tensor* tensor = access.tensor();
  const std::vector<Index> indices = access.indices();
  const auto plus_product = [&](const Text& sum, const Text& a, const Text& b) {
    return out_.value("arith.addi {}, {} : index", sum,
                      out_.value("arith.muli {}, {} : index", a, b));
  };
  Text place = memories_.at(tensor).offset;
  for (size_t i = 0; i < indices.size(); ++i) {
    Text index = out_.to_index(element(indices[i].base, at), indices[i].base->dtype());
    if (indices[i].dim >= 0)
      index = plus_product(index, at[indices[i].dim], out_.index(indices[i].step));
    place = plus_product(place, index,
                         out_.to_index(name(tensor->strides[i]), tensor->strides[i]->dtype()));
  }
  return place;
}

/// Moves a strided tile, with no mask but those of its axes, as a whole. Gives whether it is one.
bool KernelWriter::copy_slice(Access access, const Text& buffer) {
  const Type& type = access.value()->type;
  const Memory& memory = memories_.at(access.tensor());
  const std::vector<Index> indices = access.indices();
  if (access.is_atomic() || access.has_mask() || type.is_scalar() ||
      type_name(memory.dtype) != type_name(type.dtype) ||
      std::ranges::any_of(indices, [](const Index& index) { return !index.base->is_scalar(); }))
    return false;
  const Texts origin(type.rank(), out_.index(0));
  const Text offset = address(access, origin);
  Texts sizes;
  Texts strides;
  for (int dim = 0; dim < type.rank(); ++dim) {
    Texts next = origin;
    next[dim] = out_.index(1);
    strides.push_back(out_.value("arith.subi {}, {} : index", address(access, next), offset));
    sizes.push_back(valid_lanes(type.axes[dim]));
  }
  const Ints unknown(type.rank(), -1);
  const Text layout = fmt("strided<[{}], offset: ?>", join(Texts(type.rank(), "?")));
  const Text view_type = shaped("memref", unknown, type.dtype, layout);
  const auto view = [&](const Text& of, const Text& of_type, const Text& start,
                        const Texts& steps) {
    return out_.value(
        "memref.reinterpret_cast {} to offset: [{}], sizes: [{}], strides: [{}] : {} to {}", of,
        start, join(sizes), join(steps), of_type, view_type);
  };
  const Text slice = view(memory.flat, shaped("memref", {-1}, memory.dtype), offset, strides);
  if (access.is_store()) {
    const Text part_type = shaped("tensor", unknown, type.dtype);
    const Text part = out_.value("tensor.extract_slice {}[{}] [{}] [{}] : {} to {}",
                                 name(access.value()), join(Ints(type.rank(), 0)), join(sizes),
                                 join(Ints(type.rank(), 1)), type_of(type), part_type);
    out_.line("bufferization.materialize_in_destination {} in writable {} : ({}, {}) -> ()", part,
              slice, part_type, view_type);
    return true;
  }
  for (int64_t dim = type.rank(), stride = 1; dim-- > 0; stride *= type.axes[dim]->block)
    strides[dim] = out_.index(stride);
  const Text part = view(buffer, shaped("memref", sizes_of(type), type.dtype), origin[0], strides);
  out_.line("linalg.copy ins({} : {}) outs({} : {})", slice, view_type, part, view_type);
  return true;
}

/// Gives the old value.
Text KernelWriter::update(Access access, const Texts& at, const Text& place) {
  const Memory& memory = memories_.at(access.tensor());
  const DType dtype = access.tensor()->dtype;
  const auto& kind = access.op->get<std::string>("update");
  if (type_name(memory.dtype) != type_name(dtype))
    throw refusal(access.op->loc, fmt("an atomic on {} that is viewed as {}", memory.dtype, dtype));
  const Text memref = shaped("memref", {-1}, dtype);
  const Text type = type_name(dtype);
  const Text x = element(access.value(), at);
  if (kind != "cas")
    return out_.value("memref.atomic_rmw {} {}, {}[{}] : ({}, {}) -> {}", rmw_kind(kind, dtype), x,
                      memory.flat, place, type, memref, type);
  if (is_float(dtype)) throw refusal(access.op->loc, "a compare-and-swap of floats");
  const Text expected = element(access.op->operands.end()[-2], at);
  Text old = out_.fresh("old");
  out_.block(fmt("{} = memref.generic_atomic_rmw {}[{}] : {}", old, memory.flat, place, memref),
             [&] {
               const Text now = out_.fresh();
               out_.line("^swap({}: {}):", now, type);
               const Text matches = apply(out_, OpKind::Eq, dtype, {now, expected});
               out_.line("memref.atomic_yield {} : {}",
                         apply(out_, OpKind::Select, dtype, {matches, x, now}), type);
             });
  return old;
}

void KernelWriter::write_access(Access access) {
  const Type& type = access.value()->type;
  const Memory& memory = memories_.at(access.tensor());
  const Text buffer = access.is_store() ? "" : new_buffer(type);
  const Text memref = shaped("memref", {-1}, memory.dtype);
  const DType bytes = in_memory(type.dtype);
  const auto move = [&](const Texts& at) {
    const Text place = address(access, at);
    if (access.is_store()) {
      const Text x = convert(out_, element(access.value(), at), type.dtype, bytes);
      out_.line("memref.store {}, {}[{}] : {}", reinterpret(out_, x, bytes, memory.dtype),
                memory.flat, place, memref);
    } else if (access.is_atomic()) {
      set_element(buffer, type, at, update(access, at, place));
    } else {
      const Text x = out_.value("memref.load {}[{}] : {}", memory.flat, place, memref);
      set_element(buffer, type, at,
                  convert(out_, reinterpret(out_, x, memory.dtype, bytes), bytes, type.dtype));
    }
  };
  if (!copy_slice(access, buffer)) {
    for_each_lane(type, -1, {}, [&](Texts& at) {
      if (!access.has_mask()) return move(at);
      out_.block("scf.if " + element(access.mask(), at), [&] { move(at); });
    });
  }
  if (!access.is_store()) names_[access.op->result()] = finish(buffer, type);
}

void KernelWriter::write_combination(Combination view) {
  const Op* op = view.op;
  const size_t count = op->operands.size();
  const int dim = view.dim();
  const std::vector<Value*> earlier(view.body().args.begin(),
                                    view.body().args.begin() + static_cast<ptrdiff_t>(count));
  Texts buffers;
  for (const Value* result : op->results) buffers.push_back(new_buffer(result->type));
  const Text length = valid_lanes(op->operands[0]->type.axes[dim]);
  const Text one = out_.index(1);
  const Text last = out_.value("arith.subi {}, {} : index", length, one);
  for_each_lane(op->operands[0]->type, dim, {}, [&](Texts& at) {
    const auto read = [&](const Text& step) {
      at[dim] = view.is_reverse() ? out_.value("arith.subi {}, {} : index", last, step) : step;
      Texts lanes;
      for (const Value* tile : op->operands) lanes.push_back(element(tile, at));
      return lanes;
    };
    const auto keep = [&](const Texts& totals) {
      Texts place = at;
      if (op->kind == OpKind::Fold) place.erase(place.begin() + dim);
      for (size_t i = 0; i < count; ++i)
        set_element(buffers[i], op->results[i]->type, place, totals[i]);
    };
    Texts carries = read(out_.index(0));
    keep(carries);
    for (size_t i = 0; i < count; ++i)
      carries[i] = fmt("{} = {}", names_[earlier[i]] = out_.fresh(), carries[i]);
    const Text step = out_.fresh("lane");
    Texts unused;
    out_.block(
        fmt("{}scf.for {} = {} to {} step {} iter_args({}) -> ({})", out_.results(count, unused),
            step, one, length, one, join(carries), types_of(earlier)),
        [&] {
          bind({view.body().args.begin() + static_cast<ptrdiff_t>(count), view.body().args.end()},
               read(step));
          for (const Op* inner : view.body().ops) write(inner);
          const Texts totals = names(view.body().yields);
          keep(totals);
          out_.line("scf.yield {} : {}", join(totals), types_of(earlier));
        });
  });
  for (size_t i = 0; i < count; ++i)
    names_[op->results[i]] = finish(buffers[i], op->results[i]->type);
}

/// A key's place is the number of keys that come before it.
void KernelWriter::write_sort(const Op* op) {
  const Value* keys = op->operands[0];
  const auto dim = static_cast<int>(op->get("dim"));
  const Texts buffers{new_buffer(op->results[0]->type), new_buffer(op->results[1]->type)};
  const auto logic = [&](OpKind kind, const Texts& x) { return apply(out_, kind, DType::Bool, x); };
  const auto precedes = [&](Text a, Text b) {
    if (op->get("descending") != 0) std::swap(a, b);
    const auto compare = [&](OpKind kind, const Texts& x) {
      return apply(out_, kind, keys->dtype(), x);
    };
    const Text only_b_is_nan =
        logic(OpKind::And, {compare(OpKind::Eq, {a, a}), compare(OpKind::Ne, {b, b})});
    return logic(OpKind::Or, {compare(OpKind::Lt, {a, b}), only_b_is_nan});
  };
  for_each_lane(keys->type, -1, {}, [&](Texts& at) {
    const Text key = element(keys, at);
    const Text own = at[dim];
    const Text zero = out_.index(0);
    const Text length = valid_lanes(keys->type.axes[dim]);
    const Text place = out_.fresh("place");
    const Text so_far = out_.fresh();
    at[dim] = out_.fresh("lane");
    out_.block(fmt("{} = scf.for {} = {} to {} step {} iter_args({} = {}) -> (index)", place,
                   at[dim], zero, length, out_.index(1), so_far, zero),
               [&] {
                 const Text other = element(keys, at);
                 const Text is_earlier = out_.value("arith.cmpi ult, {}, {} : index", at[dim], own);
                 const Text counts =
                     logic(OpKind::Select, {is_earlier, logic(OpKind::Not, {precedes(key, other)}),
                                            precedes(other, key)});
                 out_.line("scf.yield {} : index", out_.value("arith.addi {}, {} : index", so_far,
                                                              out_.to_index(counts, DType::Bool)));
               });
    at[dim] = place;
    set_element(buffers[0], op->results[0]->type, at, key);
    set_element(buffers[1], op->results[1]->type, at, out_.from_index(own, DType::I32));
  });
  for (const size_t i : {0, 1}) names_[op->results[i]] = finish(buffers[i], op->results[i]->type);
}

}  // namespace deuteron::mlir
