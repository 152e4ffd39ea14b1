// What this machine offers: the queries behind `deuteron doctor`.
#pragma once

#include "objects.h"

namespace deuteron::python {

/// Lets NVRTC be found in the wheels that PyTorch depends on. Only the first call does anything.
void register_nvrtc_folders();

void define_toolchain(nb::module_& module);

}  // namespace deuteron::python
