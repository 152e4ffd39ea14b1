// Gives the dimensions of TTIR's tiles, which have only sizes, the axes that the tile IR needs.
#pragma once

#include <map>
#include <vector>

#include "triton/ttir.h"

namespace deuteron::triton {

using Axes = std::vector<ir::Axis*>;

/// Which dimensions of an op's values run together. The op has dimensions of its own, and each
/// value lists the one that each of its own is. Dimensions of size 1 are left out.
struct Relation {
  Ints sizes;
  std::vector<Ints> operands;
  std::vector<Ints> results;
  std::vector<std::vector<Ints>> args;  // For each region.
  std::vector<std::vector<Ints>> yields;
};

Relation relate(const Function& function, const Op& op);

/// Dimensions that run together in an op share an axis, while the rows and the columns of a square
/// tile stay apart. Without dots, unrelated dimensions of one size share an axis too, so that a
/// schedule treats them alike. A tile that is free to lie along any axis, as a range or a broadcast
/// is, ties nothing together. It is a *formula*, which is computed where it is used.
///
/// What is computed from an argument has that argument's axes, and so its masks.
class Dimensions {
 public:
  /// `arguments` has the axes of each parameter. An axis in `masked` spreads only to what depends
  /// on it, and any other to all that it meets. A size in `stand_ins` means that axis everywhere.
  Dimensions(const Function& function, ir::Kernel& kernel, const std::vector<Axes>& arguments,
             const Axes& masked, std::map<int64_t, ir::Axis*> stand_ins);

  bool is_formula(Id id) const;

  /// Of each of the dimensions in the op's `Relation`.
  Axes of(const Op& op);
  Axes of(Id id);

 private:
  struct Node {
    int64_t size = 0;
    int parent = 0;
    std::vector<int> dependents;
    ir::Axis* given = nullptr;    // The masked axis of an argument that it depends on.
    ir::Axis* shared = nullptr;   // Of a root: the axis of its class,
    std::vector<int> neighbours;  // and the roots of those that stand beside it in some op.
  };

  void visit(const Op& op);
  void stand_together(Ints nodes);
  int add_node(int64_t size);
  int root_of(int node);
  void spread(int node, ir::Axis* axis);
  ir::Axis* axis_of(int node);

  const Function& function_;
  ir::Kernel& kernel_;
  std::vector<Node> nodes_;
  std::vector<Ints> value_nodes_;  // -1 for a free dimension.
  std::vector<int> depths_;        // Of formulas.
  std::map<const Op*, Ints> op_nodes_;
  std::map<int64_t, ir::Axis*> stand_ins_;
  Axes reusable_;
  bool has_dots_;
};

/// Whether a dimension has the size of an argument's but is tied to none, as those of
/// `tl.zeros_like(v)` are until they meet `v`.
bool has_loose_size(const Function& function);

}  // namespace deuteron::triton
