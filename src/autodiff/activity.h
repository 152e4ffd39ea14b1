// Which values have a gradient that is needed.
#pragma once

#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "autodiff/draft.h"
#include "autodiff/reverse_kernel.h"

namespace deuteron::autodiff {

/// The paths that gradients can take through a kernel, against their direction. Memory is a node
/// too: a tensor, or all the tensors of a storage that is written.
class FlowGraph {
 public:
  using Nodes = std::unordered_set<const void*>;

  FlowGraph(const ir::Kernel& kernel, const std::function<bool(const ir::Value*)>& is_constant);

  const void* node_of(const ir::Tensor* tensor) const;

  Nodes reached_from(const std::vector<const void*>& nodes) const { return search(users_, nodes); }
  Nodes reaching(const std::vector<const void*>& nodes) const { return search(sources_, nodes); }

 private:
  using Edges = std::unordered_map<const void*, std::vector<const void*>>;

  static Nodes search(const Edges& edges, std::vector<const void*> pending);
  void add_edges(ir::Op* op, const std::function<void(const void*, const ir::Value*)>& link);

  std::unordered_map<int, const ir::Tensor*> written_;  // A tensor of each such storage.
  Edges users_;
  Edges sources_;
};

/// A value is *active* if it depends on a tensor whose gradient is wanted, and a tensor that has a
/// gradient depends on it.
class Activity {
 public:
  Activity(Draft& draft, const std::vector<TensorRole>& roles);

  bool operator()(const ir::Value* value) const { return active_.contains(value); }
  bool operator()(const ir::Tensor* tensor) const {
    return active_.contains(graph_.node_of(tensor));
  }

  /// Whether the loop's active carries only have terms added to them. Their gradients are then the
  /// same in all iterations.
  bool only_sums(ir::Loop loop) const;

 private:
  FlowGraph graph_;
  FlowGraph::Nodes active_;
};

}  // namespace deuteron::autodiff
