// The object that `@deuteron.kernel` makes: from a call to its specialization, and on to the run.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "call.h"
#include "environment.h"
#include "parameters.h"
#include "runtime/specialization.h"
#include "runtime/specialization_table.h"

namespace deuteron::python {

/// Its methods take `self`, the `deuteron.Kernel` that wraps it, and call two of that object's:
/// `_key_number(*args)` if `has_key`, and `_warn(name, text)`. All need the GIL.
class Kernel {
 public:
  struct Options {
    std::vector<bool> constexprs;  // For each parameter.
    bool has_key = false;
    bool interpret = false;
    bool print_code = false;
    int reserved_sms = 0;
    frontend::Options frontend;
    Config config;
  };

  /// What a specialization is wanted for, when it is not to run.
  struct Purpose {
    std::optional<std::string> target;  // See `parse_backend`.
    std::string emit;                   // As in `to_code`; may be empty.
  };

  /// `source` is a `deuteron._source.Source`.
  Kernel(nb::handle function, nb::handle source, Options options);

  /// `args` is a tuple, and `kwargs` a dict or null.
  nb::object call(nb::handle self, nb::handle args, nb::handle kwargs);
  std::shared_ptr<Specialization> specialize(nb::handle self, nb::handle args,
                                             const Purpose& purpose);

  void reset() { table_.clear(); }

  nb::handle function() const { return function_; }
  const Loc& definition() const { return definition_; }

 private:
  struct Entry {
    std::vector<Lookup> lookups;
    std::vector<nb::object> code;  // See `Call::described_code`.
    std::shared_ptr<Specialization> specialization;
  };

  /// All that selects a specialization but the globals.
  struct Request {
    std::vector<nb::object> values;
    int64_t key_number = 0;
    Backend backend;
  };

  Request read_request(nb::handle self, nb::handle args, nb::handle kwargs, Call& call) const;
  void read_arguments(const Request& request, Call& call, frontend::Object* descriptions) const;
  Backend backend_for(Device device, const Purpose& purpose) const;
  std::shared_ptr<Entry> find(Call& call) const;
  std::shared_ptr<Entry> find_or_compile(nb::handle self, const Request& request, Call& call);
  std::pair<Key, std::shared_ptr<Entry>> recompile(const Request& request, const Key& key) const;
  std::pair<Key, std::shared_ptr<Entry>> compile(const Request& request,
                                                 const std::vector<Lookup>& history,
                                                 std::vector<int> storages) const;
  void announce(nb::handle self, Specialization& specialization) const;

  nb::object function_;
  std::vector<Parameter> parameters_;
  frontend::Object description_;
  Loc definition_;
  Options options_;
  SpecializationTable<Entry> table_;
};

}  // namespace deuteron::python
