#include "passes/orient_dots.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "ir/rewrite.h"
#include "passes/access_facts.h"
#include "passes/simplify.h"

namespace deuteron {

using namespace ir;

namespace {

// Fewer rows than this leave the tensor cores idle.
constexpr int64_t kLeastRows = 64;

bool is_matrix(const Value* value) { return value->type.rank() == 2; }

bool is_short(const Axis* axis) {
  const int64_t lanes = axis->block > 0 ? axis->block : axis->size_hint;
  return lanes > 0 && lanes < kLeastRows;
}

/// Calls `visit(use, result)` for each operand or yield that lies as a result of the op does.
void for_each_tie(Op* op, const std::function<void(Value*&, Value*)>& visit) {
  const auto tie = [&](Value*& use, Value* result) {
    if (is_matrix(use) && is_matrix(result)) visit(use, result);
  };
  if (is_pointwise(op->kind) || op->kind == OpKind::Broadcast) {
    for (Value*& operand : op->operands) tie(operand, op->result());
  } else if (op->kind == OpKind::Dot) {
    tie(op->operands[2], op->result());
  } else if (op->kind == OpKind::For || op->kind == OpKind::If) {
    for (size_t i = 0; i < op->results.size(); ++i) {
      if (op->kind == OpKind::For) tie(Loop{op}.init(i), op->results[i]);
      for (Region& region : op->regions) tie(region.yields[i], op->results[i]);
    }
  }
}

/// Finds the tiles whose second dimension should become their first.
class Orientation {
 public:
  explicit Orientation(const Kernel& kernel) : uses_(kernel) {
    std::vector<Op*> dots = ops_of_kind(kernel.root, OpKind::Dot);
    std::erase_if(dots, [](const Op* dot) {
      return !is_matrix(dot->result()) || !is_half(dot->operands[0]->dtype());
    });
    if (dots.empty()) return;
    link(kernel, dots);
    for (const Op* dot : dots) {
      if (!places_.contains(dot->result())) add_group(dot->result());
    }
    for (const Op* dot : dots) add_feeds(dot, dots);
    for (Group& group : groups_) decide(group);
    for (Group& group : groups_) {
      const int rows = group.rows < 0 && group.feeds.empty() ? rows_in_memory(group) : -1;
      if (rows >= 0 && !is_short(group.tiles[0]->type.axes[rows])) group.rows = rows;
    }
  }

  std::set<const Value*> turned() const {
    std::set<const Value*> tiles;
    for (const auto& [tile, place] : places_) {
      const Group& group = groups_[place.group];
      if (group.is_consistent && group.rows >= 0 && group.rows != place.parity) tiles.insert(tile);
    }
    return tiles;
  }

 private:
  /// Dimension d of a tile is dimension `d ^ parity` of its group.
  struct Place {
    size_t group;
    int parity;
  };
  struct Feed {
    const Op* dot;
    int operand;
    int kept;  // The group's dimension that the dot does not sum over.
  };
  struct Group {
    std::vector<Value*> tiles;
    std::vector<Feed> feeds;
    int rows = -1;  // The dimension that should come first, once that is decided.
    bool is_consistent = true;
  };
  using Links = std::map<const Value*, std::vector<std::pair<Value*, int>>>;

  /// Links each tile that follows from a dot with those that follow from it, both ways.
  void link(const Kernel& kernel, const std::vector<Op*>& dots) {
    Links forward;
    walk(kernel.root, [&](Op* op) {
      const bool transposes = op->kind == OpKind::Broadcast && op->get<Ints>("dims") == Ints{1, 0};
      for_each_tie(op, [&](Value*& use, Value* result) {
        forward[use].emplace_back(result, transposes ? 1 : 0);
      });
      for (size_t i = 0; op->kind == OpKind::For && i < op->results.size(); ++i)
        forward[op->results[i]].emplace_back(Loop{op}.carried(i), 0);
    });
    std::set<const Value*> seen;
    std::vector<Value*> pending;
    pending.reserve(dots.size());
    for (const Op* dot : dots) pending.push_back(dot->result());
    while (!pending.empty()) {
      Value* tile = pending.back();
      pending.pop_back();
      if (!seen.insert(tile).second) continue;
      for (const auto& [next, parity] : forward[tile]) {
        links_[tile].emplace_back(next, parity);
        links_[next].emplace_back(tile, parity);
        pending.push_back(next);
      }
    }
  }

  void add_group(Value* first) {
    places_[first] = {groups_.size(), 0};
    Group group{{first}};
    for (size_t i = 0; i < group.tiles.size(); ++i) {
      const Place place = places_.at(group.tiles[i]);
      for (const auto& [next, parity] : links_[group.tiles[i]]) {
        const auto [known, is_new] =
            places_.try_emplace(next, Place{place.group, place.parity ^ parity});
        if (is_new) group.tiles.push_back(next);
        group.is_consistent &= known->second.parity == (place.parity ^ parity);
      }
    }
    groups_.push_back(std::move(group));
  }

  void add_feeds(const Op* dot, const std::vector<Op*>& dots) {
    for (const int i : {0, 1}) {
      const auto found = places_.find(dot->operands[i]);
      if (found == places_.end()) continue;
      const Place place = found->second;
      const auto is_source = [&](const Op* other) {
        return places_.at(other->result()).group == place.group &&
               uses_.parent(other) == uses_.parent(dot);
      };
      if (place.group != places_.at(dot->result()).group && std::ranges::any_of(dots, is_source))
        groups_[place.group].feeds.push_back({dot, i, i ^ place.parity});
    }
  }

  /// A dot that adds to a carry counts for more: its rows stay with their threads for a whole loop.
  void decide(Group& group) {
    if (!group.is_consistent || group.feeds.empty()) return;
    std::array<int, 2> votes{};
    for (const Feed& feed : group.feeds) {
      if (!is_short(feed.dot->result()->type.axes[feed.operand]))
        votes.at(feed.kept) += feed.dot->operands[2]->owner != nullptr ? 3 : 2;
    }
    if (votes[0] + votes[1] == 0) return;
    if (group.rows < 0) group.rows = votes[1] > votes[0] ? 1 : 0;
    for (const Feed& feed : group.feeds) {
      const Place place = places_.at(feed.dot->result());
      Group& fed = groups_[place.group];
      if (fed.rows >= 0) continue;
      if (feed.kept == group.rows) {
        fed.rows = feed.operand ^ place.parity;
      } else if (fed.feeds.empty()) {
        fed.rows = rows_in_memory(fed);
      }
    }
  }

  /// The dimension of a group that is not contiguous where it is written, or -1.
  int rows_in_memory(const Group& group) const {
    for (const Value* tile : group.tiles) {
      for (Op* user : uses_.of(tile)) {
        const bool is_written = is_access(user->kind) && Access{user}.value() == tile;
        const int dim = is_written ? contiguous_dim({user}) : -1;
        if (dim >= 0) return (1 - dim) ^ places_.at(tile).parity;
      }
    }
    return -1;
  }

  Uses uses_;
  Links links_;
  std::map<const Value*, Place> places_;
  std::vector<Group> groups_;
};

/// Changes the types of tiles, and transposes each operand that then lies the wrong way.
class Turner {
 public:
  Turner(Kernel& kernel, std::set<const Value*> turned)
      : kernel_(kernel), uses_(kernel), turned_(std::move(turned)) {}

  void visit(Region& region) {
    for (Value* arg : region.args) turn(arg);
    rebuild(kernel_, region, [&](Op* op, Builder& builder) {
      for (Region& inner : op->regions) visit(inner);
      std::set<Value* const*> wanted;  // The uses that must lie the new way.
      for_each_tie(op, [&](Value*& use, const Value* result) {
        if (turned_.contains(result)) wanted.insert(&use);
      });
      if (op->kind == OpKind::Dot && turned_.contains(op->result())) {
        std::swap(op->operands[0], op->operands[1]);
        wanted.insert({op->operands.data(), &op->operands[1]});
      }
      if (is_access(op->kind) && Access{op}.writes() && turned_.contains(Access{op}.value()))
        turn_write(op, wanted);
      adapt(op->operands, wanted, builder);
      for (Region& inner : op->regions) adapt(inner.yields, wanted, {kernel_, inner.ops, op->loc});
      for (Value* result : op->results) turn(result);
      builder.append(op);
    });
  }

 private:
  void turn(Value* tile) const {
    if (turned_.contains(tile)) std::ranges::reverse(tile->type.axes);
  }

  /// It takes its value as that lies, unless its result is needed.
  void turn_write(Op* op, std::set<Value* const*>& wanted) const {
    if (op->kind == OpKind::Atomic && !uses_.of(op->result()).empty()) return;
    for (Value*& operand : op->operands) {
      if (is_matrix(operand)) wanted.insert(&operand);
    }
    for (int64_t& dim : std::get<Ints>(op->attrs.at("dims"))) dim = dim < 0 ? dim : 1 - dim;
    for (Value* result : op->results) std::ranges::reverse(result->type.axes);
  }

  void adapt(std::vector<Value*>& uses, const std::set<Value* const*>& wanted,
             Builder builder) const {
    for (Value*& use : uses) {
      if (wanted.contains(&use) != turned_.contains(use))
        use = builder.broadcast(use, {use->type.axes[1], use->type.axes[0]}, {1, 0});
    }
  }

  Kernel& kernel_;
  const Uses uses_;
  std::set<const Value*> turned_;
};

}  // namespace

void orient_dots(Kernel& kernel) {
  std::set<const Value*> turned = Orientation(kernel).turned();
  if (std::ranges::all_of(turned, [](const Value* tile) { return tile->is(OpKind::Broadcast); }))
    return;
  Turner(kernel, std::move(turned)).visit(kernel.body());
  simplify(kernel);
}

}  // namespace deuteron
