#include "triton/dimensions.h"

#include <algorithm>
#include <utility>

namespace deuteron::triton {
namespace {

constexpr int kDeepestFormula = 96;

/// Works with a -1 for each dimension of size 1.
class Relater {
 public:
  Relater(const Function& function, const Op& op) : function_(function), op_(op) {}

  Relation run() {
    made_.args.resize(op_.regions.size());
    made_.yields.resize(op_.regions.size());
    if (op_.form() >= Form::For) {
      control();
    } else if (op_.form() >= Form::Broadcast && op_.form() <= Form::Dot) {
      rearrange();
    } else if (op_.form() == Form::Print) {
      for (const Id id : op_.operands) made_.operands.push_back(fresh(id));
    } else {
      lanewise();
    }
    std::vector lists{&made_.operands, &made_.results};
    for (size_t i = 0; i < op_.regions.size(); ++i)
      lists.insert(lists.end(), {&made_.args[i], &made_.yields[i]});
    for (std::vector<Ints>* list : lists) {
      for (Ints& dims : *list) std::erase(dims, -1);
    }
    return std::move(made_);
  }

 private:
  const Ints& shape(Id id) const { return function_.type(id).shape; }

  int64_t dimension(int64_t size) {
    if (size == 1) return -1;
    made_.sizes.push_back(size);
    return std::ssize(made_.sizes) - 1;
  }

  Ints fresh(Id id) {
    Ints dims;
    for (const int64_t size : shape(id)) dims.push_back(dimension(size));
    return dims;
  }

  void lanewise() {
    Ints dims;
    const auto of = [&](Id id) {
      if (dims.empty()) dims = fresh(id);
      return shape(id).empty() ? Ints{} : dims;
    };
    for (const Id id : op_.operands) made_.operands.push_back(of(id));
    for (const Id id : op_.results) made_.results.push_back(of(id));
  }

  void rearrange() {
    using enum Form;
    const Form form = op_.form();
    Ints from = form == Broadcast ? fresh(op_.results[0]) : fresh(op_.operands[0]);
    Ints to = from;
    if (form == Dot) return dot(from);
    if (form == Broadcast) {
      for (size_t i = 0; i < from.size(); ++i) from[i] = shape(op_.operands[0])[i] > 1 ? to[i] : -1;
    } else if (form == Transpose) {
      for (size_t i = 0; i < from.size(); ++i) to[i] = from[op_.numbers[i]];
    } else if (form == Reshape) {
      to = reshaped(from);
    } else if (form == Join) {
      to.push_back(dimension(2));
    } else if (form == Split) {
      to.pop_back();
    } else if (form == Concatenate || form == Histogram) {
      to = fresh(op_.results[0]);
    } else if (form == Gather) {
      to[op_.numbers[0]] = dimension(shape(op_.results[0])[op_.numbers[0]]);
    } else if (form == Reduce) {
      to.erase(to.begin() + op_.numbers[0]);
    }
    made_.operands.assign(op_.operands.size(), from);
    made_.results.assign(op_.results.size(), to);
    if (form == Gather) made_.operands[1] = to;
    if (form == Concatenate) made_.operands[1] = fresh(op_.operands[1]);
  }

  /// The dimensions at both ends that keep their size stay what they are.
  Ints reshaped(Ints from) {
    std::erase(from, -1);
    const Ints sizes = real_sizes(shape(op_.results[0]));
    Ints to(sizes.size(), -1);
    size_t kept = 0;
    const size_t most = std::min(from.size(), to.size());
    for (; kept < most && made_.sizes[from[kept]] == sizes[kept]; ++kept) to[kept] = from[kept];
    for (ptrdiff_t i = -1; kept < most && made_.sizes[from.end()[i]] == sizes.end()[i]; --i, ++kept)
      to.end()[i] = from.end()[i];
    for (size_t i = 0; i < to.size(); ++i) to[i] = to[i] < 0 ? dimension(sizes[i]) : to[i];
    return to;
  }

  void dot(const Ints& a) {
    Ints product = a;
    product.back() = dimension(shape(op_.results[0]).back());
    Ints b = product;
    b.end()[-2] = a.back();
    made_.operands = {a, b, product};
    made_.results = {product};
  }

  void control() {
    for (const Id id : op_.results) made_.results.push_back(fresh(id));
    const auto after_scalars = [&](size_t count) {
      std::vector<Ints> all(count);
      all.insert(all.end(), made_.results.begin(), made_.results.end());
      return all;
    };
    if (op_.form() == Form::If) {
      made_.operands.emplace_back();
      made_.yields = {made_.results, made_.results};
    } else if (op_.form() == Form::For) {
      made_.operands = after_scalars(3);
      made_.args = {after_scalars(1)};
      made_.yields = {made_.results};
    } else {
      for (const Id id : op_.operands) made_.operands.push_back(fresh(id));
      made_.args = {made_.operands, made_.results};
      made_.yields = {after_scalars(1), made_.operands};
    }
  }

  const Function& function_;
  const Op& op_;
  Relation made_;
};

}  // namespace

Relation relate(const Function& function, const Op& op) { return Relater(function, op).run(); }

Dimensions::Dimensions(const Function& function, ir::Kernel& kernel,
                       const std::vector<Axes>& arguments, const Axes& masked,
                       std::map<int64_t, ir::Axis*> stand_ins)
    : function_(function),
      kernel_(kernel),
      value_nodes_(function.values.size()),
      depths_(function.values.size()),
      stand_ins_(std::move(stand_ins)),
      has_dots_(find_first(function, Form::Dot) != nullptr) {
  std::vector<std::pair<int, ir::Axis*>> given;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Id id = function.body().args[i];
    const Ints sizes = real_sizes(function.type(id).shape);
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      value_nodes_[id].push_back(given.emplace_back(add_node(sizes[dim]), arguments[i][dim]).first);
    }
  }
  for (const Op& op : function.body().ops) visit(op);
  for (const Ints& tile : value_nodes_) stand_together(tile);
  for (const auto& [op, own] : op_nodes_) {
    if (op->form() < Form::For) stand_together(own);
  }
  for (const auto& [node, axis] : given) {
    if (std::ranges::count(masked, axis) > 0) {
      spread(node, axis);
    } else {
      nodes_[root_of(node)].shared = axis;
    }
  }
}

void Dimensions::stand_together(Ints nodes) {
  std::erase(nodes, -1);
  for (const int64_t a : nodes) {
    for (const int64_t b : nodes)
      nodes_[root_of(static_cast<int>(a))].neighbours.push_back(root_of(static_cast<int>(b)));
  }
}

int Dimensions::add_node(int64_t size) {
  const int node = static_cast<int>(nodes_.size());
  nodes_.push_back({size, node});
  return node;
}

int Dimensions::root_of(int node) {
  while (nodes_[node].parent != node)
    node = nodes_[node].parent = nodes_[nodes_[node].parent].parent;
  return node;
}

void Dimensions::visit(const Op& op) {
  const Relation relation = relate(function_, op);
  Ints& own = op_nodes_[&op];
  for (const int64_t size : relation.sizes) own.push_back(add_node(size));
  std::vector<bool> is_bound(own.size());
  const auto use = [&](const Ids& ids, const std::vector<Ints>& dims) {
    for (size_t i = 0; i < dims.size(); ++i) {
      for (size_t dim = 0; dim < dims[i].size(); ++dim) {
        const auto from = static_cast<int>(value_nodes_[ids[i]][dim]);
        const auto to = static_cast<int>(own[dims[i][dim]]);
        if (from < 0) continue;
        is_bound[dims[i][dim]] = true;
        nodes_[from].dependents.push_back(to);
        nodes_[root_of(to)].parent = root_of(from);
      }
    }
  };
  use(op.operands, relation.operands);
  int depth = 0;
  for (const Id id : op.operands) depth = std::max(depth, is_formula(id) ? depths_[id] + 1 : 0);
  const bool may_be_free = is_lanewise(op.form()) && depth < kDeepestFormula;
  const auto define = [&](const Ids& ids, const std::vector<Ints>& dims) {
    for (size_t i = 0; i < dims.size(); ++i) {
      depths_[ids[i]] = depth;
      for (const int64_t dim : dims[i])
        value_nodes_[ids[i]].push_back(may_be_free && !is_bound[dim] ? -1 : own[dim]);
    }
  };
  for (size_t i = 0; i < op.regions.size(); ++i) {
    define(op.regions[i].args, relation.args[i]);
    for (const Op& inner : op.regions[i].ops) visit(inner);
    use(op.regions[i].yields, relation.yields[i]);
  }
  define(op.results, relation.results);
}

void Dimensions::spread(int node, ir::Axis* axis) {
  for (std::vector<int> pending{node}; !pending.empty();) {
    Node& next = nodes_[pending.back()];
    pending.pop_back();
    if (next.given != nullptr) continue;
    next.given = axis;
    pending.insert(pending.end(), next.dependents.begin(), next.dependents.end());
  }
}

bool Dimensions::is_formula(Id id) const { return std::ranges::count(value_nodes_[id], -1) > 0; }

ir::Axis* Dimensions::axis_of(int node) {
  if (nodes_[node].given != nullptr) return nodes_[node].given;
  Node& root = nodes_[root_of(node)];
  if (root.shared != nullptr) return root.shared;
  if (stand_ins_.contains(root.size)) return stand_ins_[root.size];
  for (ir::Axis* axis : reusable_) {
    const auto has_it = [&](int other) { return nodes_[other].shared == axis; };
    if (axis->block == root.size && std::ranges::none_of(root.neighbours, has_it))
      return root.shared = axis;
  }
  root.shared = kernel_.add_axis({.name = fmt("t{}", kernel_.axes.size()), .block = root.size});
  if (!has_dots_) reusable_.push_back(root.shared);
  return root.shared;
}

Axes Dimensions::of(const Op& op) {
  Axes axes;
  for (const int64_t node : op_nodes_.at(&op)) axes.push_back(axis_of(static_cast<int>(node)));
  return axes;
}

Axes Dimensions::of(Id id) {
  const Ints sizes = real_sizes(function_.type(id).shape);
  Axes axes;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    const int64_t node = value_nodes_[id][dim];
    axes.push_back(axis_of(node >= 0 ? static_cast<int>(node) : add_node(sizes[dim])));
  }
  return axes;
}

bool has_loose_size(const Function& function) {
  ir::Kernel scratch;
  std::vector<Axes> arguments;
  for (const Id id : function.body().args) {
    Axes& own = arguments.emplace_back();
    for (const int64_t size : real_sizes(function.type(id).shape))
      own.push_back(scratch.add_axis({.block = size}));
  }
  const Axes given = scratch.axes;
  Dimensions dimensions(function, scratch, arguments, {}, {});
  walk(function.body(), [&](const Op& op) {
    if (op.results.size() != 1 || !dimensions.is_formula(op.results[0])) dimensions.of(op);
  });
  for (const Id id : function.body().yields) dimensions.of(id);
  return std::any_of(scratch.axes.begin() + std::ssize(given), scratch.axes.end(),
                     [&](const ir::Axis* made) {
                       return std::ranges::count(given, made->block, &ir::Axis::block) > 0;
                     });
}

}  // namespace deuteron::triton
