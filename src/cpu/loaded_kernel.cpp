#include "cpu/loaded_kernel.h"

#include <atomic>
#include <bit>

#include "runtime/system_compiler.h"

namespace deuteron::cpu {
namespace {

std::atomic<bool> lacks_openmp = false;

template <typename Compile>
auto build(const Program& program, Compile compile) {
  const std::string source = program.full_source();
  if (!lacks_openmp) {
    std::vector<std::string> flags = program.flags;
    flags.emplace_back("-fopenmp");
    try {
      return compile(source, flags);
    } catch (const Error& error) {
      // If OpenMP is not the cause, the second build fails too, and reports what is.
      if (error.code() != Code::Toolchain) throw;
    }
  }
  auto library = compile(source, program.flags);
  lacks_openmp = true;
  return library;
}

}  // namespace

std::string build_library(const Program& program) { return build(program, compile_library); }

LoadedKernel::LoadedKernel(const Program& program)
    : entry_(build(program, compile_and_load).function<Entry>(program.entry)) {}

LoadedKernel::LoadedKernel(const Program& program, std::string_view library)
    : entry_(load_library(library).function<Entry>(program.entry)) {}

void LoadedKernel::launch(const ir::Arguments& arguments) const {
  thread_local std::vector<int64_t> scalars;  // Kept, to spare each launch an allocation.
  scalars.clear();
  for (const ir::Number& number : arguments.scalars) {
    scalars.push_back(std::visit([](auto n) { return std::bit_cast<int64_t>(n); }, number));
  }
  if (const int64_t bytes = entry_(arguments.tensors.data(), scalars.data()); bytes != 0) {
    throw Error(Code::Launch, fmt("cannot allocate {} bytes for a thread's tiles", bytes))
        .help("use smaller block sizes, or loop over the long dimension with dl.tile");
  }
}

}  // namespace deuteron::cpu
