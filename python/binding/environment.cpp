#include "environment.h"

#include <algorithm>

#include "frontend/watches.h"
#include "host_code.h"

namespace deuteron::python {
namespace {

using frontend::Object;

/// A value that is set once or twice is better off as a constant.
constexpr int kChangesOfAVariable = 2;

std::vector<Lookup>::const_iterator find_same(const std::vector<Lookup>& all,
                                              const Lookup& lookup) {
  return std::find_if(all.begin(), all.end(), [&](const Lookup& other) {
    return other.kind == lookup.kind && other.handle == lookup.handle &&
           other.plain_kind == lookup.plain_kind && other.name.equal(lookup.name) &&
           (!other.arguments || other.arguments.equal(lookup.arguments));
  });
}

nb::object fetch_global(PyObject* function, nb::handle name) {
  PyObject* value = PyDict_GetItemWithError(PyFunction_GetGlobals(function), name.ptr());
  if (value != nullptr) return nb::borrow(value);
  PyObject* builtins = reinterpret_cast<PyFunctionObject*>(function)->func_builtins;
  return nb::borrow(PyDict_GetItem(builtins, name.ptr()));
}

nb::object fetch_attribute(PyObject* object, nb::handle name) {
  PyObject* value = PyObject_GetAttr(object, name.ptr());
  if (value == nullptr) {
    if (PyErr_ExceptionMatches(PyExc_AttributeError) == 0) throw nb::python_error();
    PyErr_Clear();
  }
  return nb::steal(value);
}

nb::object fetch_module(nb::handle path) {
  PyObject* module = PyDict_GetItem(PyImport_GetModuleDict(), path.ptr());
  if (module != nullptr && module != Py_None) return nb::borrow(module);
  module = PyImport_Import(path.ptr());
  if (module == nullptr) {
    if (PyErr_ExceptionMatches(PyExc_ImportError) == 0) throw nb::python_error();
    PyErr_Clear();
  }
  return nb::steal(module);
}

/// Null if there is no such object.
nb::object fetch(const Lookup& lookup, const Call& call, PyObject* owner) {
  switch (lookup.kind) {
    case Lookup::Kind::Global:
      return fetch_global(owner, lookup.name);
    case Lookup::Kind::Closure:
      return nb::borrow(PyCell_GET(PyTuple_GET_ITEM(PyFunction_GetClosure(owner), lookup.cell)));
    case Lookup::Kind::Attribute:
      return fetch_attribute(owner, lookup.name);
    case Lookup::Kind::Default:
      return lookup.parameter.default_in(owner);
    case Lookup::Kind::Module:
      return fetch_module(lookup.name);
    case Lookup::Kind::Triton:
      return triton_helper(lookup.name)(nb::handle(owner), *lookup.arguments);
    case Lookup::Kind::HiddenClass:
      return call.hides_class(lookup.plain_kind, view_of(lookup.name)) ? nb::none() : nb::object();
  }
  return {};
}

/// Globals are constants. What an argument holds or captures is an argument too.
bool read(const Lookup& lookup, Call& call, Object* description) {
  const Call::Handle& owner = call.handle(lookup.handle);
  const bool constant =
      owner.constant || lookup.kind == Lookup::Kind::Global || lookup.kind == Lookup::Kind::Triton;
  const nb::object value = fetch(lookup, call, owner.object.ptr());
  call.read(value, {view_of(lookup.name), constant, lookup.varying}, description);
  return value.is_valid();
}

Lookup lookup_of_name(const Call& call, int64_t function, const std::string& name) {
  Lookup lookup{Lookup::Kind::Global, function, interned(name.c_str())};
  const nb::object code = call.handle(function).object.attr("__code__");
  for (const nb::handle captured : nb::getattr(code, "co_freevars")) {
    if (view_of(captured) == name) {
      lookup.kind = Lookup::Kind::Closure;
      break;
    }
    ++lookup.cell;
  }
  return lookup;
}

/// The present answer, as a call of its own.
Call answer_to(const Lookup& lookup, const Call& call) {
  Call answer(call.handle(0).object, true);
  const nb::object value = fetch(lookup, call, call.handle(lookup.handle).object.ptr());
  answer.read(value, {view_of(lookup.name), true}, nullptr);
  return answer;
}

bool are_same(const Call& a, const Call& b) {
  const auto address = [](const Call::Handle& it) { return it.object.ptr(); };
  return a.signature().key() == b.signature().key() &&
         std::ranges::equal(a.signature().inputs(), b.signature().inputs(), {}, &Input::data,
                            &Input::data) &&
         std::ranges::equal(a.handles(), b.handles(), {}, address, address);
}

}  // namespace

void Watches::run(const plan::Callback& watch, const Call& call, const Loc& loc) {
  const int64_t handle = watch.operands[0].handle;
  const std::string& name = watch.operands[1].text;
  const Lookup lookup = watch.expression == frontend::kWatchGlobal
                            ? lookup_of_name(call, handle, name)
                            : Lookup{Lookup::Kind::Attribute, handle, interned(name.c_str())};
  Call answer = answer_to(lookup, call);
  const auto first = find_same(lookups_, lookup);
  if (first == lookups_.end()) {
    lookups_.push_back(lookup);
    answers_.push_back(std::move(answer));
    return;
  }
  // A bound method, or what a property makes, is new each time.
  if (are_same(answer, answers_[first - lookups_.begin()]) ||
      !are_same(answer, answer_to(lookup, call))) {
    return;
  }
  throw Error(Code::HostCode, loc,
              fmt("Python code has changed '{}' since the kernel was called", name))
      .help("change it before the call, or have that code return the new value");
}

void set_storages(std::vector<Object>& objects, const std::vector<int>& storages) {
  for (Object& object : objects) {
    if (object.kind == Object::Kind::Tensor) object.storage = storages[object.input];
    set_storages(object.items, storages);
  }
}

bool replay(const std::vector<Lookup>& lookups, Call& call) {
  const Key& key = call.signature().key();
  for (const Lookup& lookup : lookups) {
    const auto begin = static_cast<ptrdiff_t>(key.size());
    read(lookup, call, nullptr);
    if (!std::equal(key.begin() + begin, key.end(), lookup.answer.begin(), lookup.answer.end())) {
      return false;
    }
  }
  return true;
}

std::optional<Object> RecordingEnvironment::ask(Lookup lookup) {
  if (const auto asked = find_same(lookups_, lookup); asked != lookups_.end()) {
    return answers_[asked - lookups_.begin()];
  }
  const auto old = find_same(history_, lookup);
  if (old != history_.end() && old->changes >= kChangesOfAVariable &&
      lookup.kind != Lookup::Kind::Triton)
    lookup.varying = varying_;
  const Key& key = call_.signature().key();
  const auto begin = static_cast<ptrdiff_t>(key.size());
  std::vector<Object> answer(1);
  const bool exists = read(lookup, call_, answer.data());
  number_storages(answer);
  lookup.answer.assign(key.begin() + begin, key.end());
  if (old != history_.end()) lookup.changes = old->changes + (old->answer != lookup.answer ? 1 : 0);
  lookups_.push_back(std::move(lookup));
  return answers_.emplace_back(exists ? std::optional(answer[0]) : std::nullopt);
}

std::optional<Object> RecordingEnvironment::lookup(const Object& function,
                                                   const std::string& name) {
  return ask(lookup_of_name(call_, function.handle, name));
}

std::optional<Object> RecordingEnvironment::attribute(const Object& object,
                                                      const std::string& name) {
  return ask({Lookup::Kind::Attribute, object.handle, interned(name.c_str())});
}

std::optional<Object> RecordingEnvironment::default_of(const Object& function,
                                                       const std::string& name) {
  for (const Parameter& parameter : parameters_of(call_.handle(function.handle).object)) {
    if (view_of(parameter.name) != name) continue;
    return ask({Lookup::Kind::Default, function.handle, parameter.name, 0, parameter});
  }
  return std::nullopt;
}

std::optional<Object> RecordingEnvironment::module(const std::string& path) {
  return ask({Lookup::Kind::Module, 0, interned(path.c_str())});
}

bool RecordingEnvironment::hides_class(Object::Kind kind, const std::string& name) {
  // Any other look-up may bring more objects, and so makes this a new question.
  const auto others = std::ranges::count_if(
      lookups_, [](const Lookup& it) { return it.kind != Lookup::Kind::HiddenClass; });
  return ask({.kind = Lookup::Kind::HiddenClass,
              .name = interned(name.c_str()),
              .arguments = nb::int_(others),
              .plain_kind = kind})
      .has_value();
}

std::optional<Object> RecordingEnvironment::ask_triton(const char* name, const Object& object,
                                                       nb::object arguments) {
  return ask({.kind = Lookup::Kind::Triton,
              .handle = object.handle,
              .name = interned(name),
              .arguments = std::move(arguments)});
}

std::optional<Object> RecordingEnvironment::trace(const std::string& expression,
                                                  const std::vector<Object>& operands,
                                                  const Loc& loc) {
  return trace_host_code(call_, expression, operands, loc);
}

void RecordingEnvironment::number_storages(std::vector<Object>& objects) {
  const std::vector<int> now = call_.signature().storages();
  for (size_t i = storages_.size(); i < now.size(); ++i) storages_.push_back(now[i]);
  set_storages(objects, storages_);
}

std::optional<std::vector<int>> RecordingEnvironment::misstated_storages() const {
  std::vector<int> storages = call_.signature().storages();
  return storages == storages_ ? std::nullopt : std::optional(std::move(storages));
}

}  // namespace deuteron::python
