#include "gpu/passes.h"

#include <algorithm>
#include <limits>

#include "metal/shared/sequence.h"

namespace mlx_paged::gpu {
namespace {

constexpr int kAnyRows = std::numeric_limits<int>::max();
constexpr int kMostGuessedQueries = 128;

} // namespace

mx::SmallVector<Pass, kMostPasses> choose_passes(
    const Limits& limits,
    HeadShape head,
    const BatchParams& batch,
    bool has_cu_seqlens,
    std::optional<int> max_query_len) {
  if (!has_cu_seqlens) {
    return {{0, kAnyRows, batch.group}};
  }
  // Sequences without a query are rare, so the guess leaves one query to each of the others.
  const int spare_queries = std::max(batch.num_queries - batch.num_sequences, 0);
  const int most_queries =
      std::clamp(max_query_len.value_or(spare_queries + 1), 1, batch.num_queries);
  const int most_rows = most_queries * batch.group;
  if (int64_t(most_queries) * batch.num_sequences <= batch.num_queries) {
    return {{0, kAnyRows, most_rows}}; // all are equally long
  }

  head.has_scales = false; // so that scales do not change the passes
  const auto tiles_for = [&](int rows) {
    return choose_tiles(limits, head, rows, /*is_decode=*/false);
  };
  const int streamed_rows = tiles_for(kMostStreamedRows).staged_keys == 0 ? kMostStreamedRows : 8;
  // A sequence that fills no more than half of a prompt's tile would leave its simdgroups idle.
  const int draft_rows = std::max(tiles_for(kAnyRows).rows() / 2, streamed_rows);
  const int mean_rows = ceil_div(batch.num_queries, batch.num_sequences) * batch.group;
  // A few queries that divide evenly are taken for drafts, since launching passes that find no work
  // would slow drafts by a tenth. A wrong guess gives a short chunk slower tiles, and no wrong
  // result.
  if (!max_query_len && most_queries <= kMostGuessedQueries &&
      batch.num_queries % batch.num_sequences == 0 && mean_rows <= draft_rows) {
    return {{0, kAnyRows, mean_rows}};
  }
  const Pass candidates[] = {
      {0, streamed_rows, mean_rows <= streamed_rows ? mean_rows : batch.group},
      {streamed_rows + 1, draft_rows, std::min(std::max(mean_rows, 2 * streamed_rows), draft_rows)},
      {draft_rows + 1, kAnyRows, kAnyRows}};

  mx::SmallVector<Pass, kMostPasses> passes;
  for (Pass pass : candidates) {
    // Only a multiple of the group can occur.
    const int fewest_rows = std::max(ceil_div(pass.min_rows, batch.group), 1) * batch.group;
    if (fewest_rows > std::min(pass.max_rows, most_rows)) {
      continue;
    }
    pass.usual_rows = std::min(std::max(pass.usual_rows, fewest_rows), most_rows);
    if (!passes.empty() && tiles_for(passes.back().usual_rows) == tiles_for(pass.usual_rows)) {
      passes.back().max_rows = pass.max_rows;
    } else {
      passes.push_back(pass);
    }
  }
  passes.back().max_rows = kAnyRows;
  return passes;
}

} // namespace mlx_paged::gpu
