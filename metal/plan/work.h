// What a work item covers: its rows, its keys, and where its results go.

#pragma once

#include "shared/function_constants.h"
#include "shared/params.h"
#include "shared/sequence.h"
#include "simd/lanes.h"

// The rows of one item for one KV head, numbered from 0.
struct RowTile {
  WorkItem item;
  int kv_head;
  int count;

  // Counted within the sequence. Rows past the end repeat the last one.
  METAL_FUNC int query(const constant BatchParams& batch, int row) const thread {
    return use_cu_seqlens ? int(uint(item.first_row + min(row, count - 1)) / uint(batch.group)) : 0;
  }

  METAL_FUNC int head(const constant BatchParams& batch, int row) const thread {
    return (kv_head - query(batch, row)) * batch.group + item.first_row + min(row, count - 1);
  }

  METAL_FUNC int64_t query_offset(const constant AttentionParams& params, int row) const thread {
    const int token = item.first_query + query(params.batch, row);
    return token * params.q.token + head(params.batch, row) * params.q.head;
  }

  METAL_FUNC int64_t output_row(const constant BatchParams& batch, int row) const thread {
    const int64_t token = item.first_query + query(batch, row);
    return token * (batch.num_kv_heads * batch.group) + head(batch, row);
  }

  // The parts of one row are neighbours in the scratch.
  METAL_FUNC int64_t
  scratch_row(const constant TiledAttentionParams& params, int row) const thread {
    const int rows = params.work.scratch_rows;
    const int64_t first = int64_t(item.first_slot) * (params.attention.batch.num_kv_heads * rows);
    return first + int64_t(kv_head * rows + row) * item.parts + item.part;
  }
};

METAL_FUNC RowTile
row_tile(const constant TiledAttentionParams& params, WorkItem item, int kv_head) {
  const int rows_left = item.num_queries * params.attention.batch.group - item.first_row;
  return RowTile{item, kv_head, min(rows_left, params.work.tile_rows)};
}

// Whether the item's tile belongs to this piece of the call.
METAL_FUNC bool is_in_piece(const constant TiledAttentionParams& params, WorkItem item) {
  if (!use_query_range) {
    return true;
  }
  const int query = item.first_query + item.first_row / params.attention.batch.group;
  return query >= params.first_query && query < params.end_query;
}

// An item's part of `keys`. Parts meet at multiples of the step, so no step is in two of them.
template <int PARTITION_SIZE, int STEP>
METAL_FUNC Range keys_of_part(Range keys, int part, int parts) {
  const int first_step = keys.begin / STEP;
  const int steps = max(ceil_div(keys.end, STEP) - first_step, 0);
  const int steps_per_part =
      PARTITION_SIZE > 0 ? PARTITION_SIZE / STEP : int(uint(steps) / uint(parts));
  const int longer_parts = PARTITION_SIZE > 0 ? 0 : steps - steps_per_part * parts;
  const int begin = first_step + part * steps_per_part + min(part, longer_parts);
  const int end = part == parts - 1 ? first_step + steps
                                    : begin + steps_per_part + (part < longer_parts ? 1 : 0);
  return Range{max(begin * STEP, keys.begin), min(end * STEP, keys.end)};
}
