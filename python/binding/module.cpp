// The extension `deuteron._core`. python/deuteron/_core.pyi lists what it defines.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "errors.h"
#include "kernel.h"
#include "mlir/export.h"
#include "pullback.h"
#include "python_host.h"
#include "python_tuner.h"
#include "syntax.h"
#include "toolchain.h"

namespace deuteron::python {
namespace {

using namespace nb::literals;

/// Gives what `action` gives. An error from it that has no place gets the kernel's.
template <typename Action>
auto locating_errors(const Kernel& kernel, Action action) {
  try {
    return action();
  } catch (...) {
    set_python_error(kernel.definition());
  }
  throw nb::python_error();
}

/// A slot, and not a method, so that a call goes through no dispatcher.
PyObject* call_kernel(PyObject* self, PyObject* args, PyObject* kwargs) {
  if (!nb::inst_ready(self)) {
    PyErr_SetString(PyExc_TypeError, "the kernel was never initialised");
    return nullptr;
  }
  Kernel& kernel = *nb::inst_ptr<Kernel>(self);
  try {
    return kernel.call(self, args, kwargs).release().ptr();
  } catch (...) {
    set_python_error(kernel.definition());
    return nullptr;
  }
}

/// A kernel's function refers back to it, through its globals.
int traverse_kernel(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (nb::inst_ready(self)) Py_VISIT(nb::inst_ptr<Kernel>(self)->function().ptr());
  return 0;
}

void construct(Kernel* kernel, nb::handle function, nb::handle source, std::vector<bool> constexprs,
               bool has_key) {
  if (!PyFunction_Check(function.ptr())) throw nb::type_error("a kernel needs a Python function");
  new (kernel) Kernel(function, source, std::move(constexprs), has_key);
}

void configure(Kernel& kernel, const nb::list& configs, nb::handle unlisted, int effort, bool force,
               bool uses_stored_tunings, bool has_tuning_files, std::string accuracy,
               std::optional<bool> interpret, bool log, bool print_code, int reserved_sms,
               bool static_shapes, const std::string& index_dtype, std::string dot_precision,
               bool fast_math) {
  Kernel::Options options{.unlisted = UserConfig(unlisted),
                          .effort = static_cast<Effort>(effort),
                          .forces_tuning = force,
                          .uses_stored_tunings = uses_stored_tunings,
                          .has_tuning_files = has_tuning_files,
                          .accuracy = std::move(accuracy),
                          .interpret = interpret,
                          .log = log,
                          .print_code = print_code,
                          .reserved_sms = reserved_sms,
                          .static_shapes = static_shapes,
                          .frontend = {.index_dtype = ir::parse_dtype(index_dtype),
                                       .dot_precision = std::move(dot_precision),
                                       .fast_math = fast_math}};
  for (const nb::handle config : configs) options.listed.emplace_back(config);
  kernel.configure(std::move(options));
}

void pin(nb::handle self, const nb::tuple& args, nb::handle config) {
  auto& kernel = nb::cast<Kernel&>(self);
  locating_errors(kernel, [&] { kernel.pin(self, args, UserConfig(config)); });
}

/// The config that a call would take, with the block sizes and the tunables that come of it.
nb::tuple choices(nb::handle self, const nb::tuple& args) {
  auto& kernel = nb::cast<Kernel&>(self);
  return locating_errors(kernel, [&] {
    const std::shared_ptr<Kernel::Variant> variant = kernel.specialize(self, args, {});
    nb::dict defaults;
    for (const auto& [name, value] : variant->specialization->plan().tunable_defaults) {
      defaults[to_python(name)] = to_python(value, {});
    }
    return nb::make_tuple(variant->config, variant->specialization->block_sizes(), defaults);
  });
}

/// The plain plan if `wanted` is None, and else one of the derivative's.
std::shared_ptr<Specialization> code_for(nb::handle self, const nb::tuple& args,
                                         const Kernel::Purpose& purpose, nb::handle wanted,
                                         bool backward) {
  auto& kernel = nb::cast<Kernel&>(self);
  if (wanted.is_none()) return kernel.specialize(self, args, purpose)->specialization;
  return kernel.differentiate(self, args, purpose, nb::cast<nb::list>(wanted), backward);
}

nb::object to_code(nb::handle self, const nb::tuple& args, const std::optional<std::string>& emit,
                   const std::optional<std::string>& target, nb::handle wanted, bool backward) {
  auto& kernel = nb::cast<Kernel&>(self);
  return to_python(locating_errors(kernel, [&] {
    if (emit && emit != "ir" && emit != "cuda" && emit != "ptx" && emit != "cpp" &&
        emit != "mlir") {
      throw Error(Code::Argument, fmt("there is no kind of code called '{}'", *emit))
          .help("choose ir, cuda, ptx, cpp or mlir");
    }
    const std::shared_ptr<Specialization> code =
        code_for(self, args, {target, emit.value_or("")}, wanted, backward);
    const nb::gil_scoped_release release;
    if (emit == "ir") return code->ir();
    if (emit == "mlir") return mlir::export_plan(code->plan(), code->block_sizes());
    return emit == "ptx" ? code->ptx() : code->source();
  }));
}

nb::tuple compile(nb::handle self, const nb::tuple& args, const std::optional<std::string>& target,
                  nb::handle wanted, bool backward) {
  auto& kernel = nb::cast<Kernel&>(self);
  const CompileTimes times = locating_errors(kernel, [&] {
    const std::shared_ptr<Specialization> code = code_for(self, args, {target}, wanted, backward);
    const nb::gil_scoped_release release;
    code->load();
    return code->times();
  });
  return nb::make_tuple(times.passes_seconds, times.native_seconds);
}

bool tune(nb::handle self, const nb::tuple& args, nb::handle tuner) {
  auto& kernel = nb::cast<Kernel&>(self);
  return locating_errors(kernel, [&] { return kernel.tune(self, args, tuner); });
}

/// Each of `examples` is a tuple of arguments, and the tensors whose gradients are wanted or None.
nb::tuple export_kernel(nb::handle self, const std::string& name, const nb::list& examples,
                        const std::string& target) {
  auto& kernel = nb::cast<Kernel&>(self);
  const exporter::Files files = locating_errors(kernel, [&] {
    exporter::Request request{name, kernel.parameter_names()};
    for (const nb::handle it : examples) {
      request.variants.push_back(kernel.for_export(self, nb::tuple(it[0]), {target}, it[1]));
      for (const nb::handle other : examples) {
        request.objects_differ |=
            !other.is(it) &&
            !kernel.finds_the_same(self, nb::tuple(it[0]), nb::tuple(other[0]), {target});
      }
    }
    const nb::gil_scoped_release release;
    return exporter::export_kernel(request);
  });
  return nb::make_tuple(to_python(files.header),
                        nb::bytes(files.library.data(), files.library.size()));
}

nb::tuple record(nb::handle self, const nb::tuple& args, const nb::dict& kwargs,
                 const nb::list& wanted) {
  auto& kernel = nb::cast<Kernel&>(self);
  return locating_errors(kernel, [&] { return kernel.record(self, args, kwargs, wanted); });
}

nb::tuple footprint(nb::handle self, const nb::tuple& args, const nb::dict& kwargs) {
  auto& kernel = nb::cast<Kernel&>(self);
  return locating_errors(kernel, [&] { return kernel.footprint(self, args, kwargs); });
}

nb::object pull_back(const Pullback& pullback, const nb::tuple& saved, const nb::tuple& gradients) {
  return locating_errors(*nb::inst_ptr<Kernel>(pullback.kernel()),
                         [&] { return pullback.run(saved, gradients); });
}

void define_autodiff(nb::module_& module) {
  nb::class_<Pullback>(module, "Pullback")
      .def("run", &pull_back)
      .def("has_same_tape", &Pullback::has_same_tape)
      .def_prop_ro("kernel", &Pullback::kernel);
  module.def("set_rehearsing", &set_rehearsing);
  module.def("may_overlap_itself", [](ir::Ints sizes, ir::Ints strides) {
    return Layout{std::move(sizes), std::move(strides)}.may_overlap_itself();
  });
}

/// Calls of the instances of `type` skip the `__call__` that it defines in Python.
void call_directly(nb::handle type) {
  auto* raw = reinterpret_cast<PyTypeObject*>(type.ptr());
  const auto base = nb::type<Kernel>();
  if (!PyType_Check(raw) || PyObject_IsSubclass(type.ptr(), base.ptr()) != 1) {
    throw nb::type_error("that is no class of kernels");
  }
  raw->tp_call = &call_kernel;
}

void define_kernel(nb::module_& module) {
  static const std::array<PyType_Slot, 3> kSlots{
      {{Py_tp_call, reinterpret_cast<void*>(&call_kernel)},
       {Py_tp_traverse, reinterpret_cast<void*>(&traverse_kernel)},
       {0, nullptr}}};
  nb::class_<Kernel>(module, "Kernel", nb::type_slots(kSlots.data()))
      .def("__init__", &construct, "function"_a, "source"_a, "constexprs"_a, "has_key"_a)
      .def("_configure", &configure, "configs"_a, "unlisted"_a, "effort"_a, "force"_a,
           "uses_stored_tunings"_a, "has_tuning_files"_a, "accuracy"_a, "interpret"_a.none(),
           "log"_a, "print_code"_a, "reserved_sms"_a, "static_shapes"_a, "index_dtype"_a,
           "dot_precision"_a, "fast_math"_a)
      .def("_pin", &pin, "args"_a, "config"_a)
      .def("_choices", &choices, "args"_a)
      .def("_to_code", &to_code, "args"_a, "emit"_a.none(), "target"_a.none(), "wanted"_a.none(),
           "backward"_a)
      .def("_compile", &compile, "args"_a, "target"_a.none(), "wanted"_a.none(), "backward"_a)
      .def("_tune", &tune)
      .def("_export", &export_kernel)
      .def("_record", &record)
      .def("_footprint", &footprint)
      .def("_replace_backward", &Kernel::replace_backward)
      .def_prop_ro("variant_count", &Kernel::variant_count,
                   "How many compilations the kernel holds.");
  module.def("call_directly", &call_directly);
}

void translate_error(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error&) {
    set_python_error();
  }
}

}  // namespace
}  // namespace deuteron::python

NB_MODULE(_core, module) {
  // Kernels are mostly globals, which Python need not free before it exits.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(&deuteron::python::translate_error);
  module.attr("__version__") = DEUTERON_VERSION;
  deuteron::python::define_kernel(module);
  deuteron::python::define_autodiff(module);
  deuteron::python::define_toolchain(module);
  deuteron::python::define_tuner(module);
  deuteron::python::define_syntax(module);
  deuteron::python::define_triton(module);
}
