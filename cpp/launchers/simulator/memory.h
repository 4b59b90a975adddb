// The memory that a launch may touch, and the checks on each access. They throw Violation.

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "launchers/simulator/abi.h"
#include "launchers/simulator/races.h"

namespace mlx_paged::simulator {

struct ByteRange {
  uintptr_t begin = 0;
  uintptr_t end = 0;

  bool holds(uintptr_t address, size_t size) const {
    return address >= begin && address <= end && size <= end - address;
  }
};

struct Buffer {
  enum class Kind { params, read_only, writable };

  int slot;
  Kind kind;
  uintptr_t data;
  ByteRange range; // starts below `data` in a view with negative strides
};

class Memory {
 public:
  // `image` is the compiled kernel, whose constants are readable.
  Memory(const std::vector<Buffer>& buffers, ByteRange image, bool allow_device_races);

  // These two are msl::buffer and msl::threadgroup_variable.
  void* argument(const char* name, int slot, bool enabled, size_t size);
  void* threadgroup_variable(const char* name, int id, size_t size, size_t alignment);

  void begin_threadgroup();
  void fence_threadgroup(int fences);
  void fence_simdgroup(int fences, int simdgroup);

  void check(uintptr_t address, size_t size, bool is_write, int thread);

  // Names an address by the nearest buffer or threadgroup variable.
  std::string describe(uintptr_t address) const;

 private:
  struct Argument {
    const char* name = nullptr; // set once the kernel has asked for it
    bool enabled = false;
    std::optional<Buffer> buffer;
  };

  struct Variable {
    const char* name;
    int id;
    ByteRange range;
    std::unique_ptr<std::byte[]> storage;
  };

  void check_races(RaceDetector& races, uintptr_t address, size_t size, bool is_write, int thread);
  [[noreturn]] void reject(uintptr_t address, size_t size, bool is_write, std::string why) const;

  std::array<Argument, kBufferSlots> arguments_;
  std::vector<ByteRange> writable_;
  std::vector<ByteRange> read_only_;
  std::vector<Variable> variables_;
  size_t threadgroup_bytes_ = 0;
  bool allow_device_races_;
  RaceDetector device_races_;
  RaceDetector threadgroup_races_;
};

} // namespace mlx_paged::simulator
