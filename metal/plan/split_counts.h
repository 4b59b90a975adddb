// How many parts each sequence of a batch should be split into.

#pragma once

#include "shared/split_rule.h"
#include "simd/scan.h"

template <int NUM_THREADS>
[[kernel, max_total_threads_per_threadgroup(NUM_THREADS)]] void prepare_varlen_num_blocks(
    const constant SplitCountParams& params [[buffer(0)]],
    const device int* q [[buffer(1)]],
    const device int* k [[buffer(2)]],
    const device int* k_new [[buffer(3)]],
    const device int* leftpad [[buffer(4)]],
    device int* splits [[buffer(5)]],
    uint thread_index [[thread_index_in_threadgroup]]) {
  threadgroup int64_t shared_units[NUM_THREADS];
  const Range own = sequences_of_thread<NUM_THREADS>(params.batch_size, int(thread_index));

  int64_t units = 0;
  for (int s = own.begin; s < own.end; ++s) {
    units += total_units(varlen_workload(&params, q, k, k_new, leftpad, s));
  }
  // No simdgroup function takes 64 bits.
  shared_units[thread_index] = units;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  units = 0;
  for (int i = 0; i < NUM_THREADS; ++i) {
    units += shared_units[i];
  }

  const int units_per_part = units_per_core(float(units), params.heads, params.num_cores);
  for (int s = own.begin; s < own.end; ++s) {
    const Workload work = varlen_workload(&params, q, k, k_new, leftpad, s);
    splits[s] = count_parts(work, units_per_part, params.max_splits);
  }
}
