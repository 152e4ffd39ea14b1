#include "runtime/standard_names.h"

#include <limits>
#include <map>
#include <numbers>

#include "frontend/value.h"
#include "runtime/dlpack.h"

namespace deuteron {
namespace {

using frontend::Object;

std::optional<Object> resolve(const std::string& path) {
  static const std::map<std::string, double> kConstants{
      {"math.e", std::numbers::e},
      {"math.inf", std::numeric_limits<double>::infinity()},
      {"math.nan", std::numeric_limits<double>::quiet_NaN()},
      {"math.pi", std::numbers::pi}};
  if (const auto found = kConstants.find(path); found != kConstants.end()) {
    return Object{.kind = Object::Kind::Float, .number = found->second};
  }
  for (int i = 0; i < dlpack::kDTypeCount; ++i) {
    const auto dtype = static_cast<ir::DType>(i);
    if (path != "torch." + frontend::torch_name(dtype)) continue;
    return Object{.kind = Object::Kind::DType, .dtype = dtype};
  }
  std::optional<Object> module;
  const auto handle = static_cast<int64_t>(std::hash<std::string>()(path));
  for (const std::string& known : frontend::known_names()) {
    if (known == path) return Object{.kind = Object::Kind::Known, .text = path, .handle = handle};
    if (known.starts_with(path + ".")) {
      module = Object{.kind = Object::Kind::Opaque, .text = path, .handle = handle};
    }
  }
  return module;
}

}  // namespace

std::optional<Object> StandardNames::lookup(const Object& /*function*/, const std::string& name) {
  if (name == "dl") return resolve("deuteron.language");
  if (name == "F") return resolve("torch.nn.functional");
  if (name == "torch" || name == "deuteron" || name == "math") return resolve(name);
  return resolve("builtins." + name);
}

std::optional<Object> StandardNames::attribute(const Object& object, const std::string& name) {
  return resolve(fmt("{}.{}", object.text, name));
}

std::optional<Object> StandardNames::default_of(const Object& /*function*/,
                                                const std::string& /*name*/) {
  return std::nullopt;  // The only functions are those in the kernel, which know their own.
}

}  // namespace deuteron
