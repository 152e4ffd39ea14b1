#include "frontend/frontend.h"

namespace deuteron::frontend {

const std::vector<std::string>& known_names() {
  static const std::vector<std::string> names;
  return names;
}

plan::Plan compile(const Object& kernel, const std::vector<Object>&, Environment&, const Options&) {
  throw Error(Code::Unsupported,
              fmt("{} cannot be compiled: no construct is supported", kernel.text));
}

}  // namespace deuteron::frontend
