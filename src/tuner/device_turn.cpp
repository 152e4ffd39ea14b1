#include "tuner/device_turn.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>

#include "runtime/cache.h"
#include "runtime/files.h"
#include "runtime/stopwatch.h"

namespace deuteron::tuner {

DeviceTurn::DeviceTurn(Device device) {
  if (!cache_may_hold(Shelf::Kernels)) return;
  char machine[256] = {};
  gethostname(machine, sizeof machine - 1);
  const std::string name =
      cache_key({machine, environment_variable("CUDA_VISIBLE_DEVICES"), to_text(device)});
  constexpr size_t kDigits = 2;  // Few, so that these files do not pile up.
  file_ = open(fmt("{}/turn-{}", cache_directory(), name.substr(0, kDigits)).c_str(),
               O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
}

DeviceTurn::~DeviceTurn() {
  if (file_ >= 0) close(file_);
}

void DeviceTurn::take(Subject& subject) const {
  constexpr double kMostSeconds = 60;
  constexpr int kPauseUs = 2000;
  const Stopwatch watch;
  while (flock(file_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK &&
         watch.seconds() < kMostSeconds) {
    subject.wait([] { usleep(kPauseUs); });
  }
}

}  // namespace deuteron::tuner
