#include "tuner/trial_device.h"

#include <sys/mman.h>

#include <cstring>
#include <utility>

#include "cpu/loaded_kernel.h"
#include "runtime/cuda_kernel.h"
#include "runtime/cuda_memory.h"
#include "runtime/driver.h"
#include "runtime/stopwatch.h"
#include "support/math.h"

namespace deuteron::tuner {
namespace {

using ir::DType;

constexpr int kComparingBlocks = 256;
constexpr int kComparingThreads = 256;
constexpr int64_t kComparers = int64_t{kComparingBlocks} * kComparingThreads;

NumberFormat format_of(DType dtype) {
  const int fraction_bits = dtype == DType::F64    ? 52
                            : dtype == DType::F32  ? 23
                            : dtype == DType::F16  ? 10
                            : dtype == DType::BF16 ? 7
                            : dtype == DType::E4M3 ? 3
                            : dtype == DType::E5M2 ? 2
                                                   : 0;
  return {ir::size_bytes(dtype), fraction_bits};
}

class Cpu : public TrialDevice {
 public:
  Kernel load(const Load& request) override {
    return [kernel = cpu::LoadedKernel(std::get<cpu::Program>(request.program), request.binary)](
               const ir::Arguments& arguments) { kernel.launch(arguments); };
  }

  /// A page on each side faults, so that a kernel which strays is seldom taken for right.
  char* allocate(int64_t bytes) override {
    constexpr int64_t kGuardBytes = 1 << 16;
    const int64_t inner = round_up(bytes + 1, kGuardBytes);
    void* all =
        mmap(nullptr, inner + 2 * kGuardBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char* data = static_cast<char*>(all) + kGuardBytes;
    if (all == MAP_FAILED || mprotect(data, inner, PROT_READ | PROT_WRITE) != 0)
      throw Error(Code::Launch, fmt("cannot allocate {} bytes", bytes));
    return data;
  }

  void poison(const Poison& request) override { std::memset(request.address, -1, request.bytes); }
  void copy(const Copy& request) override { std::memcpy(request.to, request.from, request.bytes); }

  Difference compare(const Compare& it) override {
    if (std::memcmp(it.found, it.wanted, it.count * ir::size_bytes(it.dtype)) == 0) return {};
    return tuner::compare(it.found, it.wanted, 0, it.count, 1, format_of(it.dtype),
                          it.tolerance.absolute, it.tolerance.relative);
  }

  void measure(const std::function<void()>& work, bool is_repeatable) override {
    constexpr double kLeastSeconds = 100e-6;  // Less is mostly the clock.
    const Stopwatch watch;
    int runs = 0;
    do {
      work();
      ++runs;
    } while (is_repeatable && watch.seconds() < kLeastSeconds);
    measurements_.push_back(watch.seconds() * 1e6 / runs);
  }

  std::vector<double> take_measurements() override { return std::exchange(measurements_, {}); }

 private:
  std::vector<double> measurements_;
};

/// All its work is on the default stream.
class Gpu : public TrialDevice {
 public:
  explicit Gpu(int gpu)
      : gpu_(gpu),
        current_(driver_, driver_.context_of(gpu)),
        comparing_(comparing_program(), gpu),
        sums_(memory(kComparers * sizeof(Difference))),
        flushed_(memory(kFlushedBytes)) {}

  Kernel load(const Load& request) override {
    return [kernel = std::make_shared<CudaKernel>(std::get<cuda::Program>(request.program), gpu_,
                                                  request.binary)](const ir::Arguments& arguments) {
      kernel->launch(arguments, kStream);
    };
  }

  char* allocate(int64_t bytes) override { return memory(bytes); }
  void poison(const Poison& request) override { fill(request.address, request.bytes, 0xFF); }

  void copy(const Copy& request) override {
    driver_.call("cuMemcpyDtoDAsync_v2", "copy", request.to, request.from,
                 static_cast<size_t>(request.bytes), kStream);
  }

  Difference compare(const Compare& it) override {
    const NumberFormat format = format_of(it.dtype);
    comparing_.launch({{it.found, it.wanted, sums_},
                       {it.count, int64_t{format.bytes}, int64_t{format.fraction_bits},
                        it.tolerance.absolute, it.tolerance.relative}},
                      kStream);
    parts_.resize(kComparers);
    copy_from_gpu(parts_.data(), sums_, kComparers * sizeof(Difference), gpu_, kStream);
    Difference sum;
    for (const Difference& part : parts_) {
      sum.outliers += part.outliers;
      sum.squared_error += part.squared_error;
      sum.squared_size += part.squared_size;
    }
    return sum;
  }

  void finish() override { driver_.check(driver_.stream_synchronize(kStream), "run it"); }

  /// The flush of the L2 cache also lets the host get ahead, so that its own time does not count.
  void measure(const std::function<void()>& work, bool /*is_repeatable*/) override {
    fill(flushed_, kFlushedBytes, 0);
    mark();
    work();
    mark();
  }

  std::vector<double> take_measurements() override {
    finish();
    std::vector<double> measurements;
    for (size_t i = 0; i < marks_; i += 2) {
      float milliseconds = 0;
      driver_.call("cuEventElapsedTime", "time it", &milliseconds, events_[i], events_[i + 1]);
      measurements.push_back(1e3 * milliseconds);
    }
    marks_ = 0;
    return measurements;
  }

 private:
  static constexpr void* kStream = nullptr;
  static constexpr int64_t kFlushedBytes = 256 << 20;

  char* memory(int64_t bytes) const {
    char* address = nullptr;
    driver_.call("cuMemAlloc_v2", "allocate", &address, static_cast<size_t>(bytes + 1));
    return address;
  }

  void fill(char* address, int64_t bytes, unsigned char value) const {
    driver_.call("cuMemsetD8Async", "fill memory", address, value, static_cast<size_t>(bytes),
                 kStream);
  }

  void mark() {
    if (marks_ == events_.size())
      driver_.call("cuEventCreate", "make an event", &events_.emplace_back(), 0U);
    driver_.call("cuEventRecord", "time it", events_[marks_++], kStream);
  }

  const Driver& driver_ = Driver::get();
  const int gpu_;
  const CurrentContext current_;
  const CudaKernel comparing_;
  char* const sums_;
  char* const flushed_;
  std::vector<Difference> parts_;
  std::vector<void*> events_;
  size_t marks_ = 0;
};

}  // namespace

cuda::Program comparing_program() {
  constexpr std::string_view kCompare =
#include "tuner/prelude_compare.h.inc"
      ;
  constexpr std::string_view kEntry = R"(
extern "C" __global__ void compare_arrays(const char* found, const char* wanted,
    deuteron::tuner::Difference* sums, i64 count, i32 bytes, i32 fraction_bits, f64 absolute,
    f64 relative) {
  const i64 first = blockIdx.x * blockDim.x + threadIdx.x;
  sums[first] = deuteron::tuner::compare(found, wanted, first, count, gridDim.x * blockDim.x,
                                         {bytes, fraction_bits}, absolute, relative);
})";
  return {.entry = "compare_arrays",
          .source = fmt("{}{}", kCompare, kEntry),
          .scalar_dtypes = {DType::I64, DType::I32, DType::I32, DType::F64, DType::F64},
          .grid = {{{0}, {kComparingBlocks}}},
          .threads = kComparingThreads};
}

std::unique_ptr<TrialDevice> TrialDevice::open(int gpu) {
  if (gpu < 0) return std::make_unique<Cpu>();
  return std::make_unique<Gpu>(gpu);
}

}  // namespace deuteron::tuner
