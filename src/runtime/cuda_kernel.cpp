#include "runtime/cuda_kernel.h"

#include <mutex>
#include <utility>

#include "cuda/launch_values.h"
#include "runtime/cuda_device.h"
#include "runtime/driver.h"
#include "runtime/nvrtc.h"

namespace deuteron {
namespace {

constexpr int kMostPortableCluster = 8;
constexpr int kCapturesEarlyStarts = 12030;  // The first driver that can put them in a graph.

/// Lets this thread load code, for a scope, without spoiling a graph capture that is under way.
class RelaxedCapture {
 public:
  explicit RelaxedCapture(const Driver& driver) : driver_(driver) {
    driver_.thread_exchange_stream_capture_mode(&mode_);
  }
  ~RelaxedCapture() { driver_.thread_exchange_stream_capture_mode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  const Driver& driver_;
  int mode_ = Driver::kCaptureRelaxed;
};

}  // namespace

// A copy only needs the width, so integers all pass as unsigned.
int tensor_map_dtype(ir::DType dtype) {
  switch (dtype) {
    case ir::DType::F16:
      return 6;
    case ir::DType::F32:
      return 7;
    case ir::DType::F64:
      return 8;
    case ir::DType::BF16:
      return 9;
    case ir::DType::I16:
    case ir::DType::U16:
      return 1;
    case ir::DType::I32:
    case ir::DType::U32:
      return 2;
    case ir::DType::I64:
    case ir::DType::U64:
      return 4;
    default:
      return 0;
  }
}

/// The module is never unloaded, nor the context released: a captured graph may replay the kernel
/// after its owner has gone, and at exit the driver may have shut down first.
class CudaKernel::Loaded {
 public:
  Loaded(cuda::Program program, int device, const std::string& cubin)
      : driver_(Driver::get()),
        program_(std::move(program)),
        starts_early_(program_.starts_early && cuda_driver_version() >= kCapturesEarlyStarts),
        encoded_(program_.tensor_maps.size()) {
    const RelaxedCapture relaxed(driver_);
    context_ = driver_.context_of(device);
    const CurrentContext current(driver_, context_);
    load(cubin);
  }

  void launch(const ir::Arguments& arguments, void* stream) {
    const uint32_t blocks = cuda::checked_block_count(program_, arguments);
    if (blocks == 0) return;
    const CurrentContext current(driver_, context_);
    thread_local cuda::Parameters parameters;  // The driver copies them before it returns.
    parameters.assign(program_, arguments);
    for (size_t i = 0; i < encoded_.size(); ++i)
      parameters.tensor_map(i) = tensor_map(i, arguments);
    Driver::LaunchAttribute early{Driver::kProgrammaticStreamSerialization, 1};
    const Driver::LaunchConfig config{.grid = {blocks, 1, 1},
                                      .block = {static_cast<unsigned>(program_.threads), 1, 1},
                                      .smem_bytes = static_cast<unsigned>(program_.smem_bytes),
                                      .stream = stream,
                                      .attributes = &early,
                                      .attribute_count = starts_early_ ? 1u : 0u};
    const int status =
        driver_.launch_kernel_ex(&config, function_, parameters.addresses(), nullptr);
    if (status == 0) return;
    throw Error(Code::Launch,
                fmt("cannot launch kernel '{}' with {} blocks of {} threads: {}", program_.entry,
                    blocks, program_.threads, driver_.describe(status)))
        .help("the fault may be an earlier kernel's: run with CUDA_LAUNCH_BLOCKING=1 to see");
  }

 private:
  struct Encoded {
    cuda::TensorMapBytes bytes{};
    cuda::TensorMapValues values;
  };

  void load(const std::string& cubin) {
    const std::string action = fmt("load kernel '{}'", program_.entry);
    void* module = nullptr;
    driver_.check(
        driver_.module_load_data(&module, cubin.data()), action,
        "NVRTC's major version must not be newer than the driver's: see `deuteron doctor`");
    driver_.check(driver_.module_get_function(&function_, module, program_.entry.c_str()), action);
    driver_.check(driver_.func_set_attribute(function_, Driver::kMaxDynamicSharedBytes,
                                             static_cast<int>(program_.smem_bytes)),
                  fmt("{} with {} bytes of shared memory", action, program_.smem_bytes));
    if (program_.cluster > kMostPortableCluster) {
      driver_.check(
          driver_.func_set_attribute(function_, Driver::kNonPortableClusterSizeAllowed, 1),
          fmt("{} with clusters of {}", action, program_.cluster));
    }
  }

  cuda::TensorMapBytes tensor_map(size_t index, const ir::Arguments& arguments) {
    const cuda::TensorMapSpec& spec = program_.tensor_maps[index];
    const cuda::TensorMapValues values = cuda::tensor_map_values(program_, spec, arguments);
    const std::lock_guard lock(encoded_mutex_);
    Encoded& last = encoded_[index];
    if (last.values != values) last = {encode(values, spec.dtype), values};
    return last.bytes;
  }

  cuda::TensorMapBytes encode(const cuda::TensorMapValues& map, ir::DType dtype) const {
    static constexpr uint32_t kSteps[cuda::TensorMapValues::kMaxRank] = {1, 1, 1, 1, 1};
    cuda::TensorMapBytes bytes{};
    if (map.is_empty()) return bytes;
    driver_.check(driver_.tensor_map_encode_tiled(
                      &bytes, tensor_map_dtype(dtype), map.rank, map.address, map.sizes.data(),
                      &map.stride_bytes[1], map.box.data(), kSteps, Driver::kInterleaveNone,
                      Driver::kSwizzle128Bytes, Driver::kPromote128Bytes, Driver::kFillZeros),
                  "encode a tensor map");
    return bytes;
  }

  const Driver& driver_;
  const cuda::Program program_;
  const bool starts_early_;
  void* context_ = nullptr;
  void* function_ = nullptr;
  std::mutex encoded_mutex_;
  std::vector<Encoded> encoded_;  // The latest encoding of each tensor map.
};

CudaKernel::CudaKernel(const cuda::Program& program, int device)
    : CudaKernel(program, device,
                 compile_cuda(program.device_source(), cuda_device(device).target.arch()).cubin) {}

CudaKernel::CudaKernel(const cuda::Program& program, int device, const std::string& cubin)
    : loaded_(std::make_unique<Loaded>(program, device, cubin)) {}

CudaKernel::~CudaKernel() = default;

void CudaKernel::launch(const ir::Arguments& arguments, void* stream) const {
  loaded_->launch(arguments, stream);
}

}  // namespace deuteron
