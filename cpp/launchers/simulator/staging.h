// Copies of a launch's arrays, laid out as on a GPU.
//
// Metal's buffers start on a page, and the host code picks vector loads by a view's offset. MLX's
// CPU allocations are aligned to 8 bytes only, and may lie next to one another, which would hide an
// overrun. Views of one allocation share one copy, so they still alias.

#pragma once

#include <memory>
#include <vector>

#include "gpu/launch.h"
#include "launchers/simulator/memory.h"

namespace mlx_paged::simulator {

class Staging {
 public:
  explicit Staging(const gpu::Launch& launch);

  const std::vector<Buffer>& buffers() const { return buffers_; }

  // Copies what the kernel could write back to the arrays.
  void write_back() const;

 private:
  // Copies bytes [begin, end), and returns the address that stands for byte 0.
  uintptr_t copy(const std::byte* allocation, int64_t begin, int64_t end);

  std::vector<std::unique_ptr<std::byte[]>> copies_;
  std::vector<Buffer> buffers_;
  std::vector<std::pair<ByteRange, std::byte*>> written_; // a copy, and its original
};

} // namespace mlx_paged::simulator
