// Cooperative threads, each on its own stack.
#pragma once

#include <cstddef>
#include <span>

#if !defined(__x86_64__)
#include <ucontext.h>
#endif

namespace deuteron::cuda::emulator {

/// Address space for many stacks; only the pages that are touched cost memory.
class Stacks {
 public:
  explicit Stacks(size_t count);
  ~Stacks();
  Stacks(const Stacks&) = delete;
  Stacks& operator=(const Stacks&) = delete;

  std::span<std::byte> operator[](size_t index) const;

 private:
  std::byte* memory_;
  size_t size_bytes_;
};

/// A place to resume. It may be abandoned, so what lives on its stack must own nothing.
class Fiber {
 public:
  /// The next switch to this fiber calls `entry`, which must not return.
  void start(std::span<std::byte> stack, void (*entry)());

  /// Saves the running code in this fiber and resumes `next`.
  void switch_to(Fiber& next);

 private:
#if defined(__x86_64__)
  void* stack_pointer_ = nullptr;
#else
  ucontext_t context_{};
#endif
};

}  // namespace deuteron::cuda::emulator
