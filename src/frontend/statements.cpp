// Statements, apart from loops and jumps.
#include <algorithm>
#include <utility>

#include "frontend/arithmetic.h"
#include "frontend/attributes.h"
#include "frontend/containers.h"
#include "frontend/evaluator.h"
#include "frontend/operators.h"
#include "frontend/special_methods.h"
#include "frontend/strings.h"

namespace deuteron::frontend {
namespace {

/// `import a.b` binds `a`.
std::string name_bound_by(const Node& alias) {
  return alias[0].is_absent() ? alias.text.substr(0, alias.text.find('.')) : alias[0].text;
}

/// A message, for an error at compile time.
std::string text_of(Message message) {
  for (auto& piece : message.pieces) {
    const auto* field = std::get_if<plan::Field>(&piece);
    if (field != nullptr && !is_constant(field->value)) piece = std::string("?");
  }
  return simplest_form(message).get<std::string>();
}

}  // namespace

bool has_syntax(const Node& node, Syntax kind) {
  if (node.kind == kind) return true;
  return node.kind != Syntax::Def && node.kind != Syntax::Lambda &&
         std::any_of(node.children.begin(), node.children.end(),
                     [&](const Node& child) { return has_syntax(child, kind); });
}

void for_each_bound_name(const Node& node, const std::function<void(const std::string&)>& visit) {
  size_t count = node.children.size();
  switch (node.kind) {
    case Syntax::Name:
    case Syntax::Def:
      visit(node.text);
      return;
    case Syntax::Alias:
      visit(name_bound_by(node));
      return;
    case Syntax::ImportFrom:
      for (size_t i = 1; i < count; ++i) for_each_bound_name(node[i], visit);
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
    case Syntax::With:
    case Syntax::Case:
      for (const Node& child : node.children) {
        if (child.kind == Syntax::Block) for_each_bound_name(child, visit);
      }
      return;
    case Syntax::Match:
      for (size_t i = 1; i < count; ++i) for_each_bound_name(node[i], visit);
      return;
    case Syntax::Import:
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
    if (!flag_is(kSkip, false)) return unless_skipped([&] { execute_block(block, i); });
    execute(block[i]);
  }
}

void Evaluator::execute(const Node& statement) {
  const Loc outer = std::exchange(host_.loc, statement.loc);
  const Override deeper(depth_, depth_ + 1);
  budget_.check_depth(depth_);
  budget_.spend(1);
  if (statement.kind == Syntax::If || statement.kind == Syntax::For ||
      statement.kind == Syntax::While) {
    with_own_variables(statement, [&] { execute_kind(statement); });
  } else {
    execute_kind(statement);
  }
  host_.loc = outer;
}

void Evaluator::execute_kind(const Node& statement) {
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
      execute_delete(statement[0]);
      break;
    case Syntax::If:
      branch(
          evaluate(statement[0]), [&] { execute_block(statement[1]); },
          [&] { execute_block(statement[2]); });
      break;
    case Syntax::Match:
      execute_cases(statement, 1, evaluate(statement[0]));
      break;
    case Syntax::For:
    case Syntax::While:
      execute_loop(statement);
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
    case Syntax::Import:
    case Syntax::ImportFrom:
      execute_import(statement);
      break;
    case Syntax::With:
      execute_with(statement);
      break;
    case Syntax::Global:
    case Syntax::Nonlocal:
      for (const Node& name : statement.children) {
        frame_->declared[name.text] = statement.kind;
        frame_->variables.erase(name.text);
      }
      break;
    default:
      throw context_
          .error(Code::Unsupported, fmt("'{}' is not supported in kernels", statement.text))
          .help("move it out of the kernel");
  }
}

void Evaluator::assign(const Node& target, const Value& value) {
  if (target.kind == Syntax::Name) return bind(target.text, value);
  if (target.kind == Syntax::Tuple || target.kind == Syntax::List) return unpack(target, value);
  const Value object = evaluate(target[0]);
  if (target.kind == Syntax::Attribute) return set_attribute(object, target.text, value);
  store_item(object, evaluate(target[1]), value);
}

void Evaluator::store_item(const Value& object, const Value& index, const Value& item) {
  const Thunk native = [&] {
    set_item(context_, object, index, item);
    return None{};
  };
  or_python(native, object.is<Sequence>() ? "" : "{}.__setitem__({}, {})",
            {.operands = {object, index, item},
             .is_discarded = true,
             .is_in_place = object.is<HostTensor>()});
}

void Evaluator::bind(const std::string& name, Value value) {
  if (const auto declared = frame_->declared.find(name); declared != frame_->declared.end()) {
    throw context_
        .error(Code::Unsupported,
               fmt("a kernel cannot assign to the {} name '{}'",
                   declared->second == Syntax::Global ? "global" : "captured", name))
        .help("return the new value, or store it in a tensor");
  }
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
  Values items = items_of(context_, value);
  budget_.spend(std::ssize(items));
  const std::vector<Node>& names = target.children;
  const auto star = std::find_if(names.begin(), names.end(),
                                 [](const Node& name) { return name.kind == Syntax::Starred; });
  if (star == names.end() ? items.size() != names.size() : items.size() + 1 < names.size()) {
    throw context_
        .error(Code::Type, fmt("{} values cannot be unpacked into {}", items.size(), names.size()))
        .help("give one name for each value, or collect the rest with *rest");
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

void Evaluator::execute_delete(const Node& target) {
  if (target.kind == Syntax::Name) {
    bind(target.text, Unbound{"has been deleted", "remove the del statement"});
  } else if (target.kind == Syntax::Subscript) {
    const Values place = evaluate_items(target);
    if (call_special(context_, place[0], "delitem", {place[1]})) return;
    remove_item(context_, place[0], place[1]);
  } else if (target.kind == Syntax::Tuple || target.kind == Syntax::List) {
    for (const Node& part : target.children) execute_delete(part);
  } else {
    throw context_.error(Code::Unsupported, "a kernel can delete only names and items")
        .help("remove the del statement");
  }
}

void Evaluator::execute_update(const Node& statement) {
  const Node& target = statement[0];
  if (target.kind == Syntax::Attribute) {
    const Value object = evaluate(target[0]);
    return set_attribute(object, target.text, updated(attribute(object, target.text), statement));
  }
  if (target.kind != Syntax::Subscript) return assign(target, updated(evaluate(target), statement));
  const Values place = evaluate_items(target);
  store_item(place[0], place[1], updated(subscript_of(place[0], place[1]), statement));
}

Value Evaluator::updated(const Value& old, const Node& statement) {
  const Value operand = evaluate(statement[1]);
  const Thunk native = [&] {
    Value result = shortened(context_, update(context_, statement.text, old, operand));
    budget_.spend(weight_of(context_, result) / kItemsPerStep);
    return result;
  };
  PythonCode code = binary_code(statement.text, {old, operand});
  if (context_.device != nullptr || !(old.is<HostTensor>() || old.is<Foreign>())) {
    return or_python(native, "{} " + statement.text + " {}", code);
  }
  static const std::map<std::string, std::string> kMethods{
      {"+", "add"},     {"-", "sub"},     {"*", "mul"},   {"/", "truediv"}, {"//", "floordiv"},
      {"%", "mod"},     {"**", "pow"},    {"&", "and"},   {"|", "or"},      {"^", "xor"},
      {"<<", "lshift"}, {">>", "rshift"}, {"@", "matmul"}};
  const std::string method = fmt("__i{}__", kMethods.at(statement.text));
  if (old.is<Foreign>()) return or_python(native, "__updated('" + method + "', {}, {})", code);
  code.is_discarded = code.is_in_place = true;
  or_python(native, "{}." + method + "({})", code);
  return old;
}

void Evaluator::execute_assert(const Node& statement) {
  Value holds = test(evaluate(statement[0]));
  if (context_.device != nullptr) {
    if (const std::optional<Expr> known = context_.try_constant(holds)) holds = *known;
  }
  if (is_true(holds)) return;
  if (!is_false(holds)) context_.require_host("an assertion that is not decided at compile time");
  Message message;
  append_text(message, statement[1].is_absent() ? std::string("this assertion fails")
                                                : evaluate(statement[1]));
  if (context_.device != nullptr)
    throw context_.error(Code::Assertion, text_of(message))
        .help("this is decided at compile time; change the arguments of the kernel");
  host_.check(holds.get<Expr>(), Code::Assertion, message);
}

void Evaluator::execute_raise(const Node& statement) {
  const bool is_certain = frame_->is_on_device && host_.region == frame_->region;
  if (!is_certain) context_.require_host("'raise'");
  const Node& raised = statement[0];
  const bool is_call = raised.kind == Syntax::Call;
  Message message{{std::string(is_call ? raised[0].spelling : raised.spelling)}};
  for (size_t i = 1; is_call && i < raised.children.size(); ++i) {
    message.pieces.emplace_back(i == 1 ? ": " : ", ");
    append_text(message, evaluate(raised[i]));
  }
  if (is_certain)
    throw context_.error(Code::Assertion, text_of(message))
        .help("this is decided at compile time; change the arguments of the kernel");
  host_.check(boolean(false), Code::Assertion, message);
  frame_->exited = true;
}

void Evaluator::execute_import(const Node& statement) {
  const bool is_from = statement.kind == Syntax::ImportFrom;
  for (size_t i = is_from ? 1 : 0; i < statement.children.size(); ++i) {
    const Node& alias = statement[i];
    const std::string name = name_bound_by(alias);
    Value value = module_named(is_from ? statement[0].text : alias.text);
    if (is_from) {
      const std::string path = statement[0].text;
      const std::optional<Value> member = look_up(value, alias.text);
      value = member ? *member : module_named(fmt("{}.{}", path, alias.text));
    } else if (alias[0].is_absent()) {
      value = module_named(name);
    }
    bind(name, value);
  }
}

void Evaluator::execute_with(const Node& statement) {
  const Override without_grad(host_.is_without_grad, host_.is_without_grad);
  for (size_t i = 1; i < statement.children.size(); ++i) {
    const Node& manager = statement[i][0];
    const bool is_plain_call = manager.kind == Syntax::Call && manager.children.size() == 1;
    const Value callee = is_plain_call ? evaluate(manager[0]) : Value{};
    const std::string name = path_of(context_, callee);
    if (name == "torch.autograd.grad_mode.no_grad" ||
        name == "torch.autograd.grad_mode.inference_mode") {
      host_.is_without_grad = true;
    } else if (name != "contextlib.nullcontext") {
      throw context_
          .error(Code::Unsupported,
                 "'with' is not supported in kernels, except for torch.no_grad() and "
                 "torch.inference_mode()")
          .help("put the with statement round the call of the kernel");
    }
    if (!statement[i][1].is_absent()) assign(statement[i][1], None{});
  }
  execute_block(statement[0]);
}

void Evaluator::execute_cases(const Node& statement, size_t first, const Value& subject) {
  if (first == statement.children.size()) return;
  const Override deeper(depth_, depth_ + 1);
  const Node& clause = statement[first];
  const Variables before = frame_->variables;
  Value holds = matches(clause[0], subject);
  // A pattern that fails binds nothing; one whose guard fails does.
  const bool keeps_captures = !clause[1].is_absent() && !is_false(holds);
  if (!clause[1].is_absent()) {
    holds = choose(
        holds, [&] { return test(evaluate(clause[1])); }, [] { return boolean(false); });
  }
  branch(
      holds, [&] { execute_block(clause[2]); },
      [&] {
        if (!keeps_captures) frame_->variables = before;
        execute_cases(statement, first + 1, subject);
      });
}

Value Evaluator::matches(const Node& pattern, const Value& subject) {
  if (pattern.kind == Syntax::Name) {
    if (pattern.text != "_") bind(pattern.text, subject);
    return boolean(true);
  }
  if (pattern.kind == Syntax::As) {
    bind(pattern[1].text, subject);
    return matches(pattern[0], subject);
  }
  if (pattern.kind == Syntax::Binary && pattern.text == "|") {
    return choose(
        matches(pattern[0], subject), [] { return boolean(true); },
        [&] { return matches(pattern[1], subject); });
  }
  if (pattern.kind == Syntax::Call || pattern.kind == Syntax::Dict ||
      has_syntax(pattern, Syntax::Starred)) {
    throw context_.error(Code::Unsupported, "this pattern is not supported in kernels")
        .help("match constants and tuples of them, or test with if");
  }
  if (pattern.kind != Syntax::Tuple && pattern.kind != Syntax::List) {
    return test(compare(context_, pattern.kind == Syntax::Constant ? "is" : "==", subject,
                        evaluate(pattern)));
  }
  const auto* sequence = subject.as<Sequence>();
  Value all = boolean(sequence != nullptr && sequence->kind <= Sequence::Kind::List &&
                      sequence->items->size() == pattern.children.size());
  for (size_t i = 0; i < pattern.children.size() && !is_false(all); ++i) {
    all = arithmetic(context_, OpKind::And, {all, matches(pattern[i], (*sequence->items)[i])});
  }
  return all;
}

}  // namespace deuteron::frontend
