// What the fuzzers run. Each returns if its input is accepted or cleanly refused, and else throws.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace deuteron::fuzz {

/// Parses Python, compiles its first function, and verifies and optimises the kernels. The first
/// letter of a parameter chooses its argument. Whether the source was accepted.
bool try_source(std::string_view text);

/// Parses and verifies IR, and checks that its printed form reads back as the same.
bool try_ir(std::string_view text);

/// Parses TTIR, imports its entry, and verifies, optimises and raises the kernel.
bool try_ttir(std::string_view text);

// The link makes one of these libFuzzer's `LLVMFuzzerTestOneInput`.
extern "C" int deuteron_fuzz_source(const uint8_t* data, size_t size);
extern "C" int deuteron_fuzz_ir(const uint8_t* data, size_t size);
extern "C" int deuteron_fuzz_ttir(const uint8_t* data, size_t size);

}  // namespace deuteron::fuzz
