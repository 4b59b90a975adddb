// Compiles the translated Metal source with NVRTC, and keeps the result on disk. It needs no GPU.

#pragma once

#include <string>

#include "gpu/launch.h"

namespace mlx_paged::gpu {

struct Cubin {
  std::string image;
  std::string entry;
};

// A bit of `slots_by_value` marks a slot that holds its data, not a pointer.
// `architecture` is 90 for sm_90.
Cubin compile_cuda(const Kernel& kernel, uint32_t slots_by_value, int architecture);

} // namespace mlx_paged::gpu
