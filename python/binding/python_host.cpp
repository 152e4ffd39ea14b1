#include "python_host.h"

#include "errors.h"
#include "host_code.h"
#include "numpy_arrays.h"
#include "runtime/cuda_memory.h"
#include "runtime/plan_executor.h"
#include "tensor_reader.h"

namespace deuteron::python {
namespace {

nb::handle object_of(const void* object) {
  return static_cast<PyObject*>(const_cast<void*>(object));
}

bool is_torch_tensor(const Input& input) {
  return input.object != nullptr && PyTorch::owner_of(object_of(input.object)) != nullptr;
}

/// Kernels have no backward yet. Whatever one computes from tensors that require gradients gets a
/// `grad_fn` that raises, so that no gradient is lost in silence.
class GradientGuard {
 public:
  explicit GradientGuard(const Loc& definition) : definition_(definition) {}

  void note_source(nb::handle tensor) {
    const PyTorch& torch = PyTorch::get();
    if (torch.is_in_dual_level() && nb::cast<bool>(helper("has_tangent")(tensor))) {
      throw Error(Code::Unsupported, "a tensor carries a tangent, but kernels have no derivative")
          .help("wrap the call in a torch.autograd.Function that has a jvp, or detach the tensor");
    }
    if (torch.requires_grad(tensor) && torch.is_grad_enabled()) {
      sources_.push_back(nb::borrow(tensor));
    }
  }

  void check_writable(const Input& input) const {
    if (sources_.empty()) return;
    if (!nb::cast<bool>(helper("is_leaf_or_its_view")(object_of(input.object)))) return;
    throw Error(Code::Argument,
                fmt("the kernel writes to {}, a leaf that requires gradients", input.name))
        .help("call it under torch.no_grad(), or pass a clone");
  }

  void mark(nb::handle tensor) const {
    if (sources_.empty()) return;
    nb::list sources;
    for (const nb::object& source : sources_) sources.append(source);
    const Error error =
        Error(Code::Unsupported, definition_,
              "a gradient must pass through this kernel, but "
              "kernels have no backward")
            .help("wrap the call in a torch.autograd.Function, or detach its arguments");
    helper("refuse_backward")(tensor, sources, to_exception(error));
  }

  /// The same allocation may be returned twice, or through several views.
  void mark_once(nb::handle allocation) const {
    if (sources_.empty()) return;
    const PyTorch* torch = PyTorch::owner_of(allocation);
    if (torch != nullptr && !torch->requires_grad(allocation)) mark(allocation);
  }

 private:
  static nb::object helper(const char* name) { return import_from("deuteron._autograd", name); }

  const Loc& definition_;
  std::vector<nb::object> sources_;
};

class PythonHost : public Host {
 public:
  PythonHost(const Specialization& specialization, const Call& call, const Caller& caller)
      : specialization_(specialization),
        call_(call),
        caller_(caller),
        device_(call.device()),
        guard_(caller.definition) {}

  nb::object run() {
    for (const Input& input : call_.signature().inputs()) {
      if (is_torch_tensor(input)) guard_.note_source(object_of(input.object));
    }
    for_each_written([&](const Input& input) { guard_.check_writable(input); });
    // Before the launches, since one that fails may have written something.
    for_each_written([](const Input& it) { PyTorch::get().bump_version(object_of(it.object)); });
    Frame frame;
    const plan::Result& result = execute(specialization_, call_.signature(), *this, frame);
    for_each_written([&](const Input& input) { guard_.mark(object_of(input.object)); });
    return build(result, frame, true);
  }

  HostTensor allocate(ir::DType dtype, const ir::Ints& sizes, const ir::Ints& strides) override {
    if (uses_numpy()) return own(numpy::empty(dtype, sizes, strides));
    // `empty_like` has the fewest arguments to parse, so it is the cheapest way to a tensor.
    PyTorch& torch = PyTorch::get();
    const Signature& signature = call_.signature();
    for (size_t i = 0; i < signature.inputs().size(); ++i) {
      if (!signature.has_layout(static_cast<int>(i), dtype, sizes, strides)) continue;
      const nb::handle model = object_of(signature.inputs()[i].object);
      if (torch.is_plain_tensor(model)) return own(torch.empty_like(model));
    }
    return own(torch.empty(device_, dtype, sizes, strides));
  }

  void launch(Executable& executable, const ir::Arguments& arguments) override {
    void* stream = current_stream();
    const std::optional<plan::Warning> warning = [&] {
      const nb::gil_scoped_release release;
      return executable.launch(arguments, stream);
    }();
    if (warning) warn(caller_.kernel, *warning);
  }

  void check_interrupt() override {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }

  void read_element(const void* from, void* to, size_t bytes) override {
    void* stream = current_stream();
    const nb::gil_scoped_release release;
    copy_from(device_, to, from, bytes, stream);
  }

  void call_back(const plan::Callback& callback, const Loc& loc, Frame& frame) override {
    // A tensor that is hidden in an object may be returned with it.
    const bool may_escape = callback.result.kind == plan::Yield::Kind::Object;
    const nb::object library = library_of(call_);
    nb::list operands;
    for (const plan::Result& it : callback.operands) {
      operands.append(as_operand(library, it, build(it, frame, may_escape)));
    }
    const nb::object value = run_host_code(call_, library, callback.expression, operands, loc);
    for (const nb::object& tensor :
         receive(library, callback.result, value, operands, device_, frame, loc)) {
      guard_.note_source(tensor);
    }
  }

 private:
  void* current_stream() const {
    const PyTorch* torch = PyTorch::if_imported();
    const bool has_stream = device_.kind == Device::Kind::Cuda && torch != nullptr;
    return has_stream ? torch->current_stream(device_.index) : nullptr;
  }

  bool uses_numpy() const {
    return device_.kind == Device::Kind::Cpu &&
           (caller_.prefers_numpy || PyTorch::if_installed() == nullptr);
  }

  template <typename Action>
  void for_each_written(Action action) const {
    for (const plan::Input& entry : specialization_.plan().tensor_inputs) {
      const Input& input = call_.signature().inputs()[entry.input];
      if (entry.written && is_torch_tensor(input)) action(input);
    }
  }

  nb::object build_tensor(const HostTensor& tensor, bool is_returned) const {
    const nb::handle base = object_of(tensor.base.get());
    if (is_returned && !tensor.is_input) guard_.mark_once(base);
    if (!tensor.is_view) return nb::borrow(base);
    if (PyTorch::owner_of(base) == nullptr && uses_numpy()) {
      return numpy::view(base, tensor.dtype, tensor.sizes, tensor.strides, tensor.offset);
    }
    return PyTorch::get().view(base, tensor.dtype, tensor.sizes, tensor.strides, tensor.offset);
  }

  nb::object build(const plan::Result& result, const Frame& frame, bool is_returned) const {
    using Kind = plan::Result::Kind;
    if (result.kind == Kind::None) return nb::none();
    if (result.kind == Kind::Tensor) return build_tensor(frame.tensors[result.tensor], is_returned);
    if (result.kind == Kind::Scalar) return to_python(result.scalar, frame.scalars);
    if (result.kind == Kind::Text) return to_python(result.text);
    if (result.kind == Kind::DType && uses_numpy()) return numpy::from_dtype(result.dtype);
    if (result.kind == Kind::DType) return nb::borrow(PyTorch::get().from_dtype(result.dtype));
    if (result.kind == Kind::Handle) return call_.handle(result.handle).object;
    if (result.kind == Kind::Object)
      return nb::borrow(object_of(frame.tensors[result.tensor].base.get()));

    nb::list items;
    for (const plan::Result& item : result.items) items.append(build(item, frame, is_returned));
    if (result.kind == Kind::Python)
      return run_host_code(call_, library_of(call_), result.text, items, {});
    if (result.kind == Kind::Tuple) return nb::tuple(items);
    if (result.kind == Kind::List) return items;
    nb::dict entries;
    for (size_t i = 0; i < items.size(); i += 2) entries[items[i]] = items[i + 1];
    return entries;
  }

  const Specialization& specialization_;
  const Call& call_;
  const Caller& caller_;
  Device device_;
  GradientGuard guard_;
};

}  // namespace

nb::object run_plan(const Specialization& specialization, const Call& call, const Caller& caller) {
  return PythonHost(specialization, call, caller).run();
}

nb::object to_python(const plan::Expr& expr, const std::vector<ir::Number>& slots) {
  const ir::Number number = evaluate(expr, slots);
  if (expr.type == ir::DType::Bool) return nb::bool_(std::get<int64_t>(number) != 0);
  return std::visit([](auto value) { return nb::cast(value); }, number);
}

void warn(nb::handle kernel, const plan::Warning& warning) {
  kernel.attr("_warn")(to_python(warning.name), to_python(warning.text));
}

}  // namespace deuteron::python
