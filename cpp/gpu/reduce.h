// Launches the kernels that merge parts.

#pragma once

#include "gpu/operations.h"

namespace mlx_paged::gpu {

// Finishes the tiles that attention split. `usual_parts` bears only on speed.
void reduce(
    Queue& queue,
    const TiledAttentionParams& params,
    int usual_parts,
    int partition_size,
    const std::optional<mx::array>& items,
    const mx::array& scratch,
    const AttentionArrays& arrays,
    const mx::array& out,
    const std::optional<mx::array>& lse);

} // namespace mlx_paged::gpu
