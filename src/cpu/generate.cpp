#include "cpu/emitter.h"
#include "cpu/lower.h"
#include "cpu/program.h"
#include "cpu/schedule.h"
#include "ir/rewrite.h"
#include "passes/bind_block_sizes.h"
#include "passes/pass_runner.h"
#include "passes/simplify.h"

namespace deuteron::cpu {
namespace {

/// Keeps the sizes of buffers far from overflow.
void check_tile_sizes(const ir::Kernel& kernel) {
  constexpr double kMostLanes = 0x1p40;
  ir::walk(kernel.root, [](const ir::Op* op) {
    for (const ir::Value* result : op->results) {
      double lanes = 1;
      for (const ir::Axis* axis : result->type.axes) lanes *= static_cast<double>(axis->block);
      if (lanes <= kMostLanes) continue;
      throw Error(Code::Config, op->loc, fmt("this tile has {} elements", lanes))
          .help("use smaller block sizes, or loop over the long dimension with dl.tile");
    }
  });
}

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
  check_tile_sizes(lowered);
  run("expand_ops", expand_ops);
  run("spell_out_visible_masks", spell_out_visible_masks);
  run("simplify", simplify);

  Program program = emit(lowered, target, chosen);
  program.flags = flags_for(target.isa);
  program.block_sizes = chosen.block_sizes;
  return program;
}

}  // namespace deuteron::cpu
