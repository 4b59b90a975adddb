// A launcher and a stream: where an operation puts its GPU work.

#pragma once

#include <optional>
#include <stdexcept>

#include "constant_ids.h"
#include "gpu/launch.h"
#include "metal/shared/params.h"

namespace mlx_paged::gpu {

// For kernels whose speed hardly depends on the number of threads.
inline constexpr int kDefaultThreads = 128;

// A kernel whose template takes the thread count, after any other arguments.
template <typename... Variant>
Kernel simple_kernel(
    std::string_view header,
    std::string_view function,
    int threads,
    const FunctionConstants& constants,
    Variant... variant) {
  return {header, function, {variant..., {"nt", threads}}, constants, threads};
}

// Assigns buffer slots in the order of the kernel's signature.
class Buffers {
 public:
  Buffers() { bindings_.reserve(kUsualBindings); }

  // Each takes an array or an optional one. An absent one leaves its slot empty.
  Buffers& read(const auto& array) { return add(array, Access::read); }
  Buffers& write(const auto& array) { return add(array, Access::write); }
  Buffers& ordered_read(const auto& array) { return add(array, Access::ordered_read); }
  Buffers& cache(const mx::array& array, Access access);
  Buffers& cache(const std::optional<mx::array>& array, Access access) {
    return array ? cache(*array, access) : add(array, access);
  }

  std::vector<Binding> take() { return std::move(bindings_); }

 private:
  static constexpr size_t kUsualBindings = 12;

  Buffers& add(const mx::array& array, Access access);
  Buffers& add(const std::optional<mx::array>& array, Access access);

  std::vector<Binding> bindings_;
  int next_slot_ = kParamsSlot + 1;
};

class Queue {
 public:
  Queue(Launcher& launcher, mx::Stream stream) : launcher_(launcher), stream_(stream) {}
  Queue(const Queue&) = delete;
  ~Queue();

  DeviceInfo device_info() const { return launcher_.device_info(stream_); }

  // Calls `kernel_for(threads)`, halving `threads` until the pipeline can run its kernel's: Metal
  // silently skips a dispatch above a pipeline's limit.
  template <typename KernelFor>
  Kernel fit(int threads, KernelFor kernel_for) const {
    for (;; threads /= 2) {
      Kernel kernel = kernel_for(threads);
      const int limit = launcher_.thread_limit(kernel, stream_);
      if (kernel.threads <= limit) {
        return kernel;
      }
      if (threads <= kSimdSize) {
        throw std::runtime_error(
            "[mlx_paged] " + kernel.host_name() + " needs " + std::to_string(threads) +
            " threads, but this GPU can run only " + std::to_string(limit) + ".");
      }
    }
  }

  // Does nothing for an empty grid.
  template <typename Params>
  void launch(
      const Kernel& kernel, const Params& params, Buffers& buffers, int64_t x, int64_t y = 1) {
    launch_bytes(kernel, std::as_bytes(std::span(&params, 1)), buffers.take(), x, y);
  }

  // Uninitialised memory that lives until the launches of this operation have run.
  mx::array scratch(mx::Shape shape, mx::Dtype type);

  // The same from Launcher::allocate_shared. All that an operation takes may be one buffer.
  mx::array shared_scratch(int64_t floats);

  // Makes MLX commit its command buffer once this primitive has been encoded. To commit it here
  // would free the primitive's buffers too early.
  void ask_for_commit() { asks_for_commit_ = true; }

 private:
  void launch_bytes(
      const Kernel& kernel,
      std::span<const std::byte> params,
      std::vector<Binding> buffers,
      int64_t x,
      int64_t y);

  Launcher& launcher_;
  mx::Stream stream_;
  std::vector<mx::array> scratch_;
  bool asks_for_commit_ = false; // until the next launch has done so
};

} // namespace mlx_paged::gpu
