// Keeps tests of the cache and the toolchain away from the user's own files and settings.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "support/error.h"

namespace deuteron {

/// Has an empty folder with the cache in it, and undoes its changes to the environment.
class Sandbox : public testing::Test {
 protected:
  Sandbox() : folder_(testing::TempDir() + "deuteron-test-XXXXXX") {
    EXPECT_NE(mkdtemp(folder_.data()), nullptr);
    set("DEUTERON_CACHE_DIR", path("cache"));
  }
  ~Sandbox() override {
    for (const auto& [name, value] : saved_) apply(name, value);
    std::filesystem::remove_all(folder_);
  }

  std::string path(const std::string& name) const { return folder_ + "/" + name; }

  void set(const std::string& name, const std::optional<std::string>& value) {
    const char* before = std::getenv(name.c_str());
    saved_.emplace(name, before == nullptr ? std::nullopt : std::optional<std::string>(before));
    apply(name, value);
  }

 private:
  static void apply(const std::string& name, const std::optional<std::string>& value) {
    value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
  }

  std::string folder_;
  std::map<std::string, std::optional<std::string>> saved_;
};

/// For `EXPECT_TRUE`: `action` throws an `Error` with this code, whose text has `fragment`.
inline testing::AssertionResult fails_with(Code code, const std::string& fragment,
                                           const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    const std::string text = error.what();
    if (error.code() == code && text.find(fragment) != std::string::npos)
      return testing::AssertionSuccess();
    return testing::AssertionFailure() << "wanted '" << fragment << "' and got " << text;
  }
  return testing::AssertionFailure() << "wanted '" << fragment << "' and got no error";
}

}  // namespace deuteron
