// Runs a kernel's source on compile-time values, leaving a plan and IR behind. Its methods are
// spread over expressions.cpp, functions.cpp, statements.cpp and loops.cpp.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <set>
#include <string>

#include "frontend/builtins.h"
#include "frontend/callbacks.h"
#include "frontend/variables.h"

namespace deuteron::frontend {

/// One call of a function.
struct Frame {
  const Object* origin = nullptr;
  const Frame* parent = nullptr;
  int region = 0;  // The `Host::region` of the call.
  Variables variables;
  std::set<std::string> host_names;  // Within a top-level loop: those that were bound before it.
  bool exited = false;               // No path gets to the next statement.
  Value result;
};

class Evaluator {
 public:
  Evaluator(Environment& environment, const Options& options)
      : environment_(environment), context_(options), host_(context_.host) {}

  plan::Plan compile(const Object& kernel, const std::vector<Object>& arguments);

 private:
  using Action = std::function<void()>;
  using Thunk = std::function<Value()>;

  // `break` and `continue` set variables that no user can name, so that they merge and are carried
  // like any other. While `kSkip` holds, the rest of the loop's body is passed over.
  static constexpr const char* kSkip = "$skip";
  static constexpr const char* kBroken = "$broken";

  // Expressions.
  Value evaluate(const Node& node);
  Value evaluate_kind(const Node& node);
  Values evaluate_items(const Node& node);
  Value read(const std::string& name);
  Value attribute(const Value& object, const std::string& name);
  Value comparison(const Node& node, size_t at, const Value& left);
  Value formatted(const Node& node);
  Value dictionary(const Node& node);
  void comprehend(const Node& node, size_t clause, Values& items);
  Value choose(const Value& condition, const Thunk& if_true, const Thunk& if_false);

  Value test(const Value& value);

  /// `native()`, or else a call back to `pattern`, each `{}` of which is the next operand.
  Value or_python(const Thunk& native, std::string_view pattern, PythonCode code);

  // Functions.
  Value import(const Object& object, const std::string& name);
  const Node& definition_of(const Object& function);
  Value define(const Node& definition);
  Value call(const Node& node);
  Value callee_of(const Node& node);
  void evaluate_arguments(const Node& node, Call& call);
  std::string python_callee(const Node& node, const Value& callee) const;
  const Value* find_variable(const std::string& name) const;
  Value inline_call(const Function& function, const Values& arguments, const Keywords& keywords);
  Variables bind_parameters(const Function& function, const Values& arguments, Keywords keywords);
  Value default_of(const Function& function, size_t parameter);
  Frame& enter(const Function& function, Variables parameters);

  // Statements.
  void execute_block(const Node& block, size_t first = 0);
  void execute(const Node& statement);
  void assign(const Node& target, const Value& value);
  void bind(const std::string& name, Value value);
  void unpack(const Node& target, const Value& value);
  void execute_update(const Node& statement);
  Value updated(const Value& old, const Node& statement);
  void execute_return(const Node& statement);
  void execute_assert(const Node& statement);
  void execute_raise(const Node& statement);
  void execute_jump(const Node& statement);
  void branch(const Value& condition, const Action& if_true, const Action& if_false);
  void device_branch(const Value& condition, const Action& if_true, const Action& if_false);
  void host_branch(const Expr& condition, const Action& if_true, const Action& if_false);
  Variables run_arm(const Variables& before, const Action& arm);
  static Differences compare_arms(std::array<Variables, 2>& arms);
  ir::Value* to_form(const Value& value, const Form& form);
  Expr host_variable(const std::string& name, const Value& value, const Form& form);
  void assign_slot(const Expr& slot, const Value& value);

  // Loops.
  struct LoopHeader;
  void execute_for(const Node& loop);
  void unroll(const Node& loop, const Values& items);
  void host_loop(const Node& loop, const Iteration& range);
  void launch(const Node& loop, const Iteration& iteration);
  void open_root(const Node& loop, const Iteration& iteration);
  LoopHeader header_of(const Node& loop, const Iteration& iteration, size_t part);
  void nest(const Node& loop, const Iteration& iteration, Values indices);
  void device_loop(const LoopHeader& header, const std::function<void(const Value&)>& body);
  void run_body(const Node& loop, const Value& index);

  Environment& environment_;
  Context context_;
  Host& host_;
  Frame* frame_ = nullptr;
  std::deque<Frame> frames_;  // The kernel's comes first. Closures keep pointing to finished ones.
  std::deque<Object> objects_;
  std::map<std::string, Node> definitions_;
  std::map<std::pair<const Object*, std::string>, Value> globals_;
  const Node* discarded_ = nullptr;  // The expression of the latest expression statement.
  int region_count_ = 0;
  int call_depth_ = 0;
  bool has_launched_ = false;
};

/// Visits the names that a statement or a target binds, but not those of the functions within it.
void for_each_bound_name(const Node& node, const std::function<void(const std::string&)>& visit);

}  // namespace deuteron::frontend
