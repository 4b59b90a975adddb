// Merges finished outputs by their lse.

#pragma once

#include "cpu/simd/softmax.h"

namespace mlx_paged::cpu::ISA {

inline void merge_states(
    FloatType type,
    const MergeParams& params,
    const void* outs,
    const float* lses,
    void* out,
    float* lse) {
  const int64_t rows = int64_t{params.num_tokens} * params.num_heads;
  const int64_t row_work = sizeof(float) * (params.num_states + 1) * params.value_dim;
  parallel_steps(rows, row_work, [&](int64_t row) {
    const int64_t token = row / params.num_heads;
    const int64_t head = row % params.num_heads;
    const float* row_lses =
        lses + token * params.lses_token_stride + head * params.lses_head_stride;
    RowState merged;
    int dim = 0;
    do { // a RowState holds only so many dims
      const int dims = std::min<int>(kMaxHeadSize, params.value_dim - dim);
      const int64_t first =
          token * params.outs.token + head * params.outs.head + dim * params.outs.dim;
      sum_without_overflow([&](float factor) INLINE {
        merged.clear(dims, factor);
        for (int state = 0; state < params.num_states; ++state) {
          if (const float state_lse = row_lses[state * params.lses_state_stride];
              state_lse != -kInfinity) {
            alignas(Floats) float output[kMaxHeadSize];
            decode_row(
                type, outs, first + state * params.outs_state_stride, params.outs.dim, dims, factor,
                output);
            merged.merge(state_lse, 1, output);
          }
        }
        return merged.is_moderate();
      });
      merged.write_output(type, out, row * params.value_dim + dim);
      dim += dims;
    } while (dim < params.value_dim);
    lse[row] = merged.lse();
  });
}

} // namespace mlx_paged::cpu::ISA
