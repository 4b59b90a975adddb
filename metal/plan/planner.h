// Turns a batch's real lengths into a flat list of work items, on the device.
//
// A plan decides only how work is shared. Attention finds each item's keys itself, so a plan that
// was made from other context lengths is slower, but not wrong.

#pragma once

#include "plan/query_offsets.h"
#include "plan/splits.h"
#include "simd/scan.h"

struct Batch {
  const device int* context_lens;
  QueryOffsets offsets;
  const device int* requested_splits;

  METAL_FUNC Demand demand(const constant PlanParams& params, int s) const thread {
    Demand demand = demand_of(
        params.batch, params.work, offsets.first_query(params.batch, s),
        offsets.num_queries(params.batch, s), context_lens[int64_t(s) * params.batch.lens_stride]);
    if (use_requested_splits) {
      demand.most_parts =
          min(demand.most_parts, requested_splits[int64_t(s) * params.requests_stride]);
    }
    return demand;
  }

  METAL_FUNC SequencePlan
  plan(const constant PlanParams& params, int s, thread PartAssigner& assigner) const thread {
    const Demand own = demand(params, s);
    return plan_of(
        s, own,
        assigner.take(params.work, own, even_parts_of(params.work, own, assigner.batch_units)));
  }
};

// Runs as one threadgroup. Its loops are short, so to unroll them would only add code.
template <int NUM_THREADS>
[[kernel, max_total_threads_per_threadgroup(NUM_THREADS)]] void plan_attention(
    const constant PlanParams& params [[buffer(0)]],
    const device int* context_lens [[buffer(1)]],
    const device int* cu_seqlens_q [[buffer(2), function_constant(use_cu_seqlens)]],
    const device int* requested_splits [[buffer(3), function_constant(use_requested_splits)]],
    device WorkItem* plan [[buffer(4)]],
    uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float shared_units[NUM_THREADS / kSimdSize];
  threadgroup int shared_counts[5][NUM_THREADS / kSimdSize];

  const constant WorkParams& work = params.work;
  device WorkItem* items = plan + work.list_start;
  const int me = int(simdgroup * kSimdSize + lane);
  const Range own = sequences_of_thread<NUM_THREADS>(params.batch.num_sequences, me);
  const Batch batch = {
      context_lens, QueryOffsets{use_cu_seqlens ? cu_seqlens_q : nullptr},
      use_requested_splits ? requested_splits : nullptr};

  if (use_cu_seqlens) {
    int faults = 0;
    NO_UNROLL
    for (int s = own.begin; s < own.end; ++s) {
      faults += batch.offsets.are_valid(params.batch, s) ? 0 : 1;
    }
    if (sum_over_threads<NUM_THREADS, int>(faults, shared_counts[0], me).all > 0) {
      NO_UNROLL
      for (int i = me; i < work.max_items + work.max_merges; i += NUM_THREADS) {
        items[i] = malformed_item(params.batch, work.tile_rows, i);
      }
      return;
    }
  }

  float own_units = 0.0f;
  NO_UNROLL
  for (int s = own.begin; s < own.end; ++s) {
    own_units += batch.demand(params, s).units();
  }
  const Sums<float> units = sum_over_threads<NUM_THREADS, float>(own_units, shared_units, me);

  int even_items = 0;
  NO_UNROLL
  for (int s = own.begin; s < own.end; ++s) {
    const Demand demand = batch.demand(params, s);
    even_items += demand.row_tiles * even_parts_of(work, demand, units.all);
  }
  const PartAssigner start = {
      units.all, units.before,
      sum_over_threads<NUM_THREADS, int>(even_items, shared_counts[1], me).before};

  int own_items = 0;
  int own_slots = 0;
  int own_merges = 0;
  PartAssigner assigner = start;
  NO_UNROLL
  for (int s = own.begin; s < own.end; ++s) {
    const SequencePlan own_plan = batch.plan(params, s, assigner);
    own_items += own_plan.items();
    own_slots += own_plan.split_items();
    own_merges += own_plan.merges();
  }
  Sums<int> listed = sum_over_threads<NUM_THREADS, int>(own_items, shared_counts[2], me);
  Sums<int> slots = sum_over_threads<NUM_THREADS, int>(own_slots, shared_counts[3], me);
  Sums<int> merges = sum_over_threads<NUM_THREADS, int>(own_merges, shared_counts[4], me);

  device WorkItem* merge_list = items + work.max_items;
  assigner = start;
  NO_UNROLL
  for (int s = own.begin; s < own.end; ++s) {
    const SequencePlan own_plan = batch.plan(params, s, assigner);
    NO_UNROLL
    for (int tile = 0; tile < own_plan.row_tiles; ++tile) {
      NO_UNROLL
      for (int part = 0; part < own_plan.parts; ++part) {
        items[listed.before++] = own_plan.item(work.tile_rows, tile, part, slots.before);
      }
    }
    own_plan.list_merges(work.tile_rows, slots.before, merge_list + merges.before);
    slots.before += own_plan.split_items();
    merges.before += own_plan.merges();
  }
  clear_items(items, listed.all + me, work.max_items, NUM_THREADS);
  clear_items(merge_list, merges.all + me, work.max_merges, NUM_THREADS);
}
