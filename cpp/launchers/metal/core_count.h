#pragma once

namespace mlx_paged::gpu {

// Only speed depends on it, so it falls back to a typical count.
int apple_gpu_cores();

} // namespace mlx_paged::gpu
