#include "triton/flatten.h"

#include <algorithm>
#include <array>
#include <utility>

#include "triton/typing.h"

namespace deuteron::triton {
namespace {

constexpr int kMostOps = 1 << 17;
constexpr int kMostDepth = 64;

const Type kTarget{.dtype = DType::I32};

/// The blocks of a function. A *join* has several ways in, and so has no one place to be copied to.
struct Graph {
  std::vector<int> order;  // The blocks that can be reached, each after those that lead to it.
  std::vector<int> ways_in;
  std::vector<int> dominator;

  explicit Graph(const Function& function)
      : order{0}, ways_in(function.blocks.size()), dominator(function.blocks.size(), -1) {
    const auto exits = [&](int block) -> auto& {
      return function.blocks[block].ops.back().successors;
    };
    std::vector<int> reached{0};
    for (size_t i = 0; i < reached.size(); ++i) {
      for (const Successor& next : exits(reached[i])) {
        if (ways_in[next.block]++ == 0) reached.push_back(next.block);
      }
    }
    std::vector<int> waiting = ways_in;
    std::vector<size_t> place(function.blocks.size());
    for (size_t i = 0; i < order.size(); ++i) {
      place[order[i]] = i;
      for (const Successor& next : exits(order[i])) {
        int& common = dominator[next.block];
        for (int other = order[i]; common != other;) {
          if (common < 0) common = other;
          int& later = place[common] > place[other] ? common : other;
          if (common != other) later = dominator[later];
        }
        if (--waiting[next.block] == 0) order.push_back(next.block);
      }
    }
    if (order.size() == reached.size()) return;
    throw Error(Code::Unsupported, function.loc,
                fmt("the branches of {} form a loop", function.name))
        .help("write it with scf.for or scf.while, as Triton does");
  }
};

/// Copies one call of a function.
///
/// A branch to a join, or a return, only notes its target and its values in the *state*, which
/// `if`s pass on. The join follows the block that dominates it, under a test of the target.
class Inliner {
 public:
  struct Shared {
    const Module& module;
    Function flat;
    int ops = 0;
    int depth = 0;
  };

  Inliner(Shared& shared, const Function& function)
      : shared_(shared),
        flat_(shared.flat),
        function_(function),
        graph_(function),
        copies_(function.values.size(), -1),
        definitions_(function.values.size()) {}

  Ids run(Block& out, const Ids& arguments) {
    bind(function_.body().args, arguments);
    if (graph_.order.size() == 1) {
      copy_ops(function_.body(), out);
      return copies_of(function_.body().ops.back(), function_.body().ops.back().operands);
    }
    loc_ = function_.loc;
    slots_.resize(function_.blocks.size());
    for (size_t block = 0; block < function_.blocks.size(); ++block) {
      numbers_.push_back(add(out, "arith.constant", {}, kTarget));
      out.ops.back().constant = static_cast<int64_t>(block);
    }
    Ids state{numbers_[0]};
    for (const int block : graph_.order) {
      if (block != 0 && graph_.ways_in[block] == 1) continue;
      slots_[block] = state.size();
      // Nothing branches to the first block, so its number and its slots serve for returning.
      for (const Type& type :
           block == 0 ? function_.results : types_of(function_, function_.blocks[block].args))
        state.push_back(add(out, "ub.poison", {}, type));
    }
    copy_block(0, out, state);
    return {state.begin() + 1, state.begin() + 1 + std::ssize(function_.results)};
  }

 private:
  void count(const Op& op) const {
    if (++shared_.ops <= kMostOps) return;
    throw Error(Code::Limit, op.loc, fmt("this Triton code has more than {} ops", kMostOps))
        .help("unroll less, or use loops in place of calls");
  }

  void append(Block& out, Op op) const {
    count(op);
    out.ops.push_back(std::move(op));
  }

  Id add(Block& out, std::string_view name, Ids operands, const Type& type) {
    append(out, {find_op(name), std::move(operands), {flat_.add_value(type)}});
    out.ops.back().loc = loc_;
    return out.ops.back().results[0];
  }

  template <typename Action>
  void deeper(const Loc& loc, const Action& action) {
    if (++shared_.depth > kMostDepth) {
      throw Error(Code::Limit, loc, "calls, loops and branches are nested too deeply")
          .help("a Triton function cannot call itself");
    }
    action();
    --shared_.depth;
  }

  /// What `action` binds is forgotten afterwards.
  template <typename Action>
  void in_region(const Loc& loc, const Action& action) {
    const size_t known = bound_.size();
    deeper(loc, action);
    for (; bound_.size() > known; bound_.pop_back()) copies_[bound_.back()] = -1;
  }

  void bind(const Ids& originals, const Ids& copies) {
    for (size_t i = 0; i < originals.size(); ++i)
      copies_[bound_.emplace_back(originals[i])] = copies[i];
  }

  Ids define(const Ids& originals) {
    Ids copies;
    for (const Id id : originals)
      copies.push_back(flat_.add_value(function_.type(id), function_.values[id].name));
    bind(originals, copies);
    return copies;
  }

  Ids copies_of(const Op& user, Ids ids) const {
    for (Id& id : ids) {
      id = copies_[id];
      if (id >= 0) continue;
      throw Error(Code::Name, user.loc, "this uses a value that not every way here defines")
          .help("pass it as an argument of the block");
    }
    return ids;
  }

  void copy_ops(const Block& block, Block& out) {
    for (const Op& op : block.ops) {
      if (op.form() == Form::Call) {
        inline_call(op, out);
      } else if (!is_terminator(op.form()) && !reduce_by_dimension(op, out)) {
        Op made = copy(op, copies_of(op, op.operands));
        made.results = define(op.results);
        append(out, std::move(made));
      }
      for (const Id result : op.results) definitions_[result] = &op;
    }
  }

  /// All but the results.
  Op copy(const Op& op, Ids operands) {
    Op made{op.info, std::move(operands), {}, op.words, op.attributes, op.constant, op.numbers};
    made.loc = op.loc;
    for (const Block& region : op.regions) {
      in_region(op.loc, [&] {
        Block block{define(region.args)};
        copy_ops(region, block);
        block.yields = copies_of(op, region.yields);
        made.regions.push_back(std::move(block));
      });
    }
    return made;
  }

  void inline_call(const Op& call, Block& out) {
    const Function* callee = shared_.module.find(call.words[0]);
    if (callee == nullptr) {
      throw Error(Code::Name, call.loc, fmt("the module has no function {}", call.words[0]))
          .help("give the whole module");
    }
    require_types(call, "its operands", types_of(function_, call.operands),
                  types_of(*callee, callee->body().args));
    require_types(call, "its results", types_of(function_, call.results), callee->results);
    count(call);
    deeper(call.loc, [&] {
      bind(call.results, Inliner(shared_, *callee).run(out, copies_of(call, call.operands)));
    });
  }

  /// Triton flattens a tile to reduce all of it, which would mix masked lanes with valid ones.
  bool reduce_by_dimension(const Op& op, Block& out) {
    if (op.form() != Form::Reduce || op.operands.size() != 1) return false;
    const Op* reshape = definitions_[op.operands[0]];
    if (reshape == nullptr || reshape->form() != Form::Reshape ||
        function_.type(op.operands[0]).rank() != 1 ||
        function_.type(reshape->operands[0]).rank() == 0)
      return false;
    Id tile = copies_of(op, reshape->operands)[0];
    for (Type type = flat_.type(tile); type.rank() > 0;) {
      Op step = copy(op, {tile});
      type.shape.pop_back();
      step.numbers = {type.rank()};
      step.results = {tile = flat_.add_value(type, function_.values[op.results[0]].name)};
      append(out, std::move(step));
    }
    bind(op.results, {tile});
    return true;
  }

  void copy_block(int number, Block& out, Ids& state) {
    const Block& block = function_.blocks[number];
    copy_ops(block, out);
    const Op& exit = block.ops.back();
    if (exit.form() == Form::Return) {
      note_target(0, copies_of(exit, exit.operands), state);
    } else if (exit.successors.size() == 1) {
      deeper(exit.loc, [&] { jump(exit, 0, out, state); });
    } else {
      branch(exit, copies_of(exit, exit.operands)[0], out, state,
             [&](int arm, Block& region, Ids& inner) { jump(exit, arm, region, inner); });
    }
    for (const int join : graph_.order) {
      if (graph_.dominator[join] != number || graph_.ways_in[join] == 1) continue;
      const Id is_next =
          add(out, "arith.cmpi", {state[0], numbers_[join]}, kTarget.with(DType::Bool));
      out.ops.back().words = {"eq"};
      branch(exit, is_next, out, state, [&](int arm, Block& region, Ids& inner) {
        if (arm != 0) return;
        bind(function_.blocks[join].args,
             {inner.begin() + static_cast<ptrdiff_t>(slots_[join]), inner.end()});
        copy_block(join, region, inner);
      });
    }
  }

  void note_target(int block, const Ids& values, Ids& state) const {
    state[0] = numbers_[block];
    std::ranges::copy(values, state.begin() + static_cast<ptrdiff_t>(slots_[block]));
  }

  void jump(const Op& exit, int arm, Block& out, Ids& state) {
    const Successor& next = exit.successors[arm];
    const Ids values = copies_of(exit, next.operands);
    if (graph_.ways_in[next.block] > 1) return note_target(next.block, values, state);
    bind(function_.blocks[next.block].args, values);
    copy_block(next.block, out, state);
  }

  void branch(const Op& exit, Id condition, Block& out, Ids& state,
              const std::function<void(int, Block&, Ids&)>& fill) {
    Op op{.info = find_op("scf.if"), .operands = {condition}, .loc = exit.loc};
    op.regions.resize(2);
    std::array<Ids, 2> states{state, state};
    for (const int arm : {0, 1})
      in_region(exit.loc, [&] { fill(arm, op.regions[arm], states.at(arm)); });
    for (size_t i = 0; i < state.size(); ++i) {
      state[i] = states[0][i];
      if (states[0][i] == states[1][i]) continue;
      for (const int arm : {0, 1}) op.regions[arm].yields.push_back(states.at(arm)[i]);
      state[i] = op.results.emplace_back(flat_.add_value(Type(flat_.type(state[i]))));
    }
    append(out, std::move(op));
  }

  Shared& shared_;
  Function& flat_;
  const Function& function_;
  Graph graph_;
  Ids copies_;  // -1 for a value that cannot be used here.
  Ids bound_;
  std::vector<const Op*> definitions_;
  Ids numbers_;                // A constant for each block.
  std::vector<size_t> slots_;  // Where the state holds a join's arguments.
  Loc loc_;
};

void check_parameters(const Function& entry) {
  const std::vector<Type> types = types_of(entry, entry.body().args);
  for (size_t i = 0; i < types.size(); ++i) {
    const size_t rank = types[i].block.size();
    bool is_whole = types[i].is_number() || types[i].shape.empty();
    for (size_t j = 1; j <= 2 * rank; ++j)
      is_whole &= i + j < types.size() &&
                  types[i + j] == Type{.dtype = j <= rank ? DType::I32 : DType::I64};
    if (is_whole) continue;
    throw Error(Code::Type, entry.loc,
                fmt("no caller can pass the parameter {}", entry.values[entry.body().args[i]].name))
        .help("a pointer is a scalar, and i32 sizes and i64 strides follow a descriptor");
  }
}

/// Such as the reshape before a reduction of a whole tile.
void remove_unused(Block& block, std::vector<bool>& is_used) {
  for (const Id id : block.yields) is_used[id] = true;
  std::vector<Op> kept;
  for (auto op = block.ops.rbegin(); op != block.ops.rend(); ++op) {
    if (op->form() <= Form::Reshape && !is_used[op->results[0]]) continue;
    for (Block& region : op->regions) remove_unused(region, is_used);
    for (const Id id : op->operands) is_used[id] = true;
    kept.push_back(std::move(*op));
  }
  block.ops.assign(std::make_move_iterator(kept.rbegin()), std::make_move_iterator(kept.rend()));
}

}  // namespace

Function flatten(const Module& module) {
  const Function& entry = module.entry();
  check_parameters(entry);
  Inliner::Shared shared{module, {.name = entry.name, .results = entry.results, .loc = entry.loc}};
  Block body;
  for (const Id id : entry.body().args)
    body.args.push_back(shared.flat.add_value(entry.type(id), entry.values[id].name));
  body.yields = Inliner(shared, entry).run(body, body.args);
  std::vector<bool> is_used(shared.flat.values.size());
  remove_unused(body, is_used);
  shared.flat.blocks.push_back(std::move(body));
  return std::move(shared.flat);
}

}  // namespace deuteron::triton
