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

  // Scores are counted from here, since an lse near the largest float would overflow in base 2.
  float base;

  METAL_FUNC float lse_of(int part) const thread {
    return (part == 0 ? first_lse : lses)[part * lse_stride];
  }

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
    const device T* output = (part == 0 ? first_output : outputs) + part * output_stride;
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
  ResultParts<T> parts = {first_out + in_outs,      first_lse + in_lses,
                          outs + in_outs,           lses + in_lses,
                          params.outs_state_stride, params.outs.dim,
                          params.lses_state_stride, params.value_dim,
                          params.num_states,        0.0f};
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
