#include "tuner/worker.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <utility>

#include "runtime/cache.h"
#include "runtime/nvrtc.h"

namespace deuteron::tuner {
namespace {

/// What the caller's launches would use, if it has loaded OpenMP; else 0.
int openmp_threads() {
  void* library = dlopen("libgomp.so.1", RTLD_LAZY | RTLD_NOLOAD);
  void* function = dlsym(library != nullptr ? library : RTLD_DEFAULT, "omp_get_max_threads");
  return function != nullptr ? reinterpret_cast<int (*)()>(function)() : 0;
}

std::vector<char*> pointers_to(const std::vector<std::string>& words) {
  std::vector<char*> pointers;
  for (const std::string& word : words) pointers.push_back(const_cast<char*>(word.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

/// Closes it at the end of a scope. Its number is above those that a worker gets.
struct OpenFile {
  explicit OpenFile(int file) : number(fcntl(file, F_DUPFD_CLOEXEC, kWindowFile + 1)) {
    if (file >= 0) close(file);
  }
  ~OpenFile() {
    if (number >= 0) close(number);
  }
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;

  int number;
};

[[noreturn]] void refuse_start(int reason) {
  throw Error(Code::Toolchain, fmt("cannot start a worker process: {}", std::strerror(reason)));
}

}  // namespace

Nursery::Nursery(std::vector<std::string> command, const Backend& backend)
    : command(std::move(command)), temporary(cache_directory()) {
  for (char** entry = environ; *entry != nullptr; ++entry) environment.emplace_back(*entry);
  const auto set = [&](std::string_view name, std::string_view value) {
    std::erase_if(environment, [&](const auto& it) { return it.starts_with(fmt("{}=", name)); });
    environment.push_back(fmt("{}={}", name, value));
  };
  set("TMPDIR", temporary.path(""));
  if (backend.emits_cuda()) set("DEUTERON_NVRTC", nvrtc_info().path);
  if (const int threads = openmp_threads()) set("OMP_NUM_THREADS", to_text(threads));
}

Worker::Worker(const Nursery& nursery) {
  try {
    start(nursery);
  } catch (...) {
    stop();
    throw;
  }
}

Worker::~Worker() { stop(); }

void Worker::start(const Nursery& nursery) {
  int ends[2] = {-1, -1};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) refuse_start(errno);
  socket_ = ends[0];
  const OpenFile theirs(ends[1]);
  const OpenFile window(memfd_create("deuteron-window", MFD_CLOEXEC));
  if (ftruncate(window.number, kWindowBytes) != 0) refuse_start(errno);
  void* mapped = mmap(nullptr, kWindowBytes, PROT_READ | PROT_WRITE, MAP_SHARED, window.number, 0);
  if (mapped == MAP_FAILED) refuse_start(errno);
  window_ = static_cast<char*>(mapped);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, theirs.number, kSocketFile);
  posix_spawn_file_actions_adddup2(&actions, window.number, kWindowFile);
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO})
    posix_spawn_file_actions_addopen(&actions, stream, "/dev/null", O_RDWR, 0);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  pid_t process = 0;
  const int failure =
      posix_spawn(&process, nursery.command.at(0).c_str(), &actions, &attributes,
                  pointers_to(nursery.command).data(), pointers_to(nursery.environment).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) refuse_start(failure);
  process_ = process;
}

int Worker::stop() {
  int status = 0;
  if (const pid_t process = std::exchange(process_, 0); process > 0) {
    kill(-process, SIGKILL);
    while (waitpid(process, &status, 0) < 0 && errno == EINTR) {
    }
  }
  if (socket_ >= 0) close(std::exchange(socket_, -1));
  if (window_ != nullptr) munmap(std::exchange(window_, nullptr), kWindowBytes);
  return status;
}

void Worker::report_death() {
  const int status = stop();
  throw Error(Code::Launch, WIFSIGNALED(status)
                                ? fmt("its process ended: {}", strsignal(WTERMSIG(status)))
                                : fmt("its process ended with status {}", WEXITSTATUS(status)));
}

void Worker::send(const Request& request) {
  if (!send_message(socket_, wire::encode(request))) report_death();
}

std::string Worker::receive() {
  const std::optional<std::string> message = receive_message(socket_);
  if (!message) report_death();
  auto reply = wire::decode<Reply>(*message);
  if (!reply.failed) return std::move(reply.bytes);
  stop();
  const size_t start = reply.bytes.find("]: ");  // The text has a code of its own.
  throw Error(Code::Launch, reply.bytes.substr(start == std::string::npos ? 0 : start + 3));
}

Worker* Worker::wait_for_any(const std::vector<Worker*>& workers) {
  constexpr int kWhileMs = 50;
  std::vector<pollfd> sockets;
  for (const Worker* worker : workers) sockets.push_back({worker->socket_, POLLIN, 0});
  if (poll(sockets.data(), sockets.size(), kWhileMs) <= 0) return nullptr;
  for (size_t i = 0; i < sockets.size(); ++i) {
    if (sockets[i].revents != 0) return workers[i];
  }
  return nullptr;
}

}  // namespace deuteron::tuner
