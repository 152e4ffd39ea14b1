// The waits for `wgmma`, and their places among many dots.
#pragma once

#include <cstdint>
#include <vector>

#include "ir/builder.h"
#include "schedule/cuda_schedule.h"

namespace deuteron::cuda {

/// Waits until at most `pending` dots still run, and gives `dots` as finished values.
std::vector<ir::Value*> wait_for(ir::Builder& builder, int64_t pending,
                                 const std::vector<ir::Value*>& dots);

/// Orders a region that `is_long_chain` so that the tensor cores have work while the threads do
/// theirs, and places its waits and releases. As far as registers allow, a dot starts as soon as it
/// can, and is waited for when nothing else can run:
///
///   start s; start t; wait s; p = f(s); start x += dot(p, .); wait t; d = g(p, t); to_shared d
///   sync; start y = dot(d.T, .); start z += dot(d, .); wait y; store y; wait z
///
/// Gives false, and changes nothing, for any other region, if dots or takes stand deeper in it, or
/// if it has no branch and no order fits the registers.
bool order_chain(ir::Kernel& kernel, ir::Region& region, const CudaSchedule& schedule);

}  // namespace deuteron::cuda
