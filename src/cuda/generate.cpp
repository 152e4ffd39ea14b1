#include <algorithm>
#include <iterator>
#include <optional>
#include <variant>

#include "cuda/lowering.h"
#include "cuda/program.h"
#include "passes/bind_block_sizes.h"
#include "passes/expand_fp8_casts.h"
#include "passes/orient_dots.h"
#include "passes/pass_runner.h"
#include "passes/tile_slice.h"
#include "passes/version_loops.h"
#include "passes/version_slice.h"
#include "schedule/configured_blocks.h"
#include "schedule/cuda_variations.h"
#include "schedule/shared_loops.h"
#include "schedule/unit_batches.h"

namespace deuteron::cuda {
namespace {

// Half of what a launch may have. On an H100 the driver then sets aside most of the memory.
constexpr int64_t kMostLocalBytes = 256 << 10;
constexpr double kUnlikely = 2.5;

ir::Kernel with_dots_oriented(const ir::Kernel& kernel, const Config& config) {
  ir::Kernel oriented = kernel.clone();
  const PassRunner run{oriented};
  run("drop_unit_batches", drop_unit_batches, config);
  run("orient_dots", orient_dots);
  return oriented;
}

std::variant<Program, Unfit> lower(ir::Kernel kernel, const Target& target,
                                   const CudaSchedule& schedule) try {
  const PassRunner run{kernel};
  for (const int slice : schedule.tiled_slices) run("tile_slice", tile_slice, kernel.axes[slice]);
  if (schedule.versioned_slice >= 0) {
    run("version_slice", version_slice, kernel.axes[schedule.versioned_slice], schedule.capacities);
  }
  for (size_t i = 0; i < schedule.blocks.size(); ++i) kernel.axes[i]->block = schedule.blocks[i];
  const std::vector<int64_t> block_sizes = block_sizes_of(kernel);
  run("bind_block_sizes", bind_block_sizes);
  if (schedule.single_trip) run("version_loops", version_loops);
  run("split_loop", split_loop, schedule);
  run("lower_math", lower_math, schedule);
  if (target.capability < 89) run("expand_fp8_casts", expand_fp8_casts);

  Lowering lowering{target, schedule, Mapping(kernel, schedule)};
  lowering.program.block_sizes = block_sizes;
  lowering.program.schedule = schedule;
  if (schedule.flattened) lowering.flat_loops = independent_loops(kernel);
  run("expand_scans", expand_scans, lowering);
  run("use_tensor_cores", use_tensor_cores, lowering);
  run("apply_masks", apply_masks, lowering);
  run("guard_selects", guard_selects, lowering);
  run("assign_layouts", assign_layouts, lowering);
  run("split_reductions", split_reductions);
  run("sink_reductions", sink_reductions);
  run("copy_ahead", copy_ahead, lowering);
  run("insert_barriers", insert_barriers, lowering);
  run("find_streams", find_streams, lowering);
  run("load_early", load_early, lowering);
  run("prefetch_loads", prefetch_loads, lowering);
  run("share_slots", share_slots, lowering);
  run("pair_blocks", pair_blocks, lowering);
  run("iterate_work", iterate_work, lowering);
  run("assign_roles", assign_roles, lowering);
  run("fill_ahead", fill_ahead, lowering);
  run("overlap_dots", overlap_dots, lowering);
  run("hoist_fills", hoist_fills, lowering);
  run("allocate_shared_memory", allocate_shared_memory, lowering);
  emit(kernel, lowering);
  return std::move(lowering.program);
} catch (const Unfit& unfit) {
  return unfit;
}

}  // namespace

Program generate(const ir::Kernel& kernel, const Target& target, const Config& config) {
  if (target.capability < 80) {
    throw Error(Code::Device, kernel.loc, fmt("{} is too old a GPU", target.arch()))
        .help("use a GPU from sm_80 on, or pass CPU tensors");
  }
  const ir::Kernel oriented = with_dots_oriented(kernel, config);
  std::optional<Unfit> first;
  // Local memory is slow, and the driver sets it aside for every thread.
  std::optional<Program> least;
  for (const CudaSchedule& schedule : rank_cuda_schedules(oriented, target, config)) {
    auto outcome = lower(oriented.clone(), target, schedule);
    auto* program = std::get_if<Program>(&outcome);
    if (program == nullptr) {
      // Why a cluster does not fit would not help the user.
      if (!first && schedule.cluster == 1) first = std::get<Unfit>(outcome);
    } else if (program->local_bytes == 0) {
      return std::move(*program);
    } else if (!least || program->local_bytes < least->local_bytes) {
      least = std::move(*program);
    }
  }
  if (least && least->local_bytes <= kMostLocalBytes) return std::move(*least);
  if (least)
    first = Unfit{fmt("each thread would need {} bytes of local memory", least->local_bytes)};
  if (!first) internal_error("a kernel has no CUDA schedule");
  throw Error(Code::Config, first->loc.source ? first->loc : kernel.loc,
              fmt("this kernel does not fit {}: {}", target.arch(), first->reason))
      .help("use smaller block sizes, or loop over long dimensions with dl.tile");
}

std::vector<Config> likely_configs(const ir::Kernel& kernel, const Target& target,
                                   const Config& config) {
  const ir::Kernel oriented = with_dots_oriented(kernel, config);
  const std::vector<CudaSchedule> ranked = rank_cuda_schedules(oriented, target, config);
  std::vector<Config> configs;
  for (const CudaSchedule& schedule : ranked) {
    if (schedule.estimate_us <= kUnlikely * ranked[0].estimate_us)
      configs.push_back(config_for(oriented, schedule));
  }
  std::ranges::move(unranked_kinds(oriented, target, config), std::back_inserter(configs));
  return configs;
}

}  // namespace deuteron::cuda
