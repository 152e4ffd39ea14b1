// Packed and block-scaled number formats, which are decoded with ordinary ops.
#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "frontend/device_builtins.h"
#include "frontend/host_views.h"
#include "frontend/indexing.h"
#include "frontend/reductions.h"

namespace deuteron::frontend {
namespace {

/// The low or the high 4-bit float of each byte, in float32.
Term decode_e2m1(const Term& bytes, int half) {
  // With its exponent and fraction in a float16's lowest exponent bits, it is 2^14 times too small.
  const Term code = bytes.bits_as(DType::U8).to(DType::U16) >> (4 * half);
  return (((code & 7) << 9) | ((code & 8) << 12)).bits_as(DType::F16).to(DType::F32) * 0x1p14;
}

/// 2^(code - 127), or NaN for 255.
Term decode_e8m0(const Term& bytes) {
  const Term code = bytes.bits_as(DType::U8).to(DType::I32);
  const Term normal = (code << 23).bits_as(DType::F32);
  return code.equals(0).select(0x1p-127, code.equals(255).select(double{NAN}, normal));
}

bool is_byte(DType dtype) { return dtype == DType::U8 || dtype == DType::I8; }

Value unpack_pair(Call& call) {
  const Term packed{&call.context, call.context.tensor(call.bind("value")[0])};
  if (packed.dtype() != DType::F4x2 && !is_byte(packed.dtype())) {
    call.context.wrong_type("the value", "a tensor of float4_e2m1fn_x2 or uint8", packed.value);
  }
  return make_sequence({decode_e2m1(packed, 0).value, decode_e2m1(packed, 1).value});
}

/// Each of the `size` elements of the groups that a call names, in a flat view of its storage.
Terms load_groups(Call& call, int size, bool (*suits)(DType), std::string_view wanted) {
  Context& context = call.context;
  const Values a = call.bind("storage group_offsets extra_mask?");
  const auto* storage = a[0].as<HostTensor>();
  if (storage == nullptr || !suits(storage->dtype)) {
    context.wrong_type("the storage", fmt("a host tensor of {}", wanted), a[0]);
  }
  require_layout(context.host, is_contiguous(context.host, *storage),
                 fmt("{} needs contiguous storage", call.title()),
                 "call .contiguous() on it in host code");
  HostTensor flat = *storage;
  flat.sizes = {product(storage->sizes)};
  flat.strides = {integer(1)};
  const Term groups = input_of(call, a[1]);
  if (!ir::is_int(groups.dtype())) context.wrong_type("group_offsets", "integers", a[1]);
  const Term first = groups.to(context.device->kernel.index_dtype) * size;
  Terms elements;
  for (int i = 0; i < size; ++i) {
    elements.push_back(first.lift(load(context, flat, (first + i).value, a[2])));
  }
  return elements;
}

Value load_e2m1_groups(Call& call) {
  const auto suits = [](DType dtype) { return dtype == DType::F4x2 || dtype == DType::U8; };
  Values lanes;
  for (const Term& bytes : load_groups(call, 8, suits, "float4_e2m1fn_x2 or uint8")) {
    for (const int half : {0, 1}) lanes.push_back(decode_e2m1(bytes, half).to(DType::F16).value);
  }
  return make_sequence(lanes);
}

Value load_bfloat16_groups(Call& call) {
  const auto suits = [](DType dtype) { return dtype == DType::BF16; };
  Values lanes;
  for (const Term& x : load_groups(call, 16, suits, "bfloat16")) {
    lanes.push_back(x.to(DType::F16).value);
  }
  return make_sequence(lanes);
}

/// A matrix of `dl.dot_scaled`, with the summed dimension last.
class ScaledMatrix {
 public:
  ScaledMatrix(Context& context, const Tensor& data, const Value& scale, const Value& format)
      : context_(context), data_{&context, data}, format_(dtype_for(format)) {
    const bool holds_bits =
        ir::is_int(data.dtype()) && ir::size_bytes(data.dtype()) == ir::size_bytes(format_);
    if (data.dtype() != format_ && !holds_bits) {
      context.wrong_type(fmt("a matrix in the format '{}'", format.get<std::string>()),
                         fmt("a tensor of {} or of its bits", torch_name(format_)), data);
    }
    if (!scale.is<None>()) scale_ = context.tensor(scale);
  }

  bool is_packed() const { return format_ == DType::F4x2; }
  ir::Axis* depth() const { return data_.tensor().shape[1]; }

  /// The scaled numbers; of a packed matrix, those at even or at odd places. They are exact.
  Tensor decode(int half) const {
    const Term numbers =
        is_packed() ? decode_e2m1(data_, half) : data_.bits_as(format_).to(DType::F32);
    const bool fits_bfloat16 =
        format_ != DType::F16 && (format_ != DType::BF16 || !scale_ || is_byte(scale_->dtype()));
    return (scale_ ? numbers * factors() : numbers)
        .to(fits_bfloat16 ? DType::BF16 : DType::F32)
        .tensor();
  }

 private:
  DType dtype_for(const Value& format) const {
    constexpr auto kFormats =
        std::to_array<std::pair<std::string_view, DType>>({{"e2m1", DType::F4x2},
                                                           {"e4m3", DType::E4M3},
                                                           {"e5m2", DType::E5M2},
                                                           {"bf16", DType::BF16},
                                                           {"fp16", DType::F16}});
    const std::string& name = text_of(context_, format, "a format");
    for (const auto& [known, dtype] : kFormats) {
      if (known == name) return dtype;
    }
    throw context_.error(Code::Argument, fmt("'{}' is no format of dl.dot_scaled", name))
        .help("the formats are e2m1, e4m3, e5m2, bf16 and fp16");
  }

  /// The scale of each element.
  Tensor factors() const {
    Device& device = *context_.device;
    const Term scale = data_.lift(*scale_);
    if (scale_->rank() != 2 || (!is_byte(scale.dtype()) && scale.dtype() != DType::E4M3)) {
      context_.wrong_type("a scale", "a matrix of uint8 (e8m0) or float8_e4m3fn", scale.value);
    }
    const Term factor = is_byte(scale.dtype()) ? decode_e8m0(scale) : scale.to(DType::F32);
    const Term lanes = data_.lift(lanes_along(device, {nullptr, depth()}, 1));
    return gather(device, factor.tensor(), 1, lanes.floor_div(group_lanes()).tensor());
  }

  /// How many lanes share a scale.
  int64_t group_lanes() const {
    const int64_t group = (is_byte(scale_->dtype()) ? 32 : 16) / (is_packed() ? 2 : 1);
    const int64_t lanes = context_.static_int(context_.size_of(depth()), "the inner size");
    const int64_t scales =
        context_.static_int(context_.size_of(scale_->shape[1]), "a scale's size");
    const int64_t wanted = (lanes + group - 1) / group;
    if (scales == wanted) return group;
    throw context_
        .error(Code::DotShape,
               fmt("a row of {} elements takes {} scales, not {}", lanes, wanted, scales))
        .help("the scales of an [M, K] and a [K, N] matrix are [M, K // 32] and [N, K // 32]");
  }

  Context& context_;
  Term data_;
  DType format_;
  std::optional<Tensor> scale_;
};

/// The numbers of `own` that meet the low or the high halves of the bytes of a packed matrix.
Tensor half_of(Context& context, const ScaledMatrix& own, const ScaledMatrix& other, int half) {
  const Tensor numbers = own.decode(half);
  if (own.is_packed() || !other.is_packed()) return numbers;
  const int64_t bytes = context.static_int(context.size_of(other.depth()), "the inner size");
  const int64_t size = context.static_int(context.size_of(own.depth()), "the inner size");
  if (size == 2 * bytes) return extract(*context.device, numbers, 1, half, other.depth(), 2);
  throw context
      .error(Code::DotShape,
             fmt("inner dimensions differ: {} numbers meet {} bytes of e2m1", size, bytes))
      .help("each byte of e2m1 holds two numbers along the inner dimension");
}

Value dot_scaled(Call& call) {
  Context& context = call.context;
  const Values a =
      call.bind("mat1 mat1_scale mat1_format mat2 mat2_scale mat2_format acc? out_dtype?");
  for (const Value& matrix : {a[0], a[3]}) {
    if (context.tensor(matrix).rank() != 2) context.wrong_type("an operand", "a matrix", matrix);
  }
  const ScaledMatrix left(context, context.tensor(a[0]), a[1], a[2]);
  const ScaledMatrix right(context, permute(context.tensor(a[3]), {1, 0}), a[4], a[5]);
  std::optional<Tensor> total;
  if (!a[6].is<None>()) total = context.tensor(a[6]);
  const DType dtype =
      require_floats(call, total ? total->dtype() : context.dtype(a[7], DType::F32));
  for (int half = 0; half < (left.is_packed() || right.is_packed() ? 2 : 1); ++half) {
    const Tensor rows = half_of(context, left, right, half);
    total = dot(context, rows, permute(half_of(context, right, left, half), {1, 0}), total);
  }
  return context.tensor(*total, dtype);
}

}  // namespace

void add_format_builtins(BuiltinTable& table) {
  table.add("dl.float4_e2m1fn_x2_to_float32", on_device(unpack_pair));
  table.add("dl.load_float4_e2m1fn_x16_to_float16", on_device(load_e2m1_groups));
  table.add("dl.load_bfloat16_x16_to_float16", on_device(load_bfloat16_groups));
  table.add("dl.dot_scaled", on_device(dot_scaled));
  add_math_formulas(table);
}

}  // namespace deuteron::frontend
