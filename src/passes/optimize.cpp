#include "passes/optimize.h"

#include "passes/find_log_sum_exp.h"
#include "passes/masked_lanes.h"
#include "passes/narrow_loops.h"
#include "passes/pass_runner.h"
#include "passes/remove_straight_through.h"
#include "passes/simplify.h"

namespace deuteron {

void optimize(ir::Kernel& kernel) {
  const PassRunner run{kernel};
  run.check("frontend");
  run("remove_straight_through", remove_straight_through);
  run("zero_skipped_lanes", zero_skipped_lanes);
  run("simplify", simplify);
  run("find_log_sum_exp", find_log_sum_exp);
  run("simplify", simplify);
  run("narrow_loops", narrow_loops);
  run("simplify", simplify);
}

}  // namespace deuteron
