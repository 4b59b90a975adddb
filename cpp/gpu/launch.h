// The boundary between choosing GPU work and running it. A launcher knows no operation.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "gpu/kernel.h"
#include "mlx/array.h"
#include "mlx/stream.h"

namespace mlx_paged::gpu {

enum class Access {
  read,
  write,
  // Only read, but later writers of the buffer must wait. MLX orders GPU work by outputs alone, so
  // launchers register such a buffer as an output.
  ordered_read,
};

struct Binding {
  int slot;
  mx::array array; // has a buffer, and may be a strided or offset view of it
  Access access;
};

inline constexpr int kParamsSlot = 0;

// Its kernel and params are valid only during Launcher::launch.
struct Launch {
  const Kernel& kernel;
  std::span<const std::byte> params;
  std::vector<Binding> buffers;
  std::array<uint32_t, 3> grid; // in threadgroups, none of them 0
};

enum class Vendor { apple, nvidia };

struct DeviceInfo {
  Vendor vendor;
  int cores;
};

class Launcher {
 public:
  virtual ~Launcher() = default;

  virtual DeviceInfo device_info(mx::Stream stream) = 0;

  // The largest threadgroup that the kernel can run. This may compile it.
  virtual int thread_limit(const Kernel& kernel, mx::Stream stream) = 0;

  virtual void launch(const Launch& launch, mx::Stream stream) = 0;

  // Gives a new array row-contiguous memory, for launches on `stream` to write.
  virtual void allocate(mx::array& array, mx::Stream) {
    array.set_data(mx::allocator::malloc(array.nbytes()));
  }

  // The same, for memory that an operation's launches pass among themselves, and that the next
  // operation may get too. Its last reader must bind it with `ordered_read`.
  virtual void allocate_shared(mx::array& array, mx::Stream stream) { allocate(array, stream); }

  // Holds scratch memory until the launches made so far have run. Never pass a cache.
  virtual void keep_alive(const mx::array& scratch, mx::Stream stream) = 0;
};

// Metal or CUDA. Throws if this build has neither.
Launcher& native_launcher();

// Runs the Metal source on a CPU stream. Throws if this build has no simulator.
Launcher& simulator_launcher();

} // namespace mlx_paged::gpu
