#include "passes/pass_runner.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "ir/printer.h"
#include "passes/harness.h"

namespace deuteron::testing {
namespace {

constexpr std::string_view kText = R"(kernel tiny
tensor out: i32[4]
parallel %i = 0 to 4 by 1 {
  %next: i32 = add %i, 1
  store out[%i] = %next
}
)";

TEST(PassRunner, PassesArgumentsAndResultsThrough) {
  ir::Kernel kernel = ir::parse_kernel(kText);
  const auto measure = [](const ir::Kernel& k, size_t extra) {
    return k.body().ops.size() + extra;
  };
  EXPECT_EQ(PassRunner{kernel}("measure", measure, size_t{5}), 7U);
}

TEST(PassRunner, NamesThePassThatBreaksTheKernel) {
  ir::Kernel kernel = ir::parse_kernel(kText);
  const auto swap = [](ir::Kernel& k) { std::swap(k.body().ops[0], k.body().ops[1]); };
  const std::string error = error_of([&] { PassRunner{kernel}("swap_ops", swap); });
  EXPECT_CONTAINS(error, "error[internal]: swap_ops left the kernel tiny invalid");
  EXPECT_CONTAINS(error, "does not dominate");
}

TEST(PassRunner, DumpsAfterEachPass) {
  std::string folder = ::testing::TempDir() + "deuteron-dump-XXXXXX";
  ASSERT_NE(mkdtemp(folder.data()), nullptr);
  ir::Kernel kernel = ir::parse_kernel(kText);
  setenv("DEUTERON_DUMP", (folder + "/new").c_str(), 1);
  PassRunner{kernel}.check("first");
  const std::string path = std::filesystem::directory_iterator(folder + "/new")->path();
  setenv("DEUTERON_DUMP", path.c_str(), 1);
  const std::string error = error_of([&] { PassRunner{kernel}.check("second"); });
  unsetenv("DEUTERON_DUMP");

  EXPECT_TRUE(path.ends_with("-tiny-first.ir")) << path;
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  EXPECT_EQ(text.str(), kText);
  EXPECT_CONTAINS(error, "cannot write");
  std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace deuteron::testing
