// Finds accesses to one address space that no barrier orders, whatever order they ran in.

#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <unordered_map>

#include "launchers/simulator/abi.h"

namespace mlx_paged::simulator {

struct Conflict {
  int thread;
  bool wrote;
  bool same_threadgroup;
};

class RaceDetector {
 public:
  void begin_threadgroup() { threadgroup_begin_ = threadgroup_fence_ = ++clock_; }
  void fence_threadgroup() { threadgroup_fence_ = ++clock_; }
  void fence_simdgroup(int simdgroup) { simdgroup_fences_[simdgroup] = ++clock_; }
  void forget();

  bool was_written(uintptr_t address, size_t size);

  // Returns an earlier access that races with this one, if there is any.
  std::optional<Conflict> record(uintptr_t address, size_t size, bool is_write, int thread);

 private:
  // The smallest group that holds all the threads which an Access stands for.
  enum class Scope : uint8_t { thread, simdgroup, threadgroup };

  struct Access {
    uint32_t time; // 0: never
    uint16_t thread;
    Scope scope;
  };

  struct History {
    Access write; // the last
    Access reads; // since then
  };

  static constexpr size_t kPageBytes = 256;
  // Bounds the detector's own memory to 256 MiB. Forgetting can miss a race, never invent one.
  static constexpr size_t kMaxPages = 1 << 16;
  using Page = std::array<History, kPageBytes>;

  History& history(uintptr_t address);
  bool precedes(Access access, int thread) const;
  Access with_read(Access reads, int thread) const;

  uint32_t clock_ = 0; // ticks at every fence
  uint32_t threadgroup_begin_ = 0;
  uint32_t threadgroup_fence_ = 0;
  std::array<uint32_t, kMaxThreads / kSimdSize> simdgroup_fences_ = {};

  std::unordered_map<uintptr_t, Page> pages_;
  uintptr_t last_page_number_ = 0;
  Page* last_page_ = nullptr;
};

} // namespace mlx_paged::simulator
