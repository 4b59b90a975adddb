// Rotates rows in registers. A prompt's queries are many times its keys, and through threadgroup
// memory rotating them would take a fifth as long as its attention.

#pragma once

#include "kv/rows.h"
#include "simd/rotated_row.h"

// Of `params`, only `q`, `num_tokens` and `unrotates` are used. `out` may lie where `q` does, since
// a thread writes only what it has read.
template <typename T, int DIMS, int NUM_THREADS>
[[kernel, max_total_threads_per_threadgroup(NUM_THREADS)]] void rotate_rows(
    const constant TokenParams& params [[buffer(0)]],
    const device T* q [[buffer(1)]],
    device T* out [[buffer(2)]],
    uint3 position [[threadgroup_position_in_grid]],
    uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  typedef Format<T, kPlain> Plain;
  constexpr int kOwnDims = RotatedRow<DIMS>::kOwnDims;
  constexpr int kLanes = DIMS / kOwnDims;
  constexpr int kPairs = 8 / sizeof(T); // in one store
  const constant RowSet& set = params.q;
  const int token = int(position.x);
  const int head = int((position.y * NUM_THREADS + simdgroup * kSimdSize + lane) / kLanes);
  // Threads past the last head must not return, since the shuffles need all lanes.
  const bool is_real = head < set.num_heads;

  RotatedRow<DIMS> row;
  row.first_dim = int(lane % kLanes) * kOwnDims;
  RawVector<Plain, kOwnDims> loaded = {};
  if (is_real) {
    const device T* source = q + token * set.rows.token + head * set.rows.head;
    load_dims<kOwnDims>(
        loaded, 0, reinterpret_cast<const device typename Plain::Stored*>(source),
        DimLayout{0, 0, set.rows.dim}, query_load_bytes, row.first_dim, 0);
  }
  UNROLL
  for (int i = 0; i < kOwnDims; i += 2) {
    const vec<T, 2> pair = Plain::decode(loaded.at(i), loaded.at(i + 1));
    row.own[i] = float(pair.x);
    row.own[i + 1] = float(pair.y);
  }

  row.rotate(set.rotation, params.unrotates != 0);

  if (is_real) {
    device uint4* target = reinterpret_cast<device uint4*>(
        out + (int64_t(token) * set.num_heads + head) * DIMS + row.first_dim);
    UNROLL
    for (int i = 0; i < kOwnDims / (2 * kPairs); ++i) {
      vec<T, 2> pairs[kPairs];
      UNROLL
      for (int j = 0; j < kPairs; ++j) {
        const int dim = 2 * (i * kPairs + j);
        pairs[j] = rounded<T>(float2(row.own[dim], row.own[dim + 1]));
      }
      target[i] = Pair<T>::as_vector(pairs);
    }
  }
}
