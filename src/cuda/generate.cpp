#include "cuda/program.h"

namespace deuteron::cuda {

Program generate(const ir::Kernel& kernel, const Target& target, const Config& /*config*/) {
  throw Error(Code::Unsupported, kernel.loc, fmt("no schedule fits {}", target.arch()));
}

}  // namespace deuteron::cuda
