#include "runtime/nvrtc.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <optional>

#include "runtime/cache.h"
#include "runtime/files.h"
#include "runtime/system_compiler.h"
#include "support/error.h"

namespace deuteron {
namespace {

constexpr const char* kFileNames[] = {"libnvrtc.so.13", "libnvrtc.so.12"};
constexpr std::string_view kInstallHelp =
    "install a CUDA build of PyTorch, which brings NVRTC 12 or 13; or set CUDA_HOME to a CUDA "
    "toolkit, or DEUTERON_NVRTC to the library";
constexpr int kInvalidOption = 5;  // NVRTC_ERROR_INVALID_OPTION

struct Nvrtc {
  SharedLibrary library;
  NvrtcInfo info;

  /// Every function used here returns an `nvrtcResult`. Arguments must have the exact types.
  template <typename... Args>
  int call(const std::string& name, Args... args) const {
    return library.function<int(Args...)>(name)(args...);
  }
};

struct Search {
  std::mutex mutex;
  std::vector<std::string> folders;
  std::map<std::string, Nvrtc> found;  // By the value of DEUTERON_NVRTC.
};

Search& search() {
  static auto* const instance = new Search;  // Never destroyed: other threads may be compiling.
  return *instance;
}

std::optional<Nvrtc> open_nvrtc(const std::string& file, int mode = 0) {
  void* handle = dlopen(file.c_str(), RTLD_LAZY | RTLD_LOCAL | mode);
  if (handle == nullptr) return std::nullopt;
  Nvrtc nvrtc{SharedLibrary(handle), {}};
  NvrtcInfo& info = nvrtc.info;
  Dl_info place{};
  const void* symbol = nvrtc.library.find("nvrtcVersion");
  if (symbol == nullptr || dladdr(symbol, &place) == 0) return std::nullopt;
  if (nvrtc.call("nvrtcVersion", &info.major, &info.minor) != 0 || info.major < 12)
    return std::nullopt;
  info.path = place.dli_fname;
  // NVRTC opens its companion by bare name, which fails outside the loader's own folders.
  const std::string folder = info.path.substr(0, info.path.rfind('/') + 1);
  dlopen(fmt("{}libnvrtc-builtins.so.{}.{}", folder, info.major, info.minor).c_str(), RTLD_LAZY);
  return nvrtc;
}

Nvrtc find_nvrtc(const std::vector<std::string>& extra_folders) {
  // A copy that is loaded already is PyTorch's, and so suits the driver.
  for (const char* name : kFileNames) {
    if (auto nvrtc = open_nvrtc(name, RTLD_NOLOAD)) return *nvrtc;
  }
  std::vector<std::string> prefixes;
  for (const std::string& folder : extra_folders) prefixes.push_back(folder + "/");
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    const std::string home = environment_variable(variable);
    if (!home.empty()) prefixes.insert(prefixes.end(), {home + "/lib64/", home + "/lib/"});
  }
  prefixes.insert(prefixes.end(), {"", "/usr/local/cuda/lib64/"});
  for (const std::string& prefix : prefixes) {
    for (const char* name : kFileNames) {
      if (auto nvrtc = open_nvrtc(prefix + name)) return *nvrtc;
    }
  }
  throw Error(Code::Toolchain, "NVRTC, which compiles kernels for the GPU, was not found")
      .help(kInstallHelp);
}

Nvrtc open_named_nvrtc(const std::string& file) {
  if (auto nvrtc = open_nvrtc(file)) return *nvrtc;
  throw Error(Code::Toolchain,
              fmt("DEUTERON_NVRTC names '{}', which is not NVRTC 12 or later", file))
      .help(kInstallHelp);
}

const Nvrtc& load_nvrtc() {
  Search& state = search();
  const std::lock_guard lock(state.mutex);
  const std::string named = environment_variable("DEUTERON_NVRTC");
  if (!state.found.contains(named)) {
    state.found.emplace(named, named.empty() ? find_nvrtc(state.folders) : open_named_nvrtc(named));
  }
  return state.found.at(named);
}

class Compilation {
 public:
  Compilation(const Nvrtc& nvrtc, const std::string& source) : nvrtc_(nvrtc) {
    const char* const* none = nullptr;
    check(nvrtc_.call("nvrtcCreateProgram", &program_, source.c_str(), "kernel.cu", 0, none, none));
  }
  ~Compilation() { nvrtc_.call("nvrtcDestroyProgram", &program_); }
  Compilation(const Compilation&) = delete;
  Compilation& operator=(const Compilation&) = delete;

  int run(const std::vector<std::string>& options) {
    std::vector<const char*> words;
    for (const std::string& option : options) words.push_back(option.c_str());
    return nvrtc_.call("nvrtcCompileProgram", program_, static_cast<int>(words.size()),
                       words.data());
  }

  std::string bytes(const std::string& product) const {
    size_t size = 0;
    check(nvrtc_.call(fmt("nvrtcGet{}Size", product), program_, &size));
    std::string bytes(size, '\0');
    check(nvrtc_.call(fmt("nvrtcGet{}", product), program_, bytes.data()));
    return bytes;
  }

  std::string text(const std::string& product) const {
    const std::string terminated = bytes(product);
    return terminated.substr(0, terminated.find('\0'));
  }

 private:
  static void check(int status) {
    if (status != 0)
      throw Error(Code::Toolchain, fmt("NVRTC failed with status {}", status)).help(kInstallHelp);
  }

  const Nvrtc& nvrtc_;
  void* program_ = nullptr;
};

DeviceCode compile(const Nvrtc& nvrtc, const std::string& source,
                   std::vector<std::string> options) {
  // These save time, and are dropped from the back for a release that does not know them. NVRTC's
  // own cache would double ours and withhold the log.
  const size_t required = options.size();
  options.insert(options.end(), {"--minimal", "--no-cache"});
  for (;; options.pop_back()) {
    Compilation compilation(nvrtc, source);
    const int status = compilation.run(options);
    if (status == 0)
      return {compilation.bytes("CUBIN"), compilation.text("PTX"), compilation.text("ProgramLog")};
    if (status == kInvalidOption && options.size() > required) continue;
    throw Error(Code::Toolchain, fmt("NVRTC {}.{} failed with {}\n{}", nvrtc.info.major,
                                     nvrtc.info.minor, options[0], compilation.text("ProgramLog")))
        .help(status == kInvalidOption
                  ? "name an architecture that this NVRTC knows, or install a newer one"
                  : "if NVRTC's installation is whole, this is a fault in Deuteron; please report "
                    "it");
  }
}

std::string pack(const DeviceCode& code) {
  return fmt("{} {}\n{}{}{}", code.cubin.size(), code.ptx.size(), code.cubin, code.ptx, code.log);
}

/// `entry` has passed the cache's checksum.
DeviceCode unpack(const std::string& entry) {
  char* rest = nullptr;
  const size_t cubin_bytes = std::strtoull(entry.c_str(), &rest, 10);
  const size_t ptx_bytes = std::strtoull(rest, nullptr, 10);
  const size_t start = entry.find('\n') + 1;
  return {entry.substr(start, cubin_bytes), entry.substr(start + cubin_bytes, ptx_bytes),
          entry.substr(start + cubin_bytes + ptx_bytes)};
}

}  // namespace

void add_nvrtc_folders(const std::vector<std::string>& folders) {
  Search& state = search();
  const std::lock_guard lock(state.mutex);
  for (const std::string& folder : folders) {
    if (std::ranges::count(state.folders, folder) == 0) state.folders.push_back(folder);
  }
}

NvrtcInfo nvrtc_info() { return load_nvrtc().info; }

DeviceCode compile_cuda(const std::string& source, const std::string& arch) {
  const Nvrtc& nvrtc = load_nvrtc();
  const std::vector<std::string> options{"-arch=" + arch, "-std=c++17", "--ptxas-options=-v"};
  const std::string key =
      cache_key({"nvrtc", file_identity(nvrtc.info.path), join(options, "\n"), source});
  if (const auto entry = cache_load(key)) return unpack(*entry);
  DeviceCode code = compile(nvrtc, source, options);
  cache_store(key, pack(code));
  return code;
}

}  // namespace deuteron
