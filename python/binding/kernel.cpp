#include "kernel.h"

#include <algorithm>

#include "autograd.h"
#include "python_host.h"
#include "python_tuner.h"
#include "runtime/stopwatch.h"
#include "toolchain.h"

namespace deuteron::python {
namespace {

/// The line after the decorators.
Loc find_definition(const frontend::Object& function) {
  const Source& source = *function.source;
  const auto lines = static_cast<int>(std::count(source.text.begin(), source.text.end(), '\n'));
  for (int line = source.first_line; line <= source.first_line + lines; ++line) {
    const std::string_view text = Loc{function.source, line}.line_text();
    const size_t indent = std::min(text.find_first_not_of(" \t"), text.size());
    if (!text.substr(indent).starts_with("def ")) continue;
    const size_t end = std::min(text.find('('), text.size());
    return {function.source, line, static_cast<int>(indent) + 1, static_cast<int>(end) + 1};
  }
  return {function.source, source.first_line, 1, 1};
}

Backend backend_for(Device device, const Kernel::Purpose& purpose, std::optional<bool> interpret) {
  const bool needs_cuda = purpose.emit == "cuda" || purpose.emit == "ptx";
  const bool needs_cpu = purpose.emit == "cpp";
  if (purpose.emit == "mlir") return {Backend::Kind::Interpreter};  // It suits no target better.
  if (!purpose.target) {
    if (needs_cuda) return cuda_backend(device);
    if (needs_cpu) return {Backend::Kind::Cpu};
    return choose_backend(device, interpret);
  }
  const Backend backend = parse_backend(*purpose.target);
  if (backend.emits_cuda() ? needs_cpu : needs_cuda) {
    throw Error(Code::Argument, fmt("there is no {} code for {}", purpose.emit, *purpose.target))
        .help("ask for cpp with the target cpu, or for cuda or ptx with one such as sm_90a");
  }
  return backend;
}

/// The graph would have the example's result in it as a constant.
void check_untraced() {
  const PyTorch* torch = PyTorch::if_imported();
  if (torch == nullptr || !torch->is_making_graph()) return;
  throw Error(Code::Unsupported, "make_fx cannot record the call of a kernel")
      .help("use torch.compile, or wrap the call in a torch.library.custom_op");
}

void print_to_stderr(std::string_view text) {
  nb::print(to_python(text), {}, import_from("sys", "stderr"));
}

}  // namespace

Kernel::Kernel(nb::handle function, nb::handle source, std::vector<bool> constexprs, bool has_key)
    : function_(nb::borrow(function)),
      parameters_(parameters_of(function)),
      constexprs_(std::move(constexprs)),
      has_key_(has_key),
      description_{.kind = frontend::Object::Kind::Function,
                   .text = str_of(function.attr("__name__")),
                   .source = to_source(source),
                   .lambda_column = nb::cast<int>(source.attr("lambda_column"))},
      definition_(find_definition(description_)) {
  constexprs_.resize(parameters_.size());
}

void Kernel::configure(Options options) {
  options_ = std::make_shared<const Options>(std::move(options));
  pinned_.clear();
  variants_.clear();
}

nb::object Kernel::call(nb::handle self, nb::handle args, nb::handle kwargs) {
  Call call = start_call();
  Request request = read_request(self, args, kwargs, {}, call);
  check_runnable(call.device());
  check_untraced();
  std::shared_ptr<Variant> variant = find_or_tune(self, request, call);
  std::vector<int> wanted = inputs_requiring_grad(call);
  if (wanted.empty())
    return run_plan(*variant->specialization, call, {self, variant->prefers_numpy});
  return call_for_autograd(self, request, call, std::move(variant), std::move(wanted));
}

nb::object Kernel::call_for_autograd(nb::handle self, Request& request, Call& call,
                                     std::shared_ptr<Variant> variant, std::vector<int> wanted) {
  const plan::Plan& plan = variant->specialization->plan();
  if (has_custom_backward_) {
    return self.attr("_call_for_custom_backward")(to_tuple(request.values),
                                                  to_tuple(objects_of(call, wanted)),
                                                  to_tuple(written_tensors(plan, call)));
  }
  request.substitutes = densify(plan, call, wanted);
  if (!request.substitutes.empty()) {
    call = Call(function_, request.options->static_shapes, request.substitutes);
    read_arguments(request, call, nullptr);
    variant = find_or_compile(self, request, call);
    wanted = inputs_requiring_grad(call);
  }
  return run_for_autograd(*variant->specialization, call, {self, variant->prefers_numpy}, wanted,
                          definition_);
}

nb::tuple Kernel::record(nb::handle self, nb::handle args, nb::handle kwargs,
                         const nb::list& wanted) {
  Call call = start_call();
  const Request request = read_request(self, args, kwargs, {}, call);
  check_runnable(call.device());
  check_untraced();
  const std::shared_ptr<Variant> variant = find_or_tune(self, request, call);
  return python::record(*variant->specialization, call, {self, variant->prefers_numpy},
                        inputs_among(call, wanted));
}

nb::tuple Kernel::footprint(nb::handle self, nb::handle args, nb::handle kwargs) {
  Call call = start_call();
  const Request request = read_request(self, args, kwargs, {}, call);
  const std::shared_ptr<Variant> variant = find_or_compile(self, request, call);
  nb::list tensors;
  for (const Input& input : call.signature().inputs()) {
    if (is_torch_tensor(input)) tensors.append(object_of(input.object));
  }
  return nb::make_tuple(tensors, to_tuple(written_tensors(variant->specialization->plan(), call)));
}

std::shared_ptr<Specialization> Kernel::differentiate(nb::handle self, nb::handle args,
                                                      const Purpose& purpose,
                                                      const nb::list& wanted, bool backward) {
  Call call = start_call();
  const Request request = read_request(self, args, {}, purpose, call);
  const std::shared_ptr<Variant> variant = find_or_compile(self, request, call);
  const std::shared_ptr<CompiledDerivative> derivative =
      derivative_of(*variant->specialization, call, inputs_among(call, wanted));
  const nb::gil_scoped_release release;
  return {derivative, backward ? &derivative->backward() : &derivative->forward()};
}

std::shared_ptr<Kernel::Variant> Kernel::specialize(nb::handle self, nb::handle args,
                                                    const Purpose& purpose) {
  Call call = start_call();
  const Request request = read_request(self, args, {}, purpose, call);
  return find_or_compile(self, request, call);
}

exporter::Variant Kernel::for_export(nb::handle self, nb::handle args, const Purpose& purpose,
                                     nb::handle wanted) {
  Call call = start_call();
  const Request request = read_request(self, args, {}, purpose, call);
  if (request.backend.emits_cuda()) register_nvrtc_folders();
  exporter::Variant made{.code = find_or_compile(self, request, call)->specialization};
  for (const Input& input : call.signature().inputs()) made.numbers.push_back(input.number);
  if (!wanted.is_none()) {
    made.wanted = inputs_among(call, nb::cast<nb::list>(wanted));
    made.derivative = derivative_of(*made.code, call, made.wanted);
  }
  Call described = start_call();
  made.arguments.resize(parameters_.size());
  read_arguments(request, described, made.arguments.data());
  set_storages(made.arguments, described.signature().storages());
  return made;
}

bool Kernel::finds_the_same(nb::handle self, nb::handle args, nb::handle others,
                            const Purpose& purpose) {
  Call call = start_call();
  Call other = start_call();
  const Request request = read_request(self, args, {}, purpose, call);
  read_request(self, others, {}, purpose, other);
  const auto are_alike = [](const Call::Handle& a, const Call::Handle& b) {
    return a.object.type().is(b.object.type()) &&
           (!PyFunction_Check(a.object.ptr()) ||
            PyFunction_GetCode(a.object.ptr()) == PyFunction_GetCode(b.object.ptr()));
  };
  if (!std::ranges::equal(call.handles(), other.handles(), are_alike)) return false;
  const auto& inputs = call.signature().inputs();
  const auto& other_inputs = other.signature().inputs();
  const auto given = std::ssize(inputs);
  const auto other_given = std::ssize(other_inputs);
  return replay(find_or_compile(self, request, call)->lookups, other) &&
         std::equal(inputs.begin() + given, inputs.end(), other_inputs.begin() + other_given,
                    other_inputs.end(),
                    [](const Input& a, const Input& b) { return a.number == b.number; });
}

std::vector<std::string> Kernel::parameter_names() const {
  std::vector<std::string> names;
  for (const Parameter& parameter : parameters_) names.push_back(str_of(parameter.name));
  return names;
}

void Kernel::pin(nb::handle self, nb::handle args, const UserConfig& config) {
  Call call = start_call();
  const Request request = read_request(self, args, {}, {}, call);
  const Key& key = call.signature().key();
  check_legal(*compile(request, {config, {}}).variant->specialization);
  pinned_.insert_or_assign(key, config);
  variants_.erase(key);
}

Call Kernel::start_call() const {
  expect(options_ != nullptr, "a kernel is used before it has settings");
  return {function_, options_->static_shapes};
}

Kernel::Request Kernel::read_request(nb::handle self, nb::handle args, nb::handle kwargs,
                                     const Purpose& purpose, Call& call) const {
  Request request{options_, bind_arguments(function_, parameters_, args, kwargs)};
  if (has_key_) {
    nb::list values;
    for (const nb::object& value : request.values) values.append(value);
    request.key_number = nb::cast<int64_t>(self.attr("_key_number")(*values));
  }
  if (const PyTorch* torch = PyTorch::if_imported()) request.default_dtype = torch->default_dtype();
  read_arguments(request, call, nullptr);
  request.backend = backend_for(call.device(), purpose, request.options->interpret);
  return request;
}

void Kernel::read_arguments(const Request& request, Call& call,
                            frontend::Object* descriptions) const {
  for (size_t i = 0; i < parameters_.size(); ++i) {
    call.read(request.values[i], {view_of(parameters_[i].name), constexprs_[i]},
              descriptions != nullptr ? descriptions + i : nullptr);
  }
  call.signature().add_word(request.key_number);
  call.signature().add_word(static_cast<int64_t>(request.default_dtype));
}

std::shared_ptr<Kernel::Variant> Kernel::find(Call& call) const {
  const Call::Mark mark = call.mark();
  return variants_.find(call.signature().key(), [&](const Variant& it) {
    if (replay(it.lookups, call) && it.specialization->accepts(call.signature().inputs())) {
      return true;
    }
    call.rewind(mark);
    return false;
  });
}

std::shared_ptr<Kernel::Variant> Kernel::find_or_compile(nb::handle self, const Request& request,
                                                         Call& call) {
  const Key& key = call.signature().key();
  const auto argument_words = static_cast<ptrdiff_t>(key.size());
  call.signature().add_backend(request.backend);
  // More than one round is needed only if another thread rebinds a global, or resets the kernel.
  constexpr int kMaxRounds = 4;
  for (int round = 0; round < kMaxRounds; ++round) {
    if (std::shared_ptr<Variant> variant = find(call)) return variant;
    if (request.backend.emits_cuda()) register_nvrtc_folders();
    const auto pinned = pinned_.find({key.begin(), key.begin() + argument_words});
    const Compiled made = pinned != pinned_.end()
                              ? recompile(request, UserConfig(pinned->second), key)
                              : compile_as_tuned(self, request, key);
    announce(self, request, *made.variant);
    if (std::shared_ptr<Variant> rival = find(call)) return rival;
    variants_.insert(made.key, made.variant);
  }
  throw changing_global();
}

std::shared_ptr<Kernel::Variant> Kernel::find_or_tune(nb::handle self, const Request& request,
                                                      Call& call) {
  const Call::Mark start = call.mark();
  std::shared_ptr<Variant> variant = find_or_compile(self, request, call);
  if (!variant->is_due_for_tuning || !may_tune_now(call.device())) return variant;
  tune_first_call(self, request, call, *variant);
  call.rewind(start);
  return find_or_compile(self, request, call);
}

/// Only a back end can tell whether block sizes fit.
void Kernel::check_legal(Specialization& specialization) {
  const nb::gil_scoped_release release;
  specialization.block_sizes();
}

Error Kernel::changing_global() {
  return Error(Code::HostCode, "a global or an attribute that the kernel reads keeps changing")
      .help("pass its value as an argument");
}

Kernel::Compiled Kernel::compile_first_legal(const Request& request,
                                             const std::vector<UserConfig>& configs,
                                             const Key& key) const {
  if (configs.size() == 1) return recompile(request, configs[0], key);
  std::vector<Error> refusals;
  for (const UserConfig& config : configs) {
    try {
      Compiled made = recompile(request, config, key);
      check_legal(*made.variant->specialization);
      return made;
    } catch (const Error& error) {
      if (error.code() == Code::Internal) throw;
      refusals.push_back(error);
    }
  }
  throw std::move(refusals[0])
      .note({}, fmt("that is with the first of {} configs, and none compiles", configs.size()));
}

Kernel::Compiled Kernel::recompile(const Request& request, const UserConfig& config,
                                   const Key& key) const {
  const auto latest = variants_.find(key, [](const Variant&) { return true; });
  if (latest == nullptr) return compile(request, {config, {}});
  for (const Varying varying : {Varying::Numbers, Varying::Floats}) {
    try {
      return compile(request, {config, latest->lookups, varying});
    } catch (const Error&) {
      continue;  // The kernel may need a constant, as to keep a branch from being checked.
    }
  }
  return compile(request, {config, latest->lookups});
}

Kernel::Compiled Kernel::compile(const Request& request, Attempt attempt) const {
  frontend::Options options = request.options->frontend;
  options.processor_count = processor_count(request.backend);
  options.default_dtype = request.default_dtype;
  options.block_sizes = attempt.config.schedule.block_sizes;
  options.tunables = attempt.config.tunables;

  const Stopwatch watch;
  Call call(function_, request.options->static_shapes, request.substitutes);
  std::vector<frontend::Object> arguments(parameters_.size());
  read_arguments(request, call, arguments.data());
  call.signature().add_backend(request.backend);
  Key key = call.signature().key();
  options.device = to_text(call.device());

  RecordingEnvironment environment(call, attempt.storages, attempt.history, attempt.varying);
  environment.number_storages(arguments);
  plan::Plan plan = frontend::compile(description_, arguments, environment, options);
  if (std::optional<std::vector<int>> corrected = environment.misstated_storages()) {
    expect(attempt.storages.empty(), "which tensors overlap changed between two compilations");
    attempt.storages = std::move(*corrected);
    return compile(request, std::move(attempt));
  }
  auto specialization = std::make_shared<Specialization>(
      std::move(plan),
      Specialization::Options{request.backend, attempt.config.schedule,
                              request.options->reserved_sms, attempt.config.launches,
                              attempt.config.backward_launches,
                              request.options->uses_stored_tunings},
      watch.seconds());
  return {std::move(key), std::make_shared<Variant>(Variant{
                              environment.lookups(), call.described_code(), attempt.config.object,
                              call.allocates_with_numpy(), std::move(specialization)})};
}

void Kernel::announce(nb::handle self, const Request& request, const Variant& variant) const {
  for (const plan::Warning& warning : variant.specialization->plan().warnings) warn(self, warning);
  if (request.options->log) {
    print_to_stderr(fmt("deuteron: compiling variant {} of {}, with {}", variant_count() + 1,
                        description_.text, view_of(nb::repr(variant.config))));
  }
  if (request.options->print_code) print_to_stderr(variant.specialization->source());
}

}  // namespace deuteron::python
