// The objects of the world round a kernel: their attributes, their methods and their classes.
#include <algorithm>
#include <utility>

#include "frontend/attributes.h"
#include "frontend/containers.h"
#include "frontend/evaluator.h"
#include "frontend/operators.h"
#include "frontend/special_methods.h"
#include "frontend/strings.h"
#include "frontend/watches.h"

namespace deuteron::frontend {
namespace {

bool takes_self(const Value& member) {
  const auto* function = member.as<Function>();
  if (function == nullptr) return false;
  const std::vector<Node>& parameters = (*function->definition)[0].children;
  return !parameters.empty() && parameters[0].text == "self";
}

/// The builtin that an operator of `torch.ops` stands for: "add.Tensor" is `torch.add`.
std::optional<Value> builtin_for_operator(const std::string& overload) {
  std::string name = overload.substr(0, overload.find('.'));
  if (name == "convert_element_type" || name == "_to_copy") name = "to";
  for (const char* prefix : {"torch.", "torch.nn.functional.", "Tensor."}) {
    if (is_builtin(prefix + name)) return Builtin{prefix + name};
  }
  return std::nullopt;
}

}  // namespace

Value Evaluator::import(const Object& object, const std::string& name) {
  using Kind = Object::Kind;
  switch (object.kind) {
    case Kind::None:
      return None{};
    case Kind::Bool:
    case Kind::Int:
    case Kind::Float:
      return host_.scalar_input(object, name);
    case Kind::Text:
      return object.text;
    case Kind::DType:
      return object.dtype;
    case Kind::Device:
      return DeviceName{object.text};
    case Kind::Tensor:
      return host_.tensor_input(object, name);
    case Kind::Known:
      return Builtin{object.text};
    case Kind::Function:
      if (object.source == nullptr) break;
      return Function{&definition_of(object), &objects_.emplace_back(object)};
    case Kind::Opaque:
      break;
    case Kind::Tuple:
    case Kind::List:
    case Kind::Dict:
      return import_container(object, name);
  }
  const Value foreign = Foreign{&objects_.emplace_back(object)};
  // Few objects define equality, which spares the others a look-up that each call would repeat.
  if (!object.defines_equality || !has(foreign, "step")) return foreign;
  const Value type = attribute(foreign, "__class__");
  if (!same(type, Builtin{"builtins.slice"}) && !same(type, Builtin{"builtins.range"}))
    return foreign;
  return call_value(
      type, {attribute(foreign, "start"), attribute(foreign, "stop"), attribute(foreign, "step")},
      {});
}

Value Evaluator::import_container(const Object& object, const std::string& name) {
  Values items;
  for (const Object& item : object.items) {
    items.push_back(import(item, fmt("{}_{}", name, items.size())));
  }
  if (object.kind == Object::Kind::List) return make_sequence(items, Sequence::Kind::List);
  if (object.text == "set") return make_set(context_, items);
  Values keys(object.keys.begin(), object.keys.end());
  for (const Object& key : object.key_objects) keys.push_back(import(key, name));
  if (object.kind == Object::Kind::Dict) return make_dict(std::move(keys), std::move(items));
  if (keys.empty()) return make_sequence(std::move(items));
  const Object type{.kind = Object::Kind::Opaque, .text = "a named tuple", .handle = object.handle};
  return make_record(keywords_of(context_, make_dict(keys, items)),
                     object.handle != 0 ? &objects_.emplace_back(type) : nullptr);
}

Value Evaluator::module_named(const std::string& path) {
  const std::optional<Object> module =
      path.starts_with('.') ? std::nullopt : environment_.module(path);
  if (!module) {
    throw context_.error(Code::Name, fmt("the module '{}' cannot be imported here", path))
        .help("check its name, and spell it out in full");
  }
  return import(*module, path);
}

/// An attribute that only the environment, or an instance's class, knows of.
std::optional<Value> Evaluator::look_up(const Value& object, const std::string& name) {
  if (object.is<Sequence>()) return member_of(object, name);
  const auto* function = object.as<Function>();
  if (function != nullptr && function->parent != nullptr) {
    if (name != "__name__") return std::nullopt;
    return function->definition->kind == Syntax::Def ? function->definition->text : "<lambda>";
  }
  if ((function == nullptr && !object.is<Foreign>()) || is_run_time_object(object))
    return std::nullopt;
  const Object* owner = function != nullptr ? function->origin : object.get<Foreign>().object;
  auto known = attributes_.find({owner, name});
  if (known == attributes_.end()) {
    const std::optional<Object> found = environment_.attribute(*owner, name);
    const auto value = found ? std::optional(import(*found, name)) : std::nullopt;
    known = attributes_.insert({{owner, name}, value}).first;
  }
  // Callees are asked for such names, to tell what they are.
  if (!name.starts_with("__"))
    watch(host_, kWatchAttribute, *owner, name, known->second.value_or(Value{}));
  return known->second;
}

/// A method, a property or a constant of the class of a named tuple or an instance.
std::optional<Value> Evaluator::member_of(const Value& instance, const std::string& name) {
  const Object* type = instance.get<Sequence>().type;
  if (type == nullptr) return std::nullopt;
  const std::optional<Value> member = look_up(Foreign{type}, name);
  if (!member) return std::nullopt;
  if (takes_self(*member)) return bind_arguments(*member, {instance});
  const std::optional<Value> getter =
      member->is<Foreign>() ? look_up(*member, "fget") : std::nullopt;
  return getter ? call_value(*getter, {instance}, {}) : *member;
}

bool Evaluator::has(const Value& object, const std::string& name) {
  const auto* foreign = object.as<Foreign>();
  return foreign != nullptr && !is_run_time_object(object) &&
         environment_.attribute(*foreign->object, name).has_value();
}

Value Evaluator::attribute(const Value& object, const std::string& name) {
  const auto* foreign = object.as<Foreign>();
  if (foreign == nullptr || is_run_time_object(object)) {
    const Thunk native = [&] { return get_attribute(context_, object, name); };
    if (foreign == nullptr && !object.is<HostTensor>()) return native();
    return or_python(native, "{}." + name, {.operands = {object}});
  }
  if (const std::optional<Value> found = look_up(object, name)) return *found;
  throw context_.error(Code::Name, fmt("{} has no attribute '{}'", foreign->object->text, name))
      .help(kSeeManual);
}

void Evaluator::set_attribute(const Value& object, const std::string& name, const Value& value) {
  const auto* instance = object.as<Sequence>();
  if (instance == nullptr || instance->kind != Sequence::Kind::Instance) {
    throw context_
        .error(Code::Unsupported,
               "a kernel can assign only to names and subscripts, and to the "
               "attributes of objects that it has made")
        .help("keep the value in a variable, or store it in a tensor");
  }
  if (call_special(context_, object, "setattr", {name, value})) return;
  const std::optional<Value> member = class_member(context_, object, name);
  const std::optional<Value> setter =
      member && member->is<Foreign>() ? look_up(*member, "fset") : std::nullopt;
  if (setter) {
    call_value(*setter, {object, value}, {});
  } else {
    set_entry(context_, object, name, value);
  }
}

/// What calling an object comes down to.
std::optional<Value> Evaluator::unwrap(const Value& callee) {
  if (!callee.is<Foreign>())
    return callee.is<Sequence>() ? look_up(callee, "__call__") : std::nullopt;
  if (is_run_time_object(callee)) return std::nullopt;
  if (has(callee, "_is_kernel")) return attribute(callee, "fn");
  if (has(callee, "__func__")) {
    const Value function = attribute(callee, "__func__");
    const std::optional<Value> self = look_up(callee, "__self__");
    if (function.is<Foreign>()) return std::nullopt;
    return self ? bind_arguments(function, {*self}) : function;
  }
  if (has(callee, "_forward_hooks")) {
    // Hooks would be left out.
    for (const char* hooks : {"_forward_hooks", "_forward_pre_hooks"}) {
      if (!is_false(truth(context_, attribute(callee, hooks)))) return std::nullopt;
    }
    return attribute(callee, "forward");
  }
  const std::string module = module_of(context_, callee);
  if (module == "torch._ops.aten" || module == "torch._ops.prims") {
    const Value name = attribute(callee, "__name__");
    return name.is<std::string>() ? builtin_for_operator(name.get<std::string>()) : std::nullopt;
  }
  if (has(callee, "cache_info")) return look_up(callee, "__wrapped__");
  if (same(attribute(callee, "__class__"), Builtin{"functools.partial"})) {
    return bind_arguments(attribute(callee, "func"), context_.items(attribute(callee, "args")),
                          keywords_of(context_, attribute(callee, "keywords")));
  }
  const std::optional<Value> method = look_up(callee, "__call__");
  return method && has(*method, "__func__") ? unwrap(*method) : std::nullopt;
}

Value Evaluator::construct(const Value& type, const Values& arguments, const Keywords& keywords) {
  const Object* origin = type.get<Foreign>().object;
  const std::optional<Value> allocator = look_up(type, "__new__");
  if (allocator && allocator->is<Function>()) throw refusal(type);
  if (has(type, "_fields")) {
    const Values names = context_.items(attribute(type, "_fields"));
    return make_record(fields_from(type, names, arguments, keywords), origin);
  }
  const auto instance_with = [&](const Keywords& fields) -> Value {
    Sequence instance = make_record(fields, origin).get<Sequence>();
    instance.kind = Sequence::Kind::Instance;
    instance.region = host_.region;
    return instance;
  };
  const Value initializer = attribute(type, "__init__");
  if (initializer.is<Function>() && !has(type, "_call_impl")) {
    Value instance = instance_with({});
    call_value(bind_arguments(initializer, {instance}), arguments, keywords);
    return instance;
  }
  if (!has(type, "__dataclass_fields__")) throw refusal(type);
  const Values names = context_.items(attribute(type, "__match_args__"));
  Value instance = instance_with(fields_from(type, names, arguments, keywords));
  if (const auto finish = member_of(instance, "__post_init__")) call_value(*finish, {}, {});
  return instance;
}

/// The fields of a new named tuple or dataclass, of which `names` may be given by position.
Keywords Evaluator::fields_from(const Value& type, const Values& names, const Values& arguments,
                                Keywords keywords) {
  const auto misuse = [&](std::string_view what) {
    return context_.error(Code::Argument, fmt("{} {}", describe(type), what))
        .help(fmt("its fields are {}", repr(make_sequence(names))));
  };
  if (arguments.size() > names.size()) throw misuse("is given too many arguments");
  for (size_t i = 0; i < arguments.size(); ++i) {
    keywords.emplace(keywords.begin(), names[i].get<std::string>(), arguments[i]);
  }
  const std::optional<Value> specs = look_up(type, "__dataclass_fields__");
  const auto default_for = [&](const Value& name) -> Value {
    if (!specs) {
      const Value defaults = attribute(type, "_field_defaults");
      if (is_true(contains(context_, defaults, name)))
        return container_item(context_, defaults, name);
    } else {
      const Value spec = container_item(context_, *specs, name);
      const Value missing = attribute(module_named("dataclasses"), "MISSING");
      if (Value value = attribute(spec, "default"); !same(value, missing)) return value;
      const Value factory = attribute(spec, "default_factory");
      if (!same(factory, missing)) return call_value(factory, {}, {});
    }
    throw misuse(fmt("lacks the argument {}", repr(name)));
  };
  Keywords fields;
  for (const Value& name : specs ? context_.items(*specs) : names) {
    const auto given = std::find_if(keywords.begin(), keywords.end(),
                                    [&](const auto& entry) { return same(entry.first, name); });
    fields.emplace_back(name.get<std::string>(),
                        given != keywords.end() ? given->second : default_for(name));
    if (given != keywords.end()) keywords.erase(given);
  }
  if (!keywords.empty()) throw misuse(fmt("has no use for the argument '{}'", keywords[0].first));
  return fields;
}

}  // namespace deuteron::frontend
