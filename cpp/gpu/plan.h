// Sizes the planner's work list from shapes alone, and launches the planner.

#pragma once

#include "gpu/passes.h"
#include "gpu/queue.h"

namespace mlx_paged::gpu {

// vLLM's v2 partition, in tokens.
inline constexpr int kPartitionSize = 512;

// How the caller wants contexts split. By default the planner decides.
struct Splitting {
  int requested = 0;         // parts per sequence, if not 0
  bool per_sequence = false; // the requests are an array
  bool in_partitions = false;
};

// All that the host knows of one pass's work. It never reads the items.
struct PassLayout {
  WorkParams work;
  int usual_rows;  // as in Pass
  int has_list;    // otherwise the kernels work out their own items, and no planner runs
  int usual_parts; // of a tile, if the batch is even and as long as it can be

  Pass pass() const { return {work.min_rows, work.max_rows, usual_rows}; }

  int list_end() const {
    return work.list_start + (has_list ? work.max_items + work.max_merges : 0);
  }
};

inline mx::Shape list_shape(int items) {
  return {items, sizeof(WorkItem) / sizeof(int32_t)};
}

// Its members all have 32 bits, so that Python can hold it as numbers.
struct PlanLayout {
  BatchParams batch;
  int has_cu_seqlens;
  int num_passes; // 0 in a plan that was made on the CPU
  PassLayout passes[kMostPasses];

  // The passes' lists follow each other.
  mx::Shape list_shape() const {
    return gpu::list_shape(num_passes == 0 ? 0 : passes[num_passes - 1].list_end());
  }
};

// A query that selects `keys` keys is as much work as a decode with a context of that length.
inline BatchParams as_selected_batch(BatchParams batch, int keys) {
  batch.num_sequences = batch.num_queries;
  batch.capacity = keys;
  batch.window = 0;
  return batch;
}

// What all passes of a call are planned from.
struct PlanRequest {
  BatchParams batch;
  bool has_cu_seqlens;
  HeadShape head;
  Splitting splitting;
  int longest_context;
  bool is_reused; // by several calls; only then does a small batch get a list
};

PassLayout lay_out_pass(
    const PlanRequest& request, Pass pass, const Tiles& tiles, const Limits& limits, int cores);

// For a call in which each query selects `keys` keys. Its items are in plan/selected_item.h.
PassLayout lay_out_selection(
    const PlanRequest& request, int keys, const Tiles& tiles, const Limits& limits, int cores);

PlanLayout lay_out_plan(
    const PlanRequest& request, std::optional<int> max_query_len, DeviceInfo device);

void fill_plan(
    Queue& queue,
    const BatchParams& batch,
    const WorkParams& work,
    const mx::array& context_lens,
    const std::optional<mx::array>& cu_seqlens_q,
    const std::optional<mx::array>& requested_splits,
    const mx::array& items);

} // namespace mlx_paged::gpu
