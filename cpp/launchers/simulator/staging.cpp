#include "launchers/simulator/staging.h"

#include <algorithm>
#include <cstring>
#include <map>

namespace mlx_paged::simulator {

namespace {

constexpr uintptr_t kAlignment = 256;
constexpr size_t kMargin = 16 * 1024;

// Bytes [begin, end) of an allocation.
struct Extent {
  int64_t begin;
  int64_t end;
};

// From shape and strides, since the data_size of a cache's alias is 1.
Extent extent_of(const mx::array& array) {
  Extent extent = {array.offset(), array.offset()};
  if (array.size() > 0) {
    extent.end += array.itemsize();
    for (size_t axis = 0; axis < array.ndim(); ++axis) {
      const int64_t reach = (array.shape(axis) - 1) * array.strides(axis) * array.itemsize();
      (reach < 0 ? extent.begin : extent.end) += reach;
    }
  }
  return extent;
}

// Null for an empty array, which may have none.
std::byte* allocation_of(mx::array array) {
  return array.size() > 0 ? array.data<std::byte>() - array.offset() : nullptr;
}

} // namespace

Staging::Staging(const gpu::Launch& launch) {
  if (const size_t size = launch.params.size(); size > 0) {
    const uintptr_t origin = copy(launch.params.data(), 0, size);
    buffers_.push_back({gpu::kParamsSlot, Buffer::Kind::params, origin, {origin, origin + size}});
  }

  std::map<std::byte*, Extent> hulls;
  for (const gpu::Binding& binding : launch.buffers) {
    const Extent extent = extent_of(binding.array);
    Extent& hull = hulls.try_emplace(allocation_of(binding.array), extent).first->second;
    hull = {std::min(hull.begin, extent.begin), std::max(hull.end, extent.end)};
  }
  std::map<std::byte*, uintptr_t> origins;
  for (const auto& [allocation, hull] : hulls) {
    origins[allocation] = copy(allocation, hull.begin, hull.end);
  }

  for (const auto& [slot, array, access] : launch.buffers) {
    std::byte* allocation = allocation_of(array);
    const uintptr_t origin = origins[allocation];
    const Extent extent = extent_of(array);
    const ByteRange range = {origin + extent.begin, origin + extent.end};
    const bool writable = access == gpu::Access::write;
    const auto kind = writable ? Buffer::Kind::writable : Buffer::Kind::read_only;
    buffers_.push_back({slot, kind, origin + array.offset(), range});
    if (writable && allocation) {
      written_.emplace_back(range, allocation + extent.begin);
    }
  }
}

void Staging::write_back() const {
  for (const auto& [range, original] : written_) {
    std::memcpy(original, reinterpret_cast<void*>(range.begin), range.end - range.begin);
  }
}

uintptr_t Staging::copy(const std::byte* allocation, int64_t begin, int64_t end) {
  copies_.push_back(std::make_unique_for_overwrite<std::byte[]>(end - begin + 2 * kMargin));
  const uintptr_t origin = (uintptr_t(copies_.back().get()) + kMargin - begin) & -kAlignment;
  if (allocation) {
    std::memcpy(reinterpret_cast<void*>(origin + begin), allocation + begin, end - begin);
  }
  return origin;
}

} // namespace mlx_paged::simulator
