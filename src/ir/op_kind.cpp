#include "ir/op_kind.h"

#include <array>

namespace deuteron::ir {
namespace {

constexpr std::array kNames{"cast",
                            "bitcast",
                            "neg",
                            "abs",
                            "not",
                            "exp",
                            "exp2",
                            "expm1",
                            "log",
                            "log2",
                            "log1p",
                            "sqrt",
                            "rsqrt",
                            "tanh",
                            "erf",
                            "sin",
                            "cos",
                            "tan",
                            "asin",
                            "acos",
                            "atan",
                            "sinh",
                            "cosh",
                            "asinh",
                            "acosh",
                            "atanh",
                            "erfc",
                            "lgamma",
                            "floor",
                            "ceil",
                            "round",
                            "trunc",
                            "add",
                            "sub",
                            "mul",
                            "div",
                            "floor_div",
                            "mod",
                            "pow",
                            "atan2",
                            "fmod",
                            "max",
                            "min",
                            "and",
                            "or",
                            "xor",
                            "shl",
                            "shr",
                            "eq",
                            "ne",
                            "lt",
                            "le",
                            "select",
                            "fma",
                            "block_size",
                            "iota",
                            "broadcast",
                            "reshape",
                            "load",
                            "store",
                            "atomic",
                            "extract",
                            "scan",
                            "fold",
                            "sort",
                            "print",
                            "reduce",
                            "log_sum_exp",
                            "dot",
                            "assembly",
                            "break",
                            "parallel",
                            "for",
                            "if",
                            "to_shared",
                            "from_shared",
                            "reduce_slots",
                            "reduce_threads",
                            "exchange",
                            "is_first_part",
                            "sync",
                            "cluster_index",
                            "cluster_count",
                            "roles",
                            "ring_fill",
                            "ring_take",
                            "ring_release",
                            "clear_tail",
                            "wgmma",
                            "wgmma_wait",
                            "turn",
                            "tma_store"};
static_assert(kNames.size() == static_cast<size_t>(OpKind::TmaStore) + 1);

}  // namespace

std::string to_text(OpKind kind) { return kNames.at(static_cast<size_t>(kind)); }

std::optional<OpKind> parse_op_kind(std::string_view name) {
  for (size_t i = 0; i < kNames.size(); ++i) {
    if (kNames[i] == name) return static_cast<OpKind>(i);
  }
  return std::nullopt;
}

}  // namespace deuteron::ir
