// A worker process: it answers requests until the tuner hangs up or kills it.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <map>

#include "cpu/loaded_kernel.h"
#include "runtime/cuda_memory.h"
#include "runtime/nvrtc.h"
#include "tuner/trial_device.h"

namespace deuteron::tuner {
namespace {

/// Each call gives the encoded result.
class Server {
 public:
  std::string operator()(const Compile& request) const {
    if (const auto* program = std::get_if<cpu::Program>(&request.program))
      return cpu::build_library(*program);
    return compile_cuda(std::get<cuda::Program>(request.program).device_source(), request.arch)
        .cubin;
  }

  std::string operator()(const Start& request) {
    window_ = mmap(nullptr, kWindowBytes, PROT_READ | PROT_WRITE, MAP_SHARED, kWindowFile, 0);
    if (window_ == MAP_FAILED) throw Error(Code::Toolchain, "cannot share memory with the tuner");
    device_ = TrialDevice::open(request.gpu);
    if (request.gpu >= 0) place_ = {Device::Kind::Cuda, request.gpu};
    return "";
  }

  std::string operator()(const Load& request) {
    kernels_[request.code] = device_->load(request);
    return "";
  }

  std::string operator()(const Allocate& request) {
    return wire::encode(device_->allocate(request.bytes));
  }

  std::string operator()(const Transfer& request) {
    if (request.is_upload) {
      copy_to(place_, request.address, window_, request.bytes, nullptr);
    } else {
      copy_from(place_, window_, request.address, request.bytes, nullptr);
    }
    return "";
  }

  std::string operator()(const Poison& request) {
    device_->poison(request);
    return "";
  }

  std::string operator()(const Copy& request) {
    device_->copy(request);
    return "";
  }

  std::string operator()(const Launch& request) {
    launch(request);
    device_->finish();
    return "";
  }

  std::string operator()(const Compare& request) { return wire::encode(device_->compare(request)); }

  /// Each round starts one recording later, so that a drifting clock rate favours none.
  std::string operator()(const Time& request) {
    const size_t count = request.recordings.size();
    const auto turn = [&](size_t i) { return (i + i / count) % count; };
    for (size_t i = 0; i < count * request.rounds; ++i) {
      const Recording& recording = request.recordings[turn(i)];
      for (const Copy& restore : recording.restores) device_->copy(restore);
      const auto work = [&] {
        for (const Launch& step : recording.launches) launch(step);
      };
      device_->measure(work, recording.restores.empty());
    }
    const std::vector<double> all = device_->take_measurements();
    std::vector<std::vector<double>> samples(count);
    for (size_t i = 0; i < all.size(); ++i) samples[turn(i)].push_back(all[i]);
    return wire::encode(samples);
  }

 private:
  void launch(const Launch& request) { kernels_.at(request.code)(request.arguments); }

  Device place_;
  void* window_ = nullptr;
  std::unique_ptr<TrialDevice> device_;
  std::map<int, TrialDevice::Kernel> kernels_;
};

}  // namespace

void serve() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  fcntl(kSocketFile, F_SETFD, FD_CLOEXEC);  // Or a compiler would keep it open after a crash.
  Server server;
  while (const std::optional<std::string> message = receive_message(kSocketFile)) {
    Reply reply;
    try {
      reply.bytes = std::visit(server, wire::decode<Request>(*message));
    } catch (const std::exception& error) {
      reply = {true, error.what()};
    }
    send_message(kSocketFile, wire::encode(reply));
  }
  _exit(0);
}

}  // namespace deuteron::tuner
