#include "passes/optimize.h"

#include "passes/pass_runner.h"
#include "passes/simplify.h"

namespace deuteron {

void optimize(ir::Kernel& kernel) {
  const PassRunner run{kernel};
  run.check("frontend");
  run("simplify", simplify);
}

}  // namespace deuteron
