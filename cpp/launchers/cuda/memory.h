#pragma once

#include "gpu/launch.h"

namespace mlx_paged::gpu {

// Gives a new array device memory from MLX's allocator. Returns false if it could not.
bool allocate_on_device(mx::array& array, mx::Stream stream);

} // namespace mlx_paged::gpu
