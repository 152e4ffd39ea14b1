// Builds a launch plan, and knows what can be said about its scalars at compile time.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "frontend/value.h"

namespace deuteron::frontend {

class Host {
 public:
  explicit Host(const Options& options) : options(options) {}

  const Options& options;
  plan::Plan plan;
  plan::Block* block = &plan.body;  // Where statements go.
  Loc loc;                          // Of the construct that is being compiled.
  int region = 0;  // Numbers the innermost run-time loop body or branch round it; 0 if none.

  Error error(Code code, std::string_view message) const { return {code, loc, message}; }
  void warn(const std::string& name, std::string_view message);

  void emit(decltype(plan::Statement::action) action);

  /// Makes sure of `condition`: now, if it is already clear that this call breaks it.
  void check(const Expr& condition, Code code, Message message);

  // Scalars.

  Expr scalar_input(const Object& object, const std::string& name);

  /// A slot that the plan sets as it runs. `example` is a likely value; all are multiples of
  /// `multiple`.
  Expr variable(const Expr& example, const std::string& name, int64_t multiple = 1);

  /// The value in the call that is being compiled, or a guess at it.
  int64_t example(const Expr& expr) const;

  /// `expr` as a constant, under a guard if it needs one. Gives nothing if `expr` depends on more
  /// than the inputs.
  std::optional<Expr> specialize(const Expr& expr);
  std::optional<bool> decide(const Expr& condition);

  /// `expr` with the constants that `specialize` has made of it or of its parts.
  Expr resolve(const Expr& expr) const;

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
  void name_block_size(const Expr& expr, const std::string& name);

  // Index arithmetic.

  DType index_dtype() const;

  /// Whether an integer may be taken to fit in 32 bits with room to spare; the plan makes sure.
  bool is_narrow(const Expr& expr);

  /// Widens the index dtype of the kernels to come, if it must hold `expr` and cannot.
  void admit_index(const Expr& expr);

  // Tensors.

  HostTensor tensor_input(const Object& object, const std::string& name);
  HostTensor allocate(DType dtype, const std::vector<Expr>& sizes, std::vector<Expr> strides);

  /// A tensor like those of `allocate`, whose slot the caller arranges to fill.
  HostTensor adopt(DType dtype, const std::vector<Expr>& sizes, std::vector<Expr> strides);

  /// A slot that holds `tensor` from here to the end of the current block.
  plan::TensorSlot slot_of(const HostTensor& tensor);

  int alignment_bytes(const HostTensor& tensor) const;

  /// Equal for tensors that may overlap.
  int storage_of(const HostTensor& tensor) const { return bases_.at(tensor.base).storage; }
  void mark_written(const HostTensor& tensor);

  plan::Result result_of(const Value& value);

 private:
  struct Slot {
    std::string name;
    bool is_input = false;
    int64_t multiple = 1;
    std::optional<BlockSize> block_size;
  };
  struct Base {
    HostTensor whole;
    int alignment_bytes = 1;
    int storage = 0;
  };

  Expr new_slot(DType type, ir::Number example, Slot slot);
  bool depends_on_inputs_alone(const Expr& expr) const;

  std::vector<Slot> slots_;
  std::vector<ir::Number> examples_;
  std::vector<std::pair<Expr, Expr>> specialized_;
  std::map<plan::TensorSlot, Base> bases_;
  std::map<std::string, int> tunables_;  // By place, since code may be compiled more than once.
  bool needs_wide_indices_ = false;
};

}  // namespace deuteron::frontend
