// A worker process, as the tuner sees it.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "runtime/files.h"
#include "tuner/protocol.h"

namespace deuteron::tuner {

/// What it takes to start the workers of one search.
struct Nursery {
  Nursery(std::vector<std::string> command, const Backend& backend);

  std::vector<std::string> command;
  std::vector<std::string> environment;
  ScratchFolder temporary;  // Theirs, since a worker that is killed cannot tidy up.
};

/// It is killed, with any compiler that it runs, when this object dies. All failures are `Error`s,
/// after which it takes no more requests.
class Worker {
 public:
  explicit Worker(const Nursery& nursery);
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  /// One request is under way at a time.
  void send(const Request& request);
  /// It blocks, unless `wait_for_any` has given this worker.
  std::string receive();

  /// The memory that a `Transfer` goes through.
  char* window() const { return window_; }

  /// One that has answered or died, or null after a short while.
  static Worker* wait_for_any(const std::vector<Worker*>& workers);

 private:
  void start(const Nursery& nursery);
  /// Gives the status of `waitpid`.
  int stop();
  [[noreturn]] void report_death();

  pid_t process_ = 0;
  int socket_ = -1;
  char* window_ = nullptr;
};

}  // namespace deuteron::tuner
