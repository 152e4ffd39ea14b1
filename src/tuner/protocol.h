// What the tuner and its worker processes say to each other. Both are the same build.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "runtime/generated_kernel.h"
#include "support/wire.h"
#include "tuner/subject.h"

namespace deuteron::ir {
void fields(auto& visit, Arguments& it) { visit(it.tensors, it.scalars); }
}  // namespace deuteron::ir

namespace deuteron::cpu {
void fields(auto& visit, Program& it) { visit(it.entry, it.source, it.flags); }
}  // namespace deuteron::cpu

namespace deuteron::cuda {
void fields(auto& visit, TensorMapSpec& it) {
  visit(it.tensor, it.dtype, it.sizes, it.strides, it.box);
}
void fields(auto& visit, Program& it) {
  visit(it.entry, it.source, it.instructions, it.scalar_dtypes, it.tensor_maps, it.starts_early,
        it.grid, it.max_clusters, it.fills_grid, it.cluster, it.threads, it.smem_bytes);
}
}  // namespace deuteron::cuda

namespace deuteron::tuner {

/// The files that a worker starts with: a socket, and memory that it shares with the tuner.
constexpr int kSocketFile = 3;
constexpr int kWindowFile = 4;
constexpr int64_t kWindowBytes = 8 << 20;

// The requests. Addresses are the worker's, on its device.

struct Compile {  // Gives the binary.
  NativeProgram program;
  std::string arch;
};
struct Start {  // Before all that follow.
  int gpu = -1;
};
struct Load {
  int code = 0;
  NativeProgram program;
  std::string binary;
};
struct Allocate {  // Gives an address that is aligned to `kAlignmentBytes`.
  static constexpr int64_t kAlignmentBytes = 256;
  int64_t bytes = 0;
};
struct Transfer {  // Between the device and the window.
  char* address = nullptr;
  int64_t bytes = 0;
  bool is_upload = false;
};
struct Poison {  // Sets every bit, which makes floats NaN.
  char* address = nullptr;
  int64_t bytes = 0;
};
struct Copy {
  char* to = nullptr;
  char* from = nullptr;
  int64_t bytes = 0;
};
struct Launch {
  int code = 0;
  ir::Arguments arguments;
};
struct Compare {  // Gives a `Difference`.
  char* found = nullptr;
  char* wanted = nullptr;
  int64_t count = 0;
  ir::DType dtype = ir::DType::F32;
  Tolerance tolerance;
};

/// One run of a plan.
struct Recording {
  std::vector<Copy> restores;  // Of what it updates in place. They are not timed.
  std::vector<Launch> launches;
};
struct Time {  // Gives, for each recording, the microseconds of each round.
  std::vector<Recording> recordings;
  int rounds = 0;
};

using Request =
    std::variant<Compile, Start, Load, Allocate, Transfer, Poison, Copy, Launch, Compare, Time>;

void fields(auto& visit, Compile& it) { visit(it.program, it.arch); }
void fields(auto& visit, Load& it) { visit(it.code, it.program, it.binary); }
void fields(auto& visit, Launch& it) { visit(it.code, it.arguments); }
void fields(auto& visit, Recording& it) { visit(it.restores, it.launches); }
void fields(auto& visit, Time& it) { visit(it.recordings, it.rounds); }

struct Reply {
  bool failed = false;
  std::string bytes;  // The encoded result, or the error's text.
};
void fields(auto& visit, Reply& it) { visit(it.failed, it.bytes); }

/// Both block. False, or nothing, means that the other side is gone.
bool send_message(int socket, std::string_view bytes);
std::optional<std::string> receive_message(int socket);

/// The whole life of a worker process.
[[noreturn]] void serve();

}  // namespace deuteron::tuner
