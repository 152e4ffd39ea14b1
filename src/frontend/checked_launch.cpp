#include "frontend/checked_launch.h"

#include "frontend/evaluator.h"
#include "frontend/transfers.h"

namespace deuteron::frontend {

void launch_checked(Context& context, Device& device) {
  if (!device.failed_assertion) return device.launch();
  Host& host = context.host;
  const HostTensor& failed = *device.failed_assertion;
  const Override<Device*> on_host(context.device, nullptr);
  host.emit(plan::Allocate{failed.base, failed.dtype});
  transfer(context, failed, integer(0));
  device.launch();
  const Expr number = host.learned_number(DType::I64, "failed");
  host.emit(plan::Read{number.slot, failed.base});
  const char* advice = "the kernel made no access after this, so its results are incomplete";
  for (size_t i = 0; i < device.assertions.size(); ++i) {
    const Override place(host.loc, device.assertions[i].loc);
    host.emit(plan::Check{negation(equal(number, integer(static_cast<int64_t>(i) + 1))),
                          Code::Assertion,
                          {device.assertions[i].message},
                          advice});
  }
}

}  // namespace deuteron::frontend
