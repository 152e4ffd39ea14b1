// Which back end serves a call.
#pragma once

#include <optional>
#include <string_view>

#include "cuda/program.h"
#include "runtime/device.h"

namespace deuteron {

struct Backend {
  enum class Kind { Interpreter, Cpu, Emulator, Cuda };

  Kind kind = Kind::Cpu;
  int gpu = -1;               // Where the tensors are. Without one, Cuda compiles but never loads.
  int capability = 0;         // Of Emulator and Cuda. When 0, it is the GPU's, or else an H100's.
  bool checks_races = false;  // Of Interpreter.

  bool emits_cuda() const { return kind == Kind::Emulator || kind == Kind::Cuda; }
  /// Whether it runs code, at a speed that means something.
  bool can_be_timed() const { return kind == Kind::Cpu || (kind == Kind::Cuda && gpu >= 0); }
};

/// Whether DEUTERON_INTERPRET, or else HELION_INTERPRET, is on.
bool interpreting();

/// For tensors on `device`, under DEUTERON_INTERPRET, DEUTERON_EMULATE and DEUTERON_ARCH as they
/// stand now; `interpret` beats the first. It is cheap enough for every call.
Backend choose_backend(Device device, std::optional<bool> interpret = std::nullopt);

/// Throws unless a kernel can run on tensors that are on `device`.
void check_runnable(Device device);

/// `target` is "cpu", a GPU of this machine ("cuda", "cuda:1"), or an architecture ("sm_90a").
Backend parse_backend(std::string_view target);

/// What CUDA text is generated for when no target is named: the GPU that `device` is, else none.
Backend cuda_backend(Device device);

cuda::Target cuda_target(const Backend& backend);
/// With `reserved_sms` of its multiprocessors left to other work.
cuda::Target cuda_target(const Backend& backend, int reserved_sms);

/// "cpu", or the architecture that CUDA is generated for.
std::string target_name(const Backend& backend);

/// The model of the GPU or the CPU; empty if there is no GPU to ask.
std::string device_name(const Backend& backend);

/// The multiprocessors of a GPU, or the threads of the CPU.
int processor_count(const Backend& backend);

/// As `autodiff::Request::widest_dot`.
int64_t widest_dot(const Backend& backend);

}  // namespace deuteron
