#include "cuda/program.h"

#include <algorithm>

#include "support/math.h"

namespace deuteron::cuda {
namespace {

constexpr std::string_view kPrelude =
#include "cuda/prelude.cuh.inc"
    ;
constexpr std::string_view kPortablePrelude =
#include "cuda/prelude_portable.cuh.inc"
    ;

}  // namespace

HostInt host_int(const ir::Kernel& kernel, const ir::Value* value) {
  if (const auto constant = value->as_int()) return {*constant};
  return {0, static_cast<int>(std::ranges::find(kernel.scalars, value) - kernel.scalars.begin())};
}

int64_t Program::block_count(const ir::Arguments& arguments) const {
  int64_t clusters = 1;
  for (const GridRange& range : grid) {
    const int64_t extent = range.end.value(arguments) - range.begin.value(arguments);
    clusters *= ceil_div(std::max<int64_t>(extent, 0), range.stride);
  }
  if (fills_grid && clusters > 0) clusters = max_clusters;
  return (max_clusters > 0 ? std::min(clusters, max_clusters) : clusters) * cluster;
}

std::string Program::device_source() const {
  return fmt("{}\n{}\n{}\n{}", kPrelude, kPortablePrelude, instructions, source);
}

}  // namespace deuteron::cuda
