// Pointers, descriptors, and the ops that have effects.
#include <bit>
#include <cmath>

#include "triton/importer.h"

namespace deuteron::triton {
namespace {

constexpr size_t kPadsWithNan = 1;
constexpr size_t kFirstSize = 2;

Term both(const Term& a, const Term& b) { return a.value->as_int() == 1 ? b : a & b; }

bool is_zero(const ir::Value* value) {
  if (value->is(OpKind::Broadcast)) return is_zero(value->def->operands[0]);
  return value->as_int() == 0 || (value->as_float() == 0 && !std::signbit(*value->as_float()));
}

/// Scalars are also polled with the modifier `.cv`, which releases spell in two ways.
bool is_volatile(const Op& load, bool is_scalar) {
  const bool skips_caches =
      load.attribute("cacheModifier") == "cv" ||
      load.attribute("cachePolicy").find("modifier = cv") != std::string_view::npos;
  return load.attribute("isVolatile") == "true" || (is_scalar && skips_caches);
}

/// Whether a load through `pointer` may be meant to see what is written while the function runs.
bool may_be_message(const Function& function, const std::vector<Origin>& origins, Id pointer) {
  if (find_first(function, Form::While) != nullptr) return true;
  bool has_atomic = false;
  bool is_written = false;
  walk(function.body(), [&](const Op& op) {
    const bool is_atomic = op.form() == Form::Atomic || op.form() == Form::CompareAndSwap;
    if (!is_atomic && op.form() != Form::Store && op.form() != Form::DescriptorStore) return;
    const Origin& a = origins[pointer];
    const Origin& b = origins[op.operands[0]];
    has_atomic |= is_atomic;
    is_written |= !a.is_relative || !b.is_relative || a.parameters == b.parameters;
  });
  return has_atomic && is_written;
}

}  // namespace

Term Importer::pointer_arithmetic(const Step& step) {
  const Op& op = step.op;
  const Term x = operand(step, 0);
  if (op.form() == Form::PointerToInt) return address(op.operands[0], x);
  if (op.form() != Form::AddPointer) return x;
  const Term elements = resized(operand(step, 1), DType::I64, true);
  if (origins_[op.operands[0]].is_relative) return x + elements;
  return x + elements.apply(OpKind::Mul, int64_t{ir::size_bytes(type(op.operands[0]).dtype)});
}

/// A number is left as it is.
Term Importer::address(Id pointer, const Term& value) {
  const Origin& origin = origins_[pointer];
  if (type(pointer).is_number() || !origin.is_relative) return value;
  return value.apply(OpKind::Mul, int64_t{ir::size_bytes(type(pointer).dtype)}) +
         value.with(caller_.address(origin.parameters[0]));
}

/// Makes `place` an index into the tensor that it gives. After a failed assertion, nothing is
/// accessed any more.
ir::Tensor* Importer::locate(Place& place, DType dtype) {
  const Origin& origin = origins_[place.pointer];
  if (may_have_failed_) {
    const Term failure{&builder_, builder_.load(caller_.failure(), {}, {})};
    place.mask = both(place.mask, failure.apply(OpKind::Eq, 0));
  }
  if (origin.is_relative) return caller_.memory(origin.parameters[0], dtype);
  const auto bytes = static_cast<unsigned>(ir::size_bytes(dtype));
  place.offset = place.offset.apply(OpKind::Shr, int64_t{std::countr_zero(bytes)});
  return caller_.address_space(dtype);
}

Term Importer::load(Place place, DType dtype, const Axes& axes) {
  ir::Tensor* tensor = locate(place, dtype);
  ir::Value* loaded = builder_.load(tensor, {{place.offset.value}}, axes, place.mask.value);
  for (const int parameter : origins_[place.pointer].parameters)
    loaded = caller_.read(parameter, builder_, loaded);
  return {&builder_, loaded};
}

/// An atomic that changes nothing: it is never merged or hoisted, and no cache answers it. What a
/// loop has waited for is seen after it.
Term Importer::load_afresh(Place place, DType dtype, const Axes& axes) {
  const Term none = spread(constant(ir::bits_type(dtype), 0), axes);
  return update(place, {none}, "or", is_in_while_ ? "acquire" : "relaxed").bits_as(dtype);
}

/// A store, if `update` is empty.
Term Importer::update(Place place, Terms values, std::string update, const std::string& order) {
  const DType dtype = values[0].dtype();
  const bool is_unsigned = update.starts_with('u');
  if (is_unsigned || update == "fadd") update.erase(0, 1);
  if (update == "exch") update = "xchg";
  const DType stored = is_unsigned ? ir::bits_type(dtype) : dtype;
  ir::Tensor* tensor = locate(place, stored);
  ir::Value*& written = values.back().value;
  for (const int parameter : origins_[place.pointer].parameters) {
    written = caller_.write(parameter, builder_, written, [&] {
      if (!update.empty()) return kernel_.constant(dtype, int64_t{0});
      return builder_.load(tensor, {{place.offset.value}}, written->type.axes, place.mask.value);
    });
  }
  if (update.empty()) {
    builder_.store(tensor, {{place.offset.value}}, values[0].value, place.mask.value);
    return values[0];
  }
  Parts operands;
  for (const Term& value : values) operands.push_back(value.to(stored).value);
  return values[0]
      .with(builder_.atomic(tensor, {{place.offset.value}}, operands, update, order,
                            place.mask.value))
      .to(dtype);
}

Term Importer::access(const Step& step) {
  const Op& op = step.op;
  const size_t count = op.operands.size();
  Place place{op.operands[0], operand(step, 0), valid_lanes(step, 0)};
  if (op.form() == Form::CompareAndSwap)
    return update(place, {operand(step, 1), operand(step, 2)}, "cas", op.words[0]);
  if (const size_t mask = op.form() == Form::Load ? 1 : 2; mask < count)
    place.mask = both(place.mask, operand(step, mask));
  if (op.form() == Form::Store) return update(place, {operand(step, 1)}, "", "");
  if (op.form() == Form::Atomic) return update(place, {operand(step, 1)}, op.words[0], op.words[1]);
  const DType dtype = type(op.results[0]).dtype;
  const Axes axes = step.result_axes();
  const bool is_fresh =
      is_volatile(op, axes.empty()) && may_be_message(function_, origins_, op.operands[0]);
  const Term loaded = is_fresh ? load_afresh(place, dtype, axes) : load(place, dtype, axes);
  if (count < 3 || is_zero(operand(step, 2).value)) return loaded;
  return place.mask.select(loaded, operand(step, 2));
}

Importer::Parts Importer::make_descriptor(const Step& step) {
  const bool pads_with_nan =
      step.op.attribute("padding") == "2" || step.op.attribute("padding") == "nan";
  Parts made{operand(step, 0).value, constant(DType::Bool, int64_t{pads_with_nan}).value};
  for (size_t i = 1; i < step.op.operands.size(); ++i)
    made.push_back(operand(step, i).to(DType::I64).value);
  return made;
}

/// The lanes outside the descriptor's shape are masked.
Importer::Place Importer::tile_of_descriptor(const Step& step, const Axes& axes) {
  const Id id = step.op.operands[0];
  const Parts descriptor = parts(id, {});
  const Ints& block = type(id).block;
  const int64_t unit = origins_[id].is_relative ? 1 : ir::size_bytes(type(id).dtype);
  Place place{id, {&builder_, descriptor[0]}, constant(DType::Bool, 1)};
  for (size_t dim = 0, real = 0; dim < block.size(); ++dim) {
    Term index = operand(step, 1 + dim).to(DType::I64);
    if (block[dim] > 1) index = index + lanes(axes, real++, DType::I64);
    const Term size = index.with(descriptor[kFirstSize + dim]);
    const Term stride = index.with(descriptor[kFirstSize + block.size() + dim]);
    place.offset = place.offset + index * stride.apply(OpKind::Mul, unit);
    place.mask = both(place.mask, (index.number(0) <= index) & (index < size));
  }
  return place;
}

Term Importer::descriptor_access(const Step& step) {
  const Op& op = step.op;
  const DType element = type(op.operands[0]).dtype;
  if (op.form() == Form::DescriptorStore) {
    const Term tile = operand(step, op.operands.size() - 1);
    std::string kind = op.name() == "tt.descriptor_reduce" ? op.words[0] : "";
    if (element != tile.dtype() && (kind == "max" || kind == "min")) kind.insert(0, "u");
    Place place = tile_of_descriptor(step, tile.value->type.axes);
    place.mask = both(valid_lanes(step, op.operands.size() - 1), place.mask);
    return update(place, {tile}, kind, "relaxed");
  }
  const Place place = tile_of_descriptor(step, step.result_axes());
  const Term loaded = load(place, type(op.results[0]).dtype, step.result_axes());
  if (!ir::is_float(element)) return loaded;
  const Term pads_with_nan = loaded.with(parts(op.operands[0], {})[kPadsWithNan]);
  return (place.mask | ~pads_with_nan).select(loaded, loaded.number(std::nan("")));
}

void Importer::assert_that(const Term& condition, const std::string& message) {
  const Term number = constant(DType::I64, caller_.add_assertion(message, builder_.loc));
  const Term failure{&builder_, builder_.load(caller_.failure(), {}, {})};
  // Only the first failure counts: later ones may follow from it.
  const Term fails = ~condition & failure.apply(OpKind::Eq, 0);
  builder_.atomic(caller_.failure(), {}, {spread(number, fails.value->type.axes).value}, "max",
                  "relaxed", fails.value);
}

void Importer::assert_that(const Step& step) {
  const Term valid = valid_lanes(step, 0);
  const Term holds = operand(step, 0);
  assert_that(valid.value->is_scalar() ? holds : holds | ~valid, step.op.words[0]);
}

void Importer::print(const Step& step) {
  const Op& op = step.op;
  std::string prefix = op.words[0];
  prefix.erase(0, prefix.find_first_not_of(' '));
  prefix.erase(prefix.find_last_not_of(' ') + 1);
  if (op.operands.empty()) builder_.op(OpKind::Print, {}, {{"prefix", prefix}});
  for (size_t i = 0; i < op.operands.size(); ++i) {
    const Term x = address(op.operands[i], operand(step, i));
    const bool is_unsigned = ir::is_int(x.dtype()) && op.numbers[i] == 0;
    const DType dtype = is_unsigned ? ir::bits_type(x.dtype()) : compute_type(x.dtype());
    builder_.op(OpKind::Print, {x.to(dtype).value}, {{"prefix", prefix}});
  }
}

}  // namespace deuteron::triton
