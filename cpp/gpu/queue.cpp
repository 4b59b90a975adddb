#include "gpu/queue.h"

#include <cstdio>
#include <limits>

#include "environment.h"

namespace mlx_paged::gpu {

Buffers& Buffers::add(const mx::array& array, Access access) {
  bindings_.push_back({next_slot_++, array, access});
  return *this;
}

Buffers& Buffers::add(const std::optional<mx::array>& array, Access access) {
  if (array) {
    return add(*array, access);
  }
  ++next_slot_;
  return *this;
}

// MLX commits its command buffer once the bound arrays' data_size passes a limit, which a large
// cache would do at every launch. Hazards are tracked by buffer, so they survive the alias.
Buffers& Buffers::cache(const mx::array& array, Access access) {
  // With two such caches a launch, MLX meets its limit on launches first.
  constexpr size_t kHarmlessSize = 1 << 18;
  if (array.data_size() <= kHarmlessSize) {
    return add(array, access);
  }
  mx::array alias(array.shape(), array.dtype(), nullptr, {});
  alias.copy_shared_buffer(array, array.strides(), array.flags(), /*data_size=*/1);
  return add(alias, access);
}

Queue::~Queue() {
  for (const mx::array& array : scratch_) {
    launcher_.keep_alive(array, stream_);
  }
}

mx::array Queue::scratch(mx::Shape shape, mx::Dtype type) {
  mx::array array(std::move(shape), type, nullptr, {});
  launcher_.allocate(array, stream_);
  return scratch_.emplace_back(std::move(array));
}

mx::array Queue::shared_scratch(int64_t floats) {
  // In rows, since an axis has 32 bits.
  constexpr int kRow = 256;
  mx::array array({int(floats / kRow + 1), kRow}, mx::float32, nullptr, {});
  launcher_.allocate_shared(array, stream_);
  return scratch_.emplace_back(std::move(array));
}

void Queue::launch_bytes(
    const Kernel& kernel,
    std::span<const std::byte> params,
    std::vector<Binding> buffers,
    int64_t x,
    int64_t y) {
  if (x == 0 || y == 0) {
    return;
  }
  // Metal counts a grid's threads in 32 bits, and CUDA its rows in 16.
  if (x * kernel.threads > std::numeric_limits<uint32_t>::max() ||
      y > std::numeric_limits<uint16_t>::max()) {
    throw std::invalid_argument(
        "[mlx_paged] The batch is too large for one launch of " + kernel.host_name() + ".");
  }
  for (Binding& binding : buffers) {
    // An empty array has no buffer, and Metal wants one in every slot that a kernel declares.
    if (binding.array.size() == 0) {
      binding.array = scratch({1}, binding.array.dtype());
    }
  }
  if (environment::flag("MLX_PAGED_LOG")) {
    std::fprintf(
        stderr, "[mlx_paged] %s = %s, grid %d x %d, %d threads\n", kernel.host_name().c_str(),
        kernel.template_id().c_str(), int(x), int(y), kernel.threads);
  }
  launcher_.launch({kernel, params, std::move(buffers), {uint32_t(x), uint32_t(y), 1}}, stream_);
}

} // namespace mlx_paged::gpu
