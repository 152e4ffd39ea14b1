// Element types.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace deuteron::ir {

/// E4M3 and E5M2 are the 8-bit floats. F4x2 is a byte of two 4-bit floats: no number, but bits that
/// are loaded, stored, moved, selected and bit-cast.
enum class DType {
  Bool,
  I8,
  I16,
  I32,
  I64,
  U8,
  U16,
  U32,
  U64,
  F16,
  BF16,
  F32,
  F64,
  E4M3,
  E5M2,
  F4x2
};

/// "bool", "i32", "bf16" and so on.
std::string to_text(DType dtype);
std::optional<DType> parse_dtype(std::string_view name);

int size_bytes(DType dtype);

constexpr bool is_float(DType dtype) { return dtype >= DType::F16 && dtype <= DType::E5M2; }
constexpr bool is_signed_int(DType dtype) { return dtype >= DType::I8 && dtype <= DType::I64; }
constexpr bool is_int(DType dtype) { return dtype >= DType::I8 && dtype <= DType::U64; }

constexpr bool is_half(DType dtype) { return dtype == DType::F16 || dtype == DType::BF16; }
constexpr bool is_fp8(DType dtype) { return dtype == DType::E4M3 || dtype == DType::E5M2; }

/// Narrow floats are storage types. They are loaded, stored, moved, selected, cast and fed to
/// dots; arithmetic on them is a cast to f32, the operation, and a cast back.
constexpr bool is_narrow_float(DType dtype) { return is_half(dtype) || is_fp8(dtype); }

/// The unsigned integer type of the same size.
DType bits_type(DType dtype);

/// The nearest value of a float type, ties to even. The 8-bit floats saturate, as a GPU's
/// conversions do: all that is too large, infinity included, becomes the largest finite value.
double round_to(DType dtype, double value);

/// `value` wrapped into an integer type's range (u64 keeps its bits); 0 or 1 for bool.
int64_t wrap_to(DType dtype, int64_t value);

/// Between a narrow float's bits and its value.
uint16_t narrow_bits(DType dtype, double value);
float narrow_value(DType dtype, uint16_t bits);

}  // namespace deuteron::ir
