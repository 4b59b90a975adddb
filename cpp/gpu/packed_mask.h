// A bool mask as bits, which the staged loop copies along with the keys.

#pragma once

#include "gpu/pieces.h"

namespace mlx_paged::gpu {

bool can_pack_mask(const AttentionParams& params);

// The same, with the layout of the bits in place of the mask's.
AttentionParams with_packed_mask(AttentionParams params);

// Fills in only the rows that the piece needs.
mx::array pack_mask(
    Queue& queue, const AttentionParams& params, const mx::array& mask, Piece piece);

} // namespace mlx_paged::gpu
