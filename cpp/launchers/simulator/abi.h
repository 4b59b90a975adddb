// The functions and types that compiled kernels share with the simulator.

#pragma once

#include <stdexcept>

#include "python/mlx_paged/_toolchain/include/stand_in/runtime.h"

namespace mlx_paged::simulator {

namespace msl = ::__msl;

// The limits of Apple GPUs.
inline constexpr int kSimdSize = 32;
inline constexpr int kMaxThreads = 1024;
inline constexpr int kBufferSlots = 31;
inline constexpr size_t kMaxParamsBytes = 4096;
inline constexpr size_t kMaxThreadgroupBytes = 32 * 1024;

// Something that a kernel thread may not do. The message has that thread as its subject.
struct Violation : std::runtime_error {
  using std::runtime_error::runtime_error;
};

} // namespace mlx_paged::simulator
