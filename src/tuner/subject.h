// What the tuner needs of the program that calls the kernel.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "runtime/plan_executor.h"
#include "runtime/stored_tunings.h"

namespace deuteron::tuner {

struct Span {
  void* data = nullptr;
  int64_t bytes = 0;
};

/// All that it takes to run one call's plan, any number of times.
struct Trial {
  std::shared_ptr<Specialization> code;
  const Signature* signature = nullptr;
  Host* host = nullptr;  // It allocates and calls back, but never launches.
  Frame* frame = nullptr;
  Tape tape;
  std::vector<Span> taped;      // The memory of the tape's tensors.
  std::shared_ptr<void> owner;  // Of what the pointers point to.
};

struct Tolerance {
  double absolute = 0;
  double relative = 0;
};

struct Progress {
  double share = 0;  // Of the whole search, as far as can be told.
  int timed = 0;
  double best_us = 0;
};

class Subject {
 public:
  Subject(Device device, void* stream) : device(device), stream(stream) {}
  virtual ~Subject() = default;

  /// Runs the front end. It may ignore the choice's `launches`.
  virtual Trial prepare(const Choice& choice) = 0;

  /// Runs `action`, which may block for a moment and touches nothing of the caller's. It may then
  /// throw, to end the search.
  virtual void wait(const std::function<void()>& action) { action(); }

  /// Has the last word on a candidate that has run without a fault, and might win.
  virtual bool approves(const Choice& /*choice*/) { return true; }

  virtual void show(const Progress& /*progress*/) {}

  const Device device;
  void* const stream;  // The tensors are ready once this is.
};

}  // namespace deuteron::tuner
