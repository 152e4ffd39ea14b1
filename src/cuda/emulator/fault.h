// What an instruction throws when the kernel misuses it.
#pragma once

#include <cstdint>
#include <string>

#include "support/error.h"

namespace deuteron::cuda::emulator {

/// The cluster makes an `Error` of it. The message continues "thread 3 of block 0 ...".
struct Fault {
  Code code;
  std::string message;
};

/// No instruction moves more than 16 bytes, so a longer vector needs no more alignment than that.
constexpr bool is_aligned(uint64_t address, uint32_t bytes) {
  return (address & ((bytes < 16 ? bytes : 16) - 1)) == 0;
}

}  // namespace deuteron::cuda::emulator
