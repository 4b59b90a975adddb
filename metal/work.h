// What a work item covers: its rows, its keys, and where its results go.

#pragma once

#include "function_constants.h"
#include "lanes.h"
#include "params.h"
#include "sequence.h"
#include "split_rule.h"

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
    const int64_t first = int64_t(item.first_item) * (params.attention.batch.num_kv_heads * rows);
    return first + int64_t(kv_head * rows + row) * item.parts + item.part;
  }
};

METAL_FUNC RowTile
row_tile(const constant TiledAttentionParams& params, WorkItem item, int kv_head) {
  const int rows_left = item.num_queries * params.attention.batch.group - item.first_row;
  return RowTile{item, kv_head, min(rows_left, params.work.tile_rows)};
}

// Every threadgroup may plan, and a GPU divides slowly.
METAL_FUNC int ceil_div_by_power_of_two(int a, int b) {
  return int((uint(a) + uint(b - 1)) >> ctz(uint(b)));
}

METAL_FUNC Workload workload_of(
    const constant BatchParams& batch,
    const constant WorkParams& work,
    int num_queries,
    int length) {
  const Sequence sequence = Sequence{0, num_queries, min(max(length, 0), batch.capacity)};
  // The last tile sees the most keys.
  const int tile_queries =
      use_cu_seqlens ? min(ceil_div(work.tile_rows, batch.group), num_queries) : 1;
  const Range keys =
      visible_keys(sequence, Range{num_queries - tile_queries, num_queries}, false, batch.window);
  return Workload{
      ceil_div_by_power_of_two(num_queries * batch.group, work.tile_rows),
      ceil_div_by_power_of_two(keys.end - keys.begin, work.keys_per_unit)};
}

// The key units that one threadgroup should get, of a batch that has `batch_units`.
METAL_FUNC int fair_share(
    const constant BatchParams& batch, const constant WorkParams& work, float batch_units) {
  return work.threadgroups > 0 ? units_per_core(batch_units, batch.num_kv_heads, work.threadgroups)
                               : 1;
}

// Where cu_seqlens_q is malformed, all rows count as one sequence's, and get NaN.
METAL_FUNC WorkItem malformed_item(const constant BatchParams& batch, int tile_rows, int index) {
  const int parts = index < ceil_div(batch.num_queries * batch.group, tile_rows) ? 1 : 0;
  return WorkItem{-1, 0, batch.num_queries, parts * index * tile_rows, 0, parts, index, 0};
}

// An item's share of `keys`. Parts meet at multiples of the step, so no step is in two of them.
template <int PARTITION_SIZE>
METAL_FUNC Range keys_of_part(Range keys, int part, int parts) {
  const int first_step = keys.begin / kKeysPerStep;
  const int steps = max(ceil_div(keys.end, kKeysPerStep) - first_step, 0);
  const int share = PARTITION_SIZE > 0 ? PARTITION_SIZE / kKeysPerStep : steps / parts;
  const int longer_parts = PARTITION_SIZE > 0 ? 0 : steps % parts;
  const int begin = first_step + part * share + min(part, longer_parts);
  const int end =
      part == parts - 1 ? first_step + steps : begin + share + (part < longer_parts ? 1 : 0);
  return Range{max(begin * kKeysPerStep, keys.begin), min(end * kKeysPerStep, keys.end)};
}
