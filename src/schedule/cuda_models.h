// The two cost models behind `rank_cuda_schedules`. Each lists schedules with their estimates.
#pragma once

#include <vector>

#include "schedule/cuda_schedule.h"
#include "schedule/workload.h"

namespace deuteron {

/// For kernels without dots, whose speed is set by bytes and by how many are in flight.
std::vector<CudaSchedule> streaming_schedules(const Workload& workload, const cuda::Target& target);

/// For kernels with dots, whose speed is set by the arithmetic units and by L2.
std::vector<CudaSchedule> dot_schedules(const Workload& workload, const cuda::Target& target,
                                        bool wants_producers);

}  // namespace deuteron
