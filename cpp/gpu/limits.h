// What each make of GPU has room for.

#pragma once

#include "gpu/launch.h"
#include "gpu/tuning.h"

namespace mlx_paged::gpu {

// Registers have 32 bits, and are counted per thread.
struct Limits {
  Tuning tuning;
  int thread_registers;
  int core_registers; // per lane of a core
  int threadgroup_bytes;
  int core_bytes; // of threadgroup memory

  // For queries and outputs, where K and V stream through the other registers.
  int streamed_registers;

  // For queries and outputs, and for those and the scores, where K and V are staged.
  int staged_registers;
  int staged_registers_with_scores;

  // If queries and outputs take at most this many, there are registers to spare for early loads.
  int light_registers;

  int mass_registers; // for the keys and sums of the kernel that adds up attention mass
  int most_unlisted;  // sequences that plan themselves, without a launch of the planner
};

// With the tuning in force. MLX_PAGED_TILES may name another make.
Limits limits_for(Vendor vendor);

} // namespace mlx_paged::gpu
