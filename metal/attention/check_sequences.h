// Finds the sequences whose index arrays hold wrong contents.

#pragma once

#include "kv/addressing.h"
#include "plan/query_offsets.h"
#include "simd/scan.h"

// A length that stands for wrong contents in the index arrays.
STATIC_CONST int kPoisonedLength = -1;

// Wrong contents poison a sequence: all its results are NaN. Many threadgroups write those, so one
// threadgroup per sequence looks for them first.
template <int NUM_THREADS>
[[kernel, max_total_threads_per_threadgroup(NUM_THREADS)]] void check_sequences(
    const constant AttentionParams& params [[buffer(0)]],
    const device int* context_lens [[buffer(1)]],
    const device int* block_tables [[buffer(2), function_constant(use_block_table)]],
    const device int* cu_seqlens_q [[buffer(3), function_constant(use_cu_seqlens)]],
    const device int* cache_indirection [[buffer(4), function_constant(use_beams)]],
    device Sequence* sequences [[buffer(5)]],
    uint3 position [[threadgroup_position_in_grid]],
    uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  threadgroup int shared_faults[NUM_THREADS / kSimdSize];

  const constant BatchParams& batch = params.batch;
  const int s = int(position.x);
  const int me = int(simdgroup * kSimdSize + lane);
  const QueryOffsets offsets = {use_cu_seqlens ? cu_seqlens_q : nullptr};
  bool poisoned = !offsets.are_all_valid(batch, int(lane));

  // Where the offsets are malformed, all rows count as the first sequence's.
  Sequence sequence = Sequence{0, poisoned && s == 0 ? batch.num_queries : 0, 0};
  if (!poisoned && offsets.num_queries(batch, s) > 0) {
    sequence = Sequence{
        offsets.first_query(batch, s), offsets.num_queries(batch, s),
        context_lens[int64_t(s) * batch.lens_stride]};
    if (fits_arrays(params, sequence)) {
      const Range keys =
          visible_keys(sequence, Range{0, sequence.num_queries}, batch.causal != 0, batch.window);
      Addressing<0> addressing = {
          use_block_table ? block_tables : nullptr, use_beams ? cache_indirection : nullptr, s,
          sequence.length, keys};
      addressing.check_ids(params, keys, me, NUM_THREADS);
      poisoned = addressing.met_invalid_id;
    } else {
      poisoned = true;
    }
  }

  const int faults = sum_over_threads<NUM_THREADS, int>(poisoned ? 1 : 0, shared_faults, me).all;
  if (me == 0) {
    sequences[s] = Sequence{
        sequence.first_query, sequence.num_queries, faults > 0 ? kPoisonedLength : sequence.length};
  }
}
