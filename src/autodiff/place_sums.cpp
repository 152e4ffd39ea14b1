#include "autodiff/place_sums.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "autodiff/exact_sums.h"
#include "autodiff/jagged_stores.h"
#include "autodiff/move_sums.h"
#include "autodiff/partial_sums.h"
#include "autodiff/reorder_loops.h"
#include "autodiff/share_operands.h"
#include "autodiff/short_sums.h"
#include "autodiff/side_kernels.h"
#include "autodiff/vector_scatters.h"
#include "passes/access_facts.h"
#include "passes/effects.h"
#include "passes/integer_facts.h"
#include "passes/simplify.h"
#include "support/math.h"

namespace deuteron::autodiff {

using namespace ir;

namespace {

// More contributions than this that may meet use atomics, rather than a launch each.
constexpr size_t kMostTurns = 4;
// The sums of a longer slice, and of one without a bound, do not stay on chip.
constexpr int64_t kLongestCarriedSlice = 65536;

/// Contributions, by their places, that go to one kernel.
struct Group {
  std::vector<size_t> leaders;  // One for each nest that is to be reordered.
  std::vector<size_t> members;  // Those too.
  std::vector<size_t> guests;   // They move into the first leader's loop.
};

bool writes_other_memory(const BoundKernel& bound) {
  return std::ranges::any_of(accesses_under(bound.kernel.root), [&](Access access) {
    return access.writes() && bound.buffer_of(access.tensor()).kind != Buffer::Kind::Sum;
  });
}

bool works_lane_by_lane(const Kernel& kernel) {
  return std::ranges::all_of(kernel.body().ops, [](const Op* op) {
    return op->kind <= OpKind::Broadcast || is_access(op->kind);
  });
}

std::vector<Nest> nests_of(const BoundKernel& bound) {
  const Uses uses(bound.kernel);
  std::vector<Nest> nests;
  for (Op* op : contributions_of(bound)) nests.emplace_back(reach_of(uses, {op}));
  return nests;
}

bool has_dots(const Nest& nest) { return Cone({nest.reach.access.value()}).has(OpKind::Dot); }

bool has_long_slice(const Value* value) {
  return std::ranges::any_of(value->type.axes,
                             [](const Axis* axis) { return axis->block > kLongestCarriedSlice; });
}

bool carries_long_slice(const Kernel& kernel) {
  return std::ranges::any_of(ops_of_kind(kernel.root, OpKind::For), [](const Op* loop) {
    return std::ranges::any_of(loop->results, has_long_slice);
  });
}

/// Whether a branch picks the nest for some iterations, so that its like can share a launch.
bool is_alternative(const Nest& nest) {
  const std::vector<Range> all = nest.parallel_ranges();
  const auto end = nest.reach.scopes.begin() + std::ssize(nest.parts);
  return std::any_of(nest.reach.scopes.begin(), end, std::mem_fn(&Scope::is_branch)) &&
         std::ranges::all_of(all, has_given_bounds) && has_dots(nest);
}

bool have_same_ranges(const Nest& a, const Nest& b) {
  return std::ranges::equal(
      a.parallel_ranges(), b.parallel_ranges(), [](const Range& x, const Range& y) {
        return x.begin == y.begin && x.end == y.end && x.axis == y.axis && x.step == y.step;
      });
}

/// Whether the innermost loop of `outer` is that of `inner`, or lies round it.
bool encloses(const Nest& outer, const Nest& inner) {
  return std::ranges::count(inner.reach.scopes, outer.innermost(), &Scope::op) > 0;
}

/// Whether `guest` comes from the loop of `leader`, where it needs a dot that the leader does too.
bool shares_a_dot(const Nest& leader, const Nest& guest) {
  Op* loop = leader.innermost();
  if (loop->kind != OpKind::For) return false;
  const Cone own({leader.reach.access.value()});
  std::vector<Value*> values{guest.reach.access.value()};
  const Cone outer(values);
  bool reaches_loop = false;
  for (Op* op : outer.ops()) walk(op, [&](const Op* inner) { reaches_loop |= inner == loop; });
  values = loop->regions[0].yields;
  const Cone inner(values);
  return reaches_loop && std::ranges::any_of(loop->regions[0].ops, [&](const Op* op) {
           return op->kind == OpKind::Dot && own.has(op) && inner.has(op);
         });
}

/// A guest takes atomic adds only because the root's last range has several tiles. If one tile of
/// at most `widest` lanes can hold all of that range, gives it that block size.
void make_one_tile(Kernel& kernel, int64_t widest) {
  const Range range = ranges(kernel.root).back();
  const int64_t block = next_power_of_two(std::min(known_length(range).high, 2 * widest + 1));
  if (is_free(range.axis) && (block == widest || block == widest / 2) &&
      block >= range.axis->min_block &&
      (range.axis->max_block == 0 || block <= range.axis->max_block) &&
      has_narrow_dots(kernel, widest)) {
    range.axis->block = block;
  }
}

/// The first group keeps the forward's loop order, but for sums over the root.
std::vector<Group> groups_of(const std::vector<Nest>& nests, bool allows_atomics) {
  std::vector<Group> groups(1);
  std::vector<size_t> plain;
  for (size_t i = 0; i < nests.size(); ++i) {
    const Nest& nest = nests[i];
    if (!nest.has_sums()) {
      plain.push_back(i);
      continue;
    }
    const auto is_twin = [&](size_t leader) {
      return nests[leader].innermost() == nest.innermost() && nests[leader].parts == nest.parts &&
             has_dots(nests[leader]) == has_dots(nest);
    };
    const auto is_like = [&](const Group& group) {
      return !group.leaders.empty() && is_alternative(nest) &&
             is_alternative(nests[group.leaders[0]]) &&
             have_same_ranges(nest, nests[group.leaders[0]]) &&
             std::ranges::none_of(group.leaders, [&](size_t it) {
               return encloses(nests[it], nest) || encloses(nest, nests[it]);
             });
    };
    auto group = std::ranges::find_if(
        groups, [&](const Group& it) { return std::ranges::any_of(it.leaders, is_twin); });
    if (group == groups.end()) {
      group = std::ranges::find_if(groups, is_like);
      if (group == groups.end()) group = groups.emplace(group);
      group->leaders.push_back(i);
    }
    group->members.push_back(i);
  }
  for (const size_t i : plain) {
    const auto hosts = [&](const Group& group) {
      return allows_atomics && group.leaders.size() == 1 &&
             shares_a_dot(nests[group.leaders[0]], nests[i]);
    };
    const auto in_same_pass = [&](const Group& group) {
      return !group.leaders.empty() &&
             nests[group.leaders[0]].innermost()->kind == OpKind::Parallel &&
             has_dots(nests[group.leaders[0]]) == has_dots(nests[i]) &&
             !has_long_slice(nests[group.leaders[0]].reach.access.value());
    };
    auto group = std::ranges::find_if(groups, hosts);
    if (group != groups.end()) {
      group->guests.push_back(i);
      continue;
    }
    group = std::ranges::find_if(groups, in_same_pass);
    (group != groups.end() ? *group : groups[0]).members.push_back(i);
  }
  return groups;
}

class Placer {
 public:
  Placer(std::vector<Target> targets, std::vector<Scratch>& scratch, const Request& request)
      : targets_(std::move(targets)), scratch_(scratch), request_(request) {}

  std::vector<Step> run(BoundKernel bound) {
    fold_repeated_dimensions(bound);
    gather_sums(bound);
    if (writes_other_memory(bound)) {
      finish(std::move(bound));
    } else {
      share_out(bound);
    }
    return std::move(steps_);
  }

 private:
  void add_plain(std::vector<BoundKernel> kernels) {
    for (BoundKernel& kernel : kernels) steps_.push_back({std::move(kernel)});
  }

  void share_out(BoundKernel& bound) {
    std::vector<Op*> loops;
    for (const Nest& nest : nests_of(bound)) {
      if (nest.has_sums() && nest.innermost()->kind == OpKind::For &&
          std::ranges::count(loops, nest.innermost()) == 0) {
        loops.push_back(nest.innermost());
      }
    }
    if (!loops.empty()) add_plain(share_operands(bound, scratch_, loops));

    std::vector<Group> groups = groups_of(nests_of(bound), !request_.deterministic);
    std::vector<size_t>& rest = groups[0].members;
    for (size_t i = 1; i < groups.size(); ++i) {
      Group& group = groups[i];
      const bool had_guests = !group.guests.empty();
      const bool sends_guests_away =
          had_guests && has_short_sums(with_only(bound, group.guests).kernel, request_.widest_dot);
      if (!sends_guests_away && reorder(bound, group)) continue;
      rest.insert(rest.end(), group.guests.begin(), group.guests.end());
      group.guests.clear();
      if (!had_guests || !reorder(bound, group))
        rest.insert(rest.end(), group.members.begin(), group.members.end());
    }
    if (rest.empty()) return;
    BoundKernel plain = with_only(bound, rest);
    std::optional<Regrouped> regrouped =
        request_.deterministic ? std::nullopt : scatter_vectors(plain, scratch_);
    if (!regrouped) return finish(std::move(plain));
    steps_.push_back({std::move(regrouped->clear)});
    steps_.push_back({std::move(plain)});
    finish(std::move(regrouped->total));
  }

  bool reorder(const BoundKernel& whole, const Group& group) {
    BoundKernel bound = whole.clone();
    const std::vector<Op*> all = contributions_of(bound);
    std::vector<Op*> others;
    for (size_t i = 0; i < all.size(); ++i) {
      if (std::ranges::count(group.members, i) + std::ranges::count(group.guests, i) == 0)
        others.push_back(all[i]);
    }
    remove_ops(bound.kernel, others);
    const auto nest_of = [&](size_t i) { return Nest(reach_of(Uses(bound.kernel), {all[i]})); };
    for (const size_t guest : group.guests) {
      if (!scatter_sum(bound.kernel, all[guest], nest_of(group.leaders[0]).innermost()))
        return false;
    }
    std::vector<Nest> nests;
    for (const size_t leader : group.leaders) nests.push_back(nest_of(leader));
    const int64_t chunks = chunk_count(bound, nests[0], request_.processor_count);
    auto earlier = reorder_loops(bound, scratch_, nests, chunks);
    if (earlier && carries_long_slice(bound.kernel)) spread_slices(bound);
    if (!earlier || carries_long_slice(bound.kernel)) return false;
    add_plain(std::move(*earlier));
    if (!group.guests.empty()) make_one_tile(bound.kernel, request_.widest_dot);
    separate_products(bound.kernel);
    std::optional<BoundKernel> total = add_parts_later(bound, scratch_);
    finish(std::move(bound));
    if (total) finish(std::move(*total));
    return true;
  }

  int index_of(const BoundKernel& bound, const Reach& reach) const {
    return bound.buffer_of(reach.access.tensor()).index;
  }

  /// The places of the contributions, by the base that they add to.
  std::map<int, std::vector<size_t>> by_base(const BoundKernel& bound,
                                             const std::vector<Nest>& nests) const {
    std::map<int, std::vector<size_t>> places;
    for (size_t i = 0; i < nests.size(); ++i)
      places[targets_[index_of(bound, nests[i].reach)].base].push_back(i);
    return places;
  }

  bool is_exclusive(const BoundKernel& bound, const Reach& reach) const {
    return reach.is_exclusive() && !targets_[index_of(bound, reach)].overlaps;
  }

  /// Those of `places` that may meet an earlier one. The ones that fill a box count as earliest.
  static std::vector<size_t> late_comers(const std::vector<Nest>& nests,
                                         std::vector<size_t> places) {
    std::stable_partition(places.begin(), places.end(),
                          [&](size_t i) { return nests[i].reach.fills_box; });
    std::vector<size_t> kept;
    std::vector<size_t> late;
    for (const size_t i : places) {
      const Reach& own = nests[i].reach;
      const auto is_apart = [&](size_t k) {
        return nests[k].reach.access.tensor() == own.access.tensor() &&
               are_disjoint(nests[k].reach.box, own.box);
      };
      (std::ranges::all_of(kept, is_apart) ? kept : late).push_back(i);
    }
    return late;
  }

  /// Moves to a kernel of their own the contributions that need atomics only because of others.
  std::optional<BoundKernel> take_late_comers(BoundKernel& bound) const {
    const std::vector<Nest> nests = nests_of(bound);
    const auto is_running = [&](Access access) {
      return bound.buffer_of(access.tensor()).kind == Buffer::Kind::Running;
    };
    if (std::ranges::any_of(accesses_under(bound.kernel.root), is_running)) return std::nullopt;
    std::vector<size_t> moved;
    for (const auto& entry : by_base(bound, nests)) {
      const std::vector<size_t> late = late_comers(nests, entry.second);
      const auto is_alone = [&](size_t i) { return is_exclusive(bound, nests[i].reach); };
      if (late.size() < kMostTurns && std::ranges::all_of(entry.second, is_alone))
        moved.insert(moved.end(), late.begin(), late.end());
    }
    if (moved.empty()) return std::nullopt;
    BoundKernel later = with_only(bound, moved);
    remove_ops(later.kernel, ops_of_kind(later.kernel.root, OpKind::Store));
    std::vector<Op*> ops;
    for (const size_t i : moved) ops.push_back(nests[i].reach.access.op);
    remove_ops(bound.kernel, ops);
    return later;
  }

  Write write_of(BoundKernel& bound, const std::vector<Nest>& nests,
                 const std::vector<size_t>& places) {
    const Reach& first = nests[places[0]].reach;
    const int index = index_of(bound, first);
    const auto is_alone = [&](size_t i) { return is_exclusive(bound, nests[i].reach); };
    if (std::ranges::all_of(places, is_alone) && late_comers(nests, places).empty()) {
      std::vector<Box> boxes;
      for (const size_t i : places) {
        if (nests[i].reach.fills_box) boxes.push_back(nests[i].reach.box);
      }
      return covers(boxes, first.access.tensor()) ? Write::Covering : Write::Exclusive;
    }
    if (places.size() > 1 || request_.deterministic || !targets_[index].is_empty)
      return Write::Colliding;
    auto check = store_if_ranges_tile(bound, scratch_, first, request_.processor_count);
    if (!check) return Write::Colliding;
    steps_.push_back({std::move(*check), {{index, Write::Final}}});
    return Write::Final;
  }

  void refuse_unordered_sums(const BoundKernel& bound) const {
    const Uses uses(bound.kernel);
    for (Op* op : ops_of_kind(bound.kernel.root, OpKind::Atomic)) {
      if (bound.buffer_of(Access{op}.tensor()).kind != Buffer::Kind::Running ||
          op->get<std::string>("update") != "add") {
        continue;
      }
      // A block runs its own loops in order.
      const Reach reach = reach_of(uses, {op});
      bool is_ordered = reach.has_lanes_apart;
      for (size_t i = 0; i < reach.scopes.size(); ++i)
        is_ordered &= !reach.scopes[i].is_root() || reach.parts[i] == Part::Apart;
      if (is_ordered) continue;
      throw Error(
          Code::Gradient, op->loc,
          "there is no deterministic backward for a tensor that the kernel writes, and that "
          "several iterations load")
          .help("write to a new tensor, or switch torch.use_deterministic_algorithms off");
    }
  }

  void finish(BoundKernel bound) {
    simplify(bound.kernel);
    std::optional<BoundKernel> later = take_late_comers(bound);
    if (works_lane_by_lane(bound.kernel) && !writes_other_memory(bound)) spread_slices(bound);
    const std::vector<Nest> nests = nests_of(bound);
    std::map<int, Write> writes;
    std::vector<int> exact;
    for (const auto& entry : by_base(bound, nests)) {
      const Write write = write_of(bound, nests, entry.second);
      for (const size_t i : entry.second) {
        const int index = index_of(bound, nests[i].reach);
        if (request_.deterministic && write == Write::Colliding) {
          exact.push_back(index);
        } else {
          writes[index] = write;
        }
      }
      for (Target& target : targets_) target.is_empty &= target.base != entry.first;
    }
    if (request_.deterministic) refuse_unordered_sums(bound);
    ExactSums sums = exact.empty() ? ExactSums{} : sum_exactly(bound, scratch_, exact, targets_);
    std::ranges::move(sums.before, std::back_inserter(steps_));
    steps_.push_back({std::move(bound), std::move(writes)});
    std::ranges::move(sums.after, std::back_inserter(steps_));
    if (later) finish(std::move(*later));
  }

  std::vector<Target> targets_;
  std::vector<Scratch>& scratch_;
  const Request& request_;
  std::vector<Step> steps_;
};

}  // namespace

std::vector<Step> place_sums(BoundKernel backward, std::vector<Target> targets,
                             std::vector<Scratch>& scratch, const Request& request) {
  return Placer(std::move(targets), scratch, request).run(std::move(backward));
}

}  // namespace deuteron::autodiff
