#include "frontend/frontend.h"

#include <algorithm>

#include "frontend/evaluator.h"

namespace deuteron::frontend {
namespace {

/// An Opaque object may hold such tensors too.
bool has_run_time_sizes(const std::vector<Object>& objects) {
  return std::any_of(objects.begin(), objects.end(), [](const Object& object) {
    return object.address_input >= 0 || object.kind == Object::Kind::Opaque ||
           has_run_time_sizes(object.items);
  });
}

}  // namespace

const std::vector<std::string>& known_names() {
  static const std::vector<std::string> names = builtin_paths();
  return names;
}

plan::Plan compile(const Object& kernel, const std::vector<Object>& arguments,
                   Environment& environment, const Options& options) {
  Options attempt = options;
  Assumptions& assumed = attempt.assumptions;
  while (true) {
    try {
      return Evaluator(environment, attempt).compile(kernel, arguments);
    } catch (const Recompile& request) {
      assumed = request.assumptions;
    } catch (const Error& error) {
      if (error.code() == Code::Limit) throw;
      // Whatever works with constant sizes must work with run-time ones.
      if (assumed.pins_all || !has_run_time_sizes(arguments)) throw;
      (assumed.pins_slices ? assumed.pins_all : assumed.pins_slices) = true;
    }
  }
}

}  // namespace deuteron::frontend
