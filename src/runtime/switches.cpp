#include "runtime/switches.h"

#include <strings.h>

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "support/error.h"

namespace deuteron {

bool read_switch(const char* name, const char* fallback) {
  constexpr std::string_view kSpace = " \t\r\n";
  const char* value = std::getenv(name);
  std::string_view word = value != nullptr ? value : "";
  word.remove_prefix(std::min(word.find_first_not_of(kSpace), word.size()));
  if (word.empty()) return fallback != nullptr && read_switch(fallback);
  word = word.substr(0, word.find_last_not_of(kSpace) + 1);
  const auto is_word = [&](std::string_view it) {
    return it.size() == word.size() && strncasecmp(it.data(), word.data(), it.size()) == 0;
  };
  for (const char* on : {"1", "true", "yes", "on"}) {
    if (is_word(on)) return true;
  }
  for (const char* off : {"0", "false", "no", "off"}) {
    if (is_word(off)) return false;
  }
  throw Error(Code::Config, fmt("{} is '{}'", name, word)).help("set it to 1 or 0");
}

}  // namespace deuteron
