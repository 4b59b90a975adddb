// The boundary between choosing GPU work and running it. A launcher knows no operation.

#pragma once

#include <array>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "mlx/array.h"
#include "mlx/stream.h"

namespace mlx_paged {
namespace mx = mlx::core;
}

namespace mlx_paged::gpu {

struct FunctionConstant {
  FunctionConstant(int index, bool value) : index(index), value(value), is_bool(true) {}
  FunctionConstant(int index, int value) : index(index), value(value), is_bool(false) {}

  int index;
  int32_t value;
  bool is_bool;
};

// One instantiation of a kernel template, specialised by function constants.
struct Kernel {
  std::string header; // the file in metal/ that defines it
  std::string function;
  std::string template_arguments; // as Metal source, separated by ", "
  std::string host_name;
  std::vector<FunctionConstant> constants;
  int threads;      // per threadgroup, along x
  int resident = 1; // threadgroups that should fit a core at once; CUDA limits registers to suit
  bool reads_once = false; // no two simdgroups read the same rows, so a core need not cache them

  // The line that instantiates it, as in the .metal files.
  std::string instantiation() const {
    return "instantiate_kernel(\"" + host_name + "\", " + function + ", " + template_arguments +
           ")\n";
  }

  // Names the pipeline: equal for two kernels only if their code is.
  std::string pipeline_name() const {
    // Built at every launch, so without temporaries.
    std::string name = host_name;
    name.reserve(name.size() + 8 * constants.size());
    for (const FunctionConstant& constant : constants) {
      for (const int number : {constant.index, constant.value}) {
        char digits[12] = {'_'};
        name.append(digits, std::to_chars(digits + 1, std::end(digits), number).ptr);
      }
    }
    return name;
  }
};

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

struct Launch {
  Kernel kernel;
  std::span<const std::byte> params; // valid only during Launcher::launch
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

  // Holds scratch memory until the launches made so far have run. Never pass a cache.
  virtual void keep_alive(const mx::array& scratch, mx::Stream stream) = 0;
};

// Metal or CUDA. Throws if this build has neither.
Launcher& native_launcher();

// Runs the Metal source on a CPU stream. Throws if this build has no simulator.
Launcher& simulator_launcher();

} // namespace mlx_paged::gpu
