// A launch plan as a C++ function over the prelude's `Frame`.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "runtime/specialization.h"
#include "support/code_writer.h"

namespace deuteron::exporter {

/// The kernels of a library. Equal ones get one number.
class KernelTable {
 public:
  int add(NativeProgram program);
  const std::vector<NativeProgram>& programs() const { return programs_; }

  static std::string name_of(int number) { return fmt("deuteron_kernel_{}", number); }

 private:
  std::vector<NativeProgram> programs_;
  std::map<std::string, int> numbers_;
};

/// Writes `std::vector<Tensor> name(Frame& frame)`, which expects the inputs in their slots and
/// gives the tensors of the result. With `keeps_none`, a None in it is a tensor without memory.
void emit_plan(CodeWriter& out, const std::string& name, Specialization& code, KernelTable& kernels,
               bool keeps_none);

}  // namespace deuteron::exporter
