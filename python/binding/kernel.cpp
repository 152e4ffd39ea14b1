#include "kernel.h"

#include <algorithm>

#include "python_host.h"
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

}  // namespace

Kernel::Kernel(nb::handle function, nb::handle source, Options options)
    : function_(nb::borrow(function)),
      parameters_(parameters_of(function)),
      description_{.kind = frontend::Object::Kind::Function,
                   .text = str_of(function.attr("__name__")),
                   .source = to_source(source),
                   .lambda_column = nb::cast<int>(source.attr("lambda_column"))},
      definition_(find_definition(description_)),
      options_(std::move(options)) {
  options_.constexprs.resize(parameters_.size());
}

nb::object Kernel::call(nb::handle self, nb::handle args, nb::handle kwargs) {
  Call call(function_);
  Request request = read_request(self, args, kwargs, call);
  request.backend = backend_for(call.device(), {});
  check_runnable(call.device(), request.backend);
  const std::shared_ptr<Entry> entry = find_or_compile(self, request, call);
  Specialization& specialization = *entry->specialization;
  if (!specialization.is_loaded()) {
    const nb::gil_scoped_release release;
    specialization.load();
  }
  return run_plan(specialization, call, definition_);
}

std::shared_ptr<Specialization> Kernel::specialize(nb::handle self, nb::handle args,
                                                   const Purpose& purpose) {
  Call call(function_);
  Request request = read_request(self, args, {}, call);
  request.backend = backend_for(call.device(), purpose);
  return find_or_compile(self, request, call)->specialization;
}

Kernel::Request Kernel::read_request(nb::handle self, nb::handle args, nb::handle kwargs,
                                     Call& call) const {
  Request request{bind_arguments(function_, parameters_, args, kwargs)};
  if (options_.has_key) {
    nb::list values;
    for (const nb::object& value : request.values) values.append(value);
    request.key_number = nb::cast<int64_t>(self.attr("_key_number")(*values));
  }
  read_arguments(request, call, nullptr);
  return request;
}

void Kernel::read_arguments(const Request& request, Call& call,
                            frontend::Object* descriptions) const {
  for (size_t i = 0; i < parameters_.size(); ++i) {
    call.read(request.values[i], {view_of(parameters_[i].name), options_.constexprs[i]},
              descriptions != nullptr ? descriptions + i : nullptr);
  }
  call.signature().add_word(request.key_number);
}

Backend Kernel::backend_for(Device device, const Purpose& purpose) const {
  const bool needs_cuda = purpose.emit == "cuda" || purpose.emit == "ptx";
  const bool needs_cpu = purpose.emit == "cpp";
  if (!purpose.target) {
    if (needs_cuda) return cuda_backend(device);
    if (needs_cpu) return {Backend::Kind::Cpu};
    return options_.interpret ? Backend{Backend::Kind::Interpreter} : choose_backend(device);
  }
  const Backend backend = parse_backend(*purpose.target);
  if (backend.emits_cuda() ? needs_cpu : needs_cuda) {
    throw Error(Code::Argument, fmt("there is no {} code for {}", purpose.emit, *purpose.target))
        .help("ask for cpp with the target cpu, or for cuda or ptx with one such as sm_90a");
  }
  return backend;
}

std::shared_ptr<Kernel::Entry> Kernel::find(Call& call) const {
  const Call::Mark mark = call.mark();
  return table_.find(call.signature().key(), [&](const Entry& entry) {
    if (replay(entry.lookups, call) && entry.specialization->accepts(call.signature().inputs())) {
      return true;
    }
    call.rewind(mark);
    return false;
  });
}

std::shared_ptr<Kernel::Entry> Kernel::find_or_compile(nb::handle self, const Request& request,
                                                       Call& call) {
  call.signature().add_backend(request.backend);
  // More than one round is needed only if another thread rebinds a global, or resets the kernel.
  constexpr int kMaxRounds = 4;
  for (int round = 0; round < kMaxRounds; ++round) {
    if (std::shared_ptr<Entry> entry = find(call)) return entry;
    if (request.backend.emits_cuda()) register_nvrtc_folders();
    const auto [key, made] = recompile(request, call.signature().key());
    announce(self, *made->specialization);
    if (std::shared_ptr<Entry> rival = find(call)) return rival;
    table_.insert(key, made);
  }
  throw Error(Code::HostCode, "a global or an attribute that the kernel reads keeps changing")
      .help("pass its value as an argument");
}

std::pair<Key, std::shared_ptr<Kernel::Entry>> Kernel::recompile(const Request& request,
                                                                 const Key& key) const {
  const auto latest = table_.find(key, [](const Entry&) { return true; });
  if (latest == nullptr) return compile(request, {}, {});
  try {
    return compile(request, latest->lookups, {});
  } catch (const Error&) {
    // The kernel may need a changing float as a constant, to keep a branch from being checked.
    return compile(request, {}, {});
  }
}

std::pair<Key, std::shared_ptr<Kernel::Entry>> Kernel::compile(const Request& request,
                                                               const std::vector<Lookup>& history,
                                                               std::vector<int> storages) const {
  frontend::Options options = options_.frontend;
  options.processor_count = processor_count(request.backend);

  const Stopwatch watch;
  Call call(function_);
  std::vector<frontend::Object> arguments(parameters_.size());
  read_arguments(request, call, arguments.data());
  call.signature().add_backend(request.backend);
  Key key = call.signature().key();
  options.device = to_text(call.device());

  const bool is_retry = !storages.empty();
  RecordingEnvironment environment(call, std::move(storages), history);
  environment.number_storages(arguments);
  plan::Plan plan = frontend::compile(description_, arguments, environment, options);
  if (std::optional<std::vector<int>> corrected = environment.misstated_storages()) {
    expect(!is_retry, "which tensors overlap changed between two compilations");
    return compile(request, history, std::move(*corrected));
  }
  auto specialization = std::make_shared<Specialization>(
      std::move(plan),
      Specialization::Options{request.backend, options_.config, options_.reserved_sms},
      watch.seconds());
  return {std::move(key), std::make_shared<Entry>(
                              Entry{environment.lookups(), call.described_code(), specialization})};
}

void Kernel::announce(nb::handle self, Specialization& specialization) const {
  for (const plan::Warning& warning : specialization.plan().warnings) {
    self.attr("_warn")(to_python(warning.name), to_python(warning.text));
  }
  if (options_.print_code) {
    nb::print(to_python(specialization.source()), {}, import_from("sys", "stderr"));
  }
}

}  // namespace deuteron::python
