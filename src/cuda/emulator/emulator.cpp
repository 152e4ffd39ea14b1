#include "cuda/emulator/emulator.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "cuda/emulator/cluster.h"
#include "cuda/emulator/instructions.h"
#include "cuda/launch_values.h"
#include "runtime/system_compiler.h"
#include "support/math.h"

namespace deuteron::cuda {
namespace {

constexpr std::string_view kCalls =
#include "cuda/emulator/prelude_calls.h.inc"
    ;
constexpr std::string_view kHostPrelude =
#include "cuda/emulator/prelude_host.cuh.inc"
    ;
constexpr std::string_view kPortablePrelude =
#include "cuda/prelude_portable.cuh.inc"
    ;
constexpr std::string_view kExports = R"(
extern "C" void deuteron_run(void** addresses) { deuteron::call({}, addresses); }
extern "C" int deuteron_parameter_bytes(int i) { return deuteron::parameter_bytes({}, i); }
)";

constexpr int kMostThreads = 1024;
constexpr int kMostCluster = 16;
constexpr int kRegistersPerSm = 65536;

SharedLibrary build(const Program& program) {
  if (program.assembly) {
    throw Error(Code::Device, *program.assembly,
                "inline assembly needs a GPU, and cannot be emulated")
        .help("pass CUDA tensors, or spell the operation with PyTorch's operators");
  }
  const std::string source =
      fmt("{}{}{}#line 1 \"{}.cu\"\n{}{}", kCalls, kHostPrelude, kPortablePrelude, program.entry,
          program.source, fmt(kExports, program.entry, program.entry));
  // Optimising would take longer than it saves. Faults unwind through the kernel's frames, and the
  // C++ library is left out because linking it is a good part of so small a build.
  const SharedLibrary library = compile_and_load(
      source, {"-O0", "-w", "-fwrapv", "-ffp-contract=off", "-fno-exceptions", "-funwind-tables",
               "-Wl,-Bsymbolic", "-nodefaultlibs", "-lm", "-lc"});
  emulator::Calls& calls = *static_cast<emulator::Calls*>(library.find("deuteron_calls"));
  emulator::add_thread_instructions(calls);
  emulator::add_barrier_instructions(calls);
  emulator::add_tma_instructions(calls);
  emulator::add_wgmma_instructions(calls);
  emulator::add_mma_instructions(calls);
  return library;
}

/// Number `index` of `__cluster_dims__` or `__launch_bounds__`.
int declared(const SharedLibrary& library, const std::string& name, int index, int otherwise) {
  const auto* numbers = static_cast<const int*>(library.find("deuteron_" + name));
  return numbers == nullptr || numbers[index] == 0 ? otherwise : numbers[index];
}

void require(const Program& program, bool holds, std::string_view problem) {
  if (!holds)
    throw Error(Code::Launch,
                fmt("a GPU would not launch kernel '{}': {}", program.entry, problem));
}

void check_shape(const Program& program, const SharedLibrary& library) {
  const int most_threads =
      std::min(kMostThreads, declared(library, "launch_bounds", 0, kMostThreads));
  require(program,
          program.threads > 0 && program.threads <= most_threads &&
              program.threads % emulator::kLanes == 0,
          fmt("{} threads are not whole warps, at most {}", program.threads, most_threads));
  const int cluster = declared(library, "cluster_dims", 0, 1);
  require(program, program.cluster == cluster && cluster <= kMostCluster,
          fmt("its cluster has {} blocks, its source says {}, and the limit is {}", program.cluster,
              cluster, kMostCluster));
  require(program, program.smem_bytes >= 0 && program.smem_bytes <= Target().smem_bytes,
          fmt("it asks for {} bytes of shared memory", program.smem_bytes));
}

void check_parameters(const Program& program, size_t tensors, const SharedLibrary& library) {
  std::vector<int> passed(tensors, sizeof(void*));
  for (const ir::DType dtype : program.scalar_dtypes) passed.push_back(ir::size_bytes(dtype));
  passed.insert(passed.end(), program.tensor_maps.size(), sizeof(TensorMapBytes));
  std::vector<int> taken;
  const auto parameter_bytes = library.function<int(int)>("deuteron_parameter_bytes");
  for (int i = 0; parameter_bytes(i) != 0; ++i) taken.push_back(parameter_bytes(i));
  require(program, passed == taken,
          fmt("its parameters have ({}) bytes, and it is passed ({})", join(taken), join(passed)));
}

/// The most that the launch bounds allow, which is what a kernel that resizes its warps starts
/// with.
int initial_registers(const Program& program, const SharedLibrary& library) {
  const int64_t threads = round_up(declared(library, "launch_bounds", 0, program.threads), 128) *
                          declared(library, "launch_bounds", 1, 1);
  return static_cast<int>(std::min<int64_t>(kRegistersPerSm / threads / 8 * 8, 256));
}

std::vector<HostInt> host_ints(const ir::Kernel& kernel, const std::vector<ir::Value*>& values) {
  std::vector<HostInt> ints;
  for (const ir::Value* value : values) ints.push_back(host_int(kernel, value));
  return ints;
}

}  // namespace

std::vector<TensorShape> tensor_shapes(const ir::Kernel& kernel) {
  std::vector<TensorShape> shapes;
  for (const ir::Tensor* tensor : kernel.tensors) {
    shapes.push_back({tensor->name, tensor->dtype, host_ints(kernel, tensor->sizes),
                      host_ints(kernel, tensor->strides), tensor->is_address_space});
  }
  return shapes;
}

EmulatedKernel::EmulatedKernel(Program program, std::vector<TensorShape> tensors)
    : program_(std::move(program)), tensors_(std::move(tensors)) {
  const SharedLibrary library = build(program_);
  check_shape(program_, library);
  check_parameters(program_, tensors_.size(), library);
  entry_ = library.function<void(void**)>("deuteron_run");
  registers_ = initial_registers(program_, library);
}

void EmulatedKernel::launch(const ir::Arguments& arguments) const {
  const int blocks = static_cast<int>(checked_block_count(program_, arguments));
  if (blocks == 0) return;
  Parameters parameters;
  parameters.assign(program_, arguments);
  for (size_t i = 0; i < program_.tensor_maps.size(); ++i) {
    const TensorMapValues values = tensor_map_values(program_, program_.tensor_maps[i], arguments);
    static_assert(sizeof values <= sizeof(TensorMapBytes));
    std::memcpy(parameters.tensor_map(i).words, &values, sizeof values);
  }
  const emulator::GlobalMemory memory(tensors_, arguments);
  const emulator::Stacks stacks(static_cast<size_t>(program_.cluster) * program_.threads);
  const emulator::Grid grid{program_, memory,    stacks, entry_, parameters.addresses(),
                            blocks,   registers_};
  // Backwards, so that a block that writes past its tile spoils its neighbour's finished work. But
  // a block that spins may count on the earlier ones having started, as they have on a GPU.
  const int clusters = blocks / program_.cluster;
  for (int i = 0; i < clusters; ++i)
    emulator::Cluster(grid, program_.may_spin ? i : clusters - 1 - i).run();
}

}  // namespace deuteron::cuda
