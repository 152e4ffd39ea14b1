// What is worth trying next, from the best choice so far.
#pragma once

#include <vector>

#include "runtime/specialization.h"
#include "runtime/stored_tunings.h"

namespace deuteron::tuner {

struct Proposal {
  Choice choice;
  int kernel = -1;  // Whose schedule it changes; -1 if it changes the plan.
};

/// What the cost model expects of one launch of each kernel. It generates the code.
std::vector<double> estimates_us(Specialization& code);

/// Whether a kernel keeps tiles in local memory.
bool spills(Specialization& code, int kernel);

/// `code` was compiled under `choice`. Each proposal changes one thing: the schedule of a kernel
/// that takes a share of the time, a block size that is a constant, or a user's tunable.
std::vector<Proposal> propose(Specialization& code, const Choice& choice);

}  // namespace deuteron::tuner
