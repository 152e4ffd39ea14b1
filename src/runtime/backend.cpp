#include "runtime/backend.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <optional>

#include "cpu/program.h"
#include "runtime/cuda_device.h"
#include "runtime/switches.h"
#include "runtime/system_compiler.h"
#include "support/error.h"

namespace deuteron {
namespace {

/// The best-known card of each architecture, for when there is no GPU to ask.
constexpr std::array<cuda::Target, 6> kArchitectures{{{80, 108, 166912},
                                                      {86, 84, 101376},
                                                      {89, 128, 101376},
                                                      {},
                                                      {100, 148, 232448},
                                                      {120, 170, 101376}}};

std::string architecture_names() {
  return join(kArchitectures, ", ", [](const cuda::Target& target) { return target.arch(); });
}

std::optional<int> parse_number(std::string_view text) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc{} || end != text.data() + text.size() || number < 0) return std::nullopt;
  return number;
}

const cuda::Target* find_architecture(int capability) {
  for (const cuda::Target& target : kArchitectures) {
    if (target.capability == capability) return &target;
  }
  return nullptr;
}

std::optional<int> parse_capability(std::string_view arch) {
  if (!arch.starts_with("sm_")) return std::nullopt;
  arch.remove_prefix(3);
  if (arch.ends_with('a')) arch.remove_suffix(1);
  const std::optional<int> capability = parse_number(arch);
  return capability && find_architecture(*capability) != nullptr ? capability : std::nullopt;
}

int gpu_of(Device device) { return device.kind == Device::Kind::Cuda ? device.index : -1; }

/// One walk, where `getenv` would take one for each. A prefix is a name and its `=`.
bool has_any_variable(std::initializer_list<std::string_view> prefixes) {
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const char* text = *entry;
    if ((text[0] != 'D' && text[0] != 'H') || text[1] != 'E') continue;
    for (const std::string_view prefix : prefixes) {
      size_t i = 0;
      while (i < prefix.size() && text[i] == prefix[i]) ++i;
      if (i == prefix.size()) return true;
    }
  }
  return false;
}

int capability_from_environment() {
  const char* arch = std::getenv("DEUTERON_ARCH");
  if (arch == nullptr || *arch == '\0') return 0;
  if (const std::optional<int> capability = parse_capability(arch)) return *capability;
  throw Error(Code::Config, fmt("DEUTERON_ARCH is '{}'", arch))
      .help(fmt("unset it, or set it to one of {}", architecture_names()));
}

}  // namespace

bool interpreting() { return read_switch("DEUTERON_INTERPRET", "HELION_INTERPRET"); }

Backend choose_backend(Device device, std::optional<bool> interpret) {
  if (!interpret && !has_any_variable({"DEUTERON_INTERPRET=", "HELION_INTERPRET=",
                                       "DEUTERON_EMULATE=", "DEUTERON_ARCH="}))
    return {device.kind == Device::Kind::Cuda ? Backend::Kind::Cuda : Backend::Kind::Cpu,
            gpu_of(device)};
  const bool is_debugging = interpreting();
  if (interpret.value_or(is_debugging)) {
    return {Backend::Kind::Interpreter, gpu_of(device), 0, is_debugging};
  }
  if (device.kind == Device::Kind::Cuda) return cuda_backend(device);
  if (read_switch("DEUTERON_EMULATE")) {
    return {Backend::Kind::Emulator, -1, capability_from_environment()};
  }
  return {Backend::Kind::Cpu};
}

void check_runnable(Device device) {
  if (device.kind == Device::Kind::Meta) {
    throw Error(Code::Device, "a kernel cannot run on meta tensors, which hold no data")
        .help("pass real tensors, or use kernel.bind(args) to compile without running");
  }
}

Backend cuda_backend(Device device) {
  return {Backend::Kind::Cuda, gpu_of(device), capability_from_environment()};
}

Backend parse_backend(std::string_view target) {
  if (target == "cpu") return {Backend::Kind::Cpu};
  if (target == "cuda") return cuda_backend({Device::Kind::Cuda, 0});
  if (target.starts_with("cuda:")) {
    const std::optional<int> gpu = parse_number(target.substr(std::strlen("cuda:")));
    if (gpu) return cuda_backend({Device::Kind::Cuda, *gpu});
  }
  if (const std::optional<int> capability = parse_capability(target)) {
    return {Backend::Kind::Cuda, -1, *capability};
  }
  throw Error(Code::Argument, fmt("there is no target '{}'", target))
      .help(fmt("choose cpu, cuda, cuda:N, or one of {}", architecture_names()));
}

cuda::Target cuda_target(const Backend& backend) {
  const cuda::Target* named = find_architecture(backend.capability);
  if (backend.gpu < 0) return named != nullptr ? *named : cuda::Target{};

  const CudaDevice device = cuda_device(backend.gpu);
  if (named == nullptr) return device.target;
  if (named->capability > device.target.capability) {
    throw Error(Code::Device, fmt("DEUTERON_ARCH asks for {}, but {} is {}", named->arch(),
                                  device.name, device.target.arch()))
        .help("unset DEUTERON_ARCH");
  }
  return {named->capability, device.target.sm_count,
          std::min(named->smem_bytes, device.target.smem_bytes)};
}

cuda::Target cuda_target(const Backend& backend, int reserved_sms) {
  cuda::Target target = cuda_target(backend);
  target.sm_count = std::max(target.sm_count - reserved_sms, 1);
  return target;
}

std::string target_name(const Backend& backend) {
  return backend.emits_cuda() ? cuda_target(backend).arch() : "cpu";
}

std::string device_name(const Backend& backend) {
  if (!backend.emits_cuda()) return processor_name();
  return backend.gpu >= 0 ? cuda_device(backend.gpu).name : "";
}

int processor_count(const Backend& backend) {
  const bool is_gpu = backend.emits_cuda() || backend.gpu >= 0;
  return is_gpu ? cuda_target(backend).sm_count : cpu::Target::host().threads;
}

int64_t widest_dot(const Backend& backend) {
  return backend.emits_cuda() && cuda_target(backend).is_hopper() ? 128 : 0;
}

}  // namespace deuteron
