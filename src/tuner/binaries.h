// The native code of a search's candidates, compiled side by side in worker processes.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "tuner/worker.h"

namespace deuteron::tuner {

struct Binary {
  NativeProgram program;
  std::string bytes;  // Both of these are empty until it has been tried.
  std::string failure;
};

class Binaries {
 public:
  Binaries(Subject& subject, const Nursery& nursery, std::string arch)
      : subject_(subject), nursery_(nursery), arch_(std::move(arch)) {}

  /// Equal programs get the same number.
  int add(NativeProgram program);
  const Binary& operator[](int code) const { return binaries_[code]; }

  /// Starts them in order, and gives up on the rest once `goes_on(number done, number in all)` is
  /// false. Those that are `needed` come first, and are always finished.
  void compile(const std::vector<int>& needed, const std::vector<int>& wanted,
               const std::function<bool(int, int)>& goes_on);

 private:
  Subject& subject_;
  const Nursery& nursery_;
  const std::string arch_;
  std::deque<Binary> binaries_;
  std::map<std::string, int> numbers_;
  std::vector<std::unique_ptr<Worker>> idle_;
};

}  // namespace deuteron::tuner
