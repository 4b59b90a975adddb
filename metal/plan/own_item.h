// Without a work list, each threadgroup finds its own item, and a launch of the planner is saved.

#pragma once

#include "plan/query_offsets.h"
#include "plan/splits.h"

// For sequences of one query and one part.
METAL_FUNC WorkItem even_item(const constant TiledAttentionParams& params, int index) {
  const constant BatchParams& batch = params.attention.batch;
  const int tiles = ceil_div_by_power_of_two(batch.group, params.work.tile_rows);
  const int sequence = int(uint(index) / uint(tiles));
  const SequencePlan plan = {sequence, sequence, 1, tiles, 1};
  return plan.item(params.work.tile_rows, index - sequence * tiles, 0, 0);
}

// The trip count is constant, so that the loop unrolls and its arrays stay in registers.
#define FOR_OWN_SEQUENCES(i)             \
  UNROLL                                 \
  for (int i = 0; i < kMostPerLane; ++i) \
    if (i < sequences_per_lane)

// The planner's work, for a batch that is small enough to deal to a simdgroup's lanes.
// All lanes call each function.
struct SmallPlan {
  STATIC_CONST int kMostPerLane = kMaxUnlistedSequences / kSimdSize;

  SequencePlan plans[kMostPerLane]; // without tiles past the batch
  int items_before;                 // those of earlier lanes
  bool is_malformed;

  METAL_FUNC void make(
      const constant TiledAttentionParams& params,
      const device int* context_lens,
      QueryOffsets offsets,
      int lane) thread {
    const constant BatchParams& batch = params.attention.batch;
    const constant WorkParams& work = params.work;
    Demand demands[kMostPerLane];
    float units = 0.0f;
    bool valid = true;
    FOR_OWN_SEQUENCES(i) {
      const int s = min(lane * sequences_per_lane + i, batch.num_sequences - 1);
      valid = (!use_cu_seqlens || offsets.are_valid(batch, s)) && valid;
      const int queries =
          valid && s == lane * sequences_per_lane + i ? offsets.num_queries(batch, s) : 0;
      const int length = context_lens[int64_t(s) * batch.lens_stride];
      demands[i] = demand_of(batch, work, offsets.first_query(batch, s), queries, length);
      units += demands[i].units();
    }
    is_malformed = use_cu_seqlens && simd_any(!valid);

    const float batch_units = simd_sum(units);
    int items = 0;
    FOR_OWN_SEQUENCES(i) {
      const int parts = use_partitioning ? even_parts_of(work, demands[i], batch_units) : 1;
      plans[i] = plan_of(lane * sequences_per_lane + i, demands[i], parts);
      items += plans[i].items();
    }
    items_before = simd_prefix_exclusive_sum(items);

    if (use_partitioning && simd_any(float(items_before + items) > work.items_at_once)) {
      PartAssigner assigner = {batch_units, simd_prefix_exclusive_sum(units), items_before};
      items = 0;
      FOR_OWN_SEQUENCES(i) {
        plans[i].parts = assigner.take(work, demands[i], plans[i].parts);
        items += plans[i].items();
      }
      items_before = simd_prefix_exclusive_sum(items);
    }
  }

  // Item `index` of the list that the planner would make.
  METAL_FUNC WorkItem item(const constant TiledAttentionParams& params, int index) const thread {
    if (is_malformed) {
      return malformed_item(params.attention.batch, params.work.tile_rows, index);
    }
    // At most one lane finds the item, so a sum over lanes hands it to all.
    SequencePlan found = {0, 0, 0, 0, 0};
    int offset = 0;
    int earlier_slots = 0;
    int place = index - items_before;
    FOR_OWN_SEQUENCES(i) {
      if (place >= plans[i].items()) {
        earlier_slots += plans[i].split_items();
      } else if (place >= 0) {
        found = plans[i];
        offset = place;
      }
      place -= plans[i].items();
    }
    const SequencePlan plan = {
        simd_sum(found.sequence), simd_sum(found.first_query), simd_sum(found.num_queries),
        simd_sum(found.row_tiles), simd_sum(found.parts)};
    offset = simd_sum(offset);
    const int tile = int(uint(offset) / uint(max(plan.parts, 1)));
    return plan.item(
        params.work.tile_rows, tile, offset - tile * plan.parts, simd_sum(earlier_slots));
  }

  METAL_FUNC void list_merges(
      const constant WorkParams& work, device WorkItem* list, int lane) const thread {
    int merges = 0;
    int slots = 0;
    FOR_OWN_SEQUENCES(i) {
      merges += is_malformed ? 0 : plans[i].merges();
      slots += is_malformed ? 0 : plans[i].split_items();
    }
    clear_items(list, simd_sum(merges) + lane, work.max_merges, kSimdSize);
    int next_merge = simd_prefix_exclusive_sum(merges);
    int next_slot = simd_prefix_exclusive_sum(slots);
    FOR_OWN_SEQUENCES(i) {
      if (merges > 0) {
        plans[i].list_merges(work.tile_rows, next_slot, list + next_merge);
        next_merge += plans[i].merges();
        next_slot += plans[i].split_items();
      }
    }
  }
};

// All lanes of a simdgroup call this. One that gets `merges` lists them there, for the reduce.
METAL_FUNC WorkItem own_item(
    const constant TiledAttentionParams& params,
    const device int* context_lens,
    QueryOffsets offsets,
    int index,
    device WorkItem* merges,
    int lane) {
  if (!use_partitioning && !use_cu_seqlens) {
    return even_item(params, index);
  }
  SmallPlan plan;
  plan.make(params, context_lens, offsets, lane);
  if (use_partitioning && merges != nullptr) {
    plan.list_merges(params.work, merges, lane);
  }
  return plan.item(params, index);
}
