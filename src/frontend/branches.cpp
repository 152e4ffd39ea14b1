// Run-time branches, and the jumps that become branches: `break`, `continue` and `return`.
#include <array>
#include <utility>

#include "frontend/containers.h"
#include "frontend/evaluator.h"

namespace deuteron::frontend {

namespace {

void take_named(const Node& node, Variables& from, Variables& to) {
  if (node.kind == Syntax::Name || node.kind == Syntax::Def || node.kind == Syntax::Alias) {
    for_each_bound_name(node, [&](const std::string& name) { to.insert(from.extract(name)); });
  }
  for (const Node& child : node.children) take_named(child, from, to);
}

}  // namespace

/// Branches and loops copy and compare the frame's variables, so only those that `node` names are
/// left there. Otherwise the time to compile would grow with the square of a kernel's length.
void Evaluator::with_own_variables(const Node& node, const Action& action) {
  Variables& variables = frame_->variables;
  Shelf shelf{std::exchange(variables, {}), frame_->shelf};
  Variables& others = shelf.variables;
  while (!others.empty() && others.begin()->first.starts_with('$')) {
    variables.insert(others.extract(others.begin()));
  }
  take_named(node, others, variables);
  const Override shelved(frame_->shelf, static_cast<const Shelf*>(&shelf));
  action();
  others.merge(variables);
  variables = std::move(others);
}

bool Evaluator::flag_is(const char* flag, bool value) const {
  const auto found = frame_->variables.find(flag);
  if (found == frame_->variables.end()) return !value;
  const auto* expr = found->second.as<Expr>();
  return expr != nullptr && as_int(host_.resolve(*expr)) == int64_t{value};
}

/// Code that runs has not been jumped over.
void Evaluator::mark_unskipped() {
  for (const char* flag : {kSkip, kBroken, kReturned}) {
    if (frame_->variables.contains(flag)) frame_->variables[flag] = boolean(false);
  }
}

void Evaluator::unless_skipped(const Action& action) {
  const Override deeper(depth_, depth_ + 1);
  branch(
      Value(frame_->variables.at(kSkip)),
      [&] {
        frame_->variables[kSkip] = boolean(true);
        if (frame_->loop_depth == 0) frame_->variables[kReturned] = boolean(true);
      },
      [&] {
        mark_unskipped();
        action();
      });
}

void Evaluator::execute_return(const Node& statement) {
  if (!frame_->is_on_device) context_.require_host("'return'");
  const Value result = evaluate(statement[0]);
  const bool ends_kernel = frame_ == &frames_.front();
  if (ends_kernel) {
    host_.emit(plan::Return{host_.result_of(result)});
    host_.may_have_returned |= host_.region != 0;
  }
  if (ends_kernel || host_.region == frame_->region) {
    frame_->result = result;
    frame_->exited = true;
    return;
  }
  frame_->variables[kResult] = result;
  for (const char* flag : {kSkip, kBroken, kReturned}) {
    if (frame_->variables.contains(flag)) frame_->variables[flag] = boolean(true);
  }
}

void Evaluator::execute_jump(const Node& statement) {
  Variables& variables = frame_->variables;
  expect(frame_->loop_depth > 0, "the parser refuses a jump outside a loop");
  variables[kSkip] = boolean(true);
  if (statement.kind == Syntax::Continue) return;
  if (!variables.contains(kBroken)) {
    throw context_
        .error(Code::Loop, "'break' cannot end a top-level loop, whose iterations have no order")
        .help("skip an iteration with continue");
  }
  variables[kBroken] = boolean(true);
}

void Evaluator::branch(const Value& condition, const Action& if_true, const Action& if_false) {
  const Value holds = test(condition);
  if (const auto* expr = holds.as<Expr>()) {
    // Host code gets a plan for each outcome, so that its branches may differ in any way.
    const Expr known =
        context_.device != nullptr ? host_.resolve(*expr) : host_.specialize(*expr).value_or(*expr);
    if (is_constant(known)) return as_int(known) != 0 ? if_true() : if_false();
  }
  if (context_.device != nullptr) return device_branch(holds, if_true, if_false);
  host_branch(holds.get<Expr>(), if_true, if_false);
}

Variables Evaluator::run_arm(const Variables& before, const Action& arm) {
  frame_->variables = before;
  int64_t weight = 0;
  for (const auto& entry : before) weight += weight_of(context_, entry.second);
  budget_.spend(weight / kItemsPerStep);
  const Override region(host_.region, ++serial_);
  arm();
  return frame_->variables;
}

/// A path that skips the rest of a loop's body does not read there what it left unbound, and one
/// that has returned reads nothing; only one that has returned has its result read.
Differences Evaluator::compare_arms(std::array<Variables, 2>& arms) const {
  const auto holds = [](const Variables& arm, const char* flag) {
    return arm.contains(flag) && is_true(arm.at(flag));
  };
  for (size_t i = 0; i < arms.size(); ++i) {
    Variables& arm = arms.at(i);
    const Variables& other = arms.at(1 - i);
    if (other.contains(kResult)) arm.emplace(kResult, placeholder(other.at(kResult)));
    if (!holds(arm, kSkip)) continue;
    const bool has_returned = holds(arm, kReturned);
    for (const auto& [name, value] : other) {
      if (name.starts_with('$') || value.is<Unbound>()) continue;
      Value& own = arm.emplace(name, Unbound{kNeverBound}).first->second;
      if (!has_returned && own.is<Unbound>() && !is_never_bound(own)) {
        arm[fmt("{}{}", kLost, name)] = own;
      }
      if (own.is<Unbound>() || (has_returned && !same(own, value))) own = placeholder(value);
    }
  }
  Differences differences(arms[0], "through a run-time branch");
  differences.is_on_host = context_.device == nullptr;
  differences.add(arms[1]);
  return differences;
}

void Evaluator::device_branch(const Value& condition, const Action& if_true,
                              const Action& if_false) {
  Device& device = *context_.device;
  std::vector<ir::Op*>* outer = device.ops;
  ir::Value* flag = context_.tensor(condition).value;
  ir::Op* op = device.builder().begin_if(flag);
  const Variables before = frame_->variables;
  std::array<Variables, 2> arms;
  for (size_t i = 0; i < arms.size(); ++i) {
    device.ops = &op->regions[i].ops;
    arms.at(i) = run_arm(before, i == 0 ? if_true : if_false);
  }
  const Differences differences = compare_arms(arms);
  for (size_t i = 0; i < arms.size(); ++i) {
    device.ops = &op->regions[i].ops;
    differences.map(arms.at(i), [&](const std::string&, const Value& part, const Form& form) {
      op->regions[i].yields.push_back(to_form(part, form));
      return part;
    });
  }
  device.ops = outer;
  frame_->variables =
      differences.map(arms[0], [&](const std::string& name, const Value&, const Form& form) {
        return form.wrap(device.kernel.add_result(op, {form.dtype, real_axes(form.shape)}, name));
      });
}

void Evaluator::host_branch(const Expr& condition, const Action& if_true, const Action& if_false) {
  plan::Block* outer = host_.block;
  plan::If statement{condition};
  const std::array blocks{&statement.then_body, &statement.else_body};
  const Variables before = frame_->variables;
  std::array<Variables, 2> arms;
  std::array<bool, 2> exits{};
  for (size_t i = 0; i < arms.size(); ++i) {
    host_.block = blocks.at(i);
    arms.at(i) = run_arm(before, i == 0 ? if_true : if_false);
    exits.at(i) = std::exchange(frame_->exited, false);
  }
  if (exits[0] || exits[1]) {
    frame_->variables = arms.at(exits[0] ? 1 : 0);
    frame_->exited = exits[0] && exits[1];
  } else {
    const Differences differences = compare_arms(arms);
    Values slots;
    host_.block = blocks[0];
    frame_->variables =
        differences.map(arms[0], [&](const std::string& name, const Value& part, const Form& form) {
          return slots.emplace_back(host_variable(name, part, form));
        });
    host_.block = blocks[1];
    auto slot = slots.begin();
    differences.map(arms[1], [&](const std::string&, const Value& part, const Form&) {
      assign_slot(*slot++, part);
      return part;
    });
  }
  host_.block = outer;
  host_.emit(std::move(statement));
}

ir::Value* Evaluator::to_form(const Value& value, const Form& form) {
  Device& device = *context_.device;
  return materialize(device, broadcast_to(device, context_.tensor(value, form.dtype), form.shape));
}

Value Evaluator::host_variable(const std::string& name, const Value& value, const Form& form) {
  const DType type = ir::is_float(form.dtype) ? DType::F64 : form.dtype;
  Value slot;
  if (const auto* example = value.as<HostTensor>()) {
    HostTensor variable = host_.tensor_variable(*example, form.layout);
    variable.tracking = form.tracking;
    slot = variable;
  } else {
    slot = host_.variable(cast(value.get<Expr>(), type), name);
  }
  assign_slot(slot, value);
  return slot;
}

void Evaluator::assign_slot(const Value& slot, const Value& value) {
  if (slot.is<HostTensor>()) return host_.assign(slot.get<HostTensor>(), value.get<HostTensor>());
  const Expr& variable = slot.get<Expr>();
  host_.emit(plan::Assign{variable.slot, cast(value.get<Expr>(), variable.type)});
}

}  // namespace deuteron::frontend
