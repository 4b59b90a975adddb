// Sorts a ragged batch's sequences by their query rows, into passes that each have their own tiles.
//
// No one tile suits both a prompt and a decode. The host cannot see which sequence is which, so
// each pass is launched over the whole batch, and takes only the sequences in its range of rows.

#pragma once

#include <optional>

#include "gpu/tiles.h"
#include "metal/shared/params.h"

namespace mlx_paged::gpu {

// Decodes and short drafts, longer drafts, and prompts.
inline constexpr int kMostPasses = 3;

// Rows are a sequence's queries times the query heads of a KV head.
struct Pass {
  int min_rows;
  int max_rows;
  int usual_rows; // what its tiles are chosen for
};

// Their ranges cover every count of rows, so a wrong `max_query_len` only costs time.
mx::SmallVector<Pass, kMostPasses> choose_passes(
    const Limits& limits,
    HeadShape head,
    const BatchParams& batch,
    bool has_cu_seqlens,
    std::optional<int> max_query_len);

} // namespace mlx_paged::gpu
