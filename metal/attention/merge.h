// Merges attention results over disjoint sets of keys.

#pragma once

#include "attention/parts.h"
#include "shared/params.h"

template <typename T>
struct ResultParts {
  const device T* first_output;
  const device float* first_lse;
  const device T* outputs;
  const device float* lses;
  int64_t output_stride;
  int64_t dim_stride;
  int64_t lse_stride;
  int dims;
  int count;

  METAL_FUNC Part load(int part, int first_dim) const thread {
    const device T* output = (part == 0 ? first_output : outputs) + part * output_stride;
    Part loaded;
    loaded.state = softmax_of((part == 0 ? first_lse : lses)[part * lse_stride]);
    UNROLL
    for (int d = 0; d < kDimsPerLane; ++d) {
      loaded.output[d] = first_dim + d < dims ? float(output[(first_dim + d) * dim_stride]) : 0.0f;
    }
    return loaded;
  }
};

// A threadgroup takes one row. State 0 has its own buffers, so that two results need no stacking.
template <typename T, int NUM_THREADS>
[[kernel, max_total_threads_per_threadgroup(NUM_THREADS)]] void merge_attention_states(
    const constant MergeParams& params [[buffer(0)]],
    const device T* first_out [[buffer(1)]],
    const device float* first_lse [[buffer(2)]],
    const device T* outs [[buffer(3)]],
    const device float* lses [[buffer(4)]],
    device T* out [[buffer(5)]],
    device float* lse [[buffer(6)]],
    uint3 position [[threadgroup_position_in_grid]],
    uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  const int token = int(position.x);
  const int head = int(position.y);
  const int64_t in_outs = token * params.outs.token + head * params.outs.head;
  const int64_t in_lses = token * params.lses_token_stride + head * params.lses_head_stride;
  const ResultParts<T> parts = {
      first_out + in_outs,      first_lse + in_lses,      outs + in_outs,
      lses + in_lses,           params.outs_state_stride, params.outs.dim,
      params.lses_state_stride, params.value_dim,         params.num_states};
  const int64_t row = int64_t(token) * params.num_heads + head;
  for (int chunk = int(simdgroup); chunk * dims_per_simdgroup() < max(params.value_dim, 1);
       chunk += NUM_THREADS / kSimdSize) {
    store_merged_chunk(
        parts, empty_softmax(), params.value_dim, chunk, out + row * params.value_dim, lse + row,
        int(lane));
  }
}
