#include "known_objects.h"

#include <unordered_map>

#include "frontend/frontend.h"
#include "pytorch.h"

namespace deuteron::python {
namespace {

/// It keeps its objects for ever, so that no other can take their addresses.
struct KnownObjects {
  bool has_torch = false;
  std::unordered_map<PyObject*, int> places;
};

nb::object resolve(const std::string& path, bool has_torch) {
  size_t end = path.find('.');
  const std::string root = path.substr(0, end);
  if (root == "torch" && !has_torch) return nb::none();
  nb::object object = nb::module_::import_(root.c_str());
  while (end != std::string::npos && !object.is_none()) {
    const size_t begin = end + 1;
    end = path.find('.', begin);
    object = nb::getattr(object, path.substr(begin, end - begin).c_str(), nb::none());
  }
  return object;
}

const KnownObjects* resolve_all(bool has_torch) {
  auto* known = new KnownObjects{has_torch};
  const std::vector<std::string>& names = frontend::known_names();
  for (size_t i = 0; i < names.size(); ++i) {
    nb::object object = resolve(names[i], has_torch);
    if (!object.is_none()) known->places.emplace(object.release().ptr(), static_cast<int>(i));
  }
  return known;
}

}  // namespace

int find_known(nb::handle object) {
  static const KnownObjects* known = nullptr;
  const bool has_torch = PyTorch::if_imported() != nullptr;
  if (known == nullptr || known->has_torch != has_torch) known = resolve_all(has_torch);
  const auto found = known->places.find(object.ptr());
  return found == known->places.end() ? -1 : found->second;
}

}  // namespace deuteron::python
