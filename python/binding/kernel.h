// The object that `@deuteron.kernel` makes: from a call to its specialization, and on to the run.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "call.h"
#include "environment.h"
#include "export/export.h"
#include "parameters.h"
#include "runtime/specialization.h"
#include "runtime/specialization_table.h"
#include "tuner/subject.h"
#include "user_config.h"

namespace deuteron::python {

/// Its methods take `self`, the `deuteron.Kernel` that wraps it, and call some of that object's:
/// `_key_number` if `has_key`, `_warn`, `_filed_config`, `_tuner_for_call`, and after
/// `replace_backward`, `_call_for_custom_backward`. All need the GIL.
class Kernel {
 public:
  struct Options {
    std::vector<UserConfig> listed;  // The user's. Of several, a call takes the fastest.
    UserConfig unlisted;             // What holds without those, and binds the tuner.
    Effort effort = Effort::None;    // With which a first call tunes.
    bool forces_tuning = false;      // Even if there is a config, or a stored one.
    bool uses_stored_tunings = false;
    bool has_tuning_files = false;
    std::string accuracy;           // How candidates are checked, unless that is as usual.
    std::optional<bool> interpret;  // See `choose_backend`.
    bool log = false;
    bool print_code = false;
    int reserved_sms = 0;
    bool static_shapes = true;
    frontend::Options frontend;
  };

  /// What a specialization is wanted for, when it is not to run.
  struct Purpose {
    std::optional<std::string> target;  // See `parse_backend`.
    std::string emit;                   // As in `to_code`; may be empty.
  };

  /// One compilation, and what must hold for a call to use it.
  struct Variant {
    std::vector<Lookup> lookups;
    std::vector<nb::object> code;  // See `Call::described_code`.
    nb::object config;
    bool prefers_numpy = false;
    std::shared_ptr<Specialization> specialization;
    bool is_due_for_tuning = false;
  };

  /// `source` is a `deuteron._source.Source`. `constexprs` has an entry for each parameter.
  Kernel(nb::handle function, nb::handle source, std::vector<bool> constexprs, bool has_key);

  /// Forgets all variants and pinned configs. It must come before the first call.
  void configure(Options options);

  /// `args` is a tuple, and `kwargs` a dict or null.
  nb::object call(nb::handle self, nb::handle args, nb::handle kwargs);
  std::shared_ptr<Variant> specialize(nb::handle self, nb::handle args, const Purpose& purpose);

  /// The forward or the backward of the derivative with respect to the tensors `wanted`.
  std::shared_ptr<Specialization> differentiate(nb::handle self, nb::handle args,
                                                const Purpose& purpose, const nb::list& wanted,
                                                bool backward);

  /// As `python::record`, with respect to the tensors `wanted`.
  nb::tuple record(nb::handle self, nb::handle args, nb::handle kwargs, const nb::list& wanted);

  /// The tensors that a call would be given, captured ones too, and those that it would write.
  nb::tuple footprint(nb::handle self, nb::handle args, nb::handle kwargs);

  /// From now on, calls that need a gradient go to Python.
  void replace_backward() { has_custom_backward_ = true; }

  /// Makes `config` the only one for arguments that have the key of `args`, unless it is not legal
  /// for them.
  void pin(nb::handle self, nb::handle args, const UserConfig& config);

  /// Searches as `tuner`, a `deuteron._tuning.Tuner`, says. False if the call cannot be timed.
  bool tune(nb::handle self, nb::handle args, nb::handle tuner);

  /// For `exporter::export_kernel`. `wanted` is a list of tensors, or None for no backward.
  exporter::Variant for_export(nb::handle self, nb::handle args, const Purpose& purpose,
                               nb::handle wanted);
  /// Whether all that the kernel looks up in the objects among `args` is the same in `others`.
  bool finds_the_same(nb::handle self, nb::handle args, nb::handle others, const Purpose& purpose);
  std::vector<std::string> parameter_names() const;

  size_t variant_count() const { return variants_.size(); }
  nb::handle function() const { return function_; }
  const Loc& definition() const { return definition_; }

 private:
  /// All that selects a variant but the globals.
  struct Request {
    std::shared_ptr<const Options> options;
    std::vector<nb::object> values;
    int64_t key_number = 0;
    ir::DType default_dtype = ir::DType::F32;
    Backend backend;
    std::vector<Call::Substitute> substitutes;
  };

  /// What one run of the front end is given besides the request.
  struct Attempt {
    const UserConfig& config;
    const std::vector<Lookup>& history;  // These three are as in `RecordingEnvironment`.
    Varying varying = Varying::None;
    std::vector<int> storages;
  };

  /// The key is the one that the compilation saw, whatever other threads did to the arguments.
  struct Compiled {
    Key key;
    std::shared_ptr<Variant> variant;
  };

  Call start_call() const;
  nb::object call_for_autograd(nb::handle self, Request& request, Call& call,
                               std::shared_ptr<Variant> variant, std::vector<int> wanted);
  Request read_request(nb::handle self, nb::handle args, nb::handle kwargs, const Purpose& purpose,
                       Call& call) const;
  void read_arguments(const Request& request, Call& call, frontend::Object* descriptions) const;
  std::shared_ptr<Variant> find(Call& call) const;
  std::shared_ptr<Variant> find_or_compile(nb::handle self, const Request& request, Call& call);
  Compiled compile_first_legal(const Request& request, const std::vector<UserConfig>& configs,
                               const Key& key) const;
  Compiled recompile(const Request& request, const UserConfig& config, const Key& key) const;
  Compiled compile(const Request& request, Attempt attempt) const;
  std::shared_ptr<Variant> find_or_tune(nb::handle self, const Request& request, Call& call);
  static void check_legal(Specialization& specialization);
  static Error changing_global();

  // These are in kernel_tuning.cpp.
  Compiled compile_untuned(const Request& request, const Key& key) const;
  std::optional<Compiled> compile_if_legal(const Request& request, nb::handle config,
                                           const Key& key) const;
  Compiled compile_as_tuned(nb::handle self, const Request& request, const Key& key) const;
  tuner::Trial trial_under(nb::handle self, const Request& request, nb::handle config) const;
  nb::object search(nb::handle self, const Request& request, const Call& call,
                    nb::handle tuner) const;
  void tune_first_call(nb::handle self, const Request& request, const Call& call, Variant& variant);

  void announce(nb::handle self, const Request& request, const Variant& variant) const;

  nb::object function_;
  std::vector<Parameter> parameters_;
  std::vector<bool> constexprs_;
  bool has_key_;
  bool has_custom_backward_ = false;
  frontend::Object description_;
  Loc definition_;
  std::shared_ptr<const Options> options_;
  std::unordered_map<Key, UserConfig, KeyHash> pinned_;  // By the key of the arguments alone.
  SpecializationTable<Variant> variants_;
};

}  // namespace deuteron::python
