#include "launchers/simulator/fiber.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

// The switch saves the callee-saved registers in a frame of kFrameWords words, and returns into
// the address at kReturnWord of the other fiber's frame.
#if defined(__x86_64__)

// The last word stands for a return address, which aligns the stack as a call would.
constexpr int kFrameWords = 8;
constexpr int kReturnWord = 6;
#define SWITCH_FIBER                                                   \
  "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n" \
  "mov %rsp, (%rdi)\n"                                                 \
  "mov %rsi, %rsp\n"                                                   \
  "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"       \
  "ret\n"

#elif defined(__aarch64__)

constexpr int kFrameWords = 20;
constexpr int kReturnWord = 1;
#define SWITCH_FIBER                                                            \
  "stp x29, x30, [sp, -160]!; stp x19, x20, [sp, 16]; stp x21, x22, [sp, 32]\n" \
  "stp x23, x24, [sp, 48]; stp x25, x26, [sp, 64]; stp x27, x28, [sp, 80]\n"    \
  "stp d8, d9, [sp, 96]; stp d10, d11, [sp, 112]\n"                             \
  "stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]\n"                          \
  "mov x2, sp; str x2, [x0]\n"                                                  \
  "mov sp, x1\n"                                                                \
  "ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]\n"                          \
  "ldp d8, d9, [sp, 96]; ldp d10, d11, [sp, 112]\n"                             \
  "ldp x23, x24, [sp, 48]; ldp x25, x26, [sp, 64]; ldp x27, x28, [sp, 80]\n"    \
  "ldp x19, x20, [sp, 16]; ldp x21, x22, [sp, 32]; ldp x29, x30, [sp], 160\n"   \
  "ret\n"

#else
#error "The simulator runs on x86-64 and aarch64."
#endif

asm(".pushsection .text\n"
    ".balign 16\n"
    ".globl mlx_paged_switch_fiber\n"
    ".hidden mlx_paged_switch_fiber\n"
    ".type mlx_paged_switch_fiber, %function\n"
    "mlx_paged_switch_fiber:\n" SWITCH_FIBER ".popsection\n");

namespace mlx_paged::simulator {

Stacks::Stacks(int count) : mapped_size_((count + 1) * kStride) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK;
  mapped_ = mmap(nullptr, mapped_size_, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (mapped_ == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(), "[simulator] Cannot map stacks");
  }
  first_ = reinterpret_cast<std::byte*>((uintptr_t(mapped_) + kStride - 1) & -kStride);
  for (int i = 0; i < count; ++i) {
    mprotect(first_ + i * kStride, getpagesize(), PROT_NONE); // a guard against overflow
  }
}

Stacks::~Stacks() {
  munmap(mapped_, mapped_size_);
}

Context Stacks::start(int index, void (*entry)()) {
  // Lanes run the same code in turn. At equal offsets their frames would share cache sets.
  const size_t stagger = index % 64 * 1088;
  void** frame = reinterpret_cast<void**>(first_ + (index + 1) * kStride - stagger) - kFrameWords;
  std::fill_n(frame, kFrameWords, nullptr);
  frame[kReturnWord] = reinterpret_cast<void*>(entry);
  return frame;
}

} // namespace mlx_paged::simulator
