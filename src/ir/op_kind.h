// Every op of the tile IR, with its meaning.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace deuteron::ir {

enum class OpKind {
  // Pointwise. An operand is a scalar or has the result's axes. Operands share one dtype, which is
  // the result's too, unless noted. Integers wrap.
  Cast,     // Any dtype to any. Floats round to nearest even; see `convert` for the rest.
  Bitcast,  // The same bits as another dtype of the same size; not from or to bool.
  Neg,
  Abs,
  Not,  // Logical on bool, bitwise on integers; And, Or and Xor likewise.
  Exp,
  Exp2,
  Expm1,
  Log,
  Log2,
  Log1p,
  Sqrt,
  Rsqrt,
  Tanh,
  Erf,
  Sin,
  Cos,
  Tan,
  Asin,
  Acos,
  Atan,
  Sinh,
  Cosh,
  Asinh,
  Acosh,
  Atanh,
  Erfc,
  Lgamma,
  Floor,
  Ceil,
  Round,  // Ties to even.
  Trunc,
  Add,
  Sub,
  Mul,
  Div,       // Floats only.
  FloorDiv,  // Python's // and %, on integers and floats. An integer divisor of 0 gives 0.
  Mod,
  Pow,  // From Pow to Fmin, they take floats only.
  Atan2,
  Fmod,  // C's: the result has the sign of the dividend.
  Fmax,  // Fmax and Fmin give NaN only for two of them.
  Fmin,
  Max,  // Max and Min propagate NaN.
  Min,
  // (value, like): `value`, with the gradient of `like`, on any dtype. `optimize` removes it.
  StraightThrough,
  And,
  Or,
  Xor,
  Shl,  // A count outside [0, bits) shifts everything out.
  Shr,
  Eq,  // Comparisons give bool.
  Ne,
  Lt,
  Le,
  Select,  // (bool condition, if true, if false)
  Fma,     // a * b + c on floats, rounded once or twice.

  BlockSize,  // () {axis} -> the axis's block size, an integer scalar.
  Iota,       // () -> an integer tile of one axis: 0, 1, 2, ...
  Broadcast,  // (x) {dims}: x's dimension i becomes dims[i]. Transposes and splats too.
  Reshape,    // (x): the same elements in row-major order, masked lanes included.
  Load,       // See `Access`.
  Store,
  Atomic,
  Extract,  // See `Extract`.
  Scan,     // See `Combination`.
  Fold,
  // (keys) {dim, descending} -> (keys, i32 lanes that they came from): a stable sort of the valid
  // lanes of one dimension. NaN is the largest key. Keys are no narrow floats.
  Sort,
  // (values...) {prefix}: a line for each valid lane, with the prefix and the values. Those that
  // are
  // tiles share their axes. None is a narrow float.
  Print,
  Reduce,     // (x) {dim, combiner}: combines the valid lanes of one dimension.
  LogSumExp,  // See `LogSumExp`.
  // (a, b, acc) {precision}: acc + a [batch, m, k] . b [batch, k, n] over the valid lanes of
  // k; the result's masked lanes are unspecified. The batch is optional. a and b share a dtype. acc
  // has the result's type: f32, f64 for f64, i32 for integers. Under the precision "fast", the
  // tensor cores may keep a sum of 8-bit floats in their own shorter format.
  Dot,
  // (tiles...) {text, constraints, pack, pure} -> tiles...: PTX with LLVM's constraints and `$n`
  // operands, on `pack` elements at a time, narrow ones packed into 32-bit registers. All operands
  // and results have the same axes. Masked lanes are computed too. Only a GPU can run it.
  Assembly,

  // (scalar bool): stands directly in an endless loop, before any op with an effect, and leaves it
  // if the operand holds. The loop's results are then its carried values.
  Break,
  Parallel,  // The root of a kernel: unordered iterations over one or more `Range`s.
  For,       // See `Loop`.
  If,        // (scalar bool) with two regions, whose yields are its results.

  // The ops below exist only inside the CUDA back end; cuda/ops.h defines them.
  ToShared,
  FromShared,
  ReduceSlots,
  ReduceThreads,
  Exchange,
  IsFirstPart,
  Sync,
  ClusterIndex,
  ClusterCount,
  ClusterRank,
  WarpLane,
  Shuffle,
  Handover,
  Fetch,
  AwaitFetches,
  Fetched,
  Roles,
  RingLead,
  RingFill,
  RingTake,
  RingRelease,
  ClearTail,
  Pack,
  Wgmma,
  WgmmaWait,
  Turn,
  TmaStore,
};

/// The name in the text form: "floor_div".
std::string to_text(OpKind kind);
std::optional<OpKind> parse_op_kind(std::string_view name);

constexpr bool is_pointwise(OpKind kind) { return kind <= OpKind::Fma; }
constexpr bool is_comparison(OpKind kind) { return kind >= OpKind::Eq && kind <= OpKind::Le; }
constexpr bool is_conversion(OpKind kind) { return kind <= OpKind::Bitcast; }
constexpr bool is_access(OpKind kind) { return kind >= OpKind::Load && kind <= OpKind::Atomic; }
constexpr bool is_combination(OpKind kind) { return kind == OpKind::Scan || kind == OpKind::Fold; }
constexpr bool is_lowered(OpKind kind) { return kind > OpKind::If; }

/// Whether the op is the C library's function of the same name, for which back ends have nothing
/// better.
constexpr bool is_library_function(OpKind kind) {
  return (kind >= OpKind::Sin && kind <= OpKind::Lgamma) ||
         (kind >= OpKind::Pow && kind <= OpKind::Fmin);
}

/// The number of operands of a pointwise op.
constexpr int arity(OpKind kind) {
  if (kind < OpKind::Add) return 1;
  return kind < OpKind::Select ? 2 : 3;
}

}  // namespace deuteron::ir
