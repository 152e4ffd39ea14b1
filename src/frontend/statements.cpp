#include <algorithm>
#include <array>
#include <utility>

#include "frontend/evaluator.h"
#include "frontend/operators.h"
#include "frontend/strings.h"

namespace deuteron::frontend {
namespace {

bool is_true(const Value& value) { return value.is<Expr>() && as_int(value.get<Expr>()) == 1; }
bool is_false(const Value& value) { return value.is<Expr>() && as_int(value.get<Expr>()) == 0; }

/// A path that skips the rest of a loop's body never reads what it left unbound, so any number of
/// the right type will do for it.
void fill_unbound(Variables& skipping, const Variables& other) {
  for (const auto& [name, value] : other) {
    Value& own = skipping.emplace(name, Unbound{}).first->second;
    if (own.is<Unbound>() && value.is_numeric()) own = value.is<Expr>() ? value : boolean(false);
  }
}

}  // namespace

void for_each_bound_name(const Node& node, const std::function<void(const std::string&)>& visit) {
  size_t count = node.children.size();
  switch (node.kind) {
    case Syntax::Name:
    case Syntax::Def:
      visit(node.text);
      return;
    case Syntax::Assign:
      --count;
      break;
    case Syntax::Update:
    case Syntax::Annotate:
      count = 1;
      break;
    case Syntax::For:
      for_each_bound_name(node[0], visit);
      [[fallthrough]];
    case Syntax::If:
    case Syntax::While:
      for (const Node& child : node.children) {
        if (child.kind == Syntax::Block) for_each_bound_name(child, visit);
      }
      return;
    case Syntax::Block:
    case Syntax::Tuple:
    case Syntax::List:
    case Syntax::Starred:
      break;
    default:
      return;
  }
  for (size_t i = 0; i < count; ++i) for_each_bound_name(node[i], visit);
}

void Evaluator::execute_block(const Node& block, size_t first) {
  for (size_t i = first; i < block.children.size() && !frame_->exited; ++i) {
    const auto skip = frame_->variables.find(kSkip);
    if (skip == frame_->variables.end() || is_false(skip->second)) {
      execute(block[i]);
      continue;
    }
    branch(
        Value(skip->second), [&] { frame_->variables[kSkip] = boolean(true); },
        [&] {
          frame_->variables[kSkip] = boolean(false);
          execute_block(block, i);
        });
    return;
  }
}

void Evaluator::execute(const Node& statement) {
  const Loc outer = std::exchange(host_.loc, statement.loc);
  switch (statement.kind) {
    case Syntax::Pass:
      break;
    case Syntax::Expression:
      discarded_ = &statement[0];
      evaluate(statement[0]);
      break;
    case Syntax::Assign: {
      const Value value = evaluate(statement.children.back());
      for (size_t i = 0; i + 1 < statement.children.size(); ++i) assign(statement[i], value);
      break;
    }
    case Syntax::Annotate:
      if (!statement[2].is_absent()) assign(statement[0], evaluate(statement[2]));
      break;
    case Syntax::Update:
      execute_update(statement);
      break;
    case Syntax::Def:
      bind(statement.text, define(statement));
      break;
    case Syntax::Delete:
      for_each_bound_name(statement[0], [&](const std::string& name) {
        bind(name, Unbound{"has been deleted", "remove the del statement"});
      });
      break;
    case Syntax::If:
      branch(
          evaluate(statement[0]), [&] { execute_block(statement[1]); },
          [&] { execute_block(statement[2]); });
      break;
    case Syntax::For:
      execute_for(statement);
      break;
    case Syntax::Return:
      execute_return(statement);
      break;
    case Syntax::Assert:
      execute_assert(statement);
      break;
    case Syntax::Raise:
      execute_raise(statement);
      break;
    case Syntax::Break:
    case Syntax::Continue:
      execute_jump(statement);
      break;
    case Syntax::While:
      throw context_.error(Code::Unsupported, "'while' is not supported in kernels")
          .help("loop over a range that is long enough, and leave it with break");
    default:
      throw context_
          .error(Code::Unsupported, fmt("'{}' is not supported in kernels", statement.text))
          .help("move it out of the kernel");
  }
  host_.loc = outer;
}

void Evaluator::assign(const Node& target, const Value& value) {
  if (target.kind == Syntax::Name) return bind(target.text, value);
  if (target.kind == Syntax::Tuple || target.kind == Syntax::List) return unpack(target, value);
  if (target.kind != Syntax::Subscript) {
    throw context_.error(Code::Unsupported, "a kernel can assign only to names and subscripts");
  }
  const Value object = evaluate(target[0]);
  set_item(context_, object, evaluate(target[1]), value);
}

void Evaluator::bind(const std::string& name, Value value) {
  if (frame_->host_names.contains(name)) {
    throw context_
        .error(Code::HostCode, fmt("device code cannot rebind the host variable '{}'", name))
        .help("use another name; to hand a result to the host, store it in a tensor");
  }
  if (auto* tensor = std::get_if<HostTensor>(&value.held)) tensor->name = name;
  if (const auto* expr = value.as<Expr>()) host_.name_block_size(*expr, name);
  const auto* x = value.as<Tensor>();
  if (x != nullptr && x->value->def != nullptr && x->value->name.empty()) x->value->name = name;
  frame_->variables[name] = std::move(value);
}

void Evaluator::unpack(const Node& target, const Value& value) {
  if (value.is<Tile>() || value.is_scalar()) {
    throw context_.error(Code::Type, fmt("{} cannot be unpacked", describe(value)))
        .help("to loop over several dimensions, put their sizes in a list: dl.tile([m, n])");
  }
  Values items = context_.items(value);
  const std::vector<Node>& names = target.children;
  const auto star = std::find_if(names.begin(), names.end(),
                                 [](const Node& name) { return name.kind == Syntax::Starred; });
  if (star == names.end() ? items.size() != names.size() : items.size() + 1 < names.size()) {
    throw context_.error(Code::Type,
                         fmt("{} values cannot be unpacked into {}", items.size(), names.size()));
  }
  if (star != names.end()) {
    const auto first = items.begin() + (star - names.begin());
    const auto last = items.end() - (names.end() - star - 1);
    const Value rest = make_sequence({first, last}, Sequence::Kind::List, host_.region);
    items.insert(items.erase(first, last), rest);
  }
  for (size_t i = 0; i < names.size(); ++i) {
    assign(names[i].kind == Syntax::Starred ? names[i][0] : names[i], items[i]);
  }
}

void Evaluator::execute_update(const Node& statement) {
  const Node& target = statement[0];
  if (target.kind != Syntax::Subscript) return assign(target, updated(evaluate(target), statement));
  const Values place = evaluate_items(target);
  set_item(context_, place[0], place[1],
           updated(get_item(context_, place[0], place[1]), statement));
}

Value Evaluator::updated(const Value& old, const Node& statement) {
  const Value operand = evaluate(statement[1]);
  const Thunk native = [&] { return update(context_, statement.text, old, operand); };
  if (context_.device != nullptr || !old.is<HostTensor>()) {
    return or_python(native, "{} " + statement.text + " {}", {.operands = {old, operand}});
  }
  static const std::map<std::string, std::string> kMethods{
      {"+", "add"},     {"-", "sub"},     {"*", "mul"},   {"/", "truediv"}, {"//", "floordiv"},
      {"%", "mod"},     {"**", "pow"},    {"&", "and"},   {"|", "or"},      {"^", "xor"},
      {"<<", "lshift"}, {">>", "rshift"}, {"@", "matmul"}};
  or_python(native, "{}.__i" + kMethods.at(statement.text) + "__({})",
            {.operands = {old, operand}, .is_discarded = true, .is_in_place = true});
  return old;
}

void Evaluator::execute_return(const Node& statement) {
  const bool ends_kernel = frame_ == &frames_.front();
  if (ends_kernel) context_.require_host("'return'");
  if (!ends_kernel && host_.region != frame_->region) {
    throw context_
        .error(Code::Unsupported, "a called function cannot return from a run-time loop or branch")
        .help("assign the result there, and return it at the end");
  }
  frame_->result = evaluate(statement[0]);
  if (ends_kernel) host_.emit(plan::Return{host_.result_of(frame_->result)});
  frame_->exited = true;
}

void Evaluator::execute_assert(const Node& statement) {
  const Value holds = test(evaluate(statement[0]));
  if (is_true(holds)) return;
  if (!is_false(holds)) context_.require_host("an assertion that is not decided at compile time");
  Message message;
  append_text(message, statement[1].is_absent() ? std::string("this assertion fails")
                                                : evaluate(statement[1]));
  if (context_.device != nullptr) {
    const Value text = simplest_form(message);
    throw context_.error(Code::Assertion,
                         text.is<std::string>() ? text.get<std::string>() : "this assertion fails");
  }
  host_.check(holds.get<Expr>(), Code::Assertion, message);
}

void Evaluator::execute_raise(const Node& statement) {
  context_.require_host("'raise'");
  const Node& raised = statement[0];
  const bool is_call = raised.kind == Syntax::Call;
  Message message{{std::string(is_call ? raised[0].spelling : raised.spelling)}};
  for (size_t i = 1; is_call && i < raised.children.size(); ++i) {
    message.pieces.emplace_back(i == 1 ? ": " : ", ");
    append_text(message, evaluate(raised[i]));
  }
  host_.check(boolean(false), Code::Assertion, message);
  frame_->exited = true;
}

void Evaluator::execute_jump(const Node& statement) {
  Variables& variables = frame_->variables;
  if (!variables.contains(kSkip)) throw context_.error(Code::Syntax, "this stands in no loop");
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
  const int outer = std::exchange(host_.region, ++region_count_);
  arm();
  host_.region = outer;
  return frame_->variables;
}

Differences Evaluator::compare_arms(std::array<Variables, 2>& arms) {
  for (size_t i = 0; i < arms.size(); ++i) {
    Variables& arm = arms.at(i);
    if (arm.contains(kSkip) && is_true(arm.at(kSkip))) fill_unbound(arm, arms.at(1 - i));
  }
  Differences differences(arms[0], "through a run-time branch");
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
    std::vector<Expr> slots;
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

Expr Evaluator::host_variable(const std::string& name, const Value& value, const Form& form) {
  const DType type = ir::is_float(form.dtype) ? DType::F64 : form.dtype;
  const Expr slot = host_.variable(cast(value.get<Expr>(), type), name);
  assign_slot(slot, value);
  return slot;
}

void Evaluator::assign_slot(const Expr& slot, const Value& value) {
  host_.emit(plan::Assign{slot.slot, cast(value.get<Expr>(), slot.type)});
}

}  // namespace deuteron::frontend
