// Calls with run-time sizes fall into four classes, and each class shares its compiled kernels.
//
// A call is *aligned* if all its tensors start at multiples of 16 bytes, and its matrices (or its
// vectors, if it has no matrix) have rows and strides that are such multiples too, as do the
// matrices that it allocates. That allows vector accesses and TMA. Whether it is *large* decides
// only what sizes the cost model plans for, so that the first call of a class does not decide the
// speed of the others.
#pragma once

#include <vector>

#include "frontend/value.h"

namespace deuteron::frontend {

inline constexpr int kVectorBytes = 16;

/// What the class of a call says about a dimension of one of its tensors.
struct DimensionFacts {
  bool has_stride = false;  // Not if the size is 1, or the tensor is empty.
  int64_t size_multiple = 1;
  int64_t stride_multiple = 1;
  int64_t size_hint = 0;
};

std::vector<DimensionFacts> facts_of(const Object& tensor, const Assumptions& assumed);

Expr divides(int64_t factor, const Expr& number);

/// Whether more than one size is not 1.
bool is_matrix(const HostTensor& tensor);

Expr is_aligned(const HostTensor& tensor, const Expr& address, bool call_has_matrices);
Expr is_large(const std::vector<HostTensor>& tensors, const std::vector<Expr>& slice_lengths);

/// The length that the cost model takes a run-time slice to have.
int64_t slice_hint(const Assumptions& assumed);

}  // namespace deuteron::frontend
