// Resolving a kernel's names for the front end, and checking on later calls that they still hold.
#pragma once

#include <optional>
#include <vector>

#include "call.h"
#include "frontend/frontend.h"
#include "parameters.h"
#include "python_triton.h"

namespace deuteron::python {

/// One question that the front end asked, and the part of the key that the answer made.
struct Lookup {
  enum class Kind { Global, Closure, Attribute, Default, Module, Triton, HiddenClass };

  Kind kind = Kind::Global;
  int64_t handle = 0;  // Of the function or object that was asked.
  nb::object name;
  int cell = 0;                         // Of Closure.
  Parameter parameter;                  // Of Default.
  nb::object arguments;                 // Of Triton, which calls the `triton_helper` of that name.
  frontend::Object::Kind plain_kind{};  // Of HiddenClass.
  Key answer;
  int changes = 0;  // How many compilations have found another answer than the one before.
  Varying varying = Varying::None;
};

/// Asks each question again, and says whether all the answers are the same. The tensors and
/// scalars among them join `call` under the numbers that they had the first time.
bool replay(const std::vector<Lookup>& lookups, Call& call);

/// The watches of one run of a plan; see frontend/watches.h.
class Watches {
 public:
  void run(const plan::Callback& watch, const Call& call, const Loc& loc);

 private:
  std::vector<Lookup> lookups_;
  std::vector<Call> answers_;
};

/// Sets `Object::storage` in all the tensors of `objects`, from `Signature::storages`.
void set_storages(std::vector<frontend::Object>& objects, const std::vector<int>& storages);

class RecordingEnvironment : public frontend::Environment {
 public:
  /// `storages` is what `misstated_storages` gave after an earlier attempt, or empty. `history`
  /// holds the lookups of the latest compilation for such arguments: a number that keeps changing
  /// becomes an input if it is of the `varying` kind, since code for each of its values would pile
  /// up for ever.
  RecordingEnvironment(Call& call, std::vector<int> storages, const std::vector<Lookup>& history,
                       Varying varying)
      : call_(call), storages_(std::move(storages)), history_(history), varying_(varying) {}

  std::optional<frontend::Object> lookup(const frontend::Object& function,
                                         const std::string& name) override;
  std::optional<frontend::Object> attribute(const frontend::Object& object,
                                            const std::string& name) override;
  std::optional<frontend::Object> default_of(const frontend::Object& function,
                                             const std::string& name) override;
  std::optional<frontend::Object> module(const std::string& path) override;
  bool hides_class(frontend::Object::Kind kind, const std::string& name) override;
  std::optional<frontend::Object> trace(const std::string& expression,
                                        const std::vector<frontend::Object>& operands,
                                        const Loc& loc) override;

  frontend::TritonEnvironment* triton() override { return &triton_; }

  /// What the `triton_helper` called `name` gives for the object and the arguments.
  std::optional<frontend::Object> ask_triton(const char* name, const frontend::Object& object,
                                             nb::object arguments);

  /// Sets `Object::storage` in all the tensors of `objects`.
  void number_storages(std::vector<frontend::Object>& objects);

  /// A global can overlap two arguments that the front end was told lie apart. This gives the right
  /// numbers then, to compile again with.
  std::optional<std::vector<int>> misstated_storages() const;

  const std::vector<Lookup>& lookups() const { return lookups_; }

 private:
  std::optional<frontend::Object> ask(Lookup lookup);

  Call& call_;
  std::vector<int> storages_;
  const std::vector<Lookup>& history_;
  Varying varying_;
  PythonTriton triton_{*this, call_};
  std::vector<Lookup> lookups_;
  std::vector<std::optional<frontend::Object>> answers_;
};

}  // namespace deuteron::python
