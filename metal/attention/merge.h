// Merges attention results over disjoint sets of keys.

#pragma once

#include "attention/parts.h"
#include "kv/formats.h"
#include "shared/params.h"
#include "simd/rotated_row.h"

template <typename T>
struct ResultParts {
  const device T* outputs;
  const device float* lses;
  int64_t output_stride;
  int64_t dim_stride;
  int64_t lse_stride;
  int dims;
  int count;

  // Scores are counted from here, since an lse near the largest float would overflow in base 2.
  float base;

  METAL_FUNC float lse_of(int part) const thread { return lses[part * lse_stride]; }

  // All lanes call this.
  METAL_FUNC void find_base(int lane) thread {
    base = kNoScore;
    for (int part = lane / lanes_per_group(); part < count; part += part_groups) {
      base = precise::max(base, lse_of(part));
    }
    base = max_over_groups(base);
  }

  METAL_FUNC Part load(int part, int first_dim) const thread {
    constexpr float kWeight = 1.0f / (1 << kHeadroomBits);
    const device T* output = outputs + part * output_stride;
    const float score = (lse_of(part) - base) * M_LOG2E_F;
    Part loaded;
    loaded.state =
        score == -INFINITY ? empty_softmax() : Softmax{score, isnan(score) ? NAN : kWeight};
    UNROLL
    for (int d = 0; d < kDimsPerLane; ++d) {
      loaded.output[d] =
          first_dim + d < dims ? float(output[(first_dim + d) * dim_stride]) * kWeight : 0.0f;
    }
    return loaded;
  }
};

// A threadgroup takes one row.
template <typename T, int NUM_THREADS>
[[kernel, max_total_threads_per_threadgroup(NUM_THREADS)]] void merge_attention_states(
    const constant MergeParams& params [[buffer(0)]],
    const device T* outs [[buffer(1)]],
    const device float* lses [[buffer(2)]],
    device T* out [[buffer(3)]],
    device float* lse [[buffer(4)]],
    uint3 position [[threadgroup_position_in_grid]],
    uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  const int token = int(position.x);
  const int head = int(position.y);
  const int64_t in_outs = token * params.outs.token + head * params.outs.head;
  const int64_t in_lses = token * params.lses_token_stride + head * params.lses_head_stride;
  ResultParts<T> parts = {
      outs + in_outs,           lses + in_lses,   params.outs_state_stride, params.outs.dim,
      params.lses_state_stride, params.value_dim, params.num_states,        0.0f};
  parts.find_base(int(lane));
  const int64_t row = int64_t(token) * params.num_heads + head;
  for (int chunk = int(simdgroup); chunk * dims_per_simdgroup() < max(params.value_dim, 1);
       chunk += NUM_THREADS / kSimdSize) {
    const float merged_lse = store_merged_chunk(
        parts, -INFINITY, params.value_dim, chunk, out + row * params.value_dim, int(lane));
    if (chunk == 0 && lane == 0) {
      lse[row] = parts.base + (merged_lse + float(kHeadroomBits) * M_LN2_F);
    }
  }
}

// The same for two results of attention, which are contiguous and aligned. That takes so little
// work that a thread does it all for 16 bytes. The grid's x is the token.
//
// Unless ROTATED_DIMS is 0, the first result has rows of that size, and is still rotated as values
// of four bits are. Undoing the rotation here saves a prompt one pass over its output.
template <typename T, int ROTATED_DIMS, int NUM_THREADS>
[[kernel, max_total_threads_per_threadgroup(NUM_THREADS)]] void merge_two_results(
    const constant MergeParams& params [[buffer(0)]],
    const device T* first_out [[buffer(1)]],
    const device float* first_lse [[buffer(2)]],
    const device T* second_out [[buffer(3)]],
    const device float* second_lse [[buffer(4)]],
    device T* out [[buffer(5)]],
    device float* lse [[buffer(6)]],
    uint3 position [[threadgroup_position_in_grid]],
    uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  typedef Format<T, kPlain> Plain;
  constexpr int kDims = kWidestAccess / sizeof(T);
  const uint first = (position.y * NUM_THREADS + simdgroup * kSimdSize + lane) * kDims;
  const int head = int(first / uint(params.value_dim));
  // Threads past the last head must not return yet, since the rotation's shuffles need all lanes.
  const bool is_real = head < params.num_heads;
  const int64_t first_row = int64_t(position.x) * params.num_heads;
  const int64_t element = first_row * params.value_dim + first;

  const float lses[2] = {
      is_real ? first_lse[first_row + head] : -INFINITY,
      is_real ? second_lse[first_row + head] : -INFINITY};
  const float highest = precise::max(precise::max(lses[0], lses[1]), kNoScore);
  const float weights[2] = {
      precise::exp2((lses[0] - highest) * M_LOG2E_F),
      precise::exp2((lses[1] - highest) * M_LOG2E_F)};
  const float sum = weights[0] + weights[1];

  float2 parts[2][kDims / 2] = {};
  UNROLL
  for (int i = 0; i < 2; ++i) {
    // A result without keys counts for nothing, whatever it holds.
    if (lses[i] != -INFINITY) {
      RawVector<Plain, kDims> part;
      const device T* source = (i == 0 ? first_out : second_out) + element;
      part.load(0, reinterpret_cast<const device typename Plain::Stored*>(source), kWidestAccess);
      UNROLL
      for (int j = 0; j < kDims / 2; ++j) {
        const vec<T, 2> pair = Plain::decode(part.at(2 * j), part.at(2 * j + 1));
        parts[i][j] = float2(float(pair.x), float(pair.y)) * float2(weights[i] / sum);
      }
    }
  }
  if (ROTATED_DIMS > 0) {
    RotatedRow<ROTATED_DIMS> row = {};
    static_assert(
        ROTATED_DIMS == 0 || RotatedRow<ROTATED_DIMS>::kOwnDims == kDims, "A thread has 8 dims.");
    row.first_dim = int(first) - head * params.value_dim;
    UNROLL
    for (int i = 0; i < kDims; ++i) {
      row.own[i] = parts[0][i / 2][i % 2];
    }
    row.rotate(kSignedHadamard, /*inverse=*/true);
    UNROLL
    for (int j = 0; j < kDims / 2; ++j) {
      parts[0][j] = float2(row.own[2 * j], row.own[2 * j + 1]);
    }
  }
  if (!is_real) {
    return;
  }
  vec<T, 2> pairs[kDims / 2];
  UNROLL
  for (int j = 0; j < kDims / 2; ++j) {
    pairs[j] = rounded<T>(parts[0][j] + parts[1][j]);
  }
  *reinterpret_cast<device uint4*>(out + element) = Pair<T>::as_vector(pairs);
  if (int(first) == head * params.value_dim) {
    lse[first_row + head] = sum == 0.0f ? -INFINITY : highest + precise::log(sum);
  }
}
