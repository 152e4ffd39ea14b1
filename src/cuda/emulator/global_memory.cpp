#include "cuda/emulator/global_memory.h"

#include <algorithm>
#include <cstdlib>

#include "cuda/emulator/fault.h"

namespace deuteron::cuda::emulator {

GlobalMemory::GlobalMemory(const std::vector<TensorShape>& tensors,
                           const ir::Arguments& arguments) {
  expect(tensors.size() == arguments.tensors.size(), "a launch has an address for each tensor");
  for (size_t i = 0; i < tensors.size(); ++i)
    regions_.push_back(region_of(tensors[i], arguments.tensors[i], arguments));
}

GlobalMemory::Region GlobalMemory::region_of(const TensorShape& tensor, const void* address,
                                             const ir::Arguments& arguments) {
  Region region{tensor.name, reinterpret_cast<uintptr_t>(address)};
  if (tensor.is_address_space) return {tensor.name, 0, INT64_MAX, INT64_MAX};
  std::vector<Dimension> dimensions;
  for (size_t i = 0; i < tensor.sizes.size(); ++i) {
    const int64_t size = tensor.sizes[i].value(arguments);
    const int64_t stride_bytes = tensor.strides[i].value(arguments) * ir::size_bytes(tensor.dtype);
    if (size <= 0) return region;
    if (stride_bytes < 0) region.begin += (size - 1) * stride_bytes;
    if (size > 1)
      dimensions.push_back(
          {static_cast<uint64_t>(std::abs(stride_bytes)), static_cast<uint64_t>(size)});
  }
  std::ranges::sort(dimensions, {}, &Dimension::stride_bytes);
  region.span_bytes = region.run_bytes = ir::size_bytes(tensor.dtype);
  for (const Dimension& dimension : dimensions) {
    const bool leaves_gaps = dimension.stride_bytes > region.span_bytes ||
                             (dimension.stride_bytes == region.span_bytes && !region.outer.empty());
    region.span_bytes += (dimension.size - 1) * dimension.stride_bytes;
    if (leaves_gaps) {
      region.outer.insert(region.outer.begin(), dimension);
    } else {  // Repeats that touch or interleave are taken for one run.
      region.outer.clear();
      region.run_bytes = region.span_bytes;
    }
  }
  return region;
}

bool GlobalMemory::Region::holds(uint64_t address, uint64_t bytes) const {
  uint64_t offset = address - begin;
  if (offset >= span_bytes) return false;
  for (const Dimension& dimension : outer) {
    if (offset / dimension.stride_bytes >= dimension.size) return false;
    offset %= dimension.stride_bytes;
  }
  return offset + bytes <= run_bytes;
}

void GlobalMemory::check(const void* address, uint64_t bytes, const char* verb) const {
  const uint64_t at = reinterpret_cast<uintptr_t>(address);
  for (const Region& region : regions_) {
    if (region.holds(at, bytes)) return;
  }
  std::string message = fmt("{} {} bytes of global memory outside every tensor", verb, bytes);
  const auto offset = [&](const Region& region) { return static_cast<int64_t>(at - region.begin); };
  const auto nearest = std::ranges::min_element(regions_, {}, [&](const Region& region) {
    return std::max<int64_t>(-offset(region),
                             offset(region) - static_cast<int64_t>(region.span_bytes) + 1);
  });
  if (nearest != regions_.end()) {
    message += fmt(": at byte {} of '{}', which spans {}{}", offset(*nearest), nearest->name,
                   nearest->span_bytes, nearest->outer.empty() ? "" : " with gaps");
  }
  throw Fault{Code::OutOfBounds, message};
}

}  // namespace deuteron::cuda::emulator
