#include "gpu/queue.h"

#include <cstdio>
#include <limits>
#include <utility>

#include "environment.h"

namespace mlx_paged::gpu {
namespace {

// No kernel has a buffer there.
constexpr int kSpareSlot = 30;

// MLX commits its command buffer once the bound arrays' data_size passes a limit. It tracks hazards
// by buffer, so they survive the alias.
mx::array with_data_size(const mx::array& array, size_t data_size) {
  mx::array alias(array.shape(), array.dtype(), nullptr, {});
  alias.copy_shared_buffer(array, array.strides(), array.flags(), data_size);
  return alias;
}

void log_launch(const Launch& launch) {
  const Kernel& kernel = launch.kernel;
  std::string details = "constants";
  for (const FunctionConstant& constant : kernel.constants) {
    details += " " + std::to_string(constant.index) + "=" + std::to_string(constant.value);
  }
  details += ", buffers";
  for (const Binding& binding : launch.buffers) {
    constexpr const char* kNames[] = {"read", "write", "ordered_read"};
    details += " " + std::to_string(binding.slot) + ":" + kNames[int(binding.access)];
  }
  std::fprintf(
      stderr, "[mlx_paged] %s = %s, grid %u x %u, %d threads, %s\n", kernel.host_name().c_str(),
      kernel.template_id().c_str(), launch.grid[0], launch.grid[1], kernel.threads,
      details.c_str());
}

} // namespace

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

// A large cache would make MLX commit after every launch.
Buffers& Buffers::cache(const mx::array& array, Access access) {
  // Smaller caches need no alias: with two in each launch, MLX still reaches its limit on launches
  // before its limit on size.
  constexpr size_t kHarmlessSize = 1 << 18;
  return array.data_size() <= kHarmlessSize ? add(array, access)
                                            : add(with_data_size(array, 1), access);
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
  if (std::exchange(asks_for_commit_, false)) {
    // MLX counts a buffer only the first time that it is bound, so this takes a new one.
    constexpr size_t kPastAnyLimit = size_t(1) << 40;
    buffers.push_back(
        {kSpareSlot, with_data_size(scratch({4}, mx::int32), kPastAnyLimit), Access::read});
  }
  const Launch launch{kernel, params, std::move(buffers), {uint32_t(x), uint32_t(y), 1}};
  if (environment::flag("MLX_PAGED_LOG")) {
    log_launch(launch);
  }
  launcher_.launch(launch, stream_);
}

} // namespace mlx_paged::gpu
