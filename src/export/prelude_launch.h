// What the host code of an exported kernel builds on, part 2 of 2: launches.

#include <dlfcn.h>

#include <map>
#include <mutex>

namespace deuteron::inside {
namespace {

using Addresses = std::initializer_list<void*>;
using CpuEntry = int64_t(void* const* tensors, const int64_t* scalars);

void launch_on_cpu(CpuEntry* entry, Addresses tensors, const int64_t* scalars) {
  if (entry(tensors.begin(), scalars) != 0) throw std::bad_alloc();
}

void* driver_function(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
  if (library == nullptr) throw std::runtime_error("cannot load the NVIDIA driver, libcuda.so.1");
  void* function = dlsym(library, name);
  if (function == nullptr) throw std::runtime_error(std::string("the NVIDIA driver lacks ") + name);
  return function;
}

/// The types of the arguments must be exact.
template <typename... Args>
void call_driver(void* function, const char* name, Args... args) {
  const int status = reinterpret_cast<int (*)(Args...)>(function)(args...);
  if (status == 0) return;
  const char* text = "an unknown error";
  reinterpret_cast<int (*)(int, const char**)>(driver_function("cuGetErrorString"))(status, &text);
  throw std::runtime_error(std::string(name) + " failed: " + (text != nullptr ? text : ""));
}

#define DL_DRIVER(name, ...)                              \
  do {                                                    \
    static void* const function = driver_function(#name); \
    call_driver(function, #name, __VA_ARGS__);            \
  } while (false)

/// Makes a GPU the thread's current one for a scope.
class OnGpu {
 public:
  explicit OnGpu(int gpu) { DL_DRIVER(cuCtxPushCurrent_v2, context_of(gpu)); }
  ~OnGpu() {
    static void* const pop = driver_function("cuCtxPopCurrent_v2");
    void* context = nullptr;
    reinterpret_cast<int (*)(void**)>(pop)(&context);
  }

 private:
  static void* context_of(int gpu) {
    static std::mutex mutex;
    static std::map<int, void*> contexts;
    const std::lock_guard lock(mutex);
    void*& context = contexts[gpu];
    if (context != nullptr) return context;
    int device = 0;
    DL_DRIVER(cuInit, 0U);
    DL_DRIVER(cuDeviceGet, &device, gpu);
    DL_DRIVER(cuDevicePrimaryCtxRetain, &context, device);
    return context;
  }
};

template <typename T>
T read_element(const Frame& frame, const Tensor& tensor) {
  T element{};
  if (frame.device_type == kCpu) return std::memcpy(&element, tensor.data, sizeof element), element;
  const OnGpu current(frame.device_id);
  DL_DRIVER(cuMemcpyDtoHAsync_v2, static_cast<void*>(&element), tensor.data, sizeof element,
            frame.options.stream);
  DL_DRIVER(cuStreamSynchronize, frame.options.stream);
  return element;
}

int64_t f32_word(double value) { return __builtin_bit_cast(uint32_t, static_cast<float>(value)); }

int64_t trips(int64_t begin, int64_t end, int64_t stride) {
  return end > begin ? (end - begin - 1) / stride + 1 : 0;
}

struct TensorMap {
  int tensor;
  int dtype;
  int64_t element_bytes;
  uint32_t rank;
  int64_t sizes[5];
  int64_t strides[5];
  uint32_t box[5];
};

struct GpuKernel {
  const char* cubin;
  const char* entry;
  unsigned threads;
  unsigned smem_bytes;
  int cluster;
  bool starts_early;

  /// Each scalar is the start of its word.
  void launch(const Frame& frame, int64_t blocks, Addresses tensors, const int64_t* scalars,
              size_t scalar_count, std::initializer_list<TensorMap> maps) {
    if (blocks == 0) return;
    if (blocks > INT32_MAX) throw std::invalid_argument("a launch needs too many blocks");
    const OnGpu current(frame.device_id);
    std::vector<void*> parameters;
    for (void* const& tensor : tensors) parameters.push_back(const_cast<void**>(&tensor));
    for (size_t i = 0; i < scalar_count; ++i)
      parameters.push_back(const_cast<int64_t*>(scalars + i));
    std::vector<Encoded> encoded;
    for (const TensorMap& map : maps) encoded.push_back(encode(map, tensors.begin()[map.tensor]));
    for (Encoded& map : encoded) parameters.push_back(&map);

    struct {
      int id = 6;  // Programmatic stream serialization.
      alignas(8) int value = 1;
      char rest[60] = {};
    } early;
    const struct {
      unsigned grid[3], block[3], smem_bytes;
      void *stream, *attributes;
      unsigned attribute_count;
    } config{{static_cast<unsigned>(blocks), 1, 1},
             {threads, 1, 1},
             smem_bytes,
             frame.options.stream,
             &early,
             starts_early && captures_early_starts() ? 1U : 0U};
    DL_DRIVER(cuLaunchKernelEx, &config, function_on(frame.device_id), parameters.data(),
              static_cast<void**>(nullptr));
  }

  struct alignas(128) Encoded {
    uint64_t words[16];
  };

  static bool captures_early_starts() {
    static const int version = [] {
      int found = 0;
      DL_DRIVER(cuDriverGetVersion, &found);
      return found;
    }();
    return version >= 12030;
  }

  /// Under the 128-byte swizzle, with zeros out of bounds.
  static Encoded encode(const TensorMap& map, void* address) {
    constexpr uint32_t kSteps[5] = {1, 1, 1, 1, 1};
    Encoded encoded{};
    if (std::count(map.sizes, map.sizes + map.rank, 0) > 0) return encoded;
    int64_t stride_bytes[5] = {};
    for (uint32_t i = 1; i < map.rank; ++i)
      stride_bytes[i - 1] = map.sizes[i] == 1 ? kVectorBytes : map.strides[i] * map.element_bytes;
    DL_DRIVER(cuTensorMapEncodeTiled, &encoded, map.dtype, map.rank, address, +map.sizes,
              +stride_bytes, +map.box, +kSteps, 0, 3, 2, 0);
    return encoded;
  }

  /// Code stays loaded, since a captured graph may replay it at any time.
  void* function_on(int gpu) {
    constexpr int kSharedBytes = 8;
    constexpr int kWideClusters = 14;
    const std::lock_guard lock(mutex);
    if (void* loaded = functions[gpu]) return loaded;
    struct Relaxed {  // Loading then spoils no graph capture that is under way.
      Relaxed() { exchange(); }
      ~Relaxed() { exchange(); }
      void exchange() { DL_DRIVER(cuThreadExchangeStreamCaptureMode, &mode); }
      int mode = 2;
    } relaxed;
    void* module = nullptr;
    void* loaded = nullptr;
    DL_DRIVER(cuModuleLoadData, &module, cubin);
    DL_DRIVER(cuModuleGetFunction, &loaded, module, entry);
    DL_DRIVER(cuFuncSetAttribute, loaded, kSharedBytes, static_cast<int>(smem_bytes));
    if (cluster > 8) DL_DRIVER(cuFuncSetAttribute, loaded, kWideClusters, 1);
    return functions[gpu] = loaded;
  }

  std::mutex mutex;
  std::map<int, void*> functions;
};

}  // namespace
}  // namespace deuteron::inside
