// A kernel as a header and a shared library, which need neither Python nor a compiler to run.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/compiled_derivative.h"

namespace deuteron::exporter {

/// The kernel, compiled for one kind of arguments.
struct Variant {
  std::vector<frontend::Object> arguments;  // One for each of the kernel's parameters.
  std::vector<ir::Number> numbers;          // The values of its scalar inputs, by their numbers.
  std::shared_ptr<Specialization> code;
  std::shared_ptr<CompiledDerivative> derivative;  // Null if no backward is wanted.
  std::vector<int> wanted;                         // The inputs that it gives gradients for.
};

struct Request {
  std::string name;  // Of the function, and of the files.
  std::vector<std::string> parameters;
  std::vector<Variant> variants;  // All for one back end. A call takes the first that suits it.
  bool objects_differ = false;    // In what the kernel reads of their attributes and closures.
};

struct Files {
  std::string header;   // NAME.h
  std::string library;  // libNAME.so
};

/// Throws at the line of any host code that needs Python.
Files export_kernel(const Request& request);

}  // namespace deuteron::exporter
