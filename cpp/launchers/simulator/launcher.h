#pragma once

#include <string>

#include "gpu/launch.h"

namespace mlx_paged::simulator {

// Runs a launch of a kernel that the translated `source` instantiates, after all that the CPU
// stream already has. Returns when it has run, and throws std::runtime_error on a fault.
void simulate(const std::string& source, const gpu::Launch& launch, mx::Stream stream);

} // namespace mlx_paged::simulator
