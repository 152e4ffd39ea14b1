// Runs IR text on the CPU and in the interpreter, and compares.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <functional>

#include "cpu/loaded_kernel.h"
#include "interpreter/host_tensors.h"
#include "interpreter/interpreter.h"
#include "ir/parser.h"
#include "schedule/configured_blocks.h"

namespace deuteron::testing {

/// Each instruction set that this machine can run.
inline std::vector<cpu::Target> every_target() {
  std::vector<cpu::Target> targets;
  for (const cpu::Isa isa : {cpu::Isa::Avx512, cpu::Isa::Avx2, cpu::Isa::Portable}) {
    cpu::Target target = cpu::Target::host();
    if (isa > target.isa) continue;
    target.isa = isa;
    targets.push_back(target);
  }
  return targets;
}

/// The same for the same `seed`, and unrelated for others.
inline uint64_t scrambled(uint64_t seed) {
  for (int round = 0; round < 3; ++round) seed = (seed ^ (seed >> 29)) * 0x9E3779B97F4A7C15 + 1;
  return seed >> 16;
}

struct Trial {
  Config config;
  std::vector<ir::Number> scalars;
  double relative = 1e-5;
  double absolute = 1e-4;
  std::vector<cpu::Target> targets{cpu::Target::host()};
  /// Runs after every tensor has been filled: floats in [-2, 2), and integers in [0, 7).
  std::function<void(HostTensors&)> prepare = [](HostTensors&) {};
};

inline HostTensors inputs_for(const ir::Kernel& kernel, const Trial& trial) {
  HostTensors tensors(kernel, trial.scalars);
  uint64_t seed = 0;
  for (const ir::Tensor* tensor : kernel.tensors) {
    tensors.fill(tensor->name, [&](int64_t) {
      const auto number = static_cast<double>(scrambled(++seed) % 7168);
      if (tensor->dtype == ir::DType::Bool) return std::fmod(number, 2);
      return ir::is_float(tensor->dtype) ? number / 1792 - 2 : number / 1024;
    });
  }
  trial.prepare(tensors);
  return tensors;
}

inline bool is_close(const ir::Number& found, const ir::Number& wanted, const Trial& trial) {
  if (found == wanted || std::holds_alternative<int64_t>(wanted)) return found == wanted;
  const double x = std::get<double>(found);
  const double y = std::get<double>(wanted);
  if (!std::isfinite(x) || !std::isfinite(y)) return std::isnan(x) && std::isnan(y);
  return std::fabs(x - y) <= trial.absolute + trial.relative * std::fabs(y);
}

/// The interpreter runs the text as it stands, with the CPU's block sizes and through no pass.
inline void expect_agreement(std::string_view text, const Trial& trial = {}) {
  const auto describe = [](const ir::Number& number) {
    return std::visit([](auto n) { return to_text(n); }, number);
  };
  for (const cpu::Target& target : trial.targets) {
    ir::Kernel kernel = ir::parse_kernel(text);
    const cpu::Program program = cpu::generate(kernel, target, trial.config);
    const HostTensors found = inputs_for(kernel, trial);
    cpu::LoadedKernel(program).launch(found.arguments);

    const HostTensors wanted = inputs_for(kernel, trial);
    apply_block_sizes(kernel, {program.block_sizes});
    interpret(kernel, wanted.arguments);

    for (const ir::Tensor* tensor : kernel.tensors) {
      const std::vector<ir::Number> xs = found.read(tensor->name);
      const std::vector<ir::Number> ys = wanted.read(tensor->name);
      for (size_t i = 0; i < xs.size(); ++i) {
        if (is_close(xs[i], ys[i], trial)) continue;
        ADD_FAILURE() << fmt("{}[{}] is {}, not {}, with {}-byte vectors and blocks [{}]",
                             tensor->name, i, describe(xs[i]), describe(ys[i]),
                             target.vector_bytes(), join(program.block_sizes));
        break;
      }
    }
  }
}

}  // namespace deuteron::testing
