// Runs passes, and checks what each leaves behind.
#pragma once

#include <string_view>
#include <type_traits>
#include <utility>

#include "ir/ir.h"

namespace deuteron {

///   PassRunner run{kernel};
///   run("simplify", simplify);
///   run("assign_layouts", assign_layouts, schedule);
///
/// A kernel that does not verify after a pass is an internal error that names the pass. With
/// DEUTERON_DUMP=DIR, the IR after each pass goes to DIR/<number>-<kernel>-<pass>.ir.
class PassRunner {
 public:
  explicit PassRunner(ir::Kernel& kernel) : kernel_(&kernel) {}

  /// Gives what `pass(kernel, args...)` gives.
  template <typename Pass, typename... Args>
  auto operator()(std::string_view name, Pass&& pass, Args&&... args) const {
    if constexpr (std::is_void_v<std::invoke_result_t<Pass, ir::Kernel&, Args...>>) {
      pass(*kernel_, std::forward<Args>(args)...);
      check(name);
    } else {
      auto result = pass(*kernel_, std::forward<Args>(args)...);
      check(name);
      return result;
    }
  }

  /// Dumps and verifies the kernel, as the stage `name` left it.
  void check(std::string_view name) const;

 private:
  ir::Kernel* kernel_;
};

}  // namespace deuteron
