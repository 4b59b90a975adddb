// Sums over a batch, for the kernels that run as a single threadgroup.

#pragma once

#include "common.h"
#include "shared/params.h"
#include "shared/sequence.h"

// Each thread takes a range of the sequences.
template <int NUM_THREADS>
METAL_FUNC Range sequences_of_thread(int num_sequences, int thread_index) {
  const int length = ceil_div(num_sequences, NUM_THREADS);
  const int begin = min(thread_index * length, num_sequences);
  return Range{begin, min(begin + length, num_sequences)};
}

template <typename T>
struct Sums {
  T before; // over the earlier threads
  T all;
};

// All threads call this, each time with a fresh `shared` of one element per simdgroup.
// `thread_index` counts lanes, simdgroup by simdgroup.
template <int NUM_THREADS, typename T>
METAL_FUNC Sums<T> sum_over_threads(T own, threadgroup T* shared, int thread_index) {
  Sums<T> sums = {simd_prefix_exclusive_sum(own), T(0)};
  if (thread_index % kSimdSize == kSimdSize - 1) {
    shared[thread_index / kSimdSize] = sums.before + own;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  UNROLL
  for (int i = 0; i < NUM_THREADS / kSimdSize; ++i) {
    sums.before += i < thread_index / kSimdSize ? shared[i] : T(0);
    sums.all += shared[i];
  }
  return sums;
}
