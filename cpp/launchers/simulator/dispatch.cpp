#include "launchers/simulator/dispatch.h"

#include <algorithm>

#include "launchers/simulator/text.h"

namespace mlx_paged::simulator {

namespace {

Stacks& shared_stacks() {
  static Stacks stacks(kMaxThreads);
  return stacks;
}

const char* describe(const Wait& wait) {
  switch (wait.kind) {
    case Wait::Kind::simd_operation:
      return "waits at a simd operation";
    case Wait::Kind::threadgroup_barrier:
      return "waits at a threadgroup barrier";
    default:
      return "has returned";
  }
}

} // namespace

Dispatch::Dispatch(void (*kernel)(), Position grid, int threads, Memory& memory)
    : kernel_(kernel), grid_(grid), memory_(memory), stacks_(shared_stacks()), threads_(threads) {
  for (int i = 0; i < threads; ++i) {
    const bool is_last_lane = (i + 1) % kSimdSize == 0 || i + 1 == threads;
    threads_[i].index = i;
    threads_[i].next = is_last_lane ? &scheduler_ : &threads_[i + 1];
  }
}

std::optional<Fault> Dispatch::run() {
  running_ = this;
  auto& [x, y, z] = threadgroup_;
  try {
    for (z = 0; z < grid_[2]; ++z) {
      for (y = 0; y < grid_[1]; ++y) {
        for (x = 0; x < grid_[0]; ++x) {
          run_threadgroup();
        }
      }
    }
  } catch (const Fault& fault) {
    return fault;
  }
  return std::nullopt;
}

unsigned Dispatch::builtin(msl::Builtin builtin, int axis) const {
  const unsigned position = axis == 0 ? thread() : 0;
  const unsigned size = axis == 0 ? threads() : 1;
  switch (builtin) {
    using enum msl::Builtin;
    case simdgroup_index_in_threadgroup:
      return thread() / kSimdSize;
    case simdgroups_per_threadgroup:
      return (threads() + kSimdSize - 1) / kSimdSize;
    case thread_index_in_simdgroup:
      return thread() % kSimdSize;
    case thread_index_in_threadgroup:
      return thread();
    case thread_position_in_grid:
      return threadgroup_[axis] * size + position;
    case thread_position_in_threadgroup:
      return position;
    case threadgroup_position_in_grid:
      return threadgroup_[axis];
    case threadgroups_per_grid:
      return grid_[axis];
    case threads_per_grid:
      return grid_[axis] * size;
    case threads_per_simdgroup:
      return kSimdSize;
    case threads_per_threadgroup:
      return size;
  }
  __builtin_unreachable();
}

void Dispatch::fail(std::string message, const void* caller) {
  fault_ = Fault{std::move(message), threadgroup_, thread(), caller};
  mlx_paged_switch_fiber(&current_->context, scheduler_.context);
  __builtin_unreachable();
}

void Dispatch::thread_main() {
  running_->kernel_();
  running_->wait({Wait::Kind::returned});
  __builtin_unreachable();
}

void Dispatch::run_threadgroup() {
  memory_.begin_threadgroup();
  for (Thread& thread : threads_) {
    thread.context = stacks_.start(thread.index, thread_main);
  }
  const Thread& first = threads_.front();
  do {
    for (int i = 0; i < threads(); i += kSimdSize) {
      run_simdgroup(std::span(threads_).subspan(i, std::min(kSimdSize, threads() - i)));
      require_convergence(first, threads_[i]);
    }
    memory_.fence_threadgroup(first.wait.fences);
  } while (first.wait.kind != Wait::Kind::returned);
}

void Dispatch::run_simdgroup(std::span<Thread> lanes) {
  Thread& first = lanes.front();
  while (true) {
    current_ = &first;
    mlx_paged_switch_fiber(&scheduler_.context, first.context);
    if (fault_) {
      throw *fault_;
    }
    for (const Thread& lane : lanes) {
      require_convergence(first, lane);
    }
    if (first.wait.kind != Wait::Kind::simd_operation) {
      return;
    }
    if (!first.wait.compute) {
      memory_.fence_simdgroup(first.wait.fences, first.index / kSimdSize);
      continue;
    }
    try {
      first.wait.compute(lanes.size());
    } catch (const Violation& violation) {
      throw Fault{violation.what(), threadgroup_, first.index, first.wait.caller};
    }
  }
}

inline void Dispatch::require_convergence(const Thread& a, const Thread& b) const {
  const Wait &x = a.wait, &y = b.wait;
  if (x.site == y.site && x.compute == y.compute && x.kind == y.kind) [[likely]] {
    return;
  }
  // A thread that has returned has no line to show, so the fault is the other's.
  const auto [subject, other] = y.caller ? std::pair(&b, &a) : std::pair(&a, &b);
  const std::string message = text(
      describe(subject->wait), ", but has diverged from thread ", other->index, ", which ",
      x.kind == y.kind ? "waits at another" : describe(other->wait));
  throw Fault{message, threadgroup_, subject->index, subject->wait.caller, other->wait.caller};
}

} // namespace mlx_paged::simulator
