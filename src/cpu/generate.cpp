#include "cpu/program.h"

namespace deuteron::cpu {

Program generate(const ir::Kernel& kernel, const Target& /*target*/, const Config& /*config*/) {
  throw Error(Code::Unsupported, kernel.loc, "no schedule fits this CPU");
}

}  // namespace deuteron::cpu
