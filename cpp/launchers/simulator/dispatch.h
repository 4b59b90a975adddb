// Runs a grid: threadgroups one after another, and each thread as a fiber.
//
// The lanes of a simdgroup run in turn, each up to its next simd operation, which is then computed
// once for all. A simdgroup keeps running until it reaches a threadgroup barrier or returns.

#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "launchers/simulator/fiber.h"
#include "launchers/simulator/memory.h"

namespace mlx_paged::simulator {

using Position = std::array<uint32_t, 3>;

// Why a thread has stopped.
struct Wait {
  enum class Kind { simd_operation, threadgroup_barrier, returned };

  Kind kind;
  msl::Site site = {};
  int fences = 0;
  void (*compute)(int lanes) = nullptr; // runs once all lanes have arrived
  const void* caller = nullptr;
};

struct Fault {
  std::string message;
  Position threadgroup;
  int thread;
  // Return addresses in the kernel, or null.
  const void* caller;
  const void* other_caller = nullptr; // of the thread that it diverged from
};

class Dispatch {
 public:
  Dispatch(void (*kernel)(), Position grid, int threads, Memory& memory);

  // Stops at the first fault. Only one dispatch of a process may run at a time.
  std::optional<Fault> run();

  // The rest is for the kernel thread that is running.
  static Dispatch& running() { return *running_; }

  Memory& memory() { return memory_; }
  int threads() const { return threads_.size(); }
  int thread() const { return current_->index; }
  unsigned builtin(msl::Builtin builtin, int axis) const;

  void wait(const Wait& wait) {
    Thread& waiting = *current_;
    waiting.wait = wait;
    current_ = waiting.next;
    mlx_paged_switch_fiber(&waiting.context, current_->context);
  }

  [[noreturn]] void fail(std::string message, const void* caller);

 private:
  struct Thread {
    Context context;
    Thread* next; // the next lane, or after the last the scheduler
    int index;
    Wait wait;
  };

  [[noreturn]] static void thread_main();

  // These throw Fault.
  void run_threadgroup();
  void run_simdgroup(std::span<Thread> lanes);
  void require_convergence(const Thread& a, const Thread& b) const;

  static inline Dispatch* running_ = nullptr;

  void (*kernel_)();
  Position grid_;
  Position threadgroup_ = {};
  Memory& memory_;
  Stacks& stacks_;
  std::vector<Thread> threads_;
  Thread scheduler_ = {};
  Thread* current_ = nullptr;
  std::optional<Fault> fault_;
};

} // namespace mlx_paged::simulator
