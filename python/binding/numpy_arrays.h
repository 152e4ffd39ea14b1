// What the binding uses of NumPy, all through Python, so that it depends on no version of it.
#pragma once

#include <optional>

#include "objects.h"

namespace deuteron::python::numpy {

/// Of a scalar type, such as `np.float32`, or of an `np.dtype`. Nothing for any other object.
std::optional<ir::DType> to_dtype(nb::handle object);
nb::object from_dtype(ir::DType dtype);

/// These are as `PyTorch`'s, on the CPU.
nb::object empty(ir::DType dtype, const ir::Ints& sizes, const ir::Ints& strides);
nb::object view(nb::handle base, ir::DType dtype, const ir::Ints& sizes, const ir::Ints& strides,
                int64_t offset);

}  // namespace deuteron::python::numpy
