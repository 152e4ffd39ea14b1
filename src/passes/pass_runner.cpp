#include "passes/pass_runner.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "ir/printer.h"
#include "ir/verifier.h"

namespace deuteron {
namespace {

void dump(const ir::Kernel& kernel, std::string_view stage, const std::filesystem::path& folder) {
  static std::atomic<int> dumps{0};
  std::string number = to_text(dumps++);
  number.insert(0, 4 - std::min<size_t>(number.size(), 4), '0');  // So that listings are in order.
  std::string name = fmt("{}-{}-{}.ir", number, kernel.name, stage);
  std::replace(name.begin(), name.end(), '/', '_');
  std::error_code ignored;  // The write fails too, and says where.
  std::filesystem::create_directories(folder, ignored);
  if (!(std::ofstream(folder / name) << ir::print(kernel) << std::flush)) {
    throw Error(Code::Config, fmt("cannot write {}", (folder / name).string()))
        .help("set DEUTERON_DUMP to a folder that can be written, or unset it");
  }
}

}  // namespace

void PassRunner::check(std::string_view name) const {
  const char* folder = std::getenv("DEUTERON_DUMP");
  if (folder != nullptr && *folder != '\0') dump(*kernel_, name, folder);
  try {
    ir::verify(*kernel_);
  } catch (const Error& error) {
    internal_error(fmt("{} left the kernel {} invalid\n{}", name, kernel_->name, error.what()));
  }
}

}  // namespace deuteron
