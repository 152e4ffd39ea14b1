#include <map>

#include "fuzz/targets.h"
#include "ir/verifier.h"
#include "passes/optimize.h"
#include "passes/solve_inductions.h"
#include "triton/flatten.h"
#include "triton/flow.h"
#include "triton/import.h"
#include "triton/parser.h"
#include "triton/raise.h"

namespace deuteron::fuzz {
namespace {

using ir::DType;

/// Passes anything that a function takes, and stores what it gives.
class AnyCaller : public triton::Caller {
 public:
  ir::Kernel kernel;

  void import(const triton::Function& function) {
    kernel.index_dtype = triton::needs_wide_indices(function) ? DType::I64 : DType::I32;
    ir::make_root(kernel, {{kernel.index(0), kernel.index(4)}});
    ir::Builder builder(kernel, kernel.body().ops);
    triton::Invocation invocation;
    invocation.ids.fill(builder.cast(kernel.body().args[0], DType::I32));
    invocation.counts.fill(kernel.constant(DType::I32, int64_t{4}));
    for (const triton::Id id : function.body().args) {
      const triton::Type& type = function.type(id);
      std::vector<ir::Axis*> axes;
      for (const int64_t size : triton::real_sizes(type.shape))
        axes.push_back(kernel.add_axis({.name = "given", .block = size}));
      const DType dtype = type.is_number() ? type.dtype : DType::Bool;
      invocation.arguments.push_back(builder.load(memory(id, dtype), {{kernel.index(0)}}, axes));
    }
    triton::find_shaping_parameters(function);
    for (ir::Value* result : triton::import_function(function, invocation, *this, builder))
      builder.store(memory(-1, result->dtype()), {{kernel.index(0)}}, result);
  }

  ir::Tensor* memory(int parameter, DType dtype) override {
    ir::Tensor*& tensor = tensors_[{parameter, dtype}];
    if (tensor == nullptr)
      tensor = kernel.add_tensor({"x", dtype, {kernel.index(1 << 20)}, {kernel.index(1)}, 16});
    return tensor;
  }

  ir::Value* address(int /*parameter*/) override {
    return kernel.add_scalar("address", DType::I64);
  }
  ir::Tensor* address_space(DType dtype) override { return memory(-1, dtype); }
  ir::Tensor* failure() override { return kernel.add_tensor({"failed", DType::I64}); }
  int64_t add_assertion(const std::string& /*message*/, const Loc& /*loc*/) override { return 1; }

  ir::Value* read(int /*parameter*/, const ir::Builder& /*builder*/, ir::Value* loaded) override {
    return loaded;
  }

  ir::Value* write(int /*parameter*/, const ir::Builder& /*builder*/, ir::Value* value,
                   const std::function<ir::Value*()>& /*old*/) override {
    return value;
  }

 private:
  std::map<std::pair<int, DType>, ir::Tensor*> tensors_;
};

}  // namespace

bool try_ttir(std::string_view text) {
  const auto source =
      std::make_shared<const Source>(Source{"syntax_kernels.py", std::string(text)});
  AnyCaller caller;
  try {
    caller.import(triton::flatten(triton::parse_module(source, {source})));
  } catch (const Error& error) {
    if (error.code() == Code::Internal || error.loc().line <= 0) throw;
    return false;
  }
  ir::verify(caller.kernel);
  solve_inductions(caller.kernel);
  optimize(caller.kernel);
  triton::raise_accesses(caller.kernel);
  return true;
}

int deuteron_fuzz_ttir(const uint8_t* data, size_t size) {
  try_ttir({reinterpret_cast<const char*>(data), size});
  return 0;
}

}  // namespace deuteron::fuzz
