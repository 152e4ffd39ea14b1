// Prints the ops that go through buffers one lane at a time.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "cpu/nest_emitter.h"
#include "ir/views.h"

namespace deuteron::cpu {

// Each needs its operands in `scope`, and is given a variable or a buffer for each result.

/// `emit_body` prints the ops of the combination's region.
void emit_combination(Scope& scope, ir::Combination view, const std::vector<std::string>& results,
                      const std::function<void()>& emit_body);

void emit_sort(Scope& scope, const ir::Op* sort, const std::vector<std::string>& results);

void emit_print(Scope& scope, const ir::Op* print);

}  // namespace deuteron::cpu
