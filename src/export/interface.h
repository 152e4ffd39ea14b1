// The functions that an export offers: their parameters, their header, and their checks.
#pragma once

#include <string>
#include <vector>

#include "export/export.h"
#include "export/plan_emitter.h"

namespace deuteron::exporter {

/// Tensors and numbers become parameters, also from inside tuples and lists. Every other argument
/// is built in. Throws if the variants disagree on that, or if one captures a tensor.
class Interface {
 public:
  explicit Interface(const Request& request);

  std::string header() const;

  /// Writes the plans, and the functions that pick among them, for the prelude's namespace.
  void define(CodeWriter& out, KernelTable& kernels) const;
  /// The functions of the header, which call those.
  std::string definitions() const;

 private:
  struct Parameter {
    std::string name;
    const frontend::Object* object;
  };
  using Parameters = std::vector<Parameter>;

  std::string declaration(std::string_view name, bool with_pullback, bool is_definition) const;
  void define_function(CodeWriter& out, bool with_pullback) const;
  void check_arguments(CodeWriter& out, const Parameters& parameters, const plan::Plan& plan) const;
  void try_variant(CodeWriter& out, size_t index, bool with_pullback) const;
  void return_pullback(CodeWriter& out, size_t index) const;

  const Request& request_;
  std::vector<Parameters> variants_;
  const bool is_gpu_;
  const bool has_backward_;
};

}  // namespace deuteron::exporter
