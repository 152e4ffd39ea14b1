#include "cpu/program.h"

#include <unistd.h>

#include <algorithm>
#include <thread>

#include "runtime/files.h"

namespace deuteron::cpu {
namespace {

Isa best_isa() {
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA has F16C too, which older compilers cannot ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::Portable;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  return avx512 ? Isa::Avx512 : Isa::Avx2;
#else
  return Isa::Portable;
#endif
}

Isa allowed_isa() {
  const std::string name = environment_variable("DEUTERON_CPU_ISA");
  if (name.empty() || name == "avx512") return Isa::Avx512;
  if (name == "avx2") return Isa::Avx2;
  if (name == "portable") return Isa::Portable;
  throw Error(Code::Config, fmt("DEUTERON_CPU_ISA is '{}'", name))
      .help("set it to avx512, avx2 or portable");
}

}  // namespace

Target Target::host() {
  Target target;
  target.isa = std::min(best_isa(), allowed_isa());
  target.threads = std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
#if defined(_SC_LEVEL1_DCACHE_SIZE)
  if (const int64_t bytes = sysconf(_SC_LEVEL1_DCACHE_SIZE); bytes > 0) target.l1_bytes = bytes;
  if (const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) target.l2_bytes = bytes;
#endif
  return target;
}

std::string Program::full_source() const {
  static constexpr std::string_view kPrelude =
#include "cpu/prelude.h.inc"
#include "cpu/prelude_math.h.inc"
#include "cpu/prelude_tiles.h.inc"
// After the rest, which it uses.
#include "cpu/prelude_lanes.h.inc"
      ;
  return fmt("{}\n{}", kPrelude, source);
}

}  // namespace deuteron::cpu
