// The functions of `deuteron.language` that touch memory: loads, stores and atomics.
#include <string>

#include "frontend/builtins.h"
#include "frontend/indexing.h"

namespace deuteron::frontend {
namespace {

/// One of `choices`, of which the first is the default.
std::string one_of(Context& context, const Value& value, std::string_view what,
                   const std::vector<std::string>& choices) {
  if (value.is<None>()) return choices[0];
  if (!value.is<std::string>()) context.wrong_type(what, "a string", value);
  for (const std::string& choice : choices) {
    if (choice == value.get<std::string>()) return choice;
  }
  throw context.error(Code::Argument, fmt("{} cannot be '{}'", what, value.get<std::string>()))
      .help(fmt("use one of: {}", join(choices)));
}

Value update_atomically(Call& call, const std::string& update) {
  Context& context = call.context;
  context.require_device(call.title());
  const Values a =
      call.bind(update == "cas" ? "target index expected value sem?" : "target index value sem?");
  const std::string order =
      one_of(context, a.back(), "sem", {"relaxed", "acquire", "release", "acq_rel"});
  return atomic(context, a[0], a[1], {a.begin() + 2, a.end() - 1}, update, order);
}

Value stack_like(Call& call) {
  Context& context = call.context;
  context.require_device(call.title());
  const Values a = call.bind("tensor_like dev_ptrs");
  if (!a[0].is<HostTensor>()) {
    throw context
        .error(Code::Type, fmt("tensor_like must be a host tensor, not {}", describe(a[0])))
        .help("pass a tensor that has the sizes, strides and dtype of those in the stack");
  }
  const Tensor pointers = context.tensor(a[1]);
  if (pointers.dtype() != DType::U64 && pointers.dtype() != DType::I64) {
    throw context
        .error(Code::Type, fmt("dev_ptrs must hold uint64, not {}", torch_name(pointers.dtype())))
        .help("load it from torch.tensor([t.data_ptr() for t in tensors], dtype=torch.uint64)");
  }
  return StackTensor{a[0].get<HostTensor>(), pointers};
}

}  // namespace

void add_atomic_builtins(BuiltinTable& table) {
  table.add("dl.load", [](Call& call) {
    const Values a = call.bind("tensor index extra_mask? eviction_policy?");
    if (!a[3].is<None>() && !a[3].is<std::string>()) {
      call.context.wrong_type("eviction_policy", "a string", a[3]);
    }
    return load(call.context, a[0], a[1], a[2]);
  });
  table.add("dl.store", [](Call& call) {
    const Values a = call.bind("tensor index value extra_mask?");
    store(call.context, a[0], a[1], a[2], a[3]);
    return None{};
  });
  for (const std::string update : {"add", "and", "or", "xor", "max", "min", "xchg", "cas"}) {
    table.add("dl.atomic_" + update,
              [update](Call& call) { return update_atomically(call, update); });
  }
  table.add("dl.stacktensor_like", stack_like);
}

}  // namespace deuteron::frontend
