#include "cuda/emulator/fiber.h"

#include <sys/mman.h>

#include <algorithm>

#include "support/error.h"

namespace deuteron::cuda::emulator {
namespace {

// More than the 512 KiB that a GPU allows a thread. The odd part spreads the stacks' tops over the
// sets of the processor's cache.
constexpr size_t kStackBytes = 640 * 1024 + 320;

}  // namespace

Stacks::Stacks(size_t count) : size_bytes_(count * kStackBytes) {
  void* memory = mmap(nullptr, size_bytes_, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) {
    throw Error(Code::Launch, fmt("cannot reserve the stacks of {} emulated threads", count))
        .help("raise the limit on address space (ulimit -v)");
  }
  madvise(memory, size_bytes_, MADV_NOHUGEPAGE);
  memory_ = static_cast<std::byte*>(memory);
}

Stacks::~Stacks() { munmap(memory_, size_bytes_); }

std::span<std::byte> Stacks::operator[](size_t index) const {
  return {memory_ + index * kStackBytes, kStackBytes};
}

#if defined(__x86_64__)

// `swapcontext` makes a system call for the signal mask, and a shuffle switches 32 times. This
// saves only the six registers that a callee must.
extern "C" void deuteron_switch_stacks(void** save, void* resume);
asm(R"(
  .pushsection .text
  .globl deuteron_switch_stacks
  .hidden deuteron_switch_stacks
  .type deuteron_switch_stacks, @function
deuteron_switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .size deuteron_switch_stacks, . - deuteron_switch_stacks
  .popsection
)");

void Fiber::start(std::span<std::byte> stack, void (*entry)()) {
  // Six registers, the address to resume, and a null return address that aligns the entry's frame.
  void** frame = reinterpret_cast<void**>(stack.data() + stack.size()) - 8;
  std::fill_n(frame, 8, nullptr);
  frame[6] = reinterpret_cast<void*>(entry);
  stack_pointer_ = frame;
}

void Fiber::switch_to(Fiber& next) { deuteron_switch_stacks(&stack_pointer_, next.stack_pointer_); }

#else

void Fiber::start(std::span<std::byte> stack, void (*entry)()) {
  getcontext(&context_);
  context_.uc_stack.ss_sp = stack.data();
  context_.uc_stack.ss_size = stack.size();
  context_.uc_link = nullptr;
  makecontext(&context_, entry, 0);
}

void Fiber::switch_to(Fiber& next) { swapcontext(&context_, &next.context_); }

#endif

}  // namespace deuteron::cuda::emulator
