// One kernel as a function: tiles are tensors, and its tensors are memrefs.
#pragma once

#include <map>
#include <unordered_map>
#include <vector>

#include "ir/views.h"
#include "mlir/writer.h"

namespace deuteron::mlir {

/// The function takes, for each tensor, the flat memref that it lies in and its offset there; and
/// then the scalars. The methods are spread over the files named below.
class KernelWriter {
 public:
  /// `stored` has the dtype of each of those memrefs, which has the size of the tensor's.
  KernelWriter(Writer& out, const ir::Kernel& kernel, const std::vector<DType>& stored)
      : out_(out), kernel_(kernel), stored_(stored) {}

  void write(const Text& name);

 private:
  using Body = std::function<Text(const Texts& elements)>;

  struct Memory {
    Text flat;
    Text offset;
    DType dtype = DType::F32;
  };

  // kernel_writer.cpp
  Text name(const ir::Value* value);
  Texts names(const std::vector<ir::Value*>& values);
  static ir::Ints sizes_of(const ir::Type& type);
  static Text type_of(const ir::Type& type);
  static Text types_of(const std::vector<ir::Value*>& values);
  void bind(const std::vector<ir::Value*>& values, const Texts& names);
  Text valid_lanes(const ir::Axis* axis);
  bool is_masked(const ir::Axis* axis) const;
  void write(const ir::Op* op);
  void write_region(const ir::Region& region);
  void enter(const ir::Range& range, const Text& position, const std::function<void()>& body);
  void write_root();
  void write_loop(ir::Loop loop);
  void write_endless_loop(ir::Loop loop);
  void write_branch(const ir::Op* op);

  // tiles.cpp
  Text generic(const ir::Type& type, const std::vector<ir::Value*>& inputs, const Body& body,
               const ir::Ints* dims = nullptr);
  Text lane(int dim);
  Text filled(const ir::Type& type, const Text& scalar);
  Text pointwise(const ir::Op* op);
  Text reshape(const ir::Op* op);
  Text extract(const ir::Op* op);
  Text masked(ir::Value* tile, int dim, DType dtype, ir::Number filler);
  Text reduce(const ir::Op* op);
  Text dot(const ir::Op* op);

  // lanes.cpp
  void for_each_lane(const ir::Type& type, int skipped, Texts at,
                     const std::function<void(Texts&)>& body);
  Text element(const ir::Value* value, const Texts& at);
  Text new_buffer(const ir::Type& type);
  void set_element(const Text& buffer, const ir::Type& type, const Texts& at, const Text& x);
  Text finish(const Text& buffer, const ir::Type& type);
  Text address(ir::Access access, const Texts& at);
  bool copy_slice(ir::Access access, const Text& buffer);
  Text update(ir::Access access, const Texts& at, const Text& place);
  void write_access(ir::Access access);
  void write_combination(ir::Combination view);
  void write_sort(const ir::Op* op);

  Writer& out_;
  const ir::Kernel& kernel_;
  const std::vector<DType>& stored_;
  std::unordered_map<const ir::Value*, Text> names_;
  std::map<const ir::Tensor*, Memory> memories_;
  std::map<const ir::Axis*, Text> valid_;  // As indices, for the axes that have masked lanes.
};

}  // namespace deuteron::mlir
