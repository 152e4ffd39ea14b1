#include "cuda/order_chain.h"

#include <algorithm>
#include <functional>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "cuda/merge_branches.h"
#include "cuda/ops.h"
#include "ir/rewrite.h"
#include "passes/effects.h"
#include "schedule/dot_chains.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

// For addresses, counters and the steps of a formula.
constexpr int64_t kSpareRegisters = 24;

/// An op of the region. Nodes are numbered in program order, so inputs have lower numbers.
struct Node {
  Op* op;
  std::set<size_t> inputs;
  std::set<size_t> dots;    // Those that must finish before it.
  int depth = 0;            // The longest chain of them.
  bool alternates = false;  // A `to_shared` whose barrier is the next node.

  bool is_dot() const { return op->kind == OpKind::Wgmma; }
};

using Nodes = std::vector<Node>;

/// Finds what each op of a region must follow. It changes none, since no order may be built.
class Graph {
 public:
  Graph(Kernel& kernel, const Region& region)
      : kernel_(kernel), written_(storages_written(kernel.root)) {
    for (Op* op : region.ops) add(op);
  }

  const Nodes& nodes() const { return nodes_; }

 private:
  /// Effects, barriers and loads of what the kernel writes keep their order.
  bool is_ordered(Op* op) const {
    if (op->kind == OpKind::RingTake || op->kind == OpKind::ClearTail) return false;
    return contains(op, [&](Op* inner) {
      return has_effect(inner) || synchronizes(inner) ||
             (inner->kind == OpKind::Load && written_.contains(Access{inner}.tensor()->storage));
    });
  }

  void add(Op* op) {
    const size_t number = nodes_.size();
    Node node{op};
    for_each_use(op, [&](Value*& use) {
      for (const size_t maker : makers_[use]) node.inputs.insert(maker);
    });
    if (is_ordered(op)) {
      if (!ordered_.empty()) node.inputs.insert(ordered_.back());
      ordered_.push_back(number);
    }
    for (const size_t input : node.inputs) {
      const Node& earlier = nodes_[input];
      node.dots.insert(earlier.dots.begin(), earlier.dots.end());
      if (earlier.is_dot()) node.dots.insert(input);
      node.depth = std::max(node.depth, earlier.depth + (earlier.is_dot() ? 1 : 0));
    }
    for (const Value* result : op->results) makers_[result].push_back(number);
    if (op->kind == OpKind::ClearTail) makers_[op->operands[0]].push_back(number);
    nodes_.push_back(node);

    // With two buffers in turn, one barrier is enough, and other dots can start before it.
    if (op->kind == OpKind::ToShared && op->has("async") && node.depth > 0) {
      nodes_.back().alternates = true;
      add(kernel_.new_op(OpKind::Sync, {}, {{"async", int64_t{1}}}, op->loc));
      makers_[op->result()].push_back(number + 1);
    }
  }

  Kernel& kernel_;
  std::set<int> written_;
  Nodes nodes_;
  std::map<const Value*, std::vector<size_t>> makers_;  // What must come before a use.
  std::vector<size_t> ordered_;
};

/// From the most overlap to the fewest registers.
enum class Pace {
  Eager,     // A dot starts as soon as it can.
  InRounds,  // The dots of one depth start together, once all their operands are there.
  InTurns,   // The threads also wait for a whole round before they work on any of its results.
};

/// An op, or else a wait for the oldest dots that still run.
struct Step {
  const Node* node = nullptr;
  std::vector<const Node*> finished;
};

class Planner {
 public:
  Planner(const Nodes& nodes, Pace pace) : nodes_(nodes), pace_(pace), placed_(nodes.size()) {}

  std::vector<Step> run() {
    const std::vector<size_t> dots = dots_in_order();
    for (const size_t dot : dots) {
      if (nodes_[dot].depth > 0) reach(where(is_early_load));
      if (nodes_[dot].depth > 0 && pace_ != Pace::Eager) reach(operands_at(nodes_[dot].depth));
      reach({dot});
    }
    reach(where([](const Node&) { return true; }));
    wait(running_.size());
    return std::move(steps_);
  }

 private:
  /// Whether it is a small load from global memory, whose latency the first dots can hide.
  static bool is_early_load(const Node& node) {
    return node.op->kind == OpKind::Load && node.op->result()->type.rank() < 2 && node.depth == 0;
  }

  std::vector<size_t> where(const std::function<bool(const Node&)>& test) const {
    std::vector<size_t> found;
    for (size_t i = 0; i < nodes_.size(); ++i) {
      if (test(nodes_[i])) found.push_back(i);
    }
    return found;
  }

  std::vector<size_t> operands_at(int depth) const {
    std::vector<size_t> operands;
    for (const Node& node : nodes_) {
      if (node.is_dot() && node.depth == depth)
        operands.insert(operands.end(), node.inputs.begin(), node.inputs.end());
    }
    std::erase_if(operands, [&](size_t i) { return nodes_[i].op->kind == OpKind::Sync; });
    return operands;
  }

  /// Those that wait for less come first, and then those that more work waits for.
  std::vector<size_t> dots_in_order() const {
    std::map<size_t, int> waiting;
    for (const Node& node : nodes_) {
      for (const size_t dot : node.dots) ++waiting[dot];
    }
    std::vector<size_t> dots = where(&Node::is_dot);
    std::ranges::stable_sort(dots, {}, [&](size_t dot) {
      return std::tuple(nodes_[dot].depth, nodes_[dot].dots.size(), -waiting[dot]);
    });
    return dots;
  }

  /// `goals` and all that they need, as far as those are not placed yet.
  std::set<size_t> missing(std::vector<size_t> goals) const {
    std::set<size_t> found;
    while (!goals.empty()) {
      const size_t next = goals.back();
      goals.pop_back();
      if (placed_[next] || !found.insert(next).second) continue;
      goals.insert(goals.end(), nodes_[next].inputs.begin(), nodes_[next].inputs.end());
    }
    return found;
  }

  size_t age_of(size_t dot) const { return std::ranges::find(running_, dot) - running_.begin(); }

  bool is_blocked(size_t node) const {
    return std::ranges::any_of(nodes_[node].dots, [&](size_t dot) {
      return !placed_[dot] || age_of(dot) < running_.size();
    });
  }

  /// Whether placing a node ends the life of a tile that follows from a dot.
  bool frees_a_tile(size_t node) const {
    return std::ranges::any_of(nodes_[node].inputs, [&](size_t input) {
      const std::vector<size_t> users =
          where([&](const Node& user) { return user.inputs.contains(input); });
      return placed_[input] && !nodes_[input].dots.empty() &&
             std::ranges::all_of(users, [&](size_t i) { return i == node || placed_[i]; });
    });
  }

  /// What needs no dot is placed only with its first user, since it would hold registers. Before a
  /// wait comes what leads up to it, and then whatever holds no more of them than it frees.
  void place_ready(const std::vector<size_t>& goals) {
    const auto place_all = [&](const std::set<size_t>& nodes, bool only_frees) {
      for (const size_t node : nodes) {
        const bool is_due =
            nodes_[node].depth > 0 || nodes_[node].is_dot() || std::ranges::count(goals, node) > 0;
        if (!is_due || is_blocked(node) || (only_frees && !frees_a_tile(node))) continue;
        for (const size_t input : missing({node})) place(input);
      }
    };
    std::vector<size_t> blocked;
    for (const size_t node : missing(goals)) {
      if (is_blocked(node)) blocked.push_back(node);
    }
    place_all(missing(blocked), false);
    place_all(missing(goals), !blocked.empty());
  }

  void reach(const std::vector<size_t>& goals) {
    while (true) {
      place_ready(goals);
      std::set<size_t> awaited;
      for (const size_t node : missing(goals)) {
        for (const size_t dot : nodes_[node].dots) awaited.insert(age_of(dot));
      }
      if (missing(goals).empty()) return;
      awaited.erase(running_.size());
      if (!awaited.empty())
        wait(1 + (pace_ == Pace::InTurns ? *awaited.rbegin() : *awaited.begin()));
    }
  }

  void place(size_t number) {
    const Node& node = nodes_[number];
    // It may be given the memory of a tile that a running dot reads.
    const auto takes_memory = [](const Op* op) { return op->kind == OpKind::ToShared; };
    if (!node.alternates && contains(node.op, takes_memory)) wait(running_.size());
    steps_.push_back({&node});
    placed_[number] = true;
    if (node.is_dot()) running_.push_back(number);
  }

  void wait(size_t count) {
    if (count == 0) return;
    Step& step = steps_.emplace_back();
    for (size_t i = 0; i < count; ++i) step.finished.push_back(&nodes_[running_[i]]);
    running_.erase(running_.begin(), running_.begin() + std::ssize(step.finished));
  }

  const Nodes& nodes_;
  Pace pace_;
  std::vector<bool> placed_;
  std::vector<size_t> running_;  // Dots, the oldest first.
  std::vector<Step> steps_;
};

/// For each node, the last step that needs its results. A dot needs its operands until its wait.
std::map<const Node*, size_t> last_needs(const Nodes& nodes, const std::vector<Step>& steps) {
  std::map<const Node*, size_t> last;
  for (size_t i = 0; i < steps.size(); ++i) {
    for (const Node* node :
         steps[i].node != nullptr ? std::vector{steps[i].node} : steps[i].finished) {
      last[node] = i;
      for (const size_t input : node->inputs) last[&nodes[input]] = i;
    }
  }
  return last;
}

/// The most registers that tiles hold at a wait, a dot or a branch. Between those, the compiler
/// works lane by lane.
int64_t peak_registers(const Region& region, const Nodes& nodes, const std::vector<Step>& steps) {
  const auto registers = [](const std::vector<Value*>& values) {
    int64_t sum = 0;
    for (const Value* value : values)
      sum += value->is_scalar() || is_shared(value) ? 0 : registers_of(value);
    return sum;
  };
  const std::map<const Node*, size_t> last = last_needs(nodes, steps);
  std::multimap<size_t, int64_t> live;
  int64_t peak = 0;
  for (size_t i = 0; i < steps.size(); ++i) {
    const Node* node = steps[i].node;
    if (node != nullptr && (node->is_dot() ? node->op->operands[2]->owner == nullptr
                                           : node->depth > 0 || node->op->kind == OpKind::Load)) {
      live.emplace(last.at(node), registers(node->op->results));
    }
    if (node != nullptr && !node->is_dot() && node->op->regions.empty()) continue;
    live.erase(live.begin(), live.upper_bound(i));
    int64_t sum = 0;
    for (const auto& [end, count] : live) sum += count;
    peak = std::max(peak, sum);
  }
  return peak + registers(region.args);
}

/// A slot is released at the first wait, or the end, that follows its last need.
void build(Kernel& kernel, Region& region, const Nodes& nodes, const std::vector<Step>& steps) {
  const std::map<const Node*, size_t> last = last_needs(nodes, steps);
  region.ops.clear();
  Builder builder(kernel, region.ops);
  ValueMap finished;
  int64_t running = 0;
  std::vector<const Node*> held;
  Attributes attrs;
  for (size_t i = 0; i < steps.size(); ++i) {
    if (const Node* node = steps[i].node) {
      Op* op = builder.append(node->op);
      replace_uses(op, finished);
      running += node->is_dot() ? 1 : 0;
      if (node->is_dot()) op->attrs["chained"] = int64_t{1};
      if (node->alternates) op->attrs["alternates"] = int64_t{1};
      if (op->kind == OpKind::RingTake) held.push_back(node);
      if (op->kind == OpKind::Sync && op->has("async")) attrs["fenced"] = int64_t{1};
      if (!ops_of_kind(op, OpKind::FromShared).empty()) attrs.clear();
      if (i + 1 < steps.size()) continue;
    } else {
      std::vector<Value*> results;
      for (const Node* dot : steps[i].finished) results.push_back(dot->op->result());
      running -= std::ssize(results);
      finished.set(results, wait_for(builder, running, results));
    }
    std::erase_if(held, [&](const Node* take) {
      if (last.at(take) > i) return false;
      attrs["ring"] = take->op->get("ring");
      builder.op(OpKind::RingRelease, {}, attrs);
      return true;
    });
  }
  region.yields = finished(region.yields);
}

}  // namespace

std::vector<Value*> wait_for(Builder& builder, int64_t pending, const std::vector<Value*>& dots) {
  Op* wait = builder.op(OpKind::WgmmaWait, dots, {{"pending", pending}, {"effect", int64_t{1}}});
  for (const Value* dot : dots) builder.kernel().add_result(wait, dot->type, dot->name);
  return wait->results;
}

bool order_chain(Kernel& kernel, Region& region, const CudaSchedule& schedule) {
  const auto is_in_the_way = [](Op* op) {
    return op->kind == OpKind::Break || contains(op, [&](const Op* inner) {
             return inner != op &&
                    (inner->kind == OpKind::Wgmma || inner->kind == OpKind::RingTake);
           });
  };
  if (!is_long_chain(region) || std::ranges::any_of(region.ops, is_in_the_way)) return false;
  const Graph graph(kernel, region);
  const int64_t budget = schedule.tile_registers() - kSpareRegisters;
  std::vector<Step> best;
  int64_t least = INT64_MAX;
  for (const Pace pace : {Pace::Eager, Pace::InRounds, Pace::InTurns}) {
    std::vector<Step> steps = Planner(graph.nodes(), pace).run();
    const int64_t registers = std::max(peak_registers(region, graph.nodes(), steps), budget);
    if (registers < least) std::tie(least, best) = std::pair(registers, std::move(steps));
  }
  const bool merges = least > budget;
  // Short of registers, ptxas does better with a straight run of dots: by 4% in the backward of
  // attention at D 128, where it puts the exponentials between the steps of the second dot.
  const auto is_branch = [](const Op* op) { return op->kind == OpKind::If; };
  if (merges && std::ranges::none_of(region.ops, is_branch)) return false;
  if (merges) best = Planner(graph.nodes(), Pace::InTurns).run();
  build(kernel, region, graph.nodes(), best);
  if (merges) merge_branches(kernel, region);
  return true;
}

}  // namespace deuteron::cuda
