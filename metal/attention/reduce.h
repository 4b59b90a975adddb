// Merges the parts of the tiles that the planner split.

#pragma once

#include "attention/parts.h"
#include "attention/score_rules.h"
#include "plan/work.h"
#include "shared/scratch.h"

template <int VALUE_SIZE>
struct ScratchParts {
  const device float* outputs;
  const device float2* states;
  int count;

  METAL_FUNC Part load(int part, int first_dim) const thread {
    const float2 state = states[part];
    const int element = part * VALUE_SIZE + min(first_dim, VALUE_SIZE - kDimsPerLane);
    const float4 output = *reinterpret_cast<const device float4*>(outputs + element);
    return Part{Softmax{state.x, state.y}, {output.x, output.y, output.z, output.w}};
  }
};

// Simdgroups along x take the chunks of a tile's rows for each KV head, and y the split tiles.
// PARTITION_SIZE is that of the attention kernel; it only keeps the instantiations apart.
template <typename T, int VALUE_SIZE, int NUM_THREADS, int PARTITION_SIZE>
[[kernel, max_total_threads_per_threadgroup(NUM_THREADS)]] void paged_attention_v2_reduce(
    const constant TiledAttentionParams& params [[buffer(0)]],
    const device WorkItem* plan [[buffer(1), function_constant(use_work_list)]],
    const device float* scratch [[buffer(2)]],
    const device float* sinks [[buffer(3), function_constant(use_sinks)]],
    device T* out [[buffer(4)]],
    device float* lse [[buffer(5), function_constant(use_lse)]],
    uint3 position [[threadgroup_position_in_grid]],
    uint3 grid [[threadgroups_per_grid]],
    uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  const constant BatchParams& batch = params.attention.batch;
  const uint chunks = uint(ceil_div(VALUE_SIZE, dims_per_simdgroup()));
  const uint index = position.x * uint(NUM_THREADS / kSimdSize) + simdgroup;
  const int kv_head = int(index / chunks % uint(batch.num_kv_heads));
  const int row = int(index / chunks / uint(batch.num_kv_heads));
  if (row >= params.work.scratch_rows) {
    return;
  }
  const ScratchLayout layout = scratch_layout(&params);
  const device float2* states = reinterpret_cast<const device float2*>(scratch + layout.states);
  const device WorkItem* merges = use_work_list
                                      ? plan + params.work.list_start + params.work.max_items
                                      : reinterpret_cast<const device WorkItem*>(scratch);

  for (int i = int(position.y); i < params.work.max_merges; i += int(grid.y)) {
    const RowTile tile = row_tile(params, merges[i], kv_head);
    if (tile.item.parts < 2) {
      return;
    }
    if (row < tile.count && is_in_piece(params, tile.item)) {
      const int64_t first = tile.scratch_row(params, row);
      const ScratchParts<VALUE_SIZE> parts = {
          scratch + layout.outputs + first * VALUE_SIZE, states + first, tile.item.parts};
      const float sink =
          sink_of(params.attention, use_sinks ? sinks : nullptr, tile.head(batch, row));
      const int64_t target = tile.output_row(batch, row);
      const int chunk = int(index % chunks);
      const float merged_lse =
          store_merged_chunk(parts, sink, VALUE_SIZE, chunk, out + target * VALUE_SIZE, int(lane));
      if (use_lse && chunk == 0 && lane == 0) {
        lse[target] = merged_lse;
      }
    }
  }
}
