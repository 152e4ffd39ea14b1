// Element types.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace deuteron::ir {

enum class DType { Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64 };

/// "bool", "i32", "bf16" and so on.
std::string to_text(DType dtype);
std::optional<DType> parse_dtype(std::string_view name);

int size_bytes(DType dtype);

constexpr bool is_float(DType dtype) { return dtype >= DType::F16; }
constexpr bool is_signed_int(DType dtype) { return dtype >= DType::I8 && dtype <= DType::I64; }
constexpr bool is_int(DType dtype) { return dtype >= DType::I8 && dtype <= DType::U64; }

/// Narrow floats are storage types. They are loaded, stored, moved, selected, cast and fed to
/// dots; arithmetic on them is a cast to f32, the operation, and a cast back.
constexpr bool is_narrow_float(DType dtype) { return dtype == DType::F16 || dtype == DType::BF16; }

/// The nearest value of a float type, ties to even.
double round_to(DType dtype, double value);

/// `value` wrapped into an integer type's range (u64 keeps its bits); 0 or 1 for bool.
int64_t wrap_to(DType dtype, int64_t value);

/// Between a narrow float's bits and its value.
uint16_t narrow_bits(DType dtype, double value);
float narrow_value(DType dtype, uint16_t bits);

}  // namespace deuteron::ir
