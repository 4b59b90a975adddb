// Sizes the planner's work list from shapes alone, and launches the planner.

#pragma once

#include "gpu/queue.h"
#include "gpu/tiles.h"

namespace mlx_paged::gpu {

// vLLM's v2 partition, in tokens.
inline constexpr int kPartitionSize = 512;

// How the caller wants contexts split. By default the planner decides.
struct Splitting {
  int requested = 0;         // parts per sequence, if not 0
  bool per_sequence = false; // the requests are an array
  bool in_partitions = false;
};

// All that the host knows of a plan. It never reads the items.
// Its members all have 32 bits, so that Python can hold it as numbers.
struct PlanLayout {
  PlanParams params;
  int row_tiles;
  int has_cu_seqlens;
  int has_list;    // otherwise the kernels work out their own items, and no planner runs
  int usual_parts; // of a tile, if the batch is even and as long as it can be

  // Of the kernels' own planning; 0 where they have none to do. Each value is another pipeline.
  int sequences_per_lane() const;

  mx::Shape list_shape() const {
    return {
        has_list ? params.work.max_items + params.work.max_merges : 0,
        sizeof(WorkItem) / sizeof(int32_t)};
  }
};

// The most query rows that a sequence is likely to have per KV head.
int64_t expected_rows(
    const BatchParams& batch, bool has_cu_seqlens, std::optional<int> max_query_len);

// A small batch gets a list only if that `is_reused` by several calls.
PlanLayout lay_out_plan(
    const BatchParams& batch,
    bool has_cu_seqlens,
    Splitting splitting,
    Tiles tiles,
    int cores,
    int value_dim,
    int longest_context,
    bool is_reused);

void fill_plan(
    Queue& queue,
    const PlanLayout& layout,
    const mx::array& context_lens,
    const std::optional<mx::array>& cu_seqlens_q,
    const std::optional<mx::array>& requested_splits,
    const mx::array& items);

} // namespace mlx_paged::gpu
