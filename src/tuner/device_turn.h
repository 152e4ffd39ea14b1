// Keeps tuners in different processes from spoiling each other's timings.
#pragma once

#include "tuner/subject.h"

namespace deuteron::tuner {

/// While it lives, other tuners that share the cache leave the device alone.
class DeviceTurn {
 public:
  explicit DeviceTurn(Device device);
  ~DeviceTurn();
  DeviceTurn(const DeviceTurn&) = delete;
  DeviceTurn& operator=(const DeviceTurn&) = delete;

  /// Waits for the turn, but not for ever, since whoever has it may have been stopped.
  void take(Subject& subject) const;

 private:
  int file_ = -1;
};

}  // namespace deuteron::tuner
