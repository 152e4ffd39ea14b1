// Triton's functions, for the front end. `deuteron._triton` does the work.
#pragma once

#include "frontend/triton_code.h"
#include "objects.h"

namespace deuteron::python {

class Call;
class RecordingEnvironment;

class PythonTriton : public frontend::TritonEnvironment {
 public:
  PythonTriton(RecordingEnvironment& environment, Call& call)
      : environment_(environment), call_(call) {}

  std::optional<frontend::TritonSignature> signature_of(const frontend::Object& object,
                                                        const Loc& loc) override;
  void pin_constant(const frontend::Object& object, const Loc& loc) override;
  frontend::Object define(const frontend::TritonSnippet& snippet, const frontend::Object& scope,
                          const Loc& loc) override;
  frontend::TritonCode lower(const frontend::Object& function,
                             const std::vector<frontend::TritonArgument>& arguments, bool debug,
                             const Loc& loc) override;

 private:
  nb::object to_argument(const frontend::TritonArgument& argument) const;
  nb::object to_constant(const frontend::Object& constant) const;

  RecordingEnvironment& environment_;
  Call& call_;
};

/// A function of `deuteron._triton.bridge`.
nb::object triton_helper(nb::handle name);

void define_triton(nb::module_& module);

}  // namespace deuteron::python
