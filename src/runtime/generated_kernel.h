// One face over the back ends: what each makes of a kernel, and how that is loaded.
#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "cpu/program.h"
#include "runtime/backend.h"
#include "runtime/executable.h"
#include "schedule/config.h"

namespace deuteron {

using NativeProgram = std::variant<cpu::Program, cuda::Program>;

/// Equal for programs that are compiled and launched alike.
std::string identity_of(const NativeProgram& program);

class GeneratedKernel {
 public:
  virtual ~GeneratedKernel() = default;

  /// As `Config::block_sizes`, with 0 for the axes that this kernel does not have.
  virtual const std::vector<int64_t>& block_sizes() const = 0;

  /// The whole text that the native compiler gets. For the interpreter, it is the IR.
  virtual std::string source() const = 0;

  /// Runs the native compiler, unless the disk cache has its output. Gives null when the code is
  /// for a GPU that this machine lacks.
  virtual std::unique_ptr<Executable> load() const = 0;

  /// The interpreter has none.
  virtual NativeProgram program() const = 0;
};

/// Schedules, lowers and emits a kernel that has been through `optimize`. The schedule leaves
/// `reserved_sms` of a GPU's multiprocessors to other work.
std::unique_ptr<GeneratedKernel> generate_kernel(const ir::Kernel& kernel, const Backend& backend,
                                                 const Config& config, int reserved_sms);

}  // namespace deuteron
