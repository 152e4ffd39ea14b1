#include "python_host.h"

#include <algorithm>
#include <utility>

#include "frontend/watches.h"
#include "host_code.h"
#include "numpy_arrays.h"
#include "runtime/cuda_memory.h"

namespace deuteron::python {
namespace {

thread_local bool rehearsing = false;

bool is_foreseeable(const plan::Yield& yield) {
  using Kind = plan::Yield::Kind;
  return yield.kind != Kind::Scalar && yield.kind != Kind::Object && yield.learned.empty() &&
         std::all_of(yield.items.begin(), yield.items.end(), is_foreseeable);
}

[[noreturn]] void refuse_rehearsal(const Loc& loc) {
  throw Error(Code::Unsupported, loc, "the host code needs the values in a tensor, or Python's own")
      .help("compute them outside the kernel, and pass them as arguments");
}

}  // namespace

void set_rehearsing(bool is_on) { rehearsing = is_on; }
bool is_rehearsing() { return rehearsing; }

PythonHost::PythonHost(const Call& call, const Caller& caller, GradientGuard& guard, Tape tape)
    : call_(call),
      caller_(caller),
      guard_(guard),
      device_(call.device()),
      frame_(std::move(spare<Frame>())),
      is_rehearsing_(rehearsing) {
  frame_.tape = std::move(tape);
}

PythonHost::~PythonHost() {
  frame_.tensors.clear();
  frame_.tape = {};
  spare<Frame>() = std::move(frame_);
}

Frame& PythonHost::run(Specialization& specialization) {
  if (!specialization.is_loaded()) {
    const nb::gil_scoped_release release;
    specialization.load();
  }
  for (const plan::Input& entry : specialization.plan().tensor_inputs) {
    const Input& input = call_.signature().inputs()[entry.input];
    if (entry.written && is_torch_tensor(input)) guard_.check_writable(input);
  }
  written_ = written_tensors(specialization.plan(), call_);
  // Before the launches, since one that fails may have written something.
  for (const nb::object& tensor : written_) PyTorch::get().bump_version(tensor);
  result_ = &execute(specialization, call_.signature(), *this, frame_);
  return frame_;
}

nb::object PythonHost::result(nb::list* bases) {
  for (const nb::object& tensor : written_) guard_.mark(tensor);
  bases_ = bases;
  return build(*result_, true);
}

HostTensor PythonHost::allocate(ir::DType dtype, const ir::Ints& sizes, const ir::Ints& strides) {
  if (uses_numpy()) return own(numpy::empty(dtype, sizes, strides));
  PyTorch& torch = PyTorch::get();
  if (is_rehearsing_) {  // A call back may use it as indices.
    return own(torch.empty(device_, dtype, sizes, strides).attr("zero_")());
  }
  void* data = nullptr;
  nb::object tensor = torch.empty(device_, dtype, sizes, strides, &data);
  return {data, dtype, hold(std::move(tensor))};
}

void PythonHost::launch(Executable& executable, const ir::Arguments& arguments) {
  if (is_rehearsing_) return;
  void* stream = current_stream(device_);
  const std::optional<plan::Warning> warning = [&] {
    const nb::gil_scoped_release release;
    return executable.launch(arguments, stream);
  }();
  if (warning) warn(caller_.kernel, *warning);
}

void PythonHost::check_interrupt() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void PythonHost::read_element(const void* from, void* to, size_t bytes) {
  if (is_rehearsing_) refuse_rehearsal({});
  void* stream = current_stream(device_);
  const nb::gil_scoped_release release;
  copy_from(device_, to, from, bytes, stream);
}

void PythonHost::call_back(const plan::Callback& callback, const Loc& loc, Frame& frame) {
  if (frontend::is_watch(callback)) return watches_.run(callback, call_, loc);
  if (is_rehearsing_ &&
      (callback.result.kind == plan::Yield::Kind::Ignored || !is_foreseeable(callback.result)))
    refuse_rehearsal(loc);
  has_called_back_ = true;
  // A tensor that is hidden in an object may be returned with it.
  const bool may_escape = callback.result.kind == plan::Yield::Kind::Object;
  const nb::object library = library_of(call_);
  nb::list operands;
  for (const plan::Result& it : callback.operands) {
    operands.append(as_operand(library, it, build(it, may_escape)));
  }
  const nb::object isolated = guard_.is_recording() ? guard_.isolate(operands) : nb::object();
  const nb::object value = run_host_code(call_, library, callback.expression, operands, loc);
  if (isolated) guard_.check_operands(isolated, loc);
  for (const nb::object& tensor :
       receive(library, callback.result, value, operands, written_, device_, frame, loc)) {
    guard_.check_result(tensor, loc);
  }
}

void* current_stream(Device device) {
  const PyTorch* torch = PyTorch::if_imported();
  const bool has_stream = device.kind == Device::Kind::Cuda && torch != nullptr;
  return has_stream ? torch->current_stream(device.index) : nullptr;
}

bool PythonHost::uses_numpy() const {
  return device_.kind == Device::Kind::Cpu &&
         (caller_.prefers_numpy || PyTorch::if_installed() == nullptr);
}

nb::object PythonHost::build_tensor(const HostTensor& tensor, bool is_returned) const {
  const nb::handle base = object_of(tensor.base.get());
  if (is_returned && !tensor.is_input) guard_.mark_once(base);
  nb::object built = nb::borrow(base);
  if (tensor.is_view && PyTorch::owner_of(base) == nullptr && uses_numpy()) {
    built = numpy::view(base, tensor.dtype, tensor.sizes, tensor.strides, tensor.offset);
  } else if (tensor.is_view) {
    built = PyTorch::get().view(base, tensor.dtype, {tensor.sizes, tensor.strides}, tensor.offset);
  }
  if (tensor.is_detached && PyTorch::owner_of(built) != nullptr) return built.attr("detach")();
  if (bases_ != nullptr) bases_->append(nb::make_tuple(built, base));
  return built;
}

nb::object PythonHost::build(const plan::Result& result, bool is_returned) const {
  using Kind = plan::Result::Kind;
  if (result.kind == Kind::None) return nb::none();
  if (result.kind == Kind::Tensor) return build_tensor(frame_.tensors[result.tensor], is_returned);
  if (result.kind == Kind::Scalar) return to_python(result.scalar, frame_.scalars);
  if (result.kind == Kind::Text) return to_python(result.text);
  if (result.kind == Kind::DType && uses_numpy()) return numpy::from_dtype(result.dtype);
  if (result.kind == Kind::DType) return nb::borrow(PyTorch::get().from_dtype(result.dtype));
  if (result.kind == Kind::Handle) return call_.handle(result.handle).object;
  if (result.kind == Kind::Object)
    return nb::borrow(object_of(frame_.tensors[result.tensor].base.get()));

  nb::list items;
  for (const plan::Result& item : result.items) items.append(build(item, is_returned));
  if (result.kind == Kind::Python)
    return run_host_code(call_, library_of(call_), result.text, items, {});
  if (result.kind == Kind::Tuple) return nb::tuple(items);
  if (result.kind == Kind::List) return items;
  nb::dict entries;
  for (size_t i = 0; i < items.size(); i += 2) entries[items[i]] = items[i + 1];
  return entries;
}

nb::object run_plan(Specialization& specialization, const Call& call, const Caller& caller,
                    GradientGuard guard) {
  PythonHost host(call, caller, guard);
  host.run(specialization);
  return host.result();
}

std::vector<nb::object> written_tensors(const plan::Plan& plan, const Call& call) {
  std::vector<nb::object> tensors;
  for (const plan::Input& entry : plan.tensor_inputs) {
    const Input& input = call.signature().inputs()[entry.input];
    if (entry.written && is_torch_tensor(input)) {
      tensors.push_back(nb::borrow(object_of(input.object)));
    }
  }
  return tensors;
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
