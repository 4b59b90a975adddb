// How many parts each sequence of a batch gets, and the work items that follow.
//
// As in FlashAttention-3, the batch's work is cut into about as many equal parts as the device runs
// at once. But items that must wait for a core would run on after the rest are done, on a device
// that they cannot fill. So their size is worked out from only the work that is left, which makes
// them smaller, and all end together.

#pragma once

#include "shared/function_constants.h"
#include "shared/params.h"
#include "shared/sequence.h"

// Every threadgroup may plan, and a GPU divides slowly.
METAL_FUNC int ceil_div_by_power_of_two(int a, int b) {
  return int((uint(a) + uint(b - 1)) >> ctz(uint(b)));
}

// What the rule needs to know of a sequence.
struct Demand {
  int first_query;
  int num_queries;
  int row_tiles;
  int key_units;
  int most_parts;

  METAL_FUNC float units() const thread { return float(row_tiles) * float(key_units); }
};

METAL_FUNC Demand demand_of(
    const constant BatchParams& batch,
    const constant WorkParams& work,
    int first_query,
    int num_queries,
    int length) {
  const Sequence sequence = Sequence{0, num_queries, min(max(length, 0), batch.capacity)};
  // The last tile sees the most keys.
  const int tile_queries =
      use_cu_seqlens ? min(ceil_div(work.tile_rows, batch.group), num_queries) : 1;
  const Range keys =
      visible_keys(sequence, Range{num_queries - tile_queries, num_queries}, false, batch.window);
  const int rows = num_queries * batch.group;
  const bool is_taken = !use_cu_seqlens || (rows >= work.min_rows && rows <= work.max_rows);
  const int row_tiles = is_taken ? ceil_div_by_power_of_two(rows, work.tile_rows) : 0;
  const int key_units = ceil_div_by_power_of_two(keys.end - keys.begin, work.keys_per_unit);
  return Demand{first_query, num_queries, row_tiles, key_units, min(key_units, work.max_splits)};
}

// The parts that a key unit is worth, if `units` of them are to fill the device once.
METAL_FUNC float parts_per_unit(const constant WorkParams& work, float units) {
  return work.items_at_once > 0.0f ? work.items_at_once / max(units, 1.0f) : 1.0f;
}

// A part may be over the even size by the factor `slack`, if the sequence then needs one part
// fewer.
METAL_FUNC int parts_of(Demand demand, float per_unit, float slack) {
  const float parts = min(float(demand.key_units) * per_unit, 1e9f);
  return max(min(int(max(ceil(parts * (1.0f / slack)), floor(parts))), demand.most_parts), 1);
}

// With these values of `slack`, a batch starts all at once if it is nearly even, or if it is even
// and then leaves less than a fifth of the device idle.
STATIC_CONST float kUnevenSlack = 1.1f;
STATIC_CONST float kEvenSlack = 1.24f;

// The parts of a sequence that need not wait for a core.
METAL_FUNC int even_parts_of(const constant WorkParams& work, Demand demand, float batch_units) {
  const float per_unit = parts_per_unit(work, batch_units);
  // An even batch is a whole number of such sequences, also where empty ones pad it.
  const float copies = rint(batch_units / max(demand.units(), 1.0f));
  return copies * demand.units() == batch_units ? parts_of(demand, per_unit, kEvenSlack)
                                                : parts_of(demand, per_unit, kUnevenSlack);
}

// Takes sequences in the order of the batch, from any of them on.
struct PartAssigner {
  float batch_units;
  float units_before;
  int even_items_before; // if every sequence had parts of the even size

  METAL_FUNC int take(const constant WorkParams& work, Demand demand, int even_parts) thread {
    const float left = max(batch_units - units_before, batch_units * work.min_tail_fraction);
    units_before += demand.units();
    even_items_before += demand.row_tiles * even_parts;
    const bool waits = float(even_items_before) > work.items_at_once;
    return waits ? parts_of(demand, parts_per_unit(work, left), kUnevenSlack) : even_parts;
  }
};

// The items of one sequence.
struct SequencePlan {
  int sequence;
  int first_query;
  int num_queries;
  int row_tiles;
  int parts;

  METAL_FUNC int items() const thread { return row_tiles * parts; }
  METAL_FUNC int split_items() const thread { return parts > 1 ? items() : 0; }
  METAL_FUNC int merges() const thread { return parts > 1 ? row_tiles : 0; }

  // `first_slot` is the split items of all earlier sequences.
  METAL_FUNC WorkItem item(int tile_rows, int tile, int part, int first_slot) const thread {
    // Last tile first: under a causal mask it is the longest.
    const int first_row = (row_tiles - 1 - tile) * tile_rows;
    return WorkItem{
        sequence, first_query, num_queries, first_row, part, parts, first_slot + tile * parts, 0};
  }

  METAL_FUNC void list_merges(int tile_rows, int first_slot, device WorkItem* list) const thread {
    NO_UNROLL
    for (int tile = 0; tile < merges(); ++tile) {
      list[tile] = item(tile_rows, tile, 0, first_slot);
    }
  }
};

METAL_FUNC SequencePlan plan_of(int sequence, Demand demand, int parts) {
  return SequencePlan{sequence, demand.first_query, demand.num_queries, demand.row_tiles, parts};
}

// Marks every `step`th item of a list as no work.
METAL_FUNC void clear_items(device WorkItem* items, int first, int end, int step) {
  NO_UNROLL
  for (int i = first; i < end; i += step) {
    items[i] = WorkItem{0, 0, 0, 0, 0, 0, 0, 0};
  }
}

// Where cu_seqlens_q is malformed, all rows count as one sequence's, and get NaN.
METAL_FUNC WorkItem malformed_item(const constant BatchParams& batch, int tile_rows, int index) {
  const int parts = index < ceil_div(batch.num_queries * batch.group, tile_rows) ? 1 : 0;
  return WorkItem{-1, 0, batch.num_queries, parts * index * tile_rows, 0, parts, 0, 0};
}
