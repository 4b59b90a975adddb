// The two products of a wide panel, on tiles as Tile::decoded packs them.

#pragma once

#include "cpu/simd/lookahead.h"
#include "cpu/simd/panel.h"
#include "cpu/simd/products.h"
#include "cpu/simd/tiles.h"

namespace mlx_paged::cpu::ISA {

// sums[m][n] += left(k, m) * the nth vector at right(k), for each k below `depth`.
template <int M, int N, class Left, class Right>
INLINE inline void multiply(
    int depth, Left left, Right right, Lookahead& ahead, Floats (&sums)[M][N]) {
  constexpr int kStepsPerPrefetch = 16;
  for (int k = 0; k < depth;) {
    const int end = std::min(k + kStepsPerPrefetch, depth);
    ahead.advance(M * N * (end - k));
    do {
      Floats rights[N];
      Singles::decode<Float32, N>(right(k), rights);
      add_products(
          [&](int m) INLINE { return left(k, m); }, [&](int n) INLINE { return rights[n]; }, sums);
    } while (++k < end);
  }
}

// Rows lie along the lanes. `queries` is [dim][width].
[[gnu::noinline]] inline void score_wide(
    const float* queries,
    int width,
    int dims,
    const Tile<Float32>& keys,
    int count,
    Lookahead& ahead,
    float* scores) {
  for_each_block<kBlockVectors>(0, width / kLanes, [&](auto size, int column) INLINE {
    constexpr int kColumns = size;
    constexpr int kKeys = kColumns == 1 ? kMostKeysAtOnce : kBlockRows;
    for (int first = 0; first < count; first += kKeys) {
      Floats sums[kKeys][kColumns] = {};
      multiply(
          dims, [&](int dim, int key) { return keys.row(first + key)[dim]; },
          [&](int dim) { return queries + dim * width + column * kLanes; }, ahead, sums);
      UNROLL
      for (int i = 0; i < kKeys * kColumns; ++i) {
        const int key = i / kColumns, n = i % kColumns;
        store(scores + (first + key) * width + (column + n) * kLanes, sums[key][n]);
      }
    }
  });
}

// outputs[row] = outputs[row] * rescale[row] + the sum of weights[key][row] * values[key].
[[gnu::noinline]] inline void add_values_wide(
    const float* weights,
    Panel panel,
    const float* rescale,
    const Tile<Float32>& values,
    int count,
    Lookahead& ahead,
    float* outputs) {
  const int stride = values.vectors * kLanes;
  for_each_block<kBlockVectors>(0, values.vectors, [&](auto size, int first) INLINE {
    const float* const origin = values.origin + first * kLanes;
    for (int row = 0; row < panel.num_rows(); row += kBlockRows) {
      Floats sums[kBlockRows][size()] = {};
      multiply(
          count, [&](int key, int m) { return weights[key * panel.width + row + m]; },
          [&](int key) { return origin + key * stride; }, ahead, sums);
      update_outputs(sums, rescale + row, outputs + row * stride + first * kLanes, stride);
    }
  });
}

} // namespace mlx_paged::cpu::ISA
