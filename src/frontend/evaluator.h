// Runs a kernel's source on compile-time values, leaving a plan and IR behind. Its methods are
// spread over the files that the comments below name.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "frontend/budget.h"
#include "frontend/builtins.h"
#include "frontend/callbacks.h"
#include "frontend/variables.h"

namespace deuteron::frontend {

/// Variables that the construct at hand does not name, and so cannot change.
struct Shelf {
  Variables variables;
  const Shelf* outer = nullptr;
};

/// One call of a function, or one comprehension.
struct Frame {
  const Object* origin = nullptr;
  const Frame* parent = nullptr;
  int region = 0;  // The `Host::region` of the call.
  Variables variables;
  const Shelf* shelf = nullptr;
  std::set<std::string> host_names;  // Within a top-level loop: those that were bound before it.
  std::map<std::string, Syntax> declared;  // The names of `global` and `nonlocal` statements.
  Frame* holder = nullptr;                 // Of a comprehension: the function's frame.
  bool is_on_device = false;               // Device code made the call.
  int loop_depth = 0;
  bool exited = false;  // No path gets to the next statement.
  Value result;
  Value yielded;  // A list.
};

/// Gives a variable a value until the end of a scope.
template <typename T>
class Override {
 public:
  Override(T& variable, T value)
      : variable_(variable), old_(std::exchange(variable, std::move(value))) {}
  Override(const Override&) = delete;
  Override(Override&&) = delete;
  Override& operator=(const Override&) = delete;
  Override& operator=(Override&&) = delete;
  ~Override() { variable_ = std::move(old_); }

 private:
  T& variable_;
  T old_;
};

class Evaluator {
 public:
  Evaluator(Environment& environment, const Options& options);

  plan::Plan compile(const Object& kernel, const std::vector<Object>& arguments);

 private:
  using Action = std::function<void()>;
  using Thunk = std::function<Value()>;

  /// The loops, unrolled iterations and calls that lead to a piece of code. It tells one inlined
  /// copy of a loop from another, and stays the same when the code is compiled again.
  using Path = std::vector<std::pair<const Node*, int64_t>>;

  // Jumps set variables that no user can name, so that they merge and are carried like any other.
  static constexpr const char* kSkip = "$skip";  // The rest of the loop's body, or the function's.
  static constexpr const char* kBroken = "$broken";
  static constexpr const char* kGoesOn = "$goes_on";  // A `while` has another round to run.
  static constexpr const char* kReturned = "$returned";
  static constexpr const char* kResult = "$result";  // Absent until some path has returned.

  /// Before the name of a variable that a path which jumped has left unreadable.
  static constexpr std::string_view kLost = "$lost ";

  // expressions.cpp
  Value evaluate(const Node& node);
  Value evaluate_kind(const Node& node);
  Values evaluate_items(const Node& node);
  const Value* find_variable(const std::string& name) const;
  Value read(const std::string& name);
  Value readable(const std::string& subject, const Value& value) const;
  Value subscript_of(const Value& object, const Value& index);
  Value comparison(const Node& node, size_t at, const Value& left);
  Value formatted(const Node& node);
  Value dictionary(const Node& node);
  Value named(const Node& node);
  Value comprehension(const Node& node);
  void comprehend(const Node& node, size_t clause, Values& items);
  void yield(const Node& node);
  Value choose(const Value& condition, const Thunk& if_true, const Thunk& if_false);
  Value test(const Value& value);

  PythonCode binary_code(const std::string& op, Values operands);

  /// `native()`, or else a call back to `pattern`, each `{}` of which is the next operand.
  Value or_python(const Thunk& native, std::string_view pattern, PythonCode code);
  std::optional<Value> ask_python(std::string_view pattern, PythonCode code);

  // objects.cpp
  Value import(const Object& object, const std::string& name);
  Value import_container(const Object& object, const std::string& name);
  Value module_named(const std::string& path);
  std::optional<Value> look_up(const Value& object, const std::string& name);
  std::optional<Value> member_of(const Value& instance, const std::string& name);
  Value attribute(const Value& object, const std::string& name);
  void set_attribute(const Value& object, const std::string& name, const Value& value);
  bool has(const Value& object, const std::string& name);
  std::optional<Value> unwrap(const Value& callee);
  Value construct(const Value& type, const Values& arguments, const Keywords& keywords);
  Keywords fields_from(const Value& type, const Values& names, const Values& arguments,
                       Keywords keywords);

  // calls.cpp
  Value call(const Node& node);
  Value callee_of(const Node& node);
  void evaluate_arguments(const Node& node, Call& call);
  Value call_value(const Value& callee, Values arguments, Keywords keywords);
  Value call_on_host(const Value& callee, const Call& call, bool is_discarded);
  void rebind_changed(const Node& call, const Value& result, bool is_discarded);
  bool names_module(const Node& node);
  NeedsPython refusal(const Value& callee);

  // functions.cpp
  const Node& definition_of(const Object& function);
  Value define(const Node& definition);
  Value inline_call(const Function& function, const Values& arguments, const Keywords& keywords);
  Value run_function(const Node& body);
  Variables bind_parameters(const Function& function, const Values& arguments, Keywords keywords);
  Value default_of(const Function& function, size_t parameter);
  Frame& new_frame(const Function& function, Variables parameters);

  // statements.cpp
  void execute_block(const Node& block, size_t first = 0);
  void execute(const Node& statement);
  void execute_kind(const Node& statement);
  void assign(const Node& target, const Value& value);
  void store_item(const Value& object, const Value& index, const Value& item);
  void bind(const std::string& name, Value value);
  void unpack(const Node& target, const Value& value);
  void execute_delete(const Node& target);
  void execute_update(const Node& statement);
  Value updated(const Value& old, const Node& statement);
  void execute_assert(const Node& statement);
  void execute_raise(const Node& statement);
  void execute_import(const Node& statement);
  void execute_with(const Node& statement);
  void execute_cases(const Node& statement, size_t first, const Value& subject);
  Value matches(const Node& pattern, const Value& subject);

  // branches.cpp
  bool flag_is(const char* flag, bool value) const;
  void with_own_variables(const Node& node, const Action& action);
  void mark_unskipped();
  void unless_skipped(const Action& action);
  void execute_return(const Node& statement);
  void execute_jump(const Node& statement);
  void branch(const Value& condition, const Action& if_true, const Action& if_false);
  void device_branch(const Value& condition, const Action& if_true, const Action& if_false);
  void host_branch(const Expr& condition, const Action& if_true, const Action& if_false);
  Variables run_arm(const Variables& before, const Action& arm);
  Differences compare_arms(std::array<Variables, 2>& arms) const;
  ir::Value* to_form(const Value& value, const Form& form);
  Value host_variable(const std::string& name, const Value& value, const Form& form);
  void assign_slot(const Value& slot, const Value& value);

  // loops.cpp

  /// What has been compiled so far, so that an attempt can be undone.
  struct Checkpoint {
    Frame frame;
    Loc loc;
    int region = 0;
    plan::Block* block = nullptr;
    size_t statement_count = 0;
    size_t kernel_count = 0;
    std::vector<ir::Op*>* ops = nullptr;
    size_t op_count = 0;
    std::vector<ir::Range> loops;
    std::map<const ir::Axis*, Tensor> jagged;
  };
  class Carries;
  Checkpoint checkpoint() const;
  void rewind(const Checkpoint& checkpoint);
  void within(const Node& node, int64_t index, const Action& action);
  void execute_loop(const Node& loop);
  void execute_for(const Node& loop, const Value& iterable);
  void unbind_targets(const Node& loop);
  void end_body();
  void run_body(const Node& loop, const Value& index);
  void unroll(const Node& loop, const Value& iterable);
  void range_loop(const Node& loop, const Iteration& range);
  void execute_while(const Node& loop);
  void run_round(const Node& loop);
  bool unroll_while(const Node& loop);
  void host_for(const Node& loop, const Iteration& range);
  void host_while(const Node& loop);
  plan::Block host_loop(const Node& loop, const Action& body);
  void device_while(const Node& loop);
  void device_loop(const Node& loop, const ir::Range* range,
                   const std::function<void(const ir::Loop&)>& body);

  // tile_loops.cpp
  struct LoopHeader;
  using LoopBody = std::function<void(const Value& index)>;
  void launch(const Node& loop, const Iteration& iteration);
  void open_root(const Node& loop, const Iteration& iteration);
  LoopHeader header_of(const Node& loop, const Iteration& iteration, size_t part);
  void nest(const Node& loop, const Iteration& iteration, Values indices,
            const ir::Range* workers = nullptr);
  void open_loop(const Node& loop, const LoopHeader& header, const ir::Range& range,
                 const LoopBody& body);
  void share_out(const Node& loop, const LoopHeader& header, const ir::Range& workers,
                 const LoopBody& body);

  Environment& environment_;
  Context context_;
  Host& host_;
  Budget budget_;
  Frame* frame_ = nullptr;
  std::deque<Frame> frames_;  // The kernel's comes first. Closures keep pointing to finished ones.
  std::deque<Object> objects_;
  std::map<std::string, Node> definitions_;
  std::map<std::pair<const Object*, std::string>, Value> globals_;
  std::map<std::pair<const Object*, std::string>, std::optional<Value>> attributes_;
  std::string_view callee_spelling_;  // Of the innermost call.
  Path path_;
  std::map<Path, Findings> findings_;  // What each loop was last found to carry.
  std::set<Path> run_time_loops_;      // The `while` loops that could not be unrolled.
  const Node* discarded_ = nullptr;    // The expression of the latest expression statement.
  int64_t unrolled_copies_ = 1;        // Of the code at hand, that unrolled `range` loops make.
  int serial_ = 0;                     // The latest number given to a region or a step of a path.
  int depth_ = 0;
  int call_depth_ = 0;
};

/// Visits the names that a statement or a target binds, but not those of the functions within it.
void for_each_bound_name(const Node& node, const std::function<void(const std::string&)>& visit);

/// Whether `node` is of a kind or holds one, outside the functions within it.
bool has_syntax(const Node& node, Syntax kind);

/// Whether it is what a call back has given, of which nothing is known until the plan runs.
inline bool is_run_time_object(const Value& value) {
  return value.is<Foreign>() && value.get<Foreign>().object->sample != nullptr;
}

inline bool is_true(const Value& value) { return same(value, boolean(true)); }
inline bool is_false(const Value& value) { return same(value, boolean(false)); }

}  // namespace deuteron::frontend
