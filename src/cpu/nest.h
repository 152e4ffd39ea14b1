// One loop nest's work: a graph of fused ops, and the dimension that its vectors run along.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "cpu/program.h"
#include "ir/ir.h"

namespace deuteron::cpu {

/// Where a node's element lies, in elements from a pointer: the sum of all steps and bases.
struct Place {
  /// The coordinate along `dim` of the nest, times `factor`, times `stride` if there is one.
  struct Step {
    int dim;
    int64_t factor;
    const ir::Value* stride = nullptr;
  };
  /// A node's value times `factor`, times `stride` if there is one.
  struct Base {
    int node;
    int64_t factor;
    const ir::Value* stride = nullptr;
  };

  std::vector<Step> steps;
  std::vector<Base> bases;
  int mask = -1;      // A node, or -1.
  int64_t limit = 0;  // If not 0, an offset that is not below it stands for 0.

  /// In a buffer whose dimension i has `strides[i]`, and runs along `dims[i]` of the nest.
  static Place in_buffer(const ir::Ints& strides, const ir::Ints& dims);
};

/// The strides of a tile in a buffer of its own.
ir::Ints row_major_strides(const std::vector<ir::Axis*>& axes);

struct Node {
  const ir::Value* value = nullptr;
  const ir::Op* op = nullptr;  // Null if the value is at hand, as a scalar or in a buffer.
  ir::Ints dims;               // For each of the value's dimensions, the nest's.
  std::vector<int> operands;
  std::optional<Place> place;  // Of a load, an extract or a buffer.

  bool varies_along(int dim) const;
};

/// Nodes come after their operands. A broadcast makes no node: it only renames dimensions.
class Nest {
 public:
  using IsAtHand = std::function<bool(const ir::Value*)>;

  Nest(std::vector<ir::Axis*> axes, IsAtHand is_at_hand)
      : axes_(std::move(axes)), is_at_hand_(std::move(is_at_hand)) {}

  /// For a scalar, or a value with the nest's axes.
  int add(const ir::Value* value);
  /// Adds the indices and mask of a store or an atomic with the nest's axes.
  Place add_store(ir::Op* store);

  const std::vector<ir::Axis*>& axes() const { return axes_; }
  const std::vector<Node>& nodes() const { return nodes_; }

  /// The dimension along which vectors are fullest and memory most often consecutive.
  int best_dim(const Target& target, const std::vector<Place>& outputs) const;

  /// As many as the widest dtype that varies along `dim` allows in a register.
  int lanes(const Target& target, int dim, ir::DType output) const;

  /// If a node's memory runs along another dimension than `dim`, such that squares of `lanes` by
  /// `lanes` can be read whole and transposed: that dimension. Otherwise -1.
  int crosswise_dim(const Node& node, int dim, int lanes) const;

  /// Rough cycles for one vector along `dim`, without loads from buffers.
  int cycles(int dim) const;

 private:
  int add(const ir::Value* value, const ir::Ints& dims);
  Place place_of(ir::Op* access, const ir::Ints& dims);
  Place place_in_source(ir::Op* extract, const ir::Ints& dims);
  bool is_scattered(const Place& place, int dim) const;

  std::vector<ir::Axis*> axes_;
  IsAtHand is_at_hand_;
  std::vector<Node> nodes_;
  std::map<std::pair<const ir::Value*, ir::Ints>, int> known_;
};

}  // namespace deuteron::cpu
