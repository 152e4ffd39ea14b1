// The masks that no axis holds any more, because a reshape has mixed masked lanes with others.
#pragma once

#include <map>
#include <vector>

#include "triton/dimensions.h"

namespace deuteron::triton {

/// Triton's sizes are powers of two, so a reshape only regroups the bits of a lane's number.
struct HiddenMask {
  struct Bit {
    int64_t dim = 0;
    int place = 0;   // In the lane's number along `dim`.
    int source = 0;  // In its number along `axis`.

    auto operator<=>(const Bit&) const = default;
  };

  ir::Axis* axis = nullptr;
  /// The other bits count as 0: what is made of several lanes is valid if the first of them is.
  std::vector<Bit> bits;

  bool operator==(const HiddenMask&) const = default;
  bool varies_along(int64_t dim) const;
};

class HiddenMasks {
 public:
  /// `valid_lanes` is that of the `Invocation`.
  HiddenMasks(const Function& function, Dimensions& dimensions,
              const std::map<ir::Axis*, ir::Value*>& valid_lanes);

  /// Those of an op's operands, by the dimensions of its `Relation`.
  std::vector<HiddenMask> of(const Op& op, const Relation& relation) const;

 private:
  void visit(const Op& op);
  void reshape(const Op& op, const Relation& relation);
  void collect(const Ids& ids, const std::vector<Ints>& dims, std::vector<HiddenMask>& all) const;

  const Function& function_;
  Dimensions& dimensions_;
  const std::map<ir::Axis*, ir::Value*>& valid_lanes_;
  std::vector<std::vector<HiddenMask>> masks_;  // Of each value, by its dimensions longer than 1.
};

}  // namespace deuteron::triton
