// Evaluates tile IR directly, one element at a time: the oracle for every back end.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ir/ir.h"
#include "schedule/config.h"

namespace deuteron {

/// Picks the block sizes that `config` leaves open, and binds them all. They are small, so that
/// even a small problem has several tiles and ends in a partial one.
///
/// Gives them as `Config::block_sizes`, with 0 for the axes that this kernel does not have.
std::vector<int64_t> bind_for_interpreter(ir::Kernel& kernel, const Config& config);

/// Runs a kernel in which every axis has its block, on the calling thread. An index outside a
/// tensor's sizes, in a lane that is not masked, throws `OutOfBounds`.
void interpret(const ir::Kernel& kernel, const ir::Arguments& arguments);

/// The same, but throws `Race` if two top-level iterations store different values to one element.
/// If two store the same value, which does no harm, it gives that report back for a warning.
std::optional<Error> interpret_checking_races(const ir::Kernel& kernel,
                                              const ir::Arguments& arguments);

/// The refusal of an `Assembly` op by what is no GPU.
Error needs_gpu(const ir::Op* assembly);

}  // namespace deuteron
