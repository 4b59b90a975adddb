// Stacks for kernel threads, and a switch between them. swapcontext would cost a system call on
// every lane of every simd operation.

#pragma once

#include <cstddef>
#include <cstdint>

namespace mlx_paged::simulator {

// The stack pointer of a suspended fiber.
using Context = void*;

extern "C" void mlx_paged_switch_fiber(Context* suspended, Context resumed);

class Stacks {
 public:
  explicit Stacks(int count);
  ~Stacks();
  Stacks(const Stacks&) = delete;
  Stacks& operator=(const Stacks&) = delete;

  // Abandons whatever ran on the stack. `entry` must never return.
  Context start(int index, void (*entry)());

  // Whether the address is on the stack of the fiber that calls this. Every access asks.
  static bool is_own(const void* address) {
    char local;
    return (uintptr_t(address) ^ uintptr_t(&local)) < kStride;
  }

 private:
  static constexpr size_t kStride = 256 * 1024; // and the alignment

  size_t mapped_size_;
  void* mapped_;
  std::byte* first_;
};

} // namespace mlx_paged::simulator
