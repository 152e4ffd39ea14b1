// How the values that a loop carries would combine, if its iterations were shared out.
#pragma once

#include <optional>
#include <vector>

#include "ir/builder.h"
#include "ir/views.h"

namespace deuteron {

/// A carry is its initial value combined with a term from each iteration.
struct Carry {
  ir::OpKind combiner = ir::OpKind::Add;  // Add, Max or Min.
  /// Set for the top of a running log-sum-exp, and for the sums that it rescales: its total, and
  /// whatever is linear in its weights.
  ir::Op* log_sum_exp = nullptr;
  ir::Ints dims;  // The dimensions of such a sum that the top has too.
  /// What an iteration adds to a sum that is not rescaled, or compares with a maximum or minimum.
  /// A dot stands for its product alone.
  std::vector<ir::Value*> terms;
};

/// One for each carry. Nothing if the loop has effects, or a carry of any other form.
std::optional<std::vector<Carry>> combinable_carries(ir::Loop loop);

/// The same, whatever its effects, as long as none depends on a carry.
std::optional<std::vector<Carry>> carries_beside_effects(ir::Loop loop);

/// The results of a loop, from those of two parts of its range. One of the parts must have started
/// from the identities of the combiners.
std::vector<ir::Value*> merge_carries(ir::Builder& builder, const std::vector<Carry>& carries,
                                      const std::vector<ir::Value*>& a,
                                      const std::vector<ir::Value*>& b);

}  // namespace deuteron
