// Prints lowered IR as CUDA C++. The emit_*.cpp files each hold a family of its ops.
//
// A tile is an array with an element for each slot of its layout, or a word for two slots of a
// 16-bit float. Loops over slots are unrolled, so the arrays become registers.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "cuda/c_text.h"
#include "cuda/instructions.h"
#include "cuda/lowering.h"
#include "ir/rewrite.h"
#include "support/code_writer.h"

namespace deuteron::cuda {

class Emitter {
 public:
  Emitter(const ir::Kernel& kernel, Lowering& lowering)
      : kernel_(kernel), lowering_(lowering), uses_(kernel) {}

  void emit_kernel();

 private:
  using Text = std::string;
  /// The expression for a slot, given the expression for its number.
  using Formula = std::function<Text(const Text&)>;

  /// Named barriers. Warpgroup g has `kGroupBarrier + g` and `kTurnBarrier + g`.
  static constexpr int kBlockBarrier = 0;
  static constexpr int kTileBarrier = 1;
  static constexpr int kGroupBarrier = 2;
  static constexpr int kTurnBarrier = 8;

  // emit_control.cpp
  Text signature();
  void start_block();
  void declare_thread(int first_thread);
  void finish_thread();
  void emit(const ir::Region& region);
  void emit(ir::Op* op);
  void emit_loop(ir::Loop loop);
  void emit_if(const ir::Op* op);
  void yield(const std::vector<ir::Value*>& targets, const std::vector<ir::Value*>& values);
  void sync_tile_threads();

  // emit_values.cpp
  static bool is_packed(const ir::Value* value);
  Text scalar(const ir::Value* value) const { return read(value, "0"); }
  Text read(const ir::Value* value, const Text& slot) const;
  void write(const ir::Value* value, const Text& slot, const Text& text);
  Text declare(const ir::Value* value);
  Text declare(const ir::Type& type, const Text& hint, bool packed);
  void define(const ir::Value* value, const Formula& formula, bool is_final = true);
  void copy(const Text& array, const ir::Value* value);
  /// The name of an array that holds the tile; one is made if the tile is only a formula.
  Text array_of(const ir::Value* value);
  /// Where a vector of slots starts in its array, and how many of the array's elements it spans.
  static Text vector_at(const ir::Value* value, const Text& array, const Text& slot);
  static int64_t vector_length(const ir::Value* value, int64_t width);
  void each(int64_t count, int64_t step, const std::function<void(const Text&)>& body,
            const Text& index = "i");
  void guarded(const std::vector<Text>& conditions, const std::function<void()>& body);
  static Text thread_coordinate(const ir::Layout& layout, int dim);
  static Text coordinate(const ir::Value* tile, int dim, const Text& slot);
  /// The slot of `layout.select(dims)` that a slot of `layout` falls in.
  static Text selected_slot(const ir::Layout& layout, const ir::Ints& dims, const Text& slot);
  /// The thread index with all digits but those of copies set to 0.
  static Text copy_number(const ir::Value* value);
  Text apply(ir::OpKind kind, ir::DType dtype, const std::vector<Text>& operands) const;
  void emit_pointwise(const ir::Op* op);
  void emit_iota(const ir::Op* op);
  void emit_broadcast(const ir::Op* op);
  void emit_reshape(const ir::Op* op);

  // emit_memory.cpp
  Formula address_of(ir::Access access);
  std::vector<Text> mask_tests(ir::Access access, const Text& slot) const;
  /// What holds in just one of the threads, of all blocks, that have the same lanes of a value.
  std::vector<Text> owner_tests(const ir::Value* value) const;
  void emit_access(ir::Access access);
  Formula fetched_address(const Text& row, const ir::Value* tile);
  void emit_fetch(const ir::Op* op);
  void emit_fetched(const ir::Op* op);
  static Text shared_offset(const ir::Value* shared, const std::vector<Text>& coordinates);
  Text shared_address(const ir::Value* shared, const std::vector<Text>& coordinates) const;
  Text shared_address(const ir::Value* shared, const ir::Value* tile, const Text& slot) const;
  void move_shared(const ir::Value* tile, const ir::Value* shared, bool is_store);
  bool gather_shared(const ir::Value* tile, const ir::Value* shared);
  bool store_fragments(const ir::Value* tile, const ir::Value* shared);
  void emit_to_shared(const ir::Op* op);
  void emit_dot(const ir::Op* op);

  // emit_operands.cpp
  struct Field {
    Formula byte;
    Formula shift;
  };
  std::optional<Field> field_of(const ir::Value* x, int64_t bits, bool is_shared, int depth) const;
  Formula small_integer_pairs(const ir::Value* value, ir::DType dtype) const;
  Formula cast_pairs(const ir::Value* result) const;
  bool emit_paired_cast(const ir::Op* op);
  void emit_pack(const ir::Op* op);

  // emit_atomics.cpp
  Text atomic_call(ir::Access access, const Text& address, const Text& slot) const;
  bool emit_vector_sums(ir::Access access, const Formula& address);
  void emit_atomic(ir::Access access);
  void share(const ir::Value* tile);

  // emit_lanes.cpp
  void emit_exchange(const ir::Op* op);
  void emit_extract(ir::Extract extract);

  // emit_user_text.cpp
  void emit_assembly(const ir::Op* op);
  void emit_print(const ir::Op* op);

  // emit_reductions.cpp
  void emit_reduce_slots(const ir::Op* op);
  void emit_reduce_threads(const ir::Op* op);
  void emit_is_first_part(const ir::Op* op);
  void emit_handover(const ir::Op* op);
  void await_cluster();
  void combine(const ir::Op* op, const Text& slot, const std::vector<Text>& others);
  void combine_lanes(const ir::Op* op, int64_t lanes);
  void await_parts(const ir::Op* op, const Text& barrier);
  void exchange(const ir::Op* op);

  // emit_mma.cpp
  void load_fragment(const Text& words, const ir::Value* shared, int k, bool is_left,
                     const Text& own, const Text& first, const Text& depth);
  void emit_mma(const ir::Op* op);
  void copy_load(ir::Access load, const ir::Value* shared);
  void copy_tile(const ir::Type& tile, const TensorMapSpec& map, const Text& to,
                 const std::vector<Text>& at);

  // emit_hopper.cpp
  void fence_async_proxy();
  Text use(const Instruction& instruction);
  void init_rings();
  bool has_shuffles() const;
  void emit_roles(const ir::Op* op);
  void drain_ring(size_t number);
  void emit_ring_fill(const ir::Op* op);
  void fetch_tiles(const ir::Op* op, const Ring& ring, const Text& cursor);
  void emit_ring_lead(const ir::Op* op);
  void emit_ring_take(const ir::Op* op);
  void emit_ring_release(const ir::Op* op);
  void emit_clear_tail(const ir::Op* op);
  void pin(const ir::Value* tile, const Text& array);
  Text descriptor_of(const ir::Op* dot, const ir::Value* shared, int k, const Text& first_row);
  void emit_wgmma(const ir::Op* op);
  void emit_wgmma_wait(const ir::Op* op);
  void emit_turn(const ir::Op* op);
  void stage_panel(const ir::Value* tile, const Text& array, const Text& row, const Text& column);
  void emit_tma_store(const ir::Op* op);

  const ir::Kernel& kernel_;
  Lowering& lowering_;
  ir::Uses uses_;
  CodeWriter out_;

  /// A value has a name (of a scalar, an array, or an address in shared memory) or a formula.
  std::map<const ir::Value*, Text> names_;
  std::map<const ir::Value*, Formula> formulas_;
  std::set<const ir::Value*> from_indices_;  // Formulas of lane indices and scalars alone.
  std::map<const ir::Tensor*, Text> pointers_;
  std::vector<Text> maps_;
  std::vector<Text> free_slots_;           // For each ring, the cursor of fills,
  std::vector<Text> next_slots_;           // that of takes,
  std::vector<Text> oldest_slots_;         // and that of releases.
  std::map<const ir::Op*, Text> buffers_;  // Where each `to_shared` that alternates wrote last.
  std::map<const ir::Op*, Text> rounds_;   // How often each exchange that repeats has run.
  std::set<Text> instructions_;
  bool cluster_is_ready_ = false;
};

}  // namespace deuteron::cuda
