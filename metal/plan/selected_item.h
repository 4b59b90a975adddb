// Queries that select their own keys share no reads, and all take equally long. So each query has
// its own tiles, each tile `max_splits` parts, and nothing needs planning.

#pragma once

#include "plan/query_offsets.h"
#include "plan/splits.h"
#include "plan/work.h"

// Item `index`, as if its query were a sequence. A thread that gets `merges` lists its tile there.
METAL_FUNC WorkItem
selected_item(const constant TiledAttentionParams& params, int index, device WorkItem* merges) {
  const constant WorkParams& work = params.work;
  const int tiles = ceil_div_by_power_of_two(params.attention.batch.group, work.tile_rows);
  const int parts = use_partitioning ? work.max_splits : 1;
  const int tile = int(uint(index) / uint(parts));
  const int token = int(uint(tile) / uint(tiles));
  const SequencePlan plan = {token, token, 1, tiles, parts};
  const WorkItem item =
      plan.item(work.tile_rows, tile - token * tiles, index - tile * parts, token * plan.items());
  if (use_partitioning && merges != nullptr && item.part == 0) {
    merges[tile] = item;
  }
  return item;
}

// The same rows, counted within the sequence that their query is in. All lanes call this.
METAL_FUNC RowTile
in_own_sequence(const constant BatchParams& batch, RowTile tile, QueryOffsets offsets, int lane) {
  const int token = tile.item.first_query;
  if (!offsets.are_all_valid(batch, lane)) {
    tile.item.sequence = -1;
    return tile;
  }
  const int s = offsets.sequence_of(batch, token, lane);
  tile.item.sequence = s;
  tile.item.first_query = offsets.first_query(batch, s);
  tile.item.num_queries = offsets.num_queries(batch, s);
  tile.item.first_row += (token - tile.item.first_query) * batch.group;
  return tile;
}
