#include "python_triton.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "environment.h"
#include "triton/flatten.h"
#include "triton/parser.h"

namespace deuteron::python {
namespace {

using frontend::Object;

nb::object helper(const char* name) { return triton_helper(interned(name)); }

std::shared_ptr<const Source> source_of(nb::handle path, nb::handle text) {
  return std::make_shared<const Source>(Source{str_of(path), str_of(text)});
}

/// Gives what `action` gives. A `Refusal` that it raises becomes an error at `loc`.
template <typename Action>
auto refusing_at(const Loc& loc, const Action& action) {
  try {
    return action();
  } catch (nb::python_error& raised) {
    if (!raised.matches(helper("Refusal"))) throw;
    const nb::object fields = raised.value().attr("args");
    const std::string name = str_of(fields[0]);
    const Code code = name == "argument" ? Code::Argument
                      : name == "type"   ? Code::Type
                                         : Code::Unsupported;
    Error error(code, loc, str_of(fields[1]));
    if (const int line = nb::cast<int>(fields[4]); line > 0) {
      const Loc place{source_of(fields[3], helper("text_of")(fields[3])), line, 1, 1};
      const std::string_view text = place.line_text();
      error = std::move(error).note(
          place, text.substr(std::min(text.find_first_not_of(" \t"), text.size())));
    }
    throw std::move(error).help(str_of(fields[2]));
  }
}

std::optional<Object> plain_constant(nb::handle value) {
  PyObject* raw = value.ptr();
  if (value.is_none()) return Object{};
  if (PyUnicode_Check(raw)) return Object{.kind = Object::Kind::Text, .text = str_of(value)};
  if (PyFloat_Check(raw))
    return Object{.kind = Object::Kind::Float, .number = PyFloat_AS_DOUBLE(raw)};
  int64_t number = 0;
  if (!PyLong_Check(raw) || !nb::try_cast(nb::int_(value), number)) return std::nullopt;
  return Object{.kind = PyBool_Check(raw) ? Object::Kind::Bool : Object::Kind::Int,
                .number = number};
}

frontend::TritonParameter to_parameter(nb::handle parameter) {
  const bool has_default = nb::cast<bool>(parameter.attr("has_default"));
  return {str_of(parameter.attr("name")),
          nb::cast<bool>(parameter.attr("is_constexpr")),
          ir::parse_dtype(str_of(parameter.attr("dtype"))),
          nb::cast<bool>(parameter.attr("specializes")),
          has_default,
          has_default ? plain_constant(parameter.attr("default")) : std::nullopt,
          ir::parse_dtype(str_of(parameter.attr("pointee")))};
}

frontend::TritonResult to_result(nb::handle result) {
  if (result.is_none()) return {};
  if (PyUnicode_Check(result.ptr())) return {ir::parse_dtype(view_of(result))};
  std::vector<frontend::TritonResult> items;
  for (const nb::handle item : result) items.push_back(to_result(item));
  return {.items = std::move(items)};
}

nb::tuple ttir_entry(nb::handle path, nb::handle text) {
  constexpr std::array kKinds{"value", "pointer", "descriptor"};
  const triton::Function entry = triton::flatten(triton::parse_module(source_of(path, text)));
  nb::list parameters;
  for (const triton::Id id : entry.body().args) {
    const triton::Type& type = entry.type(id);
    parameters.append(nb::make_tuple(entry.values[id].name,
                                     kKinds.at(static_cast<size_t>(type.kind)), to_text(type.dtype),
                                     to_python(type.is_number() ? type.shape : type.block)));
  }
  return nb::make_tuple(to_python(entry.name), entry.loc.line, parameters);
}

}  // namespace

nb::object triton_helper(nb::handle name) {
  static nb::handle bridge;  // Never destroyed, since it would outlive the interpreter.
  if (!bridge) bridge = nb::module_::import_("deuteron._triton.bridge").release();
  return bridge.attr(name);
}

std::optional<frontend::TritonSignature> PythonTriton::signature_of(const Object& object,
                                                                    const Loc& loc) {
  // All that Triton can launch has this method, and so has a file of TTIR.
  const nb::object candidate = call_.handle(object.handle).object;
  if (!nb::hasattr(candidate.type(), "warmup")) return std::nullopt;
  return refusing_at(loc, [&]() -> std::optional<frontend::TritonSignature> {
    const nb::object found = helper("signature")(candidate);
    if (found.is_none()) return std::nullopt;
    pin_constant(object, loc);
    using Kind = frontend::TritonSignature::Kind;
    const std::string kind = str_of(found.attr("kind"));
    frontend::TritonSignature signature{kind == "jit"          ? Kind::Function
                                        : kind == "heuristics" ? Kind::Heuristics
                                                               : Kind::Autotuner,
                                        str_of(found.attr("name"))};
    for (const nb::handle it : found.attr("parameters"))
      signature.parameters.push_back(to_parameter(it));
    for (const nb::handle it : found.attr("options")) signature.options.push_back(str_of(it));
    return signature;
  });
}

void PythonTriton::pin_constant(const Object& object, const Loc& loc) {
  refusing_at(loc, [&] { return environment_.ask_triton("identity", object, nb::tuple()); });
}

Object PythonTriton::define(const frontend::TritonSnippet& snippet, const Object& scope,
                            const Loc& loc) {
  constexpr std::array kKinds{"definition", "statements", "expression"};
  const nb::tuple arguments =
      nb::make_tuple(kKinds.at(static_cast<size_t>(snippet.kind)), to_python(snippet.text),
                     nb::tuple(nb::cast(snippet.parameters)));
  return refusing_at(loc,
                     [&] { return environment_.ask_triton("define", scope, arguments).value(); });
}

nb::object PythonTriton::to_constant(const Object& constant) const {
  // clang-format off
  switch (constant.kind) {
    case Object::Kind::None: return nb::none();
    case Object::Kind::Bool: return nb::bool_(std::get<int64_t>(constant.number) != 0);
    case Object::Kind::Int: return nb::int_(std::get<int64_t>(constant.number));
    case Object::Kind::Float: return nb::float_(std::get<double>(constant.number));
    case Object::Kind::Text: return to_python(constant.text);
    case Object::Kind::DType: return helper("dtype_named")(to_text(constant.dtype));
    default: return call_.handle(constant.handle).object;
  }
  // clang-format on
}

nb::object PythonTriton::to_argument(const frontend::TritonArgument& argument) const {
  constexpr std::array kKinds{"constant", "default", "value", "pointer", "descriptor", "tuple"};
  std::vector<nb::object> items;
  for (const frontend::TritonArgument& item : argument.items) items.push_back(to_argument(item));
  const bool is_tuple = argument.kind == frontend::TritonArgument::Kind::Tuple;
  return helper("Argument")(kKinds.at(static_cast<size_t>(argument.kind)), to_text(argument.dtype),
                            to_python(argument.shape), to_tuple(items),
                            is_tuple ? nb::object(nb::tuple(nb::cast(argument.constant.keys)))
                                     : to_constant(argument.constant));
}

frontend::TritonCode PythonTriton::lower(const Object& function,
                                         const std::vector<frontend::TritonArgument>& arguments,
                                         bool debug, const Loc& loc) {
  return refusing_at(loc, [&] {
    std::vector<nb::object> given;
    for (const frontend::TritonArgument& argument : arguments)
      given.push_back(to_argument(argument));
    const nb::object lowered =
        helper("lower")(call_.handle(function.handle).object, to_tuple(given), debug);
    frontend::TritonCode code{source_of(lowered.attr("path"), lowered.attr("text")),
                              {},
                              to_result(lowered.attr("result")),
                              nb::cast<bool>(lowered.attr("may_read_shapes"))};
    for (const nb::handle path : lowered.attr("origins"))
      code.origins.push_back(source_of(path, helper("text_of")(path)));
    return code;
  });
}

void define_triton(nb::module_& module) { module.def("ttir_entry", &ttir_entry); }

}  // namespace deuteron::python
