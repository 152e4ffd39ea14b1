#include <algorithm>

#include "cpu/emitter.h"
#include "cpu/lower.h"
#include "cpu/program.h"
#include "cpu/schedule.h"
#include "ir/rewrite.h"
#include "passes/bind_block_sizes.h"
#include "passes/expand_fp8_casts.h"
#include "passes/pass_runner.h"
#include "passes/simplify.h"

namespace deuteron::cpu {
namespace {

constexpr double kMostLanes = 0x1p40;  // Keeps the sizes of buffers far from overflow.
constexpr int64_t kMostScratchBytes = int64_t{1} << 31;

struct LargestTile {
  Loc loc;
  double lanes = 0;

  explicit LargestTile(const ir::Kernel& kernel) {
    ir::walk(kernel.root, [&](const ir::Op* op) {
      for (const ir::Value* result : op->results) {
        double count = 1;
        for (const ir::Axis* axis : result->type.axes) count *= static_cast<double>(axis->block);
        if (count > lanes) loc = op->loc;
        lanes = std::max(lanes, count);
      }
    });
  }

  Error refusal() const {
    return Error(Code::Config, loc,
                 fmt("this tile is too large: it has {} elements, and a thread's tiles may take {} "
                     "GiB",
                     lanes, kMostScratchBytes >> 30))
        .help("use smaller block sizes, or loop over the long dimension with dl.tile");
  }
};

std::vector<std::string> flags_for(Isa isa) {
  // Without contraction, `x * scale - max(x * scale)` is exactly 0 at the maximum. The prelude asks
  // for each fused multiplication by name.
  std::vector<std::string> flags{"-O2",
                                 "-fwrapv",
                                 "-fno-strict-aliasing",
                                 "-ffp-contract=off",
                                 "-fno-math-errno",
                                 "-fno-exceptions",
                                 "-w"};
  if (isa >= Isa::Avx2) flags.insert(flags.end(), {"-mavx2", "-mfma", "-mf16c"});
  if (isa >= Isa::Avx512) {
    flags.insert(flags.end(), {"-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"});
  }
  return flags;
}

}  // namespace

Program generate(const ir::Kernel& kernel, const Target& target, const Config& config) {
  ir::Kernel lowered = kernel.clone();
  const Schedule chosen = schedule(lowered, target, config);
  const PassRunner run{lowered};
  run("bind_block_sizes", bind_block_sizes);
  const LargestTile largest(lowered);
  if (largest.lanes > kMostLanes) throw largest.refusal();
  run("expand_ops", expand_ops);
  run("expand_fp8_casts", expand_fp8_casts);
  const auto whole_axes = run("spell_out_visible_masks", spell_out_visible_masks);
  run("simplify", simplify);

  Program program = emit(lowered, target, chosen, whole_axes);
  if (program.scratch_bytes > kMostScratchBytes) throw largest.refusal();
  program.flags = flags_for(target.isa);
  program.block_sizes = chosen.block_sizes;
  program.estimate_us = chosen.estimate_us;
  return program;
}

}  // namespace deuteron::cpu
