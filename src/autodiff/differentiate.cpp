// The plan's statements are reversed from the last to the first. Each leaves some for the forward,
// which end by pushing what its reversal needs, and some for the backward, which start by popping
// it.
#include "autodiff/differentiate.h"

#include <algorithm>
#include <utility>

#include "autodiff/bound_slices.h"
#include "autodiff/plan_steps.h"
#include "autodiff/reverse_kernel.h"
#include "autodiff/side_kernels.h"
#include "ir/plan_arithmetic.h"
#include "passes/find_log_sum_exp.h"
#include "passes/masked_lanes.h"
#include "passes/simplify.h"

namespace deuteron::autodiff {
namespace {

using plan::Block;
using plan::Expr;
using plan::integer;
using plan::Statement;
using Kind = Buffer::Kind;

constexpr std::string_view kHelpers = R"(__import__("deuteron._autograd", fromlist=["_"]))";
// Statements after a branch that may return are copied into its arms.
constexpr size_t kMostCopiedStatements = 4096;

void append(Block& block, const Block& more) {
  block.insert(block.end(), more.begin(), more.end());
}

bool may_return(const Block& block) {
  return std::ranges::any_of(block, [](const Statement& statement) {
    const auto* branch = std::get_if<plan::If>(&statement.action);
    return std::holds_alternative<plan::Return>(statement.action) ||
           (branch != nullptr && (may_return(branch->then_body) || may_return(branch->else_body)));
  });
}

/// Makes nothing follow a `Return`, or a branch with one.
void move_returns_to_end(Block& block, size_t& copied) {
  const auto first =
      std::ranges::find_if(block, [](const Statement& it) { return may_return({it}); });
  if (first == block.end()) return;
  if (auto* branch = std::get_if<plan::If>(&first->action)) {
    if ((copied += block.end() - first) > kMostCopiedStatements) {
      throw Error(Code::Gradient, first->loc, "too many host branches may return early")
          .help("return once, at the end of the kernel");
    }
    for (Block* arm : {&branch->then_body, &branch->else_body}) {
      arm->insert(arm->end(), first + 1, block.end());
      move_returns_to_end(*arm, copied);
    }
  }
  block.erase(first + 1, block.end());
}

/// At the end of each path through `block`, which is before its `Return` if it has one.
void add_at_end(Block& block, const Block& more) {
  if (!may_return(block)) return append(block, more);
  if (auto* branch = std::get_if<plan::If>(&block.back().action)) {
    add_at_end(branch->then_body, more);
    add_at_end(branch->else_body, more);
  } else {
    block.insert(block.end() - 1, more.begin(), more.end());
  }
}

void add_slots(const std::vector<Expr>& exprs, std::set<int>& slots) {
  for (const Expr& expr : exprs) {
    if (expr.kind == plan::ExprKind::Slot) slots.insert(expr.slot);
    add_slots(expr.operands, slots);
  }
}

void add_slots(const std::vector<plan::Result>& results, std::set<int>& slots) {
  for (const plan::Result& result : results) {
    add_slots(std::vector{result.scalar}, slots);
    add_slots(result.items, slots);
  }
}

/// Those that the statements read, leaving aside the bodies of loops and branches.
std::vector<int> scalars_of(const Block& block) {
  std::set<int> slots;
  for (const Statement& statement : block) {
    if (const auto* made = std::get_if<plan::Allocate>(&statement.action)) {
      for (const auto* exprs : {&made->sizes, &made->strides}) add_slots(*exprs, slots);
    } else if (const auto* view = std::get_if<plan::View>(&statement.action)) {
      for (const auto& exprs : {view->sizes, view->strides, {view->offset}})
        add_slots(exprs, slots);
    } else if (const auto* launch = std::get_if<plan::Launch>(&statement.action)) {
      add_slots(launch->scalars, slots);
    } else if (const auto* callback = std::get_if<plan::Callback>(&statement.action)) {
      add_slots(callback->operands, slots);
      for (const plan::Yield* yield : filled_by(callback->result)) add_slots(yield->sizes, slots);
    } else if (const auto* loop = std::get_if<plan::For>(&statement.action)) {
      slots.insert(loop->end.slot);
    } else if (const auto* branch = std::get_if<plan::If>(&statement.action)) {
      slots.insert(branch->condition.slot);
    }
  }
  return {slots.begin(), slots.end()};
}

/// What one statement turns into.
struct Piece {
  Block before;  // In the forward: before it, in its place, and after it.
  Block own;
  Block after;
  Block backward;
  std::set<TensorSlot> taped;
};

class Reverser {
 public:
  Reverser(const plan::Plan& plan, const Block& body, const std::vector<ir::Kernel>& kernels,
           const Request& request)
      : plan_(plan),
        kernels_(kernels),
        request_(request),
        facts_(plan, body, kernels, request.inputs),
        slots_{plan.scalar_slots, plan.tensor_slots},
        forward_(result_.forward, slots_),
        backward_(result_.backward, slots_),
        gradients_(facts_, backward_, narrow_dtype(body)) {}

  Derivative run(const Block& body) {
    plan::Plan& forward = result_.forward;
    plan::Plan& backward = result_.backward;
    forward = {plan_.name,
               0,
               0,
               plan_.scalar_inputs,
               plan_.tensor_inputs,
               {},
               plan_.tunables,
               plan_.tunable_defaults};
    backward.name = plan_.name + "_backward";
    for (const plan::Tunable& tunable : plan_.tunables) backward.tunables.push_back({tunable.name});

    Block statements;
    reverse(body, statements, backward.body, 0);
    forward.body = gradients_.prologue();
    Piece last;
    start(last, body.back().loc);
    backward_.emit(plan::Return{final_gradients()});
    finish(last);
    append(forward.body, last.own);
    append(forward.body, statements);
    append(backward.body, last.backward);
    forward.scalar_slots = backward.scalar_slots = slots_.scalars;
    forward.tensor_slots = backward.tensor_slots = slots_.tensors;
    for (plan::Plan* derived : {&forward, &backward}) {
      std::ranges::copy(bound_slices(*derived, plan_.scalar_inputs, request_.scalars),
                        std::back_inserter(forward.guards));
    }
    return std::move(result_);
  }

 private:
  ir::DType narrow_dtype(const Block& body) const {
    const Statement* last = &body.back();
    while (const auto* branch = std::get_if<plan::If>(&last->action))
      last = &branch->then_body.back();
    const std::set<TensorSlot> outputs = facts_.outputs_of(*last);
    const bool is_half = !outputs.empty() && facts_.base(*outputs.begin()).dtype == ir::DType::F16;
    return is_half ? ir::DType::F16 : ir::DType::BF16;
  }

  plan::Result final_gradients() {
    // Code for an empty tensor is gone, but what it would have read still gets zeros.
    const bool has_empty = std::ranges::any_of(
        facts_.bases(), [](const auto& entry) { return as_int(product(entry.second.sizes)) == 0; });
    plan::Result tuple{plan::Result::Kind::Tuple};
    for (const int wanted : request_.inputs) {
      const auto input = std::ranges::find(plan_.tensor_inputs, wanted, &plan::Input::input);
      if (input != plan_.tensor_inputs.end() && has_empty && gradients_.is_empty(input->slot))
        gradients_.make_summable(input->slot);
      const std::optional<TensorSlot> slot =
          input == plan_.tensor_inputs.end() ? std::nullopt : gradients_.finish(input->slot);
      tuple.items.push_back(slot ? plan::Result{.kind = plan::Result::Kind::Tensor, .tensor = *slot}
                                 : plan::Result{});
    }
    return tuple;
  }

  void start(Piece& piece, const Loc& loc) {
    forward_.loc = backward_.loc = loc;
    backward_.block = &piece.backward;
  }

  /// Joins the forward's statements in `own`, and links the two sides by the tape.
  void finish(Piece& piece) const {
    const std::vector<int> scalars = scalars_of(piece.backward);
    const std::vector<TensorSlot> tensors(piece.taped.begin(), piece.taped.end());
    if (!scalars.empty() || !tensors.empty()) {
      piece.after.push_back({plan::Push{scalars, tensors}, backward_.loc});
      piece.backward.insert(piece.backward.begin(), {plan::Pop{scalars, tensors}, backward_.loc});
    }
    add_at_end(piece.own, piece.after);
    piece.own.insert(piece.own.begin(), piece.before.begin(), piece.before.end());
  }

  void reverse(const Block& block, Block& forward, Block& backward, int depth) {
    for (auto statement = block.rbegin(); statement != block.rend(); ++statement) {
      Piece piece{.own = {*statement}, .after = gradients_.notes_after(*statement)};
      start(piece, statement->loc);
      std::visit([&](const auto& action) { reverse(action, *statement, piece, depth); },
                 statement->action);
      finish(piece);
      forward.insert(forward.begin(), piece.own.begin(), piece.own.end());
      append(backward, piece.backward);
    }
  }

  template <typename Action>
  void reverse(const Action& /*action*/, const Statement& /*statement*/, Piece& /*piece*/,
               int /*depth*/) {}

  void reverse(const plan::Allocate& made, const Statement& /*statement*/, Piece& /*piece*/,
               int /*depth*/) {
    gradients_.release(made.slot);
  }

  // Control flow. Whatever the path, the gradients of older tensors stay in the same buffers.

  void settle(const Statement& statement) {
    for (const TensorSlot base : facts_.named_under(statement)) {
      const bool is_tensor = facts_.base(base).kind != Base::Kind::Object;
      if (is_tensor && facts_.varies_after(base, statement)) gradients_.make_summable(base);
    }
  }

  void reverse_loop(const Block& body, Block& new_body, const Statement& statement, Piece& piece,
                    int depth) {
    settle(statement);
    const Expr rounds = plan::slot_expr(slots_.scalars++, ir::DType::I64);
    plan::For reversed{slots_.scalars++, integer(0), rounds, integer(1)};
    new_body.clear();
    reverse(body, new_body, reversed.body, depth + 1);
    start(piece, statement.loc);
    piece.before.push_back({plan::Assign{rounds.slot, integer(0)}, statement.loc});
    new_body.push_back({plan::Assign{rounds.slot, rounds + integer(1)}, statement.loc});
    if (!reversed.body.empty()) backward_.emit(std::move(reversed));
  }

  void reverse(const plan::For& loop, const Statement& statement, Piece& piece, int depth) {
    reverse_loop(loop.body, std::get<plan::For>(piece.own[0].action).body, statement, piece, depth);
  }

  void reverse(const plan::While& loop, const Statement& statement, Piece& piece, int depth) {
    reverse_loop(loop.body, std::get<plan::While>(piece.own[0].action).body, statement, piece,
                 depth);
  }

  void reverse(const plan::If& branch, const Statement& statement, Piece& piece, int depth) {
    settle(statement);
    const Expr taken = plan::slot_expr(slots_.scalars++, ir::DType::Bool);
    plan::If forward{taken};
    plan::If reversed{taken};
    reverse(branch.then_body, forward.then_body, reversed.then_body, depth + 1);
    reverse(branch.else_body, forward.else_body, reversed.else_body, depth + 1);
    start(piece, statement.loc);
    piece.before.push_back(
        {plan::Assign{taken.slot, cast(branch.condition, ir::DType::Bool)}, statement.loc});
    piece.own[0].action = std::move(forward);
    if (!reversed.then_body.empty() || !reversed.else_body.empty())
      backward_.emit(std::move(reversed));
  }

  // Gradients that come from outside: the caller's, and those of call backs.

  /// Adds `source` to the gradient of an operand with the same sizes.
  void add_tensor(const Operand& operand, const std::vector<Expr>& strides, const Strided& source) {
    const Expr elements = larger(span_of(source.sizes, strides), product(source.sizes));
    BoundKernel bound = empty_kernel(result_.backward.name + "_add", elements, backward_.loc);
    const ir::DType dtype = sum_dtype(source.dtype);
    ir::Tensor* from = add_parameter(bound, {Kind::Scratch, 0}, "gradient", source);
    ir::Tensor* to =
        add_parameter(bound, {Kind::Sum, 0}, "tensor", {-1, dtype, source.sizes, strides});
    const Place place = over_elements(bound, from->sizes);
    ir::Builder builder(bound.kernel, bound.kernel.body().ops, backward_.loc);
    builder.atomic(to, place.indices, {builder.cast(place.load(builder, from), dtype)}, "add",
                   "relaxed");
    Surroundings around{{operand}, {1}, {{}}, {source.slot}};
    write_steps(std::move(bound), around, gradients_, backward_, request_);
  }

  /// The gradient of `base`, which the forward leaves in `slot`.
  TensorSlot given_for(TensorSlot base, TensorSlot slot) {
    std::vector<Derivative::Output>& outputs = result_.outputs;
    std::vector<plan::Input>& inputs = result_.backward.tensor_inputs;
    const size_t at = std::ranges::find(outputs, slot, &Derivative::Output::slot) - outputs.begin();
    if (at == outputs.size()) {
      outputs.push_back({slot, gradients_.final_dtype(base)});
      inputs.push_back({.input = static_cast<int>(at),
                        .slot = slots_.tensors++,
                        .name = "gradient",
                        .dtype = outputs.back().gradient_dtype});
    }
    return inputs[at].slot;
  }

  void reverse(const plan::Return& /*action*/, const Statement& statement, Piece& piece,
               int depth) {
    for (const TensorSlot base : facts_.outputs_of(statement)) {
      check_returned_variable(base, statement);
      const bool is_input = facts_.base(base).kind == Base::Kind::Input;
      TensorSlot slot = base;
      // A relative that another `Return` names may hold the same tensor, and must not take its
      // gradient. So each has slots of its own, which stay empty on the other paths.
      if (depth > 0 && !is_input && facts_.has_relatives(base)) {
        slot = slots_.tensors++;
        piece.before.push_back({plan::Rebind{slot, base}, statement.loc});
      }
      const TensorSlot given = given_for(base, slot);
      if (gradients_.adopt(base, given)) continue;
      const std::pair<Operand, Strided> whole = gradients_.whole(base, given);
      add_tensor(whole.first, is_input ? facts_.base(base).strides : whole.second.strides,
                 whole.second);
    }
  }

  /// Its gradient is added as one run of memory.
  void check_returned_variable(TensorSlot variable, const Statement& statement) const {
    if (facts_.base(variable).kind != Base::Kind::Variable) return;
    for (const plan::Input& input : plan_.tensor_inputs) {
      if (facts_.family(input.slot) != facts_.family(variable) ||
          is_contiguous(input.sizes, input.strides)) {
        continue;
      }
      throw Error(
          Code::Gradient, statement.loc,
          fmt("the result may be {} itself, which is not known to be contiguous", input.name))
          .help(fmt("start from {}.clone()", input.name));
    }
  }

  static bool is_contiguous(const std::vector<Expr>& sizes, const std::vector<Expr>& strides) {
    const std::vector<Expr> expected = contiguous_strides(sizes);
    for (size_t i = 0; i < sizes.size(); ++i) {
      if (as_int(sizes[i]) != 1 && strides[i] != expected[i]) return false;
    }
    return true;
  }

  // Tensors of the forward that the backward reads.

  Strided tensor_in(TensorSlot slot) const {
    const Operand operand = facts_.operand(slot);
    const Base& base = facts_.base(operand.base);
    if (!operand.view)
      return {slot, base.dtype, base.sizes, base.strides, ir::size_bytes(base.dtype)};
    const ir::DType dtype = operand.view->dtype.value_or(base.dtype);
    return {slot, dtype, operand.view->sizes, operand.view->strides, ir::size_bytes(dtype)};
  }

  /// Puts a tensor on the tape, or a contiguous copy of it if it will change. Gives the slot that
  /// it has in the backward.
  TensorSlot keep(const Strided& tensor, bool is_before, const Statement& statement, Piece& piece) {
    const Operand operand = facts_.operand(tensor.slot);
    if (facts_.base(operand.base).kind != Base::Kind::Object &&
        facts_.changes_after(operand.base, statement, is_before)) {
      forward_.block = is_before ? &piece.before : &piece.after;
      const Strided copy = forward_.allocate(tensor.dtype, tensor.sizes);
      forward_.copy(copy, tensor);
      piece.taped.insert(copy.slot);
      return copy.slot;
    }
    piece.taped.insert(operand.base);
    if (operand.view) backward_.emit(*operand.view);
    return tensor.slot;
  }

  // Launches.

  std::vector<TensorRole> roles_of(const plan::Launch& launch, const Statement& statement) const {
    std::vector<TensorRole> roles;
    for (size_t i = 0; i < launch.tensors.size(); ++i) {
      const TensorSlot base = facts_.operand(launch.tensors[i]).base;
      TensorRole& role = roles.emplace_back(TensorRole{facts_.varies_before(base, statement)});
      if (facts_.writes(statement, base) && facts_.varies_after(base, statement) &&
          !gradients_.is_empty(base)) {
        role.incoming = gradients_.dtype_of(base);
      }
      role.overlaps_itself = gradients_.overlaps_itself(facts_.operand(launch.tensors[i]));
    }
    return roles;
  }

  void launch_forward(BoundKernel bound, const plan::Launch& launch, Surroundings& around,
                      Piece& piece) {
    piece.own.clear();
    forward_.block = &piece.own;
    for (const Scratch& saved : around.scratch) {
      around.scratch_slots.push_back(forward_.allocate(saved.dtype, saved.sizes).slot);
      piece.taped.insert(around.scratch_slots.back());
    }
    std::vector<TensorSlot> tensors;
    for (const Buffer buffer : bound.tensors)
      tensors.push_back(
          (buffer.kind == Kind::Scratch ? around.scratch_slots : launch.tensors)[buffer.index]);
    forward_.launch(std::move(bound), std::move(tensors));
  }

  void reverse(const plan::Launch& launch, const Statement& statement, Piece& piece, int depth) {
    const ir::Kernel& kernel = kernels_[launch.kernel];
    const std::vector<TensorRole> roles = roles_of(launch, statement);
    const bool is_needed =
        std::ranges::any_of(roles, [](const TensorRole& it) { return it.incoming.has_value(); });
    BoundKernel bound{
        (is_needed ? kernel : plan_.kernels[launch.kernel]).clone(), {}, launch.scalars};
    Surroundings around;
    for (size_t i = 0; i < launch.tensors.size(); ++i) {
      ir::Tensor* tensor = bound.kernel.tensors[i];
      bound.tensors.push_back({Kind::After, static_cast<int>(i)});
      around.operands.push_back(facts_.operand(launch.tensors[i]));
      around.alignments.push_back(
          std::max(tensor->alignment_bytes / ir::size_bytes(tensor->dtype), 1));
      tensor->storage = facts_.memory(around.operands.back().base);
    }
    if (!is_needed) return launch_forward(std::move(bound), launch, around, piece);

    Reversal reversal = reverse_kernel(bound, roles, request_.block_sizes);
    around.scratch = std::move(reversal.saved);
    launch_forward(std::move(reversal.forward), launch, around, piece);
    std::map<std::pair<Kind, int>, TensorSlot> kept;
    around.primal = [&](BoundKernel& step, ir::Tensor* tensor) {
      const Buffer buffer = step.buffer_of(tensor);
      Strided original = tensor_in(launch.tensors[buffer.index]);
      original.alignment_bytes = kernel.tensors[buffer.index]->alignment_bytes;
      for (size_t i = 0; i < original.sizes.size(); ++i) {
        original.sizes[i] = step.expr_of(tensor->sizes[i]);
        original.strides[i] = step.expr_of(tensor->strides[i]);
      }
      const auto [entry, is_new] = kept.try_emplace({buffer.kind, buffer.index});
      if (is_new) entry->second = keep(original, buffer.kind == Kind::Before, statement, piece);
      if (entry->second != original.slot) {
        const std::vector<Expr> strides = contiguous_strides(original.sizes);
        for (size_t i = 0; i < strides.size(); ++i) tensor->strides[i] = step.value_of(strides[i]);
        tensor->alignment_bytes = 16;
      }
      return entry->second;
    };
    write_steps(std::move(reversal.backward), around, gradients_, backward_, request_);
    for (const Operand& operand : around.operands) {
      if (depth == 0 && !facts_.varies_before(operand.base, statement))
        gradients_.release(operand.base);
    }
  }

  // Call backs are run again, under PyTorch's autograd.

  std::string gradients_for(const plan::Callback& callback, std::vector<plan::Result>& operands) {
    std::string text;
    bool has_any = false;
    for (const plan::Yield* yield : filled_by(callback.result)) {
      if (facts_.base(yield->slot).kind == Base::Kind::Object) continue;
      const std::optional<TensorSlot> slot = gradients_.finish(yield->slot);
      text += (slot ? plan::operand_name(operands.size()) : "None") + ", ";
      if (slot) operands.push_back({.kind = plan::Result::Kind::Tensor, .tensor = *slot});
      has_any |= slot.has_value();
    }
    return has_any ? text : "";
  }

  /// Has the forward note the state of the random generators.
  TensorSlot keep_random_state(const plan::Result& tensor, Piece& piece) {
    const TensorSlot slot = slots_.tensors++;
    forward_.block = &piece.before;
    forward_.emit(plan::Callback{fmt("{}.random_state({})", kHelpers, plan::operand_name(0)),
                                 {tensor},
                                 {plan::Yield::Kind::Object, slot}});
    piece.taped.insert(slot);
    return slot;
  }

  void reverse(const plan::Callback& callback, const Statement& statement, Piece& piece,
               int /*depth*/) {
    const auto varies = [&](const plan::Result& result) {
      if (result.kind != plan::Result::Kind::Tensor) return false;
      const Operand operand = facts_.operand(result.tensor);
      return facts_.varies_before(operand.base, statement) &&
             !(operand.view && operand.view->is_detached);
    };
    const auto is_wanted = [&](const plan::Result& result) {
      return !stops_gradients(callback) && varies(result);
    };
    // Python would be asked about a tensor that has no history.
    if (is_about_operand(callback, "requires_grad") && varies(callback.operands[0]))
      std::get<plan::Callback>(piece.own[0].action).expression = "True";
    const auto first = std::ranges::find_if(callback.operands, is_wanted);
    plan::Callback reversed{"", callback.operands, {plan::Yield::Kind::Sequence}};
    const std::string given =
        first == callback.operands.end() ? "" : gradients_for(callback, reversed.operands);
    if (!given.empty()) {
      std::string names;
      std::string flags;
      for (size_t i = 0; i < callback.operands.size(); ++i) {
        plan::Result& operand = reversed.operands[i];
        names += plan::operand_name(i) + ", ";
        flags += is_wanted(operand) ? "True, " : "False, ";
        plan::Yield& yield = reversed.result.items.emplace_back();
        if (operand.tensor < 0) continue;
        const Strided tensor = tensor_in(operand.tensor);
        if (is_wanted(operand))
          yield = {plan::Yield::Kind::Tensor, slots_.tensors++, tensor.dtype, tensor.sizes};
        operand.tensor = keep(tensor, true, statement, piece);
      }
      reversed.expression = fmt("{}.pull_back(lambda {}: ({}\n), ({}), ({}), ({}), {})", kHelpers,
                                names, callback.expression, names, flags, given,
                                plan::operand_name(reversed.operands.size()));
      reversed.operands.push_back(
          {.kind = plan::Result::Kind::Object, .tensor = keep_random_state(*first, piece)});
      backward_.emit(reversed);
    }
    for (const plan::Yield* yield : filled_by(callback.result)) gradients_.release(yield->slot);
    for (size_t i = 0; i < reversed.result.items.size(); ++i) {
      const plan::Yield& yield = reversed.result.items[i];
      if (yield.slot < 0) continue;
      const TensorSlot slot = callback.operands[i].tensor;
      add_tensor(facts_.operand(slot), tensor_in(slot).strides,
                 {yield.slot, yield.dtype, yield.sizes, contiguous_strides(yield.sizes)});
    }
  }

  const plan::Plan& plan_;
  const std::vector<ir::Kernel>& kernels_;
  const Request& request_;
  const PlanFacts facts_;
  Slots slots_;
  Derivative result_;
  PlanWriter forward_;
  PlanWriter backward_;
  GradientBuffers gradients_;
};

}  // namespace

Derivative differentiate(const plan::Plan& plan, const Request& request) {
  Block body = plan.body;
  size_t copied = 0;
  move_returns_to_end(body, copied);
  std::vector<ir::Kernel> kernels;
  for (const ir::Kernel& original : plan.kernels) {
    ir::Kernel& kernel = kernels.emplace_back(original.clone());
    zero_skipped_lanes(kernel);
    simplify(kernel);
    find_log_sum_exp(kernel);
    simplify(kernel);
  }
  return Reverser(plan, body, kernels, request).run(body);
}

}  // namespace deuteron::autodiff
