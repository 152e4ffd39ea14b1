// SHA-256 (FIPS 180-4), for the names and checksums of cache entries.
#pragma once

#include <string>
#include <string_view>

namespace deuteron {

/// 64 hexadecimal digits.
std::string sha256(std::string_view bytes);

}  // namespace deuteron
