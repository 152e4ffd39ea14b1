// Where a tensor lives.
#pragma once

#include <string>

#include "support/text.h"

namespace deuteron {

struct Device {
  /// A tensor on `Meta` has a shape but no memory, so a kernel can only be compiled for it.
  enum class Kind { Cpu, Cuda, Meta };

  Kind kind = Kind::Cpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

/// As PyTorch prints it.
inline std::string to_text(Device device) {
  if (device.kind == Device::Kind::Cuda) return fmt("cuda:{}", device.index);
  return device.kind == Device::Kind::Cpu ? "cpu" : "meta";
}

}  // namespace deuteron
