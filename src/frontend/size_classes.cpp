#include "frontend/size_classes.h"

#include <algorithm>

namespace deuteron::frontend {
namespace {

constexpr int64_t kLongestSmallSlice = 2048;
constexpr int64_t kLeastLargeTensor = int64_t{1} << 21;

// Typical sizes within the classes.
constexpr int64_t kSmallSide = 512;
constexpr int64_t kLargeSide = 4096;
constexpr int64_t kBatch = 16;

}  // namespace

std::vector<DimensionFacts> facts_of(const Object& tensor, const Assumptions& assumed) {
  const ir::Ints& sizes = tensor.sizes;
  const bool is_empty = std::count(sizes.begin(), sizes.end(), 0) > 0;
  const auto rank = std::count_if(sizes.begin(), sizes.end(), [](int64_t n) { return n != 1; });
  const bool is_aligned = assumed.is_aligned && (rank > 1 || !assumed.has_matrices);
  const int64_t vector = kVectorBytes / ir::size_bytes(tensor.dtype);
  const int64_t side = assumed.is_large || assumed.has_slices ? kLargeSide : kSmallSide;
  std::vector<DimensionFacts> all(sizes.size());
  auto remaining = rank;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] == 1) continue;
    DimensionFacts& facts = all[i];
    const bool is_side = (remaining-- <= 2 && rank <= 3) ||
                         sizes[i] == *std::max_element(sizes.begin(), sizes.end());
    facts.size_hint = !assumed.has_matrices ? side * side
                      : is_side             ? side
                                            : std::clamp(sizes[i], kBatch, side);
    facts.has_stride = !is_empty;
    if (is_aligned && !is_empty) {
      (tensor.strides[i] == 1 ? facts.size_multiple : facts.stride_multiple) = vector;
    }
  }
  return all;
}

Expr divides(int64_t factor, const Expr& number) {
  return equal(apply(OpKind::Mod, {number, integer(factor)}), integer(0));
}

bool is_matrix(const HostTensor& tensor) {
  const auto counts = [](const Expr& size) { return as_int(size) != 1; };
  return std::count_if(tensor.sizes.begin(), tensor.sizes.end(), counts) > 1;
}

Expr is_aligned(const HostTensor& tensor, const Expr& address, bool call_has_matrices) {
  if (tensor.rank() == 0 || as_int(product(tensor.sizes)) == 0) return boolean(true);
  Expr aligned = divides(kVectorBytes, address);
  if (call_has_matrices && !is_matrix(tensor)) return aligned;
  for (int i = 0; i < tensor.rank(); ++i) {
    if (as_int(tensor.sizes[i]) == 1) continue;
    const Expr& count = as_int(tensor.strides[i]) == 1 ? tensor.sizes[i] : tensor.strides[i];
    aligned = both(aligned, divides(kVectorBytes / ir::size_bytes(tensor.dtype), count));
  }
  return aligned;
}

Expr is_large(const std::vector<HostTensor>& tensors, const std::vector<Expr>& slice_lengths) {
  Expr most = integer(0);
  for (const Expr& length : slice_lengths) most = larger(most, length);
  if (!slice_lengths.empty()) return less(integer(kLongestSmallSlice), most);
  for (const HostTensor& tensor : tensors) most = larger(most, product(tensor.sizes));
  return at_most(integer(kLeastLargeTensor), most);
}

int64_t slice_hint(const Assumptions& assumed) {
  return assumed.is_large ? 4 * kLongestSmallSlice : kLongestSmallSlice / 2;
}

}  // namespace deuteron::frontend
