// NVRTC, where there is one, and the launcher against a driver that only takes notes.
#include <dlfcn.h>

#include <regex>

#include "cuda/emulator/emulator.h"
#include "deuteron/deuteron.h"
#include "runtime/cuda_device.h"
#include "runtime/cuda_kernel.h"
#include "runtime/files.h"
#include "runtime/nvrtc.h"
#include "runtime/sandbox.h"
#include "runtime/system_compiler.h"
#include "tuner/trial_device.h"

namespace deuteron {
namespace {

using ir::DType;

// Where cuda.h is installed, it checks these signatures, and gives the names that we must look up.
constexpr std::string_view kFakeDriver = R"(
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#define NOTE(...) (used += snprintf(notes + used, sizeof notes - used, __VA_ARGS__), CUDA_SUCCESS)
static char notes[4096];
static int used, depth;
static CUcontext contexts[8];
extern "C" const char* take_notes() { return notes[used] = 0, used = 0, notes; }

CUresult cuInit(unsigned) { return getenv("FAKE_NO_GPU") ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return *version = 13000, CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult, const char** name) { return *name = "FAKE", CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** text) { return *text = "fake", CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { return *count = 2, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int i) {
  return *device = 10 + i, i < 2 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}
CUresult cuDeviceGetName(char* name, int, CUdevice) { return strcpy(name, "Fake"), CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9
         : which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? 0
         : which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT ? 114
         : which == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? 200000 : -1;
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return *context = CUcontext(long(device)), CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = contexts[depth], CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return contexts[++depth] = context, NOTE("push %ld; ", long(context)); }
CUresult cuCtxPopCurrent(CUcontext* context) { return *context = contexts[depth--], NOTE("pop; "); }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  static CUstreamCaptureMode held = CU_STREAM_CAPTURE_MODE_GLOBAL;
  const CUstreamCaptureMode before = held;
  return held = *mode, *mode = before, NOTE(held == CU_STREAM_CAPTURE_MODE_RELAXED ? "relax; " : "strict; ");
}
CUresult cuModuleLoadData(CUmodule*, const void* image) { return NOTE("load %.3s; ", (char*)image + 1); }
CUresult cuModuleGetFunction(CUfunction*, CUmodule, const char* name) { return NOTE("get %s; ", name); }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute which, int value) {
  return NOTE("%s %d; ", which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ? "shared"
                       : which == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED ? "wide" : "?", value);
}
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType dtype, cuuint32_t rank, void* address,
    const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t* steps,
    CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
    CUtensorMapFloatOOBfill fill) {
  if (long(map) % 64 || dtype != CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 || rank != 2 || steps[0] != 1 || steps[1] != 1 ||
      interleave != CU_TENSOR_MAP_INTERLEAVE_NONE || swizzle != CU_TENSOR_MAP_SWIZZLE_128B ||
      promotion < CU_TENSOR_MAP_L2_PROMOTION_L2_128B || fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  map->opaque[15] = long(address);
  return NOTE("encode %lux%lu by %lu in %ux%u; ", sizes[0], sizes[1], strides[0], box[0], box[1]);
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction, void** p, void** extra) {
  const auto [x, y, z, threads, ty, tz, shared, stream, attributes, count] = *config;
  if (count != 1 || attributes->id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION ||
      attributes->value.programmaticStreamSerializationAllowed != 1) return CUDA_ERROR_INVALID_VALUE;
  if (y * z * ty * tz != 1 || extra || long(stream) == 13) return CUDA_ERROR_INVALID_VALUE;
  return NOTE("launch %u %u %u on %ld (%ld %lld %g %ld); ", x, threads, shared, long(stream), *(long*)p[0],
              *(long long*)p[1], *(float*)p[2], long(((CUtensorMap*)p[3])->opaque[15]));
}
// A GPU's address is a host address with its top bit set, which the host cannot follow.
#define ON_HOST(address) ((void*)((address) ^ (1ull << 63)))
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream) {
  return memcpy(to, ON_HOST(from), bytes), NOTE("fetch %zu; ", bytes);
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream) {
  return memcpy(ON_HOST(to), from, bytes), NOTE("send %zu; ", bytes);
}
CUresult cuStreamSynchronize(CUstream stream) { return NOTE("wait %ld; ", long(stream)); }
)";

cuda::Program small_program() {
  return {
      .entry = "small",
      .source = R"(extern "C" __global__ void __cluster_dims__(16, 1, 1) __launch_bounds__(64, 1)
            small(u16* x, i64 rows, f32 y, const __grid_constant__ TensorMap map) {
              const u16 bits = pack_bf16(approx_exp2(y), 0);
              global_store<1>(x + thread_index(), &bits);
            })",
      .scalar_dtypes = {DType::I64, DType::F32},
      .tensor_maps = {{0, DType::BF16, {{72}, {0, 0}}, {{1}, {80}}, {64, 8}}},
      .starts_early = true,
      .grid = {{{0}, {0, 0}, 8}},
      .cluster = 16,
      .threads = 64,
      .smem_bytes = 100000};
}

using CudaTools = Sandbox;

TEST_F(CudaTools, SayWhatIsMissing) {
  set("DEUTERON_NVRTC", path("absent.so"));
  EXPECT_TRUE(fails_with(Code::Toolchain, "install a CUDA build of PyTorch",
                         [] { compile_cuda("", "sm_90a"); }));
  set("DEUTERON_CUDA_DRIVER", path("absent.so"));
  EXPECT_TRUE(fails_with(Code::Device, "install the driver", [] { cuda_device(0); }));
  set("DEUTERON_CUDA_DRIVER", "libm.so.6");
  EXPECT_TRUE(fails_with(Code::Device, "lacks cuInit", [] { cuda_device_count(); }));
}

TEST_F(CudaTools, EmulatorHasATwinOfEveryInstruction) {
  const std::string prelude = cuda::Program{}.device_source();
  const std::regex function(R"(\nDEVICE [^(]* (\w+)\()");
  cuda::Program program{.entry = "k",
                        .source = "extern \"C\" __global__ void k() {}\nnamespace twins {\n",
                        .threads = 32};
  int count = 0;
  for (std::sregex_iterator match(prelude.begin(), prelude.end(), function), end; match != end;
       ++match, ++count) {
    program.source += fmt("using ::{};\n", match->str(1));
  }
  program.source += "}\n";
  EXPECT_GT(count, 40);
  EXPECT_NO_THROW(cuda::EmulatedKernel(program, {}));
}

class WithNvrtc : public Sandbox {
 protected:
  void SetUp() override {
    if (fails_with(Code::Toolchain, "NVRTC", nvrtc_info)) GTEST_SKIP() << "needs NVRTC";
  }
};

TEST_F(WithNvrtc, CompilesThePreludeAndCachesTheResult) {
  const std::string source = small_program().device_source();
  const DeviceCode code = compile_cuda(source, "sm_90a");
  EXPECT_TRUE(code.cubin.starts_with("\177ELF"));
  EXPECT_NE(code.ptx.find("ex2.approx.ftz.f32"), std::string::npos);
  EXPECT_NE(code.log.find(" 0 bytes stack frame"), std::string::npos);

  const std::string entry = std::filesystem::directory_iterator(path("cache/kernels-1"))->path();
  std::filesystem::create_hard_link(entry, path("first"));  // A new entry would be a new file.
  const DeviceCode again = compile_cuda(source, "sm_90a");
  EXPECT_TRUE(again.cubin == code.cubin && again.ptx == code.ptx && again.log == code.log);
  EXPECT_TRUE(std::filesystem::equivalent(entry, path("first")));
}

TEST_F(WithNvrtc, AssemblesEveryWrittenInstruction) {
  const cuda::Program program{
      .source =
          R"(extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1) k(f32* p) {
    const u32 s = shared_base();
    f32 x[4];
    global_load<4>(x, p + warp_uniform(block_index() + block_count()));
    u32 w[4] = {pack_f16(x[0], x[1]), pack_bf16(x[2], x[3]), 2, 3};
    thread_index() < 128 ? shrink_registers<40>() : grow_registers<232>();
    barrier_init(s, 1), fence_barrier_init(), cluster_arrive(), cluster_wait();
    barrier_expect(s, 4), barrier_arrive(s), send_word(s + 8, w[0], s, 1);
    barrier_wait(s, 0), barrier_wait(s, 1), named_arrive(1, 256), named_sync(2, 256), sync_warp();
    store_matrices(s, w), shared_store<4>(s + 16, x), fence_async_proxy(), shared_load<4>(x, s + 32);
    tma_store_commit(), tma_store_wait<0>(), wgmma_fence(), wgmma_commit(), wgmma_wait<0>();
    pin(x[0]), pin(w[0]);
    x[0] = maximum(approx_exp2(x[0]), minimum(approx_log2(x[1]), approx_tanh(x[2])));
    x[1] = shuffle_xor(approx_reciprocal(x[3]), 1) + widen_f16(w[0]) + widen_bf16(w[1]) + f64_from_bits(w[0]);
    global_store<4>(p, x);
  })"};
  EXPECT_NE(compile_cuda(program.device_source(), "sm_90a").ptx.find("st.async"),
            std::string::npos);
}

TEST_F(WithNvrtc, CompilesTheTunersComparison) {
  const DeviceCode code = compile_cuda(tuner::comparing_program().device_source(), "sm_80");
  EXPECT_NE(code.ptx.find("compare_arrays"), std::string::npos);
}

TEST_F(WithNvrtc, ReportsTheCompilersMessages) {
  EXPECT_TRUE(fails_with(Code::Toolchain, "no_such_name",
                         [] { compile_cuda("no_such_name x;", "sm_80"); }));
  EXPECT_TRUE(
      fails_with(Code::Toolchain, "name an architecture", [] { compile_cuda("", "sm_1"); }));
}

class WithFakeDriver : public WithNvrtc {
 protected:
  void SetUp() override {
    const std::string headers = environment_variable("CUDA_HOME") + "/include";
    if (file_identity(headers + "/cuda.h").empty()) GTEST_SKIP() << "needs cuda.h under CUDA_HOME";
    publish_file(path("driver.cpp"), kFakeDriver);
    const std::string command =
        fmt("{} -shared -fPIC -I'{}' '{}' -o '{}'", system_compiler_info().command, headers,
            path("driver.cpp"), path("driver.so"));
    ASSERT_EQ(std::system(command.c_str()), 0);
    set("DEUTERON_CUDA_DRIVER", path("driver.so"));
    WithNvrtc::SetUp();
  }

  std::string notes() const {
    return SharedLibrary(dlopen(path("driver.so").c_str(), RTLD_NOW))
        .function<const char*()>("take_notes")();
  }
};

TEST_F(WithFakeDriver, DescribesDevices) {
  set("FAKE_NO_GPU", "1");
  EXPECT_TRUE(fails_with(Code::Device, "nvidia-smi", [] { cuda_device(0); }));
  set("FAKE_NO_GPU", std::nullopt);
  EXPECT_EQ(cuda_device_count(), 2);
  EXPECT_EQ(cuda_driver_version(), 13000);
  const CudaDevice device = cuda_device(1);
  EXPECT_EQ(fmt("{} {} {} {}", device.name, device.target.arch(), device.target.sm_count,
                device.target.smem_bytes),
            "Fake sm_90a 114 200000");
  EXPECT_TRUE(fails_with(Code::Device, "cannot find GPU 2", [] { cuda_device(2); }));
}

TEST_F(WithFakeDriver, LoadsAndLaunches) {
  const CudaKernel kernel(small_program(), 1);
  EXPECT_EQ(notes(), "relax; push 11; load ELF; get small; shared 100000; wide 1; pop; strict; ");
  const auto launch = [&](intptr_t address, int64_t rows, intptr_t stream = 5) {
    kernel.launch({{reinterpret_cast<void*>(address)}, {rows, 0.5}},
                  reinterpret_cast<void*>(stream));
    return notes();
  };
  EXPECT_EQ(
      launch(1600, 9),
      "push 11; encode 72x9 by 160 in 64x8; launch 32 64 100000 on 5 (1600 9 0.5 1600); pop; ");
  EXPECT_EQ(launch(1600, 9), "push 11; launch 32 64 100000 on 5 (1600 9 0.5 1600); pop; ");
  EXPECT_EQ(
      launch(3200, 9),
      "push 11; encode 72x9 by 160 in 64x8; launch 32 64 100000 on 5 (3200 9 0.5 3200); pop; ");
  EXPECT_EQ(
      launch(3200, 8),
      "push 11; encode 72x8 by 160 in 64x8; launch 16 64 100000 on 5 (3200 8 0.5 3200); pop; ");
  EXPECT_EQ(launch(3200, 0), "");
  EXPECT_TRUE(fails_with(Code::Launch, "a grid holds", [&] { launch(3200, int64_t{1} << 30); }));
  EXPECT_TRUE(
      fails_with(Code::Launch, "cannot launch kernel 'small'", [&] { launch(3200, 8, 13); }));
  EXPECT_EQ(notes(), "push 11; pop; ");
}

TEST_F(WithFakeDriver, InterpretsCopiesThatOverlapAsTheTensorsDo) {
  const Kernel kernel(R"(
def relay(first, second, out, other):
    for t in dl.tile(1):
        first[:] = first[:] + other[:]
        out[:] = second[:]
)");
  std::vector<float> memory{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
  const auto on_gpu = [&](int offset, int64_t stride) {
    const auto address = reinterpret_cast<uintptr_t>(&memory[offset]) | uintptr_t{1} << 63;
    return Tensor{.data = reinterpret_cast<void*>(address),
                  .device_type = 2,
                  .device_id = 1,
                  .sizes = {2},
                  .strides = {stride}};
  };
  set("DEUTERON_INTERPRET", "1");
  kernel({on_gpu(0, 2), on_gpu(2, 1), on_gpu(6, 1), on_gpu(10, 1)},
         {.stream = reinterpret_cast<void*>(5)});
  EXPECT_EQ(memory, (std::vector<float>{10, 1, 13, 3, 4, 5, 13, 3, 8, 9, 10, 11}));
  const auto copy = [](const char* what) { return fmt("push 11; {}; wait 5; pop; ", what); };
  EXPECT_EQ(notes(), copy("fetch 16") + copy("fetch 8") + copy("fetch 8") + copy("send 16") +
                         copy("send 8"));
}

}  // namespace
}  // namespace deuteron
