#include "export/export.h"

#include <algorithm>
#include <future>

#include "export/cpp_text.h"
#include "export/interface.h"
#include "runtime/cache.h"
#include "runtime/files.h"
#include "runtime/nvrtc.h"
#include "runtime/system_compiler.h"

namespace deuteron::exporter {
namespace {

using Words = std::vector<std::string>;

constexpr std::string_view kPrelude =
#include "ir/op_kind.h.inc"
// Each of these uses the one before.
#include "ir/prelude_python.h.inc"
//
#include "export/prelude_host.h.inc"
//
#include "export/prelude_launch.h.inc"
    ;

std::string declare(const cuda::Program& program, const std::string& name, const Backend& backend) {
  const std::string cubin = compile_cuda(program.device_source(), target_name(backend)).cubin;
  return fmt(
      "alignas(64) static const char {}_cubin[] = {};\n"
      "static GpuKernel {}{{}_cubin, {}, {}, {}, {}, {}};\n",
      name, string_literal(cubin), name, name, string_literal(program.entry), program.threads,
      program.smem_bytes, program.cluster, program.starts_early ? "true" : "false");
}

/// An older processor would die of an illegal instruction.
std::string processor_check(const KernelTable& kernels) {
  std::string body;
  const auto* program =
      kernels.programs().empty() ? nullptr : std::get_if<cpu::Program>(&kernels.programs()[0]);
  for (const std::string& flag : program != nullptr ? program->flags : Words()) {
    if (!flag.starts_with("-m") || flag == "-mf16c") continue;
    body += fmt("  if (!__builtin_cpu_supports({})) throw std::runtime_error({});\n",
                string_literal(flag.substr(2)),
                string_literal(
                    fmt("this processor lacks {}: export the kernel with a lower DEUTERON_CPU_ISA",
                        flag.substr(2))));
  }
  return fmt("static void check_processor() {\n{}}\n", body);
}

/// `task(i)` for each number below `count`, on as many threads as there are cores.
Words in_parallel(size_t count, const std::function<std::string(size_t)>& task) {
  std::vector<std::future<std::string>> jobs;
  Words results;
  while (results.size() < count) {
    while (jobs.size() < std::min(count, results.size() + usable_cores()))
      jobs.push_back(std::async(std::launch::async, task, jobs.size()));
    results.push_back(jobs[results.size()].get());
  }
  return results;
}

std::string build(const std::string& name, const std::string& host_code, const KernelTable& kernels,
                  bool with_openmp) {
  const ScratchFolder scratch(cache_directory());
  const std::vector<NativeProgram>& programs = kernels.programs();
  const bool is_cpu = !programs.empty() && holds_alternative<cpu::Program>(programs[0]);
  Words link = in_parallel(1 + (is_cpu ? programs.size() : 0), [&](size_t i) {
    Words command{"-c", "-fPIC", "-fvisibility=hidden", "-std=c++17", "-w"};
    std::string source = host_code;
    if (i == 0) {
      command.emplace_back("-O1");
    } else {
      const auto& program = std::get<cpu::Program>(programs[i - 1]);
      source = program.full_source();
      command.insert(command.end(), program.flags.begin(), program.flags.end());
      command.push_back(
          fmt("-D{}={}", program.entry, KernelTable::name_of(static_cast<int>(i) - 1)));
      if (with_openmp) command.emplace_back("-fopenmp");
    }
    const std::string object = scratch.path(fmt("{}.o", i));
    command.insert(command.end(), {scratch.write(fmt("{}.cpp", i), source), "-o", object});
    run_compiler(command);
    return object;
  });
  const std::string library = scratch.path("library.so");
  link.insert(link.end(),
              {"-shared", "-s", "-o", library, fmt("-Wl,-soname,lib{}.so", name), "-ldl"});
  if (with_openmp && is_cpu) link.emplace_back("-fopenmp");
  run_compiler(link);
  if (auto bytes = read_file(library)) return std::move(*bytes);
  throw Error(Code::Toolchain, "the C++ compiler wrote no library")
      .help("set DEUTERON_CXX to another compiler");
}

}  // namespace

Files export_kernel(const Request& request) {
  if (identifier(request.name) != request.name) {
    throw Error(Code::Argument, fmt("'{}' cannot name a C++ function", request.name))
        .help(fmt("give the export a name such as {}", identifier(request.name)));
  }
  const Interface interface(request);
  KernelTable kernels;
  CodeWriter out;
  interface.define(out, kernels);

  const Backend& backend = request.variants[0].code->backend();
  const Words declarations = in_parallel(kernels.programs().size(), [&](size_t i) {
    const std::string name = KernelTable::name_of(static_cast<int>(i));
    const auto* program = std::get_if<cuda::Program>(&kernels.programs()[i]);
    return program != nullptr
               ? declare(*program, name, backend)
               : fmt("extern \"C\" int64_t {}(void* const*, const int64_t*);\n", name);
  });
  Files files{interface.header()};
  const std::string host_code =
      fmt("{}\n#define DEUTERON_EXPORTED\n{}\nnamespace deuteron::inside {\n{}{}{}}\n{}",
          files.header, kPrelude, join(declarations, ""), processor_check(kernels), out.text(),
          interface.definitions());
  try {
    files.library = build(request.name, host_code, kernels, true);
  } catch (const Error&) {
    // If OpenMP is not the cause, this fails too, and reports what is.
    files.library = build(request.name, host_code, kernels, false);
  }
  return files;
}

}  // namespace deuteron::exporter
