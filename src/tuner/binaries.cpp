#include "tuner/binaries.h"

#include <algorithm>
#include <utility>

namespace deuteron::tuner {
namespace {

constexpr int kMostWorkers = 32;

}  // namespace

int Binaries::add(NativeProgram program) {
  const auto [entry, is_new] = numbers_.emplace(identity_of(program), binaries_.size());
  if (is_new) binaries_.push_back({std::move(program)});
  return entry->second;
}

void Binaries::compile(const std::vector<int>& needed, const std::vector<int>& wanted,
                       const std::function<bool(int, int)>& goes_on) {
  const auto is_open = [&](int code) {
    return binaries_[code].bytes.empty() && binaries_[code].failure.empty();
  };
  std::vector<int> queue;
  for (const std::vector<int>* codes : {&needed, &wanted}) {
    for (const int code : *codes) {
      if (is_open(code) && std::ranges::count(queue, code) == 0) queue.push_back(code);
    }
  }
  std::map<Worker*, std::pair<std::unique_ptr<Worker>, int>> jobs;
  const auto start = [&](int code) {
    if (idle_.empty()) idle_.push_back(std::make_unique<Worker>(nursery_));
    std::unique_ptr<Worker> worker = std::move(idle_.back());
    idle_.pop_back();
    worker->send(Compile{binaries_[code].program, arch_});
    Worker* const address = worker.get();
    jobs[address] = {std::move(worker), code};
  };
  const auto finish = [&](Worker* worker, int code) {
    auto job = jobs.extract(worker);
    binaries_[code].bytes = worker->receive();
    idle_.push_back(std::move(job.mapped().first));
  };
  const auto noting_failure = [&](int code, const auto& action) {
    try {
      action();
    } catch (const Error& error) {
      binaries_[code].failure = error.what();
    }
  };

  const auto total = static_cast<int>(queue.size());
  const int most_jobs = std::min(usable_cores(), kMostWorkers);
  for (int next = 0; next < total || !jobs.empty();) {
    const int done = next - static_cast<int>(jobs.size());
    if (!goes_on(done, total) && std::ranges::none_of(needed, is_open)) return;
    for (; next < total && std::ssize(jobs) < most_jobs; ++next)
      noting_failure(queue[next], [&] { start(queue[next]); });
    std::vector<Worker*> busy;
    for (const auto& job : jobs) busy.push_back(job.first);
    Worker* ready = nullptr;
    subject_.wait([&] { ready = Worker::wait_for_any(busy); });
    if (ready == nullptr) continue;
    const int code = jobs.at(ready).second;
    noting_failure(code, [&] { finish(ready, code); });
  }
}

}  // namespace deuteron::tuner
