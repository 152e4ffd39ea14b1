// Replays the fuzzers' seeds, which must be accepted, and the inputs that once broke something.
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "fuzz/targets.h"

namespace deuteron::fuzz {
namespace {

void replay(const char* folder, bool (*target)(std::string_view)) {
  int seeds = 0;
  for (const auto& file :
       std::filesystem::directory_iterator(std::filesystem::path(DEUTERON_FUZZ_CORPUS) / folder)) {
    SCOPED_TRACE(file.path().string());
    std::ostringstream text;
    text << std::ifstream(file.path(), std::ios::binary).rdbuf();
    const bool is_seed = file.path().extension() == ".seed";
    try {
      EXPECT_TRUE(target(text.str()) || !is_seed);
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what();
    }
    seeds += is_seed ? 1 : 0;
  }
  EXPECT_GT(seeds, 5);
}

TEST(FuzzCorpus, Source) { replay("source", &try_source); }
TEST(FuzzCorpus, Ir) { replay("ir", &try_ir); }
TEST(FuzzCorpus, Ttir) { replay("ttir", &try_ttir); }

}  // namespace
}  // namespace deuteron::fuzz
