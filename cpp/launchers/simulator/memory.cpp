#include "launchers/simulator/memory.h"

#include <algorithm>
#include <cstring>

#include "launchers/simulator/text.h"

namespace mlx_paged::simulator {

namespace {

// What a disabled argument points to. It is mapped, since an optimiser may load from a reference
// ahead of the branch that guards it.
ByteRange decoy(int slot) {
  alignas(16) static std::byte decoys[kBufferSlots][1 << 16];
  return {uintptr_t(std::begin(decoys[slot])), uintptr_t(std::end(decoys[slot]))};
}

// Further than this from everything, an address is reported as a bare number.
constexpr uintptr_t kNearby = 1 << 20;

uintptr_t distance(ByteRange range, uintptr_t address) {
  return address < range.begin ? range.begin - address : address - std::min(address, range.end - 1);
}

bool any_holds(const std::vector<ByteRange>& ranges, uintptr_t address, size_t size) {
  return std::ranges::any_of(ranges, [&](ByteRange range) { return range.holds(address, size); });
}

// All bits set is NaN in every floating-point type.
void poison(ByteRange range) {
  std::memset(reinterpret_cast<void*>(range.begin), 0xff, range.end - range.begin);
}

} // namespace

Memory::Memory(const std::vector<Buffer>& buffers, ByteRange image, bool allow_device_races)
    : read_only_{image}, allow_device_races_(allow_device_races) {
  for (const Buffer& buffer : buffers) {
    arguments_.at(buffer.slot).buffer = buffer;
    (buffer.kind == Buffer::Kind::writable ? writable_ : read_only_).push_back(buffer.range);
  }
}

void* Memory::argument(const char* name, int slot, bool enabled, size_t size) {
  if (slot >= kBufferSlots) {
    throw Violation(text("takes '", name, "' from buffer ", slot, ", past Metal's last slot"));
  }
  Argument& argument = arguments_[slot];
  argument.name = name;
  argument.enabled = enabled;
  if (!enabled) {
    return reinterpret_cast<void*>(decoy(slot).begin);
  }
  if (!argument.buffer) {
    throw Violation(
        text("takes '", name, "' from buffer ", slot, ", which the launch did not set"));
  }
  const Buffer& buffer = *argument.buffer;
  const size_t bytes = buffer.range.end - buffer.data;
  if (size > bytes || (size > 0 && size < bytes && buffer.kind == Buffer::Kind::params)) {
    throw Violation(text("takes '", name, "' as ", size, " bytes, but the launch set ", bytes));
  }
  return reinterpret_cast<void*>(buffer.data);
}

void* Memory::threadgroup_variable(const char* name, int id, size_t size, size_t alignment) {
  if (auto known = std::ranges::find(variables_, id, &Variable::id); known != variables_.end()) {
    return reinterpret_cast<void*>(known->range.begin);
  }
  threadgroup_bytes_ += (size + 15) / 16 * 16;
  if (threadgroup_bytes_ > kMaxThreadgroupBytes) {
    throw Violation(text(
        "declares '", name, "', which brings threadgroup memory to ", threadgroup_bytes_,
        " bytes; the limit is ", kMaxThreadgroupBytes));
  }
  // The margins keep an overrun from landing in another variable. The address is an odd multiple
  // of the alignment, so that code which assumes more than the type promises is caught.
  constexpr size_t kMargin = kMaxThreadgroupBytes;
  auto storage = std::make_unique_for_overwrite<std::byte[]>(size + 2 * kMargin);
  const uintptr_t begin = ((uintptr_t(storage.get()) + kMargin) / alignment | 1) * alignment;
  variables_.push_back({name, id, {begin, begin + size}, std::move(storage)});
  poison(variables_.back().range);
  return reinterpret_cast<void*>(begin);
}

void Memory::begin_threadgroup() {
  for (const Variable& variable : variables_) {
    poison(variable.range);
  }
  threadgroup_races_.forget();
  threadgroup_races_.begin_threadgroup();
  device_races_.begin_threadgroup();
}

void Memory::fence_threadgroup(int fences) {
  if (fences & msl::kFenceDevice) {
    device_races_.fence_threadgroup();
  }
  if (fences & msl::kFenceThreadgroup) {
    threadgroup_races_.fence_threadgroup();
  }
}

void Memory::fence_simdgroup(int fences, int simdgroup) {
  if (fences & msl::kFenceDevice) {
    device_races_.fence_simdgroup(simdgroup);
  }
  if (fences & msl::kFenceThreadgroup) {
    threadgroup_races_.fence_simdgroup(simdgroup);
  }
}

void Memory::check(uintptr_t address, size_t size, bool is_write, int thread) {
  // Writable buffers come first, since the same memory may also be bound read-only.
  if (any_holds(writable_, address, size)) {
    if (!allow_device_races_) {
      check_races(device_races_, address, size, is_write, thread);
    }
    return;
  }
  if (any_holds(read_only_, address, size)) {
    if (is_write) {
      reject(address, size, is_write, "which is bound read-only");
    }
    return;
  }
  for (const Variable& variable : variables_) {
    if (variable.range.holds(address, size)) {
      if (!is_write && !threadgroup_races_.was_written(address, size)) {
        reject(address, size, is_write, "which is uninitialised");
      }
      return check_races(threadgroup_races_, address, size, is_write, thread);
    }
  }
  reject(address, size, is_write, "out of bounds");
}

std::string Memory::describe(uintptr_t address) const {
  std::string nearest = text("address ", reinterpret_cast<void*>(address));
  uintptr_t nearest_distance = kNearby;
  auto consider = [&](const std::string& name, ByteRange range, uintptr_t origin) {
    if (distance(range, address) < nearest_distance) {
      nearest_distance = distance(range, address);
      nearest = text(
          "offset ", intptr_t(address - origin), " of ", name, " (", range.end - range.begin,
          " bytes)");
    }
  };
  for (int slot = 0; slot < kBufferSlots; ++slot) {
    const auto& [name, enabled, buffer] = arguments_[slot];
    if (name && enabled) {
      consider(text("buffer '", name, "'"), buffer->range, buffer->data);
    } else if (name && decoy(slot).holds(address, 1)) {
      return text("buffer '", name, "' (disabled by its function constant)");
    }
  }
  for (const Variable& variable : variables_) {
    consider(text("threadgroup '", variable.name, "'"), variable.range, variable.range.begin);
  }
  return nearest;
}

void Memory::check_races(
    RaceDetector& races, uintptr_t address, size_t size, bool is_write, int thread) {
  if (const auto conflict = races.record(address, size, is_write, thread)) {
    // Of several readers the detector keeps one, which may be this very thread.
    const std::string other = !conflict->same_threadgroup  ? "another threadgroup"
                              : conflict->thread == thread ? "another thread"
                                                           : text("thread ", conflict->thread);
    reject(
        address, size, is_write,
        text("in a race with a ", conflict->wrote ? "write" : "read", " by ", other));
  }
}

void Memory::reject(uintptr_t address, size_t size, bool is_write, std::string why) const {
  throw Violation(
      text(is_write ? "writes " : "reads ", size, " bytes at ", describe(address), ", ", why));
}

} // namespace mlx_paged::simulator
