// The C++ interface: the same path as a call from Python, with no globals to guard.
#include <cstdio>
#include <new>
#include <utility>

#include "deuteron/deuteron.h"
#include "frontend/parser.h"
#include "runtime/cuda_memory.h"
#include "runtime/dlpack.h"
#include "runtime/plan_executor.h"
#include "runtime/specialization_table.h"
#include "runtime/standard_names.h"
#include "runtime/stopwatch.h"

namespace deuteron {
namespace {

using frontend::Object;

struct Parameter {
  std::string name;
  bool is_constexpr = false;
};

ir::Ints strides_of(const Tensor& tensor) {
  return tensor.strides.empty() ? dlpack::row_major_strides(tensor.sizes) : tensor.strides;
}

Object describe_tensor(const Tensor& tensor, const std::string& name, Signature& signature) {
  const std::optional<ir::DType> dtype = dlpack::to_dtype(
      {static_cast<dlpack::TypeCode>(tensor.type_code), tensor.bits, tensor.lanes});
  const std::optional<Device> device =
      dlpack::to_device(static_cast<dlpack::DeviceType>(tensor.device_type), tensor.device_id);
  ir::Ints strides = strides_of(tensor);
  if (!dtype || !device || strides.size() != tensor.sizes.size()) {
    throw Error(Code::Argument, fmt("{} is not a tensor that kernels take", name))
        .help(
            "it must hold bools, integers or floats, on the CPU or an NVIDIA "
            "GPU, and have a stride for each size");
  }
  const TensorRef ref{
      tensor.data, *device, *dtype, tensor.sizes, strides, false, const_cast<Tensor*>(&tensor)};
  return signature.describe(ref, signature.add_tensor(ref, name));
}

Object describe(const Argument& argument, const Parameter& parameter, Signature& signature) {
  const auto scalar = [&](Object::Kind kind, ir::Number value) {
    const int input = signature.add_scalar(value, parameter.is_constexpr);
    return Object{.kind = kind, .input = input, .number = value};
  };
  signature.add_word(static_cast<int64_t>(argument.index()));
  if (const auto* flag = std::get_if<bool>(&argument))
    return scalar(Object::Kind::Bool, int64_t{*flag});
  if (const auto* integer = std::get_if<int64_t>(&argument))
    return scalar(Object::Kind::Int, *integer);
  if (const auto* real = std::get_if<double>(&argument)) return scalar(Object::Kind::Float, *real);
  if (const auto* text = std::get_if<std::string>(&argument)) {
    signature.add_text(*text);
    return {.kind = Object::Kind::Text, .text = *text};
  }
  const auto* tensor = std::get_if<Tensor>(&argument);
  return tensor != nullptr ? describe_tensor(*tensor, parameter.name, signature) : Object{};
}

void set_dtype(Tensor& tensor, ir::DType dtype) {
  const dlpack::Type type = dlpack::type_of(dtype);
  tensor.type_code = static_cast<uint8_t>(type.code);
  tensor.bits = type.bits;
  tensor.lanes = type.lanes;
}

std::shared_ptr<void> allocate_on_cpu(size_t bytes) {
  static constexpr std::align_val_t kCacheLine{64};
  return {operator new(bytes, kCacheLine), [](void* data) { operator delete(data, kCacheLine); }};
}

/// Its object for an input or an allocation is a `Tensor`.
class NativeHost : public Host {
 public:
  NativeHost(Device device, const CallOptions& options) : device_(device), options_(options) {}

  HostTensor allocate(ir::DType dtype, const ir::Ints& sizes, const ir::Ints& strides) override {
    const bool on_gpu = device_.kind == Device::Kind::Cuda;
    if (on_gpu && !options_.allocate) {
      throw Error(Code::Argument, "the kernel allocates a tensor on the GPU")
          .help("set CallOptions::allocate");
    }
    size_t bytes = ir::size_bytes(dtype);
    for (const int64_t size : sizes) {
      if (__builtin_mul_overflow(bytes, size, &bytes)) throw std::bad_alloc();
    }
    std::shared_ptr<void> memory =
        options_.allocate ? options_.allocate(bytes) : allocate_on_cpu(bytes);
    if ((memory == nullptr && bytes > 0) || reinterpret_cast<uintptr_t>(memory.get()) % 16 != 0) {
      throw Error(Code::Argument, fmt("CallOptions::allocate failed to give {} bytes", bytes))
          .help("it must give memory that is aligned to 16 bytes");
    }
    const auto place = on_gpu ? dlpack::DeviceType::Cuda : dlpack::DeviceType::Cpu;
    auto tensor = std::make_shared<Tensor>(Tensor{memory.get(), static_cast<int32_t>(place),
                                                  device_.index, 0, 0, 0, sizes, strides, memory});
    set_dtype(*tensor, dtype);
    return {memory.get(), dtype, std::move(tensor)};
  }

  void launch(Executable& executable, const ir::Arguments& arguments) override {
    const std::optional<plan::Warning> warning = executable.launch(arguments, options_.stream);
    if (warning) std::fputs((warning->text + "\n").c_str(), stderr);
  }

  void read_element(const void* from, void* to, size_t bytes) override {
    copy_from(device_, to, from, bytes, options_.stream);
  }

  void call_back(const plan::Callback& /*callback*/, const Loc& loc, Frame& /*frame*/) override {
    throw Error(Code::HostCode, loc, "this host code needs Python")
        .help("compute it before the call, and pass it as an argument");
  }

 private:
  Device device_;
  const CallOptions& options_;
};

void collect_tensors(const plan::Result& result, const Frame& frame, std::vector<Tensor>& tensors) {
  for (const plan::Result& item : result.items) collect_tensors(item, frame, tensors);
  if (result.kind != plan::Result::Kind::Tensor) return;
  const HostTensor& slot = frame.tensors[result.tensor];
  Tensor& tensor = tensors.emplace_back(*static_cast<const Tensor*>(slot.base.get()));
  if (!slot.is_view) return;
  set_dtype(tensor, slot.dtype);
  tensor.data = slot.data;
  tensor.sizes = slot.sizes;
  tensor.strides = slot.strides;
}

}  // namespace

class Kernel::Compiled {
 public:
  Compiled(Source source, KernelOptions options)
      : function_{.kind = Object::Kind::Function,
                  .source = std::make_shared<const Source>(std::move(source))},
        options_(std::move(options)) {
    const std::string& precision = options_.dot_precision;
    if (precision != "tf32" && precision != "tf32x3" && precision != "ieee") {
      throw Error(Code::Config, fmt("dot_precision is '{}'", precision))
          .help("make it tf32, tf32x3 or ieee");
    }
    const frontend::Node block = frontend::parse_statements(function_.source);
    if (block.children.size() != 1 || block[0].kind != frontend::Syntax::Def) {
      throw Error(Code::Syntax, Loc{function_.source, 1, 1}, "a kernel's source must be one def")
          .help("leave out the imports, and define other functions inside it");
    }
    function_.text = block[0].text;
    definition_ = block[0].loc;
    for (const frontend::Node& parameter : block[0][0].children) {
      if (parameter.text == "*" || parameter.text == "/") continue;
      if (parameter.text.starts_with('*')) {
        throw Error(Code::Unsupported, parameter.loc, "a kernel cannot take *args or **kwargs")
            .help("name each parameter");
      }
      const bool is_constexpr = parameter[0].spelling.find("constexpr") != std::string_view::npos;
      parameters_.push_back({parameter.text, is_constexpr});
    }
  }

  std::vector<Tensor> call(const std::vector<Argument>& arguments, const CallOptions& options) {
    if (arguments.size() != parameters_.size()) {
      throw Error(
          Code::Argument, definition_,
          fmt("the kernel takes {} arguments, not {}", parameters_.size(), arguments.size()))
          .help("give one for each parameter, even if it has a default");
    }
    Signature signature(options_.static_shapes);
    std::vector<Object> objects;
    objects.reserve(arguments.size());
    for (size_t i = 0; i < arguments.size(); ++i) {
      objects.push_back(describe(arguments[i], parameters_[i], signature));
    }
    const std::optional<Device> device = signature.device();
    if (!device) throw Error(Code::Argument, definition_, "no argument is a tensor");
    const Backend backend = choose_backend(*device);
    check_runnable(*device);
    signature.add_backend(backend);

    const std::shared_ptr<Specialization> specialization = specialize(objects, signature, backend);
    if (!specialization->is_loaded()) specialization->load();
    NativeHost host(*device, options);
    Frame frame;
    std::vector<Tensor> results;
    collect_tensors(execute(*specialization, signature, host, frame), frame, results);
    return results;
  }

 private:
  std::shared_ptr<Specialization> specialize(std::vector<Object>& objects,
                                             const Signature& signature, const Backend& backend) {
    const auto accepts = [&](const Specialization& it) { return it.accepts(signature.inputs()); };
    if (auto found = table_.find(signature.key(), accepts)) return found;
    const std::lock_guard lock(compiling_);
    if (auto found = table_.find(signature.key(), accepts)) return found;

    const frontend::Options options{.device = to_text(*signature.device()),
                                    .processor_count = processor_count(backend),
                                    .dot_precision = options_.dot_precision,
                                    .fast_math = options_.fast_math,
                                    .block_sizes = options_.block_sizes};
    const Stopwatch watch;
    const std::vector<int> storages = signature.storages();
    for (Object& object : objects) {
      if (object.kind == Object::Kind::Tensor) object.storage = storages[object.input];
    }
    StandardNames names;
    plan::Plan plan = frontend::compile(function_, objects, names, options);
    auto made = std::make_shared<Specialization>(
        std::move(plan), Specialization::Options{backend, {options_.block_sizes, options_.hints}},
        watch.seconds());
    table_.insert(signature.key(), made);
    return made;
  }

  Object function_;
  const KernelOptions options_;
  Loc definition_;
  std::vector<Parameter> parameters_;
  std::mutex compiling_;
  SpecializationTable<Specialization> table_;
};

Kernel::Kernel(std::string source, std::string path)
    : Kernel(std::move(source), std::move(path), {}) {}

Kernel::Kernel(std::string source, std::string path, KernelOptions options)
    : compiled_(std::make_shared<Compiled>(Source{std::move(path), std::move(source)},
                                           std::move(options))) {}

std::vector<Tensor> Kernel::operator()(const std::vector<Argument>& arguments,
                                       const CallOptions& options) const {
  return compiled_->call(arguments, options);
}

}  // namespace deuteron
