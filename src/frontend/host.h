// Builds a launch plan, and knows what can be said about its scalars at compile time.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "frontend/value.h"

namespace deuteron::frontend {

/// Abandons an attempt at a plan whose assumptions have turned out wrong. It is no `Error`.
struct Recompile {
  Assumptions assumptions;
};

/// The sizes, the strides and the offset of a tensor.
std::vector<Expr> layout_of(const HostTensor& tensor);

class Host {
 public:
  explicit Host(const Options& options) : options(options) {}

  const Options& options;
  plan::Plan plan;
  plan::Block* block = &plan.body;  // Where statements go.
  Loc loc;                          // Of the construct that is being compiled.
  int region = 0;        // Numbers the innermost run-time loop body or branch round it; 0 if none.
  int launch_count = 0;  // Of the top-level loops that have been entered, and of Triton launches.
  bool may_have_returned = false;  // A run-time branch before this place ends the plan.
  bool is_without_grad = false;    // Under `torch.no_grad()`.
  std::set<plan::TensorSlot> written_while_detached;

  Error error(Code code, std::string_view message) const { return {code, loc, message}; }
  void warn(const std::string& name, std::string_view message);

  /// Adds the guards that depend on all of the code, and hands the plan over.
  plan::Plan finish();

  void emit(decltype(plan::Statement::action) action);

  /// Makes sure of `condition`: now, if it is already clear that this call breaks it.
  void check(const Expr& condition, Code code, Message message, std::string help = "");

  // Scalars.

  Expr scalar_input(const Object& object, const std::string& name);

  /// A slot that the plan sets as it runs. `example` is a likely value; all are multiples of
  /// `multiple`.
  Expr variable(const Expr& example, const std::string& name, int64_t multiple = 1);

  /// The value in the call that is being compiled, or a guess at it.
  int64_t example(const Expr& expr) const;

  /// The same for any type, and in made-up calls: `Doubled` doubles all run-time sizes and
  /// variables, and `Scrambled` gives the sizes small primes in the reverse order.
  enum class Scenario { Actual, Doubled, Scrambled };
  ir::Number example_number(const Expr& expr, Scenario scenario) const;

  /// A typical value among the calls that the plan accepts, for a cost model.
  int64_t hint(const Expr& expr) const;

  /// `expr` as a constant, under a guard if it needs one. Gives nothing if `expr` depends on more
  /// than the inputs. Each value of a run-time size that gets here costs a plan of its own.
  std::optional<Expr> specialize(const Expr& expr);
  std::optional<bool> decide(const Expr& condition);

  /// Compiles again, with constants for the run-time sizes in `expr`, unless it has none.
  void pin_sizes(const Expr& expr) const;

  /// The same for its registered block sizes and foretold numbers.
  void pin_block_sizes(const Expr& expr) const;
  void pin_tunable(int tunable) const;

  /// Whether `expr` varies with a size that a tensor has only at run time.
  bool has_run_time_size(const Expr& expr) const;
  /// Whether it would be a constant if all sizes and globals were.
  bool means_constant(const Expr& expr) const;
  bool depends_on_inputs_alone(const Expr& expr) const;

  /// `expr` with the constants that `specialize` has made of it or of its parts.
  Expr resolve(const Expr& expr) const;

  /// A slot for a size or a stride that only a call back can tell.
  Expr learned_size(int64_t example, const std::string& name);

  /// A slot for a number that is read from a tensor, or that a call back gives.
  Expr learned_number(DType type, const std::string& name);

  /// The same for a number that Python computes from constants, and should always be `likely`.
  Expr foretold_number(const Expr& likely);

  /// Once such a slot is set: its constant, under a check, if that is needed; else the slot.
  Expr settle(const Expr& slot);

  /// A power of two that divides every value of an integer.
  int64_t multiple_of(const Expr& expr) const;

  /// A name for a kernel parameter that holds `expr`.
  std::string name_of(const Expr& expr) const;

  // Block sizes.

  struct BlockSize {
    int tunable = -1;
    int64_t least = 1;
    int64_t most = 1;
  };

  /// The number in `Config::block_sizes` of the `part`th axis of the loop at `loc`.
  int tunable(int part, const std::string& name);
  Expr register_block_size(int64_t least, int64_t most);
  std::optional<BlockSize> block_size_of(const Expr& expr) const;

  /// The block size of a tunable that is pinned, or else 0.
  int64_t pinned_block(int tunable) const;
  /// Tells the tuner which other sizes a pinned block may have.
  void note_constant_block(const BlockSize& size, int64_t block);
  void name_block_size(const Expr& expr, const std::string& name);

  // Index arithmetic.

  DType index_dtype() const;

  /// Whether an integer may be taken to fit in 32 bits with room to spare; the plan makes sure.
  bool is_narrow(const Expr& expr);

  /// Widens the index dtype of the kernels to come, if it must hold `expr` and cannot.
  void admit_index(const Expr& expr);

  /// The same for the offsets of the elements of a view that may have more than its base.
  void admit_elements(const HostTensor& view);

  /// Makes the kernels to come use 64-bit indices, because of `what`.
  void require_wide_indices(std::string_view what);

  // Tensors.

  /// Records the length of a run-time slice, which decides the class of a call.
  void note_slice(const Expr& length) { slice_lengths_.push_back(length); }

  HostTensor tensor_input(const Object& object, const std::string& name);
  HostTensor allocate(DType dtype, const std::vector<Expr>& sizes, std::vector<Expr> strides);

  /// A tensor like those of `allocate`, whose slot the caller arranges to fill.
  HostTensor adopt(DType dtype, const std::vector<Expr>& sizes, std::vector<Expr> strides);

  /// The same for one that lies anywhere in the memory of `viewed`, which may be unknown.
  HostTensor adopt_view(const HostTensor& viewed, DType dtype, std::vector<Expr> sizes,
                        std::vector<Expr> strides);

  /// Of a call back's tensor that was there before, and that the plan may take a copy of.
  void mark_outside(const HostTensor& tensor);
  /// Whether no copy will do for such a tensor of the call back at `loc`.
  bool writes_outside() const;
  /// Compiles again, to take `base` as it is, if it is such a tensor.
  void forbid_copy(plan::TensorSlot base) const;

  /// A slot that holds `tensor` from here to the end of the current block.
  plan::TensorSlot slot_of(const HostTensor& tensor, bool is_detached = false);

  int alignment_bytes(const HostTensor& tensor) const;

  /// Makes sure that `tensor` starts at a multiple of the size of its elements.
  void require_alignment(const HostTensor& tensor, const std::string& message);
  Expr address_of(const HostTensor& tensor);

  /// Whether any input has sizes that are known only at run time.
  bool has_run_time_shapes() const { return !dynamic_inputs_.empty(); }

  /// Guards the alignment of the input that `tensor` lies in, whatever the class of the call.
  void learn_alignment(const HostTensor& tensor);

  /// What a pointer to `tensor` reaches: all from its first element to its last, in one dimension.
  HostTensor memory_of(const HostTensor& tensor);

  /// A variable for tensors of one dtype and rank. `layout` is that of `layout_of`, with nothing
  /// for the numbers in which they differ.
  HostTensor tensor_variable(const HostTensor& example,
                             const std::vector<std::optional<Expr>>& layout);
  void assign(const HostTensor& variable, const HostTensor& value);

  /// Whether the tensor may lie in the memory of any other.
  bool is_alias(const HostTensor& tensor) const { return bases_.at(tensor.base).is_alias; }
  bool may_overlap(const HostTensor& a, const HostTensor& b) const;
  void mark_written(const HostTensor& tensor);

  /// `copy` stands for what is a view of `source` in some runs. If a later write could show the
  /// difference, the plan is compiled again with `Assumptions::shares_where_possible`.
  void note_doubtful_copy(const HostTensor& copy, const HostTensor& source);
  void note_possible_write(const HostTensor& tensor);

  /// Keeps `object` for as long as the plan is being built.
  const Object* keep(Object object) { return &objects_.emplace_back(std::move(object)); }

  plan::Result result_of(const Value& value);  // In python_values.cpp.

 private:
  struct Slot {
    std::string name;
    bool is_input = false;
    int64_t multiple = 1;
    std::optional<BlockSize> block_size;
    bool is_dimension = false;  // A size or a stride of a tensor.
    int input = -1;  // What `Assumptions::pinned_inputs` calls it; foretold numbers count down.
    std::optional<int64_t> least;
    std::optional<int64_t> hint;
    bool means_constant = false;  // See `Object::means_constant`.
  };
  struct Base {
    HostTensor whole;
    int alignment_bytes = 1;
    int storage = 0;
    bool is_alias = false;
  };
  struct DoubtfulCopy {
    plan::TensorSlot copy = -1;
    plan::TensorSlot source = -1;
    std::set<plan::TensorSlot> written_since;
  };

  Expr new_slot(DType type, ir::Number example, Slot slot);
  Expr dimension_input(int input, int64_t value, Slot slot);
  void for_each_slot(const Expr& expr, const std::function<void(const Slot&)>& visit) const;
  std::optional<int64_t> least(const Expr& expr) const;
  Expr fold_by_bounds(const Expr& expr) const;
  void guard_size_class();
  void mark_written_inputs();
  std::set<plan::TensorSlot> with_aliased(std::set<plan::TensorSlot> slots) const;
  void check_doubtful_copies() const;
  void align_rows(const HostTensor& allocation);
  void learn(const Expr& condition);

  std::deque<Object> objects_;
  std::vector<Slot> slots_;
  std::vector<ir::Number> examples_;
  std::vector<std::pair<Expr, Expr>> specialized_;
  std::map<plan::TensorSlot, Base> bases_;
  std::multimap<plan::TensorSlot, plan::TensorSlot> aliased_;  // What each alias may stand for.
  std::set<plan::TensorSlot> written_;
  std::vector<DoubtfulCopy> doubtful_copies_;
  std::map<plan::TensorSlot, std::string> outside_;  // Each with the place of its call back.
  std::map<std::string, int> tunables_;  // By place, since code may be compiled more than once.
  std::vector<std::pair<HostTensor, Expr>> dynamic_inputs_;  // Each with its address.
  std::vector<Expr> slice_lengths_;
  Expr aligned_rows_ = boolean(true);
  int foretold_count_ = 0;
  bool needs_wide_indices_ = false;
};

}  // namespace deuteron::frontend
