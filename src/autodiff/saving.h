// What the forward stores for the backward, and where.
#pragma once

#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "autodiff/activity.h"
#include "autodiff/iterations.h"

namespace deuteron::autodiff {

/// The backward loads from scratch whatever is worth saving. Once its dead code is gone, `finish`
/// makes the forward store what is still loaded.
class Saver {
 public:
  Saver(Draft& draft, const Iterations& iterations, const Activity& is_active)
      : draft_(draft), iterations_(iterations), is_active_(is_active) {}

  /// A load of a value that is better saved than computed again; else null.
  ir::Value* load_if_worthwhile(ir::Builder& builder, ir::Value* value,
                                const ir::ValueMap& primals);

  /// A load of a value that cannot be computed again.
  ir::Value* load(ir::Builder& builder, ir::Value* value, const ir::ValueMap& primals);

  /// Throws an `Error` if the backward needs what cannot be saved. Adds to `pinned` the axes whose
  /// block sizes both kernels must share.
  std::vector<Scratch> finish(ir::Op* backward, std::unordered_set<const ir::Axis*>& pinned);

 private:
  /// A dimension of the scratch: along a dimension of the value, a range, or both.
  struct Dimension {
    int dim = -1;
    std::optional<ir::Range> range;
  };

  struct Entry {
    ir::Value* value = nullptr;
    std::vector<Dimension> dimensions;
    std::vector<const ir::Axis*> pinned;
    bool has_place = true;
    Scratch scratch;
    ir::Tensor* tensor = nullptr;
  };

  Entry plan_for(ir::Value* value) const;
  bool add_ranges(Entry& entry) const;
  plan::Expr size_of(const Entry& entry, const Dimension& dimension) const;

  std::optional<ir::DType> worthwhile_dtype(const ir::Value* value) const;
  bool is_as_small_as_an_output(const ir::Value* value) const;
  bool is_compared(const ir::Value* value) const;
  std::optional<ir::DType> dtype_for_product(const ir::Value* value) const;

  ir::Value* load(ir::Builder& builder, Entry entry, const ir::ValueMap& primals);
  ir::Value* in_forward(ir::Builder& builder, ir::Value* value);
  void store(const Entry& entry);

  Draft& draft_;
  const Iterations& iterations_;
  const Activity& is_active_;
  std::vector<Entry> entries_;
  std::unordered_map<const ir::Value*, size_t> places_;
};

}  // namespace deuteron::autodiff
