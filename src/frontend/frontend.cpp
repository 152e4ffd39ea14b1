#include "frontend/frontend.h"

#include "frontend/evaluator.h"

namespace deuteron::frontend {

const std::vector<std::string>& known_names() {
  static const std::vector<std::string> names = builtin_paths();
  return names;
}

plan::Plan compile(const Object& kernel, const std::vector<Object>& arguments,
                   Environment& environment, const Options& options) {
  return Evaluator(environment, options).compile(kernel, arguments);
}

}  // namespace deuteron::frontend
