#include "autodiff/activity.h"

#include <algorithm>

#include "autodiff/rules.h"
#include "passes/access_facts.h"

namespace deuteron::autodiff {

using namespace ir;

namespace {

/// Follows the values that hold a carry once, with other terms added to it.
class SumCheck {
 public:
  explicit SumCheck(const Activity& is_active) : is_active_(is_active) {}

  /// Whether carry `place` comes back to itself so, and gets nowhere else.
  bool is_summed(Loop loop, size_t place) {
    holders_.insert(loop.carried(place));
    if (!follow(loop.body())) return false;
    for (size_t i = 0; i < loop.carry_count(); ++i) {
      if (is_active_(loop.carried(i)) || is_active_(loop.op->results[i])) {
        if (holds(loop.next(i)) != (i == place)) return false;
      }
    }
    return true;
  }

 private:
  bool holds(const Value* value) const { return holders_.contains(value); }

  bool follow(const Region& region) {
    return std::ranges::all_of(region.ops, [&](Op* op) { return follow(op); });
  }

  bool follow(Op* op) {
    if (op->kind == OpKind::For) return follow_loop({op});
    if (op->kind == OpKind::If) return follow_branch(op);
    bool is_user = false;
    for_each_use(op, [&](Value*& use) { is_user |= holds(use); });
    if (!is_user) return true;
    if (is_access(op->kind)) return !holds(Access{op}.value()) || !is_active_(Access{op}.tensor());
    if (std::ranges::none_of(op->results, [&](const Value* x) { return is_active_(x); }))
      return true;
    if (!adds_to_holder(op)) return false;
    holders_.insert(op->result());
    return true;
  }

  bool adds_to_holder(const Op* op) const {
    const auto held = [&](size_t i) {
      return holds(op->operands[i]) && op->operands[i]->type.axes == op->result()->type.axes;
    };
    const auto free = [&](size_t i) { return !holds(op->operands[i]); };
    // clang-format off
    switch (op->kind) {
      case OpKind::Cast: return true;
      case OpKind::Add: return (held(0) && free(1)) || (free(0) && held(1));
      case OpKind::Sub: return held(0) && free(1);
      case OpKind::Fma: case OpKind::Dot: return free(0) && free(1) && held(2);
      case OpKind::Select: return held(1) && held(2);
      default: return false;
    }
    // clang-format on
  }

  bool follow_branch(const Op* op) {
    if (!follow(op->regions[0]) || !follow(op->regions[1])) return false;
    for (size_t i = 0; i < op->results.size(); ++i) {
      if (!is_active_(op->results[i])) continue;
      const bool is_held = holds(op->regions[0].yields[i]);
      if (is_held != holds(op->regions[1].yields[i])) return false;
      if (is_held) holders_.insert(op->results[i]);
    }
    return true;
  }

  bool follow_loop(Loop loop) {
    for (size_t i = 0; i < loop.carry_count(); ++i) {
      if (holds(loop.init(i))) holders_.insert({loop.carried(i), loop.op->results[i]});
    }
    if (!follow(loop.body())) return false;
    for (size_t i = 0; i < loop.carry_count(); ++i) {
      const bool counts = is_active_(loop.carried(i)) || is_active_(loop.op->results[i]);
      if (counts && holds(loop.next(i)) != holds(loop.init(i))) return false;
    }
    return true;
  }

  const Activity& is_active_;
  std::unordered_set<const Value*> holders_;
};

}  // namespace

FlowGraph::FlowGraph(const Kernel& kernel, const std::function<bool(const Value*)>& is_constant) {
  for (const Access access : accesses_under(kernel.root)) {
    if (access.writes()) written_.emplace(access.tensor()->storage, access.tensor());
  }
  const auto link = [&](const void* from, const Value* to) {
    if (is_constant(to)) return;
    users_[from].push_back(to);
    sources_[to].push_back(from);
  };
  walk(kernel.root, [&](Op* op) { add_edges(op, link); });
  // The weights are measured from the top, even if nothing else uses that.
  for (const Op* op : ops_of_kind(kernel.root, OpKind::LogSumExp)) {
    for (size_t i = 1; i < op->results.size(); ++i) link(op->results[0], op->results[i]);
  }
}

const void* FlowGraph::node_of(const Tensor* tensor) const {
  const auto found = written_.find(tensor->storage);
  return found == written_.end() ? tensor : found->second;
}

FlowGraph::Nodes FlowGraph::search(const Edges& edges, std::vector<const void*> pending) {
  Nodes found(pending.begin(), pending.end());
  while (!pending.empty()) {
    const auto next = edges.find(pending.back());
    pending.pop_back();
    if (next == edges.end()) continue;
    for (const void* node : next->second) {
      if (found.insert(node).second) pending.push_back(node);
    }
  }
  return found;
}

void FlowGraph::add_edges(Op* op, const std::function<void(const void*, const Value*)>& link) {
  if (is_access(op->kind)) {
    const Access access{op};
    const void* memory = node_of(access.tensor());
    if (!access.is_store()) link(memory, op->result());
    if (!access.writes()) return;
    users_[access.value()].push_back(memory);
    sources_[memory].push_back(access.value());
    return;
  }
  for (size_t i = 0; i < op->results.size(); ++i) {
    const Value* result = op->results[i];
    if (is_combination(op->kind) && !takes_gradient(op, i)) continue;
    for (const Region& region : op->regions) link(region.yields[i], result);
    if (op->kind == OpKind::For) {
      const Loop loop{op};
      link(loop.init(i), result);
      for (const Value* source : {loop.init(i), loop.next(i)}) link(source, loop.carried(i));
    } else if (is_combination(op->kind)) {
      const Combination combination{op};
      link(op->operands[i], result);
      for (const Value* arg : {combination.earlier(i), combination.later(i)}) {
        link(op->operands[i], arg);
        link(combination.body().yields[i], arg);
      }
    } else if (op->regions.empty() && takes_gradient(op, i)) {
      for (size_t j = 0; j < op->operands.size(); ++j) {
        if (passes_gradient(op, j)) link(op->operands[j], result);
      }
    }
  }
}

Activity::Activity(Draft& draft, const std::vector<TensorRole>& roles)
    : graph_(draft.kernel(), [&](const Value* value) { return draft.note(value).is_constant; }) {
  std::vector<const void*> inputs;
  std::vector<const void*> outputs;
  for (size_t i = 0; i < roles.size(); ++i) {
    const Tensor* tensor = draft.kernel().tensors[i];
    if (roles[i].is_active) inputs.push_back(graph_.node_of(tensor));
    // Whatever is written through a pointer may be in a tensor that has a gradient.
    if (roles[i].incoming || tensor->is_address_space) outputs.push_back(graph_.node_of(tensor));
  }
  active_ = graph_.reached_from(inputs);
  const FlowGraph::Nodes useful = graph_.reaching(outputs);
  std::erase_if(active_, [&](const void* node) { return !useful.contains(node); });
}

bool Activity::only_sums(Loop loop) const {
  for (size_t i = 0; i < loop.carry_count(); ++i) {
    const bool counts = (*this)(loop.carried(i)) || (*this)(loop.op->results[i]);
    if (counts && !SumCheck(*this).is_summed(loop, i)) return false;
  }
  return true;
}

std::vector<bool> written_from(const Kernel& kernel, const std::vector<bool>& active) {
  const FlowGraph graph(kernel, [](const Value*) { return false; });
  std::vector<const void*> inputs;
  for (size_t i = 0; i < active.size(); ++i) {
    if (active[i]) inputs.push_back(graph.node_of(kernel.tensors[i]));
  }
  const FlowGraph::Nodes varied = graph.reached_from(inputs);
  FlowGraph::Nodes written;
  for (const Access access : accesses_under(kernel.root)) {
    if (access.writes() && varied.contains(access.value()))
      written.insert(graph.node_of(access.tensor()));
  }
  std::vector<bool> result;
  for (const Tensor* tensor : kernel.tensors) {
    result.push_back(written.contains(graph.node_of(tensor)));
  }
  return result;
}

}  // namespace deuteron::autodiff
