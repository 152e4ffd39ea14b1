#include "known_objects.h"

#include <algorithm>
#include <unordered_map>

#include "frontend/frontend.h"

namespace deuteron::python {
namespace {

/// None if the path, which starts with the name of the module `object`, leads nowhere.
nb::object resolve(nb::object object, const std::string& path) {
  for (size_t end = path.find('.'); end != std::string::npos && !object.is_none();) {
    const size_t begin = end + 1;
    end = path.find('.', begin);
    object = nb::getattr(object, path.substr(begin, end - begin).c_str(), nb::none());
  }
  return object;
}

/// It keeps its objects for ever, so that no other can take their addresses.
class KnownObjects {
 public:
  KnownObjects() {
    for (const std::string& path : frontend::known_names()) {
      const std::string root = path.substr(0, path.find('.'));
      if (std::find(awaited_.begin(), awaited_.end(), root) == awaited_.end()) {
        awaited_.push_back(root);
      }
    }
  }

  int find(nb::handle object) {
    auto found = places_.find(object.ptr());
    if (found == places_.end() && learn_new_modules()) found = places_.find(object.ptr());
    return found == places_.end() ? -1 : found->second;
  }

 private:
  /// No object can come from a module that nobody has imported, so none is imported for this.
  bool learn_new_modules() {
    const Py_ssize_t module_count = PyDict_Size(PyImport_GetModuleDict());
    if (module_count == module_count_) return false;
    // Another thread may run, and come here, while a module is looked into.
    for (const std::string& root : std::vector(awaited_)) {
      if (!imported(root.c_str())) continue;
      learn(root);
      std::erase(awaited_, root);
    }
    module_count_ = module_count;
    return true;
  }

  void learn(const std::string& root) {
    const nb::object module = nb::module_::import_(root.c_str());
    // Triton does not import this by itself.
    if (root == "triton") Py_XDECREF(PyImport_ImportModule("triton.tools.tensor_descriptor"));
    PyErr_Clear();
    const std::vector<std::string>& names = frontend::known_names();
    for (size_t i = 0; i < names.size(); ++i) {
      if (!names[i].starts_with(root + ".")) continue;
      nb::object object = resolve(module, names[i]);
      if (!object.is_none()) places_.emplace(object.release().ptr(), static_cast<int>(i));
    }
  }

  std::vector<std::string> awaited_;  // The modules that have yet to be imported.
  Py_ssize_t module_count_ = 0;       // At the last look for them.
  std::unordered_map<PyObject*, int> places_;
};

}  // namespace

int find_known(nb::handle object) {
  static auto* const known = new KnownObjects;
  return known->find(object);
}

}  // namespace deuteron::python
