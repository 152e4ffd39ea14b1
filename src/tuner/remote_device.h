// The device of a worker process, with the code and the copies of tensors that it has been given.
#pragma once

#include <map>
#include <set>
#include <string>
#include <utility>

#include "tuner/binaries.h"

namespace deuteron::tuner {

/// Once it has thrown, `is_lost()`, and all its addresses with it.
class RemoteDevice {
 public:
  /// Does not wait for the process to come up.
  RemoteDevice(Subject& subject, const Nursery& nursery, const Binaries& binaries);

  bool is_lost() const { return is_lost_; }

  /// A request that takes longer than `seconds` is taken to hang.
  std::string ask(const Request& request, double seconds = kPatientSeconds);
  void launch(const Launch& launch, double seconds);

  /// Between the caller's device and this one.
  void upload(char* address, Span from);
  void download(Span to, char* address);
  /// To the host.
  void read(void* to, char* address, int64_t bytes);

  char* allocate(int64_t bytes);
  /// The same memory for the same arguments.
  char* scratch(int64_t bytes, int number);
  /// What the caller's memory held when this was first asked for it, aligned as that is.
  char* copy_of(Span span);
  /// Room for another such copy.
  char* room_for(Span span);

  static constexpr double kPatientSeconds = 300;

 private:
  using SpanKey = std::pair<void*, int64_t>;

  std::string await(double seconds);
  char* aligned_as(Span span);

  Subject& subject_;
  const Binaries& binaries_;
  Worker worker_;
  bool is_starting_ = true;
  bool is_lost_ = false;
  std::set<int> loaded_;
  std::map<std::pair<int64_t, int>, char*> scratch_;
  std::map<SpanKey, char*> copies_;
  std::map<SpanKey, char*> rooms_;
};

}  // namespace deuteron::tuner
